"""What the two sets of GPU kernels for the recurrences, `mosaic_gpu` and `mosaic_mma`, have in common."""
