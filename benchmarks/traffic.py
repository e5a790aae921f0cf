"""Counts the bytes that the recurrences move on an A100, without one: `python -m benchmarks.traffic`."""

from collections.abc import Callable
from typing import Any

import jax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from benchmarks.gpus import absent_devices, bytes_moved, kernel_costs
from jaxattn import ops
from jaxattn.ops.backends import Backend
from jaxattn.runtime import terminal

_TOKENS = 4, 4096, 8, 128
# Whether the recurrence erases, and the shape of its log decay.
RECURRENCES = {"Mamba-2": (False, _TOKENS[:3]), "Gated DeltaNet": (True, _TOKENS[:3]), "KDA": (True, _TOKENS)}


def both_passes(name: str, backend: Backend) -> tuple[Callable[..., Any], dict, jax.ShapeDtypeStruct]:
    """Returns a function that runs the forward and the backward pass, and the shapes of its two arguments."""
    erases, decay_shape = RECURRENCES[name]
    tokens = jax.ShapeDtypeStruct(_TOKENS, "bfloat16")
    inputs = {"q": tokens, "k": tokens, "v": tokens, "log_decay": jax.ShapeDtypeStruct(decay_shape, "float32")}
    if erases:
        inputs["beta"] = jax.ShapeDtypeStruct(_TOKENS[:3], "float32")
    op: Callable[..., Any] = ops.delta_rule if erases else ops.linear_attention

    def run(inputs: dict, d_out: jax.Array) -> tuple:
        out, pull_back = jax.vjp(lambda inputs: op(**inputs, backend=backend)[0], inputs)
        return out, pull_back(d_out)

    return run, inputs, tokens


def main() -> None:
    on_a100 = NamedSharding(Mesh(absent_devices("a100"), ("device",)), PartitionSpec())
    rows = []
    for name in RECURRENCES:
        run, *shapes = both_passes(name, "xla")
        compiled = jax.jit(run).lower(*jax.tree.map(lambda x: x.update(sharding=on_a100), shapes)).compile()
        by_kernels = sum(kernel.bytes_moved for kernel in kernel_costs(*both_passes(name, "mosaic_mma")))
        rows.append([name, f"{bytes_moved(compiled) / 1e9:.1f}", f"{by_kernels / 1e9:.2f}"])
    terminal.show_table(["both passes of", "GB on xla", "GB in the kernels of mosaic_mma"], rows)


if __name__ == "__main__":
    main()
