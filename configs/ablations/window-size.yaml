# Does the window's size matter? Gemma 3 reports little effect on loss, given some full layers.
arms: [full, local-global, window]
size: cpu
grid:
  model.window: [8, 32, 128]
learning_rates: [2.5e-3, 5.0e-3, 1.0e-2]
seeds: 3
