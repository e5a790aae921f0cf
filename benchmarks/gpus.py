"""Builds for a GPU on a machine that has none, and counts its launches and bytes. Needs the `h100` group."""

import contextlib
import math
import re
import string
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple
from unittest import mock

import jax
import jax.extend
from jax.experimental import topologies
from jax.experimental.pallas import mosaic_gpu as plgpu

# The figures that aren't filled in are an H100's.
_TARGET = string.Template("""
gpu_device_info {
  name: "$name"
  cuda_compute_capability { $capability }
  core_count: 132 fpus_per_core: 128 clock_rate_ghz: 1.98
  threads_per_warp: 32 threads_per_block_limit: 1024 threads_per_core_limit: 2048
  registers_per_core_limit: 65536 registers_per_block_limit: 65536
  shared_memory_per_block: 49152 shared_memory_per_block_optin: $shared shared_memory_per_core: 233472
  block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
  device_memory_size: 84942979072 memory_bandwidth: 3352320000000 l2_cache_size: 52428800
  driver_version: "13.0.0" runtime_version: "13.0.0" compile_time_toolkit_version: "13.0.0"
  dnn_version: "9.10.0" cub_version: "3.1.2"
}
platform_name: "CUDA"
dnn_version_info { major: 9 minor: 10 }
device_description_str: "$name"
""")
_FREE = {"parameter", "constant", "tuple", "get-tuple-element", "bitcast", "add-dependency", "after-all"}
_CONTROL_FLOW = {"while", "conditional", "call"}


class Gpu(NamedTuple):
    """What decides the code that is built for a card."""

    name: str
    capability: tuple[int, int]
    shared_bytes: int  # that a block may have


GPUS = {
    "a100": Gpu("NVIDIA A100-SXM4-80GB", (8, 0), 166912),
    "l4": Gpu("NVIDIA L4", (8, 9), 101376),
    "h100": Gpu("NVIDIA H100 80GB HBM3", (9, 0), 232448),
    "5090": Gpu("NVIDIA GeForce RTX 5090", (12, 0), 101376),
}


def absent_devices(gpu: str, count: int = 1) -> Sequence[jax.Device]:
    """Returns devices that can be compiled for. Our kernels also need `kernels_for`, unless it is an H100."""
    name, (major, minor), shared_bytes = GPUS[gpu]
    extension = " feature_extension: ACCELERATED_FEATURES" if major >= 9 else ""
    target = _TARGET.substitute(name=name, capability=f"major: {major} minor: {minor}{extension}", shared=shared_bytes)
    jax.devices()  # loads the plugin
    return topologies.get_topology_desc(platform="cuda", target_config=target, topology=f"1x1x{count}").devices


def kernels_for(gpu: str) -> contextlib.AbstractContextManager:
    """Returns a context in which Mosaic GPU lowers for that card. With no card to ask, it would assume Hopper."""
    return mock.patch("jax.experimental.mosaic.gpu.utils._infer_arch", lambda: GPUS[gpu].capability)


class Launches(NamedTuple):
    """In one run of a program. A loop whose count only the device knows is taken to turn once."""

    kernels: int  # and copies
    waits: int  # loops and branches at which the host must read a value back from the device
    sorts: int


def launches(compiled: jax.stages.Compiled) -> Launches:
    kernels = waits = sorts = 0
    for instruction, times in _instructions(compiled):
        if instruction.opcode in _CONTROL_FLOW:
            waits += times * (instruction.opcode != "call" and instruction.turns is None)
        else:
            kernels += times
            is_sort = instruction.opcode == "sort" or re.search(r'op_name="[^"]*/(top_k|sort)"', instruction.rest)
            sorts += times * bool(is_sort)
    return Launches(kernels, waits, sorts)


def bytes_moved(compiled: jax.stages.Compiled) -> int:
    """Sums the inputs and outputs of every launch. It ignores caches, and counts each input once and whole."""
    steps = _instructions(compiled)
    return sum(times * instruction.bytes for instruction, times in steps if instruction.opcode not in _CONTROL_FLOW)


class _Instruction(NamedTuple):
    opcode: str
    rest: str  # of its line
    bytes: int  # of its operands and its result
    turns: int | None  # of a loop, if the compiler knows them


def _instructions(compiled: jax.stages.Compiled) -> Iterator[tuple[_Instruction, int]]:
    """Yields each instruction that does any work, and how often it runs."""
    text = compiled.as_text() or ""
    bodies = dict(re.findall(r"^(?:ENTRY )?(%\S+) \(.*\{\n((?:  .*\n)*)\}", text, re.MULTILINE))

    def walk(name: str, times: int) -> Iterator[tuple[_Instruction, int]]:
        lines = re.findall(r"^  (?:ROOT )?(%\S+) = (.*?[\]})]) ([\w-]+)\((.*?)\)(.*)", bodies[name], re.MULTILINE)
        sizes = {result: _bytes_of(shapes) for result, shapes, *_ in lines}
        for result, _, opcode, operands, rest in lines:
            if opcode in _FREE or opcode.endswith("-done"):
                continue
            read = sum(sizes[operand] for operand in set(re.findall(r"%[\w.-]+", operands)))
            known = re.search(r'"known_trip_count":\{"n":"(\d+)"', rest)
            turns = int(known[1]) if known else None
            yield _Instruction(opcode, rest, read + sizes[result], turns), times
            if opcode in _CONTROL_FLOW:
                inner = re.search(r"(?:body|to_apply|true_computation|branch_computations)=\{?(%[\w.-]+)", rest)
                assert inner, rest
                yield from walk(inner[1], times * (turns or 1))

    return walk(re.findall(r"^ENTRY (%\S+)", text, re.MULTILINE)[0], 1)


def _bytes_of(shapes: str) -> int:
    total = 0
    for bits, sizes in re.findall(r"\b(?:pred|[a-z]+(\d+))\[([\d,]*)\]", shapes):
        total += int(bits or 8) // 8 * math.prod(int(size) for size in re.findall(r"\d+", sizes))
    return total


class KernelCost(NamedTuple):
    name: str
    shared_bytes: int  # of a block
    bytes_moved: int  # by all its blocks, with no cache; a loop whose count is data is taken to turn once


def kernel_costs(function: Callable[..., Any], *arguments: Any) -> list[KernelCost]:
    """Reads the function's `mosaic_mma` kernels. Traced for the interpreter, each of their copies is a plain read."""
    with plgpu.force_gpu_interpret_mode(plgpu.InterpretGPUParams()):
        program = jax.make_jaxpr(function)(*arguments).jaxpr
    costs = []
    for launch, _ in _equations(program):
        if launch.primitive.name != "mpmd_map":
            continue
        (mesh,), (kernel,) = launch.params["meshes"], launch.params["jaxprs"]
        shared = moved = 0
        for equation, times in _equations(kernel):
            if equation.primitive.name == "run_scoped":
                shared += sum(_size(buffer) for buffer in equation.params["jaxpr"].invars)
            elif equation.primitive.name in ("get", "load", "swap") and _is_global(equation.invars[0]):
                moved += times * _size(equation.outvars[0])
        shared += sum(_size(buffer) for buffer in kernel.invars if not _is_global(buffer))
        costs.append(KernelCost(mesh.kernel_name, shared, math.prod(mesh.grid) * moved))
    return costs


def _equations(program: jax.extend.core.Jaxpr, times: int = 1) -> Iterator[tuple[jax.extend.core.JaxprEqn, int]]:
    for equation in program.eqns:
        yield equation, times
        for inner in jax.extend.core.jaxprs_in_params(equation.params):
            yield from _equations(inner, times * equation.params.get("length", 1))


def _is_global(reference: Any) -> bool:
    return reference.aval.memory_space != plgpu.SMEM


def _size(variable: Any) -> int:
    return math.prod(variable.aval.shape) * variable.aval.dtype.itemsize
