"""Whether a model can recall a key that is hidden in real text."""

import itertools
import string
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxattn.data.batches import Sequences
from jaxattn.data.tokenizer import Tokenizer
from jaxattn.errors import InputError
from jaxattn.evaluation.continuations import Pair, likelihoods
from jaxattn.evaluation.probes.probe import HeldOut, Probe
from jaxattn.evaluation.score import Scorer
from jaxattn.model.decoder import Weights

_LEAD, _END, _LETTERS = " The key is", ".", 6


class Needle(Probe):
    """The recall of a hidden key, as a mean over the lengths and depths of `needle_grid`."""

    name = "needle"

    def measure(self, held_out: HeldOut) -> dict[str, float]:
        sequences = held_out.subset.sequences
        if sequences.stream.examples:  # a model of a synthetic task can't read a key
            return {}
        cells = needle_grid(held_out.scorer, held_out.model.weights(), sequences, held_out.tokenizer)
        if not cells:
            raise InputError(f"a needle and its question don't fit in {sequences.length} tokens")
        return {
            "needle_gain": float(np.mean([cell["gain"] for cell in cells])),
            "needle_exact_match": float(np.mean([cell["exact_match"] for cell in cells])),
        }


class _Trial(NamedTuple):
    lead: list[int]  # comes before the key, in the needle and in the question
    key: list[int]
    decoy: list[int]
    end: list[int]

    @property
    def needle_size(self) -> int:
        return len(self.lead) + max(len(self.key), len(self.decoy)) + len(self.end)

    @property
    def question_size(self) -> int:
        return len(self.lead) + len(self.key)

    def pairs(self, haystack: list[int], depth: float, start: list[int]) -> list[Pair]:
        """With the key, then with the decoy. A needle overwrites the text, so nothing else moves."""
        place = round(depth * (len(haystack) - self.needle_size))
        needles = (self.lead + hidden + self.end for hidden in (self.key, self.decoy))
        return [
            (start + haystack[:place] + needle + haystack[place + len(needle) :] + self.lead, self.key)
            for needle in needles
        ]


def needle_grid(
    scorer: Scorer,
    weights: Weights,
    sequences: Sequences,
    tokenizer: Tokenizer,
    lengths: Sequence[int] | None = None,
    depths: Sequence[float] = (0, 0.25, 0.5, 0.75, 1),
    trials: int = 4,
) -> list[dict[str, Any]]:
    """A cell for each `length` and `depth`, with its mean `gain` and `exact_match`.

    The gain is the key's log-likelihood in nats, less what it is when the needle holds another key. So a model gains
    nothing from having seen that there is a key, and nothing at all from a needle beyond its reach.

    Args:
        sequences: Their text is the haystack.
        lengths: In tokens, with the answer. By default a quarter, half and all of a sequence, where a needle fits.
        depths: From 0, the haystack's start, to 1, just before the question.
        trials: How many keys and haystacks. Every cell, and every model, gets the same ones.
    """
    random = np.random.RandomState(0)
    drawn, start = [_draw(tokenizer, random) for _ in range(trials)], [sequences.start_token] * (not sequences.ahead)
    least = len(start) + max(trial.needle_size + trial.question_size for trial in drawn)
    if lengths is None:
        lengths = [length for part in (4, 2, 1) if (length := sequences.length // part) >= least]
    elif min(lengths) < least:
        raise InputError(f"a needle and its question need {least} tokens, and don't fit in {min(lengths)}")

    # Of a mix, the source with the longest documents.
    stream = max((part for _, part in sequences.stream.parts), key=lambda part: part.sizes.mean())
    text, cells = stream.tokens["id"], list(itertools.product(lengths, depths))
    pairs: list[Pair] = []
    for (length, depth), (number, trial) in itertools.product(cells, enumerate(drawn)):
        places = number * len(text) // trials + np.arange(length - len(start) - trial.question_size)
        pairs += trial.pairs(text[places % len(text)].tolist(), depth, start)
    scores = np.reshape(likelihoods(scorer, weights, pairs, sequences.length), (len(cells), trials, 2, 2))
    return [
        {"length": length, "depth": float(depth), "gain": float(key[0] - decoy[0]), "exact_match": float(key[1])}
        for (length, depth), (key, decoy) in zip(cells, scores.mean(1), strict=True)
    ]


def _draw(tokenizer: Tokenizer, random: np.random.RandomState) -> _Trial:
    # Letters, since a model of prose has seen few digits. The key and the decoy share none.
    letters = "".join(random.permutation(list(string.ascii_lowercase)))
    texts = [_LEAD, f" {letters[:_LETTERS]}", f" {letters[-_LETTERS:]}", _END]
    return _Trial(*(tokens["id"].tolist() for tokens in tokenizer.records(texts)))
