"""What the `xla` backend promises about memory, work and sharding."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding, PartitionSpec

from jaxattn import ops
from jaxattn.ops.attention.call import Pattern
from jaxattn.ops.attention.xla import _Plan
from jaxattn.ops.documents import past_of_queries
from tests.ops.harness import assert_close, case, normal, segments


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


@pytest.mark.parametrize("op", LOSSES)
def test_memory_is_linear_in_length_backward_pass_included(op):
    def temporary_bytes(length):
        x, ids = jax.ShapeDtypeStruct((1, length, 2, 16), "float32"), jax.ShapeDtypeStruct((1, length), "int32")
        return jax.jit(jax.grad(LOSSES[op])).lower(x, ids).compile().memory_analysis().temp_size_in_bytes

    assert temporary_bytes(20480) <= 11 * temporary_bytes(2048)


def test_selection_for_a_batch_of_single_tokens_copies_no_keys():
    q, k, w = (jax.ShapeDtypeStruct(shape, "float32") for shape in ((8, 1, 2, 64), (8, 4096, 64), (8, 1, 2)))
    select = jax.jit(lambda *index: ops.select_tokens(*index, top_k=8, q_offset=4095))
    assert select.lower(q, k, w).compile().memory_analysis().temp_size_in_bytes < k.size  # a quarter of their bytes


@pytest.mark.parametrize(
    "pattern, lengths, tiles",
    [
        (Pattern(), [3200], range(100)),
        (Pattern(window=65), [3200], [97, 98, 99]),
        (Pattern(window=65, sink_tokens=4), [320, 2880], [10, 97, 98, 99]),
        (Pattern(), [3140, 60], [98, 99]),
        (Pattern(), [3000, -200], []),
    ],
)
def test_attention_visits_only_the_tiles_that_it_needs(pattern, lengths, tiles):
    last_queries = past_of_queries(1, 32, 3200, segments(lengths), 3168)
    order, count = _Plan(pattern, 1.0, None, key_tile=32).tiles_to_visit(last_queries, 100)
    assert order[:count].tolist() == list(tiles)


@pytest.mark.skipif(jax.device_count() < 2, reason="needs two devices")
@pytest.mark.parametrize("op", [case(op, slow=op in ("linear", "dense KL")) for op in LOSSES])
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
    v = jnp.arange(float(1 << 18)).reshape(1, -1, 1, 1)
    out = ops.attention(0 * v, v, v, window=4, backend="xla")
    np.testing.assert_array_equal(out[:, 3:], v[:, 3:] - 1.5)
