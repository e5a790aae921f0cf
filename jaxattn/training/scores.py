"""What a run measures on its held-out text. The config is that of one stage."""

from typing import Any

from jaxattn.config.run import RunConfig
from jaxattn.data.corpus import Corpus
from jaxattn.evaluation.far_context import far_context_gain
from jaxattn.evaluation.first_token import first_token_probes
from jaxattn.evaluation.needle import needle_grid
from jaxattn.evaluation.positions import spans
from jaxattn.evaluation.score import MetricSums
from jaxattn.evaluation.subset import EvalSubset
from jaxattn.model.decoder import Weights
from jaxattn.training.step import TrainStep


def validation_scores(config: RunConfig, corpus: Corpus, train_step: TrainStep, weights: Weights) -> dict[str, float]:
    sums = train_step.scorer.metric_sums(weights, _subset("validation", config, corpus))
    return {f"validation_{name}": value for name, value in _metrics(sums, corpus).items()}


def scores(config: RunConfig, corpus: Corpus, train_step: TrainStep, weights: Weights) -> dict[str, Any]:
    """Those of a finished run."""
    subset, train = _subset("test", config, corpus), config.train
    sums = train_step.scorer.metric_sums(weights, subset)
    found: dict[str, Any] = _metrics(sums, corpus) | validation_scores(config, corpus, train_step, weights)
    if share := corpus.test.unscored_share:
        found["unscored_share"] = share
    for name, text in corpus.scored_apart.items():
        own = train_step.scorer.metric_sums(weights, _subset("test", config, corpus._replace(test=text.test)))
        found.setdefault("sources", {})[name] = _metrics(own, corpus)
    found["loss_by_position"] = [{key: span[key] for key in ("first", "last", "loss")} for span in spans(sums)]
    if train.needle and not corpus.test.examples:
        found["needle"] = needle_grid(train_step.packing_scorer, weights, subset.sequences, corpus.tokenizer)
    if train.far_context and not corpus.test.examples:
        found |= far_context_gain(train_step.packing_scorer, weights, subset, train.far_context)
    if train.first_token:
        found |= first_token_probes(
            train_step.model.with_weights(weights), subset, train.micro_batch, train_step.devices
        )
    return found


def _subset(split: str, config: RunConfig, corpus: Corpus) -> EvalSubset:
    return EvalSubset(corpus.sequences(split, config.train), config.train.eval_tokens)


def _metrics(sums: MetricSums, corpus: Corpus) -> dict[str, float]:
    return {name: getattr(sums.score(), name) for name in ("loss", corpus.metric)}
