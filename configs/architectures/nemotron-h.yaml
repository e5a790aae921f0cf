# Nine Mamba-2 layers, normalised in groups, to one of attention without RoPE, as in Nemotron-H and Granite 4.
mixers:
  ssm: {kind: mamba2, groups: 2}
  global: {kind: attention}
pattern: [ssm, ssm, ssm, ssm, ssm, global, ssm, ssm, ssm, ssm]
particulars:
  global: {rope_fraction: 0}
