"""Prompts to tokens, and generated tokens back to text as they come."""

import codecs
from collections.abc import Callable, Sequence
from typing import NamedTuple

import tokenizers
from tokenizers.decoders import DecodeStream

from jaxattn.errors import InputError
from jaxattn.loading import Source
from jaxattn.pretrained.checkpoint import Pretrained

# From a token to the text that it completes. A character can span several tokens.
Decoder = Callable[[int], str]


class Codec(NamedTuple):
    encode: Callable[[str], list[int]]
    decoder: Callable[[Sequence[int]], Decoder]  # for what follows a prompt
    vocab_size: int  # a model may have more ids than stand for text
    stop_tokens: Sequence[int] = ()


def codec_for(source: Source) -> Codec:
    """A prompt starts a document, as the model's training text did."""
    if isinstance(source, Pretrained):
        subwords, start = source.tokenizer(), source.special_tokens("bos")
        codec = _subword_codec(subwords, lambda text: subwords.encode(text).ids or start)
        return codec._replace(stop_tokens=source.special_tokens("eos"))
    tokenizer = source.tokenizer()
    tokenizer.encode([""])  # a synthetic task's refuses

    def encode(text: str) -> list[int]:
        return [tokenizer.start, *tokenizer.encode([text])[0]["id"].tolist()]

    if tokenizer.json:
        return _subword_codec(tokenizers.Tokenizer.from_str(tokenizer.json), encode)
    return Codec(encode, _byte_decoder, tokenizer.start)


def check_prompt(prompt: str) -> None:
    try:
        prompt.encode()
    except UnicodeEncodeError as error:
        raise InputError(f"the prompt isn't UTF-8 at character {error.start + 1}") from None


def _subword_codec(subwords: tokenizers.Tokenizer, encode: Callable[[str], list[int]]) -> Codec:
    vocab_size = max(subwords.get_vocab().values()) + 1

    def decoder(prompt: Sequence[int]) -> Decoder:
        stream = DecodeStream(ids=[token for token in prompt if token < vocab_size], skip_special_tokens=False)
        return lambda token: stream.step(subwords, token) or ""

    return Codec(encode, decoder, vocab_size)


def _byte_decoder(prompt: Sequence[int]) -> Decoder:
    stream = codecs.getincrementaldecoder("utf-8")("replace")
    return lambda token: stream.decode(bytes([token]))
