# Gated DeltaNet and windows in turn: Gated DeltaNet-H1.
mixers:
  delta: {kind: gated-deltanet}
  local: {kind: window}
pattern: [delta, local]
