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
_ROUNDS, _ROUND_SECONDS, _MOST_CALLS, _ENOUGH_SECONDS = 7, 0.04, 50, 2.0


def relative_error(found: ArrayLike, expected: ArrayLike) -> float:
    """Infinite for a NaN, and for any difference between sets of token slots, which may come in any order."""
    if np.issubdtype(np.asarray(expected).dtype, np.integer):
        return 0.0 if np.array_equal(np.sort(np.asarray(found)), np.sort(np.asarray(expected))) else np.inf
    found, expected = np.asarray(found, np.float32), np.asarray(expected, np.float32)
    kept = (found != -np.inf) | (expected != -np.inf)  # the log-sum-exp of padding
    with np.errstate(all="ignore"):
        difference, size = (np.square(x).sum(where=kept, dtype=np.float64) for x in (found - expected, expected))
        if size < _ROUNDING**2 * expected.size:  # zeros, such as a query's gradient with one key, have no scale
            size = expected.size
        error = float(np.sqrt(difference / size))
    return error if np.isfinite(error) else np.inf


def compare(found: Results, expected: Results, tolerance: float) -> Row:
    """The largest `error`, and a `problem` that names it if it is too large."""
    errors = {name: relative_error(found[name], expected[name]) for name in found}
    worst = max(errors, key=errors.__getitem__)
    if errors[worst] <= tolerance:
        return {"error": errors[worst]}
    return {"error": errors[worst], "wrong": True, "problem": f"its {worst} differs by {errors[worst]:.2g}"}


def first_mismatch(found: np.ndarray, expected: np.ndarray) -> str | None:
    """Holds each number against its exact value, and describes the first that is off. Token slots are in any order."""
    if np.issubdtype(expected.dtype, np.integer):
        found = np.sort(found)
        expected = np.sort(expected)
        is_right = found == expected
    else:
        found = found.astype(np.float32)
        is_right = np.isclose(found, expected, rtol=_EXACT_SHARE, atol=_EXACT_ZERO)
    if is_right.all():
        return None
    place = np.unravel_index(is_right.argmin(), is_right.shape)
    return f"is {found[place]:.4g} in place of {expected[place]:.4g} at {list(map(int, place[:2]))}"


def seconds(call: Callable[[], Any], wait: Callable[[Any], object] = jax.block_until_ready) -> float:
    """The median over rounds of back-to-back calls, after one that compiles. A slow call gets fewer rounds."""

    def timed(calls: int) -> float:
        began = time.perf_counter()
        for _ in range(calls):
            result = call()
        wait(result)
        return (time.perf_counter() - began) / calls

    timed(1)
    once = timed(1)
    calls = max(1, min(_MOST_CALLS, int(_ROUND_SECONDS / once)))
    rounds = [timed(calls) for _ in range(min(_ROUNDS, int(_ENOUGH_SECONDS / once)))]
    return statistics.median(rounds or [once])
