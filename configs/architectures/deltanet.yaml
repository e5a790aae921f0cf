# The delta rule, without decay, in every layer.
mixers:
  delta: {kind: deltanet}
pattern: [delta]
