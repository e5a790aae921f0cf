"""How a call is timed, and what the chip could do at best."""

import json
import statistics
import time
from collections.abc import Callable
from importlib import metadata
from pathlib import Path
from typing import Any

import jax

# Dense bfloat16 FLOP/s and bytes/s of memory, from the makers' data sheets, by part of the device's name.
PEAKS = {
    "H100 PCIe": (756e12, 2.0e12),
    "H100 NVL": (835e12, 3.9e12),
    "H100": (989e12, 3.35e12),
    "H200": (989e12, 4.8e12),
    "TPU v5 lite": (197e12, 819e9),
    "TPU v6 lite": (918e12, 1.64e12),
}
_ROUNDS, _ROUND_SECONDS, _MOST_CALLS, _ENOUGH_SECONDS = 7, 0.04, 50, 2.0


def seconds(call: Callable[[], Any], wait: Callable[[Any], object] = jax.block_until_ready) -> float:
    """The median over rounds of back-to-back calls, after one that compiles. A slow call gets fewer rounds."""

    def timed(calls: int) -> float:
        began = time.perf_counter()
        for _ in range(calls):
            result = call()
        wait(result)
        return (time.perf_counter() - began) / calls

    timed(1)
    once = timed(1)
    calls = max(1, min(_MOST_CALLS, int(_ROUND_SECONDS / once)))
    rounds = [timed(calls) for _ in range(min(_ROUNDS, int(_ENOUGH_SECONDS / once)))]
    return statistics.median(rounds or [once])


def least_seconds(flops: float, moved_bytes: float) -> float | None:
    """The roofline. None on a device whose peaks aren't listed."""
    peaks = next((peaks for name, peaks in PEAKS.items() if name in jax.devices()[0].device_kind), None)
    return max(flops / peaks[0], moved_bytes / peaks[1]) if peaks else None


def peak_bytes(compiled: jax.stages.Compiled) -> int:
    counted: Any = compiled.memory_analysis()
    held = counted.argument_size_in_bytes + counted.output_size_in_bytes - counted.alias_size_in_bytes
    return held + counted.temp_size_in_bytes


def setting() -> dict[str, str]:
    wanted = {"jax", "jaxattn", "torch", "triton", "fla-core", "jax-linear-attention", "tokamax"}
    found = {each.name.replace("_", "-"): each.version for each in metadata.distributions()}
    return {"device": jax.devices()[0].device_kind} | {name: found[name] for name in sorted(wanted & found.keys())}


def save(path: Path, rows: list[dict[str, Any]], measured_in: dict[str, str]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(measured_in | {"rows": rows}, indent=2) + "\n")


def first_line(error: Exception) -> str:
    return f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0][:160]}"
