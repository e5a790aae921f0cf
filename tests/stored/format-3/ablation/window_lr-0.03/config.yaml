model:
  width: 8
  depth: 1
  mlp_width: 8
  heads: 1
  kv_heads: 1
  head_dim: 8
  window: 4
  top_k: 32
  qk_norm: none
  output_gate: false
  rope_base: 10000.0
  rope_fraction: 1.0
  rope_scaling:
  decay_init: spread
  canon_taps: 4
  vocab_size: 256
  tie_embeddings: false
  scale_embeddings: false
  embedding_multiplier: 1.0
  residual_multiplier: 1.0
  logit_divisor: 1.0
  activation: silu
  mlp_bias: false
  norm_eps: 1e-06
  pre_norms: true
  post_norms: false
  logit_softcap:
  dtype: auto
  backend: auto
mixers:
  local:
    kind: window
    mlp: true
    sink_tokens: 0
    global_every:
    cache_positions: false
    scale:
    qkv_bias: false
    out_bias: false
    softcap:
    sink_logits: false
    window_scale: 1.0
pattern:
- local
architecture: window
size: cpu
data:
  source: text.jsonl
  mix:
  validation:
  test:
  held_out: 0.1
  earlier: []
  keep_held_out: false
  overlap_bytes: 200
  tokenizer: bytes
  format:
  text_field:
  separator: <|endoftext|>
  encoding: utf-8
  bin_dtype: uint16
  cache_dir:
  task: {}
  test_task: {}
train:
  length: 16
  batch: 4
  micro_batches: 1
  packed: true
  remat: false
  shard_weights: false
  sequence_shards: 1
  optimizer: muon
  beta1: 0.9
  beta2: 0.95
  weight_decay: 0.1
  clip_norm: 1.0
  steps: 4
  tokens:
  flops:
  seconds:
  continue_from:
  start_from:
  seed: 0
  learning_rate: 0.03
  schedule: cosine
  decay_fraction: 0.2
  warmup_fraction: 0.05
  final_rate_fraction: 0.1
  dense_fraction: 0.1
  checkpoint_every: 2
  keep_checkpoints: 1
  evaluations: 1
  raise_to_fit:
  - micro_batches
  - remat
  - shard_weights
  - sequence_shards
  eval_tokens: 64
  test_length:
  far_context: 4
  needle: false
  first_token: false
  probes: []
stages: []
