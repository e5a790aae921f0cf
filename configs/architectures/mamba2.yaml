# Mamba-2 in every layer.
mixers:
  ssm: {kind: mamba2}
pattern: [ssm]
particulars:
  ssm: {mlp: false}
