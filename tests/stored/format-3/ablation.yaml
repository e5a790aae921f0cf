arms: [full, window]
learning_rates: [0.003, 0.03]
model: {depth: 1, width: 8, heads: 1, kv_heads: 1, head_dim: 8, mlp_width: 8, window: 4}
data: {source: text.jsonl, held_out: 0.1}
train: {steps: 4, length: 16, batch: 4, evaluations: 1, eval_tokens: 64, keep_checkpoints: 1, checkpoint_every: 2, needle: false}
