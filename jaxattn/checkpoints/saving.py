"""Writes a model that no trainer made, such as an edited or a converted one, as a run folder of no steps."""

import contextlib
import logging
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import jax
import numpy as np
import safetensors

from jaxattn.checkpoints.arrays import CheckpointWriter, SaveFailed, digest_of_arrays
from jaxattn.checkpoints.hugging_face.find_family import traits_of
from jaxattn.checkpoints.run_folder import PUBLISHED_TOKENIZER, RunFolder
from jaxattn.config.revisions import code_versions
from jaxattn.config.run import RunConfig
from jaxattn.config.spec import Digests, RunSpec
from jaxattn.errors import InputError, RunError
from jaxattn.model.decoder import Model, Weights
from jaxattn.runtime.new_folder import filling

if TYPE_CHECKING:  # `loading` imports this module
    from jaxattn.checkpoints.loading import Source

log = logging.getLogger(__name__)


def save_model(model: Model, source: "Source", out: str | os.PathLike[str]) -> None:
    """Fills a new or empty folder with the model's weights, and with all else that `source` says of it."""
    if "://" in os.fspath(out):
        raise InputError(f"a model is saved to a local folder, unlike {os.fspath(out)!r}")
    if jax.process_count() > 1:
        raise InputError("a model can't be saved from a program that runs on several hosts")
    source.check_is_finished()
    check_fits_config(model, source.config)
    try:
        source.text_files()
    except InputError as error:
        raise InputError(f"{error}; a saved model gets a copy of its tokenizer's files, so put them back") from None
    folder = Path(out).expanduser()
    config = source.config.with_train(start_from=None, continue_from=None)
    spec = spec_without_new_text(source, config, start={"fine-tuned": None})
    with all_or_nothing(folder, last="run.json") as partial:
        weights = _in_stored_types(model.weights(), config)
        write_model(RunFolder(partial), source, spec, weights, **inherited_paths(source, RunFolder(folder)))


def check_fits_config(model: Model, config: RunConfig) -> None:
    """Refuses a model that differs from what the config builds in more than the values of its weights."""
    built = Model.abstract(config)
    expected = built.weights()
    weights = model.weights()
    for name in sorted(weights.keys() | expected.keys()):
        problem = _problem_of(weights.get(name), expected.get(name))
        if problem:
            raise InputError(f"the weight {name} {problem}")

    traits = traits_of(config, model)
    expected_traits = traits_of(config, built)
    for path in traits | expected_traits:
        if traits.get(path) != expected_traits.get(path):
            raise InputError(
                f"{path} is {traits.get(path)}, but the model's config gives {expected_traits.get(path)}. "
                "Only changes to weights can be kept; jaxattn retrofit converts a model's layers"
            )


def _problem_of(weight: object, expected: jax.Array | None) -> str | None:
    """Says why a weight can't be stored in the place of the expected one, if it can't."""
    if weight is None:
        return "is missing"
    if expected is None:
        return "has no place in the model's config"
    if not isinstance(weight, jax.Array | np.ndarray | np.generic):
        return f"is a {type(weight).__name__}, not an array"
    if isinstance(weight, jax.Array) and weight.is_deleted():
        return "has been deleted, as an array is that was donated to a jitted function"
    if weight.shape != expected.shape:
        return f"has the shape {weight.shape}, but the model's config gives it {expected.shape}"
    if jax.dtypes.issubdtype(weight.dtype, np.floating) != jax.dtypes.issubdtype(expected.dtype, np.floating):
        return f"has the type {weight.dtype}, but the model's config gives it {expected.dtype}"
    return None


def _in_stored_types(weights: Weights, config: RunConfig) -> dict[str, Any]:
    """Returns the weights in the types of a checkpoint. The host widens them, since a device may lack the room."""
    stored = Model.abstract(config).weights()
    return {name: np.asarray(weights[name], stored[name].dtype) for name in stored}


def spec_without_new_text(source: "Source", config: RunConfig, start: Mapping[str, str | None]) -> RunSpec:
    """Returns the spec of a model that is made of `source` without reading text, and so has that model's history."""
    if source.text_files():
        config = config.replace(data=config.data.replace(tokenizer=PUBLISHED_TOKENIZER))
    data = dict(source.history.digests) if source.history and source.has_own_text else None
    return RunSpec(config, Digests(data=data, code=code_versions(config), start=dict(start)))


def inherited_paths(source: "Source", folder: RunFolder) -> dict[str, dict[str, str]]:
    """Returns the fields of `run.json` by which a model in that folder finds its text wherever `source` would."""
    if not source.history or not source.has_own_text:
        return {}
    return folder.path_fields(source.history.places)


def write_model(folder: RunFolder, source: "Source", spec: RunSpec, weights: Weights, **facts: Any) -> None:
    """Writes the weights as step 0, with the tokenizer of `source`. `facts` are further fields of `RunRecord`."""
    tokenizer = None
    with contextlib.suppress(InputError):  # a model without one is still of use, as it is to `load`
        tokenizer = source.tokenizer()
    folder.keep_text_files(source.text_files())
    plan = {"steps": 0, "dense_steps": 0, "stages": []}
    # A finished folder is written again only if its checkpoint is damaged. It is still the model that it was.
    is_a_repair = bool(folder.result())
    digest = folder.record().weights if is_a_repair else digest_of_arrays(weights)
    folder.describe(spec, tokenizer, plan=plan, start_length=source.max_length, weights=digest, **facts)
    with contextlib.closing(CheckpointWriter(folder.path / "checkpoints", keep=1)) as checkpoints:
        checkpoints.damaged = checkpoints.steps() if is_a_repair else []
        checkpoints.tidy()
        checkpoints.save(0, weights=weights)


@contextlib.contextmanager
def all_or_nothing(folder: Path, last: str) -> Iterator[Path]:
    """Yields a place to write a model's files, as `filling` does, and says in one line if they don't get there."""
    try:
        with filling(folder, last) as partial:
            yield partial
    except (OSError, safetensors.SafetensorError, SaveFailed) as error:
        cause = error.cause if isinstance(error, SaveFailed) else error
        raise RunError(f"writing the model to {folder} failed, and left nothing there: {cause}") from error
    except (KeyboardInterrupt, SystemExit):
        log.warning("Stopped, and left nothing in %s", folder)
        raise
