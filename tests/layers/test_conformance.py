"""Every mixer passes the exported check, and the check catches each fault that it names."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from jaxattn.errors import InputError
from jaxattn.layers import Mixer, padding, positions
from jaxattn.layers.mixer import MIXERS
from jaxattn.testing import check_mixer
from tests.models import each_kind

SHORT_PIECES = (9, (3, 0)), (9, (9, 2)), (1, (1, 1)), (1, (0, 1)), (9, (5, 9)), (1, (1, 1))


@pytest.mark.parametrize("kind", each_kind("attention", "gated-deltanet"))
def test_every_kind_conforms(kind):
    check_mixer(MIXERS[kind])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("window", {"sink_tokens": 2, "global_every": 3, "softcap": 2, "sink_logits": True}),
        ("window", {"sink_tokens": 2, "cache_positions": True, "sink_logits": True}),
        ("window", {"window": 1, "global_every": 1}),
        ("window", {"window": 64, "sink_tokens": 4}),
        ("window", {"sink_tokens": 7, "global_every": 5}),
        ("attention", {"qk_norm": "rms", "output_gate": True, "rope_fraction": 0.5}),
        ("mla", {"query_rank": 0, "rope_fraction": 0, "output_gate": True, "value_dim": 6}),
        ("mla-dsa", {"index_interleaved": True, "top_k": 64}),
        ("gated-deltanet", {"key_heads": 2, "value_dim": 6, "conv_taps": 1}),
        ("block-sparse", {"block": 3, "top_k": 7, "sink_logits": True, "index_norm": True}),
        ("mla-dsa", {"block": 2, "rope_dim": 0}),
        ("compressed", {"top_k": None, "block": 7, "output_groups": 2}),
        ("compressed", {"block": 0}),
        ("window", {"log_scale": 0.5, "log_scale_length": 3, "value_norm": True, "rope_proportional": True}),
        ("kda", {"min_log_decay": -5}),
        ("gated-convolution", {"bias": True, "conv_taps": 1}),
        ("mamba2", {"groups": 2, "bias": True}),
    ],
    ids=str,
)
def test_options_conform(kind, settings, monkeypatch):
    """Each kind has crossed the ops' blocks above, and been tried in bfloat16. Those are most of a check's time."""
    shorter = {"_LENGTH": 40, "_CUTS": (17,), "_DOCUMENT_STARTS": (17,), "_check_bfloat16": lambda *_: None}
    for name, value in (shorter | {"_PIECES": SHORT_PIECES}).items():
        monkeypatch.setattr(f"jaxattn.testing.{name}", value)
    check_mixer(MIXERS[kind], **settings)


class Echo(Mixer):
    """Outputs a projection of the token before."""

    kind = "test-echo"

    def __init__(self, width, *, rngs):
        self.width, self.matrix = width, nnx.Param(jnp.eye(width))

    def __call__(self, x, segment_ids=None):
        return jnp.where(positions(segment_ids, x)[..., None] > 0, jnp.roll(x, 1, axis=1), 0) @ self.matrix

    def init_cache(self, batch, max_length):
        return jnp.zeros((batch, 1, self.width))

    def extend(self, x, cache, seq_lengths=None):
        joined, counts = jnp.concatenate([cache, x], axis=1), (padding(x, seq_lengths) >= 0).sum(1)
        return joined[:, :-1] @ self.matrix, jnp.take_along_axis(joined, counts[:, None, None], axis=1)

    def forward_flops(self, lengths):
        return np.full_like(lengths, 2 * self.width**2)

    def cache_bytes(self, length, entry_bytes):
        return self.width * entry_bytes


def shifted(x):
    return jnp.pad(x, [(0, 0), (1, 0), (0, 0)])[:, :-1]


def with_attribute(make):
    def constructor(self, width, *, rngs):
        Echo.__init__(self, width, rngs=rngs)
        self.added = make(rngs)

    return constructor


def counting(self, x, segment_ids=None):
    self.matrix[...] += 1
    return x


def test_the_check_passes_a_sound_layer():
    assert check_mixer(Echo) is None


@pytest.mark.parametrize(
    ("method", "fault", "message"),
    [
        ("__call__", lambda self, x, ids: jnp.roll(x, -1, axis=1), "isn't causal"),
        ("__call__", lambda self, x, ids: x.at[:, 0].add(x[:, 63]), "isn't causal"),
        ("__call__", lambda self, x, ids: x.at[:, 127].add(x[:, 128]), "isn't causal: the tokens from 128"),
        ("__call__", lambda self, x, ids: x.at[:, 255].add(x[:, 256]), "isn't causal: the tokens from 256"),
        ("with_losses", lambda self, x, ids, phase: (x, {"loss": jnp.roll(x[..., 0], -1, axis=1)}), "isn't causal"),
        ("__call__", lambda self, x, ids: shifted(x), "one document leaks"),
        ("__call__", lambda self, x, ids: x / (ids >= 0)[..., None], "padding leaks"),
        ("__call__", lambda self, x, ids: x[..., :1], "has shape"),
        ("__call__", lambda self, x, ids: (x, {}), "is a tuple, not one array"),
        ("__call__", lambda self, x, ids: 0 * x @ self.matrix, "doesn't depend on its input"),
        ("__call__", lambda self, x, ids: jax.lax.stop_gradient(x) @ self.matrix, "no gradient reaches its input"),
        ("__call__", lambda self, x, ids: x @ jax.lax.stop_gradient(self.matrix[...]), "no gradient reaches matrix"),
        ("__call__", lambda self, x, ids: x + jnp.sqrt(0 * x @ self.matrix), "a gradient isn't finite"),
        ("__call__", counting, "changes its own variables"),
        ("__init__", with_attribute(lambda rngs: nnx.Dropout(0.1, rngs=rngs)), "added holds RNG state"),
        ("extend", lambda self, x, cache, counts: (shifted(x), cache), "differs from the full pass"),
        ("extend", lambda self, x, cache, counts: (Echo.extend(self, x, cache)[0], x[:, -1:]), "differs"),
        ("cache_bytes", lambda self, length, entry_bytes: 1, "has 64 bytes, but it declares 1"),
        ("forward_flops", lambda self, lengths: 1.0, "one positive number of FLOPs for each token"),
        ("forward_flops", lambda self, lengths: np.ones_like(lengths), "declares 1 FLOPs a token, but its .* 512"),
        ("train_flops", lambda self, lengths, phase: np.ones_like(lengths), "train_flops declares 1 FLOPs"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_the_check_catches(method, fault, message):
    with pytest.raises(AssertionError, match=message):
        check_mixer(type("Faulty", (Echo,), {method: fault}))


class TypedEcho(Echo):
    kind = "test-typed-echo"

    def __init__(self, width, *, dtype=None, rngs):
        super().__init__(width, rngs=rngs)
        self.dtype = dtype


def with_a_rounded_position(self, x, segment_ids=None):
    """Positions beyond 256 don't fit bfloat16."""
    position = positions(segment_ids, x)
    rounded = jax.lax.reduce_precision(position.astype("float32"), 8, jnp.finfo(self.dtype).nmant)
    return Echo.__call__(self, x, segment_ids) * (1 + jnp.abs(rounded - position))[..., None]


@pytest.mark.parametrize(
    ("method", "fault", "message"),
    [
        ("__call__", with_a_rounded_position, "in bfloat16, its output is far .* token 270"),
        ("init_cache", lambda self, batch, _: jnp.zeros((batch, 1, 16), self.dtype), "changes the type of its cache"),
    ],
    ids=["positions", "cache"],
)
def test_the_check_catches_in_bfloat16(method, fault, message):
    def extend(self, x, cache, seq_lengths=None):
        return Echo.extend(self, x.astype("float32"), cache, seq_lengths)

    with pytest.raises(AssertionError, match=message):
        check_mixer(type("Faulty", (TypedEcho,), {method: fault, "extend": extend}))


def test_a_kind_cannot_be_taken_twice():
    with pytest.raises(InputError, match=r"'window', which jaxattn\.layers\.sliding_window has taken"):
        type("Mine", (Echo,), {"kind": "window"})


def test_nan_in_padding_reaches_no_layer_of_a_users_nor_its_gradient():
    class Normalising(Echo):
        def __call__(self, x, segment_ids=None):
            projected = x @ self.matrix
            return projected / jnp.linalg.norm(projected, axis=-1, keepdims=True)

    segment_ids, x = np.array([[0, -1, -1]]), np.float32([[[1, 2], [np.nan, np.inf], [0, 0]]])
    gradient = jax.jit(jax.grad(lambda layer, x, ids: layer(x, segment_ids=ids)[0, 0, 0]))
    layer = Normalising(2, rngs=None)
    alone = gradient(layer, x[:, :1], None).matrix[...]
    np.testing.assert_allclose(gradient(layer, x, segment_ids).matrix[...], alone, rtol=1e-6, equal_nan=False)
