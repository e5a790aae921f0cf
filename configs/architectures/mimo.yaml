# Five small windows with learned sink logits to one full layer, as in MiMo-V2-Flash.
mixers:
  local: {kind: window, window_scale: 0.25, sink_logits: true}
  global: {kind: attention}
pattern: [local, local, local, local, local, global]
particulars:
  local: {rope_fraction: 0.334, rope_base: 10000}
  global: {rope_fraction: 0.334, rope_base: 5000000}
