# Three windows to one full layer without RoPE, all with an output gate, as in Trinity.
mixers:
  local: {kind: window}
  global: {kind: attention}
pattern: [local, local, local, global]
particulars:
  local: {qk_norm: rms, output_gate: true}
  global: {qk_norm: rms, output_gate: true, rope_fraction: 0}
