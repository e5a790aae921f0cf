# DeepSeek Sparse Attention in every layer, over one shared key/value head.
mixers:
  sparse: {kind: dsa}
pattern: [sparse]
particulars:
  sparse: {kv_heads: 1}
