# Three Gated DeltaNet layers to one of gated attention, as in Qwen3-Next.
mixers:
  delta: {kind: gated-deltanet}
  global: {kind: attention}
pattern: [delta, delta, delta, global]
particulars:
  global: {output_gate: true, qk_norm: zero-centred, rope_fraction: 0.25}
