"""The jobs of a tuning: the check of one candidate against the reference, and its timing."""

import functools
import threading
from collections.abc import Callable, Generator, Iterator
from typing import Any

import jax

from jaxattn import ops
from jaxattn.ops.record import Candidate, Description
from jaxattn.tuning import blockwise, measure
from jaxattn.tuning.edges import marked_examples
from jaxattn.tuning.examples import Example, example_of, run, shortened
from jaxattn.tuning.isolation import COMPILING, RUNNING, Chip, Row

# Jobs may be threads of one process. Only the compiler gains from that, and Pallas's lowering is not made for it.
_tracing = threading.Lock()


def check(call: Description, candidate: Candidate, chip: Chip) -> Iterator[Row]:
    """Holds a candidate against the reference, first at a small size that ends inside a tile, then at the real one.

    A kernel can take another path at the real size. Both sizes get random inputs, and inputs that mark the edges.
    """
    yield from chip.opened()
    short = shortened(call)
    sized_calls = [call] if short == call else [short, call]
    trials = []
    for sized in sized_calls:
        yield {"doing": "building the reference"}
        trial = _Trial(sized)
        yield {"doing": COMPILING}
        trial.build(candidate)
        trials.append(trial)
    yield {}

    for trial in trials:
        problem = yield from trial.find_problem()
        if problem:
            yield {"problem": f"at {trial.call['length']:,} tokens, {problem}", "wrong": True}
            return


def timing(call: Description, candidate: Candidate, chip: Chip) -> Iterator[Row]:
    """Times both passes. The check has left the compiled program on disk."""
    yield from chip.opened()
    example = example_of(call)
    yield {"doing": COMPILING}
    program = _kernel(call, candidate, example)
    yield {}
    yield {"seconds": measure.seconds(functools.partial(program, jax.device_put(example)))}


class _Trial:
    """The programs that check one size of a call."""

    def __init__(self, call: Description) -> None:
        self.call = call
        self._random = example_of(call)
        self._reference = compiled(functools.partial(blockwise.reference_results, call), self._random)
        if call.get("lse"):
            self._log_sum_exp = compiled(functools.partial(blockwise.log_sum_exp, call), self._random)

    def build(self, candidate: Candidate) -> None:
        self._kernel = _kernel(self.call, candidate, self._random)

    def find_problem(self) -> Generator[Row, None, str | None]:
        """Returns what is wrong with the candidate's results, if anything is."""
        actual, expected = yield from self._both_results(self._random)
        comparison = measure.compare(actual, expected, measure.TOLERANCE[self.call["dtype"]])
        if "problem" in comparison:
            return comparison["problem"]
        for marked in marked_examples(self.call, self._random):
            actual, expected = yield from self._both_results(marked.example)
            for name, index in marked.exact.items():
                mismatch = measure.first_mismatch(actual[name][index], expected[name][index])
                if mismatch:
                    return f"with marked tokens, its {name} {mismatch}"
        return None

    def _both_results(self, example: Example) -> Generator[Row, None, tuple[dict[str, Any], dict[str, Any]]]:
        """Returns the candidate's results and the reference's.

        It yields what it is doing, so that only the candidate's own crash or hang is held against it.
        """
        yield {"doing": "running the reference"}
        example = jax.device_put(example)
        if self.call.get("lse"):
            example = example._replace(fixed=example.fixed | {"lse": self._log_sum_exp(example)})
        expected = jax.device_get(self._reference(example))
        yield {"doing": RUNNING}
        actual = jax.block_until_ready(self._kernel(example))
        yield {"doing": "comparing"}
        return jax.device_get(actual), expected


def _kernel(call: Description, candidate: Candidate, example: Example) -> jax.stages.Compiled:
    op = functools.partial(getattr(ops, call["op"]), backend=candidate.backend, backend_options=candidate.options)
    return compiled(functools.partial(run, op, call), example)


def compiled(function: Callable[[Example], Any], example: Example) -> jax.stages.Compiled:
    with _tracing:
        lowered = jax.jit(function).lower(example)
    return lowered.compile()
