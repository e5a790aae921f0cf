# The runs behind docs/results.md: the default comparison with more arms, three seeds and a larger budget.
arms:
  full:
  window:
  local-global: {pattern: [local, local, local, global]}
  dsa:
  mamba2:
  gated-deltanet:
  deltanet-hybrid:
  hybrid-1-to-1: {architecture: deltanet-hybrid, pattern: [delta, global]}
size: quick
model: {tie_embeddings: true, rope_fraction: 0.25}
data: {tokenizer: "bpe:1024"}
train: {flops: 1.8e+12, schedule: wsd, needle: false, evaluations: 2}
seeds: 3
recall: true
