"""`prepare`: fills the token cache ahead of a run, and says what the text holds."""

from typing import Any

from jaxattn.ablation.config import is_ablation, read_ablation
from jaxattn.config.data import DataConfig
from jaxattn.config.presets import Config, Overrides
from jaxattn.config.run import RunConfig, read_run_config
from jaxattn.data.context import tokens_with_context
from jaxattn.data.corpus import Corpus, load_corpus
from jaxattn.data.sources import note_as_prepared
from jaxattn.data.store import cache_root
from jaxattn.data.token_cache import Stream
from jaxattn.errors import InputError
from jaxattn.model.decoder import Model
from jaxattn.runtime import terminal
from jaxattn.tasks import TASKS
from jaxattn.training.plan import make_plan


@terminal.logs_shown()
def prepare(config: Config, overrides: Overrides = None) -> dict[str, Any]:
    """Fills the token cache. A copy of it then serves the same config on another machine, without the sources' files.

    Args:
        config: What `train` or `ablate` takes.
        overrides: Laid over the config.

    Returns:
        `cache`, the folder to copy; and `sources`, each with its `name`, the `documents` and `tokens` to train on, its
            `longest` document, the most `passes` that a run makes over it, and `tokens_with_context`: how many have
            1,024, 4,096 and so on of their document before them.
    """
    text_runs = [run for run in _run_configs(config, overrides) if run.data.source not in TASKS]
    if not text_runs:
        raise InputError("a synthetic task makes its own examples, so there is nothing to prepare")

    corpora: dict[str, Corpus] = {}  # by the JSON of the data's config
    summaries: dict[str, dict[str, Any]] = {}  # by the digest of the source's tokens
    for run in text_runs:
        data = run.all_data
        key = data.model_dump_json()
        if key not in corpora:
            corpora[key] = _fill_cache(data)
        _add_summaries(summaries, run, corpora[key])
    return {"cache": str(cache_root(text_runs[0].data.cache_dir)), "sources": list(summaries.values())}


def _run_configs(config: Config, overrides: Overrides) -> list[RunConfig]:
    if is_ablation(config):
        return read_ablation(config, overrides).run_configs
    return [read_run_config(config, overrides)]


def _fill_cache(data: DataConfig) -> Corpus:
    corpus = load_corpus(data)
    for config in (*data.earlier, data):
        note_as_prepared(config.replace(cache_dir=data.cache_dir))
    return corpus


def _add_summaries(summaries: dict[str, dict[str, Any]], run: RunConfig, corpus: Corpus) -> None:
    """Adds a summary of each source that the run trains on, and raises its `passes` to the run's, if that is more."""
    passes = _passes_by_source(run, corpus)
    for training_stream in (*corpus.earlier.values(), corpus.train):
        for _, stream in training_stream.parts:
            if stream.digest not in summaries:
                summaries[stream.digest] = _summary(stream)
            summary = summaries[stream.digest]
            if stream.name in passes and not run.train.seconds:
                summary["passes"] = max(summary["passes"] or 0, passes[stream.name])


def _passes_by_source(run: RunConfig, corpus: Corpus) -> dict[str, float]:
    run = run.with_vocab_size(corpus.tokenizer.vocab_size)
    try:
        return make_plan(run, Model.abstract(run), corpus, exact=False).passes_by_source
    except InputError:  # the text is prepared even so, and a run will say what is wrong
        return {}


def _summary(stream: Stream) -> dict[str, Any]:
    return {
        "name": stream.name,
        "documents": len(stream.starts),
        "tokens": len(stream.tokens),
        "longest": int(stream.sizes.max()),
        "passes": None,
        "tokens_with_context": tokens_with_context(stream),
    }
