"""What is particular to the Hopper kernels of `attention`. `test_attention.py` holds them against the reference."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, PartitionSpec

from jaxattn import ops
from jaxattn.ops.attention.call import Pattern
from jaxattn.ops.attention.mosaic_gpu.schedule import Spans, plan
from jaxattn.ops.documents import past_of_queries
from tests.h100 import compile_for_h100
from tests.ops.harness import assert_close, normal, running, segments, values_and_gradients

KERNELS = ["attention_forward", "attention_dq", "attention_dk_dv"]


def shapes(batch=2, length=8192, heads=16, key_heads=4, dim=128, value=None, dtype="bfloat16"):
    sizes = (heads, dim), (key_heads, dim), (key_heads, value or dim)
    return [jax.ShapeDtypeStruct((batch, length, *size), dtype) for size in sizes]


def forward_and_backward(q, k, v, segment_ids=None, window=None):
    def attend(q, k, v):
        return ops.attention(q, k, v, window=window, segment_ids=segment_ids, backend="mosaic_gpu")

    out, pull_back = jax.vjp(attend, q, k, v)
    return pull_back(out)


def between(low, high, size):
    return (np.asarray(low)[..., None] <= np.arange(size)) & (np.arange(size) <= np.asarray(high)[..., None])


@pytest.mark.parametrize(
    "window, segment_ids, queries, q_offset",
    [
        (None, None, 100, None),
        (1, None, 100, None),
        (37, None, 100, None),
        (None, segments([-3, 29, 1, 50, -17], [16, 16, 68], [-100]), 100, None),
        (30, segments([45, -2, 53], [10, -30, 60], [100]), 100, None),
        (30, segments([45, 55], [-10, 90], [100]), 40, jnp.array([33, -5, 80])),
    ],
    ids=["causal", "window of one", "window", "documents", "gaps", "offsets"],
)
def test_the_schedule_visits_and_masks_exactly_the_tiles_that_need_it(window, segment_ids, queries, q_offset):
    keys, rows, columns = 100, 16, 8

    @jax.jit
    def schedules():
        past, pattern = past_of_queries(3, queries, keys, segment_ids, q_offset), Pattern(window)
        spans = Spans(pattern.window_start(past), past.last)
        visible = pattern.visible(past, jnp.arange(keys))
        return (plan(spans, rows, columns), visible), (plan(spans.transposed(keys), rows, columns), visible.mT)

    for schedule, visible in jax.device_get(schedules()):
        visible = np.pad(visible, [(0, 0), (0, -visible.shape[1] % rows), (0, -visible.shape[2] % columns)])
        np.testing.assert_array_equal(between(*schedule.spans, visible.shape[2]), visible)
        tiles = visible.reshape(3, -1, rows, visible.shape[2] // columns, columns)
        visited = between(schedule.start, schedule.stop - 1, tiles.shape[3])
        unmasked = between(schedule.whole_start, schedule.whole_stop - 1, tiles.shape[3])
        np.testing.assert_array_equal(visited, tiles.any((2, 4)))
        np.testing.assert_array_equal(unmasked, tiles.all((2, 4)))


def test_tiles_outside_the_window_are_never_read():
    """Also the one case with float16, a negative scale, and more key tiles than stages."""
    lengths = {"q": 8, "k": 520, "v": 520}
    inputs = {name: normal(seed, 1, lengths[name], 1, 128, dtype="float16") for seed, name in enumerate(lengths)}
    keywords = dict(q_offset=512, window=385, scale=-0.1, return_lse=True)
    poisoned = inputs | {name: inputs[name].at[:, :128].set(jnp.nan) for name in "kv"}
    with running("mosaic_gpu"):
        actual = values_and_gradients(ops.attention, poisoned, backend="mosaic_gpu", **keywords)
    widened = jax.tree.map(lambda x: x.astype("float32"), inputs)
    assert_close(actual, values_and_gradients(ops.attention, widened, backend="reference", **keywords), 2e-3)


@pytest.mark.parametrize(
    "arrays, named",
    [
        (shapes(dtype="float32"), "float32 inputs"),
        (shapes(dim=96), "head size 96"),
        (shapes(dim=256), "head size 256"),
        (shapes(value=64), "values of size 64 on keys of size 128"),
        (shapes(batch=8, length=65536, heads=32), "2**31"),
    ],
)
def test_refusals(arrays, named):
    with pytest.raises(ValueError, match=re.escape(named)):
        jax.eval_shape(forward_and_backward, *arrays)


def test_lowers_for_cuda_with_more_rows_than_a_grid_has_in_y_or_z():
    traced = jax.jit(forward_and_backward).trace(*shapes(batch=70000, length=61, heads=2, key_heads=1, dim=64))
    text = traced.lower(lowering_platforms=("cuda",)).as_text()
    assert text.count("custom_call @mosaic_gpu") == len(KERNELS)


def test_lowers_under_shard_map_with_queries_split_and_keys_shared():
    mesh, split = jax.make_mesh((2,), ("time",), (AxisType.Auto,)), PartitionSpec(None, "time")

    @jax.shard_map(mesh=mesh, in_specs=(split, PartitionSpec(), PartitionSpec()), out_specs=split)
    def attend(q, k, v):
        return ops.attention(q, k, v, q_offset=jax.lax.axis_index("time") * q.shape[1], backend="mosaic_gpu")

    gradients = jax.jit(jax.grad(lambda *arrays: attend(*arrays).sum(dtype="float32"), (0, 1, 2)))
    text = gradients.trace(*shapes()).lower(lowering_platforms=("cuda",)).as_text()
    assert text.count("stablehlo.all_reduce") == 2  # of dk and of dv


@pytest.mark.h100
@pytest.mark.parametrize("dim", [64, 128])
@pytest.mark.parametrize("dtype, key_heads, window", [("bfloat16", 16, None), ("float16", 4, 1024)])
def test_compiles_for_an_h100_without_spills_or_copies(dim, dtype, key_heads, window, monkeypatch, capfd):
    monkeypatch.setenv("MOSAIC_GPU_DUMP_PTXAS", "1")
    q, k, v = shapes(dim=dim, dtype=dtype, key_heads=key_heads)
    segment_ids = jax.ShapeDtypeStruct(q.shape[:2], "int32")
    compiled = compile_for_h100(lambda *arrays: forward_and_backward(*arrays, window), q, k, v, segment_ids)

    report = "".join(capfd.readouterr())
    assert sorted(re.findall(r"entry function '(\w+)_mosaic_gpu_kernel'", report)) == sorted(KERNELS)
    assert re.findall(r"(\d+) bytes spill stores", report) == ["0"] * len(KERNELS)
    # With fewer at launch, the warpgroups that raise their share of registers would wait for ever.
    assert re.findall(r"Used (\d+) registers", report) == ["168"] * len(KERNELS)
    assert "Potential Performance Loss" not in report  # how ptxas says that it serialised the matmuls
    # Only the output and a few numbers for each query and head.
    assert compiled.memory_analysis().temp_size_in_bytes < 1.2 * q.size * q.dtype.itemsize
