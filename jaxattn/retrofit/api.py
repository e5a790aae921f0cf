"""Converts a stored model's attention layers, and saves it as a run."""

import itertools
import logging
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jaxattn.checkpoints.arrays import check_can_hold_checkpoints, checksums
from jaxattn.checkpoints.loading import Source, find_finished
from jaxattn.checkpoints.run_folder import ORIGIN, RunFolder
from jaxattn.checkpoints.saving import inherited_paths, spec_without_new_text, write_model
from jaxattn.config import kinds, migrate
from jaxattn.config.presets import Overrides
from jaxattn.config.run import RunConfig
from jaxattn.config.spec import RunSpec
from jaxattn.data.corpus import Corpus
from jaxattn.errors import InputError, RunError
from jaxattn.evaluation.subset import EvalSubset
from jaxattn.layers.mixer import Mixer
from jaxattn.model.batch import Batch
from jaxattn.model.block import Block, MixerInput
from jaxattn.model.decoder import Model, Weights, named_weights
from jaxattn.retrofit.choice import choose_full_layers
from jaxattn.retrofit.config import RetrofitConfig, read_retrofit
from jaxattn.retrofit.distillation import Targets, attention_targets, distil_indexer, distil_mixer
from jaxattn.retrofit.inheritance import inherit
from jaxattn.retrofit.student_files import read_student, write_student
from jaxattn.retrofit.summary import cache_sizes, changed_layers
from jaxattn.runtime import terminal
from jaxattn.runtime.files import read_json, write_json
from jaxattn.training import memory
from jaxattn.training.forecast import Work, untuned_seconds
from jaxattn.training.identity import digests_of
from jaxattn.training.preflight import backend_choices
from jaxattn.training.starting_points import digest_if_readable, with_corpus
from jaxattn.training.trainer import Trainer
from jaxattn.tuning.first_run import check_kernels

log = logging.getLogger(__name__)

_KL = "kl"  # beside a student's weights, its loss before and after

Student = dict[str, np.ndarray]


class _Lesson(NamedTuple):
    """What an indexer learns from: its input, and the sum of the attention weights of so many layers."""

    x: jax.Array
    targets: Targets
    teachers: int


@terminal.logs_shown()
def retrofit(
    model: str | os.PathLike[str],
    out: str | os.PathLike[str],
    data: str | os.PathLike[str] | None = None,
    overrides: Overrides = None,
    *,
    to: str = "dsa",
    tune: bool = True,
) -> dict[str, Any]:
    """Converts a model's attention to another architecture's layers, each distilled with the rest of the model frozen.

    A budget such as `train.steps` adds a phase that trains everything. The same call again resumes.

    Args:
        model: A run folder, or a Hugging Face name or folder.
        out: The new run folder, which `jaxattn.load` opens.
        data: Text to distil, choose layers or train on. By default a run's own. Windows alone need none.
        overrides: `full_layers`, `model.window`, and keys of `mixers`, `indexer`, `warm_up`, `data` and `train`.
        to: An architecture's name.
        tune: On a GPU or a TPU, whether to first check the kernels that haven't been checked on it.

    Returns:
        The `changes`, each with its `layers` and what they were `before` and are `after`. For a sequence of
            `cache_length` tokens, `cache_bytes_before` and `cache_bytes_after`, and the same two of
            `decode_bytes_per_token`. The count of `indexers`, with their mean `kl_before` and `kl_after`; that of
            `new_mixers`, with `error_before` and `error_after`; the `full_layers`; and what `jaxattn.train` returns for
            the last phase, if there is one.
    """
    if "://" in os.fspath(out):
        raise InputError("a retrofit needs a local folder for --out")
    source = find_finished(model)
    config = read_retrofit(source, data, overrides, to, RunFolder(out).kept_settings())
    job = Retrofit(source, config, Path(out).expanduser())
    if tune:
        check_kernels(job.warm_up_left)
    weights, result = job.warm_up()
    if config.trains_everything:
        trainer = job.trainer()
        for warning in trainer.warnings:
            log.warning(warning)
        checked = check_kernels(trainer.work_left) if tune else {}
        if checked:
            trainer.choose_backends(checked)
        result |= trainer.run(initial=lambda: weights, caption="training everything")
    return result


class Retrofit:
    """Converts one model. Making one checks the config and the data. The same again resumes where it stopped."""

    def __init__(self, source: Source, config: RetrofitConfig, out: Path) -> None:
        self._folder = RunFolder(out)
        self._corpus: Corpus | None = None
        if config.has_text:
            base, self._corpus = with_corpus(config.base, self._folder, source)
            config = config._replace(base=base)
        self._source = source
        self._retrofit = config
        self._settings = config.warm_up
        self._kept = out / "warm-up"
        self._start_digests = {"fine-tuned": digest_if_readable(source)}
        self._all = config.run()  # with no layer kept
        self._abstract = Model.abstract(self._all)
        self._full_layers: list[int] | None = None if config.full_layers else []  # None until they are chosen
        if (self._kept / "full-layers.json").exists():
            self._full_layers = read_json(self._kept / "full-layers.json")
        self._folder.check_resumable(self._spec)
        for path in map(self._student_path, self._retrofit.distilled_layers):
            if path.exists():
                read_student(path)  # so that a damaged one is refused before any work
        if config.trains_everything:
            self.trainer()

    @property
    def _config(self) -> RunConfig:
        stored = self._folder.config_if_readable()
        config = migrate.with_stored_names(self._retrofit.run(self._full_layers or ()), stored)
        return memory.with_stored_choices(config, stored, jax.device_count())

    @property
    def _spec(self) -> RunSpec:
        if self._corpus is None:
            return spec_without_new_text(self._source, self._config, self._start_digests)
        return RunSpec(self._config, digests_of(self._config, self._corpus, self._start_digests))

    def trainer(self) -> Trainer:
        assert self._corpus
        config = memory.fitted_here(self._config)
        length = self._source.max_length
        return Trainer(config, self._corpus, self._folder.path, start=self._start_digests, start_length=length)

    def warm_up_left(self) -> Work:
        """Estimates the work of the ops. A new mixer learns from single sequences, and an indexer without them."""
        lengths = np.arange(1.0, self._all.train.length + 1)
        flops = 0.0
        for layer, new in self._retrofit.new.items():
            if not kinds.has_softmax(new) and not self._student_path(layer).exists():
                flops += self._settings.steps * np.sum(self._abstract.mixers[layer].train_flops(lengths, "train"))
        one_sequence = self._all.train.replace(batch=1, sequence_shards=1)
        return Work([self._all.replace(train=one_sequence)] if flops else [], untuned_seconds(flops, self._all))

    def _student_path(self, layer: int) -> Path:
        return self._kept / f"layer-{layer}.safetensors"

    def warm_up(self) -> tuple[Weights, dict[str, Any]]:
        """Returns the new model's weights, and the losses. Unless all is then trained, they are saved as step 0."""
        model = self._source.load()
        weights = model.weights()
        losses = {}
        with self._folder.claimed(self._spec):
            check_can_hold_checkpoints(self._folder.path)
            self._start(weights)
            for layer, student in self._students(model):
                losses[layer] = student.pop(_KL).tolist()
                prefix = f"blocks.{layer}.mixer."
                if kinds.has_indexer(self._retrofit.new[layer]):
                    prefix += "indexer."
                weights |= {prefix + name: jnp.asarray(weight) for name, weight in student.items()}
            if self._full_layers is None:
                self._full_layers = self._choose(model, self._abstract.with_weights(weights))
                write_json(self._kept / "full-layers.json", self._full_layers)
            kept = tuple(f"blocks.{layer}." for layer in self._full_layers)
            weights |= {name: weight for name, weight in model.weights().items() if name.startswith(kept)}
            weights = {name: weights[name] for name in Model.abstract(self._config).weights()}
            result = self._result({layer: losses[layer] for layer in losses if layer not in self._full_layers})
            is_saved = self._folder.result() and not self._folder.checkpoints().problem(0)
            if not self._retrofit.trains_everything and not is_saved:
                self._save(weights, result)
        return weights, result

    def _result(self, losses: dict[int, list[float]]) -> dict[str, Any]:
        before = self._retrofit.base
        after = self._config
        converted = [layer for layer in self._retrofit.new if layer not in (self._full_layers or ())]
        result: dict[str, Any] = {"changes": changed_layers(before, after, converted)}
        result |= cache_sizes(before, after, max(self._source.max_length or 0, after.train.length))
        if self._retrofit.full_layers:
            result["full_layers"] = self._full_layers
        for count, loss, is_indexer in (("indexers", "kl", True), ("new_mixers", "error", False)):
            layers = [layer for layer in losses if kinds.has_indexer(self._retrofit.new[layer]) == is_indexer]
            result[count] = len(layers)
            if layers:
                first, last = np.mean([losses[layer] for layer in layers], axis=0).tolist()
                result |= {f"{loss}_before": first, f"{loss}_after": last}
        return result

    def _choose(self, original: Model, converted: Model) -> list[int]:
        """Chooses the layers that stay full, on text that no student was distilled on, as far as there is some."""
        sequences = self._subset.sequences
        tokens = self._retrofit.choice_tokens
        count = -(-tokens // sequences.length)
        used = self._subset.chosen.tolist() if self._retrofit.distilled_layers else []
        pool = sequences.sample(2 * (count + len(used)) * sequences.length)
        unused = np.setdiff1d(pool, used)
        if len(unused):
            pool = unused
        numbers = np.unique(pool[(2 * np.arange(count) + 1) * len(pool) // (2 * count)])
        batch = Batch(*(each[:, :tokens] for each in sequences.read(numbers)))
        return choose_full_layers(original, converted, self._retrofit.groups, self._retrofit.full_layers or 0, batch)

    def _start(self, weights: Weights) -> None:
        """Notes what the warm-up depends on, or refuses a folder that was begun with other settings."""
        model_digest = self._start_digests["fine-tuned"]
        wanted = {f"warm_up.{key}": value for key, value in self._settings.model_dump().items()} | {
            "train.length": self._all.train.length,
            "train.packed": self._all.train.packed,
            "the indexers": {name: list(weight.shape) for name, weight in self._abstract.weights().items()},
            "the model's weights": checksums({"weights": weights}),
            migrate.MODEL_DIGEST: model_digest,
            "the training text": (self._spec.digests.data or {}).get("train"),
            "full_layers": self._retrofit.full_layers and [self._retrofit.full_layers, self._retrofit.choice_tokens],
        }
        if self._retrofit.full_layers or not all(map(kinds.has_indexer, self._retrofit.new.values())):
            wanted[migrate.NEW_LAYERS] = self._all.on_any_device().model_dump()["mixers"]
        path = self._kept / "settings.json"
        if path.exists():
            stored = migrate.warm_up_settings(read_json(path), self._all, model_digest)
            changed = [key for key in wanted if stored.get(key) != wanted[key]]
            if changed:
                raise InputError(f"{self._kept} differs in {' and '.join(changed)}; choose another --out")
            return
        if self._folder.exists:
            raise InputError(f"{self._folder.path} holds a run that is no retrofit; choose another --out")
        for folder in (self._kept, self._folder.path / ORIGIN):
            if not (self._kept / ".started").exists() and folder.exists() and any(folder.iterdir()):
                raise InputError(
                    f"{self._folder.path} is not a run folder, but has a {folder.name}; choose another --out"
                )
        self._kept.mkdir(exist_ok=True)
        (self._kept / ".started").touch()
        self._folder.keep_text_files(self._source.text_files())
        write_json(path, wanted)

    def _students(self, model: Model) -> Iterator[tuple[int, Student]]:
        """Yields the new weights of each layer that has some."""
        layers = self._retrofit.distilled_layers
        missing = [layer for layer in layers if not self._student_path(layer).exists()]
        with terminal.Progress("warm-up") as progress:
            for done, (layer, student) in enumerate(self._distil(model, missing), len(layers) - len(missing) + 1):
                write_student(self._student_path(layer), student)
                before, after = student[_KL]
                progress.update(done, len(layers), f"{done} of {len(layers)} layers, loss {before:.3f} to {after:.3f}")
        for layer in layers:
            yield layer, read_student(self._student_path(layer))

    @property
    def _subset(self) -> EvalSubset:
        """Returns the text to distil on."""
        assert self._corpus
        sequences = self._corpus.sequences("train", self._all.train)
        wanted = self._settings.sequences or 1
        is_short = all(map(kinds.has_indexer, self._retrofit.new.values())) and not sequences.stream.mix
        return EvalSubset(sequences, first=wanted) if is_short else EvalSubset(sequences, wanted * sequences.length)

    def _batches(self) -> list[Batch]:
        count = len(self._subset.sequences)
        if count < (self._settings.sequences or 1):
            log.warning("The training text has only %d sequences, so the warm-up takes those", count)
        return [passage.batch for passage in self._subset.passages(1)]

    def _distil(self, model: Model, layers: list[int]) -> Iterator[tuple[int, Student]]:
        """Yields each layer's student, in one pass over the model. An indexer waits for the layers that it serves."""
        if not layers:
            return
        batches = self._batches()
        segment_ids = np.stack([batch.segment_ids for batch in batches])
        teachers = {layer: [layer, *self._all.followers(layer, "choice")] for layer in layers}
        student_of = {teacher: layer for layer in layers for teacher in teachers[layer]}
        lessons: dict[int, _Lesson] = {}  # of the indexers that are waiting

        for reached, of_batches in enumerate(itertools.islice(model.mixer_inputs(batches), max(student_of) + 1)):
            if reached not in student_of:
                continue
            layer = student_of[reached]
            teacher = model.mixers[reached]
            inputs = jax.tree.map(lambda *arrays: jnp.stack(arrays), *of_batches)
            if not kinds.has_indexer(self._retrofit.new[layer]):
                yield layer, self._new_mixer(layer, teacher, inputs, segment_ids)
                continue
            lessons[layer] = self._with_teacher(lessons.get(layer), layer, teacher, inputs, segment_ids)
            if reached == teachers[layer][-1]:
                yield layer, self._new_indexer(layer, model.mixers[layer], lessons.pop(layer), segment_ids)

    def _new_mixer(self, layer: int, teacher: Mixer, inputs: MixerInput, segment_ids: np.ndarray) -> Student:
        """Distils a mixer from the output of the one that it replaces."""
        student = inherit(self._student(layer), teacher, inputs.x[:4, 0], segment_ids[:4, 0])
        return _checked(layer, *distil_mixer(student, teacher, inputs, segment_ids, self._settings))

    def _with_teacher(
        self, lesson: _Lesson | None, layer: int, teacher: Mixer, inputs: MixerInput, segment_ids: np.ndarray
    ) -> _Lesson:
        """Adds one more layer's attention weights to what the indexer of `layer` is to learn."""
        _, key = self._keys(layer)
        block = dict(self._retrofit.new[layer]).get("block", 1)
        targets = attention_targets(teacher, inputs, segment_ids, key, block, self._settings)
        if lesson is None:
            return _Lesson(inputs.x, targets, teachers=1)
        summed = targets._replace(weights=lesson.targets.weights + targets.weights)
        return _Lesson(lesson.x, summed, lesson.teachers + 1)

    def _new_indexer(self, layer: int, attention: Mixer, lesson: _Lesson, segment_ids: np.ndarray) -> Student:
        """Distils an indexer for that attention. The KL from its teachers' mean has the gradient of their mean KL."""
        _, key = self._keys(layer)
        targets = lesson.targets._replace(weights=lesson.targets.weights / lesson.teachers)
        student = self._student(layer)
        nnx.update(student, nnx.state(attention))
        return _checked(layer, *distil_indexer(student, lesson.x, segment_ids, targets, key, self._settings))

    def _keys(self, layer: int) -> jax.Array:
        """Returns the random keys for a student's weights, and for its queries."""
        return jax.random.split(jax.random.fold_in(jax.random.key(np.uint32(self._settings.seed)), layer))

    def _student(self, layer: int) -> Mixer:
        key, _ = self._keys(layer)
        return Block(self._all, layer, rngs=nnx.Rngs(key)).mixer

    def _save(self, weights: Weights, result: dict[str, Any]) -> None:
        backends = backend_choices(self._config, Model.abstract(self._config))
        paths = {} if self._corpus else inherited_paths(self._source, self._folder)
        write_model(self._folder, self._source, self._spec, weights, backends=backends, **paths)
        write_json(self._folder.path / "result.json", result)


def _checked(layer: int, trained: nnx.Module, losses: jax.Array) -> Student:
    """Returns a student's weights and losses, as they are stored."""
    if not jnp.isfinite(losses).all():
        raise RunError(f"the loss of layer {layer} is not finite; lower warm_up.learning_rate")
    return jax.device_get(named_weights(trained) | {_KL: losses})
