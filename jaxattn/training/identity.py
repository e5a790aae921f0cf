"""Builds the spec of a run that is about to train, and holds it against its folder's and the other hosts'."""

from collections.abc import Mapping

import jax

from jaxattn.checkpoints.run_folder import RunFolder
from jaxattn.config.key_roles import Role
from jaxattn.config.revisions import code_version, code_versions
from jaxattn.config.run import RunConfig
from jaxattn.config.spec import Digests, RunSpec, in_words
from jaxattn.data.corpus import Corpus
from jaxattn.errors import InputError
from jaxattn.evaluation.probes import probe_named
from jaxattn.runtime import hosts


def digests_of(
    config: RunConfig,
    corpus: Corpus,
    start: Mapping[str, str | None] | None = None,
    optimizer: list[float] | None = None,
) -> Digests:
    """Returns what the config's names stand for now. A probe that isn't defined is refused."""
    return Digests(
        data={"earlier": "", **corpus.digests},
        starts=corpus.tokenizer.starts,
        end_tokens=" ".join(map(str, corpus.tokenizer.end_tokens)),
        code=code_versions(config),
        start=dict(unknown_start(config) if start is None else start),
        optimizer=optimizer,
        scoring=corpus.scoring,
        probes={name: code_version(probe_named(name)) for name in config.train.probes},
    )


def unknown_start(config: RunConfig) -> dict[str, str | None]:
    """Says how the run starts, without a digest of the weights."""
    if config.train.continue_from:
        return {"continued": None}
    if config.train.start_from:
        return {"fine-tuned": None}
    return {}


def why_scored_again(folder: RunFolder, spec: RunSpec) -> str | None:
    """Says why a finished run's result is not the one that `spec` asks for. It reads no checkpoint."""
    changes = folder.changes(spec, Role.SCORING | Role.PROBES)
    return f"{in_words(changes)}, so it is scored again" if changes else None


def why_trained_again(folder: RunFolder) -> str | None:
    """Says what is wrong with a finished run's last checkpoint. Checkpoints that were all deleted are not missed."""
    checkpoints = folder.checkpoints()
    if checkpoints.folder.exists() and any(checkpoints.folder.iterdir()):
        return checkpoints.problem(folder.latest_step())
    return None


def check_hosts_agree(specs: Mapping[str, RunSpec]) -> None:
    """Refuses hosts that were started differently, since each would train on its own share of something else."""
    if jax.process_count() == 1:
        return
    as_json = {name: [spec.config.model_dump(), spec.digests.model_dump()] for name, spec in specs.items()}
    first, *others = hosts.all_gather(as_json)
    for host, other in enumerate(others, 1):
        if first.keys() != other.keys():
            names = ", ".join(sorted(first.keys() ^ other.keys()))
            raise InputError(f"hosts 0 and {host} were started differently: only one has the runs {names}")
        for name in first:
            changes = _spec_from(*first[name]).diff(_spec_from(*other[name]), ~Role.NAME)
            if changes:
                differences = "; ".join(change.side_by_side() for change in changes)
                raise InputError(f"hosts 0 and {host} were started differently: {differences}")


def _spec_from(config: dict, digests: dict) -> RunSpec:
    return RunSpec(RunConfig.parse(config), Digests.parse(digests))
