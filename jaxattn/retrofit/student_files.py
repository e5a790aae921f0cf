"""Keeps each distilled layer in a file of its own, so that a warm-up can resume."""

from pathlib import Path

import numpy as np
import safetensors.numpy

from jaxattn.checkpoints.arrays import digest_of_arrays
from jaxattn.errors import RunError
from jaxattn.runtime.files import atomic_write

Student = dict[str, np.ndarray]


def write_student(path: Path, student: Student) -> None:
    """Writes the arrays with their digest, since safetensors has no checksum of its own."""
    atomic_write(path, safetensors.numpy.save(student, metadata={"sha256": digest_of_arrays(student)}))


def read_student(path: Path) -> Student:
    """Returns the arrays, if they are those that were written."""
    advice = "delete it, and its layer is distilled again"
    try:
        with safetensors.safe_open(path, "numpy") as file:
            metadata = file.metadata()
            student = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    except safetensors.SafetensorError as error:
        raise RunError(f"{path} is damaged ({error}); {advice}") from None
    # A file may be from before there were digests.
    if metadata and metadata.get("sha256") != digest_of_arrays(student):
        raise RunError(f"{path} is damaged (its checksum differs); {advice}")
    return student
