# Windows and full layers in turn, with soft-capped scores, as in Gemma 2.
mixers:
  local: {kind: window, softcap: 50}
  global: {kind: attention, softcap: 50}
pattern: [local, global]
