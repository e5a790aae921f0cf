"""All that results say of an arm beside its scores. Each run stores its arm's, so a report needs no corpus."""

import dataclasses
from typing import Any, Self

from jaxattn.ablation import grid
from jaxattn.ablation.arms import PlannedArm
from jaxattn.ablation.config import AblationConfig
from jaxattn.config.run import RunConfig
from jaxattn.data.context import share_beyond, share_with_context
from jaxattn.data.corpus import unigram_bits_per_byte
from jaxattn.training.preflight import span_warnings

_FIRST_PROTOCOL = (
    "This folder began with AdamW and no Canon layers, and keeps that recipe; a new --out gets the better one."
)


@dataclasses.dataclass(frozen=True, eq=False)
class ArmInfo:
    name: str
    config: RunConfig  # with its paths as they were typed
    metric: str
    seeds: list[int]  # those that it is ranked on
    learning_rates: list[float]
    setting: grid.Point = dataclasses.field(default_factory=dict)
    is_recall: bool = False
    unfair: str | None = None
    progress: str | None = None  # how far it has got, if it hasn't finished
    serving_length: int = 131_072
    faithful: bool = False
    max_passes: float | None = 16
    # What only the corpus can tell.
    steps_a_pass: float | None = None  # over the source that is repeated most
    context: list[dict[str, float]] = dataclasses.field(default_factory=list)  # of each stage's training text
    unigram_bits_per_byte: float | None = None
    unscored_share: float = 0
    spans: list[dict[str, Any]] = dataclasses.field(default_factory=list)
    notes: list[str] = dataclasses.field(default_factory=list)
    warnings: list[str] = dataclasses.field(default_factory=list)

    @classmethod
    def of(cls, arm: PlannedArm, ablation: AblationConfig) -> Self:
        corpus, stages = arm.corpus, [stage.sequences for stage in arm.plan.stages]
        sequences = max(reversed(stages), key=lambda each: each.length)
        return cls(
            metric=corpus.metric,
            seeds=list(arm.seeds),
            **{
                key: getattr(arm, key) for key in ("name", "config", "learning_rates", "setting", "is_recall", "unfair")
            },
            **ablation.protocol.model_dump(include={"serving_length", "faithful", "max_passes"}),
            steps_a_pass=arm.plan.steps / arm.plan.passes,
            context=[
                {"length": each.length, "share_with_half": share_with_context(each.length // 2, each)}
                for each in stages
                if corpus.metric != "accuracy"
            ],
            unigram_bits_per_byte=unigram_bits_per_byte(corpus.test) if corpus.metric == "bits_per_byte" else None,
            unscored_share=corpus.test.unscored_share,
            spans=[
                {"key": key, "value": span, "share_beyond": share_beyond(span, sequences)}
                for key, span in arm.config.spans
            ],
            notes=corpus.notes + [_FIRST_PROTOCOL] * (ablation.version == 1),
            warnings=[] if arm.unfair else [f"{arm.label}: {text}" for text in span_warnings(arm.config, stages)],
        )

    def as_json(self) -> dict[str, Any]:
        return vars(self) | {"config": self.config.model_dump()}

    @classmethod
    def from_json(cls, values: dict[str, Any]) -> Self:
        return cls(config=RunConfig.parse(values["config"]), **{key: values[key] for key in values if key != "config"})
