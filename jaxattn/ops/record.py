"""What tuning has found on this kind of chip: for each op call, the candidates that it tried.

Each call has a file of its own, which is replaced whole. So readers need no lock, and damage costs one call.
"""

import contextlib
import functools
import hashlib
import json
import platform
import re
import tempfile
from collections.abc import Mapping, Sequence
from importlib import metadata
from pathlib import Path
from typing import Any, NamedTuple

import jax

from jaxattn.runtime.user_cache import user_cache

# An op's name, and the sizes, type and keywords of a call to it.
Description = dict[str, Any]
Options = Mapping[str, int]
# By key, the candidates as JSON has them.
Verdicts = dict[str, list[dict[str, Any]]]

_LIBRARIES = "jax", "jaxlib", "nvidia-cudnn-cu12", "nvidia-cudnn-cu13", "libtpu"


class Candidate(NamedTuple):
    """A backend with one of its options, and what is known of it for some call."""

    backend: str
    options: Options
    ok: bool | None = None  # None until a check has said something about the kernel itself
    seconds: float | None = None  # of the forward and the backward pass, if it was timed
    problem: str | None = None
    wrong: bool = False  # as opposed to crashing or hanging
    timed_size: int = 1  # the `size_of` the call that was timed

    @property
    def label(self) -> str:
        return " ".join([self.backend, *(f"{name}={value}" for name, value in self.options.items())])

    @property
    def outcome(self) -> str:
        """Says in a few words what its latest trial found."""
        if self.problem:
            return self.problem
        return f"{1e3 * self.seconds:,.3f} ms" if self.seconds else "right"


def with_outcomes(candidates: Sequence[Candidate], tried: Sequence[Candidate]) -> list[Candidate]:
    """Replaces each candidate by its entry in `tried`, if it has one."""
    outcomes = {candidate.label: candidate for candidate in tried}
    return [outcomes.get(candidate.label, candidate) for candidate in candidates]


def fastest(candidates: Sequence[Candidate]) -> Candidate | None:
    """Returns the fastest candidate that is right and was timed. They may have been timed at different batches."""
    timed = [candidate for candidate in candidates if candidate.ok and candidate.seconds]
    return min(timed, key=lambda candidate: (candidate.seconds or 0) / candidate.timed_size, default=None)


def best(candidates: Sequence[Candidate], untuned: str) -> Candidate | None:
    """Returns the likeliest candidate that may run, unless a rival has been timed faster.

    The candidates come likeliest first. One may run if it has passed its check. So may the one labelled `untuned`,
    which is what runs without any tuning, until it has failed.
    """
    for candidate in candidates:
        if candidate.ok:
            return fastest(candidates) if candidate.seconds else candidate
        if candidate.ok is None and candidate.label == untuned:
            return candidate
    return None


def size_of(call: Description) -> int:
    """Returns the tokens times the heads. The times of calls that share a verdict are about in this proportion."""
    return call["batch"] * call["length"] * call.get("heads", 1)


def label_of(call: Description) -> str:
    said = (name if value is True else f"{name}={value}" for name, value in call.items() if value and name != "op")
    return f"{call['op']}: {' '.join(said)}"


@functools.cache
def setting() -> dict[str, str]:
    """All that a verdict depends on. A change in any of it starts a new record."""
    device, source = jax.local_devices()[0], hashlib.sha256()
    for path in sorted(Path(__file__).parent.rglob("*.py")):
        source.update(path.read_bytes())
    found = {"chip": device.device_kind, "host": platform.machine(), "runtime": device.client.platform_version}
    for name in _LIBRARIES:
        with contextlib.suppress(metadata.PackageNotFoundError):
            found[name] = metadata.version(name)
    return found | {"kernels": source.hexdigest()[:16]}


def name_of(setting: dict[str, str]) -> str:
    return re.sub(r"\W+", "-", setting["chip"].lower()) + "-" + _digest(setting)


def folder_of(setting: dict[str, str]) -> Path:
    return user_cache() / "tuning" / name_of(setting)


def key_of(call: Description) -> str:
    """Names the verdict that a call reads. Calls share one if they differ only in what leaves the kernel as it is."""
    shared = call | {"batch": None}
    for name in ("length", "keys", "window"):
        if call.get(name):
            shared[name] = 1 << (call[name] - 1).bit_length()
    # Groups of heads are as independent as sequences are, except in the indexer's loss, which averages over them.
    if "heads" in call and call["op"] != "indexer_loss":
        shared |= {"heads": call["heads"] // call["key_heads"], "key_heads": 1}
    if call.get("softcap"):
        shared["softcap"] = True
    return f"{call['op']}-{_digest(shared)}"


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


def write(folder: Path, call: Description, candidates: Sequence[Candidate]) -> None:
    rows = [candidate._asdict() for candidate in candidates]
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile("w", dir=folder, suffix=".partial", delete_on_close=False) as file:
        json.dump({"call": call, "candidates": rows, "digest": _digest(rows)}, file, indent=2)
        file.close()
        Path(file.name).replace(folder / f"{key_of(call)}.json")


def read(folder: Path, key: str) -> list[Candidate] | None:
    """None if the file is missing or damaged."""
    try:
        stored = json.loads((folder / f"{key}.json").read_bytes())
        is_whole = stored["digest"] == _digest(stored["candidates"])
        return [Candidate(**row) for row in stored["candidates"]] if is_whole else None
    except (OSError, ValueError, TypeError, KeyError):
        return None


def seconds_a_token(folder: Path, call: Description) -> float | None:
    """Returns what both passes take on the fastest candidate, or None if none was timed."""
    winner = fastest(read(folder, key_of(call)) or [])
    if winner is None or winner.seconds is None:
        return None
    return winner.seconds / winner.timed_size * call.get("heads", 1)


def read_all() -> Verdicts:
    """This chip's whole record."""
    folder = folder_of(setting())
    found = {path.stem: read(folder, path.stem) for path in folder.glob("*.json")}
    return {key: [candidate._asdict() for candidate in candidates] for key, candidates in found.items() if candidates}


# As JSON, since it is part of the key of every `jit` cache.
_pinned = jax.make_user_context(None)


def pinned(verdicts: Verdicts) -> contextlib.AbstractContextManager[None]:
    """Inside the block, `auto` reads these, and no file. So a run can keep to its choices."""
    return _pinned(json.dumps({key: tried for key, tried in verdicts.items() if tried}, sort_keys=True))


def look_up(call: Description) -> list[Candidate]:
    if _pinned.value is not None:
        return [Candidate(**row) for row in json.loads(_pinned.value).get(key_of(call), [])]
    return read(folder_of(setting()), key_of(call)) or []
