# Five windows to one full layer, as in Gemma 3.
mixers:
  local: {kind: window}
  global: {kind: attention}
pattern: [local, local, local, local, local, global]
particulars:
  local: {qk_norm: zero-centred, rope_base: 10000}
  global: {qk_norm: zero-centred, rope_base: 1000000}
