# Causal attention over the whole document, in every layer.
mixers:
  global: {kind: attention}
pattern: [global]
