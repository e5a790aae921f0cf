"""Checks every arm, and works out its runs. Nothing is compiled or written."""

import contextlib
import dataclasses
from typing import NamedTuple

import numpy as np

from jaxattn.ablation import grid
from jaxattn.ablation.config import AblationConfig, Arm, Comparison
from jaxattn.ablation.folder import Identity, folder_name, identity
from jaxattn.ablation.matching import Target
from jaxattn.config.mixers import span_of
from jaxattn.config.revisions import code_versions
from jaxattn.config.run import RunConfig
from jaxattn.data.context import share_with_context
from jaxattn.data.corpus import Corpus, load_corpus
from jaxattn.errors import InputError
from jaxattn.layers.declarations import check_flops
from jaxattn.model.decoder import Model
from jaxattn.training.plan import Plan, make_plan
from jaxattn.training.preflight import backend_choices, is_built_in_on_auto

_LEAST_WITH_CONTEXT = 0.01


@dataclasses.dataclass(frozen=True, eq=False)
class PlannedArm:
    name: str
    config: RunConfig
    learning_rates: list[float]
    own_keys: frozenset[str]
    setting: grid.Point
    is_recall: bool
    seeds: range  # those that it is ranked on
    corpus: Corpus
    model: Model  # without weights
    plan: Plan  # roughly: each run makes its own
    sources: dict[str, str]
    unfair: str | None  # why it is neither trained nor ranked

    @property
    def label(self) -> str:
        return ", ".join(filter(None, [self.name, "recall" * self.is_recall, grid.label(self.setting)]))

    @property
    def is_swept(self) -> bool:
        return len(self.learning_rates) > 1

    @property
    def sweep(self) -> list["Run"]:
        return [Run(self, each, self.config.train.seed) for each in self.learning_rates if self.is_swept]

    def finals(self, learning_rate: float) -> list["Run"]:
        return [Run(self, learning_rate, seed) for seed in self.seeds]

    @property
    def possible_runs(self) -> list["Run"]:
        return self.sweep + [run for each in self.learning_rates for run in self.finals(each)]


class Run(NamedTuple):
    arm: PlannedArm
    learning_rate: float
    seed: int

    @property
    def stage(self) -> str:
        return "final" if self.seed in self.arm.seeds else "sweep"

    @property
    def config(self) -> RunConfig:
        config = self.arm.config
        return config.replace(train=config.train.replace(learning_rate=self.learning_rate, seed=self.seed))

    @property
    def folder(self) -> str:
        """Names only what isn't the config's own, so that more seeds or learning rates rename nothing."""
        own = self.arm.config.train
        lr = grid.label({"lr": self.learning_rate}) if self.learning_rate != own.learning_rate else ""
        return folder_name(self.arm.label, lr, f"seed={self.seed}" if self.seed != own.seed else "")

    @property
    def identity(self) -> Identity:
        return identity(self.config, self.arm.corpus.digests, self.arm.sources, self.arm.own_keys)


def plan_arms(config: AblationConfig) -> list[list[PlannedArm]]:
    """The arms of each comparison."""
    # The seed that chose a learning rate flatters it. If one arm leaves that seed out all must, to stay paired.
    swept = any(len(arm.learning_rates) > 1 for comparison in config.comparisons for arm in comparison.arms)
    corpora, comparisons = dict[str, Corpus](), []
    for comparison in config.comparisons:
        if (key := comparison.reference.all_data.model_dump_json()) not in corpora:
            corpora[key] = load_corpus(comparison.reference.all_data)
        corpus, first = corpora[key], comparison.reference.train.seed + swept
        if swept and corpus.validation.digest == corpus.test.digest:
            raise InputError("learning rates would be chosen on the test text; leave out data.validation, or change it")
        if config.version > 1 and corpus.metric != "accuracy":
            _check_context(comparison.reference, corpus)
        seeds = range(first, first + config.protocol.seeds)
        comparisons.append([_planned(arm, comparison, seeds, corpus, config.version) for arm in comparison.arms])
        _check_passes(comparisons[-1], config.protocol.max_passes)
    _check_folders_differ([run for arms in comparisons for arm in arms for run in arm.possible_runs])
    return comparisons


def _planned(arm: Arm, comparison: Comparison, seeds: range, corpus: Corpus, protocol: int) -> PlannedArm:
    vocab_size, reference = corpus.tokenizer.vocab_size, comparison.reference
    if comparison.is_recall:  # an arm of three kinds of mixer needs three layers
        reference = reference.replace(model=reference.model.replace(depth=arm.config.model.depth))
    target = Target.of(reference.with_vocab_size(vocab_size), protocol)
    config = arm.config.with_vocab_size(vocab_size)
    with contextlib.suppress(InputError) if comparison.is_recall else contextlib.nullcontext():
        config = target.matched(arm._replace(config=config))  # a large mixer alone can outweigh the recall model
    model = Model.abstract(config)
    try:
        for mixer in model.mixers[: len(config.pattern)]:
            check_flops(mixer, config.model.width, config.train.length)
        if not is_built_in_on_auto(config):  # anything else may refuse its inputs
            backend_choices(config, model)
        plan = make_plan(config, model, corpus, exact=False)
    except InputError as error:
        raise InputError(f"arm {arm.name!r}: {error}") from None
    unfair, place = (
        _idle_span(config.last_stage, corpus) or (None if comparison.is_recall else target.mismatch(model)),
        (comparison.setting, comparison.is_recall),
    )
    return PlannedArm(*arm._replace(config=config), *place, seeds, corpus, model, plan, code_versions(config), unfair)


def _idle_span(config: RunConfig, corpus: Corpus) -> str | None:
    """Such an arm would get full attention's score, and be credited with a small cache."""
    sequences = corpus.sequences("test", config.train)
    longest = np.count_nonzero(sequences.position_counts(sequences.sample(config.train.eval_tokens)))
    for mixer in map(config.mixer, config.pattern):
        if (span := span_of(mixer)) and span[1] + getattr(mixer, "sink_tokens", 0) >= longest:
            covered = "the whole sequence" if longest == config.train.length else "every document of the test text"
            return f"{span[0]}={span[1]} covers {covered}, so it is just full attention; lower it below {longest}"
    return None


def _check_context(config: RunConfig, corpus: Corpus) -> None:
    for number, stage in enumerate(config.stage_configs):
        sequences, half = corpus.of_stage(stage.data).sequences("train", stage.train), stage.train.length // 2
        if (share := share_with_context(half, sequences)) < _LEAST_WITH_CONTEXT:
            longest = max(part.sizes.max() for _, part in sequences.stream.parts)
            key = f"stages.{number}.train.length" if config.stages else "train.length"
            raise InputError(
                f"only {share:.1%} of the training tokens have {half:,} tokens of their document behind them, so "
                f"{key}={stage.train.length} would not compare long context; the longest document has {longest:,}. "
                f"Lower {key}, add longer documents, or favour them with a weight and min_tokens in data.mix"
            )


def _check_passes(arms: list[PlannedArm], most: float | None) -> None:
    for arm in arms:
        passes = arm.plan.passes_by_source
        source = max(passes, key=passes.__getitem__)
        text = f"the source {source!r}" if len(passes) > 1 else "the training text"
        if not arm.unfair and (problem := too_many_passes(passes[source], most, text)):
            raise InputError(f"arm {arm.label!r} would make {problem}")


def too_many_passes(passes: float, most: float | None, text: str = "the training text") -> str | None:
    """Muennighoff et al. (arxiv.org/abs/2305.16264) find that more than about 16 teach nothing new."""
    if most is None or passes <= most:
        return None
    return (
        f"{passes:,.1f} passes over {text}, which ranks memorising; "
        f"add text, lower the budget, or raise max_passes={most:g}"
    )


def _check_folders_differ(runs: list[Run]) -> None:
    seen: dict[str, Run] = {}
    for run in runs:
        if (other := seen.setdefault(run.folder.casefold(), run)) is not run:
            raise InputError(f"{other.arm.label!r} and {run.arm.label!r} would share the folder {run.folder!r}")
