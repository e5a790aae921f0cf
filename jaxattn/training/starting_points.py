"""What a run takes over from a model that it continues or fine-tunes: its tokenizer, and what must not be scored."""

import os
from pathlib import Path

from jaxattn.checkpoints.arrays import Damaged
from jaxattn.checkpoints.history import DataUnusable
from jaxattn.checkpoints.hugging_face.checkpoint import Pretrained
from jaxattn.checkpoints.loading import Source, find_finished, find_source
from jaxattn.checkpoints.run_folder import PUBLISHED_TOKENIZER, RunFolder, run_of_checkpoint
from jaxattn.config import migrate, presets
from jaxattn.config.data import OF_ANY_FILE, DataConfig
from jaxattn.config.model import ROPE_KEYS
from jaxattn.config.run import RunConfig
from jaxattn.config.stages import with_rope
from jaxattn.config.train import OPTIMIZERS, memory_left_to_fit
from jaxattn.data.corpus import Corpus, load_corpus
from jaxattn.errors import InputError
from jaxattn.training.identity import unknown_start
from jaxattn.training.metrics import metrics_until
from jaxattn.training.plan import ResumePoint


def resume_point(config: RunConfig) -> ResumePoint:
    """Returns where the run that `train.continue_from` names has got to. It reads no checkpoint's arrays."""
    if config.train.continue_from is None:
        return ResumePoint()
    folder = RunFolder.open(config.train.continue_from)
    folder.check_continuable(config)
    last_line = metrics_until(folder.path, folder.checkpoints().steps()[-1])[-1]
    return ResumePoint.of(folder.record().plan, last_line)


def start_digests(config: RunConfig, folder: RunFolder) -> dict[str, str | None]:
    """Returns the digest of the weights that the run starts from. A run that has saved no longer needs them."""
    record = folder.record() if folder.exists and folder.has_saved else None
    try:
        if config.train.continue_from:
            earlier = RunFolder.open(config.train.continue_from)
            # The earlier run may have trained on since.
            step = record.plan["stages"][0]["begin"] if record and record.plan["stages"] else earlier.latest_step()
            if step in earlier.checkpoints().steps():
                return {"continued": earlier.checkpoints().weights_digest(step)}
        elif config.train.start_from:
            return {"fine-tuned": find_source(config.train.start_from).weights_digest()}
    except (InputError, Damaged):  # if the weights are needed, loading them says what is wrong
        pass
    start = unknown_start(config)
    if record and record.start and record.start.keys() == start.keys():
        return record.start
    return start


def digest_if_readable(source: Source) -> str | None:
    """Returns the digest of a model's weights, or None if they are not there, which loading them then explains."""
    try:
        return source.weights_digest()
    except (InputError, Damaged):
        return None


def with_corpus(config: RunConfig, folder: RunFolder, start: Source | None = None) -> tuple[RunConfig, Corpus]:
    """Loads the run's text. A run that goes on from a model gets all that model's training text in `data.earlier`.

    Args:
        start: The model that a retrofit converts. Any other run's config names the model that it goes on from.
    """
    stored = folder.config_if_readable()
    if stored:
        asked = config.data.validation, config.data.test
        held_out = migrate.held_out_sources((stored.data.validation, stored.data.test), asked)
        config = config.replace(data=config.data.replace(**held_out))
    if not (start or config.train.continue_from or config.train.start_from):
        return config, load_corpus(config.all_data)

    if folder.exists and folder.has_saved:  # the earlier model may be gone by now
        earlier = max(config.data.earlier, folder.config().data.earlier, key=len)
        config = config.replace(data=config.data.replace(earlier=earlier))
        return config, load_corpus(config.all_data, folder.tokenizer())
    return _with_history_of(start or _model_to_go_on_from(config), config)


def _model_to_go_on_from(config: RunConfig) -> Source:
    if config.train.continue_from is None:
        assert config.train.start_from
        return find_finished(config.train.start_from)
    folder = RunFolder.open(config.train.continue_from)
    folder.check_has_optimizer_state()
    source = find_source(folder.path)
    tokenizer = source.config.data.tokenizer
    if config.data.tokenizer != tokenizer:
        raise InputError(f"train.continue_from: {source.name} has data.tokenizer={tokenizer}, which it must keep")
    return source


def _with_history_of(source: Source, config: RunConfig) -> tuple[RunConfig, Corpus]:
    """Sees to it that nothing which `source` was trained on is scored, or else refuses. Every new run comes by here."""
    corpus = load_corpus(config.all_data, source.tokenizer())
    history = source.history  # a published model doesn't say what it was trained on
    if history is None or corpus.has_the_history_of(history.digests):
        return config, corpus
    try:
        trained_on, _ = history.corpus({"cache_dir": config.data.cache_dir})
    except DataUnusable as error:
        # An export's tokenizer is not quite its run's, so the check above can't know that run's text in a new place.
        if config.data.ignore_earlier or history.is_named_by(config.all_data):
            return config, corpus
        raise InputError(
            f"{error.problem}. The new run could be scored on it, so put that text back, or give its new place as "
            "data.earlier=[{source: NEW}]. If none of the new held-out text was in it, set data.ignore_earlier=true"
        ) from None
    earlier = [*_as_earlier(trained_on), *config.data.earlier]
    config = config.replace(data=config.data.replace(earlier=earlier))
    return config, load_corpus(config.all_data, source.tokenizer())


def _as_earlier(data: DataConfig) -> list[DataConfig]:
    return [*data.earlier, data.replace(earlier=[])]


def names_a_model(config: presets.Config) -> bool:
    """Says whether `train` was given a model to fine-tune, and not an architecture or a YAML file."""
    if not isinstance(config, str | os.PathLike) or config in presets.preset_names("architecture"):
        return False
    if Path(config, "run.json").expanduser().exists() or run_of_checkpoint(config):
        return True
    return Pretrained.find(config) is not None and not Path(config).is_file()


def fine_tuning(
    name: str | os.PathLike[str], overrides: presets.Overrides, defaults: presets.Tree | None = None
) -> RunConfig:
    """Returns the config that fine-tunes the model of that name."""
    source = find_source(name)
    changes = presets.merged(overrides)
    if not presets.sets_a_budget(changes):
        raise InputError(f"fine-tuning {source.name} needs a budget, such as train.steps=1000")
    rope = {key: changes["model"].pop(key) for key in ROPE_KEYS if key in presets.section(changes, "model")}
    for key, _ in presets.dotted(changes):
        if not key.startswith(("data", "train", "stages", "model.backend", "model.dtype")):
            raise InputError(f"fine-tuning can't change {key}; jaxattn retrofit converts a model's layers")
    start_from = str(Path(source.name).resolve()) if Path(source.name).exists() else source.name
    tree = presets.merge(going_on_from(source, changes, defaults), {"train": {"start_from": start_from}})
    return RunConfig.parse(with_rope(tree, rope))


def going_on_from(source: Source, changes: presets.Tree, defaults: presets.Tree | None = None) -> presets.Tree:
    """Returns the config that trains a stored model further, on its own text or on the text that `changes` name."""
    data_changes = presets.section(changes, "data")
    if "tokenizer" in data_changes:
        raise InputError("data.tokenizer can't be set: the model keeps its own")
    data = _data_to_go_on_with(source, data_changes)
    if source.text_files():
        data["tokenizer"] = PUBLISHED_TOKENIZER
    return with_fresh_optimizer(source, data, changes, defaults)


def with_fresh_optimizer(
    source: Source, data: presets.Tree, changes: presets.Tree, defaults: presets.Tree | None = None
) -> presets.Tree:
    """Returns a stored model's config with that `data` section, and a fresh optimiser at its last learning rate."""
    base = source.config.model_dump() | {"data": data}
    train = source.config.train
    fresh: presets.Tree = {
        "steps": 1,
        "copy_steps": 0,
        "stop_at_accuracy": None,
        "dense_fraction": 0,
        "continue_from": None,
        "start_from": None,
        "sequence_shards": 1,  # the earlier run's need not divide these devices, or this length
        "learning_rate": train.learning_rate * (train.final_rate_fraction or 0.1),
        "optimizer": train.optimizer if train.optimizer in OPTIMIZERS else "adamw",
        "probes": [],  # they may need a plugin that isn't here
    }
    return presets.layered(base, {"train": fresh}, defaults or {}, changes, memory_left_to_fit(changes))


def _data_to_go_on_with(source: Source, changes: presets.Tree) -> presets.Tree:
    """Returns the `data` section. A run keeps its held-out text, since any other may be text that it trained on."""
    cache = {key: changes[key] for key in changes if key == "cache_dir"}
    if not changes.keys() & {"source", "mix"}:
        if not source.has_own_text:
            raise InputError(f"{source.name} has no training text of its own; name some with --data")
        return source.own_corpus(cache)[0].model_dump(exclude={"ignore_earlier"})
    data = source.config.data.model_dump(include={"tokenizer", "held_out", "overlap_bytes", *OF_ANY_FILE})
    if not source.has_own_text:
        return data
    try:
        trained_on, _ = source.own_corpus(cache)
    except DataUnusable:  # the new data may be the same text in a new place, which `with_corpus` finds out
        return data
    data |= trained_on.model_dump(include={"validation", "test"})
    data["earlier"] = [earlier.model_dump() for earlier in _as_earlier(trained_on)]
    data["keep_held_out"] = not changes.keys() & {"validation", "test"}
    return data
