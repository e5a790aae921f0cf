"""`train` and `ablate`: each reads a config, gets the machine ready, and runs."""

import logging
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, cast

import jax

from jaxattn.ablation.arms import plan_stored_study, resolve_study
from jaxattn.ablation.config import read_ablation
from jaxattn.ablation.folder import read_study
from jaxattn.ablation.runner import Ablation
from jaxattn.ablation.started import finish_started_runs, is_from_another_recipe, preview_started_runs
from jaxattn.ablation.study import STUDY
from jaxattn.checkpoints.run_folder import RunFolder
from jaxattn.config.presets import Config, Overrides, in_order, name_of
from jaxattn.config.run import RunConfig, read_run_config
from jaxattn.errors import InputError
from jaxattn.model.decoder import Model
from jaxattn.runtime import terminal
from jaxattn.runtime.cpu import prepare_cpu
from jaxattn.runtime.hosts import check_cluster, connect, is_first
from jaxattn.training import memory
from jaxattn.training.custom_optimizer import Optimizer, name_for
from jaxattn.training.forecast import Machine, forecast
from jaxattn.training.identity import digests_of
from jaxattn.training.loop import Diverged
from jaxattn.training.metrics import Callback, check_callbacks
from jaxattn.training.plan import make_plan
from jaxattn.training.starting_points import fine_tuning, names_a_model, resume_point, start_digests, with_corpus
from jaxattn.training.trainer import Trainer
from jaxattn.tuning.first_run import check_kernels

log = logging.getLogger(__name__)


@terminal.logs_shown()
def train(
    config: Config,
    out: str | os.PathLike[str],
    overrides: Overrides = None,
    *,
    callbacks: Sequence[Callback] = (),
    optimizer: Optimizer | None = None,
    dry_run: bool = False,
    chip: str | None = None,
    chips: int | None = None,
    tune: bool = True,
    coordinator: str | None = None,
    hosts: int | None = None,
    host: int | None = None,
) -> dict[str, Any]:
    """Trains one model. The same call again resumes it, or returns its result if it has finished.

    On a CPU it is fastest if nothing has used JAX's devices yet, since only then can it split the cores into devices.

    Args:
        config: An architecture's name, the path of a YAML file, or a dict of what such a file holds. Or a model to
            fine-tune, as `load` takes it.
        out: The run folder, local or `gs://`.
        overrides: Laid over the config. Nested, or with dotted keys, as in `{"train.steps": 200}`.
        callbacks: On the first host, each is called with every new line of `metrics.jsonl` as a dict, as
            `wandb.log` can be.
        optimizer: Any of optax's, in place of `train.optimizer`. A function of the learning rate, such as `optax.lion`,
            follows the config's schedule; a ready one keeps its own. Pass the same one to resume.
        dry_run: Train and write nothing, and return the plan.
        chip: For a dry run, the chip to plan for, as `cost` takes it. By default this machine's.
        chips: How many of them the run has.
        tune: On a GPU or a TPU, whether to first check the kernels that haven't been checked on it.
        coordinator: On many hosts, the first one's `ADDRESS:PORT`, or `"auto"` on Slurm and Cloud TPU.
        hosts: How many processes there are.
        host: Which of them this is, from 0.

    Returns:
        What `result.json` holds: the test text's `loss` and `bits_per_byte`, the `tokens` and `flops` spent, and more.
            A dry run returns the sizes and the `hours`, and under `stages` each one's memory.

    Raises:
        InputError: The config, the data or the folder is wrong.
        RunError: The run can't go on, for instance because its loss is not finite.
    """
    folder = RunFolder(out)
    if names_a_model(config):
        settings = fine_tuning(cast(str, config), overrides, folder.kept_settings())
    else:
        settings = read_run_config(config, overrides, folder.kept_settings())
    _check_options(dry_run, chip, chips)
    check_callbacks(callbacks)
    stored = folder.config_if_readable()
    _get_ready(memory.with_stored_choices(settings, stored, devices=1), coordinator, hosts, host)
    # All hosts call from the same lines. A program records them, and on CPUs, hosts whose programs differ hang.
    settings = memory.with_stored_choices(settings, stored, chips or jax.device_count())
    settings, corpus = with_corpus(settings, folder)
    settings = settings.with_vocab_size(corpus.tokenizer.vocab_size)
    if optimizer is not None:
        settings = settings.with_train(optimizer=name_for(optimizer, Model.abstract(settings)))
    if dry_run:
        digests_of(settings, corpus)  # refuses an unknown probe
        model = Model.abstract(settings)
        machine = Machine.of(chip, chips)
        plan = make_plan(settings, model, corpus, resume_point(settings), exact=False)
        return {"machine": machine.label} | forecast(settings, model, plan, machine, optimizer)

    start = start_digests(settings, folder)
    trainer = Trainer(memory.fitted_here(settings, optimizer), corpus, out, optimizer=optimizer, start=start)
    for warning in trainer.warnings:
        log.warning(warning)
    checked = check_kernels(trainer.work_left) if tune else {}
    if checked:
        trainer.choose_backends(checked)
    try:
        return trainer.run(*callbacks, caption=name_of(config) or settings.architecture)
    except Diverged as error:
        if not folder.has_saved:
            raise
        advice = f"with another --out, and to go on from its last checkpoint, train.continue_from={out}"
        raise Diverged(f"{error}, {advice}") from None


@terminal.logs_shown()
def ablate(
    config: Config = "default",
    out: str | os.PathLike[str] | None = None,
    overrides: Overrides = None,
    *,
    callbacks: Sequence[Callback] = (),
    only: str | Sequence[str] | None = None,
    dry_run: bool = False,
    chip: str | None = None,
    chips: int | None = None,
    tune: bool = True,
    coordinator: str | None = None,
    hosts: int | None = None,
    host: int | None = None,
) -> dict[str, Any]:
    """Trains several architectures at one FLOP budget and equal parameters, and ranks them.

    The same call again resumes, and several processes at once share the runs. An arm that diverges or doesn't fit is
    listed under `failed`, and the others go on.

    Args:
        config: An ablation's name, the path of a YAML file, or a dict of what such a file holds. Or a folder's
            `study.json`, to go on as it was resolved.
        out: The folder for the runs, `results.json` and `report.html`. By default `runs/NAME`, after the config.
        overrides: Laid over the config, as in `{"arms": ["full", "window"], "arms.window.model.window": 8}`.
        callbacks: As in `train`. The dict also has the name of the run's folder as `run`, and its `arm`.
        only: Train these arms alone, as they would be in the whole ablation. `report` joins such parts.
        dry_run: Train and write nothing, and return the plan.
        chip: For a dry run, the chip to plan for, as `cost` takes it. By default this machine's.
        chips: How many of them each run has.
        tune: On a GPU or a TPU, whether to first check the kernels that haven't been checked on it.
        coordinator: To train each run over many hosts, as in `train`.
        hosts: How many processes there are.
        host: Which of them this is, from 0.

    Returns:
        What `results.json` holds: `comparisons`, each with its `ranking`, best first; and `runs`, `failed` and
            `warnings`. A dry run returns `runs`, each with its sizes and its `state`; `unranked` and `warnings`.

    Raises:
        InputError: The config, the data or the folder is wrong.
    """
    _check_options(dry_run, chip, chips)
    check_callbacks(callbacks)
    if isinstance(config, str | os.PathLike) and Path(config).name == STUDY:
        if in_order(overrides):
            raise InputError(f"a {STUDY} goes on as it was resolved, and takes no overrides")
        path = Path(out or Path(config).parent).expanduser()
        stored = read_study(Path(config).expanduser())
        _get_ready(stored.arms[0].config, coordinator, hosts, host)
        study = plan_stored_study(stored)
    else:
        path = Path(out or Path("runs", name_of(config) or "ablation")).expanduser()
        settings = read_ablation(config, overrides)
        _get_ready(settings.run_configs[0], coordinator, hosts, host)
        study = resolve_study(settings)

    ablation = Ablation(study, path, only)
    if is_from_another_recipe(ablation):
        if dry_run:
            return preview_started_runs(ablation, Machine.of(chip, chips))
        return finish_started_runs(ablation, callbacks)
    for warning in ablation.warnings:
        log.warning(warning)
    if dry_run:
        return ablation.preview(Machine.of(chip, chips))
    return ablation.run(check_kernels if tune else None, callbacks)


def _check_options(dry_run: bool, chip: str | None, chips: int | None) -> None:
    if not dry_run and (chip, chips) != (None, None):
        raise InputError("--chip and --chips are for --dry-run; a real run uses the devices that it finds")


def _get_ready(config: RunConfig, coordinator: str | None, hosts: int | None, host: int | None) -> None:
    """Does what must come before JAX opens the devices."""
    check_cluster(coordinator, hosts, host)
    if coordinator is None and config.size in ("cpu", "quick", "small") and not config.train.start_from:
        prepare_cpu(config.stage_configs[0].train.micro_batch)
    connect(coordinator, hosts, host)
    if not is_first():
        terminal.keep_quiet()
