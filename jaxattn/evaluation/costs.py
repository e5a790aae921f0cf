"""The cost of an architecture, a config file, a published shape or a Hugging Face config."""

import math
import os
from pathlib import Path
from typing import Any, Literal

from jaxattn.checkpoints.hugging_face.checkpoint import Pretrained
from jaxattn.config import kinds, presets
from jaxattn.config.conversion import converted
from jaxattn.config.presets import Config, Overrides
from jaxattn.config.run import read_run_config
from jaxattn.data.tokenizer import tokenizer_for
from jaxattn.errors import unknown
from jaxattn.model import cost as formulas
from jaxattn.model.decoder import Model
from jaxattn.model.experts import Experts
from jaxattn.runtime import terminal
from jaxattn.runtime.chips import Chip, read_chip
from jaxattn.runtime.schema import Count, Section

_PUBLISHED_LENGTH = 131_072
_COMPARED = ("cache_bytes", "decode_score_flops_per_token")
_BYTES = {"float32": 4, "bfloat16": 2, "float16": 2, "float8": 1, "int8": 1}


class _Options(Section):
    length: Count | None
    batch: Count
    cache_dtype: Literal["float32", "bfloat16", "float16", "float8", "int8"] | None


@terminal.logs_shown()
def cost(
    config: Config,
    length: int | None = None,
    overrides: Overrides = None,
    *,
    batch: int = 1,
    cache_dtype: str | None = None,
    chip: str | None = None,
) -> dict[str, Any]:
    """Counts a model's parameters, FLOPs and bytes, without building it.

    Args:
        config: An architecture, a published shape such as `"mistral-7b"`, a Hugging Face name or `config.json`, a run
            folder, the path of a YAML file, or a dict of what such a file holds.
        length: Of one document. By default `train.length`, or 131,072 for a published model.
        overrides: Laid over the config. Nested, or with dotted keys, as in `{"model.window": 512}`.
        batch: How many sequences are decoded together, and so share one reading of the weights.
        cache_dtype: Of the KV cache: `float32`, `bfloat16`, `float16`, `float8` or `int8`. States stay float32.
        chip: A name such as `"h100"`, or GB of memory and GB a second, as in `"80,3350"`.

    Returns:
        `length`, `parameters`, `active_parameters`, `weight_bytes`, `train_flops_per_token`, `prefill_flops`,
            `decode_flops_per_token` and `decode_score_flops_per_token`. `cache_bytes` and `decode_bytes_per_token` are
            of one sequence's cache, and `total_bytes_per_token` adds its share of the weights. Those that start with
            `dense_` are with full attention in place of every window and top-k. A chip adds `largest_batch`,
            `tokens_per_second_bound` and `tokens_per_second_bound_at_largest_batch`. `by_length` has the same at 1/64,
            1/16, 1/4 and all of the length.
    """
    asked = _Options.parse({"length": length, "batch": batch, "cache_dtype": cache_dtype})
    shape, changes, device = _published_shape(config), presets.merged(overrides), chip and read_chip(chip)
    experts = Experts.parse(own) if shape and (own := shape.pop("experts", None)) else None
    if shape and changes.get("architecture"):
        shape = converted(read_run_config(shape), changes.pop("architecture"))
    if not shape and isinstance(config, str | os.PathLike) and Path(config, "run.json").exists():
        config = Path(config, "config.yaml")
    run = read_run_config(shape or config, changes).last_stage
    if run.model.vocab_size is None:
        run = run.with_vocab_size(tokenizer_for(run.data).vocab_size)
    if device and run.model.dtype == "auto":
        run = run.with_dtype(device.dtype)
    model, dense_model = Model.abstract(run), Model.abstract(run.with_mixers(kinds.dense))
    size, entry_bytes = formulas.bytes_of_a_number(model), _BYTES.get(asked.cache_dtype or "")

    def figures(length: int) -> dict[str, Any]:
        own, dense = (
            formulas.cost(each, length, run.train.dense_fraction, entry_bytes) for each in (model, dense_model)
        )
        own = experts.applied(own, model, length) if experts else own
        active = own.parameters - (experts.idle_parameters(model) if experts else 0)
        read = size * (active - (0 if run.model.tie_embeddings else model.embedding.size))  # a token looks up one row
        found = {"length": length, "parameters": own.parameters, "active_parameters": active}
        found |= {"weight_bytes": size * own.parameters} | own._asdict()
        found["total_bytes_per_token"] = read // asked.batch + own.decode_bytes_per_token
        found |= {f"dense_{name}": getattr(dense, name) for name in _COMPARED}
        if device:
            found |= _on_chip(device, run.model.dtype, own, found["weight_bytes"], read, asked.batch)
        return found

    length = asked.length or (_PUBLISHED_LENGTH if shape else run.train.length)
    by_length = [figures(length // part) for part in (64, 16, 4, 1) if length >= part]
    return by_length[-1] | {"batch": asked.batch, "by_length": by_length}


def _on_chip(
    chip: Chip, dtype: str, cost: formulas.Cost, weight_bytes: int, weights_read: int, batch: int
) -> dict[str, Any]:
    """A roofline: a step takes at least as long as its reads, and as its arithmetic. What doesn't fit gets 0."""
    largest = max(int((chip.memory - weight_bytes) // max(cost.cache_bytes, 1)), 0)

    def bound(batch: int) -> float:
        reading = (weights_read + batch * cost.decode_bytes_per_token) / chip.bandwidth
        return batch / max(reading, batch * cost.decode_flops_per_token / (chip.peak_in(dtype) or math.inf))

    return {
        "largest_batch": largest,
        "tokens_per_second_bound": bound(batch) if batch <= largest else 0.0,
        "tokens_per_second_bound_at_largest_batch": bound(largest),
    }


def _published_shape(config: Config) -> presets.Tree | None:
    shapes, architectures = presets.preset_names("shape"), presets.preset_names("architecture")
    if not isinstance(config, str | os.PathLike) or config in architectures:
        return None
    if config in shapes:
        return presets.preset("shape", config)
    if Path(config, "run.json").exists():
        return None
    if found := Pretrained.find(config):
        return found.config().model_dump() | {"experts": found.description.experts}
    if not presets.names_a_file(config):
        raise unknown("architecture or shape", str(config), architectures + shapes)
    return None
