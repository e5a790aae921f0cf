"""The interface of a probe, and how probes are found by name and run."""

import dataclasses
import inspect
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from jaxattn.data.tokenizer import Tokenizer
from jaxattn.errors import InputError, unknown
from jaxattn.evaluation.score import Score, Scorer
from jaxattn.evaluation.subset import EvalSubset
from jaxattn.model.batch import Batch
from jaxattn.model.decoder import Model
from jaxattn.model.devices import Devices
from jaxattn.runtime.registry import register

# A probe may hold the logits of all its tokens at once. The number is fixed, so that no result depends on the batch.
_TOKENS_IN_A_CALL = 8192

PROBES: dict[str, type["Probe"]] = {}


@dataclasses.dataclass(frozen=True)
class HeldOut:
    """A model, and the held-out text to probe it on."""

    model: Model
    subset: EvalSubset
    tokenizer: Tokenizer
    scorer: Scorer  # one that keeps packed documents apart
    devices: Devices
    far_context: int | None = None  # the user's choice of how many tokens are near

    def batches(self) -> Iterator[Batch]:
        """Yields the sequences, with no padding. The text's last one is short, so it comes alone."""
        length = self.subset.sequences.length
        for passage in self.subset.passages(max(_TOKENS_IN_A_CALL // length, 1)):
            inputs, targets, segment_ids = passage.batch
            real_tokens = (segment_ids >= 0).sum(1)
            for size in np.unique(real_tokens):
                rows = real_tokens == size
                yield Batch(inputs[rows, :size], targets[rows, :size], segment_ids[rows, :size])


class Probe:
    """A measure of your own, which `train.probes=[NAME]` and `eval --probe NAME` ask for.

    A subclass sets `name` and defines `__call__`. A run logs its numbers at each evaluation, and a comparison gives
    each a column.

    Example:
        >>> class Confidence(Probe):
        ...     name = "confidence"
        ...
        ...     def __call__(self, model, tokens):
        ...         return {"confidence": float(jax.nn.softmax(model(tokens)).max(-1).mean())}

    Attributes:
        name: The name by which a config asks for this probe.
    """

    name: ClassVar[str]
    # A built-in probe raises it when its maths changes, so that finished runs are scored again.
    revision: ClassVar[int] = 1

    def __init_subclass__(cls, **keywords: Any) -> None:
        super().__init_subclass__(**keywords)
        register(PROBES, cls, "name")

    def __call__(self, model: Model, tokens: Int[Array, "batch time"]) -> Mapping[str, float]:
        """Returns numbers by name for one batch of held-out tokens. They are averaged over the batches.

        A sequence can hold several documents. A signature that also names `segment_ids` is given them.
        """
        raise InputError(f"the probe {self.name} must define __call__(self, model, tokens)")

    def measure(self, held_out: HeldOut) -> Mapping[str, float]:
        """Returns the means of `__call__` over the text, by tokens. A probe that is no such mean overrides this."""
        takes_documents = "segment_ids" in inspect.signature(self.__call__).parameters
        # Every device has all the weights. With one device's copy, the probe's code needs to know of no mesh or host.
        model = jax.tree.map(lambda weight: weight.addressable_data(0), held_out.model)
        sums: dict[str, float] = defaultdict(float)
        tokens: dict[str, int] = defaultdict(int)
        for batch in held_out.batches():
            documents = {"segment_ids": jnp.asarray(batch.segment_ids)} if takes_documents else {}
            returned = self(model, jnp.asarray(batch.inputs), **documents)
            for name, value in _as_numbers(self.name, returned).items():
                sums[name] += value * batch.inputs.size
                tokens[name] += batch.inputs.size
        return {name: sums[name] / tokens[name] for name in sums}


def probe_named(name: str) -> type[Probe]:
    if name not in PROBES:
        hint = "a probe of your own needs --plugin, or in Python, to be defined or imported first"
        raise InputError(f"{unknown('probe', name, PROBES)} ({hint})")
    return PROBES[name]


def run_probes(names: Sequence[str], held_out: HeldOut) -> dict[str, float | None]:
    """Returns the numbers of all those probes. One that is not finite is None, since JSON has no NaN."""
    numbers: dict[str, float | None] = {}
    for probe_name in dict.fromkeys(names):
        returned = probe_named(probe_name)().measure(held_out)
        for name, value in _as_numbers(probe_name, returned).items():
            if name in numbers or name in Score._fields:
                raise InputError(f"the probe {probe_name} returns {name!r}, which is another measure's name; rename it")
            numbers[name] = value if math.isfinite(value) else None
    return numbers


def _as_numbers(probe_name: str, returned: Any) -> dict[str, float]:
    if not isinstance(returned, Mapping):
        raise InputError(f"the probe {probe_name} must return a dict of numbers, not a {type(returned).__name__}")
    numbers = {}
    for name, value in returned.items():
        try:
            numbers[str(name)] = float(value)
        except (TypeError, ValueError):
            raise InputError(f"the probe {probe_name} must return one number for {name!r}, such as a mean") from None
    return numbers
