"""Compiles for an H100 or a TPU on a machine that has neither. Needs the `h100` or `tpu` dependency group."""

import re

import jax
from jax.experimental import topologies
from jax.sharding import AbstractDevice, AbstractMesh, Mesh, NamedSharding, PartitionSpec

H100 = """
gpu_device_info {
  name: "NVIDIA H100 80GB HBM3"
  cuda_compute_capability { major: 9 feature_extension: ACCELERATED_FEATURES }
  core_count: 132 fpus_per_core: 128 clock_rate_ghz: 1.98
  threads_per_warp: 32 threads_per_block_limit: 1024 threads_per_core_limit: 2048
  registers_per_core_limit: 65536 registers_per_block_limit: 65536
  shared_memory_per_block: 49152 shared_memory_per_block_optin: 232448 shared_memory_per_core: 233472
  block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
  device_memory_size: 84942979072 memory_bandwidth: 3352320000000 l2_cache_size: 52428800
  driver_version: "13.0.0" runtime_version: "13.0.0" compile_time_toolkit_version: "13.0.0"
  dnn_version: "9.10.0" cub_version: "3.1.2"
}
platform_name: "CUDA"
dnn_version_info { major: 9 minor: 10 }
device_description_str: "NVIDIA H100 80GB HBM3"
"""


def h100_devices(count=1):
    jax.devices()  # loads the plugin
    return topologies.get_topology_desc(platform="cuda", target_config=H100, topology=f"1x1x{count}").devices


def compile_for_h100(function, *arguments):
    return compile_for(h100_devices()[0], function, *arguments)


def compile_for(device, function, *arguments):
    sharding = NamedSharding(Mesh([device], ("device",)), PartitionSpec())
    shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding), arguments)
    return jax.jit(function).lower(*shapes).compile()


def spills(report):
    """The bytes that each Mosaic GPU kernel spills, from what ptxas prints under `MOSAIC_GPU_DUMP_PTXAS=1`."""
    assert "Potential Performance Loss" not in report, report  # how ptxas says that it serialised the matmuls
    found = re.findall(r"entry function '(\w+)_mosaic_gpu_kernel'.*?(\d+) bytes spill stores", report, re.DOTALL)
    return {kernel: int(count) for kernel, count in found}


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
