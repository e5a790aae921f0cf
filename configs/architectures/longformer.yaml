# A window, and every 32nd token before it: the causal patterns of Longformer and the Sparse Transformer.
mixers:
  local: {kind: window, global_every: 32}
pattern: [local]
