# Does the ratio of windows to full layers matter? Gemma 3 reports little effect on loss.
arms:
  full:
  1-to-1: {architecture: local-global, pattern: [local, global]}
  3-to-1: {architecture: local-global, pattern: [local, local, local, global]}
  5-to-1: {architecture: local-global, pattern: [local, local, local, local, local, global]}
  7-to-1: {architecture: local-global, pattern: [local, local, local, local, local, local, local, global]}
size: cpu
# The fewest layers that hold all four ratios exactly: four times the size's, so four times its budget.
model: {depth: 24}
train: {flops: 4.0e+12}
learning_rates: [2.5e-3, 5.0e-3, 1.0e-2]
seeds: 3
