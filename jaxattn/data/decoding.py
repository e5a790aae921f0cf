"""Turns tokens into text as they come. A character can span several, and any bytes at all give some text."""

import codecs
import json
import os
import re
from collections.abc import Callable, Sequence

import tokenizers

from jaxattn.errors import InputError

Decoder = Callable[[int], str]

# A byte-level BPE spells a printable byte as itself, and the others as the characters from 256 on.
_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_OTHERS = [byte for byte in range(256) if byte not in _PRINTABLE]
BYTE_OF = {chr(byte): byte for byte in _PRINTABLE} | {chr(256 + index): byte for index, byte in enumerate(_OTHERS)}
_LONGEST_CHARACTER = 4  # in bytes, and so in tokens


class TokenBytes:
    """Finds the bytes that a token adds to a text."""

    def __init__(self, subwords: tokenizers.Tokenizer) -> None:
        self._subwords = subwords
        self._added_tokens = subwords.get_added_tokens_decoder()
        decoder_steps = json.dumps(json.loads(subwords.to_str())["decoder"])
        self._is_byte_level = '"ByteLevel"' in decoder_steps
        self._has_byte_fallback = '"ByteFallback"' in decoder_steps

    def after(self, previous: int | None, token: int) -> bytes:
        """Returns the token's bytes where it follows `previous`, which is None at the start of a text."""
        data = self._without_context(token)
        if data is not None:
            return data
        if previous is None:
            return self._decode([token]).encode()

        # A decoder drops the space before a text's first word, so another token has to go first.
        first = previous if self._without_context(previous) is None else token
        alone = self._decode([first])
        together = self._decode([first, token])
        shared = os.path.commonprefix([alone, together])  # noqa: RUF071
        return together[len(shared) :].encode()

    def _without_context(self, token: int) -> bytes | None:
        """Returns the token's bytes, or None if they depend on what it follows."""
        spelling = self._subwords.id_to_token(token) or ""
        if self._has_byte_fallback:
            match = re.fullmatch("<0x([0-9A-Fa-f]{2})>", spelling)
            if match:
                return bytes.fromhex(match[1])
        if not self._is_byte_level:
            return None
        if token in self._added_tokens or any(character not in BYTE_OF for character in spelling):
            return spelling.encode()
        return bytes(BYTE_OF[character] for character in spelling)

    def _decode(self, tokens: list[int]) -> str:
        return self._subwords.decode(tokens, skip_special_tokens=False)


def decoder(token_bytes: TokenBytes | None, prompt: Sequence[int]) -> Decoder:
    """Returns a function that takes each token after the prompt, and gives the text which that token completes.

    Without `token_bytes`, each token is a byte.
    """
    utf8 = codecs.getincrementaldecoder("utf-8")("replace")
    previous = None

    def step(token: int) -> str:
        nonlocal previous
        data = token_bytes.after(previous, token) if token_bytes else bytes([token])
        previous = token
        return utf8.decode(data)

    for token in prompt[-_LONGEST_CHARACTER:]:  # the prompt may end in the middle of a character
        step(token)
    return step


class UntilStop:
    """Ends a text before the first stop string, and holds back whatever may be the start of one."""

    def __init__(self, decode: Decoder, stops: Sequence[str]) -> None:
        if not all(isinstance(stop, str) and stop for stop in stops):
            raise InputError("a stop string must be text, and not empty")
        self._decode = decode
        self._stops = stops
        self.held = ""
        self.has_ended = False

    def add(self, token: int | None) -> tuple[int | None, str]:
        """Takes the next token, or None at the text's end.

        Returns:
            The token, or None if the text had ended; and the text that is now certain to come before any stop string.
        """
        if self.has_ended or token is None:
            text = self.held
            self._end()
            return None, text

        text = self.held + self._decode(token)
        stop_positions = [text.index(stop) for stop in self._stops if stop in text]
        if stop_positions:
            self._end()
            return token, text[: min(stop_positions)]

        certain = self._start_of_possible_stop(text)
        self.held = text[certain:]
        return token, text[:certain]

    def _end(self) -> None:
        self.held = ""
        self.has_ended = True

    def _start_of_possible_stop(self, text: str) -> int:
        """Returns the first position from which the text could still grow into a stop string, or else its length."""
        for position in range(len(text)):
            if any(stop.startswith(text[position:]) for stop in self._stops):
                return position
        return len(text)
