"""`compare`: several models, at several lengths, on one text."""

import logging
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from jaxattn.checkpoints.loading import find_source
from jaxattn.checkpoints.run_folder import RunFolder
from jaxattn.config import presets
from jaxattn.errors import InputError
from jaxattn.evaluation import figure_folder, figures, plots
from jaxattn.evaluation.api import check_keys, evaluate
from jaxattn.evaluation.texts import ScoredText, one_test_text
from jaxattn.runtime import terminal
from jaxattn.runtime.files import read_json

log = logging.getLogger(__name__)

Name = str | os.PathLike[str]


@terminal.logs_shown()
def compare(
    models: Name | Sequence[Name],
    data: Name | None = None,
    lengths: int | Sequence[int] | None = None,
    *,
    out: Name | None = None,
    step: int | None = None,
    **options: Any,
) -> list[dict[str, Any]]:
    """Scores several models on the same text, each with its gain from far context.

    Args:
        models: What `load` takes. An ablation's folder stands for the runs that it ranks.
        data: A file, folder or glob of text. By default the first run's test text, less what any model trained on.
        lengths: Tokens in a sequence. By default the longest that one of the models was trained with.
        out: A folder for the plot of loss by position, and those of any probes.
        step: An earlier checkpoint of each run.
        **options: Those of `evaluate`. By default, context is far beyond an eighth of the shortest length.

    Returns:
        For each model and length, what `evaluate` returns, and the `model`.
    """
    if out:
        figure_folder.check_can_hold_figures(Path(out))
    names = [models] if isinstance(models, str | os.PathLike) else models
    sources = {label: find_source(path, step) for name in names for label, path in _runs_in(name).items()}
    texts: dict[str, ScoredText] = {}
    if data is None:
        changes = presets.merged(options.get("overrides"))
        check_keys(changes, has_data=False)
        texts = one_test_text(sources, changes.get("data", {}))
    if not lengths:
        lengths = max(source.config.train.scored_length for source in sources.values())
    lengths = [lengths] if isinstance(lengths, int) else list(dict.fromkeys(lengths))
    first = next(iter(sources.values())).config.train
    if data is None and not (options.get("tokens") or options.get("sequences")):
        # Left to itself, each run would score as many tokens as it did when it finished.
        options["tokens"] = first.eval_tokens or sys.maxsize
    options["far_context"] = options.get("far_context") or first.far_context or max(min(lengths) // 8, 1)

    results = {}
    for label, source in sources.items():
        model = source.load()
        for length in lengths:
            name = f"{label} at {length:,}" if len(lengths) > 1 else label
            results[name] = {"model": label} | evaluate(model, texts.get(label, data), length, **options)
            log.info("%s: loss %.4f", name, results[name]["loss"])
    if out:
        plots.save(figures.of_scores(results), Path(out), "eval")
    return list(results.values())


def is_an_ablation(name: Name) -> bool:
    return any(RunFolder(file.parent).is_of_a_comparison for file in Path(name).expanduser().glob("*/run.json"))


def _runs_in(name: Name) -> dict[str, Name]:
    """Returns the models that a name stands for, by their labels."""
    if not is_an_ablation(name):
        return {os.fspath(name): name}
    folder = Path(name).expanduser()
    runs = [file.parent.name for file in sorted(folder.glob("*/result.json"))]
    if (folder / "results.json").exists():
        try:
            results = read_json(folder / "results.json")
            on_text = [not comparison.get("is_recall") for comparison in results["comparisons"]]
            runs = [run["folder"] for run in results["runs"] if run["stage"] == "final" and on_text[run["comparison"]]]
        except (InputError, LookupError, TypeError):
            remedy = f"jaxattn report {folder} --out {folder} writes it again"
            raise InputError(f"{folder / 'results.json'} is damaged; {remedy}") from None
    if not runs:
        raise InputError(f"{folder} has no finished run yet")
    return {str(Path(name, run)): folder / run for run in runs}
