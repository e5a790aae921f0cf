"""Compiles for a GPU or a TPU on a machine that has neither. Needs the `h100` or `tpu` dependency group."""

import functools
import re
import tempfile
from pathlib import Path

import jax
from jax._src.lib import cuda_path
from jax.experimental import topologies
from jax.sharding import AbstractDevice, AbstractMesh, Mesh, NamedSharding, PartitionSpec

from benchmarks.gpus import absent_devices, kernels_for

# XLA starts the assembler for each of its own kernels, which is half of a build's time. No test reads their code.
_PTXAS_FOR_OUR_KERNELS = """#!/bin/sh
if [ "$2" = -o ] && ! grep -q mosaic_gpu "$1"; then echo "not assembled" > "$3"; else exec "{ptxas}" "$@"; fi
"""


def compile_for_h100(function, *arguments):
    return compile_for_gpu("h100", function, *arguments)


def compile_for_gpu(gpu, function, *arguments):
    with kernels_for(gpu):
        return compile_for(absent_devices(gpu)[0], function, *arguments, **_quick_build())


def compile_step_for_h100(train_step):
    """Returns the build of a `TrainStep` on absent H100s, which is good for counting its memory and our kernels.

    Matmuls are left to cuBLAS, which has nothing to compile. That moves a step's bytes by less than 1%.
    """
    options = {
        "xla_gpu_enable_triton_gemm": False,
        "xla_gpu_kernel_cache_file": str(Path(_scratch().name, "kernels")),  # steps of one width have most in common
    }
    return train_step.lower("train").compile(_quick_build() | options)


@functools.cache
def _quick_build():
    """Returns options that skimp on XLA's own kernels. They change no launch, no buffer and no kernel of ours."""
    toolkit = Path(_scratch().name)
    (toolkit / "nvvm").symlink_to(Path(cuda_path, "nvvm"))
    ptxas = toolkit / "bin" / "ptxas"
    ptxas.parent.mkdir()
    ptxas.write_text(_PTXAS_FOR_OUR_KERNELS.format(ptxas=Path(cuda_path, "bin", "ptxas")))
    ptxas.chmod(0o755)
    return {"xla_backend_optimization_level": 0, "xla_gpu_cuda_data_dir": str(toolkit)}


@functools.cache
def _scratch():
    return tempfile.TemporaryDirectory(prefix="jaxattn-h100-")


def compile_for(device, function, *arguments, **options):
    sharding = NamedSharding(Mesh([device], ("device",)), PartitionSpec())
    shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding), arguments)
    return jax.jit(function).lower(*shapes).compile(options)


def spills(report):
    """The bytes that each Mosaic GPU kernel spills, from what ptxas prints under `MOSAIC_GPU_DUMP_PTXAS=1`."""
    assert "Potential Performance Loss" not in report, report  # how ptxas says that it serialised the matmuls
    found = re.findall(r"entry function '(\w+)_mosaic_gpu_kernel'.*?(\d+) bytes spill stores", report, re.DOTALL)
    spilled = {}
    for kernel, count in found:  # a program may hold several kernels of one name
        spilled[kernel] = spilled.get(kernel, 0) + int(count)
    return spilled


TPUS = {"v5e": 16e9, "v6e": 32e9}  # and the bytes of their memory


def lower_for_tpu(chip, function, *arguments):
    """Stops short of the compiler, and so needs no libtpu."""
    kind = {"v5e": "TPU v5 lite", "v6e": "TPU v6 lite"}[chip]
    device = AbstractDevice(device_kind=kind, num_cores=1, platform="tpu")
    with jax.sharding.use_abstract_mesh(AbstractMesh((), (), abstract_device=device)):
        return jax.jit(function).trace(*arguments).lower(lowering_platforms=("tpu",))


def tpu_devices(chip):
    jax.devices()  # loads the plugin
    return topologies.get_topology_desc(f"{chip}:2x2", "tpu").devices
