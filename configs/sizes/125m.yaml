# 125M parameters on bytes, and a budget of about 20 tokens a parameter.
model: {width: 1024, depth: 12, heads: 8, kv_heads: 2, head_dim: 128, mlp_width: 2560, window: 512, top_k: 512}
train: {length: 4096, batch: 32, micro_batches: 8, flops: 2.6e+18, learning_rate: 1.0e-3}
