"""Turns text into tokens and back: as UTF-8 bytes, or through a `tokenizers` tokenizer."""

import functools
import json
import re
import unicodedata
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

import numpy as np
import tokenizers
from tokenizers import decoders

from jaxattn.config.data import TASKS, DataConfig
from jaxattn.data import decoding
from jaxattn.data.bpe import trained_bpe
from jaxattn.data.chat import ChatTemplate, Messages
from jaxattn.data.chunking import Piece
from jaxattn.errors import InputError, missing_path

# What the start token comes before. With "nothing", a document's first token has no context and isn't scored.
Starts = Literal["documents", "documents and sequences", "nothing"]


class Tokenizer:
    """Turns a model's text into tokens, and back. `Tokenizer()` gives UTF-8 bytes.

    Attributes:
        vocab_size: How many ids a model needs.
        text_ids: How many of them, from 0 on, stand for text.
        start: The token from which a document's first token is predicted.
        stop_tokens: The tokens that end generation.
        end_tokens: The same tokens, with the one that follows each document in training first.
        chat_template: A published chat model's template.
    """

    def __init__(self, subwords: tokenizers.Tokenizer | None = None) -> None:
        self._subwords = subwords
        self._published_start: list[int] | None = None  # a published model's empty prompt
        self.stop_tokens: Sequence[int] = ()
        self.end_tokens: tuple[int, ...] = ()
        self.chat_template: ChatTemplate | None = None
        self.starts: Starts = "documents"
        self.text_ids = 255  # no UTF-8 text holds the byte 255
        # Each cached token keeps the size of its text, so that bits per byte are exact for any stretch of tokens.
        self.record = np.dtype([("id", "u1"), ("bytes", "u1")])
        self.json = ""  # what a run stores to get its tokenizer back
        if subwords:
            _configure_for_a_corpus(subwords)
            self.text_ids = max(subwords.get_vocab().values()) + 1
            id_dtype = "<u2" if self.text_ids <= 1 << 16 else "<u4"
            self.record = np.dtype([("id", id_dtype), ("bytes", "<u2")])
            self.json = subwords.to_str()
        self.start = self.text_ids  # the start token follows those of text
        self.vocab_size = (self.text_ids // 64 + 1) * 64  # matrix units want a round size

    @classmethod
    def published(
        cls,
        subwords: tokenizers.Tokenizer,
        bos: list[int],
        eos: list[int],
        named_tokens: Mapping[str, str] = {},
        chat_template: str | None = None,
        embeddings: int | None = None,
    ) -> "Tokenizer":
        """Wraps a published model's tokenizer. The model has no room for our start token, so one of its own serves.

        Args:
            bos: The start token that the model's config gives, if any.
            eos: The end tokens that the model's config gives.
            named_tokens: The spellings of `eos_token` and the like, as the tokenizer's own config gives them.
            chat_template: Its source, in Jinja.
            embeddings: How many ids the model has. Some lack an added token, such as the one for an image.
        """
        tokenizer = cls(subwords)
        own_bos = _id_if_known(subwords, named_tokens.get("bos_token"))
        own_eos = _id_if_known(subwords, named_tokens.get("eos_token"))
        sample = subwords.encode("a")
        starts_every_text = sample.special_tokens_mask[:1] == [1] and sample.sequence_ids[0] is None
        if starts_every_text:
            tokenizer.start = sample.ids[0]
            tokenizer.starts = "documents and sequences"
        else:
            special_tokens = [*own_bos, *own_eos, *bos, *eos]
            tokenizer.start = special_tokens[0] if special_tokens else 0
            tokenizer.starts = "nothing"
        tokenizer.vocab_size = tokenizer.text_ids
        if embeddings and subwords.get_vocab_size(with_added_tokens=False) <= embeddings < tokenizer.text_ids:
            tokenizer.vocab_size = embeddings
        tokenizer.stop_tokens = list(dict.fromkeys([*eos, *own_eos]))
        tokenizer.end_tokens = tuple(dict.fromkeys([*own_eos, *eos]))
        if chat_template is not None:
            tokenizer.chat_template = ChatTemplate(chat_template, named_tokens)
        tokenizer._published_start = bos
        return tokenizer

    @classmethod
    def of_a_task(cls, vocab_size: int) -> "Tokenizer":
        """Returns a synthetic task's vocabulary, which stands for no text."""
        tokenizer = cls()
        tokenizer.vocab_size = vocab_size
        tokenizer.start = 0
        tokenizer.text_ids = 0
        return tokenizer

    @property
    def is_published(self) -> bool:
        """Says whether it is a Hugging Face model's, and so has that model's start and end tokens."""
        return self._published_start is not None

    def encode(self, text: str, *, start: bool = False) -> list[int]:
        """Returns the text's tokens. With `start`, they begin a document as the model's training text did."""
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise InputError(f"the text isn't UTF-8 at character {error.start + 1}") from None
        if self._published_start is None or not self._subwords:
            ids = self.encode_plain(text)
            return [self.start, *ids] if start else ids

        ids = self._subwords.encode(text, add_special_tokens=start).ids
        self._check_model_has(ids)
        if not start:
            return ids
        if not ids:
            ids = list(self._published_start)
        text_has_its_own_start = self.starts != "nothing" and ids[:2] == [self.start, self.start]
        return ids[1:] if text_has_its_own_start else ids

    def render_chat(self, messages: Messages, *, generation_prompt: bool = False, **variables: Any) -> str:
        """Returns a conversation's text, as transformers' `apply_chat_template` gives it.

        Args:
            messages: Each has a `role` and its `content`.
            generation_prompt: End with the opening of the assistant's reply.
            variables: The template's own, such as `tools` or `enable_thinking`.
        """
        return self.required_chat_template.render(messages, generation_prompt=generation_prompt, **variables)

    def chat_prompt(self, messages: Messages, **variables: Any) -> str:
        """Returns the text that the assistant's reply follows. If the last message is its own, it continues that."""
        template = self.required_chat_template
        last = messages[-1] if messages else None
        if isinstance(last, Mapping) and last.get("role") == "assistant":
            return template.render_unfinished(messages, **variables)
        return template.render(messages, generation_prompt=True, **variables)

    def encode_prompt(self, prompt: str | Messages) -> list[int]:
        """Returns the tokens of a text, or of a conversation, whose template puts in any start token itself."""
        if isinstance(prompt, str):
            return self.encode(prompt, start=True)
        if isinstance(prompt, list | tuple):
            return self.encode(self.chat_prompt(prompt))
        raise InputError(f"a prompt must be text or a list of messages, and not a {type(prompt).__name__}")

    @property
    def required_chat_template(self) -> ChatTemplate:
        if self.chat_template is None:
            raise InputError("the model has no chat template, so it can't read messages; give it plain text")
        return self.chat_template

    def decode(self, ids: Sequence[int], *, skip_special_tokens: bool = False) -> str:
        """Returns the tokens' text. Ids that stand for no text are left out."""
        self._check_has_text()
        tokens = [token for token in map(int, ids) if 0 <= token < self.text_ids]
        if skip_special_tokens:
            tokens = [token for token in tokens if token not in self.special_tokens and token != self.unknown]
        token_bytes = self._token_bytes
        if token_bytes is None:
            data = bytes(tokens)
        else:
            previous_tokens = [None, *tokens[:-1]]
            data = b"".join(map(token_bytes.after, previous_tokens, tokens))
        return data.decode(errors="replace")

    def decoder(self, prompt: Sequence[int]) -> decoding.Decoder:
        """Returns a function that takes each token after the prompt, and gives the text which that token completes."""
        return decoding.decoder(self._token_bytes, [token for token in prompt if token < self.text_ids])

    def encode_plain(self, text: str) -> list[int]:
        """Returns the tokens that the text has in a corpus: no token is added."""
        (tokens,) = self.records([text])
        return tokens["id"].tolist()

    def records(self, texts: list[str]) -> list[np.ndarray]:
        """Returns each text's tokens as the token cache keeps them: an `id`, and the size of its text in `bytes`."""
        self._check_has_text()
        if not self._subwords:
            return [records(np.frombuffer(text.encode(), np.uint8), 1, self.record) for text in texts]
        encodings = self._subwords.encode_batch(texts, add_special_tokens=False)
        if self.vocab_size < self.text_ids:
            for encoding in encodings:
                self._check_model_has(encoding.ids)
        return [
            records(encoding.ids, _bytes_per_token(text, encoding), self.record)
            for text, encoding in zip(texts, encodings, strict=True)
        ]

    def records_of_pieces(self, pieces: list[Piece]) -> tuple[list[np.ndarray], bool]:
        """Returns the `records` of pieces of documents, and whether any piece needed the characters before it.

        Some tokenizers put a word mark before every text, which belongs only at the start of a document. So such a
        piece is encoded after the characters that precede it, whose tokens are then dropped.
        """
        contexts = [piece.before if self._needs_context(piece) else "" for piece in pieces]
        chunks = self.records([context + piece.text for context, piece in zip(contexts, pieces, strict=True)])
        for index, context in enumerate(contexts):
            if context:
                context_tokens = len(self.encode_plain(context))
                chunks[index] = chunks[index][context_tokens:]
        return chunks, any(contexts)

    @property
    def implied_start(self) -> int | None:
        """Returns the start token, if text can spell it and every document is given it anyway."""
        return self.start if self.starts == "documents and sequences" else None

    def spells_special_tokens(self, texts: list[str], chunks: list[np.ndarray]) -> bool:
        """Says whether any of the texts, which have those `records`, spells a special token."""
        special_ids = list(self.special_tokens)
        if special_ids and chunks and np.isin(np.concatenate(chunks)["id"], special_ids).any():
            return True
        spelling = self._unknown_spelling
        return bool(spelling) and any(spelling in text for text in texts)

    def _needs_context(self, piece: Piece) -> bool:
        """Says whether the piece starts with other tokens alone than it does after the characters before it."""
        if not piece.before:
            return False
        opening = piece.text[:64]
        context = self.encode_plain(piece.before)
        alone = self.encode_plain(opening)
        together = self.encode_plain(piece.before + opening)
        if together[: len(context)] != context:  # a token spans the cut, so the context's tokens can't be dropped
            return False
        after_context = together[len(context) :]
        return len(after_context) > 0 and after_context != alone

    def lost_characters(self, texts: list[str], chunks: list[np.ndarray]) -> int:
        """Counts the texts' characters that their tokens don't give back. Unicode's equivalent spellings are alike."""
        if not self._subwords:
            return 0
        ids = [chunk["id"].tolist() for chunk in chunks]
        decoded_texts = self._round_trip_decoder.decode_batch(ids, skip_special_tokens=False)
        lost = 0
        for text, decoded in zip(texts, decoded_texts, strict=True):
            text = text.replace(self._unknown_spelling, "").removeprefix(" ")  # where it stands, it is no loss
            decoded = decoded.removeprefix(" ")
            if text != decoded:
                lost += (_character_counts(text) - _character_counts(decoded)).total()
        return lost

    @functools.cached_property
    def unknown(self) -> int | None:
        """Returns the token that stands for any text that has no token, if there is one."""
        if not self._subwords:
            return None
        model = json.loads(self.json)["model"]
        if model.get("unk_token"):
            return self._subwords.token_to_id(model["unk_token"])
        return model.get("unk_id")

    @functools.cached_property
    def _unknown_spelling(self) -> str:
        """Returns the text that is read as the unknown token itself. It is empty if there is none."""
        added_tokens = self._subwords.get_added_tokens_decoder() if self._subwords else {}
        return added_tokens[self.unknown].content if self.unknown in added_tokens else ""

    def token_sizes(self) -> np.ndarray:
        """Returns each id's size in bytes. Token files need that, since they come without their text."""
        self._check_has_text()
        if not self._subwords:
            return np.ones(self.vocab_size, np.uint8)
        vocab = self._subwords.get_vocab()
        ids = list(vocab.values())
        sizes = np.zeros(self.text_ids, np.uint16)
        if "ByteLevel" in str(json.loads(self.json)["decoder"]):  # it spells each byte with one character
            sizes[ids] = [len(spelling) for spelling in vocab]
            return sizes

        # A token's second copy shows the space that a decoder drops from the start of a text.
        singles = self._subwords.decode_batch([[token] for token in ids], skip_special_tokens=False)
        doubles = self._subwords.decode_batch([[token, token] for token in ids], skip_special_tokens=False)
        for (spelling, token), single, double in zip(vocab.items(), singles, doubles, strict=True):
            is_one_byte = re.fullmatch("<0x..>", spelling)
            sizes[token] = 1 if is_one_byte else len(double.encode()) - len(single.encode())
        return sizes

    def bytes_of_each_token(self) -> list[bytes]:
        """Returns the text of each id where it stands alone. An id that stands for no text has none."""
        token_bytes = self._token_bytes
        ids = range(self.text_ids)
        texts = [token_bytes.after(None, token) if token_bytes else bytes([token]) for token in ids]
        return texts + [b""] * (self.vocab_size - self.text_ids)

    def id_of(self, token: str) -> int | None:
        return self._subwords.token_to_id(token) if self._subwords else None

    @functools.cached_property
    def special_tokens(self) -> dict[int, str]:
        """Returns the spelling of each token that marks a text's parts, such as its end, by its id."""
        if not self._subwords:
            return {}
        added_tokens = self._subwords.get_added_tokens_decoder()
        return {id: token.content for id, token in added_tokens.items() if token.special and id != self.unknown}

    def framing_tokens(self) -> set[int]:
        """Returns the tokens that the tokenizer, or its published model, puts before or after a text."""
        if not self._subwords:
            return {self.start}
        tokens = set(self._subwords.encode("").ids)
        tokens.update(self._published_start or ())
        tokens.update(self.stop_tokens[:1])
        return tokens

    def turn_markers(self) -> set[int]:
        """Returns the special tokens that the chat template puts inside a conversation."""
        conversation = [{"role": role, "content": "a"} for role in ("user", "assistant", "user")]
        try:
            tokens = self.encode(self.render_chat(conversation))
        except InputError:  # there is no template, or it takes no such messages
            return set()
        return self.special_tokens.keys() & tokens[1:]

    @functools.cached_property
    def _token_bytes(self) -> decoding.TokenBytes | None:
        return decoding.TokenBytes(self._subwords) if self._subwords else None

    @functools.cached_property
    def _round_trip_decoder(self) -> tokenizers.Tokenizer:
        """Returns a copy of the tokenizer that gives back all the text that its tokens spell.

        A file may lack a decoder, though its tokens spell the text. An unknown token spells nothing.
        """
        copy = tokenizers.Tokenizer.from_str(self.json)
        steps: list[decoders.Decoder] = []
        if self.unknown is not None:
            steps.append(decoders.Replace(str(copy.id_to_token(self.unknown)), ""))
        steps.append(_inferred_decoder(copy) if copy.decoder is None else copy.decoder)
        copy.decoder = decoders.Sequence(steps)
        return copy

    def _check_model_has(self, ids: list[int]) -> None:
        if ids and max(ids) >= self.vocab_size:
            raise InputError(f"the text has the token {self.decode([max(ids)])}, for which the model has no embedding")

    def _check_has_text(self) -> None:
        if not self.text_ids:
            raise InputError("a model of a synthetic task has no tokenizer, so it can't read text")


def tokenizer_for(config: DataConfig, stored: Path | None = None) -> Tokenizer:
    """Returns the tokenizer that `config` asks for.

    Args:
        stored: Where a run keeps its copy: its folder, or the `tokenizer.json` in that.
    """
    if config.source in TASKS:
        return Tokenizer.of_a_task(config.task_vocab_size)
    if stored and config.tokenizer != "bytes":
        return load_tokenizer(str(stored.absolute()))
    if config.tokenizer.startswith("bpe:"):
        vocab_size = int(config.tokenizer.removeprefix("bpe:"))
        path = trained_bpe(config, vocab_size - 1)  # the size includes the start token
        return load_tokenizer(str(path))
    return load_tokenizer(config.tokenizer)


def load_tokenizer(name: str) -> Tokenizer:
    """Loads `bytes`, a `tokenizer.json` or its folder, or a name on the Hugging Face Hub."""
    if name == "bytes":
        return Tokenizer()
    path = Path(name).expanduser()
    if path.is_dir():
        path = path / "tokenizer.json"
    is_meant_as_path = path.suffix.lower() == ".json" or path.is_absolute()
    if is_meant_as_path and not path.exists():
        raise missing_path("data.tokenizer", path)
    try:
        if path.exists():
            return Tokenizer(tokenizers.Tokenizer.from_str(path.read_text("utf-8-sig")))
        return Tokenizer(tokenizers.Tokenizer.from_pretrained(name))
    except Exception as error:  # the library raises nothing narrower
        cause = str(error).strip().partition("\n")[0]
        raise InputError(
            f"data.tokenizer {name!r} is not bytes, bpe:SIZE, a tokenizer.json or a Hugging Face name: {cause}"
        ) from None


def records(ids: np.ndarray | list[int], sizes: np.ndarray | int, record: np.dtype) -> np.ndarray:
    """Packs token ids and their sizes in bytes into one array of the dtype `record`."""
    tokens = np.empty(len(ids), record)
    tokens["id"] = ids
    tokens["bytes"] = sizes
    return tokens


def _id_if_known(subwords: tokenizers.Tokenizer, spelling: str | None) -> list[int]:
    token = subwords.token_to_id(spelling) if spelling else None
    return [] if token is None else [token]


def _configure_for_a_corpus(subwords: tokenizers.Tokenizer) -> None:
    # Settings meant for single inputs would cut or pad a corpus.
    subwords.no_truncation()
    subwords.no_padding()
    if getattr(subwords.model, "dropout", None):  # it would give other tokens each time
        subwords.model.dropout = None


def _inferred_decoder(subwords: tokenizers.Tokenizer) -> decoders.Decoder:
    """Returns a decoder that undoes the tokenizer's normaliser and pre-tokenizer, as far as any can."""
    encoding_steps = str([subwords.normalizer, subwords.pre_tokenizer])
    if "ByteLevel" in encoding_steps:
        return decoders.ByteLevel()
    steps = [decoders.Replace("\N{LOWER ONE EIGHTH BLOCK}", " "), decoders.ByteFallback()]
    if "Whitespace" in encoding_steps or "Bert" in encoding_steps:
        steps.append(decoders.WordPiece(cleanup=False))
    return decoders.Sequence(steps)


def _character_counts(text: str) -> Counter[str]:
    return Counter(unicodedata.normalize("NFC", text))


def _bytes_per_token(text: str, encoding: tokenizers.Encoding) -> np.ndarray:
    """Shares the text's bytes among its tokens. Each takes what lies between the previous token's end and its own."""
    data = np.frombuffer(text.encode(), np.uint8)
    starts_character = (data & 0xC0) != 0x80  # UTF-8 continues a character with bytes of the form 10xxxxxx
    byte_offsets = np.append(np.flatnonzero(starts_character), len(data))
    character_ends = [end for _, end in encoding.offsets]
    byte_ends = np.maximum.accumulate(byte_offsets[character_ends])
    byte_ends[-1:] = len(data)
    return np.diff(byte_ends, prepend=0)
