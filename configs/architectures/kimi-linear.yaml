# Three layers of Kimi Delta Attention to one of latent attention without RoPE, as in Kimi Linear.
mixers:
  delta: {kind: kda}
  latent: {kind: mla, query_rank: 0}
pattern: [delta, delta, delta, latent]
particulars:
  latent: {rope_fraction: 0}
