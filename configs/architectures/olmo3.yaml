# Three windows to one full layer, as in Olmo 3.
mixers:
  local: {kind: window}
  global: {kind: attention}
pattern: [local, local, local, global]
particulars:
  local: {qk_norm: rms, rope_base: 500000}
  global: {qk_norm: rms, rope_base: 500000}
