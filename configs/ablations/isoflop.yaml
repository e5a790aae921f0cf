# Three sizes at each of two budgets: does the ranking hold at each arm's best size?
arms: [full, local-global, deltanet-hybrid]
size: cpu
grid:
  train.flops: [1.0e+12, 4.0e+12]
  model:
    - {width: 32, heads: 1, mlp_width: 80}
    - {width: 64, heads: 2, mlp_width: 160}
    - {width: 96, heads: 3, mlp_width: 240}
