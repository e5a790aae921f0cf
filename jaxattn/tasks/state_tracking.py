"""Tasks of state tracking: the answer depends on every token so far, and a few bits are enough to hold it."""

import itertools
import math

import numpy as np
from pydantic import Field

from jaxattn.tasks.task import Draws, Task, Tokens


class Parity(Task):
    """The inputs are random bits. After each, the model must say whether an odd number of them were 1."""

    name = "parity"
    scores_second_half = True

    @property
    def vocab_size(self) -> int:
        return 2

    def make(self, length: int, draws: Draws) -> tuple[Tokens, Tokens]:
        bits = draws.below(2, length)
        return bits, bits.cumsum(1) % 2

    def bits(self, length: int) -> float:
        return length


class Permutation(Task):
    """Each token swaps two items. After each, the model must give the items' order, as its rank among all orders."""

    name = "permutation"
    scores_second_half = True

    items: int = Field(3, ge=3, le=7)

    @property
    def vocab_size(self) -> int:
        return math.factorial(self.items)

    def make(self, length: int, draws: Draws) -> tuple[Tokens, Tokens]:
        swaps = np.array(list(itertools.combinations(range(self.items), 2)))
        inputs = draws.below(len(swaps), length)

        rows = np.arange(draws.batch)[:, None]
        order = np.tile(np.arange(self.items), (draws.batch, 1))
        order_after_each_token = []
        for swapped in swaps[inputs.T]:
            order[rows, swapped] = order[rows, swapped[:, ::-1]]
            order_after_each_token.append(order.copy())
        orders = np.stack(order_after_each_token, axis=1)

        # Read as numbers in base `items`, all the orders are sorted, so a search finds an order's rank.
        place_values = self.items ** np.arange(self.items)[::-1]
        all_orders = np.array(list(itertools.permutations(range(self.items))))
        ranks = np.searchsorted(all_orders @ place_values, orders @ place_values)
        return inputs, ranks

    def bits(self, length: int) -> float:
        return length * math.log2(math.comb(self.items, 2))
