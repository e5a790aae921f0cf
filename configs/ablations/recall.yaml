# Multi-query associative recall, small enough for a CPU: two layers, one seed, one rate.
arms:
  full:
  window:
  local-global: {pattern: [local, global]}
  dsa:
  linear:
  gated-deltanet:
size: cpu
model: {depth: 2, kv_heads: 2, mlp_width: 64, window: 4, top_k: 8, tie_embeddings: true}
# With so few symbols, random filler would often repeat a key.
data: {source: mqar, task: {vocab_size: 256, pairs: 8, random_filler: false}}
# Full attention learns the task suddenly, after thousands of steps, so the batches are small. DSA's indexer can only
# imitate attention that has learned it.
train: {length: 32, batch: 16, flops: 2.0e+12, learning_rate: 3.0e-3, dense_fraction: 0.5}
serving_length: 32
