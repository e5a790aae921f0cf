model: {width: 4096, depth: 32, heads: 32, kv_heads: 8, head_dim: 128, mlp_width: 14336, window: 4096, vocab_size: 32000}
architecture: window
