"""What is particular to the Hopper kernels of `attention`. `test_attention.py` holds them against the reference."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, PartitionSpec

from jaxattn import ops
from jaxattn.ops.attention.call import AttentionCall, Pattern
from jaxattn.ops.attention.gpu.host import HEAD_SIZES
from jaxattn.ops.attention.gpu.schedule import Mask, plan
from jaxattn.ops.documents import past_of_queries
from tests.chips import compile_for_h100, spills
from tests.ops.harness import assert_close, normal, running, scaled, segments, values_and_gradients, widened

EVERYTHING = dict(window=1024, sink_tokens=4, softcap=50)


def shapes(batch=2, length=8192, heads=16, key_heads=4, dim=128, value=None, dtype="bfloat16"):
    sizes = (heads, dim), (key_heads, dim), (key_heads, value or dim)
    return [jax.ShapeDtypeStruct((batch, length, *size), dtype) for size in sizes]


def forward_and_backward(q, k, v, segment_ids=None, **keywords):
    def attend(q, k, v):
        return ops.attention(q, k, v, segment_ids=segment_ids, **keywords, backend="mosaic_gpu")

    out, pull_back = jax.vjp(attend, q, k, v)
    return pull_back(out)


def between(low, high, size):
    return (np.asarray(low)[..., None] <= np.arange(size)) & (np.arange(size) <= np.asarray(high)[..., None])


@pytest.mark.parametrize(
    "pattern, segment_ids, queries, q_offset",
    [
        (Pattern(), None, 100, None),
        (Pattern(1), None, 100, None),
        (Pattern(37), None, 100, None),
        (Pattern(), segments([-3, 29, 1, 50, -17], [16, 16, 68], [-100]), 100, None),
        (Pattern(30), segments([45, -2, 53], [10, -30, 60], [100]), 100, None),
        (Pattern(30), segments([45, 55], [-10, 90], [100]), 40, np.array([33, -5, 80])),
        (Pattern(9, sink_tokens=3), segments([45, -2, 53], [-7, 2, 91], [100]), 100, None),
        (Pattern(5, sink_tokens=20), segments([45, 55], [-10, 90], [100]), 40, np.array([33, -5, 60])),
    ],
    ids=["causal", "window of one", "window", "documents", "gaps", "offsets", "sinks", "sinks and offsets"],
)
def test_the_schedule_visits_exactly_the_tiles_that_it_needs(pattern, segment_ids, queries, q_offset):
    keys, rows, columns = 100, 16, 8

    @jax.jit
    def schedules():
        past = past_of_queries(3, queries, keys, segment_ids, q_offset)
        mask, visible = Mask.of(pattern, past), pattern.visible(past, jnp.arange(keys))
        return (plan(mask, rows, columns), visible), (plan(mask.transposed(keys), rows, columns), visible.mT)

    for schedule, visible in jax.device_get(schedules()):
        visible = np.pad(visible, [(0, 0), (0, -visible.shape[1] % rows), (0, -visible.shape[2] % columns)])
        runs = [between(*spans, visible.shape[2]) for spans in schedule.mask if spans]
        np.testing.assert_array_equal(np.any(runs, axis=0), visible)
        tiled = 3, -1, rows, visible.shape[2] // columns, columns
        visits = sum(between(x.start, x.stop - 1, tiled[3]) for x in (schedule.visited, schedule.sinks) if x)
        np.testing.assert_array_equal(visits, visible.reshape(tiled).any((2, 4)))
        unmasked = between(schedule.whole.start, schedule.whole.stop - 1, tiled[3])
        np.testing.assert_array_equal(unmasked, runs[0].reshape(tiled).all((2, 4)))


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["mosaic_gpu", "mosaic_mma"])
def test_tiles_outside_the_window_are_never_read(backend):
    """Also the one case with float16, a negative scale, and more key tiles than stages."""
    lengths = {"q": 8, "k": 520, "v": 520}
    inputs = {name: normal(seed, 1, lengths[name], 1, 128, dtype="float16") for seed, name in enumerate(lengths)}
    keywords = dict(q_offset=512, window=385, scale=-0.1, return_lse=True)
    poisoned = inputs | scaled({name: inputs[name] for name in "kv"}, np.s_[:128], np.nan)
    with running(backend):
        actual = values_and_gradients(ops.attention, poisoned, backend=backend, **keywords)
    expected = values_and_gradients(ops.attention, widened(inputs), backend="reference", **keywords)
    assert_close(actual, expected, 2e-3)


@pytest.mark.parametrize(
    "arrays, named",
    [
        (shapes(dtype="float32"), "float32 inputs"),
        (shapes(dim=320), "keys/values of size 320/320"),
        (shapes(value=264), "keys/values of size 128/264 (at most 256)"),
        (shapes(batch=8, length=65536, heads=32, dim=72), "2**31"),  # once it is padded
        (shapes(batch=8, length=65536, heads=32), "2**31"),
    ],
)
def test_refusals(arrays, named):
    with pytest.raises(ValueError, match=re.escape(named)):
        jax.eval_shape(forward_and_backward, *arrays)


@pytest.mark.oldest_jax
def test_lowers_for_cuda_with_more_rows_than_a_grid_has_in_y_or_z():
    traced = jax.jit(forward_and_backward).trace(*shapes(batch=70000, length=61, heads=2, key_heads=1, dim=64))
    text = traced.lower(lowering_platforms=("cuda",)).as_text()
    assert text.count("custom_call @mosaic_gpu") == 3


@pytest.mark.slow
@pytest.mark.oldest_jax
def test_lowers_under_shard_map_with_queries_split_and_keys_shared():
    mesh, split = jax.make_mesh((2,), ("time",), (AxisType.Auto,)), PartitionSpec(None, "time")

    @jax.shard_map(mesh=mesh, in_specs=(split, PartitionSpec(), PartitionSpec()), out_specs=split)
    def attend(q, k, v):
        q_offset = jax.lax.axis_index("time") * q.shape[1]
        return ops.attention(q, k, v, q_offset=q_offset, **EVERYTHING, backend="mosaic_gpu")

    gradients = jax.jit(jax.grad(lambda *arrays: attend(*arrays).sum(dtype="float32"), (0, 1, 2)))
    text = gradients.trace(*shapes()).lower(lowering_platforms=("cuda",)).as_text()
    assert text.count("stablehlo.all_reduce") == 2  # of dk and of dv


@pytest.mark.h100
@pytest.mark.oldest_jax
def test_padded_heads_and_narrow_tiles_compile_for_an_h100_without_spills(monkeypatch, capfd):
    monkeypatch.setenv("MOSAIC_GPU_DUMP_PTXAS", "1")
    compile_for_h100(lambda *x: forward_and_backward(*x, backend_options={"tile": 64}), *shapes(dim=96, value=64))
    assert spills("".join(capfd.readouterr())) == {f"attention_{name}": 0 for name in ("forward", "dq", "dk_dv")}


@pytest.mark.h100
@pytest.mark.parametrize("dim, value", HEAD_SIZES)
@pytest.mark.parametrize(
    "dtype, key_heads, keywords",
    [
        pytest.param("bfloat16", 16, {}, id="causal"),
        pytest.param("float16", 4, EVERYTHING, id="everything", marks=pytest.mark.oldest_jax),
    ],
)
def test_compiles_for_an_h100_without_spills_or_copies(dim, value, dtype, key_heads, keywords, monkeypatch, capfd):
    monkeypatch.setenv("MOSAIC_GPU_DUMP_PTXAS", "1")
    # This backend zeroes the padding first. That copies bare arguments, and this is about the kernels' copies.
    monkeypatch.setattr(AttentionCall, "without_padding", lambda call: call)
    q, k, v = shapes(dim=dim, value=value, dtype=dtype, key_heads=key_heads)
    segment_ids = jax.ShapeDtypeStruct(q.shape[:2], "int32")
    compiled = compile_for_h100(lambda *arrays: forward_and_backward(*arrays, **keywords), q, k, v, segment_ids)

    report = "".join(capfd.readouterr())
    kernels = ["forward", "dq", *(["dk", "dv"] if dim > (128 if keywords else 192) else ["dk_dv"])]
    assert spills(report) == {f"attention_{name}": 0 for name in kernels}
    # With fewer at launch, the warpgroups that raise their share of registers would wait for ever.
    assert re.findall(r"Used (\d+) registers", report) == ["168"] * len(kernels)
    # Only the output and a few numbers for each query and head.
    assert compiled.memory_analysis().temp_size_in_bytes < 1.2 * q.size * q.dtype.itemsize
