# 25M parameters on bytes, and a budget of about 20 tokens a parameter.
model: {width: 384, depth: 12, heads: 6, kv_heads: 2, head_dim: 64, mlp_width: 1472, window: 256, top_k: 256}
train: {length: 2048, batch: 32, flops: 1.0e+17, learning_rate: 2.0e-3}
