"""A study's folder: which stored run is which, which process may train it, and the files that are derived."""

import contextlib
import hashlib
import itertools
import json
import logging
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from jaxattn.ablation import results, study
from jaxattn.ablation.study import OUTPUTS, STUDY, SUPERSEDED, Run, Study
from jaxattn.checkpoints.run_folder import RunFolder
from jaxattn.config.key_roles import Role
from jaxattn.config.migrate import ARM_INFO, has_a_report
from jaxattn.config.spec import Change, RunSpec, in_words
from jaxattn.errors import InputError, RunError
from jaxattn.runtime.files import atomic_write, read_json, write_json
from jaxattn.training.metrics import metrics_until

log = logging.getLogger(__name__)

DIVERGED = "diverged.json"
_LOCKS = ".locks"
# The digest of each derived file as it was last written. A file that differs has been edited or damaged.
_WRITTEN = ".written.json"
_ANOTHER_KIND = Change("the kind of run", Role.SETUP, is_of_a_digest=True)


class StudyFolder:
    def __init__(self, path: Path) -> None:
        if path.parts[:1] == ("gs:",):
            raise InputError(
                "an ablation needs file locks, which a bucket lacks; choose a local or shared disk for --out"
            )
        if path.exists() and not path.is_dir():
            raise InputError(f"{path} is a file; choose a folder for --out")
        self.path = path
        self.lock = self._lock("folder")

    def study(self) -> Study | None:
        """Returns the study that was last run here, if one was."""
        if not (self.path / STUDY).exists():
            return None
        return read_study(self.path / STUDY)

    def run_folders(self) -> list[Path]:
        return sorted(file.parent for file in self.path.glob("*/run.json"))

    def check_can_write(self, runs: list[Run]) -> None:
        """Refuses a folder in which another program's files, or a newer jaxattn's, would be replaced."""
        has_runs = any(RunFolder(path).is_of_a_comparison for path in self.run_folders())
        has_hidden_files = (self.path / _LOCKS).exists() or (self.path / _WRITTEN).exists()
        is_ours = has_runs or has_hidden_files or has_a_report(self.path)
        foreign = [name for name in (*OUTPUTS, STUDY) if (self.path / name).is_dir() or not is_ours]
        for run in runs:
            arm = _json_or_none(self.path / run.folder / ARM_INFO)
            if "arm" not in (arm or {}) and not RunFolder(self.path / run.folder).exists:
                foreign.append(f"{run.folder}/{ARM_INFO}")
        for name in foreign:
            if (self.path / name).exists():
                raise InputError(f"{self.path} has a {name} that no ablation wrote; choose another --out")
        _check_not_newer(self.path / STUDY, study.FORMAT_VERSION)
        _check_not_newer(self.path / OUTPUTS[0], results.FORMAT_VERSION)

    def check_presets_unchanged(self, wanted: Study, runs: list[Run]) -> None:
        """Refuses to train saved runs again only because the same command now resolves to something else."""
        if (_json_or_none(self.path / STUDY) or {}).get("request") != wanted.request:
            return
        for run in runs:
            changes = self.changes(run)
            is_of_the_config = changes and not any(change.is_of_a_digest for change in changes)
            if is_of_the_config and RunFolder(self.path / run.folder).has_saved:
                raise InputError(
                    f"a preset has changed since {self.path} began (in {run.folder}, {in_words(changes)}). To finish "
                    f"it as it began, ablate {self.path / STUDY}; to train again with today's, delete that file"
                )

    def changes(self, run: Run) -> list[Change]:
        """Lists what sets the run that is now stored in this one's place, if there is one, apart from it."""
        if not RunFolder(self.path / run.folder).exists:
            return []
        stored = _stored_spec(self.path / run.folder)
        return run.changes_from(stored) if stored else [_ANOTHER_KIND]

    def check_unchanged(self, run: Run) -> None:
        if self.changes(run):
            raise RunError(f"another ablation has put its own run in {self.path / run.folder}; give each its own --out")

    def places(self, runs: list[Run]) -> dict[str, Path]:
        """Finds each of the runs that has been started: under its own name, under another, or aside."""
        paths = self.run_folders() + sorted(file.parent for file in self.path.glob(f"{SUPERSEDED}/*/run.json"))
        specs = {path: _stored_spec(path) for path in paths}
        spare = {path: spec for path, spec in specs.items() if spec}
        places = {}
        for run in runs:
            path = self.path / run.folder
            if path in spare and not run.changes_from(spare[path]):
                places[run.folder] = path
                del spare[path]
        for run in runs:
            same = (path for path, spec in spare.items() if run.folder not in places and not run.changes_from(spec))
            elsewhere = next(same, None)
            if elsewhere:
                places[run.folder] = elsewhere
                del spare[elsewhere]
        return places

    def arrange(self, runs: list[Run]) -> None:
        """Moves aside each run that is in a wanted one's place, and brings back any that is wanted again."""
        with self.lock, contextlib.ExitStack() as locks:
            changes = {run.folder: self.changes(run) for run in runs}
            stale = [name for name in changes if changes[name]]
            elsewhere = [path for name, path in self.places(runs).items() if path != self.path / name]
            for name in {*stale, *(path.name for path in elsewhere if path.parent == self.path)}:
                if not locks.enter_context(self.claim(name)):
                    raise InputError(f"another ablation is training in {self.path / name}; choose another --out")
            for name in stale:
                self._move_aside(name, f"{changed_keys(changes[name])} changed")
            if not elsewhere:
                return
            for name, path in self.places(runs).items():
                if not (self.path / name).exists():
                    path.rename(self.path / name)
                    log.info("Moved %s to %s, since it is the same run", path, self.path / name)

    def _move_aside(self, name: str, reason: str) -> None:
        numbered = (self.path / SUPERSEDED / f"{name}.{number}" for number in itertools.count(1))
        aside = next(path for path in numbered if not path.exists())
        aside.parent.mkdir(exist_ok=True)
        (self.path / name).rename(aside)
        log.info("Moved %s to %s, since %s", self.path / name, aside, reason)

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

    def describe(self, run: Run) -> None:
        """Writes the arm into the run's folder, so that the run can be reported wherever it is copied."""
        with self.lock:
            (self.path / run.folder).mkdir(exist_ok=True)
            write_json(self.path / run.folder / ARM_INFO, {"arm": run.arm.as_json()})

    def record_divergence(self, run: Run, error: str) -> None:
        """Marks the run as finished, since it would only diverge again."""
        write_json(self.path / run.folder / DIVERGED, {"error": error})

    def write_study(self, wanted: Study) -> None:
        self.write({STUDY: json.dumps(wanted.as_json(), indent=2) + "\n"})

    def write(self, texts: Mapping[str, str]) -> None:
        """Writes derived files by name. One that has been edited since it was last written is kept in `superseded/`."""
        self.path.mkdir(parents=True, exist_ok=True)
        with self.lock:
            written = _json_or_none(self.path / _WRITTEN) or {}
            for name, text in texts.items():
                path = self.path / name
                digest = hashlib.sha256(text.encode()).hexdigest()
                if path.exists() and hashlib.sha256(path.read_bytes()).hexdigest() not in (written.get(name), digest):
                    self._move_aside(name, "it is not as this version last wrote it")
                atomic_write(path, text)
                written[name] = digest
            write_json(self.path / _WRITTEN, written)

    def _lock(self, name: str) -> FileLock:
        return FileLock(self.path / _LOCKS / name)


def read_study(path: Path) -> Study:
    _check_not_newer(path, study.FORMAT_VERSION)
    stored = read_json(path)
    try:
        return Study.from_json(stored)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None


def outcome_in(path: Path) -> dict[str, Any] | None:
    """Returns a finished run's result, or its `error` if it diverged."""
    folder = RunFolder(path)
    result = folder.result() if folder.exists else None
    if result is None:
        return read_json(path / DIVERGED) if (path / DIVERGED).exists() else None
    if "validation_loss" not in result:
        result = {"validation_loss": metrics_until(path, result["steps"])[-1]["validation_loss"]} | result
    return result


def outcome_as_asked(path: Path, run: Run) -> dict[str, Any] | None:
    """Returns the same, unless the stored run was scored otherwise than `run` asks."""
    outcome = outcome_in(path)
    if outcome and "error" not in outcome and RunFolder(path).changes(run.spec, Role.SCORING | Role.PROBES):
        return None
    return outcome


def changed_keys(changes: list[Change]) -> str:
    return " and ".join(change.key for change in changes)


def _stored_spec(path: Path) -> RunSpec | None:
    """Returns None for a run that no ablation made, or whose config can't be read here, say for want of its plugin."""
    folder = RunFolder(path)
    if not folder.is_of_a_comparison:
        return None
    folder.record()  # a damaged or newer record is an error, and no reason to train again
    return folder.spec() if folder.config_if_readable() else None


def _json_or_none(path: Path) -> dict[str, Any] | None:
    try:
        stored = read_json(path)
    except (InputError, OSError):
        return None
    return stored if isinstance(stored, dict) else None


def _check_not_newer(path: Path, known: int) -> None:
    version = (_json_or_none(path) or {}).get("format_version")
    if isinstance(version, int) and version > known:
        raise InputError(f"{path} has format {version}, from a newer jaxattn; upgrade to go on with it")
