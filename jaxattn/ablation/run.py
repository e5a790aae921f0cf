"""Trains every arm, and gathers what `results.json` holds."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

from jaxattn.ablation.matching import with_equal_parameters
from jaxattn.ablation.report import render_report
from jaxattn.cost import cost
from jaxattn.data.corpus import load_corpus, unigram_bits_per_byte
from jaxattn.errors import InputError
from jaxattn.training.config import RunConfig
from jaxattn.training.folder import FORMAT_VERSION, write_json, write_whole
from jaxattn.training.metrics import Line, read_metrics
from jaxattn.training.preflight import share_beyond
from jaxattn.training.trainer import Diverged, Trainer

SERVING_LENGTH = 131_072


class Ablation:
    """Making one checks every arm, so that a mistake in the last doesn't wait for the first to train."""

    def __init__(self, arms: dict[str, RunConfig], out: Path) -> None:
        self.out, self._shared = out, next(iter(arms.values()))
        self._corpus = load_corpus(self._shared.data)
        arms = {name: config.for_tokenizer(self._corpus.tokenizer) for name, config in arms.items()}
        self.trainers: dict[str, Trainer] = {}
        for name, config in with_equal_parameters(arms).items():
            try:
                self.trainers[name] = Trainer(config, self._corpus, out / name)
            except InputError as error:
                raise InputError(f"arm {name!r}: {error}") from None
        self.warnings = [f"{name}: {text}" for name, trainer in self.trainers.items() for text in trainer.warnings]

    def run(self, on_step: Callable[[str, Line], None] = lambda name, line: None) -> dict[str, Any]:
        """Writes `results.json` and `report.html`. An arm that diverges is reported, and the rest go on."""
        runs, failed = [], []
        for name, trainer in self.trainers.items():
            try:
                runs.append({"name": name} | trainer.run(functools.partial(on_step, name)) | _details(trainer))
            except Diverged as error:
                failed.append({"name": name, "error": str(error)})
        train = self._shared.train
        results = {
            "format_version": FORMAT_VERSION,
            "budget": {"flops": train.flops} if train.flops else {"steps": train.steps},
            "data": self._shared.data.source,
            "length": train.length,
            "unigram_bits_per_byte": unigram_bits_per_byte(self._corpus.test),
            "serving_length": SERVING_LENGTH,
            "warnings": self.warnings,
            "runs": sorted(runs, key=lambda run: run["bits_per_byte"]),
            "failed": failed,
        }
        write_json(self.out / "results.json", results)
        write_whole(self.out / "report.html", render_report(results))
        return results


def _details(trainer: Trainer) -> dict[str, Any]:
    config, record = trainer.config, trainer.folder.record()
    serving = cost(trainer.model, SERVING_LENGTH, config.train.dense_fraction)
    lines = read_metrics(trainer.folder.path)
    return {
        "cache_bytes": serving.cache_bytes,
        "decode_bytes_per_token": serving.decode_bytes_per_token,
        "passes": trainer.plan.passes,
        "spans": [
            {"key": key, "value": span, "share_beyond": share_beyond(span, trainer.plan.rows)}
            for key, span in config.spans
        ],
        "curve": [
            {key: line[key] for key in ("step", "flops", "seconds", "validation_bits_per_byte")}
            for line in lines
            if "validation_bits_per_byte" in line
        ],
        "config": trainer.folder.config().model_dump(),
    } | {key: record[key] for key in ("devices", "backends", "versions")}
