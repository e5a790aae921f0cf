"""Tokenises a source once, into files that are then memory-mapped."""

import collections
import dataclasses
import hashlib
import itertools
import logging
import operator
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Int, UInt64

from jaxattn.config.data import DataConfig
from jaxattn.data.chunking import Piece, pieces
from jaxattn.data.conversations import rendered
from jaxattn.data.sources import Part
from jaxattn.data.store import cache_root, cached_folder, digest_of
from jaxattn.data.token_files import TokenFiles
from jaxattn.data.tokenizer import Tokenizer
from jaxattn.errors import InputError
from jaxattn.runtime.files import read_json, write_json
from jaxattn.runtime.terminal import Progress
from jaxattn.tasks.task import Examples

log = logging.getLogger(__name__)

# Tokens in chunks, each after the number of its document. A chunk has the dtype `Tokenizer.record`.
TokenChunks = Iterator[tuple[int, np.ndarray]]

_CHARACTERS_AT_ONCE = 1 << 19
_PIECES_AT_ONCE = 1 << 13
_BATCHES_AT_ONCE = 2
_NEGLIGIBLE_LOSS = 0.001


class Stream(NamedTuple):
    """Holds tokenised documents end to end. It can instead stand for a synthetic task, or for a mix of streams."""

    tokens: np.ndarray  # each has an `id`, and the size of its text in `bytes`
    starts: Int[np.ndarray, " documents"]
    digest: str
    examples: Examples | None = None  # a synthetic task's, which are made on demand and take the place of `tokens`
    hashes: UInt64[np.ndarray, " documents"] = np.zeros(0, np.uint64)  # of each whole document, even if it is cut
    lost: float = 0  # the share of the text that its tokens don't give back
    unscored: Int[np.ndarray, " edges"] = np.zeros(0, np.int64)  # where each such passage begins and ends, in order
    name: str = ""  # of its source
    begins_inside_a_document: bool = False
    ends_inside_a_document: bool = False
    mix: tuple[tuple[float, "Stream"], ...] = ()  # streams with their shares, which take the place of `tokens`

    @classmethod
    def mixed(cls, weighted: list[tuple[float, "Stream"]]) -> "Stream":
        """Returns the mix of streams with these weights. Those with the same tokens become one part of it."""
        total_weight = sum(weight for weight, _ in weighted)
        streams: dict[str, Stream] = {}
        shares: dict[str, float] = {}
        for weight, stream in weighted:
            if weight > 0:
                streams.setdefault(stream.digest, stream)
                shares[stream.digest] = shares.get(stream.digest, 0) + weight / total_weight

        mix = tuple(zip(shares.values(), streams.values(), strict=True))
        _, first = mix[0]
        if len(mix) == 1:
            return first
        digest = digest_of(*(f"{share:.9g} {stream.digest}" for share, stream in mix))
        lost = max(stream.lost for _, stream in mix)
        return cls(first.tokens[:0], first.starts[:0], digest, lost=lost, mix=mix)

    @property
    def parts(self) -> tuple[tuple[float, "Stream"], ...]:
        """Returns each stream of the mix after its share. A plain stream is a mix of one."""
        return self.mix or ((1, self),)

    @property
    def sizes(self) -> Int[np.ndarray, " documents"]:
        """Returns how many tokens each document has."""
        return np.diff(self.starts, append=len(self.tokens))

    @property
    def whole_hashes(self) -> UInt64[np.ndarray, " whole_documents"]:
        """Returns the hashes of the documents that aren't cut. The parts of one that is share its hash, but no text."""
        first = 1 if self.begins_inside_a_document else 0
        return self.hashes[first : -1 if self.ends_inside_a_document else None]

    @property
    def keeps_its_text(self) -> bool:
        """Says whether the tokens give the text back.

        If they don't, they are easier to predict than the text, and bits per byte would flatter a model.
        """
        return self.lost <= _NEGLIGIBLE_LOSS

    @property
    def unscored_share(self) -> float:
        """Returns the share of the tokens that lie in unscored passages."""
        weighted_shares = []
        for share, part in self.parts:
            passage_sizes = np.diff(part.unscored)[::2]
            unscored_share = passage_sizes.sum() / max(len(part.tokens), 1)
            weighted_shares.append(share * unscored_share)
        return float(sum(weighted_shares))

    def is_scored(self, places: Int[np.ndarray, "*tokens"]) -> Bool[np.ndarray, "*tokens"]:
        edges_passed = self.unscored.searchsorted(places, "right")
        return edges_passed % 2 == 0

    def documents(self, begin: int, end: int) -> slice:
        """Returns the documents that have a token from `begin` up to `end`."""
        first = int(self.starts.searchsorted(begin, "right")) - 1
        return slice(first, int(self.starts.searchsorted(end)))

    def cut(self, begin: int, end: int) -> "Stream":
        """Returns the tokens from `begin` up to `end`, without copying them."""
        documents = self.documents(begin, end)
        starts = np.maximum(self.starts[documents] - begin, 0)
        next_start = self.starts[documents.stop] if documents.stop < len(self.starts) else len(self.tokens)
        return Stream(
            self.tokens[begin:end],
            starts,
            f"{self.digest}[{begin}:{end}]",
            hashes=self.hashes[documents],
            lost=self.lost,
            begins_inside_a_document=bool(begin > self.starts[documents.start]),
            ends_inside_a_document=bool(end < next_start),
        )

    def only(self, is_kept: Bool[np.ndarray, " documents"], cache_dir: str | None) -> "Stream":
        """Returns a copy, in the cache, that has only the chosen documents."""
        bounds = np.append(self.starts, len(self.tokens))
        chunks = ((int(number), self.tokens[bounds[number] : bounds[number + 1]]) for number in np.flatnonzero(is_kept))
        digest = digest_of(self.digest, np.packbits(is_kept).tobytes().hex())
        folder = cached_folder(cache_dir, digest, lambda folder: _write_stream(chunks, folder))
        return _open_stream(folder, self.tokens.dtype, digest, self.lost)


@dataclasses.dataclass
class _Notes:
    """Holds what is known only once a source has been tokenised.

    Attributes:
        variant: Is empty for the usual tokens of a text and a tokenizer, and names any other way to tokenise them. It
            goes into the stream's digest, since runs store digests, and each must stand for one list of tokens.
        lost: How many characters the tokens don't give back. For token files, it counts the unknown tokens.
    """

    variant: str = ""
    lost: int = 0


def tokenised(key: str, parts: list[Part], tokenizer: Tokenizer, config: DataConfig) -> Stream:
    """Returns the parts' tokens from the cache, and first puts them there if need be. Messages call them by `key`."""
    if parts[0].prepared_from:
        log.info("%s is not here, so its text is what was prepared from %s", key, parts[0].prepared_from)
    parts = [rendered(key, part, tokenizer) for part in parts]
    size = sum(part.size for part in parts)
    digest = digest_of(tokenizer.json, *(part.digest for part in parts))
    folder_name = digest
    if tokenizer.json:  # the model decides whether a document's own start token is dropped, and which ids are refused
        folder_name = digest_of(digest, f"start {tokenizer.implied_start}, {tokenizer.vocab_size} ids")
    token_files = None
    if any(part.token_file for part in parts):
        token_files = TokenFiles(tokenizer, config.separator)
        folder_name = digest_of(digest, repr(sorted(token_files.delimiters)))

    def write(folder: Path) -> None:
        log.info("Tokenising %s into %s", key, cache_root(config.cache_dir))
        notes = _Notes()
        with Progress(f"Tokenising {key}", size) as progress:
            if token_files:
                count = _write_stream(token_files.chunks(parts, progress), folder)
                notes = _Notes(token_files.variant, token_files.unknown_tokens)
            else:
                count = _write_stream(_encode(parts, tokenizer, progress, notes), folder)
            if count == 0:
                raise InputError(f"{key} holds no text")
        write_json(folder / "notes", dataclasses.asdict(notes))

    folder = cached_folder(config.cache_dir, folder_name, write)
    notes = _Notes(**read_json(folder / "notes"))
    if notes.variant:
        digest = digest_of(digest, notes.variant)
    return _open_stream(folder, tokenizer.record, digest, lost=notes.lost / size)


def _open_stream(folder: Path, record: np.dtype, digest: str, lost: float) -> Stream:
    starts = np.asarray(np.memmap(folder / "starts", "<i8", "r"))
    hashes = np.memmap(folder / "hashes", "<u8", "r")
    tokens = np.memmap(folder / "tokens", record, "r")
    return Stream(tokens, starts, digest, hashes=hashes, lost=lost)


def _write_stream(chunks: TokenChunks, folder: Path) -> int:
    """Writes the documents that aren't empty, and returns the count of their tokens."""
    count = 0
    with (
        (folder / "tokens").open("wb") as tokens,
        (folder / "starts").open("wb") as starts,
        (folder / "hashes").open("wb") as hashes,
    ):
        for _, document in itertools.groupby(chunks, key=operator.itemgetter(0)):
            start = count
            document_hash = hashlib.sha256()
            for _, chunk in document:
                data = chunk.tobytes()
                tokens.write(data)
                document_hash.update(data)
                count += len(chunk)
            if count > start:
                starts.write(start.to_bytes(8, "little"))
                hashes.write(document_hash.digest()[:8])
    return count


class _EncodedBatch(NamedTuple):
    chunks: TokenChunks
    used_context: bool  # whether any piece was encoded together with the text before it
    has_special_tokens: bool
    lost_characters: int


def _encode(parts: list[Part], tokenizer: Tokenizer, progress: Progress, notes: _Notes) -> TokenChunks:
    """Yields the parts' tokens, and fills in `notes`.

    The tokenizer spreads a batch over all cores, while this thread reads the next batch and writes the last.
    """
    variants = set()

    def collect(future: Future[_EncodedBatch]) -> TokenChunks:
        batch = future.result()
        if batch.used_context:
            variants.add("joined")
        if batch.has_special_tokens:
            variants.add(f"special tokens, start {tokenizer.implied_start}")
        notes.variant = "; ".join(sorted(variants))
        notes.lost += batch.lost_characters
        return batch.chunks

    with ThreadPoolExecutor(_BATCHES_AT_ONCE) as pool:
        pending: collections.deque[Future[_EncodedBatch]] = collections.deque()
        for batch in _batches(parts, progress):
            pending.append(pool.submit(_encode_batch, batch, tokenizer))
            if len(pending) > _BATCHES_AT_ONCE:
                yield from collect(pending.popleft())
        for future in pending:
            yield from collect(future)


def _encode_batch(batch: list[Piece], tokenizer: Tokenizer) -> _EncodedBatch:
    chunks, used_context = tokenizer.records_of_pieces(batch)
    texts = [piece.text for piece in batch]
    lost_characters = tokenizer.lost_characters(texts, chunks)
    has_special_tokens = tokenizer.spells_special_tokens(texts, chunks)
    if has_special_tokens:
        for index, piece in enumerate(batch):
            # Many chat templates begin with the start token, which would then come twice.
            if not piece.before and chunks[index]["id"][:1].tolist() == [tokenizer.implied_start]:
                chunks[index] = chunks[index][1:]
    documents = [piece.document for piece in batch]
    return _EncodedBatch(zip(documents, chunks, strict=True), used_context, has_special_tokens, lost_characters)


def _batches(parts: list[Part], progress: Progress) -> Iterator[list[Piece]]:
    batch = []
    characters = 0
    for piece in pieces(parts):
        batch.append(piece)
        characters += len(piece.text)
        if characters >= _CHARACTERS_AT_ONCE or len(batch) >= _PIECES_AT_ONCE:
            yield batch
            progress.advance(characters)
            batch = []
            characters = 0
    yield batch
