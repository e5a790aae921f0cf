"""Which tokens of its past a query reads. The costs and the pictures of softmax attention follow from this."""

import dataclasses
from typing import Any

import numpy as np
from jaxtyping import Float

from jaxattn.ops.attention.call import Pattern


@dataclasses.dataclass(frozen=True)
class Mask:
    """A query reads its whole past, or the last `window` tokens. A layer that reads others has a subclass of its own.

    `lengths` is a number or an array. It counts the tokens of a query's document so far, the query included.
    """

    window: int | None = None

    @property
    def pattern(self) -> Pattern:
        """The visible tokens, as `ops.attention` describes them."""
        return Pattern(self.window, 0, None)

    def visible(self, lengths: Any) -> Any:
        """Returns how many tokens a query may read."""
        return lengths if self.window is None else np.minimum(lengths, self.window)

    def read(self, lengths: Any) -> Any:
        """Returns how many of the visible tokens a query does read."""
        return self.visible(lengths)

    def cached(self, length: int) -> int:
        """Returns how many tokens the KV cache holds."""
        return int(self.visible(length))

    def selection_flops(self, lengths: Any) -> Any:
        """Returns what it costs a query to select the tokens that it reads."""
        return 0

    def selection_entries(self, length: int) -> int:
        """Returns how many numbers are cached for that selection. A decoding step reads all of them."""
        return 0

    def picture(self, length: int) -> Float[np.ndarray, "length length"]:
        """Returns the chance that each query reads each token, if any selection were made at random."""
        lengths = np.arange(1, length + 1)[:, None]
        beyond_window = np.tri(length, k=-(self.window or length))
        return (np.tri(length) - beyond_window) * self.read(lengths) / self.visible(lengths)
