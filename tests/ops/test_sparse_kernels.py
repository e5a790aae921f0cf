"""What is particular to the sparse ops' Hopper kernels: many tiles, odd sizes, and what the compiler makes of them."""

import functools
import re

import jax
import numpy as np
import pytest
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.sharding import AxisType, PartitionSpec

from jaxattn import ops
from jaxattn.ops.documents import Past
from jaxattn.ops.sparse import mosaic_gpu
from jaxattn.ops.sparse.mosaic_gpu.indexed import byte_in_line, swizzled_offset
from jaxattn.ops.sparse.mosaic_gpu.top_k import CHUNK, best_slots
from tests.chips import compile_for_h100, spills
from tests.ops.harness import assert_matches_reference, normal, running, segments, values

bf16 = functools.partial(normal, dtype="bfloat16")


@pytest.mark.parametrize("chunks", [2, pytest.param(5, marks=pytest.mark.slow, id="in pieces")])
def test_the_best_slots_are_exact_however_close_the_scores(chunks):
    keys, top_k, rng = chunks * CHUNK, 100, np.random.default_rng(0)
    rows = {
        "spread": rng.standard_normal(keys) * 10.0 ** rng.integers(-30, 30, keys),
        "the last bits apart": -1 - rng.integers(0, 3000, keys) * 2.0**-23,
        "all tied": np.full(keys, 3.0),
        "a few above zeros of both signs": np.where(rng.random(keys) < 0.005, 1, rng.choice([0.0, -0.0], keys)),
        "infinite": rng.choice([-np.inf, np.inf], keys, p=[0.995, 0.005]),
        "just enough": rng.standard_normal(keys),
        "padding": rng.standard_normal(keys),
    }
    first = np.array([5, 0, 7, 0, 0, CHUNK - 50, 9])
    last = np.array([keys - 192, keys - 1, CHUNK + 30, keys - 1, keys - 1, CHUNK + 49, 8])
    scores = np.stack(list(rows.values())).astype("float32")
    scores[0, last[0] + 1 :] = np.nan
    with running("mosaic_gpu"):
        found = values(best_slots, {"scores": scores[None], "past": Past(*np.int32([[first], [last]]))}, top_k=top_k)[0]
    for name, row, low, high, slots in zip(rows, scores, first, last, found, strict=True):
        expected = np.sort(low + np.argsort(row[low : high + 1], kind="stable")[-top_k:]).tolist()
        assert slots.tolist() == expected + [-1] * (top_k - len(expected)), name


def scattered(keys, top_k):
    """A query with every slot filled, one whose first tile is empty and whose others have holes, and one with none."""
    rng = np.random.default_rng(0)
    indices = np.stack([rng.permutation(keys)[:top_k] for _ in range(3)])
    indices[1, :64] = indices[1, ::3] = indices[2] = -1
    return indices[None].astype(np.int32)


@pytest.mark.parametrize(
    "heads, key_heads, dim, value, keywords",
    [
        (4, 2, 16, 12, {"softcap": 2.0, "scale": -0.5}),
        pytest.param(16, 1, 128, 128, {}, marks=pytest.mark.slow),
        pytest.param(40, 2, 256, 128, {}, marks=pytest.mark.slow),
        pytest.param(70, 1, 192, 64, {}, marks=pytest.mark.slow),
        pytest.param(8, 1, 576, None, {}, marks=pytest.mark.slow, id="latent"),
    ],
)
def test_attention_gathers_over_many_tiles(heads, key_heads, dim, value, keywords):
    def attend(q, k, v=None, **keywords):
        return ops.sparse_attention(q, k, k if v is None else v, scattered(3000, 150), return_lse=True, **keywords)

    inputs = {"q": bf16(0, 1, 3, heads, dim), "k": bf16(1, 1, 3000, key_heads, dim)}
    inputs |= {"v": bf16(2, 1, 3000, key_heads, value)} if value else {}
    assert_matches_reference(attend, "mosaic_gpu", inputs, **keywords)


@pytest.mark.slow
def test_blocks_share_out_the_keys_of_few_queries():
    inputs = {"q": bf16(0, 1, 3, 4, 16), "k": bf16(1, 1, 3000, 2, 16), "v": bf16(2, 1, 3000, 2, 12)}
    indices = scattered(3000, 400)
    indices[0, 1, :200] = -1  # a whole piece is empty
    assert_matches_reference(ops.sparse_attention, "mosaic_gpu", inputs, indices=indices, return_lse=True)


@pytest.mark.slow
@pytest.mark.parametrize("length, index_heads", [(1, 3), (3, 3), (3, 9)], ids=["one query", "narrow", "wide"])
def test_a_long_past_is_scored_in_runs(length, index_heads):
    inputs = indexed_inputs(length, 2300, index_heads=index_heads)
    index, keywords = {name: x for name, x in inputs.items() if "index" in name}, {"q_offset": 2200, "window": 1300}
    with running("mosaic_gpu"):
        found = values(ops.select_tokens, index, top_k=40, backend="mosaic_gpu", **keywords)
    expected = values(ops.select_tokens, index, top_k=40, backend="reference", **keywords)
    np.testing.assert_array_equal(np.sort(found), np.sort(expected))
    assert_matches_reference(ops.indexer_loss, "mosaic_gpu", inputs, lse=np.full((1, length, 2), 7.0), **keywords)


@pytest.mark.slow
@pytest.mark.parametrize("dim, value", [(16, 12), (192, 128)])
def test_a_short_sequence_takes_a_masked_pass(dim, value):
    index = {name: x for name, x in indexed_inputs(150, 301).items() if name.startswith("index")}
    indices = values(ops.select_tokens, index, top_k=9, q_offset=151, segment_ids=segments([160, 130, -11]))
    inputs = {"q": bf16(0, 1, 150, 2, dim), "k": bf16(1, 1, 301, 1, dim), "v": bf16(2, 1, 301, 1, value)}
    program = jax.make_jaxpr(lambda: ops.sparse_attention(**inputs, indices=indices, backend="mosaic_gpu"))()
    assert "attention_forward" in str(program)
    assert_matches_reference(ops.sparse_attention, "mosaic_gpu", inputs, indices=indices, return_lse=True)


def indexed_inputs(length, keys, heads=2, key_heads=1, dim=16, index_heads=2):
    return {
        "index_q": bf16(0, 1, length, index_heads, 8),
        "index_k": bf16(1, 1, keys, 8),
        "index_w": normal(2, 1, length, index_heads) / index_heads,
        "q": bf16(3, 1, length, heads, dim),
        "k": bf16(4, 1, keys, key_heads, dim),
    }


@pytest.mark.slow
@pytest.mark.parametrize(
    "sizes", [{"heads": 6, "key_heads": 2}, {"index_heads": 20}, {"heads": 70, "dim": 576, "index_heads": 66}]
)
def test_the_loss_gathers_over_many_tiles(sizes):
    inputs = indexed_inputs(3, 3000, **sizes)
    assert_matches_reference(ops.indexer_loss, "mosaic_gpu", inputs, indices=scattered(3000, 150), softcap=2.0)


@pytest.mark.slow
def test_the_dense_loss_adds_up_blocks_of_queries(monkeypatch):
    monkeypatch.setattr(mosaic_gpu, "SCORES_AT_ONCE", 1)
    keywords = {"segment_ids": segments([-3, 150, 40, -7]), "window": 70}
    assert_matches_reference(ops.indexer_loss, "mosaic_gpu", indexed_inputs(200, 200), **keywords)


@pytest.mark.slow
def test_vmap():
    def mapped(backend, **inputs):
        def layer(q, k, **index):
            indices = ops.select_tokens(**index, top_k=5, q_offset=30, backend=backend)
            out, lse = ops.sparse_attention(q, k, k, indices, return_lse=True, backend=backend)
            return out, ops.indexer_loss(**index, q=q, k=k, indices=indices, lse=lse, backend=backend)

        return jax.vmap(layer)(**inputs)

    inputs = {name: np.stack([x, x[:, ::-1]]) for name, x in indexed_inputs(2, 40).items()}
    assert_matches_reference(mapped, "mosaic_gpu", inputs)


@pytest.mark.parametrize("swizzle", [128, *(pytest.param(size, marks=pytest.mark.slow) for size in (32, 64))])
def test_rows_land_where_a_swizzled_buffer_keeps_them(swizzle):
    """Against the definition: the bytes in tiles of 8 rows, then address bits from 7 flipping those from 4."""
    row, byte = np.indices((64, 384))
    tiled = np.arange(row.size).reshape(8, -1, 8, swizzle).transpose(0, 2, 1, 3).reshape(row.shape)
    expected = tiled ^ ((tiled >> 7 & swizzle // 16 - 1) << 4)
    np.testing.assert_array_equal(swizzled_offset(row, byte, 384, swizzle), expected)


@pytest.mark.slow
def test_a_gather_copies_every_piece_and_eight_threads_at_a_time_share_no_bank():
    row, piece = np.indices((64, 8))
    byte = byte_in_line(row, piece)
    np.testing.assert_array_equal(np.sort(byte), 16 * piece)
    banks = swizzled_offset(row, byte, 256, 128) % 128
    together = banks.reshape(32, 2, 2, 4).swapaxes(1, 2).reshape(64, 8)  # four pieces of each of two rows
    np.testing.assert_array_equal(np.sort(together), 16 * piece)


def shapes(length=4096, heads=16, dim=128, index=(4, 64), dtype="bfloat16", latent=False, key_heads=1):
    sizes = {"index_q": index, "index_k": index[1:], "index_w": index[:1], "q": (heads, dim), "k": (key_heads, dim)}
    sizes |= {} if latent else {"v": (key_heads, dim)}
    return {name: jax.ShapeDtypeStruct((1, length, *size), dtype) for name, size in sizes.items()}


def layer_core(arrays, top_k=64, dense=False, softcap=None):
    """Both passes of selection, attention and the KL."""

    def forward(q, k, v=None, **index):
        keywords = {"backend": "mosaic_gpu", "softcap": softcap}
        indices = ops.select_tokens(**index, top_k=top_k, backend="mosaic_gpu")
        out, lse = ops.sparse_attention(q, k, k if v is None else v, indices, return_lse=True, **keywords)
        return out, ops.indexer_loss(**index, q=q, k=k, indices=None if dense else indices, lse=lse, **keywords)

    results, pull_back = jax.vjp(lambda arrays: forward(**arrays), arrays)
    return results, pull_back(results)


@pytest.mark.parametrize(
    "sizes, named",
    [
        ({"dtype": "float32"}, "float32 inputs"),
        ({"dim": 576}, "keys apart from values over 256 wide"),
        ({"dim": 640, "latent": True}, "a latent over 576 wide"),
        ({"index": (4, 320)}, "indexer keys over 256 wide"),
        ({"length": 2**19}, "arrays of 2**30 elements"),
    ],
)
def test_what_the_kernels_cannot_do_is_named(sizes, named):
    with pytest.raises(ValueError, match=re.escape(named)):
        jax.eval_shape(layer_core, shapes(**sizes))


def test_a_target_too_large_is_named_though_every_input_fits():
    arrays = shapes(length=2**16, heads=16, key_heads=16)
    jax.eval_shape(functools.partial(layer_core, top_k=512), arrays)
    with pytest.raises(ValueError, match=r"indexer_loss.*arrays of 2\*\*30 elements"):
        jax.eval_shape(functools.partial(layer_core, top_k=1024), arrays)


@pytest.mark.slow
def test_lowers_for_cuda():
    text = jax.jit(layer_core).trace(shapes()).lower(lowering_platforms=("cuda",)).as_text()
    assert text.count("custom_call @mosaic_gpu") == 7


@pytest.mark.slow
@pytest.mark.oldest_jax
@pytest.mark.parametrize("dense", [False, True])
def test_lowers_under_shard_map_with_queries_split_and_keys_shared(dense):
    mesh, split = jax.make_mesh((2,), ("time",), (AxisType.Auto,)), PartitionSpec(None, "time")
    specs = {name: PartitionSpec() if name in ("k", "v", "index_k") else split for name in shapes()}

    @jax.shard_map(mesh=mesh, in_specs=(specs,), out_specs=split)
    def layer(arrays):
        q, k, v = (arrays.pop(name) for name in "qkv")
        keywords = {"q_offset": jax.lax.axis_index("time") * q.shape[1], "backend": "mosaic_gpu"}
        indices = ops.select_tokens(**arrays, top_k=64, **keywords)
        loss = ops.indexer_loss(**arrays, q=q, k=k, indices=None if dense else indices, **keywords)
        return loss + ops.sparse_attention(q, k, v, indices, backend="mosaic_gpu").sum((2, 3))

    gradients = jax.jit(jax.grad(lambda arrays: layer(arrays).sum()))
    text = gradients.trace(shapes()).lower(lowering_platforms=("cuda",)).as_text()
    assert text.count("stablehlo.all_reduce") == 3  # of the three that are shared


BUILDS = {
    "128K": ({"length": 2**17}, {"top_k": 2048}),
    "dense phase": ({"length": 2**17, "dim": 64, "dtype": "float16"}, {"dense": True, "softcap": 30.0}),
    "widest": ({"dim": 256, "index": (4, 256)}, {"softcap": 30.0}),
    "DeepSeek-V3.2": ({"heads": 128, "dim": 576, "index": (64, 128), "latent": True}, {}),
    "16 heads on a latent": ({"heads": 16, "dim": 576, "index": (2, 128), "latent": True}, {}),
    "32 heads on a latent": ({"heads": 32, "dim": 576, "index": (32, 128), "latent": True}, {"softcap": 30.0}),
    "short": ({}, {"top_k": 512}),
}


def marks_of_build(name):
    """The oldest JAX builds each kernel too, but only one of the latents."""
    return [] if name.endswith("on a latent") else [pytest.mark.oldest_jax]


@pytest.mark.h100
@pytest.mark.parametrize(
    "sizes, keywords", [pytest.param(*BUILDS[name], id=name, marks=marks_of_build(name)) for name in BUILDS]
)
def test_compiles_for_an_h100_without_spills_in_16_gib(sizes, keywords, monkeypatch, capfd, request):
    monkeypatch.setenv("MOSAIC_GPU_DUMP_PTXAS", "1")
    compiled = compile_for_h100(functools.partial(layer_core, **keywords), shapes(**sizes))
    found = spills("".join(capfd.readouterr()))
    assert found.keys() >= ({"attention_dq"} if "short" in request.node.name else {"sparse_backward"})
    assert set(found.values()) == {0}, found
    assert compiled.memory_analysis().temp_size_in_bytes < 16 << 30


@pytest.mark.h100
@pytest.mark.oldest_jax
def test_a_decoding_step_spreads_over_an_h100_without_spills(monkeypatch, capfd):
    def step(q, k, v, **index):
        indices = ops.select_tokens(**index, top_k=2048, q_offset=2**17 - 1, backend="mosaic_gpu")
        return ops.sparse_attention(q, k, v, indices, backend="mosaic_gpu")

    def recorded(*arguments, grid, kernel_name, **keywords):
        grids.append((kernel_name, *grid))
        return kernel(*arguments, grid=grid, kernel_name=kernel_name, **keywords)

    grids, kernel = [], plgpu.kernel
    monkeypatch.setattr(plgpu, "kernel", recorded)
    monkeypatch.setenv("MOSAIC_GPU_DUMP_PTXAS", "1")
    arrays = {
        name: jax.ShapeDtypeStruct((8, 2**17 if name[-1] in "kv" else 1, *x.shape[2:]), x.dtype)
        for name, x in shapes().items()
    }
    compile_for_h100(lambda arrays: step(**arrays), arrays)
    assert grids == [("chosen_index_scores", 1024), ("top_k", 64), ("top_k", 8), ("sparse_forward", 128)]
    assert set(spills("".join(capfd.readouterr())).values()) == {0}
