# Small windows and full layers in turn, with learned sink logits, as in gpt-oss.
mixers:
  local: {kind: window, window_scale: 0.25, sink_logits: true}
  global: {kind: attention, sink_logits: true}
pattern: [local, global]
particulars:
  local: {qkv_bias: true, out_bias: true, rope_base: 150000}
  global: {qkv_bias: true, out_bias: true, rope_base: 150000}
