# Linear attention with elu + 1 features, in every layer.
mixers:
  linear: {kind: linear}
pattern: [linear]
