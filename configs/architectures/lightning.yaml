# Seven layers of linear attention with fixed decays to one full layer, as in MiniMax-M1.
mixers:
  linear: {kind: lightning}
  global: {kind: attention}
pattern: [linear, linear, linear, linear, linear, linear, linear, global]
particulars:
  global: {rope_fraction: 0.5, rope_base: 10000000}
