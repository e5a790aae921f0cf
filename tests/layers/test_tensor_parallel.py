"""With its heads split over a mesh, each layer gives what one device does, and gathers no head."""

import jax
import numpy as np
import pytest
from flax import nnx

from jaxattn import layers
from jaxattn.errors import InputError
from jaxattn.layers.mixer import MIXERS
from jaxattn.ops.sharding import spec_of
from tests.four_devices import on_four_devices, run_and_find_gathers
from tests.models import KINDS, relative_error, tiny_layer

X = np.random.default_rng(0).normal(size=(2, 12, 16)).astype(np.float32)
IDS = np.array([[0] * 4 + [1] * 8, [0] * 10 + [-1] * 2])
SEQ_LENGTHS = np.array([11, 6])


def train_and_decode(layer, x, segment_ids, seq_lengths):
    def loss(layer, x):
        y, losses = layer.with_losses(x, segment_ids)
        return (y**2).mean() + sum(loss.mean() for loss in losses.values()), y

    gradients, y = jax.grad(loss, (0, 1), has_aux=True)(layer, x)
    prompt, cache = layer.extend(x, layer.init_cache(2, 16), seq_lengths)
    step, cache = layer.extend(x[:, :1], cache)
    return y, gradients, prompt, step, cache


def split_over_data_too(weight, which=0):
    """As FSDP does, along one of a matrix's axes that are still whole."""
    spec = list(spec_of(weight))
    whole_axes = [axis for axis, size in enumerate(weight.shape) if spec[axis] is None and size % 2 == 0]
    if weight.ndim > 1 and whole_axes:
        spec[whole_axes[which]] = "data"
    return jax.sharding.reshard(weight, jax.P(*spec))


def compare_with_one_device(kind, keywords, mesh_shape=(2, 2), most_gathered=0, fsdp=False):
    sizes = {"heads": 4}
    if "indexer" in MIXERS[kind].auxiliary:
        # Of the default two channels a LayerNorm leaves only two keys, and rounding would choose among their copies.
        sizes["index_dim"] = 8
    layer = tiny_layer(kind, **sizes | keywords)
    expected = jax.jit(train_and_decode)(layer, X, IDS, SEQ_LENGTHS)
    with jax.set_mesh(jax.make_mesh(mesh_shape, ("data", "model"))):
        split = layers.shard_heads(jax.device_put(layer, jax.P()), "model")
        if fsdp:
            split = jax.tree.map(split_over_data_too, split)
        arguments = jax.device_put((X, IDS, SEQ_LENGTHS), jax.P("data"))
        found, gathers = run_and_find_gathers(train_and_decode, split, *arguments)
    assert max(gathers, default=0) <= most_gathered, gathers
    for actual, wanted in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        if np.any(wanted):
            assert relative_error(actual, wanted) < 1e-4

    def share_on_a_device(x):
        return x.addressable_shards[0].data.size / x.size

    cache = found[-1]
    cached = cache.kv[0] if hasattr(cache, "kv") else max(cache.state, cache.tail, key=np.size)
    projection = split.q if hasattr(split, "q") else split.out
    return share_on_a_device(projection.kernel[...]), share_on_a_device(cached)


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_on_a_2_by_2_mesh(kind):
    weights, cache = on_four_devices(compare_with_one_device, kind, {"groups": 2} if kind == "mamba2" else {})
    has_one_key_head = kind.startswith("mla") or kind == "compressed"
    assert weights == 1 / 2
    assert cache == (1 / 2 if has_one_key_head else 1 / 4)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "keywords", "mesh_shape"),
    [
        ("attention", {"qk_norm": "across-heads", "output_gate": True, "qkv_bias": True, "out_bias": True}, (2, 2)),
        ("window", {"kv_heads": 2, "sink_tokens": 2, "cache_positions": True, "sink_logits": True}, (1, 4)),
        ("compressed", {"top_k": None, "output_groups": 2}, (2, 2)),
    ],
    ids=str,
)
def test_options(kind, keywords, mesh_shape):
    on_four_devices(compare_with_one_device, kind, keywords, mesh_shape)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "keywords"), [("mamba2", {}), ("gated-deltanet", {"key_heads": 1, "negative_eigenvalues": True})], ids=str
)
def test_only_a_key_head_that_devices_share_is_sent_to_them(kind, keywords):
    one_head_of_a_sequence = X.shape[1] * 4
    on_four_devices(compare_with_one_device, kind, keywords, (2, 2), one_head_of_a_sequence)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["kda", "mla"])
def test_matrices_may_also_be_split_along_the_batchs_axis(kind):
    weights, _ = on_four_devices(compare_with_one_device, kind, {}, (2, 2), np.inf, True)
    assert weights == 1 / 4


def trace_with_fsdp(kind, splits_heads, which):
    with jax.set_mesh(jax.make_mesh((2, 2), ("data", "model"))):
        layer = jax.device_put(tiny_layer(kind, heads=4), jax.P())
        if splits_heads:
            layer = layers.shard_heads(layer, "model")
        layer = jax.tree.map(lambda weight: split_over_data_too(weight, which), layer)
        arguments = jax.device_put((X, IDS, SEQ_LENGTHS), jax.P("data"))
        y, (gradients, _), *_ = jax.eval_shape(train_and_decode, layer, *arguments)
    assert spec_of(y) == ("data", None, None)
    assert list(map(spec_of, jax.tree.leaves(gradients))) == list(map(spec_of, jax.tree.leaves(layer)))


@pytest.mark.slow
@pytest.mark.parametrize(("splits_heads", "which"), [(True, 0), (False, -1)])
@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_traces_with_fsdp_and_its_gradients_are_split_as_its_weights(kind, splits_heads, which):
    on_four_devices(trace_with_fsdp, kind, splits_heads, which)


@pytest.mark.slow
@pytest.mark.skipif(jax.device_count() < 2, reason="needs two devices")
@pytest.mark.parametrize("kind", KINDS)
def test_a_users_rule_that_splits_every_kernel_traces(kind):
    def by_rule(path, weight):
        name = jax.tree_util.keystr(path, simple=True, separator=".")
        spec = jax.P() if "kernel" not in name else jax.P("model") if name.startswith("out.") else jax.P(None, "model")
        stays_whole = name.startswith("groups.") or weight.shape[-1] % 2
        return jax.device_put(weight, jax.P() if stays_whole else spec)

    with jax.set_mesh(jax.make_mesh((2,), ("model",))):
        layer = jax.tree.map_with_path(by_rule, tiny_layer(kind, heads=4, head_dim=4))
        y, *_ = jax.eval_shape(train_and_decode, layer, X, IDS, SEQ_LENGTHS)
    assert y.shape == X.shape and not any(y.sharding.spec)


@pytest.mark.slow
@pytest.mark.skipif(jax.device_count() < 2, reason="needs two devices")
@pytest.mark.parametrize("kind", KINDS)
def test_a_stack_of_layers_is_split_as_one_layer_is_and_can_be_captured(kind):
    layer = tiny_layer(kind, heads=4)
    stack = jax.tree.map(lambda weight: np.stack([weight] * 2), layer)

    def specs(module):
        return [spec_of(weight) for weight in jax.tree.leaves(layers.shard_heads(module, "model"))]

    def attention_weights(layer, x):
        return nnx.capture(layers.shard_heads(layer, "model"), layers.AttentionWeights)(x)[1]

    with jax.set_mesh(jax.make_mesh((1, 2), ("data", "model"))):
        assert specs(stack) == [(None, *spec) for spec in specs(layer)]
        captured = jax.eval_shape(attention_weights, layer, jax.device_put(X, jax.P("data")))
    assert all(weights.sharding.spec[:2] == ("data", "model") for weights in jax.tree.leaves(captured))


@pytest.mark.skipif(jax.device_count() < 2, reason="needs two devices")
def test_what_cannot_be_split_is_refused_by_name():
    layer = nnx.eval_shape(lambda: layers.GatedDeltaNet(12, heads=3, rngs=nnx.Rngs(0)))
    with pytest.raises(InputError, match=r"needs jax\.set_mesh"):
        layers.shard_heads(layer, "model")
    with (
        jax.set_mesh(jax.make_mesh((2,), ("model",))),
        pytest.raises(InputError, match="can't split heads=3"),
    ):
        layers.shard_heads(layer, "model")
