model:
  width: 16
  depth: 2
  mlp_width: 24
  heads: 4
  kv_heads: 2
  head_dim: 4
  window: 1
  top_k: 1
  qk_norm: none
  output_gate: false
  rope_base: 10000.0
  rope_fraction: 1.0
  rope_scaling:
  decay_init: mamba
  canon_taps: 0
  vocab_size: 32
  tie_embeddings: true
  scale_embeddings: false
  embedding_multiplier: 1.0
  residual_multiplier: 1.0
  residual_streams: 1
  residual_gate_rank:
  layer_embedding_width: 0
  block_scales: false
  logit_divisor: 1.0
  activation: silu
  mlp_bias: false
  norm_eps: 0.001
  pre_norms: true
  post_norms: false
  logit_softcap:
  dtype: auto
  backend: auto
mixers:
  full_attention:
    kind: attention
    mlp: true
    mlp_width_scale: 1
    value_norm: false
    rope_base: 50.0
    rope_fraction: 1.0
    rope_proportional: false
    rope_scaling:
      kind: yarn
      factor: 4.0
      original_length: 64
      slow_turns: 1.0
      fast_turns: 4.0
      magnitude:
      truncate: true
    scale:
    log_scale: 0.0
    log_scale_length: 8192
    qkv_bias: true
    out_bias: false
    softcap:
    sink_logits: false
    kv_from:
  sliding_attention:
    kind: window
    mlp: true
    mlp_width_scale: 1
    window: 5
    sink_tokens: 0
    global_every:
    cache_positions: false
    value_norm: false
    rope_base: 50.0
    rope_fraction: 1.0
    rope_proportional: false
    rope_scaling:
      kind: yarn
      factor: 4.0
      original_length: 64
      slow_turns: 1.0
      fast_turns: 4.0
      magnitude:
      truncate: true
    scale:
    log_scale: 0.0
    log_scale_length: 8192
    qkv_bias: true
    out_bias: false
    softcap:
    sink_logits: false
    window_scale: 1.0
    kv_from:
pattern:
- full_attention
- sliding_attention
architecture:
size: cpu
data:
  source: python-stdlib
  mix:
  validation:
  test:
  held_out: 0.02
  earlier: []
  keep_held_out: false
  ignore_earlier: false
  overlap_bytes: 200
  tokenizer: tokenizer.json
  format:
  text_field:
  separator: <|endoftext|>
  encoding: utf-8
  bin_dtype: uint16
  cache_dir:
  task: {}
  test_task: {}
train:
  length: 2048
  batch: 8
  micro_batches: 8
  packed: true
  remat: true
  shard_weights: false
  sequence_shards: 1
  optimizer: adamw
  beta1: 0.9
  beta2: 0.95
  weight_decay: 0.1
  clip_norm: 1.0
  steps: 1
  tokens:
  flops:
  seconds:
  stop_at_accuracy:
  continue_from:
  start_from:
  seed: 0
  learning_rate: 0.0001
  schedule: cosine
  decay_fraction: 0.2
  warmup_fraction: 0.05
  final_rate_fraction: 0.1
  copy_steps: 0
  dense_fraction: 0.1
  checkpoint_every: 1000
  keep_checkpoints: 2
  evaluations: 8
  raise_to_fit:
  - micro_batches
  - remat
  - shard_weights
  - sequence_shards
  eval_tokens: 65536
  test_length:
  far_context:
  needle: false
  first_token: false
  probes: []
stages: []
