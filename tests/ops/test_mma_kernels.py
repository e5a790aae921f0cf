"""What is particular to the `mosaic_mma` kernels. The ops' own tests hold them against the reference."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.sharding import AxisType

from benchmarks import traffic
from benchmarks.gpus import GPUS, kernel_costs
from jaxattn import ops
from jaxattn.ops import ampere, backends, hardware, warpgroup
from jaxattn.ops.attention.gpu.host import HEAD_SIZES
from jaxattn.ops.recurrence.gpu import pieces
from tests.chips import compile_for_gpu, spills
from tests.ops import test_attention_kernels, test_recurrence_kernels
from tests.ops.harness import assert_matches_reference, normal, running, segments
from tests.ops.test_recurrence import arguments
from tests.ops.test_recurrence_kernels import lowered

RECURRENCES = [(op, decay) for op in ("linear_attention", "delta_rule") for decay in ("head", "channel")]
RECURRENCE_KERNELS = ["triangle", "scan", "outputs", "scan_backward", "pair_gradients", "key_gradients"]
EVERYTHING = test_attention_kernels.EVERYTHING


def recurrence_inputs(op, decay, **sizes):
    return test_recurrence_kernels.shapes("linear" if op == "linear_attention" else "delta", decay=decay, **sizes)


def attention_inputs(**sizes):
    q, k, v = test_attention_kernels.shapes(**sizes)
    return {"q": q, "k": k, "v": v, "segment_ids": jax.ShapeDtypeStruct(q.shape[:2], "int32")}


def both_passes(op, **keywords):
    def run(inputs):
        outputs, pull_back = jax.vjp(lambda x: getattr(ops, op)(**x, **keywords, backend="mosaic_mma"), inputs)
        return outputs, pull_back(outputs)[0] | {"segment_ids": None}

    return run


def places_in_registers(layout, shape):
    """Returns the matrix's elements by warp and lane, then in the order of a thread's registers."""
    layout = layout.to_mgpu()
    tiled = layout.tiling.tile_shape(shape)
    places = np.array([layout.tiling.untile_indices(index) for index in np.ndindex(tiled)]).reshape(*tiled, 2)
    of_threads = [axis - 1 for axis in (*layout.partitioned_warp_dims, *layout.partitioned_lane_dims)]
    return np.moveaxis(places, of_threads, range(len(of_threads))).reshape(128, -1, 2)


@pytest.mark.oldest_jax
@pytest.mark.parametrize("shape", [(64, 16), (128, 64)])
def test_a_matrix_is_a_left_operand_as_its_registers_lie(shape):
    """The interpreter knows no layouts, so it would not see a mistake in the step that regroups them."""
    as_operand = places_in_registers(plgpu.Layout.MMA_LHS(jnp.bfloat16), shape)
    np.testing.assert_array_equal(places_in_registers(warpgroup.MATRIX, shape), as_operand)


def test_a_buffer_is_whole_only_after_its_copy_and_has_zeros_for_padding():
    def kernel(source, padding, early, late, buffer):
        with ampere.fetching(ampere.Copy(source, buffer, padding.at[0])):
            early[...] = warpgroup.read(buffer)
        late[...] = warpgroup.read(buffer)

    x = normal(0, 64, 64, dtype="bfloat16")
    is_padding = np.isin(np.arange(64), [0, 31, 32, 40])
    launch = plgpu.kernel(
        kernel,
        out_type=[jax.ShapeDtypeStruct(x.shape, "float32")] * 2,
        scratch_types=[warpgroup.swizzled(x.shape, x.dtype)],
        compiler_params=warpgroup.compiler_params(),
    )
    with running("mosaic_mma"):
        early, late = jax.device_get(jax.jit(launch)(x, ampere.padding_bits(is_padding[None], 64)))
    np.testing.assert_array_equal(late, np.where(is_padding[:, None], 0, x.astype("float32")))
    if hardware.missing_hardware("mosaic_mma"):  # on a card, the copy may well have arrived
        assert np.isnan(early).all()


@pytest.mark.slow
@pytest.mark.parametrize("op, decay", RECURRENCES)
def test_pieces_match_the_reference(op, decay, monkeypatch):
    monkeypatch.setattr(pieces, "_FEWEST_CHUNKS", 1)
    # The state crosses whole pieces in the first row, and stops inside one in the second.
    inputs, keywords = arguments(op, "bfloat16", 251, decay=decay, segment_ids=segments([251], [-3, 140, 108]))
    inputs["log_decay"] *= 0.1
    assert_matches_reference(getattr(ops, op), "mosaic_mma", inputs, **keywords)


@pytest.mark.slow
def test_values_may_be_wider_than_on_hopper():
    inputs, _ = arguments("delta_rule", "bfloat16", 70, value=256)
    assert_matches_reference(ops.delta_rule, "mosaic_mma", inputs)


@pytest.mark.parametrize(
    "capability, expected",
    [
        (7.5, []),
        (8.0, ["mosaic_mma"]),
        (8.9, ["mosaic_mma"]),
        (9.0, ["mosaic_gpu", "mosaic_mma"]),
        (12, ["mosaic_mma"]),
    ],
)
def test_tuning_is_offered_them_from_ampere_on_and_auto_waits_for_it(capability, expected, monkeypatch):
    monkeypatch.setattr(hardware, "compute_capability", lambda: capability)
    with backends.record_choices() as choices:
        jax.eval_shape(lambda x: ops.delta_rule(**x), recurrence_inputs("delta_rule", "head"))
        jax.eval_shape(lambda x: ops.attention(**x), attention_inputs(length=64))
    assert [choice.backend for choice in choices] == ["xla", "xla"]
    for choice in choices:
        assert sorted({x.backend for x in choice.candidates if "mosaic" in x.backend}) == expected


@pytest.mark.slow
def test_gated_deltanet_moves_at_most_three_gigabytes():
    costs = kernel_costs(*traffic.both_passes("Gated DeltaNet", "mosaic_mma"))
    assert [cost.name for cost in costs] == [f"recurrence_mma_{name}" for name in RECURRENCE_KERNELS]
    tokens = 4 * 4096 * 8 * 128 * 2
    assert all(cost.bytes_moved > 4 * tokens for cost in costs)
    assert sum(cost.bytes_moved for cost in costs) <= 3e9


@pytest.mark.slow
def test_every_kernel_fits_the_shared_memory_of_an_l4():
    calls = [(both_passes(op), recurrence_inputs(op, decay, key=128, value=256)) for op, decay in RECURRENCES[2:]]
    calls += [(both_passes("attention"), attention_inputs(dim=dim, value=value)) for dim, value in HEAD_SIZES]
    shared = [cost.shared_bytes for call in calls for cost in kernel_costs(*call)]
    assert min(shared) > 16 * 1024 and max(shared) <= GPUS["l4"].shared_bytes


@pytest.mark.slow
@pytest.mark.oldest_jax
@pytest.mark.skipif(jax.device_count() < 2, reason="needs two devices")
@pytest.mark.parametrize("op, kernels", [("delta_rule", 9), ("attention", 3)])
def test_lowers_under_vmap_and_shard_map_with_heads_split_and_keys_shared(op, kernels):
    if op == "attention":
        inputs, shared = attention_inputs(length=256, heads=2, key_heads=1, dim=64), ("k", "v")
    else:
        inputs, shared = recurrence_inputs(op, "head", length=4096, key_heads=1), ("q", "k")
        del inputs["state"]
    inputs = jax.tree.map(lambda x: x.update(shape=(3, *x.shape)), inputs)
    by_head = jax.P(None, None, None, "heads")
    split = {name: jax.P() if name in (*shared, "segment_ids") else by_head for name in inputs}

    @jax.shard_map(mesh=jax.make_mesh((2,), ("heads",), (AxisType.Auto,)), in_specs=(split,), out_specs=by_head)
    @jax.vmap
    def mapped(inputs):
        return jax.tree.leaves(getattr(ops, op)(**inputs, backend="mosaic_mma"))[0]

    def gradients(inputs):
        out, pull_back = jax.vjp(mapped, inputs)
        return pull_back(out)[0] | {"segment_ids": None}

    text = lowered(gradients, inputs)
    assert text.count("custom_call @mosaic_gpu") == kernels
    assert text.count("stablehlo.all_reduce") == len(shared)


def recurrence_build(op, decay, size):
    inputs = recurrence_inputs(op, decay, batch=4, length=1024, heads=8, key_heads=4, key=size, value=size)
    return op, {}, inputs, [f"recurrence_mma_{name}" for name in RECURRENCE_KERNELS]


def attention_build(dim, value, **keywords):
    kernels = ["forward", "dq", *(["dk_dv"] if dim <= 128 else ["dk", "dv"])]
    return "attention", keywords, attention_inputs(dim=dim, value=value), [f"attention_mma_{name}" for name in kernels]


BUILDS = {
    "a100": [recurrence_build("delta_rule", "head", 128), attention_build(128, 128)],
    "l4": [
        recurrence_build("delta_rule", "channel", 128),
        recurrence_build("linear_attention", "head", 64),
        attention_build(256, 256, **EVERYTHING),
        attention_build(64, 64),
    ],
    "5090": [
        recurrence_build("delta_rule", "channel", 128),
        recurrence_build("delta_rule", "head", 64),
        attention_build(128, 128, softcap=50),
        attention_build(192, 128),
    ],
    "h100": [recurrence_build("linear_attention", "channel", 64)],
}


def temporary_bytes(gpu, op, keywords, inputs):
    return compile_for_gpu(gpu, both_passes(op, **keywords), inputs).memory_analysis().temp_size_in_bytes


@pytest.mark.h100
@pytest.mark.parametrize("gpu", [pytest.param("a100", marks=pytest.mark.oldest_jax), "l4", "5090", "h100"])
def test_builds_without_spills_and_attention_copies_no_padding(gpu, monkeypatch, capfd):
    monkeypatch.setenv("MOSAIC_GPU_DUMP_PTXAS", "1")
    major, minor = GPUS[gpu].capability
    # Mosaic keeps to the first card that a process builds for.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        for op, keywords, inputs, kernels in BUILDS[gpu]:
            temporary = process.submit(temporary_bytes, gpu, op, keywords, inputs).result()
            report = "".join(capfd.readouterr())
            assert spills(report) == dict.fromkeys(kernels, 0)
            assert report.count(f"for 'sm_{major}{minor}") == len(kernels)
            if op == "attention":
                assert temporary < inputs["k"].size  # half of its bytes
