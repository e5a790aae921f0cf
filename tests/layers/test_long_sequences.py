"""In 16 bits, a layer still gives float32's output after many tokens."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from jaxattn.errors import InputError
from jaxattn.layers import Attention, DeltaNet, GatedDeltaNet, KimiDeltaAttention, LightningAttention, LinearAttention
from tests.models import relative_error

LENGTH = 16_384
slow = pytest.mark.slow


@pytest.mark.parametrize("kind", [LinearAttention, pytest.param(LightningAttention, marks=slow)])
def test_sums_over_the_past_outgrow_float16_and_the_output_does_not(kind):
    random = np.random.default_rng(0)
    x = np.float32(4 * random.normal(size=(1, 1, 8)) + random.normal(size=(1, LENGTH, 8)))
    never_fading = {"layer": 1, "depth": 2} if kind is LightningAttention else {}
    wide, narrow = (kind(8, heads=1, dtype=dtype, rngs=nnx.Rngs(0), **never_fading) for dtype in ("float32", "float16"))
    expected, y = jax.jit(lambda *layers: [layer(x)[:, -64:] for layer in layers])(wide, narrow)
    assert y.dtype == jnp.float16 and relative_error(np.float32(y), expected) < 0.01


def reflecting(kind, dtype):
    """A layer in which nothing fades, and every token reflects the state."""
    layer = kind(
        8, heads=4, key_heads=2, head_dim=4, conv_taps=1, negative_eigenvalues=True, dtype=dtype, rngs=nnx.Rngs(0)
    )
    layer.beta.kernel[...] = jnp.full_like(layer.beta.kernel[...], 100)
    layer.qkv.kernel[...] = layer.qkv.kernel[...].at[:, 16:].set(0)  # the values
    if kind is not DeltaNet:
        layer.decay.log_rate[...] -= 100
    return layer


@pytest.mark.parametrize(
    ("kind", "dtype", "piece"),
    [
        (DeltaNet, "bfloat16", LENGTH),
        pytest.param(DeltaNet, "float16", LENGTH, marks=slow),
        pytest.param(GatedDeltaNet, "bfloat16", 1, marks=slow),
        pytest.param(KimiDeltaAttention, "bfloat16", 256, marks=slow),
    ],
)
def test_an_even_number_of_reflections_gives_the_state_back(kind, dtype, piece):
    layer, random = reflecting(kind, dtype), np.random.default_rng(0)
    state = np.float32(random.normal(size=(2, 4, 4, 4)))
    x = np.broadcast_to(np.float32(random.uniform(1, 3, (2, 1, 8))), (2, piece, 8))

    @jax.jit
    def state_after(layer, cache):
        return jax.lax.fori_loop(0, LENGTH // piece, lambda _, cache: layer.extend(x, cache)[1], cache).state

    assert relative_error(state_after(layer, layer.init_cache(2, LENGTH).replace(state=state)), state) < 0.03


@pytest.mark.parametrize("dtype", ["int32", "float8_e4m3fn"])
def test_a_type_that_cannot_do_the_arithmetic_is_refused(dtype):
    with pytest.raises(InputError, match=f"dtype can't be {dtype}"):
        Attention(8, heads=1, dtype=dtype, rngs=nnx.Rngs(0))
