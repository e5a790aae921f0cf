"""Every mixer passes the exported check, and the check catches each fault that it names."""

import jax.numpy as jnp
import numpy as np
import pytest

from jaxattn.errors import InputError
from jaxattn.layers import Mixer
from jaxattn.layers.mixer import MIXERS
from jaxattn.testing import check_mixer

OURS = sorted(kind for kind, mixer in MIXERS.items() if mixer.__module__.startswith("jaxattn."))
slow = pytest.mark.slow


@pytest.mark.parametrize("kind", OURS)
def test_every_kind_conforms(kind):
    check_mixer(MIXERS[kind])


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("window", {"sink_tokens": 2, "global_every": 3, "softcap": 2, "sink_logits": True}),
        ("window", {"sink_tokens": 2, "cache_positions": True, "sink_logits": True}),
        pytest.param("window", {"window": 1, "global_every": 1}, marks=slow),
        pytest.param("window", {"window": 64, "sink_tokens": 4}, marks=slow),
        pytest.param("window", {"sink_tokens": 7, "global_every": 5}, marks=slow),
        pytest.param("attention", {"qk_norm": "rms", "output_gate": True, "rope_fraction": 0.5}, marks=slow),
        pytest.param("mla", {"query_rank": 0, "rope_fraction": 0, "output_gate": True, "value_dim": 6}, marks=slow),
        pytest.param("mla-dsa", {"index_interleaved": True, "top_k": 64}, marks=slow),
        pytest.param("gated-deltanet", {"key_heads": 2, "value_dim": 6, "conv_taps": 1}, marks=slow),
        pytest.param("mamba2", {"groups": 2, "bias": True}, marks=slow),
    ],
    ids=str,
)
def test_options_conform(kind, settings):
    check_mixer(MIXERS[kind], **settings)


class Echo(Mixer):
    """Outputs the token before."""

    kind = "test-echo"

    def __init__(self, config, size, *, rngs):
        self.width = size.width

    def __call__(self, x, context):
        return jnp.where(context.positions[..., None] > 0, jnp.roll(x, 1, axis=1), 0), {}

    def init_cache(self, batch, max_length):
        return jnp.zeros((batch, 1, self.width))

    def extend(self, x, context, cache):
        joined = jnp.concatenate([cache, x], axis=1)
        return joined[:, :-1], jnp.take_along_axis(joined, context.real.sum(1)[:, None, None], axis=1)

    def forward_flops(self, lengths):
        return np.ones_like(lengths)

    def cache_bytes(self, length, entry_bytes):
        return self.width * entry_bytes


def shifted(x):
    return jnp.pad(x, [(0, 0), (1, 0), (0, 0)])[:, :-1]


@pytest.mark.parametrize(
    ("method", "fault", "message"),
    [
        ("__call__", lambda self, x, context: (jnp.roll(x, -1, axis=1), {}), "isn't causal"),
        ("__call__", lambda self, x, context: (x, {"loss": jnp.roll(x[..., 0], -1, axis=1)}), "isn't causal"),
        ("__call__", lambda self, x, context: (shifted(x), {}), "one document leaks"),
        ("__call__", lambda self, x, context: (x / context.real[..., None], {}), "padding leaks"),
        ("__call__", lambda self, x, context: (x[..., :1], {}), "has shape"),
        ("extend", lambda self, x, context, cache: (shifted(x), cache), "differs from the full pass"),
        ("extend", lambda self, x, context, cache: (Echo.extend(self, x, context, cache)[0], x[:, -1:]), "differs"),
        ("cache_bytes", lambda self, length, entry_bytes: 1, "has 64 bytes, but it declares 1"),
        ("forward_flops", lambda self, lengths: 1.0, "FLOPs"),
    ],
)
def test_the_check_catches(method, fault, message):
    check_mixer(Echo)
    with pytest.raises(AssertionError, match=message):
        check_mixer(type("Faulty", (Echo,), {method: fault}))


def test_a_kind_cannot_be_taken_twice():
    with pytest.raises(InputError, match=r"'window', which jaxattn\.layers\.window has taken"):
        type("Mine", (Echo,), {"kind": "window"})
