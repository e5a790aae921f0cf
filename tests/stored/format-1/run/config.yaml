model:
  heads: 2
  head_dim: 4
  backend: auto
  rope_base: 10000
  rope_fraction: 1.0
  rope_scaling:
  kv_heads: 1
  qk_norm: none
  output_gate: false
  width: 8
  depth: 3
  mlp_width: 8
  window: 4
  top_k: 4
  vocab_size: 256
  tie_embeddings: false
  scale_embeddings: false
  activation: silu
  mlp_bias: false
  norm_eps: 1e-06
  post_norms: false
  logit_softcap:
  dtype: auto
mixers:
  delta:
    kind: gated-deltanet
    mlp: true
    key_heads:
    value_dim:
    conv_taps: 4
  global:
    kind: dsa
    mlp: true
    rope_fraction: 0.25
    qk_norm: zero-centred
    output_gate: true
    scale:
    qkv_bias: false
    out_bias: false
    softcap:
    sink_logits: false
    index_heads:
    index_dim:
    index_interleaved: false
    index_norm: false
    within:
  local:
    kind: window
    mlp: true
    scale:
    qkv_bias: false
    out_bias: false
    softcap:
    sink_logits: false
    window_scale: 1.0
    sink_tokens: 0
    global_every:
    cache_positions: false
pattern:
- delta
- local
- global
architecture: deltanet-hybrid
size: cpu
data:
  source: text.jsonl
  validation:
  test:
  held_out: 0.1
  tokenizer: bytes
  text_field: text
  encoding: utf-8
  bin_dtype: uint16
  cache_dir:
  task:
    vocab_size:
    pairs:
    power:
    random_filler:
    tokens:
    digits:
    held_out_examples:
train:
  steps: 4
  tokens:
  flops:
  seconds:
  continue_from:
  seed: 0
  length: 16
  batch: 4
  micro_batches: 1
  packed: true
  remat: false
  shard_weights: false
  sequence_shards: 1
  learning_rate: 0.01
  warmup_fraction: 0.05
  final_rate_fraction: 0.1
  beta1: 0.9
  beta2: 0.95
  weight_decay: 0.1
  clip_norm: 1.0
  dense_fraction: 0.0
  checkpoint_every: 2
  keep_checkpoints: 1
  evaluations: 2
  eval_tokens: 64
  needle: false
  first_token: false
