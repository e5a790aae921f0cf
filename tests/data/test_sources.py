import bz2
import gzip
import io
import lzma
from pathlib import Path

import pyarrow
import pyarrow.parquet
import pytest

from jaxattn.data import readers
from jaxattn.data.sources import absolute
from jaxattn.errors import InputError
from tests.data.texts import TEXTS, json_lines, prose, read, stream_of, write

COMPRESSORS = {
    "": bytes,
    ".gz": gzip.compress,
    ".xz": lzma.compress,
    ".bz2": bz2.compress,
    ".zst": lambda data: pyarrow.compress(data, "zstd", asbytes=True),
}


def parquet(**columns):
    file = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.table(columns), file, row_group_size=2)
    return file.getvalue()


FILES = {
    ".txt": ("".join(TEXTS).encode(), ["".join(TEXTS)]),
    ".jsonl": (json_lines(TEXTS).encode(), TEXTS),
    ".json": (json_lines(TEXTS).encode(), TEXTS),
    ".parquet": (parquet(id=[1, 2, 3], text=TEXTS), TEXTS),
    ".bin": (b"a\0b\0\xff\0c\0", ["ab", "c"]),
}


def refusal(source, **settings):
    with pytest.raises(InputError) as error:
        read(source, **settings)
    assert "\n" not in str(error.value)
    return str(error.value)


@pytest.mark.parametrize("compression", COMPRESSORS)
@pytest.mark.parametrize("kind", FILES)
@pytest.mark.parametrize("case", [str.lower, str.upper])
def test_every_format_in_every_compression(tmp_path, kind, compression, case):
    data, texts = FILES[kind]
    path = tmp_path / "Mes données [1]" / case(f"é b{kind}{compression}")
    assert read(write(path, COMPRESSORS[compression](data))) == read(path.parent) == texts


@pytest.mark.parametrize("compression", list(COMPRESSORS)[1:])
def test_compressed_files_may_be_joined_but_not_cut_short(tmp_path, compression):
    data = COMPRESSORS[compression](prose(500).encode())
    path = tmp_path / f"a.txt{compression}"
    assert read(write(path, data + data)) == [prose(500) * 2]
    assert refusal(write(path, data[:-20])).startswith(f"{path} can't be read")
    assert refusal(write(path, "never compressed")).startswith(f"{path} can't be read")


@pytest.mark.parametrize("kind", [".txt", ".jsonl"])
@pytest.mark.parametrize(
    ("mark", "line_end", "saved", "encoding"),
    [
        ("\ufeff", "\n", "utf-8", "utf-8"),
        ("", "\r\n", "utf-8", "utf-8"),
        ("\ufeff", "\r", "utf-8", "utf-8"),
        ("", "\r\n", "utf-16", "utf-16"),
        ("\ufeff", "\r\n", "utf-16-be", "utf-16-be"),
    ],
)
def test_marks_line_ends_and_encodings_change_nothing(tmp_path, monkeypatch, kind, mark, line_end, saved, encoding):
    monkeypatch.setattr(readers, "_CHUNK", 11)  # ends on the first line end
    data, texts = FILES[kind]
    path = write(tmp_path / f"a{kind}", (mark + data.decode().replace("\n", line_end)).encode(saved))
    assert read(path, encoding=encoding) == texts
    assert stream_of(path, encoding=encoding).digest == stream_of(write(tmp_path / f"clean{kind}", data)).digest


def test_blank_lines_and_empty_records_are_passed_over(tmp_path):
    untidy = "\n \n" + json_lines([TEXTS[0], "", None]) + "\n\ufeff" + json_lines(TEXTS[1:]).rstrip()
    clean = stream_of(write(tmp_path / "clean.jsonl", json_lines(TEXTS)))
    assert read(write(tmp_path / "a.jsonl", untidy)) == TEXTS
    assert stream_of(tmp_path / "a.jsonl").digest == clean.digest
    assert stream_of(write(tmp_path / "a.parquet", parquet(text=[None, *TEXTS, ""]))).digest == clean.digest


def test_the_text_field_can_be_named(tmp_path):
    assert read(write(tmp_path / "a.jsonl", json_lines(TEXTS, "body")), text_field="body") == TEXTS
    binary = parquet(body=[text.encode() for text in TEXTS], text=["a", "b", "c"])
    assert read(write(tmp_path / "a.parquet", binary), text_field="body") == TEXTS


def test_a_folder_gives_each_visible_text_once(tmp_path):
    for name, text in {"a.txt": "one", "deep/er/b": "two", "copy of a.txt": "one", "empty.txt": ""}.items():
        write(tmp_path / name, text)
    for name in (".DS_Store", ".git/index", "deep/._b", "Thumbs.db", "deep/desktop.ini"):
        write(tmp_path / name, b"\0\xff")
    for _ in range(2):  # the second time, the cache is among the files
        assert sorted(read(tmp_path, cache_dir=tmp_path / "cache")) == ["one", "two"]


def test_globs_match_files_and_folders(tmp_path):
    for name in ("a.txt", "a.md", "part-1/b.txt", "part-2/deep/c.txt"):
        write(tmp_path / name, name)
    assert read(tmp_path / "*.txt") == ["a.txt"]
    assert sorted(read(tmp_path / "**/*.txt")) == ["a.txt", "part-1/b.txt", "part-2/deep/c.txt"]
    assert sorted(read(tmp_path / "part-*")) == ["part-1/b.txt", "part-2/deep/c.txt"]


@pytest.mark.parametrize("source", ["books", "books/a.txt", "books/*.txt", "~/books"])
def test_an_absolute_source_is_found_from_anywhere(tmp_path, monkeypatch, source):
    home = write(tmp_path / "work [old]/books/a.txt", "one").parent.parent
    monkeypatch.setenv("HOME", str(home))
    monkeypatch.chdir(home)
    stored = absolute(source)
    monkeypatch.chdir(tmp_path)
    assert read(stored) == ["one"]
    assert absolute(stored) == stored


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", "one\r\ntwo\r\ncafé".encode("cp1252"), ", line 3: not utf-8 text; set data.encoding"),
        ("a.txt", b"line\n" * 300_000 + b"\xe9", ", line 300001: not utf-8 text"),
        ("a.txt", "one".encode("utf-16"), ", line 1: not utf-8 text; set data.encoding"),
        ("a.txt", "one".encode("utf-16-le"), ", line 1: not utf-8 text; set data.encoding"),
        ("a.jsonl", b'{"text": "a"}\n\n{"text": "\xe9"}', ", line 3: not utf-8 text; set data.encoding"),
        ("a.jsonl", '{"text": "a"}\n\n{"text": "b', ", line 3: not JSON (Unterminated string"),
        ("a.jsonl", '{"body": "a", "id": 1}', ", line 1: no text in 'text'; set data.text_field (text fields: body)"),
        ("a.jsonl", '{"text": 1}', ", line 1: no text in 'text'; set data.text_field (keys, none with text: text)"),
        ("a.jsonl", '{"text": "\\ud83d"}', ", line 1: broken text"),
        ("a.json", '[["a"]]', ', record 1: not an object, such as {"text": "..."}'),
        ("a.parquet", parquet(id=[1], body=["a"]), ": no text in 'text'; set data.text_field (columns: id, body)"),
        ("a.parquet", parquet(text=[1]), ", row 1: no text in 'text'"),
        ("a.parquet", parquet(text=TEXTS)[:-9], " can't be read as Parquet"),
        ("a.bin", b"abc", " is not a whole number of uint16 tokens; set data.bin_dtype"),
        ("a.bin", b"a\0\0\0" * 40, " is not uint16 tokens, as every second one is 0; set data.bin_dtype"),
        ("a.bin", b"\x50\xc4", " has token 50256, but data.tokenizer has only 256"),
        ("a.tar.xz", b"", " is an archive; unpack it"),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else "",
)
def test_a_bad_file_is_named_with_its_line_and_remedy(tmp_path, name, content, message):
    path = write(tmp_path / name, content)
    assert refusal(tmp_path).startswith(f"{path}{message}")


def test_the_named_encoding_is_the_remedy(tmp_path):
    assert read(write(tmp_path / "a.txt", "café €".encode("cp1252")), encoding="cp1252") == ["café €"]


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("boks/a.txt", "'boks/a.txt' does not exist; the nearest is 'books'"),
        ("books/*.md", "'books/*.md' holds no files"),
        ("books/a.txt", "holds no text"),
        ("books", "mixes plain text (a.txt) and tokens (train.bin)"),
        ("MQAR", "did you mean 'mqar'?"),
        ("selective_copying", "did you mean 'selective-copy'?"),
        ("recall", "give a path, or one of python-stdlib, mqar"),
        ("file://books", "is a URL"),
    ],
)
def test_a_wrong_source_is_named(tmp_path, monkeypatch, source, message):
    monkeypatch.chdir(tmp_path)
    write(Path("books/a.txt"), "")
    write(Path("books/train.bin"), b"a\0")
    assert message in refusal(source)
