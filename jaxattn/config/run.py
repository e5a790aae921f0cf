"""A run's whole config: the model, the data, the `train` section and the stages."""

import math
from collections.abc import Callable
from typing import Annotated, Any, Self

from pydantic import Field, field_serializer, field_validator, model_validator

from jaxattn.config import presets
from jaxattn.config.data import TASKS, DataConfig, with_paths
from jaxattn.config.key_roles import Role, declared_role
from jaxattn.config.model import ModelConfig, ModelSettings
from jaxattn.config.presets import Config, Overrides
from jaxattn.config.stages import StageSettings
from jaxattn.config.train import TrainConfig, memory_left_to_fit
from jaxattn.errors import InputError

_DIMENSIONS = {"width", "depth", "mlp_width", "heads", "head_dim"}


class RunConfig(ModelConfig):
    # The presets that the rest came from.
    architecture: Annotated[str | None, Role.NAME] = None
    size: Annotated[str, Role.NAME]

    data: Annotated[DataConfig, Role.NAME]  # its keys say where the text is, and how to read it
    train: TrainConfig
    stages: Annotated[list[StageSettings], Role.LEARNING] = Field([])

    @field_validator("stages", mode="before")
    @classmethod
    def _as_a_list(cls, stages: Any) -> Any:
        """Takes a mapping from 0, 1 and so on too, which is what overrides alone give."""
        if stages in (None, "none"):
            return []
        if isinstance(stages, dict):
            numbers = [str(number) for number in range(len(stages))]
            if set(stages) == set(numbers):
                return [stages[number] for number in numbers]
        return stages

    @model_validator(mode="after")
    def _stages_make_one_run(self) -> Self:
        total = sum(self.shares)
        if not math.isclose(total, 1, abs_tol=1e-3):
            raise InputError(f"the shares of the stages add up to {total:g}, and must add up to 1")
        vocabularies = {
            stage.data.task_vocab_size if stage.data.source in TASKS else None for stage in self.stage_configs
        }
        if len(vocabularies) > 1:
            raise InputError("stages must share one vocabulary: all text, or all tasks with one data.task.vocab_size")
        return self

    @field_serializer("stages")
    def _as_validated(self, stages: list[StageSettings]) -> list[presets.Tree]:
        """Writes each stage's values as validation left them, so that 1e6 and "1000000" are one."""

        def validated(written: Any, whole: Any) -> Any:
            if isinstance(written, dict) and isinstance(whole, dict):
                return {key: validated(written[key], whole.get(key)) for key in written}
            return whole

        configs = self.stage_configs if stages else []
        return [
            {"share": stage.share} | validated(stage.changes, config.model_dump())
            for stage, config in zip(stages, configs, strict=True)
        ]

    @property
    def shares(self) -> list[float]:
        return [stage.share for stage in self.stages] or [1]

    @property
    def stage_configs(self) -> list[Self]:
        """Returns the whole config of each stage. A run that lists none is one."""
        if not self.stages:
            return [self]
        shared = self.model_dump(exclude={"stages"})
        configs = []
        for number, stage in enumerate(self.stages):
            try:
                configs.append(self.parse(stage.laid_over(shared)))
            except InputError as error:
                raise InputError(f"stages.{number}: {error}") from None
        return configs

    @property
    def last_stage(self) -> Self:
        return self.stage_configs[-1]

    @property
    def all_data(self) -> DataConfig:
        """Returns the last stage's data, with that of the others as `earlier`."""
        *before, last = (stage.data for stage in self.stage_configs)
        others = {data.training_text: data.replace(earlier=[]) for data in before}
        others.pop(last.training_text, None)
        return last.replace(earlier=[*last.earlier, *others.values()])

    def with_paths(self, change: Callable[[str], str]) -> Self:
        stages = [stage.replace(data=with_paths(stage.data, change)) for stage in self.stages]
        return self.replace(data=self.data.with_paths(change), stages=stages)

    def with_train(self, **changes: Any) -> Self:
        return self.replace(train=self.train.replace(**changes))

    def settings(self) -> dict[str, tuple[Role, Any]]:
        """Returns the role and the value of every dotted key, such as `stages.1.train.length`."""
        tree = self.model_dump()
        tree["stages"] = dict(enumerate(tree["stages"]))
        return {".".join(map(str, path)): (_role_at(path), value) for path, value in presets.leaves(tree)}

    def flat(self) -> dict[str, Any]:
        """Returns the value of every dotted key."""
        return {key: value for key, (_, value) in self.settings().items()}

    def with_vocab_size(self, of_tokenizer: int) -> Self:
        """Returns a copy with `model.vocab_size` filled in."""
        vocab_size = self.model.vocab_size or of_tokenizer
        if vocab_size < of_tokenizer:
            raise InputError(f"model.vocab_size={vocab_size} is less than the tokenizer's {of_tokenizer}")
        return self.replace(model=self.model.replace(vocab_size=vocab_size))


def _role_at(path: tuple) -> Role:
    """Returns the role of the key with that path through the sections."""
    match path:
        case ("stages", _, section, *keys) if keys:
            return _role_at((section, *keys))
        case ("train", key, *_):
            role = declared_role(TrainConfig.model_fields[key])
        case ("model", key, *_) | ("mixers", _, key, *_) if key in ModelSettings.model_fields:
            role = declared_role(ModelSettings.model_fields[key]) or Role.SHAPE
        case _:
            role = declared_role(RunConfig.model_fields[path[0]])
    assert role, f"{path} declares no role"
    return role


def read_run_config(config: Config, overrides: Overrides = None, defaults: presets.Tree | None = None) -> RunConfig:
    """Resolves an architecture's name, a YAML file or a dict. `defaults` lie over the presets, under the rest."""
    tree = presets.user_tree(config)
    if tree is None:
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
    users = presets.layered(defaults or {}, tree, changes, memory_left_to_fit(tree, changes))
    run = RunConfig.parse(presets.with_presets(users))
    if run.architecture and not presets.preset("architecture", run.architecture)["mixers"].keys() & run.pattern:
        raise InputError(
            f"architecture={run.architecture} has no mixer in this config's pattern; leave one of them out"
        )
    return run
