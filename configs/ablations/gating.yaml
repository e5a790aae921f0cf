# Does a sigmoid gate on attention's output shrink the attention paid to the first token?
arms:
  full:
  gated: {architecture: full, model: {output_gate: true}}
size: cpu
train: {first_token: true}
learning_rates: [2.5e-3, 5.0e-3, 1.0e-2]
seeds: 3
