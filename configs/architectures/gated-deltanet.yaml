# Gated DeltaNet in every layer.
mixers:
  delta: {kind: gated-deltanet}
pattern: [delta]
