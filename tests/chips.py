"""Compiles for an H100 or a TPU on a machine that has neither. Needs the `h100` or `tpu` dependency group."""

import functools
import re
import tempfile
from pathlib import Path

import jax
from jax.experimental import topologies
from jax.sharding import AbstractDevice, AbstractMesh, Mesh, NamedSharding, PartitionSpec

from benchmarks.h100 import h100_devices


def compile_for_h100(function, *arguments):
    """XLA's own kernels are left unoptimised. That changes no launch, no buffer and no kernel of ours."""
    return compile_for(h100_devices()[0], function, *arguments, xla_backend_optimization_level=0)


def compile_step_for_h100(train_step):
    """Returns the build of a `TrainStep` on `h100_devices`, which is good for counting its memory and our kernels.

    Matmuls are left to cuBLAS, which has nothing to compile. That moves a step's bytes by less than 1%.
    """
    options = {
        "xla_backend_optimization_level": 0,
        "xla_gpu_enable_triton_gemm": False,
        "xla_gpu_kernel_cache_file": str(Path(_kernel_cache().name, "kernels")),
    }
    return train_step.lower("train").compile(options)


@functools.cache
def _kernel_cache():
    """Returns a folder in which this process's builds share XLA's kernels. Steps of one width have most in common."""
    return tempfile.TemporaryDirectory(prefix="jaxattn-kernels-")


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
