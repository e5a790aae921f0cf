"""The base class of the tasks, ours and yours."""

import abc
import math
from typing import Any, ClassVar

import numpy as np
from jaxtyping import Int
from pydantic import Field

from jaxattn.errors import InputError
from jaxattn.runtime.registry import register
from jaxattn.runtime.schema import Section
from jaxattn.tasks.draws import Draws

Tokens = Int[np.ndarray, "batch time"]

TASKS: dict[str, type["Task"]] = {}


class Task(Section, abc.ABC):
    """A subclass's annotated attributes are its keys under `data.task`, and it must have a `vocab_size`.

    Attributes:
        name: What `data.source` calls it.
        scores_second_half: Whether held-out examples are scored on that alone. For a task with an answer at every
            token, the first few would flatter a model that can't go on.
    """

    name: ClassVar[str]
    scores_second_half: ClassVar[bool] = False
    revision: ClassVar[int] = 1

    held_out_examples: int = Field(3000, ge=1, le=1 << 24)

    def __init_subclass__(cls, **keywords: Any) -> None:
        super().__init_subclass__(**keywords)
        register(TASKS, cls, "name")

    @abc.abstractmethod
    def make(self, length: int, draws: Draws) -> tuple[Tokens, Tokens]:
        """`[draws.batch, length]` inputs, and the token that is due after each, or -1 where none is."""

    def bits(self, length: int) -> float:
        """The log2 of the number of different examples, if that could be small."""
        return math.inf


def need(key: str, value: int, least: int, cause: str) -> None:
    if value < least:
        raise InputError(f"{key}={value} is too small for {cause}; it must be at least {least}")
