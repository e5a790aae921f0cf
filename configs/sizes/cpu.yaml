# About a minute on two cores. Six layers are the fewest that hold a 5:1 pattern.
model: {width: 64, depth: 6, heads: 2, kv_heads: 1, head_dim: 32, mlp_width: 160, window: 32, top_k: 32}
train: {length: 256, batch: 4, flops: 1.0e+12, learning_rate: 5.0e-3, eval_tokens: 65536}
