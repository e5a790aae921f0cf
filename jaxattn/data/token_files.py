"""Splits the ids of token files into documents."""

from collections.abc import Iterator

import numpy as np

from jaxattn.config.data import END_OF_TEXT
from jaxattn.data.sources import Part
from jaxattn.data.tokenizer import Tokenizer, records
from jaxattn.errors import InputError
from jaxattn.runtime.terminal import Progress

_END_TOKENS = (END_OF_TEXT, "<|end_of_text|>", "</s>", "<eos>")
_START_TOKENS = ("<|begin_of_text|>", "<|startoftext|>", "<s>", "<bos>")


class TokenFiles:
    """Reads token files. It leaves out their delimiters, so the documents are those that the same text would give.

    Attributes:
        delimiters: The ids that lie between two documents.
        unknown_tokens: How many of the ids read so far are the tokenizer's unknown token.
    """

    def __init__(self, tokenizer: Tokenizer, separator: str | None) -> None:
        self._tokenizer = tokenizer
        self._has_default_separator = separator == END_OF_TEXT
        self._seen_ids: set[int] = set()
        self.delimiters = _delimiters(tokenizer, separator)
        self.unknown_tokens = 0

    @property
    def variant(self) -> str:
        """Lists the delimiters that the files used, unless the first end-of-text token alone would split them alike."""
        end_ids = list(_names_by_id(self._tokenizer, _END_TOKENS))
        usual_delimiter = end_ids[0] if end_ids else self._tokenizer.start
        used_delimiters = self._seen_ids & self.delimiters
        if used_delimiters == self._seen_ids & {usual_delimiter}:
            return ""
        return repr(sorted(used_delimiters))

    def chunks(self, parts: list[Part], progress: Progress) -> Iterator[tuple[int, np.ndarray]]:
        """Yields the tokens in chunks, each after the number of its document."""
        token_sizes = self._tokenizer.token_sizes()
        # The word mark that some tokenizers put before a document is no part of its text.
        adds_word_mark = token_sizes[self._tokenizer.encode_plain("a")].sum() == 2
        last_started = None
        for number, chunk in self._split_at_delimiters(parts, token_sizes, progress):
            if len(chunk) > 0 and number != last_started:
                last_started = number
                if adds_word_mark and chunk["bytes"][0] > 0:
                    chunk["bytes"][0] -= 1
            yield number, chunk
        self._check_a_delimiter_was_seen(parts[0])

    def _split_at_delimiters(
        self, parts: list[Part], token_sizes: np.ndarray, progress: Progress
    ) -> Iterator[tuple[int, np.ndarray]]:
        number = 0
        for part in parts:
            for document in part.documents():
                number += 1
                for ids in map(np.asarray, document):
                    _check_fit(ids, len(token_sizes), part)
                    self._seen_ids.update(np.flatnonzero(np.bincount(ids)).tolist())
                    self.unknown_tokens += int((ids == self._tokenizer.unknown).sum())

                    tokens = records(ids, token_sizes[ids], self._tokenizer.record)
                    delimiter_places = np.flatnonzero(np.isin(ids, list(self.delimiters)))
                    continuation, *new_documents = np.split(tokens, delimiter_places)
                    yield number, continuation
                    for chunk in new_documents:
                        number += 1
                        yield number, chunk[1:]  # without its delimiter
                    progress.advance(len(ids))

    def _check_a_delimiter_was_seen(self, part: Part) -> None:
        """Refuses files that seem to be split by a special token other than the ones that we looked for."""
        if not self._has_default_separator or self._seen_ids & self.delimiters:
            return
        special = [name for token, name in self._tokenizer.special_tokens.items() if token in self._seen_ids]
        if special:
            raise InputError(
                f"{part.token_file} has no end-of-text token, but has {', '.join(special)}; "
                "set data.separator to the token that parts its documents, or to none"
            )


def _delimiters(tokenizer: Tokenizer, separator: str | None) -> set[int]:
    """Returns the ids that `data.separator` stands for. Its default is any token that starts or ends a whole text."""
    if separator is None:
        return set()
    if separator != END_OF_TEXT:
        token = int(separator) if separator.isdecimal() else tokenizer.id_of(separator)
        if token is None:
            raise InputError(f"data.separator={separator!r} is not a token of data.tokenizer; give one, or its id")
        return {token}

    candidates = _names_by_id(tokenizer, _END_TOKENS + _START_TOKENS)
    # A familiar name is not enough. In Gemma's vocabulary, `</s>` is only an HTML tag.
    special_candidates = candidates.keys() & tokenizer.special_tokens.keys()
    delimiters = tokenizer.framing_tokens() | special_candidates
    if delimiters:
        return delimiters - tokenizer.turn_markers()
    ends = [name for name in candidates.values() if name in _END_TOKENS]
    if len(ends) > 1:
        raise InputError(f"either of {' and '.join(ends)} may part the token file's documents; set data.separator")
    return set(candidates)


def _names_by_id(tokenizer: Tokenizer, names: tuple[str, ...]) -> dict[int, str]:
    """Returns those of the names that are in the vocabulary, in order."""
    names_by_id = {}
    for name in names:
        token = tokenizer.id_of(name)
        if token is not None:
            names_by_id[token] = name
    return names_by_id


def _check_fit(ids: np.ndarray, vocab_size: int, part: Part) -> None:
    """Refuses a file that this tokenizer can't have made."""
    if ids.max() >= vocab_size:
        raise InputError(
            f"{part.token_file} has token {ids.max()}, but data.tokenizer has only {vocab_size:,}; "
            "set it to the tokenizer that made the file, such as openai-community/gpt2"
        )
    if vocab_size > 256**ids.itemsize:
        raise InputError(f"{part.token_file} can't be {ids.dtype.name} for this tokenizer; set data.bin_dtype")
