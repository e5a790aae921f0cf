# Multi-head latent attention in every layer, as in DeepSeek-V3.
mixers:
  latent: {kind: mla}
pattern: [latent]
