"""An ablation's folder: which stored run is which, and which process may train it."""

import contextlib
import hashlib
import itertools
import logging
import re
from collections.abc import Container, Iterable, Iterator
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from jaxattn.ablation.recipe import PROTOCOL
from jaxattn.checkpoints.run_folder import RunFolder, is_free_to_change
from jaxattn.config.revisions import stored_sources
from jaxattn.config.run import RunConfig
from jaxattn.data.corpus import Corpus
from jaxattn.errors import InputError, RunError
from jaxattn.runtime.files import atomic_write, read_json, write_json
from jaxattn.training.metrics import metrics_until
from jaxattn.training.scores import why_unfinished

log = logging.getLogger(__name__)

FORMAT_VERSION = 1  # of results.json
OUTPUTS = ("results.json", "results.csv", "report.html")
# How each of them starts.
_MARKS = (
    rb'\s*\{\s*"format_version": \d+(,.*"comparisons"|\s*\})',
    rb"name,.*comparison,stage,|\s*$",
    rb".*<title>jaxattn: ",
)
_SOURCES_MARK = rb'\{(\s*"[^"]+": "(revision \d+|[0-9a-f]{64})",?)+\s*\}'
_ASIDE, FIGURES = "superseded", "figures"
_SOURCES = "mixers.json"
DIVERGED = "diverged.json"
ARM_INFO = "arm.json"

# All that a run's outcome depends on: config keys, digests of the data, and the version of each mixer's code.
Identity = dict[str, Any]


def identity(config: RunConfig, data: dict[str, str], sources: dict[str, str], own_keys: Container[str]) -> Identity:
    """A key that changes only speed counts if it is a named backend, or one of the arm's `own_keys`, which label it."""

    def counts(key: str, value: object) -> bool:
        if key.endswith(".backend"):
            return value != "auto" or key in own_keys
        return not is_free_to_change(key) or (key in own_keys and key.startswith("train."))

    return {key: value for key, value in _facts(config, data, sources).items() if counts(key, value)}


def _facts(config: RunConfig, data: dict[str, str], sources: dict[str, str]) -> Identity:
    return (
        config.flat()
        | {f"the {split} data": digest for split, digest in data.items()}
        | {f"the source of {kind}": digest for kind, digest in sources.items()}
    )


def _differences(stored: Identity | None, wanted: Identity) -> list[str]:
    if stored is None:
        return ["the kind of run"]
    needed = [key for key in stored if not is_free_to_change(key) and not key.endswith(".backend")]
    return [key for key in dict.fromkeys([*needed, *wanted]) if stored.get(key) != wanted.get(key)]


def protocol_in(path: Path) -> int:
    """Returns the version of the protocol under which a folder's runs were trained. The first wrote no `ARM_INFO`."""
    infos = [file.with_name(ARM_INFO) for file in path.glob(f"*/{_SOURCES}") if file.with_name("run.json").exists()]
    return min((read_json(info).get("protocol", PROTOCOL) if info.exists() else 1 for info in infos), default=PROTOCOL)


def folder_name(*parts: str) -> str:
    """One that any file system takes, for a run that `parts` describe."""
    name = re.sub(r"[^\w.+-]+", "_", "_".join(filter(None, parts)).replace("=", "-").replace(")", ""))
    if len(name.encode()) > 200 or name.casefold() in (*OUTPUTS, _ASIDE, FIGURES):
        return f"{name[:48]}_{hashlib.sha256(name.encode()).hexdigest()[:8]}"
    return name


class AblationFolder:
    """`wanted` has the identity of each run that the ablation may need, by its folder's name."""

    def __init__(self, path: Path, wanted: dict[str, Identity]) -> None:
        self.path, self._wanted = path, wanted
        self._outcomes: dict[str, dict[str, Any]] = {}
        if path.parts[:1] == ("gs:",):
            raise InputError(
                "an ablation needs file locks, which a bucket lacks; choose a local or shared disk for --out"
            )
        if path.exists() and not path.is_dir():
            raise InputError(f"{path} is a file; choose a folder for --out")
        self._check_is_ours()

    def _check_is_ours(self) -> None:
        """Nothing that another program or a person wrote is overwritten."""
        files = {self.path / name: mark for name, mark in zip(OUTPUTS, _MARKS, strict=True)}
        files |= {self.path / name / _SOURCES: _SOURCES_MARK for name in self._wanted}
        files |= {self.path / name / ARM_INFO: rb'\{\s*"protocol": ' for name in self._wanted}
        for file, mark in files.items():
            if file.is_dir() or (file.exists() and not re.match(mark, file.read_bytes(), re.DOTALL)):
                name = file.relative_to(self.path)
                raise InputError(f"{self.path} has a {name} that no ablation wrote; choose another --out")
        if (results := self.path / OUTPUTS[0]).exists() and (
            found := read_json(results)["format_version"]
        ) > FORMAT_VERSION:
            raise InputError(f"{results} has format {found}, from a newer jaxattn; upgrade to go on with it")

    def changes(self, name: str) -> list[str]:
        """What sets the run now stored under `name`, if there is one, apart from the one wanted there."""
        if not RunFolder(self.path / name).exists:
            return []
        return _differences(_stored_identity(self.path / name), self._wanted[name])

    def places(self) -> dict[str, Path]:
        """Where each wanted run that has been started now is: under its name, under another, or aside."""
        spare = {path: _stored_identity(path) for path in self._stored()}
        found = {
            name: path
            for name, wanted in self._wanted.items()
            if not _differences(spare.get(path := self.path / name), wanted)
        }
        spare = {path: stored for path, stored in spare.items() if path not in found.values()}
        for name, wanted in self._wanted.items():
            if name not in found and (
                same := next((path for path in spare if not _differences(spare[path], wanted)), None)
            ):
                found[name] = same
                del spare[same]
        return found

    def arrange(self) -> None:
        """Moves aside each run that is in a wanted one's place, and brings back any that is wanted again."""
        with self._lock("folder"), contextlib.ExitStack() as locks:
            stale = {name: changes for name in self._wanted if (changes := self.changes(name))}
            elsewhere = [path for name, path in self.places().items() if path != self.path / name]
            for name in {*stale, *(path.name for path in elsewhere if path.parent == self.path)}:
                if not locks.enter_context(self.claim(name)):
                    raise InputError(f"another ablation is training in {self.path / name}; choose another --out")
            for name, changes in stale.items():
                numbered = (self.path / _ASIDE / f"{name}.{number}" for number in itertools.count(1))
                aside = next(path for path in numbered if not path.exists())
                aside.parent.mkdir(exist_ok=True)
                (self.path / name).rename(aside)
                log.info("Moved %s to %s, since %s changed", self.path / name, aside, " and ".join(changes))
            for name, path in self.places().items() if elsewhere else ():
                if not (self.path / name).exists():
                    path.rename(self.path / name)
                    log.info("Moved %s to %s, since it is the same run", path, self.path / name)

    @contextlib.contextmanager
    def claim(self, name: str) -> Iterator[bool]:
        """Says whether this process has the run to itself. The lock ends with the process, however that ends."""
        lock = self._lock(f"run-{name}")
        with contextlib.suppress(Timeout):
            lock.acquire(blocking=False)
        try:
            yield lock.is_locked
        finally:
            lock.release()

    def start(self, name: str, sources: dict[str, str]) -> None:
        (self.path / name).mkdir(exist_ok=True)
        write_json(self.path / name / _SOURCES, sources)

    def describe(self, name: str, protocol: int, info: dict[str, Any]) -> None:
        if (self.path / name / _SOURCES).exists():
            with self._lock("folder"):
                write_json(self.path / name / ARM_INFO, {"protocol": protocol, "arm": info})

    def record_divergence(self, name: str, error: str) -> None:
        """It would only happen again, so the run counts as finished."""
        write_json(self.path / name / DIVERGED, {"error": error})

    def outcome(self, name: str, config: RunConfig, corpus: Corpus) -> dict[str, Any] | None:
        if name not in self._outcomes and (found := outcome_in(self.path / name, config, corpus)):
            self.check_unchanged(name)
            self._outcomes[name] = found
        return self._outcomes.get(name)

    def check_unchanged(self, name: str) -> None:
        if self.changes(name):
            raise RunError(f"another ablation has put its own run in {self.path / name}; give each its own --out")

    def write(self, texts: Iterable[str]) -> None:
        """One text for each of `OUTPUTS`."""
        self.path.mkdir(parents=True, exist_ok=True)
        with self._lock("folder"):
            self._check_is_ours()
            for name, text in zip(OUTPUTS, texts, strict=True):
                atomic_write(self.path / name, text)

    def _stored(self) -> list[Path]:
        return [file.parent for where in ("*", f"{_ASIDE}/*") for file in sorted(self.path.glob(f"{where}/{_SOURCES}"))]

    def _lock(self, name: str) -> FileLock:
        return FileLock(self.path / ".locks" / name)


def outcome_in(path: Path, config: RunConfig | None = None, corpus: Corpus | None = None) -> dict[str, Any] | None:
    """A finished run's result, or its `error` if it diverged. With a config, only if it was scored as that asks."""
    run = RunFolder(path)
    if run.exists and (result := run.result()):
        if config and corpus and why_unfinished(run, config, corpus):
            return None
        return {"validation_loss": metrics_until(path, result["steps"])[-1]["validation_loss"]} | result
    return read_json(path / DIVERGED) if (path / DIVERGED).exists() else None


def _stored_identity(path: Path) -> Identity | None:
    """None for a run that no ablation made, or whose config can't be read here, say for want of its plugin."""
    run = RunFolder(path)
    if not run.exists or not (path / _SOURCES).exists():
        return None
    data = run.record()["data"]
    try:
        return _facts(run.config(), data, stored_sources(read_json(path / _SOURCES)))
    except InputError:
        return None
