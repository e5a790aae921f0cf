"""`evaluate`: the scores and probes of a trained model."""

import dataclasses
import logging
import os
from collections.abc import Sequence
from typing import Any

from pydantic import Field, PositiveInt

from jaxattn.checkpoints.loading import LoadedModel, Source, find_source
from jaxattn.config import kinds, presets
from jaxattn.config.data import OF_ANY_FILE, READING_KEYS, DataConfig
from jaxattn.config.presets import Overrides
from jaxattn.config.run import RunConfig
from jaxattn.config.stages import with_rope
from jaxattn.data.batches import Sequences
from jaxattn.data.sources import find_parts
from jaxattn.data.token_cache import Stream, tokenised
from jaxattn.errors import InputError
from jaxattn.evaluation.attention_map import attention_map as map_of
from jaxattn.evaluation.masks import with_mask
from jaxattn.evaluation.positions import spans
from jaxattn.evaluation.probes import HeldOut, probe_named, run_probes
from jaxattn.evaluation.probes.far_context import far_context_gain
from jaxattn.evaluation.probes.first_token import first_token_probes
from jaxattn.evaluation.probes.needle import needle_grid
from jaxattn.evaluation.score import MetricSums, Scorer
from jaxattn.evaluation.share import attention_share
from jaxattn.evaluation.subset import EvalSubset
from jaxattn.model.decoder import Model
from jaxattn.model.devices import Devices
from jaxattn.runtime import terminal
from jaxattn.runtime.schema import MOST, Count, Section

log = logging.getLogger(__name__)

_READING_KEYS = tuple(f"data.{key}" for key in (*READING_KEYS, "cache_dir"))
_PLACES = ("data.source", "data.validation", "data.test", "data.mix", "data.earlier", "data.overlap_bytes", "data.task")
_OF_ROPE = "model.rope_base", "model.rope_scaling"
_OF_A_SOURCE = "loss", "bits_per_byte", "tokens"


class _Counts(Section):
    length: Count | None
    tokens: PositiveInt | None
    sequences: Count | None
    score_from: int = Field(ge=0, le=MOST)
    window: Count | None
    sink_tokens: int = Field(ge=0, le=MOST)
    top_k: Count | None
    far_context: Count | None
    batch: Count | None


@terminal.logs_shown()
def evaluate(
    model: LoadedModel | str | os.PathLike[str],
    data: str | os.PathLike[str] | None = None,
    length: int | None = None,
    tokens: int | None = None,
    *,
    sequences: int | None = None,
    score_from: int = 0,
    window: int | None = None,
    sink_tokens: int = 0,
    top_k: int | None = None,
    needle: bool = False,
    first_token: bool = False,
    share: bool = False,
    far_context: int | None = None,
    attention_map: int | None = None,
    probes: str | Sequence[str] = (),
    batch: int | None = None,
    step: int | None = None,
    overrides: Overrides = None,
) -> dict[str, Any]:
    """Scores a model on text, or a run on its synthetic task.

    Args:
        model: What `load` returns, or what it takes.
        data: A file, folder or glob of text. By default, the test text that a run's result was measured on.
        length: Tokens in a sequence. By default a run's own, or 2,048.
        tokens: Score an even sample of the sequences, with about this many tokens.
        sequences: Or score only the first so many sequences.
        score_from: Read each sequence's first so many tokens without scoring them.
        window: Make every attention layer read only the last so many tokens.
        sink_tokens: With `window`, also the first so many.
        top_k: Make every indexer choose this many tokens.
        needle: Add `needle`: the recall of a key that is hidden in the text, over length and depth.
        first_token: Add `first_token_mass`: each layer's attention to a document's first token; and `sink_head_share`.
        share: Add `attention_share`: how much of the unmasked attention the window or the indexer keeps.
        far_context: Add `far_context_gain`: the nats that a token gains from what lies beyond the last so many.
        attention_map: Add `attention_map`: this layer's weights and mask, on up to 512 tokens from the start.
        probes: Add `probes`: the numbers of the `Probe` classes with these names.
        batch: Sequences at once. It changes only speed and memory.
        step: An earlier checkpoint of a run folder.
        overrides: How to read the text, or where a run's data is now, as in `{"data.text_field": "body"}`; and
            `model.rope_base` and `model.rope_scaling`, which then hold for every layer.

    Returns:
        `loss`, `perplexity`, `bits_per_byte`, `accuracy`, the `tokens` scored, `loss_by_position`, and more.

    Raises:
        InputError: The model, the text or an option is wrong.
    """
    asked = _Counts.parse({name: value for name, value in locals().items() if name in _Counts.model_fields})
    probes = [probes] if isinstance(probes, str) else probes
    for name in probes:
        probe_named(name)
    if isinstance(model, LoadedModel) and step is not None:
        raise InputError("the model is already loaded; give the step to load, or give a folder here")
    source, devices = model.source if isinstance(model, LoadedModel) else find_source(model, step), Devices()
    changes, train = presets.merged(overrides), source.config.train
    _check_keys(changes, has_data=data is not None)
    stretched = RunConfig.parse(with_rope(source.config.model_dump(), changes.get("model", {})))
    config = with_mask(stretched, asked.window, asked.sink_tokens, asked.top_k)
    (stream, apart), tokenizer = _text(source, data, changes.get("data", {})), source.tokenizer()
    if needle and stream.examples:
        raise InputError("--needle hides a key in text, which a model of a synthetic task can't read")
    length = asked.length or (data is None and train.test_length) or train.length
    settings = length, tokenizer.start, train.packed, tokenizer.starts
    text = Sequences(stream, *settings)
    tokens = asked.tokens or (train.eval_tokens if data is None and not asked.sequences else None)
    subset = EvalSubset(text, tokens, asked.sequences, asked.score_from)
    batch = min(asked.batch or max(1, train.micro_batch * train.length // text.length), len(subset.chosen))
    loaded = model if isinstance(model, LoadedModel) else source.load()  # last, since it can take minutes
    masked = Model.abstract(config).with_weights(loaded.weights())

    extras, scorer = dict[str, Any](), Scorer(masked, devices, batch, packed=text.packed)
    packing = scorer if text.packed else Scorer(masked, devices, batch, packed=True)
    if needle:  # first, since it refuses sequences that are too short
        extras["needle"] = needle_grid(packing, masked.weights(), text, tokenizer)
        if not extras["needle"]:
            raise InputError(f"a needle and its question don't fit in {text.length} tokens; raise --length")
    if asked.far_context:
        extras |= (gain := far_context_gain(packing, masked.weights(), subset, asked.far_context))
        if not gain:
            log.warning("no scored token has twice %d tokens of context, so no gain is measured", asked.far_context)
    if first_token:
        extras |= first_token_probes(masked, subset, batch, devices)
    if share:
        real = Model.abstract(stretched.with_mixers(kinds.unindexed)).with_weights(loaded.weights())
        shares = attention_share(masked, real, subset, batch)
        if not (known := [each for each in shares if each is not None]):
            raise InputError("--share needs a layer with softmax attention of a built-in kind")
        extras |= {"attention_share": sum(known) / len(known), "attention_share_by_layer": shares}

    if attention_map is not None:
        extras["attention_map"] = map_of(masked, subset, attention_map)

    if probes:
        placed = masked.with_weights(packing.placed(masked.weights()))
        far = asked.far_context or train.far_context
        extras["probes"] = run_probes(probes, HeldOut(placed, subset, tokenizer, packing, devices, far))

    for name, own in apart.items():
        part = dataclasses.replace(subset, sequences=Sequences(own, *settings))
        scores = _scores(scorer.metric_sums(masked.weights(), part), part, loaded.source)
        extras.setdefault("sources", {})[name] = {key: scores[key] for key in scores if key in _OF_A_SOURCE}
    return _scores(scorer.metric_sums(masked.weights(), subset), subset, loaded.source) | extras


def _scores(sums: MetricSums, subset: EvalSubset, source: Source) -> dict[str, Any]:
    trained, length = source.training_length, subset.sequences.length
    total: dict[str, Any] = sums.score()._asdict() | ({} if source.step is None else {"step": source.step})
    total |= {"length": length, "sequences": len(subset.chosen)}
    if trained and trained < length:
        total["training_length"] = trained
        for side, begin, end in (("within", 0, trained), ("beyond", trained, None)):
            scored = sums.tokens[begin:end].any()
            total[f"loss_{side}_training_length"] = sums.score(begin, end).loss if scored else None
        if total["loss_beyond_training_length"] is None:
            log.warning("no scored token has more of its document before it than the training length")
    total["loss_by_position"] = spans(sums, trained)
    if share := (stream := subset.sequences.stream).unscored_share:
        total["unscored_share"] = share
    if not stream.keeps_its_text:
        total["lost_text_share"] = stream.lost
    if stream.examples or not stream.keeps_its_text:
        for score in (total, *total["loss_by_position"]):
            del score["bits_per_byte"], score["bytes"]
    return total


def _check_keys(changes: presets.Tree, has_data: bool) -> None:
    allowed = (*_READING_KEYS, *(() if has_data else _PLACES), *_OF_ROPE)
    for key, _ in presets.dotted(changes):
        if ".".join(key.split(".")[:2]) not in allowed:
            raise InputError(f"eval can't take {key!r}; the keys that it can set are {', '.join(allowed)}")


def _text(source: Source, data: str | os.PathLike[str] | None, keys: presets.Tree) -> tuple[Stream, dict[str, Stream]]:
    """The text, and that of each of a run's sources if it has several."""
    if data is None:
        if "task" in keys:  # the test examples take them, and the model's own task stays what it was
            keys["test_task"] = source.config.data.test_task | keys.pop("task")
        corpus = source.own_corpus(keys)[1]
        return corpus.test, {name: text.test for name, text in corpus.scored_apart.items()}
    if not os.fspath(data):
        raise InputError("--data is empty")
    config = DataConfig.parse(source.config.data.model_dump(include=OF_ANY_FILE) | keys, "data.")
    return tokenised("--data", find_parts("--data", os.fspath(data), config), source.tokenizer(), config), {}
