"""Chooses the implementation that runs an op.

A backend is a module beside the op's `api.py`. It has a function of the op's name, which takes the checked call and
the backend's options as keywords. It may also have these functions of the call:

- `unsupported` lists what it can't do.
- `unproven` lists what it has never been seen to do on hardware. `auto` then waits for tuning to prove it.
- `options` lists the tile or chunk sizes that are worth trying, the default first.
- `idle_options` lists those that have no effect on this call. A check would not reach their code, so they get none.

An op offers its backends in the order in which they are likely to win.
"""

import contextlib
import contextvars
import functools
import importlib
from collections.abc import Callable, Iterator, Sequence
from types import ModuleType
from typing import Any, Literal, NamedTuple, get_args

import jax

from jaxattn.ops import record
from jaxattn.ops.hardware import missing_hardware
from jaxattn.ops.record import Candidate, Description, Options
from jaxattn.ops.sharding import on_each_shard

Backend = Literal["auto", "reference", "xla", "cudnn", "mosaic_gpu", "mosaic_mma", "mosaic_tpu"]


class Choice(NamedTuple):
    op: str
    backend: str
    options: Options
    reason: str
    call: Description
    candidates: list[Candidate]  # what tuning can try, the likeliest winner first; none if the backend was named


_choices: contextvars.ContextVar[list[Choice] | None] = contextvars.ContextVar("choices", default=None)


@contextlib.contextmanager
def record_choices() -> Iterator[list[Choice]]:
    """Collects the backend of each op that is called or traced inside the block."""
    choices: list[Choice] = []
    token = _choices.set(choices)
    try:
        yield choices
    finally:
        _choices.reset(token)


def dispatch(
    package: str, op: str, offered: Sequence[Backend], backend: str, options: Options | None, call: Any
) -> Any:
    """Runs `call` on the named backend or, for `auto`, on the best of `offered` that can take it here.

    On a mesh, the backend is chosen for the part of the call that one device runs.
    """
    return on_each_shard(functools.partial(_choose_and_run, package, op, offered, backend, options), call)


def _choose_and_run(
    package: str, op: str, offered: Sequence[Backend], backend: str, options: Options | None, call: Any
) -> Any:
    backends = _Backends(package, op, offered, call)
    is_named = backend != "auto"
    if is_named:
        options = backends.checked(backend, options)
        reason = "asked for by name"
    elif options is not None:
        raise ValueError("backend_options need a backend by name, not auto")
    else:
        backend, options, reason = backends.choose()
    if (choices := _choices.get()) is not None:
        candidates = [] if is_named else backends.candidates
        choices.append(Choice(op, backend, options, reason, backends.description, candidates))
    return _run(getattr(backends.module(backend), op), tuple(options.items()), call)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _run(implementation: Callable[..., Any], options: tuple[tuple[str, int], ...], call: Any) -> Any:
    return implementation(call, **dict(options))


class _Backends:
    """The backends of one op, as they bear on one call."""

    def __init__(self, package: str, op: str, offered: Sequence[Backend], call: Any) -> None:
        self._package, self._op, self._offered, self._call = package, op, offered, call
        self.description: Description = {"op": op} | call.describe()

    def module(self, name: str) -> ModuleType:
        return importlib.import_module(f"{self._package}.{name}")

    def _ask(self, name: str, question: str) -> list[Any]:
        return getattr(self.module(name), question, lambda call: [])(self._call)

    def _options(self, name: str) -> list[Options]:
        return self._ask(name, "options") or [{}]

    def _obstacles(self, name: str) -> list[str]:
        if needed := missing_hardware(name):
            return [f"needs {needed}"]
        return [f"can't do {what}" for what in self._ask(name, "unsupported")]

    def _unproven(self, name: str) -> list[str]:
        is_splash = name == "mosaic_tpu" and self._op == "attention"  # which is JAX's own
        is_our_kernel = name.startswith("mosaic") and not is_splash
        return ["it on this chip"] if is_our_kernel else self._ask(name, "unproven")

    def checked(self, name: str, options: Options | None) -> Options:
        if name not in self._offered:
            problem = f"{self._op} has no {name} backend" if name in get_args(Backend) else f"unknown backend {name!r}"
            raise ValueError(f"{problem}; choose from auto, {', '.join(self._offered)}")
        if missing := self._ask(name, "unsupported"):
            raise ValueError(f"the {name} backend of {self._op} can't do {', '.join(missing)}")
        choices = self._options(name)
        if options and options not in choices:
            raise ValueError(f"the {name} backend of {self._op} takes backend_options from {choices}, not {options}")
        return options or choices[0]

    @functools.cached_property
    def candidates(self) -> list[Candidate]:
        """Lists all that can run the call here, the likeliest winner first, with what tuning has found of each."""
        usable = [name for name in self._offered if name != "reference" and not self._obstacles(name)]
        candidates = [
            Candidate(name, options)
            for name in usable
            for options in self._options(name)
            if options not in self._ask(name, "idle_options")
        ]
        return record.with_outcomes(candidates, record.look_up(self.description))

    def choose(self) -> tuple[str, Options, str]:
        """Returns the backend that `auto` takes, its options, and the reason."""
        untuned, passed_over = self._untuned()
        chosen = record.best(self.candidates, untuned.label) or untuned
        if chosen.wrong:
            raise ValueError(
                f"jaxattn tune found no right backend for {self._op} on this chip (on xla, {chosen.problem}); "
                "try jaxattn tune --again, or choose a backend by name"
            )
        if chosen.ok and chosen.seconds:
            count = sum(bool(candidate.seconds) for candidate in self.candidates)
            reason = f"tuned: at {1e3 * chosen.seconds:.3g} ms, the fastest of {count} that were right"
        elif chosen.ok:
            reason = "checked on this chip"
        else:
            reason = "; ".join(["not tuned", *passed_over])
        return chosen.backend, chosen.options, reason

    def _untuned(self) -> tuple[Candidate, list[str]]:
        """Returns the default of the first backend that needs no check, and why each before it was passed over."""
        passed_over = []
        for name in self._offered:
            own = [candidate for candidate in self.candidates if candidate.backend == name]
            why_not = (
                self._obstacles(name)
                or [f"failed in tuning ({candidate.problem})" for candidate in own if candidate.ok is False][:1]
                or [f"jaxattn tune has not proved {what}" for what in self._unproven(name)]
            )
            if name == "xla" or not why_not:
                break
            passed_over.append(f"{name}: {', '.join(why_not)}")
        return own[0], passed_over
