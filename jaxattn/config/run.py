"""A run's config: the model, the data and the `train` section."""

import math
from collections.abc import Callable
from typing import Any, Literal, Self

from pydantic import (
    Field,
    NonNegativeFloat,
    PositiveFloat,
    PositiveInt,
    field_serializer,
    field_validator,
    model_validator,
)

from jaxattn.config import presets
from jaxattn.config.data import TASKS, DataConfig, with_paths
from jaxattn.config.model import ModelConfig
from jaxattn.config.presets import BUDGETS, Config, Overrides
from jaxattn.config.stages import StageSettings
from jaxattn.errors import InputError
from jaxattn.runtime.schema import Section

OPTIMIZERS = "adamw", "muon"
CUSTOM = "custom"  # starts the recorded name of one that was given in Python
_DIMENSIONS = {"width", "depth", "mlp_width", "heads", "head_dim"}


class StepConfig(Section):
    """The keys of `train` that are compiled into a step, which is given no others."""

    length: PositiveInt
    batch: PositiveInt  # sequences in a step, over all devices and micro-batches
    micro_batches: PositiveInt = 1  # for gradient accumulation; a batch with fewer sequences has one in each
    packed: bool = True
    remat: bool = False
    shard_weights: bool = False  # FSDP
    sequence_shards: PositiveInt = 1  # for sequence parallelism: the devices that share each sequence
    optimizer: str = "adamw"
    beta1: float = Field(0.9, ge=0, lt=1)
    beta2: float = Field(0.95, ge=0, lt=1)
    weight_decay: NonNegativeFloat = 0.1
    clip_norm: PositiveFloat = 1.0

    @field_validator("optimizer")
    @classmethod
    def _is_known(cls, name: str) -> str:
        if name not in OPTIMIZERS and not name.startswith(CUSTOM):
            raise ValueError(f"{name!r} is none of {', '.join(OPTIMIZERS)}; in Python, optimizer= takes any of optax's")
        return name

    @property
    def micro_batch(self) -> int:
        return -(-self.batch // self.micro_batches)


class TrainConfig(StepConfig):
    steps: PositiveInt | None = None
    tokens: PositiveFloat | None = None  # a float, so that 2e9 can be written
    flops: PositiveFloat | None = None
    seconds: PositiveFloat | None = None
    continue_from: str | None = Field(None, min_length=1)
    start_from: str | None = Field(None, min_length=1)  # the model that is fine-tuned
    seed: int = Field(0, ge=0, lt=2**32)

    learning_rate: PositiveFloat
    schedule: Literal["cosine", "wsd"] = "cosine"
    decay_fraction: float = Field(0.2, gt=0, le=1)  # of the steps, for wsd
    warmup_fraction: float = Field(0.05, ge=0, lt=1)
    final_rate_fraction: float = Field(0.1, ge=0, le=1)
    dense_fraction: float = Field(0.1, ge=0, le=1)

    checkpoint_every: PositiveInt = 1000
    keep_checkpoints: PositiveInt = 2
    evaluations: PositiveInt = 8
    eval_tokens: PositiveInt | None = 1 << 20
    needle: bool = False  # what the result holds beside the test text's scores
    first_token: bool = False
    far_context: PositiveInt | None = None  # the gain from what lies beyond this many tokens
    probes: list[str] = Field([])  # these also run at each evaluation
    test_length: PositiveInt | None = None  # by default `length`

    @field_validator("probes", mode="before")
    @classmethod
    def _as_a_list(cls, probes: Any) -> Any:
        """Takes names with commas between them too, as `arms` does."""
        if probes in (None, "none"):
            return []
        return [name.strip() for name in probes.split(",")] if isinstance(probes, str) else probes

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        if sum(getattr(self, key) is not None for key in BUDGETS) != 1:
            raise ValueError("set exactly one of train.steps, train.tokens, train.flops and train.seconds")
        if self.length % self.sequence_shards or (self.test_length or 0) % self.sequence_shards:
            raise ValueError(f"sequence_shards={self.sequence_shards} must divide length={self.length} and test_length")
        return self

    @property
    def scored_length(self) -> int:
        return self.test_length or self.length

    @property
    def budget(self) -> tuple[str, float]:
        """The key that is set, and its value."""
        return next((key, getattr(self, key)) for key in BUDGETS if getattr(self, key) is not None)


class RunConfig(ModelConfig):
    # The presets that the rest came from.
    architecture: str | None = None
    size: str

    data: DataConfig
    train: TrainConfig
    stages: list[StageSettings] = Field([])

    @field_validator("stages", mode="before")
    @classmethod
    def _as_a_list(cls, stages: Any) -> Any:
        """Overrides alone give a mapping from 0, 1 and so on."""
        is_numbered = isinstance(stages, dict) and set(stages) == set(map(str, range(len(stages))))
        return (
            [stages[str(number)] for number in range(len(stages))]
            if is_numbered
            else stages
            if stages not in (None, "none")
            else []
        )

    @model_validator(mode="after")
    def _stages_make_one_run(self) -> Self:
        if self.stages and not math.isclose(total := sum(self.shares), 1, abs_tol=1e-3):
            raise InputError(f"the shares of the stages add up to {total:g}, and must add up to 1")
        kinds = {each.data.source in TASKS and each.data.task_vocab_size for each in self.stage_configs}
        if len(kinds) > 1:
            raise InputError("stages must share one vocabulary: all text, or all tasks with one data.task.vocab_size")
        return self

    @field_serializer("stages")
    def _as_validated(self, stages: list[StageSettings]) -> list[presets.Tree]:
        """So that 1e6 and "1000000" are one."""

        def held(own: Any, whole: Any) -> Any:
            is_section = isinstance(own, dict) and isinstance(whole, dict)
            return {key: held(own[key], whole.get(key)) for key in own} if is_section else whole

        configs = self.stage_configs if stages else []
        return [
            {"share": stage.share} | held(stage.changes, config.model_dump())
            for stage, config in zip(stages, configs, strict=True)
        ]

    @property
    def shares(self) -> list[float]:
        return [stage.share for stage in self.stages] or [1]

    @property
    def stage_configs(self) -> list[Self]:
        """The whole config of each stage. A run that lists none is one."""
        if not self.stages:
            return [self]
        own, configs = self.model_dump(exclude={"stages"}), []
        for number, stage in enumerate(self.stages):
            try:
                configs.append(self.parse(stage.laid_over(own)))
            except InputError as error:
                raise InputError(f"stages.{number}: {error}") from None
        return configs

    @property
    def last_stage(self) -> Self:
        return self.stage_configs[-1]

    @property
    def all_data(self) -> DataConfig:
        """The last stage's, with that of the others as `earlier`."""
        *before, last = (each.data for each in self.stage_configs)
        others = {each.training_text: each.replace(earlier=[]) for each in before}
        others.pop(last.training_text, None)
        return last.replace(earlier=[*last.earlier, *others.values()])

    def with_paths(self, change: Callable[[str], str]) -> Self:
        stages = [stage.replace(data=with_paths(stage.data, change)) for stage in self.stages]
        return self.replace(data=self.data.with_paths(change), stages=stages)

    def flat(self) -> dict[str, Any]:
        """Every value by its dotted key, such as `stages.1.train.length`."""
        tree = self.model_dump()
        return dict(presets.dotted(tree | {"stages": dict(enumerate(tree["stages"]))}))

    def with_vocab_size(self, of_tokenizer: int) -> Self:
        """With `model.vocab_size` filled in."""
        vocab_size = self.model.vocab_size or of_tokenizer
        if vocab_size < of_tokenizer:
            raise InputError(f"model.vocab_size={vocab_size} is less than the tokenizer's {of_tokenizer}")
        return self.replace(model=self.model.replace(vocab_size=vocab_size))


def read_run_config(config: Config, overrides: Overrides = None) -> RunConfig:
    """From an architecture's name, a YAML file or a dict."""
    if (tree := presets.own_tree(config)) is None:
        tree = {"architecture": config}
    changes = presets.merged(overrides)
    if changes.get("architecture") not in (None, tree.get("architecture")) and "pattern" in tree:
        tree = {key: value for key, value in tree.items() if key not in ("mixers", "pattern")}  # or they would win
    is_spelled_out = isinstance(tree.get("model"), dict) and tree["model"].keys() >= _DIMENSIONS
    if is_spelled_out and changes.get("size") not in (None, tree.get("size", "cpu")):
        raise InputError(
            f"size={changes['size']} would not change this model, whose config spells out its dimensions; "
            "set model.width and the others, or start from an architecture's name"
        )
    run = RunConfig.parse(presets.with_presets(presets.layered(tree, changes)))
    if run.architecture and not presets.preset("architecture", run.architecture)["mixers"].keys() & run.pattern:
        raise InputError(
            f"architecture={run.architecture} has no mixer in this config's pattern; leave one of them out"
        )
    return run
