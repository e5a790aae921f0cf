"""What a run takes over from a model that it continues or fine-tunes: its tokenizer, and what must not be scored."""

import logging
import os
from pathlib import Path

from jaxattn.checkpoints.hugging_face.checkpoint import Pretrained
from jaxattn.checkpoints.loading import Source, find_source
from jaxattn.checkpoints.run_folder import PUBLISHED_TOKENIZER, RunFolder
from jaxattn.config import presets
from jaxattn.config.data import OF_ANY_FILE
from jaxattn.config.run import OPTIMIZERS, RunConfig
from jaxattn.config.stages import OF_ROPE, with_rope
from jaxattn.data.corpus import Corpus, load_corpus
from jaxattn.errors import InputError

log = logging.getLogger(__name__)


def with_corpus(config: RunConfig, folder: RunFolder) -> tuple[RunConfig, Corpus]:
    """A run that goes on with other text lists the earlier run's in `data.earlier`."""
    if (earlier := config.train.continue_from) is None and config.train.start_from:
        owner = folder if folder.exists and folder.has_saved else find_source(config.train.start_from)
        return config, load_corpus(config.all_data, owner.tokenizer())
    if earlier is None:
        return config, load_corpus(config.all_data)
    if folder.exists and folder.has_saved:  # the earlier run may be gone by now
        if not config.data.earlier:
            config = config.replace(data=config.data.replace(earlier=folder.config().data.earlier))
        return config, load_corpus(config.all_data, folder.tokenizer())
    source = find_source(RunFolder.open(earlier).path)
    old, new = source.config.data, config.all_data
    if old.tokenizer != new.tokenizer:
        raise InputError(f"train.continue_from: {source.name} has data.tokenizer={old.tokenizer}, which it must keep")
    if (corpus := load_corpus(new, source.tokenizer())).digests == RunFolder(source.name).record()["data"]:
        return config, corpus
    try:
        own, _ = source.own_corpus({"cache_dir": new.cache_dir})
    except InputError as error:
        log.warning("held-out text may have been trained on, since %s", str(error).partition("; if it has moved")[0])
        return config, corpus
    config = config.replace(data=config.data.replace(earlier=[*own.earlier, own.replace(earlier=[])]))
    return config, load_corpus(config.all_data, source.tokenizer())


def names_a_model(config: presets.Config) -> bool:
    """As opposed to an architecture or a YAML file."""
    if not isinstance(config, str | os.PathLike) or config in presets.preset_names("architecture"):
        return False
    return Path(config, "run.json").expanduser().exists() or bool(
        Pretrained.find(config) and not Path(config).is_file()
    )


def fine_tuning(name: str | os.PathLike[str], overrides: presets.Overrides) -> RunConfig:
    source, changes = find_source(name), presets.merged(overrides)
    if not presets.sets_a_budget(changes):
        raise InputError(f"fine-tuning {source.name} needs a budget, such as train.steps=1000")
    rope = {key: changes["model"].pop(key) for key in OF_ROPE if key in (changes.get("model") or {})}
    for key, _ in presets.dotted(changes):
        if not key.startswith(("data", "train", "stages", "model.backend", "model.dtype")):
            raise InputError(f"fine-tuning can't change {key}; jaxattn retrofit converts a model's layers")
    start = {"train": {"start_from": str(Path(source.name).resolve()) if Path(source.name).exists() else source.name}}
    return RunConfig.parse(with_rope(presets.merge(going_on_from(source, changes), start), rope))


def going_on_from(source: Source, changes: presets.Tree) -> presets.Tree:
    """The config that trains a stored model further, with a fresh optimiser, at its last learning rate."""
    data, train = changes["data"] if isinstance(changes.get("data"), dict) else {}, source.config.train
    if "tokenizer" in data:
        raise InputError("data.tokenizer can't be set: the model keeps its own")
    fresh: presets.Tree = {"steps": 1, "dense_fraction": 0, "continue_from": None, "start_from": None}
    fresh["sequence_shards"] = 1  # the earlier run's need not divide these devices, or this length
    fresh["learning_rate"] = train.learning_rate * (train.final_rate_fraction or 0.1)
    fresh |= {"optimizer": "adamw"} if train.optimizer not in OPTIMIZERS else {}
    base = source.config.model_dump() | {"data": _data(source, data)}
    base["data"] |= {"tokenizer": PUBLISHED_TOKENIZER} if source.text_files() else {}
    return presets.layered(base, {"train": fresh}, changes)


def _data(source: Source, changes: presets.Tree) -> presets.Tree:
    """A run keeps its held-out text, since any other may be text that it was trained on."""
    if not changes.keys() & {"source", "mix"}:
        if source.test_digest is None:
            raise InputError(f"{source.name} has no training text of its own; name some with --data")
        return source.own_corpus({key: changes[key] for key in changes if key == "cache_dir"})[0].model_dump()
    new = source.config.data.model_dump(include={"tokenizer", "held_out", "overlap_bytes", *OF_ANY_FILE})
    if source.test_digest is None:
        return new
    try:
        own, _ = source.own_corpus({key: changes[key] for key in changes if key == "cache_dir"})
    except InputError as error:
        log.info("The held-out text comes from the new data, since %s", str(error).partition("; if it has moved")[0])
        return new
    earlier = [each.model_dump() for each in (*own.earlier, own.replace(earlier=[]))]
    is_kept = not changes.keys() & {"validation", "test"}
    return new | own.model_dump(include={"validation", "test"}) | {"earlier": earlier, "keep_held_out": is_kept}
