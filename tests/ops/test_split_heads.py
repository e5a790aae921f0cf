"""On a mesh that splits the batch and the heads, each op gives what one device does, and gathers nothing."""

import functools
import itertools

import jax
import numpy as np
import pytest

from jaxattn import ops
from jaxattn.ops.backends import record_choices
from tests.four_devices import on_four_devices, run_and_find_gathers
from tests.ops.harness import assert_close, normal, segments

pytestmark = pytest.mark.slow


def attention(x, backend):
    keywords = {"window": 9, "sink_logits": x["sink_logits"], "segment_ids": x["ids"]}
    return ops.attention(x["q"], x["k"], x["v"], **keywords, backend=backend)


def linear_attention(x, backend):
    return ops.linear_attention(x["k"], x["v"], x["q"], log_decay=-x["gate"], segment_ids=x["ids"], backend=backend)[0]


def delta_rule(x, backend):
    keywords = {"log_decay": -x["gate"], "segment_ids": x["ids"], "backend": backend}
    _, state = ops.delta_rule(x["v"], x["k"], x["q"], x["gate"], **keywords)
    return ops.delta_rule(x["v"], x["k"], x["q"], x["gate"], state=state, **keywords)[0]


def sparse(x, backend, block=1, is_dense=False):
    index = x["index_q"], ops.split_blocks(x["index_k"], block, x["ids"])[0].mean(2), x["index_w"]
    keywords = {"block": block, "segment_ids": x["ids"], "backend": backend}
    indices = ops.select_tokens(*index, top_k=4, **keywords)
    out = ops.sparse_attention(x["q"], x["k"], x["v"], indices, block=block, backend=backend)
    kl = ops.indexer_loss(*index, x["q"], x["k"], indices=None if is_dense else indices, **keywords)
    return out + kl[..., None, None]


OPS = {
    "attention": attention,
    "linear_attention": linear_attention,
    "delta_rule": delta_rule,
    "sparse": sparse,
    "sparse blocks, dense KL": functools.partial(sparse, block=2, is_dense=True),
}


def inputs(heads, key_heads, length=24, dim=8, dtype="float32"):
    shapes = {"q": (heads, dim), "k": (key_heads, dim), "v": (key_heads, dim), "index_q": (2, dim), "index_k": (dim,)}
    x = {name: normal(seed, 2, length, *shape) * dim**-0.5 for seed, (name, shape) in enumerate(shapes.items())}
    x = {name: array.astype(dtype) for name, array in x.items()}
    x |= {"gate": np.abs(np.tanh(normal(5, 2, length, heads))), "index_w": normal(6, 2, length, 2)}
    return x | {"sink_logits": normal(7, heads), "ids": segments([9, length - 9], [-4, length - 4])}


def split(x, devices):
    def spec(name):
        if name == "sink_logits":
            return jax.P("model")
        has_heads = name in ("q", "k", "v", "gate") and x[name].shape[2] % devices == 0
        return jax.P("data", None, "model") if has_heads else jax.P("data")

    return {name: jax.device_put(array, spec(name)) for name, array in x.items()}


def both_passes(op, backend, x):
    floats = {name: array for name, array in x.items() if name != "ids"}
    out, pull_back = jax.vjp(lambda floats: OPS[op](x | floats, backend), floats)
    return out, pull_back(out)[0]


def compare_with_one_device(op, backend, heads, key_heads, mesh_shape, axis_type="Explicit", made_explicit=False):
    x = inputs(heads, key_heads)
    run = functools.partial(both_passes, op, backend)
    expected = jax.jit(run)(x)
    with jax.set_mesh(jax.make_mesh(mesh_shape, ("data", "model"), (getattr(jax.sharding.AxisType, axis_type),) * 2)):
        x = split(x, mesh_shape[1])
        if made_explicit:
            run = jax.sharding.explicit_axes(run, in_sharding=(jax.tree.map(lambda x: x.sharding.spec, x),))
        found, gathers = run_and_find_gathers(run, x)
    assert_close(found, expected, 1e-5)
    assert found[0].sharding.shard_shape(found[0].shape)[2] == heads // mesh_shape[1]
    assert not gathers, gathers


@pytest.mark.parametrize("backend", ["xla", "reference"])
@pytest.mark.parametrize("op", OPS)
def test_on_a_2_by_2_mesh(op, backend):
    on_four_devices(compare_with_one_device, op, backend, 4, 2, (2, 2))


@pytest.mark.parametrize("op", ["attention", "delta_rule"])
def test_xla_splits_the_dense_ops_over_auto_axes(op):
    on_four_devices(compare_with_one_device, op, "xla", 4, 2, (2, 2), "Auto")


def test_any_op_is_split_over_auto_axes_that_are_made_explicit_around_it():
    on_four_devices(compare_with_one_device, "sparse", "xla", 4, 2, (2, 2), "Auto", True)


@pytest.mark.parametrize(
    ("op", "heads", "key_heads", "mesh_shape"),
    [("attention", 8, 2, (1, 4)), ("delta_rule", 4, 1, (2, 2)), ("sparse", 6, 3, (2, 2))],
)
def test_key_heads_that_are_too_few_to_split_are_shared(op, heads, key_heads, mesh_shape):
    on_four_devices(compare_with_one_device, op, "reference", heads, key_heads, mesh_shape)


def compare_inside_a_shard_map_over_the_batch(op):
    x = inputs(4, 2)
    run = functools.partial(both_passes, op, "xla")
    expected_out, expected_gradients = jax.jit(run)(x)

    def inside(x, check_vma):
        specs = {name: jax.P() if name == "sink_logits" else jax.P("data") for name in x}
        keywords = {"in_specs": (specs,), "out_specs": jax.P("data"), "axis_names": {"data"}, "check_vma": check_vma}
        mapped = jax.shard_map(functools.partial(OPS[op], backend="xla"), **keywords)
        out, pull_back = jax.vjp(lambda floats: mapped(x | floats), {name: x[name] for name in expected_gradients})
        return out, pull_back(out)[0]

    with jax.set_mesh(jax.make_mesh((2, 2), ("data", "model"))):
        x = split(x, 2)
        with pytest.raises(ValueError, match="give that shard_map check_vma=False"):
            jax.eval_shape(functools.partial(inside, check_vma=True), x)
        found, gathers = run_and_find_gathers(functools.partial(inside, check_vma=False), x)
    assert_close(found, (expected_out, expected_gradients), 1e-5)
    assert not gathers, gathers


@pytest.mark.parametrize("op", ["attention", "delta_rule", "sparse"])
def test_heads_stay_split_inside_a_shard_map_over_another_axis(op):
    on_four_devices(compare_inside_a_shard_map_over_the_batch, op)


@pytest.mark.skipif(jax.device_count() < 2, reason="needs two devices")
@pytest.mark.parametrize(
    ("op", "backend"),
    [
        *itertools.product(("attention", "delta_rule"), ("mosaic_gpu", "mosaic_mma", "mosaic_tpu")),
        ("sparse", "mosaic_gpu"),
    ],
)
def test_a_kernel_gets_only_its_devices_heads(op, backend):
    platform = "tpu" if backend == "mosaic_tpu" else "cuda"
    with jax.set_mesh(jax.make_mesh((1, 2), ("data", "model"))), record_choices() as choices:
        x = split(inputs(4, 2, length=256, dim=128, dtype=jax.numpy.bfloat16), 2)
        traced = jax.jit(functools.partial(both_passes, op, backend)).trace(x)
        text = traced.lower(lowering_platforms=(platform,)).as_text()
    assert {choice.call["heads"] for choice in choices if "heads" in choice.call} == {2}
    assert "custom_call" in text and "all_gather" not in text
