"""What the two sets of GPU kernels for attention, `mosaic_gpu` and `mosaic_mma`, have in common."""
