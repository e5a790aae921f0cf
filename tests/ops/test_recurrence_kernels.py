"""What is particular to the delta rule's Hopper kernels. Their values are checked in `test_recurrence.py`."""

import re

import jax
import jax.numpy as jnp
import pytest

from jaxattn import ops
from tests.h100 import compile_for_h100

SIZES = [(64, 64), (64, 128), (128, 64), (128, 128)]


def shapes(batch=2, length=1000, heads=4, key_heads=2, key=64, value=64, dtype="bfloat16", channels=()):
    return {
        "q": jax.ShapeDtypeStruct((batch, length, key_heads, key), dtype),
        "k": jax.ShapeDtypeStruct((batch, length, key_heads, key), dtype),
        "v": jax.ShapeDtypeStruct((batch, length, heads, value), dtype),
        "beta": jax.ShapeDtypeStruct((batch, length, heads), "float32"),
        "log_decay": jax.ShapeDtypeStruct((batch, length, heads, *channels), "float32"),
        "state": jax.ShapeDtypeStruct((batch, heads, key, value), "float32"),
        "segment_ids": jax.ShapeDtypeStruct((batch, length), "int32"),
    }


def forward(inputs):
    return ops.delta_rule(**inputs, backend="mosaic_gpu")


def forward_and_backward(inputs):
    outputs, pull_back = jax.vjp(forward, inputs)
    gradients = pull_back(jax.tree.map(jnp.ones_like, outputs))[0]
    return outputs, gradients | {"segment_ids": None}


def kernels_when_lowered(function, inputs):
    text = jax.jit(function).trace(inputs).lower(lowering_platforms=("cuda",)).as_text()
    return len(re.findall(r"custom_call @mosaic_gpu", text))


@pytest.mark.parametrize(
    "changes, obstacle",
    [
        (dict(channels=[64]), "a decay per channel"),
        (dict(dtype="float32"), "float32 inputs (only bfloat16)"),
        (dict(dtype="float16"), "float16 inputs (only bfloat16)"),
        (dict(key=32), "head size 32"),
        (dict(value=256), "head size 256"),
        (dict(batch=9, length=65536, heads=32, value=128), "arrays of 2**31 elements"),
        (dict(batch=4096, length=1, heads=32, key=128, value=128), "arrays of 2**31 elements"),
        (dict(batch=1, length=2**22), "more than 4194240 tokens in a row"),
        (dict(batch=2**16, length=1), "more than 65535 rows or heads"),
    ],
)
def test_refuses_by_name(changes, obstacle):
    with pytest.raises(ValueError, match=f"mosaic_gpu backend of delta_rule can't do {re.escape(obstacle)}"):
        jax.eval_shape(forward, shapes(**changes))


def test_the_forward_pass_lowers():
    assert kernels_when_lowered(forward, shapes()) == 2


def test_both_passes_lower_under_vmap():
    inputs = jax.tree.map(lambda x: x.update(shape=(3, *x.shape)), shapes(key=128))
    assert kernels_when_lowered(jax.vmap(forward_and_backward), inputs) == 4


def test_both_passes_lower_for_a_sharded_batch():
    mesh = jax.make_mesh((jax.device_count(),), ("data",), axis_types=(jax.sharding.AxisType.Explicit,))
    rows = jax.NamedSharding(mesh, jax.P("data"))
    inputs = jax.tree.map(lambda x: x.update(sharding=rows), shapes(batch=mesh.size, value=128))
    with jax.set_mesh(mesh):
        assert kernels_when_lowered(forward_and_backward, inputs) == 4


@pytest.mark.h100
@pytest.mark.parametrize("key, value", SIZES)
@pytest.mark.parametrize("function, kernels", [(forward, 2), (forward_and_backward, 4)])
def test_compiles_without_spills(function, kernels, key, value, monkeypatch, capfd):
    monkeypatch.setenv("MOSAIC_GPU_DUMP_PTXAS", "1")
    # A kernel that was compiled before is not reported again, so each size has its own length.
    compile_for_h100(function, shapes(length=64 * value, heads=32, key_heads=16, key=key, value=value))
    report = "".join(capfd.readouterr())
    assert re.findall(r"(\d+) bytes spill stores", report) == ["0"] * kernels
    assert "Potential Performance Loss" not in report  # how ptxas says that it serialised wgmma


@pytest.mark.h100
def test_memory_is_linear_in_length():
    short, long = (
        compile_for_h100(forward_and_backward, shapes(batch=1, length=length, heads=16, key=128, value=128))
        for length in (2**14, 2**19)
    )
    assert long.memory_analysis().temp_size_in_bytes <= 1.1 * 2**5 * short.memory_analysis().temp_size_in_bytes
