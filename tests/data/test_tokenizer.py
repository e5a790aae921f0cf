import shutil

import numpy as np
import pytest
import tokenizers
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import decoders, models, normalizers, pre_tokenizers, processors, trainers

from jaxattn.data import bpe, readers
from jaxattn.data import chunking as pieces
from jaxattn.data.corpus import load_corpus
from jaxattn.data.tokenizer import load_tokenizer, tokenizer_for
from jaxattn.errors import InputError
from tests.data.texts import TEXTS, config_of, corpus_of, json_lines, prose, stream_of, write

END = "<|endoftext|>"


def byte_level():
    tokenizer = tokenizers.Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    return tokenizer, trainers.BpeTrainer(vocab_size=300, special_tokens=[END], initial_alphabet=alphabet)


def metaspace():
    tokenizer = tokenizers.Tokenizer(models.BPE(unk_token="<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace()
    tokenizer.decoder = decoders.Metaspace()
    return tokenizer, trainers.BpeTrainer(vocab_size=60, special_tokens=[END, "<unk>"])


def word_piece():
    tokenizer = tokenizers.Tokenizer(models.WordPiece())
    tokenizer.normalizer = normalizers.BertNormalizer()
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    return tokenizer, trainers.WordPieceTrainer(vocab_size=60, special_tokens=[END, "[UNK]"])


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """Tokenizers of three families, saved with settings that would ruin a corpus."""
    found = {}
    for family in (byte_level, metaspace, word_piece):
        tokenizer, trainer = family()
        trainer.show_progress = False
        tokenizer.train_from_iterator([prose(500)], trainer)
        tokenizer.post_processor = processors.TemplateProcessing(f"{END} $A", special_tokens=[(END, 0)])
        tokenizer.enable_truncation(8)
        tokenizer.enable_padding(length=8)
        found[family] = write(tmp_path_factory.mktemp("tokenizer") / "tokenizer.json", tokenizer.to_str())
    return found


def library(path):
    tokenizer = tokenizers.Tokenizer.from_file(str(path))
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer


def ids_of(tokenizer, text):
    return tokenizer.encode(text, add_special_tokens=False).ids


@pytest.mark.parametrize("family", [byte_level, metaspace, word_piece])
def test_a_long_file_gets_the_tokens_of_its_whole_text_and_all_its_bytes(files, family, tmp_path, monkeypatch):
    monkeypatch.setattr(pieces, "_MOST_CHARACTERS", 50)
    monkeypatch.setattr(readers, "_CHUNK", 333)
    text = prose(3000, seed=1).replace("\n a", "\n\n    a") + TEXTS[1]
    stream = stream_of(write(tmp_path / "a.txt", text), tokenizer=files[family])
    assert list(stream.tokens["id"]) == ids_of(library(files[family]), text)
    assert stream.tokens["bytes"].sum() == len(text.encode())
    assert list(stream.starts) == [0]


def test_a_token_has_the_size_of_its_own_text(files):
    text = "the window  forgets"
    (run,) = load_tokenizer(str(files[byte_level])).records([text])
    assert list(run["bytes"]) == [len(library(files[byte_level]).decode([id])) for id in run["id"]]


def test_a_special_token_in_a_document_is_one_token(files):
    tokenizer = load_tokenizer(str(files[byte_level]))
    text, empty = tokenizer.records([f"a{END}b", ""])
    assert list(text["id"]) == ids_of(library(files[byte_level]), f"a{END}b")
    assert (text["id"][1], len(text), len(empty)) == (0, 3, 0)
    assert (tokenizer.start, tokenizer.vocab_size) == (300, 320)


@settings(max_examples=50, derandomize=True, deadline=None, database=None)
@given(st.lists(st.text("ab \n日", max_size=30)))
def test_pieces_are_small_and_do_not_depend_on_the_chunks(chunks):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(pieces, "_MOST_CHARACTERS", 8)
        cut = list(pieces._cut(chunks))
        assert cut == list(pieces._cut(["".join(chunks)]))
    assert "".join(cut) == "".join(chunks)
    assert all(0 < len(piece) <= 8 for piece in cut)


def test_a_word_of_any_length_keeps_its_bytes(files, tmp_path):
    stream = stream_of(write(tmp_path / "a.txt", "🙂" * 40_000), tokenizer=files[word_piece])
    assert stream.tokens["bytes"].sum() == 160_000


def test_ids_past_16_bits(tmp_path):
    tokenizer = tokenizers.Tokenizer(models.WordLevel({"a": 0, "b": 70_000, "c": 65_536}, unk_token="a"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    path = write(tmp_path / "wide.json", tokenizer.to_str())
    assert list(stream_of(write(tmp_path / "a.txt", "b a c"), tokenizer=path).tokens["id"]) == [70_000, 0, 65_536]
    tokens = write(tmp_path / "a.bin", np.array([70_000, 65_536], "<u4").tobytes())
    assert list(stream_of(tokens, tokenizer=path, bin_dtype="uint32").tokens["id"]) == [70_000, 65_536]
    with pytest.raises(InputError, match=r"can't be uint16 for this tokenizer; set data\.bin_dtype"):
        stream_of(tokens, tokenizer=path)


@pytest.mark.parametrize(
    ("dtype", "magic", "key"),
    [("<u2", 0, "uint16"), ("<u4", 0, "uint32"), ("<u2", 20240520, "uint32"), ("<u4", 20240801, "uint16")],
)
def test_a_token_file_gives_what_its_text_does(files, tmp_path, monkeypatch, dtype, magic, key):
    monkeypatch.setattr(readers, "_CHUNK", 1028)
    texts = [*TEXTS[:2], prose(900), prose(5)]
    path = files[byte_level]
    ids = np.array([0] + [id for text in texts for id in [*ids_of(library(path), text), 0]], dtype)
    header = np.pad(np.array([magic, 1, len(ids)], "<i4"), (0, 253)).tobytes() if magic else b""
    tokens = stream_of(write(tmp_path / "a.bin", header + ids.tobytes()), tokenizer=path, bin_dtype=key)
    text = stream_of(write(tmp_path / "a.jsonl", json_lines(texts)), tokenizer=path)
    np.testing.assert_equal([tokens.tokens["id"], tokens.starts], [text.tokens["id"], text.starts])
    assert list(np.add.reduceat(tokens.tokens["bytes"], tokens.starts)) == [len(text.encode()) for text in texts]


def test_a_token_file_counts_the_spaces_of_a_sentencepiece_vocabulary(files, tmp_path):
    ids = np.array(ids_of(library(files[metaspace]), prose(100)), "<u2")
    stream = stream_of(write(tmp_path / "a.bin", ids.tobytes()), tokenizer=files[metaspace])
    assert stream.tokens["bytes"].sum() == len(prose(100).encode())


def test_a_trained_bpe_is_lossless_repeatable_and_blind_to_held_out_text(tmp_path):
    text = prose(4000) + " zzzzzzzz" * 80
    path = write(tmp_path / "a.txt", text)
    corpus = corpus_of(path, tokenizer="bpe:384", overlap_bytes="none")
    trained = tokenizers.Tokenizer.from_str(corpus.tokenizer.json)
    assert trained.decode(np.concatenate([stream.tokens["id"] for stream in corpus[:3]])) == text
    assert "Ġwindow" in trained.get_vocab() and "zz" not in trained.get_vocab()
    assert corpus.tokenizer.vocab_size <= 384
    assert (
        corpus_of(path, tokenizer="bpe:384", overlap_bytes="none", cache_dir=tmp_path / "another").digests
        == corpus.digests
    )


def test_a_trained_bpe_has_the_size_asked_for_and_samples_all_the_text(tmp_path, monkeypatch):
    monkeypatch.setattr(bpe, "_MOST_CHARACTERS", 5000)
    monkeypatch.setattr(pieces, "_MOST_CHARACTERS", 100)
    path = write(tmp_path / "a.txt", prose(4000) + " ".join(f"late {n}" for n in range(2000)))
    tokenizer = corpus_of(path, tokenizer="bpe:320", validation=write(tmp_path / "b.txt", "other")).tokenizer
    assert (tokenizer.vocab_size, tokenizer.start) == (320, 319)
    assert [len(run) for run in tokenizer.records([" late", " window"])] == [1, 1]


@pytest.mark.parametrize("trained", [True, False])
def test_a_run_gets_its_tokenizer_back_without_the_original(files, tmp_path, cache, trained):
    original = shutil.copytree(files[byte_level].parent, tmp_path / "original")
    config = config_of(write(tmp_path / "a.txt", prose(2000)), tokenizer="bpe:320" if trained else original)
    corpus = load_corpus(config)
    stored = write(tmp_path / "run/tokenizer.json", corpus.tokenizer.json)
    for folder in (original, cache):
        shutil.rmtree(folder)
    assert tokenizer_for(config.replace(source="gone"), stored).json == corpus.tokenizer.json
    assert load_corpus(config, tokenizer_for(config, stored.parent)).digests == corpus.digests


def test_a_name_is_looked_up_on_the_hub(files, monkeypatch):
    def download(repo_id, filename, **_):
        return {"someone/model": str(files[byte_level].with_name(filename))}[repo_id]

    monkeypatch.setattr("huggingface_hub.hf_hub_download", download)
    assert load_tokenizer("someone/model").json == load_tokenizer(str(files[byte_level])).json
    with pytest.raises(InputError, match=r"'byte' is not bytes, bpe:SIZE, a tokenizer\.json or a Hugging Face name"):
        load_tokenizer("byte")


@pytest.mark.parametrize(
    ("source", "name", "message"),
    [
        ("a.txt", "tokeniser.json", "does not exist; the nearest is 'tokenizer.json'"),
        ("a.txt", "tokenizer.json", "is not bytes, bpe:SIZE"),
        ("a.txt", "bpe", "needs a size as in bpe:8192"),
        ("a.txt", "bpe:100", "needs a size as in bpe:8192"),
        ("a.bin", "bpe:320", "is already tokenised"),
    ],
)
def test_a_wrong_tokenizer_is_named(tmp_path, monkeypatch, source, name, message):
    monkeypatch.chdir(tmp_path)
    write(tmp_path / "tokenizer.json", "{}")
    with pytest.raises(InputError, match=message):
        corpus_of(write(tmp_path / source, "text"), tokenizer=name)


def like_llama_2(special=("<s>", "</s>"), ordinary=()):
    """It puts a word mark before every text, and spells in bytes what it lacks."""
    tokens = ["<unk>", *special, *ordinary, "▁", "a", "▁a", *(f"<0x{byte:02X}>" for byte in range(256))]
    vocab = {token: id for id, token in enumerate(tokens)}
    tokenizer = tokenizers.Tokenizer(models.BPE(vocab, [("▁", "a")], unk_token="<unk>", byte_fallback=True))
    tokenizer.add_special_tokens(["<unk>", *special])
    tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    tokenizer.decoder = decoders.Sequence(steps)
    return tokenizer


@pytest.mark.parametrize("text", [prose(200), "ab\n" * 100, "日本" * 100], ids=["words", "lines", "no breaks"])
def test_a_word_mark_comes_only_before_a_document(tmp_path, monkeypatch, text):
    path = write(tmp_path / "tokenizer.json", like_llama_2().to_str())
    tokenizer = like_llama_2()
    whole = stream_of(write(tmp_path / "a.txt", text), tokenizer=path, cache_dir=tmp_path / "other")
    monkeypatch.setattr(pieces, "_MOST_CHARACTERS", 50)
    stream = stream_of(tmp_path / "a.txt", tokenizer=path)
    assert list(stream.tokens["id"]) == ids_of(tokenizer, text)
    assert (stream.tokens["bytes"].sum(), stream.lost) == (len(text.encode()), 0)
    assert stream.digest != whole.digest  # which stored runs have for the tokens with a mark at each cut


@pytest.mark.parametrize(
    "special, ordinary, before, after, keys",
    [
        (["<|begin_of_text|>", "<|end_of_text|>"], [], [1], [], {}),
        (["<eos>"], ["</s>"], [], [1], {}),
        (["<s>", "</s>"], [], [1], [2], {}),
        (["[DOC]"], [], [], [1], {"separator": "[DOC]"}),
    ],
)
def test_a_token_file_is_parted_by_the_token_that_it_uses(tmp_path, special, ordinary, before, after, keys):
    tokenizer = like_llama_2(special, ordinary)
    texts = ["a b", "c", "a b"]
    path = write(tmp_path / "tokenizer.json", tokenizer.to_str())
    ids = np.array([id for text in texts for id in before + ids_of(tokenizer, text) + after], "<u2")
    found = stream_of(write(tmp_path / "a.bin", ids.tobytes()), tokenizer=path, **keys)
    expected = stream_of(write(tmp_path / "a.jsonl", json_lines(texts)), tokenizer=path)
    np.testing.assert_equal([found.tokens["id"], found.starts], [expected.tokens["id"], expected.starts])
    assert found.hashes[0] == found.hashes[2]
    assert found.tokens["bytes"].sum() == expected.tokens["bytes"].sum()
    if keys:
        with pytest.raises(InputError, match=r"has \[DOC\]; set data\.separator"):
            stream_of(tmp_path / "a.bin", tokenizer=path)


def test_a_tokenizer_that_loses_text_gives_no_bits_per_byte(files, tmp_path):
    path = write(tmp_path / "a.txt", prose(900).replace("key", "QXJ"))
    assert [corpus_of(path, tokenizer=files[x]).metric for x in (byte_level, metaspace, word_piece)] == [
        "bits_per_byte",
        "loss",
        "loss",
    ]


def test_composing_accents_loses_nothing_and_dropout_is_off(files, tmp_path):
    tokenizer = library(files[byte_level])
    text = prose(900).replace("ï", "i\N{COMBINING DIAERESIS}")
    tokenizer.normalizer = normalizers.NFC()
    expected = ids_of(tokenizer, text)
    tokenizer.model.dropout = 0.5
    stream = stream_of(write(tmp_path / "a.txt", text), tokenizer=write(tmp_path / "t.json", tokenizer.to_str()))
    assert (list(stream.tokens["id"]), stream.lost) == (expected, 0)
