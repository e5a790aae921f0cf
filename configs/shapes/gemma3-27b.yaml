# The text model.
model: {width: 5376, depth: 62, heads: 32, kv_heads: 16, head_dim: 128, mlp_width: 21504, window: 1024,
  vocab_size: 262208, tie_embeddings: true, post_norms: true}
architecture: local-global
