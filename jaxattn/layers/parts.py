"""The small pieces that layers are made of."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import pydantic
from flax import nnx
from jaxtyping import Array, Float, PRNGKeyArray

from jaxattn.errors import InputError
from jaxattn.layers.roles import ParamRole, describe_parameters
from jaxattn.ops.sharding import device_count, gathered_for, sharding_on_mesh_of, spec_of

PerHead = Float[Array, "batch time _ _"]  # heads, then their channels
Channels = Float[Array, "batch time channels"]

_FEW_WEIGHTS = 1 << 15
_DTYPES = "float16", "bfloat16", "float32", "float64"

# Holds a constructor's arguments to their annotations, as a config's keys are.
validated = pydantic.validate_call(config=pydantic.ConfigDict(arbitrary_types_allowed=True, allow_inf_nan=False))


def compute_dtype(dtype: Any) -> jnp.dtype:
    """Returns the type of a layer's activations. Its weights are always float32."""
    chosen = jnp.dtype(jnp.float32 if dtype is None else dtype)
    if chosen.name not in _DTYPES:
        raise InputError(f"dtype can't be {chosen.name}; the choices: {', '.join(_DTYPES)}")
    return chosen


def head_size(width: int, heads: int, head_dim: int | None) -> int:
    if head_dim is None and width % heads:
        raise InputError(f"heads={heads} doesn't divide the width of {width}; give head_dim")
    return head_dim or width // heads


def check_devices_divide(devices: int, **counts: int) -> None:
    """Raises unless so many devices can split each of these counts, such as `heads=8`."""
    for name, count in counts.items():
        if count % devices:
            raise InputError(f"{devices} devices can't split {name}={count}")


def normal(
    deviation: float, key: PRNGKeyArray, shape: tuple[int, ...], dtype: Any = jnp.float32
) -> Float[Array, "..."]:
    """Draws normal weights.

    A generator is slow to compile, and is compiled for each shape. So a small array is cut from one of a fixed size.
    """
    count = math.prod(shape)
    if count > _FEW_WEIGHTS:
        return deviation * jax.random.normal(key, shape, dtype)
    draws = deviation * jax.random.normal(key, (_FEW_WEIGHTS,), dtype)
    return draws[:count].reshape(shape)


def projection(
    inputs: int, outputs: int, *, bias: bool = False, depth: int | None = None, dtype: jnp.dtype, rngs: nnx.Rngs
) -> nnx.Linear:
    """Returns a linear map. One that writes to the residual stream takes `depth`, and starts smaller, as in GPT-2."""
    variance = 1 / inputs
    if depth:
        variance /= 2 * depth
    return nnx.Linear(
        inputs,
        outputs,
        use_bias=bias,
        dtype=dtype,
        precision=_precision(dtype),
        kernel_init=functools.partial(normal, variance**0.5),
        dot_general=_dot_general,
        rngs=rngs,
    )


def _dot_general(
    x: Array, kernel: Array, dimensions: jax.lax.DotDimensionNumbers, *, out_sharding: Any = None, **keywords: Any
) -> Array:
    """Multiplies `x` by a kernel that a mesh may split, for FSDP or by heads."""
    kernel = gathered_for(kernel, x)
    if out_sharding is None and spec_of(kernel)[0] and spec_of(x)[-1]:
        # The channels that are summed are split, so JAX must be told that every device gets the whole sum.
        out_sharding = sharding_on_mesh_of(x, *spec_of(x)[:-1])
    return jax.lax.dot_general(x, kernel, dimensions, out_sharding=out_sharding, **keywords)


def grouped_projection(groups: int, inputs: int, outputs: int, *, dtype: jnp.dtype, rngs: nnx.Rngs) -> nnx.Einsum:
    """Returns a linear map from `[batch, time, groups, inputs]`, with a matrix for each group."""
    return nnx.Einsum(
        "btgi,igo->btgo",
        (inputs, groups, outputs),
        dtype=dtype,
        precision=_precision(dtype),
        kernel_init=functools.partial(normal, inputs**-0.5),
        rngs=rngs,
    )


def _precision(dtype: jnp.dtype) -> jax.lax.Precision | None:
    return jax.lax.Precision.HIGHEST if dtype == jnp.float32 else None


def projection_flops(module: nnx.Module) -> int:
    """Returns the FLOPs for one token to pass through every matrix in `module`."""
    parameters = describe_parameters(module).values()
    return sum(2 * parameter.size for parameter in parameters if ParamRole.MATRIX in parameter.role)


def split_heads(x: Float[Array, "*leading channels"], head_dim: int) -> Float[Array, "*leading heads dim"]:
    """Cuts the last axis into heads. If a mesh splits it, they stay split, unless there are too few for that."""
    heads = x.shape[-1] // head_dim
    *leading_axes, channel_axes = spec_of(x)
    head_axes = None if heads % device_count(x, -1) else channel_axes
    sharding = sharding_on_mesh_of(x, *leading_axes, head_axes, None)
    return jnp.reshape(x, (*x.shape[:-1], heads, head_dim), out_sharding=sharding)


def on_every_device(x: Channels) -> Channels:
    """Returns channels that all heads read, whole, even if a sharding rule has split the projection that made them."""
    if spec_of(x)[-1] is None:
        return x
    return jax.sharding.reshard(x, sharding_on_mesh_of(x, *spec_of(x)[:-1]))


def join_heads(x: PerHead) -> Channels:
    return x.reshape(*x.shape[:2], -1)


def unit_rms(x: Float[Array, "... features"], eps: float) -> Float[Array, "... features"]:
    """Divides the features by their root mean square, in float32."""
    x = x.astype(jnp.float32)
    return x * jax.lax.rsqrt((x * x).mean(-1, keepdims=True) + eps)


class RMSNorm(nnx.Module):
    """Divides each of `groups` equal parts of the features by its root mean square, and multiplies by a `scale`.

    A zero-centred norm multiplies by `1 + scale`, and its scale starts at zero.
    """

    def __init__(
        self, features: int, eps: float, dtype: jnp.dtype, *, zero_centred: bool = False, groups: int = 1
    ) -> None:
        self.offset = 1.0 if zero_centred else 0.0
        self.groups = groups
        self.eps = eps
        self.dtype = dtype
        self.scale = nnx.Param(jnp.full(features, 1 - self.offset, jnp.float32))

    def __call__(self, x: Float[Array, "... features"]) -> Float[Array, "... features"]:
        if self.groups == 1:
            unit = unit_rms(x, self.eps)
        else:
            unit = unit_rms(split_heads(x, x.shape[-1] // self.groups), self.eps).reshape(x.shape)
        return (unit * (self.offset + self.scale[...])).astype(self.dtype)
