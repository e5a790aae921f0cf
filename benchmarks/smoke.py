"""The calls with which `first_contact` reaches every kernel: small ones to check, and a 125M model's to time."""

import contextlib
import functools
from collections.abc import Iterator
from unittest import mock

import jax

from jaxattn import ops
from jaxattn.ops import record
from jaxattn.ops.backends import Choice, record_choices
from jaxattn.ops.record import Candidate, Description
from jaxattn.tuning import trials
from jaxattn.tuning.examples import example_of, run
from jaxattn.tuning.isolation import Chip, Row


def _calls(batch: int, length: int, span: int) -> dict[str, Description]:
    """The most used first."""
    sizes = {"batch": batch, "length": length, "keys": length, "dtype": "bfloat16"}
    heads = sizes | {"heads": 8, "key_heads": 2, "dim": 128, "value": 128}
    recurrence = heads | {"key_heads": 8, "packed": True}
    indexer = sizes | {"index_heads": 4, "index_dim": 64}
    return {
        "window": {"op": "attention", **heads, "packed": True, "window": span},
        "full attention": {"op": "attention", **heads, "packed": True},
        "Gated DeltaNet": {"op": "delta_rule", **recurrence, "decay": "head"},
        "sparse attention": {"op": "sparse_attention", **heads, "top_k": span},
        "selection": {"op": "select_tokens", **indexer, "packed": True, "top_k": span},
        "sparse KL": {"op": "indexer_loss", **indexer, **heads, "top_k": span, "lse": True},
        "Mamba-2": {"op": "linear_attention", **recurrence, "decay": "head"},
        "KDA": {"op": "delta_rule", **recurrence, "decay": "channel"},
        "dense KL": {"op": "indexer_loss", **indexer, **heads, "packed": True, "lse": False},
    }


SMALL, LARGE = _calls(1, 328, 72), _calls(4, 4096, 512)


def survey(calls: dict[str, Description]) -> Iterator[Row]:
    """A job that finds the chip, and each call's candidates on it."""
    choices: dict[str, Choice] = {}
    for name, call in calls.items():
        both_passes = functools.partial(run, getattr(ops, call["op"]), call)
        with record.pinned({}), record_choices() as made:
            jax.eval_shape(both_passes, example_of(call))
        choices[name] = made[0]._replace(call=call)
    yield {"chip": Chip.here(), "choices": choices}


def distinct_kernels(choice: Choice) -> list[Candidate]:
    """Another size is the same kernel again. Any other option, such as a mask in place of gathering, is not."""
    kernels: dict[object, Candidate] = {}
    for candidate in choice.candidates:
        others = [value for name, value in candidate.options.items() if name not in ("tile", "chunk", "in_pieces")]
        kernels.setdefault((candidate.backend, *others), candidate)
    return list(kernels.values())


def check(call: Description, candidate: Candidate, chip: Chip) -> Iterator[Row]:
    """A job that checks one kernel as tuning does. On a CPU, `xla` takes the branch that it takes on a GPU."""
    with (
        mock.patch.object(jax, "default_backend", lambda: "gpu") if chip.platform == "cpu" else contextlib.nullcontext()
    ):
        yield from trials.check(call, candidate, chip)
