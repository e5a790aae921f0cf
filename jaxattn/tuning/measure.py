"""Holds results against a standard's, and times a call."""

import statistics
import time
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np
from jaxtyping import ArrayLike

from jaxattn.tuning.isolation import Row

# By name, such as "output" and "gradient for k".
Results = Mapping[str, ArrayLike]

# Of the norm of a difference over the norm of what is expected, by the inputs' type.
TOLERANCE = {"float32": 1e-4, "bfloat16": 2e-2, "float16": 2e-2}
_EXACT_SHARE = 0.05  # how far a number with an exact value may be off, after a few roundings to bfloat16
_EXACT_ZERO = 5e-4  # below any share of a mark
_ROUNDING = 1e-6  # what float32 leaves of a zero, with inputs of about 1

_MOST_ROUNDS = 7
_SECONDS_IN_A_ROUND = 0.04
_MOST_CALLS_IN_A_ROUND = 50
_SECONDS_IN_ALL_ROUNDS = 2.0


def relative_error(actual: ArrayLike, expected: ArrayLike) -> float:
    """Returns the norm of the difference over the norm of what is expected.

    It is infinite for a NaN, and for any difference between sets of token slots, which may come in any order.
    """
    if np.issubdtype(np.asarray(expected).dtype, np.integer):
        has_same_slots = np.array_equal(np.sort(np.asarray(actual)), np.sort(np.asarray(expected)))
        return 0.0 if has_same_slots else np.inf
    actual = np.asarray(actual, np.float32)
    expected = np.asarray(expected, np.float32)
    is_padding = (actual == -np.inf) & (expected == -np.inf)  # in a log-sum-exp
    with np.errstate(all="ignore"):
        squared_error = np.square(actual - expected).sum(where=~is_padding, dtype=np.float64)
        squared_norm = np.square(expected).sum(where=~is_padding, dtype=np.float64)
        if squared_norm < _ROUNDING**2 * expected.size:  # zeros, such as a query's gradient with one key, have no scale
            squared_norm = np.float64(expected.size)
        error = float(np.sqrt(squared_error / squared_norm))
    return error if np.isfinite(error) else np.inf


def compare(actual: Results, expected: Results, tolerance: float) -> Row:
    """Returns the largest `error` of any result, and a `problem` that names that result if it is too large."""
    errors = {name: relative_error(actual[name], expected[name]) for name in actual}
    worst = max(errors, key=lambda name: errors[name])
    if errors[worst] <= tolerance:
        return {"error": errors[worst]}
    return {"error": errors[worst], "wrong": True, "problem": f"its {worst} differs by {errors[worst]:.2g}"}


def first_mismatch(actual: np.ndarray, expected: np.ndarray) -> str | None:
    """Holds each number against its exact value, and describes the first that is off. Token slots are in any order."""
    if np.issubdtype(expected.dtype, np.integer):
        actual = np.sort(actual)
        expected = np.sort(expected)
        is_right = actual == expected
    else:
        actual = actual.astype(np.float32)
        is_right = np.isclose(actual, expected, rtol=_EXACT_SHARE, atol=_EXACT_ZERO)
    if is_right.all():
        return None
    place = np.unravel_index(is_right.argmin(), is_right.shape)
    sequence_and_token = [int(index) for index in place[:2]]
    return f"is {actual[place]:.4g} in place of {expected[place]:.4g} at {sequence_and_token}"


def seconds(call: Callable[[], Any], wait: Callable[[Any], object] = jax.block_until_ready) -> float:
    """Returns the time of a call, as the median over rounds of back-to-back calls. A slow call gets fewer rounds."""

    def timed(calls: int) -> float:
        began = time.perf_counter()
        for _ in range(calls):
            result = call()
        wait(result)
        return (time.perf_counter() - began) / calls

    timed(1)  # this one compiles
    once = timed(1)
    calls_in_a_round = max(1, min(_MOST_CALLS_IN_A_ROUND, int(_SECONDS_IN_A_ROUND / once)))
    rounds = min(_MOST_ROUNDS, int(_SECONDS_IN_ALL_ROUNDS / once))
    if rounds == 0:
        return once
    return statistics.median(timed(calls_in_a_round) for _ in range(rounds))
