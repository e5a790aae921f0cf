# Mamba in every layer.
mixers:
  ssm: {kind: mamba}
pattern: [ssm]
particulars:
  ssm: {mlp: false}
