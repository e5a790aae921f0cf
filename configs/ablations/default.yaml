# What `jaxattn ablate` runs. The size has one key/value head, so `full` is the dense control for `dsa`.
arms: [full, window, local-global, linear, deltanet-hybrid, dsa]
size: cpu
