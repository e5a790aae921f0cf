"""The accelerators that can be planned for by name, with their makers' figures."""

import math
import re
from typing import NamedTuple

from jaxattn.errors import InputError, unknown


class Chip(NamedTuple):
    """The figures of one accelerator."""

    name: str
    memory: float  # bytes
    bandwidth: float  # bytes a second
    peak_flops: float | None = None  # a second, for dense products in `dtype`
    kind: str | None = None  # a pattern that finds it in JAX's name for a device
    dtype: str = "bfloat16"  # what `model.dtype=auto` is on it

    @property
    def is_tpu(self) -> bool:
        return "tpu" in (self.kind or "")

    def peak_in(self, dtype: str) -> float | None:
        """Returns the FLOPs a second. On a GPU, JAX multiplies float32 as TF32, which has half the speed."""
        if not self.peak_flops:
            return self.peak_flops
        is_known_gpu = self.kind is not None and not self.is_tpu
        uses_tf32 = is_known_gpu and self.dtype == "bfloat16" and dtype == "float32"
        return self.peak_flops / 2 if uses_tf32 else self.peak_flops

    @property
    def training_memory(self) -> float:
        """Returns the bytes that a run can use. On a GPU, JAX takes three quarters unless it is told otherwise."""
        return self.memory if self.is_tpu else self.memory * 0.75

    def is_called(self, device_kind: str) -> bool:
        """Says whether JAX's name for a device means this chip."""
        if not self.kind:
            return False
        hyphenated = re.sub(r"\W+", "-", device_kind.lower())
        return re.search(rf"\b{self.kind}\b", hyphenated) is not None


CHIPS = {
    chip.name: chip
    for chip in (
        Chip("t4", 16e9, 320e9, 8.1e12, "t4", "float32"),  # its tensor cores take neither bfloat16 nor TF32
        Chip("l4", 24e9, 300e9, 121e12, "l4"),
        Chip("l40s", 48e9, 864e9, 362e12, "l40s"),
        Chip("a100-40gb", 40e9, 1555e9, 312e12, "a100.*40gb"),
        Chip("a100", 80e9, 2039e9, 312e12, "a100.*80gb"),
        Chip("h100", 80e9, 3350e9, 989e12, "h100"),
        Chip("h200", 141e9, 4800e9, 989e12, "h200"),
        Chip("b200", 180e9, 8000e9, 2250e12, "b200"),
        Chip("v5e", 16e9, 819e9, 197e12, "tpu-v5-lite"),
        Chip("v5p", 95e9, 2765e9, 459e12, "tpu-v5p?(?!-lite)"),
        Chip("v6e", 32e9, 1640e9, 918e12, "tpu-v6-lite"),
    )
}


def chip_called(device_kind: str) -> Chip | None:
    """Finds a chip by JAX's name for the device."""
    for chip in CHIPS.values():
        if chip.is_called(device_kind):
            return chip
    return None


def read_chip(text: str) -> Chip:
    """Reads a chip's name, or its GB of memory, GB a second and optionally TFLOPs a second, as in `80,3350,989`."""
    name = str(text).lower()
    if name in CHIPS:
        return CHIPS[name]
    try:
        numbers = [float(part) for part in name.split(",")]
    except ValueError:
        raise InputError(f"{unknown('chip', name, CHIPS)} (or give GB,GB/s as in 80,3350)") from None
    if len(numbers) not in (2, 3) or not all(0 < number < math.inf for number in numbers):
        raise InputError(f"--chip can't be {text!r}; give GB of memory, GB/s and optionally TFLOP/s, as in 80,3350,989")
    gigabytes, gigabytes_a_second = numbers[:2]
    peak_flops = numbers[2] * 1e12 if len(numbers) == 3 else None
    return Chip(f"{gigabytes:g} GB chip", gigabytes * 1e9, gigabytes_a_second * 1e9, peak_flops)
