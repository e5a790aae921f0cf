"""Cuts long documents into pieces that can be tokenised apart, on all cores and in little memory."""

import itertools
import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple, cast

from jaxattn.data.sources import Part

# At four bytes a character, even a token that covers a whole piece has a size that fits 16 bits.
_MOST_CHARACTERS = 16_000
# Tokenizers split before the space between two words, so a cut there changes no token. Failing that, at a line's end.
_TO_LAST_WORD_END = re.compile(r".*\S(?= \S)", re.DOTALL)
_TO_LAST_LINE_END = re.compile(r".*\S\n(?=\S)", re.DOTALL)


class Piece(NamedTuple):
    document: int  # the number of the document that it is cut from
    before: str  # the last characters of the document's previous piece
    text: str


def pieces(parts: list[Part]) -> Iterator[Piece]:
    """Yields the pieces of every document, in order."""
    documents = itertools.chain.from_iterable(part.documents() for part in parts)
    for number, document in enumerate(documents):
        before = ""
        for text in _cut(cast(Iterable[str], document)):
            yield Piece(number, before, text)
            before = text[-2:]


def _cut(chunks: Iterable[str]) -> Iterator[str]:
    """Yields a document's pieces. Where it cuts depends on the text alone, and not on the chunks that it came in."""
    text = ""
    for chunk in chunks:
        text += chunk
        begin = 0
        while begin + _MOST_CHARACTERS < len(text):
            end = _end_of_piece(text, begin)
            yield text[begin:end]
            begin = end
        text = text[begin:]
    if text:
        yield text


def _end_of_piece(text: str, begin: int) -> int:
    limit = begin + _MOST_CHARACTERS
    for pattern in (_TO_LAST_WORD_END, _TO_LAST_LINE_END):
        match = pattern.match(text, begin, limit)
        if match:
            return match.end()
    return limit
