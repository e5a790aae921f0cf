"""Builds for a GPU on a machine that has none, and counts what the build would launch. Needs the `h100` group."""

import collections
import re
from collections.abc import Sequence
from typing import NamedTuple

import jax
from jax.experimental import topologies

_H100 = """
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
_FREE = {"parameter", "constant", "tuple", "get-tuple-element", "bitcast", "add-dependency", "after-all"}


def h100_devices(count: int = 1) -> Sequence[jax.Device]:
    return _absent_devices(_H100, count)


def a100_devices(count: int = 1) -> Sequence[jax.Device]:
    """Changes what decides the code that is built: the compute capability, and a block's shared memory."""
    target = _H100.replace("H100 80GB HBM3", "A100-SXM4-80GB").replace("232448", "166912")
    return _absent_devices(target.replace("major: 9 feature_extension: ACCELERATED_FEATURES", "major: 8"), count)


def _absent_devices(target: str, count: int) -> Sequence[jax.Device]:
    jax.devices()  # loads the plugin
    return topologies.get_topology_desc(platform="cuda", target_config=target, topology=f"1x1x{count}").devices


class Launches(NamedTuple):
    """In one run of a program. A loop whose count only the device knows is taken to turn once."""

    kernels: int  # and copies
    waits: int  # loops and branches at which the host must read a value back from the device
    sorts: int


def launches(compiled: jax.stages.Compiled) -> Launches:
    text = compiled.as_text() or ""
    bodies = dict(re.findall(r"^(?:ENTRY )?(%\S+) \(.*\{\n((?:  .*\n)*)\}", text, re.MULTILINE))

    def count(name: str) -> collections.Counter[str]:
        total = collections.Counter[str]()
        for opcode, rest in re.findall(r"^  .*? = .*?[\]})] ([\w-]+)\((.*)", bodies[name], re.MULTILINE):
            if opcode in ("while", "conditional", "call"):
                known = re.search(r'"known_trip_count":\{"n":"(\d+)"', rest)
                total["waits"] += opcode != "call" and not known
                inner = re.search(r"(?:body|to_apply|true_computation|branch_computations)=\{?(%[\w.-]+)", rest)
                assert inner, rest
                total.update({key: n * int(known[1] if known else 1) for key, n in count(inner[1]).items()})
            elif opcode not in _FREE and not opcode.endswith("-done"):
                total["kernels"] += 1
                total["sorts"] += bool(opcode == "sort" or re.search(r'op_name="[^"]*/(top_k|sort)"', rest))
        return total

    total = count(re.findall(r"^ENTRY (%\S+)", text, re.MULTILINE)[0])
    return Launches(*(total[field] for field in Launches._fields))
