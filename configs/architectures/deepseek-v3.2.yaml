# Latent attention over an indexer's top k. GLM-5 differs by index_interleaved: true.
mixers:
  sparse: {kind: mla-dsa}
pattern: [sparse]
