"""Which chip a call is for, and which backends that chip can run."""

import jax
from jaxtyping import Array


def compute_capability() -> float | None:
    """Of the default device, if that is an NVIDIA GPU."""
    device = jax.local_devices()[0]
    return float(device.compute_capability) if "cuda" in device.client.platform_version else None


def has_bfloat16() -> bool:
    """Says whether the default device multiplies in bfloat16. A CPU, and a GPU before Ampere, only emulate that."""
    return jax.default_backend() != "cpu" and (compute_capability() or 8) >= 8


def platform_of(x: Array) -> str:
    """`cpu`, `gpu` or `tpu`: that of the array's mesh, which needn't be this machine's, or else the default one."""
    device = jax.typeof(x).sharding.mesh.abstract_device
    return device.platform if device else jax.default_backend()


def missing_hardware(backend: str) -> str | None:
    """What the backend needs and this machine lacks."""
    capability = compute_capability() or 0
    if backend in ("cudnn", "mosaic_mma") and capability < 8:
        return "an NVIDIA GPU, Ampere or later"
    if backend == "mosaic_gpu" and int(capability) != 9:
        return "a Hopper GPU (H100 or H200)"
    if backend == "mosaic_tpu" and jax.default_backend() != "tpu":
        return "a TPU"
    return None
