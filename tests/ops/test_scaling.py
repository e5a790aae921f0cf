"""What the `xla` backend promises about memory, work and sharding."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding, PartitionSpec

from benchmarks import traffic
from benchmarks.gpus import bytes_moved, launches
from jaxattn import ops
from jaxattn.ops.attention.call import Pattern
from jaxattn.ops.attention.xla import bands
from jaxattn.ops.documents import past_of_queries
from tests.chips import compile_for_gpu, compile_for_h100
from tests.ops.harness import assert_close, normal, segments, slow_unless, values


def sparse(x, ids):
    index = x, x[:, :, 0], x[..., 0]
    indices = ops.select_tokens(*index, top_k=8, segment_ids=ids)
    loss = ops.indexer_loss(*index, x, x, indices=indices, segment_ids=ids)
    return ops.sparse_attention(x, x, x, indices).sum() + loss.sum()


LOSSES = {
    "attention": lambda x, ids: ops.attention(x, x, x, segment_ids=ids, backend="xla").sum(),
    "linear": lambda x, ids: ops.linear_attention(x, x, x, segment_ids=ids, backend="xla")[0].sum(),
    "delta": lambda x, ids: ops.delta_rule(x, x, x, x[..., 0], segment_ids=ids, backend="xla")[0].sum(),
    "sparse": sparse,
    "dense KL": lambda x, ids: ops.indexer_loss(x, x[:, :, 0], x[..., 0], x, x, segment_ids=ids).sum(),
}


@pytest.mark.parametrize("op", [slow_unless(op == "attention", op) for op in LOSSES])
def test_memory_is_linear_in_length_backward_pass_included(op):
    def temporary_bytes(length):
        x, ids = jax.ShapeDtypeStruct((1, length, 2, 16), "float32"), jax.ShapeDtypeStruct((1, length), "int32")
        return jax.jit(jax.grad(LOSSES[op])).lower(x, ids).compile().memory_analysis().temp_size_in_bytes

    assert temporary_bytes(20480) <= 11 * temporary_bytes(2048)


@pytest.mark.slow
@pytest.mark.parametrize("queries", [2048, 1])
def test_packed_attention_copies_no_more_than_plain_attention(queries):
    def temporary_bytes(ids):
        q, k = (jax.ShapeDtypeStruct((2, length, 4, 64), "float32") for length in (queries, 2048))
        attend = jax.jit(lambda q, k, v, ids: ops.attention(q, k, v, window=256, q_offset=0, segment_ids=ids))
        return attend.lower(q, k, k, ids).compile().memory_analysis().temp_size_in_bytes

    bytes_of_keys = 2 * 2048 * 4 * 64 * 4
    assert temporary_bytes(jax.ShapeDtypeStruct((2, 2048), "int32")) < temporary_bytes(None) + bytes_of_keys / 4


def test_selection_for_a_batch_of_single_tokens_copies_no_keys():
    q, k, w = (jax.ShapeDtypeStruct(shape, "float32") for shape in ((8, 1, 2, 64), (8, 4096, 64), (8, 1, 2)))
    select = jax.jit(lambda *index: ops.select_tokens(*index, top_k=8, q_offset=4095))
    assert select.lower(q, k, w).compile().memory_analysis().temp_size_in_bytes < k.size  # a quarter of their bytes


@pytest.mark.parametrize(
    "pattern, lengths, count",
    [
        (Pattern(), [3200], 100),
        (Pattern(window=65), [3200], 3),
        (Pattern(window=65, sink_tokens=4), [320, 2880], 3),
        (Pattern(), [3140, 60], 2),
        (Pattern(), [3000, -200], 0),
    ],
)
def test_attention_visits_only_the_tiles_that_it_needs(pattern, lengths, count):
    @jax.jit
    def visited():
        last_block = jax.tree.map(lambda x: x[:, None], past_of_queries(1, 32, 3200, segments(lengths), 3168))
        stage = bands.Stage(0, 32, turns=1, blocks=1, size=32, width=32, slides=True, skips=True)
        return bands.band_count(stage, pattern, last_block, 3200)

    assert int(visited()) == count


def built_for_an_h100(op, length=4096, **keywords):
    """Both passes of one layer's packed call at the 125M size."""

    def both(q, k, ids):
        extra = {"beta": q[..., 0], "log_decay": q[..., 1]} if op is ops.delta_rule else {}
        arrays = (k, k, q) if extra else (q, k, k)
        out, pull_back = jax.vjp(lambda x, y: op(*x, **y, segment_ids=ids, **keywords, backend="xla"), arrays, extra)
        return out, pull_back(out)

    q, k = (jax.ShapeDtypeStruct((4, length, heads, 128), "bfloat16") for heads in (8, 2))
    return compile_for_h100(both, q, k, jax.ShapeDtypeStruct((4, length), "int32"))


@pytest.mark.h100
@pytest.mark.parametrize(
    "keywords, most",
    [
        ({}, 250),
        pytest.param({"window": 512}, 60, marks=pytest.mark.oldest_jax),
        ({"window": 512, "sink_tokens": 4, "global_every": 256}, 120),
    ],
    ids=["full", "window", "lasting tokens"],
)
def test_on_an_h100_attention_never_waits_for_the_host_and_its_memory_is_linear(keywords, most):
    short, long = (built_for_an_h100(ops.attention, length, **keywords) for length in (4096, 32768))
    assert launches(short).waits == launches(long).waits == 0
    assert launches(short).kernels < most
    assert long.memory_analysis().temp_size_in_bytes < 9 * short.memory_analysis().temp_size_in_bytes


@pytest.mark.h100
def test_on_an_h100_the_delta_rule_launches_less_than_four_kernels_a_chunk():
    counted = launches(built_for_an_h100(ops.delta_rule))
    assert counted.kernels < 4 * 64 and not counted.waits


@pytest.mark.h100
@pytest.mark.parametrize("name, gigabytes", [("Gated DeltaNet", 12), ("KDA", 22)])
def test_on_an_a100_the_delta_rule_moves_few_bytes(name, gigabytes):
    compiled = compile_for_gpu("a100", *traffic.both_passes(name, "xla"))
    assert 1e9 < bytes_moved(compiled) <= gigabytes * 1e9


@pytest.mark.h100
@pytest.mark.oldest_jax
def test_on_an_h100_selection_neither_sorts_nor_waits():
    index = [jax.ShapeDtypeStruct((4, 1024, *rest), "bfloat16") for rest in ((4, 64), (64,), (4,))]
    assert launches(compile_for_h100(lambda *x: ops.select_tokens(*x, top_k=512, backend="xla"), *index))[1:] == (0, 0)


@pytest.mark.h100
@pytest.mark.oldest_jax
def test_the_count_of_an_h100s_launches_sees_loops_waits_and_sorts():
    def program(x, count):
        x = jax.lax.fori_loop(0, 50, lambda _, x: jnp.sort(jnp.sin(x)), x)
        return jax.lax.fori_loop(0, count, lambda _, x: jnp.cos(x), x)

    counted = launches(compile_for_h100(program, jax.ShapeDtypeStruct((64,), "float32"), jnp.int32(3)))
    assert counted.kernels > 100 and counted.waits == 1 and counted.sorts >= 50


@pytest.mark.skipif(jax.device_count() < 2, reason="needs two devices")
@pytest.mark.parametrize("op", [slow_unless(op == "attention", op) for op in LOSSES])
def test_a_sharded_batch(op):
    x, ids = 0.2 * normal(0, 2, 40, 2, 16), segments([13, 27], [-4, 36])
    gradient = jax.jit(jax.grad(LOSSES[op]))
    expected = gradient(x, ids)
    for axis_type in (AxisType.Auto, AxisType.Explicit):
        mesh = jax.make_mesh((2,), ("rows",), (axis_type,), devices=jax.devices()[:2])
        rows = NamedSharding(mesh, PartitionSpec("rows"))
        with jax.set_mesh(mesh):
            found = gradient(*jax.device_put((x, ids), rows))
        assert found.sharding.is_equivalent_to(rows, found.ndim)
        assert_close(found, expected, 1e-5)
    by_hand = jax.shard_map(jax.grad(LOSSES[op]), mesh=mesh, in_specs=rows.spec, out_specs=rows.spec)
    assert_close(jax.jit(by_hand)(*jax.device_put((x, ids), rows)), expected, 1e-5)


def test_a_window_on_a_sequence_too_long_for_dense_work():
    v = np.arange(1 << 18, dtype=np.float32).reshape(1, -1, 1, 1)
    out = values(ops.attention, {"q": 0 * v, "k": v, "v": v}, window=4, backend="xla")
    np.testing.assert_array_equal(out[:, 3:], v[:, 3:] - 1.5)
