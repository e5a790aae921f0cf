"""Scores a stored run."""

from typing import Any

from jaxattn.data.cache import tokenised
from jaxattn.data.corpus import load_corpus
from jaxattn.data.sources import find_parts
from jaxattn.devices import Devices
from jaxattn.errors import InputError
from jaxattn.evaluation.score import Scorer
from jaxattn.training.folder import RunFolder


def evaluate(path: str, source: str | None = None, most_tokens: int | None = None) -> dict[str, Any]:
    """On all of `source`, or without one, on the sample of the run's test text that its result was measured on."""
    folder = RunFolder.open(path)
    config, tokenizer = folder.config(), folder.tokenizer()
    if source is None:
        stream, most_tokens = load_corpus(config.data, tokenizer).test, most_tokens or config.train.eval_tokens
        if stream.digest != folder.record()["data"]["test"]:
            raise InputError(f"the data of {path} has changed, so its test text may have been trained on; pass --data")
    else:
        stream = tokenised("--data", find_parts("--data", source, config.data), tokenizer, config.data.cache_dir)
    model, step = folder.load_model()
    scorer = Scorer(model, Devices(), config.train.micro_batch, packed=config.train.packed)
    return scorer(model.weights(), config.rows(stream, tokenizer), most_tokens)._asdict() | {"step": step}
