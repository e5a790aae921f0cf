"""Files as people really save them."""

import bz2
import csv
import gzip
import io
import json
import lzma
import stat

import numpy as np
import pyarrow
import pyarrow.feather
import pyarrow.parquet
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jaxattn.data import readers
from jaxattn.data.compression import zstd
from jaxattn.errors import InputError
from tests.data.test_sources import parquet, refusal
from tests.data.texts import TEXTS, json_lines, prose, read, write

CHAT = [{"messages": [{"role": "user", "content": "one"}, {"role": "bot", "content": "two"}], "meta": {"title": "t"}}]
CARD = "---\nlicense: mit\n---\n# Stories\n"


def table(rows, **dialect):
    text = io.StringIO()
    csv.writer(text, **dialect).writerows(rows)
    return text.getvalue()


def arrow_stream(**columns):
    file = io.BytesIO()
    with pyarrow.ipc.new_stream(file, pyarrow.table(columns).schema) as writer:
        writer.write(pyarrow.table(columns))
    return file.getvalue()


def saved(save, *arguments):
    file = io.BytesIO()
    save(file, *arguments)
    return file.getvalue()


ROWS = [("id", "body"), *enumerate(TEXTS), (8, "007"), (9, "NA"), (10, "")]
BODIES = [*TEXTS, "007", "NA"]


@pytest.mark.parametrize(
    "name, content",
    [
        ("a.csv", table(ROWS)),
        ("excel.CSV", "\ufeff" + table(ROWS).replace("line.\n", "line.\r\n") + "\r\n"),
        ("german.csv", table(ROWS, delimiter=";")),
        ("a.tsv", table(ROWS, delimiter="\t")),
        ("a.jl", json_lines(BODIES, "body")),
        ("a.jsonlines", json_lines(BODIES, "body")),
        ("array.json", json.dumps([{"body": text} for text in BODIES])),
        ("pretty.json", "\n" + json.dumps([{"body": text} for text in BODIES], indent=2)),
        ("a.pq", parquet(body=BODIES)),
        ("stream.arrow", arrow_stream(id=range(5), body=BODIES)),
        ("file.arrow", saved(lambda file: pyarrow.feather.write_feather(pyarrow.table({"body": BODIES}), file))),
    ],
    ids=lambda value: value if len(value) < 15 else "",
)
def test_each_record_is_a_document(tmp_path, name, content):
    assert read(write(tmp_path / name, content), text_field="body") == BODIES


@pytest.mark.parametrize("suffix", ["csv", "csv.gz"])
@pytest.mark.parametrize(
    "content",
    [
        'ID,Text\n1,"one, two"\n2,three\n',
        'id, text\n1, "one, two"\n2, three\n',
        '"id", "TEXT"\n1, "one, two"\n2, "three"',
        "text ;id\none, two;1\nthree;2\n",
        ' \n,,\nid,text\n1,"one, two"\n   \n\t\n,\n2,three\n \n',
        'text\n"one, two"\n  \nthree\n',
        "\ufeffsep=|\r\nid|text\r\n1|one, two\r\n2|three\r\n",
        '"sep=;"\nid;text\n1;one, two\n2;three\n',
        'id,text\n1,"one, two",\n2,three,,\n',
        'id,text,,\n1,"one, two"\n2,three,,\n',
        ',Text,text\n0,no,"one, two"\n1,no,three\n',
        "\ufeffid\ttext\r\n1\tone, two\r\n2\tthree\r\n",
        'id,text\r1,"one, two"\r2,three',
        'id,text\n1,"one, two"\nid,text\n2,three\n',
    ],
)
def test_tables_as_spreadsheets_save_them(tmp_path, suffix, content):
    data = content.encode()
    path = write(tmp_path / f"a.{suffix}", gzip.compress(data) if suffix == "csv.gz" else data)
    assert read(path) == ["one, two", "three"]


def test_a_table_in_utf_16_is_read_once_its_encoding_is_named(tmp_path):
    path = write(tmp_path / "a.tsv", "id\ttext\r\n1\tone\r\n".encode("utf-16"))
    assert "not utf-8 text; set data.encoding" in refusal(path)
    assert read(path, encoding="utf-16") == ["one"]


def test_an_unclear_table_is_refused_at_its_own_line(tmp_path):
    assert "several columns named 'text'" in refusal(write(tmp_path / "a.csv", "Text,TEXT\na,b\n"))
    assert "line 5: not CSV (1 fields" in refusal(write(tmp_path / "a.csv", "sep=,\n\nid,text\n1,a\n2\n"))
    assert "save its sheet as CSV" in refusal(write(tmp_path / "a.xlsx", b"PK"))


RECORDS = [{"id": 1, "text": "one"}, {"id": 2, "text": "two"}]


@pytest.mark.parametrize("name, indent", [("a.json", None), ("a.json", 2), ("a.jsonl", None)])
@pytest.mark.parametrize(
    "value",
    [
        {"data": RECORDS},
        {"schema": {"fields": [{"name": "text", "type": "string"}]}, "data": RECORDS},
        {"id": [1, 2], "text": ["one", "two"]},
        {"id": {"0": 1, "1": 2}, "text": {"0": "one", "1": "two"}},
        {"first": RECORDS[0], "second": RECORDS[1]},
        {"columns": ["id", "text"], "index": [0, 1], "data": [[1, "one"], [2, "two"]]},
    ],
    ids=["wrapped", "table", "list", "columns", "index", "split"],
)
def test_json_that_wraps_its_records_or_is_a_table(tmp_path, name, indent, value):
    assert read(write(tmp_path / name, json.dumps(value, indent=indent))) == ["one", "two"]


@pytest.mark.parametrize(
    "value, field, texts",
    [
        ({"data": RECORDS}, "data.text", ["one", "two"]),
        ({"count": 2, "result": {"next": None, "items": RECORDS}}, "result.items.text", ["one", "two"]),
        ({"meta": {"0": RECORDS[0], "1": RECORDS[1]}}, "meta.text", ["one", "two"]),
        ({"count": 2, "by_id": {"a": RECORDS[0], "b": RECORDS[1]}}, "by_id.text", ["one", "two"]),
        ({"messages": [CHAT[0]["messages"]] * 2}, "messages.content", ["one\ntwo"] * 2),
        ({"title": "t", "text": "one", "comments": RECORDS}, "text", ["one"]),
        (CHAT[0], "messages.content", ["one\ntwo"]),
    ],
)
def test_a_field_leads_to_the_records_of_a_json_file(tmp_path, value, field, texts):
    assert read(write(tmp_path / "a.json", json.dumps(value)), text_field=field) == texts


@pytest.mark.parametrize(
    "value, message",
    [
        ({"title": "t", "text": ["one", "two"]}, "may be as many documents or the lines of one"),
        ({"train": RECORDS, "test": RECORDS}, "records under train and test; choose with data.text_field=train.text"),
        ({"id": {"0": 1, "1": 2}, "body": {"0": "one", "1": "two"}}, "(text fields: body)"),
        ({"0": {"body": "one"}, "1": {"body": "two"}}, "(text fields: body)"),
        ({"columns": ["id", "text"], "data": [[1]]}, "must name each field of a row once"),
    ],
)
def test_unclear_json_is_refused(tmp_path, value, message):
    assert message in refusal(write(tmp_path / "a.json", json.dumps(value)))


def test_a_parquet_page_must_pass_its_checksum(tmp_path):
    file = io.BytesIO()
    options = {"compression": "none", "write_statistics": False, "write_page_checksum": True}
    pyarrow.parquet.write_table(pyarrow.table({"text": ["sound text"]}), file, **options)
    assert read(write(tmp_path / "a.parquet", file.getvalue())) == ["sound text"]
    assert "checksum" in refusal(write(tmp_path / "a.parquet", file.getvalue().replace(b"sound", b"wound")))


@pytest.mark.parametrize(
    "suffix, compress",
    [
        ("gz", lambda data: gzip.compress(data, 0)),
        ("xz", lzma.compress),
        ("bz2", bz2.compress),
        ("zst", lambda data: zstd.compress(data, options={zstd.CompressionParameter.checksum_flag: 1})),
    ],
)
def test_no_flipped_bit_of_a_compressed_file_changes_its_text(tmp_path, suffix, compress):
    data = compress(json_lines(TEXTS).encode())
    path = tmp_path / f"a.jsonl.{suffix}"
    for place in range(16, len(data) - 2, 5):
        write(path, data[:place] + bytes([data[place] ^ 1]) + data[place + 1 :])
        try:
            assert read(path) == TEXTS  # the bit was unused
        except InputError as error:
            assert "can't be read" in str(error)
    assert "cut short" in refusal(write(path, b""))


def test_a_stray_quote_in_a_table_is_refused_with_the_key_that_settles_it(tmp_path):
    path = write(tmp_path / "a.tsv", 'id\ttext\n1\t"Oh," she said\n2\ttwo\n')
    assert "line 2: not TSV" in refusal(path) and "data.format=unquoted-tsv" in refusal(path)
    assert read(path, format="unquoted-tsv") == ['"Oh," she said', "two"]
    assert "line 2: not CSV (3 fields" in refusal(write(tmp_path / "a.csv", "id,text\n1,one, and more\n"))
    assert "(columns: id, body)" in refusal(write(tmp_path / "a.csv", "id;body\n1;one\n"))


@pytest.mark.parametrize("name, keys", [("shard_00", {"text_field": "text"}), ("a.jsonl.00", {})])
def test_a_file_of_unknown_type_that_may_hold_records_needs_a_format(tmp_path, name, keys):
    path = write(tmp_path / name, json_lines(TEXTS))
    assert "set data.format" in refusal(path, **keys)
    assert read(path, format="jsonl", **keys) == read(tmp_path, format="jsonl", **keys) == TEXTS


@pytest.mark.parametrize("kind", ["jsonl", "parquet"])
def test_a_dotted_field_reaches_into_objects_and_lists(tmp_path, kind):
    content = json.dumps(CHAT[0]) if kind == "jsonl" else parquet(**{key: [value] for key, value in CHAT[0].items()})
    path = write(tmp_path / f"a.{kind}", content)
    fields = ["meta.title", "messages.content", "messages.1.content"]
    assert [read(path, text_field=field) for field in fields] == [["t"], ["one\ntwo"], ["two"]]
    assert "text fields: messages, messages.role, messages.content" in refusal(path, text_field="messages.text")


def test_a_saved_data_set_gives_its_own_files_of_its_training_split(tmp_path):
    for split in ("train", "test"):
        write(tmp_path / split / "data-00000-of-00001.arrow", arrow_stream(text=[split]))
        write(tmp_path / split / "cache-1234.arrow", arrow_stream(text=["mapped"]))
        write(tmp_path / split / "state.json", '{"_data_files": [{"filename": "data-00000-of-00001.arrow"}]}')
        write(tmp_path / split / "dataset_info.json", "{}")
    write(tmp_path / "dataset_dict.json", '{"splits": ["test", "train"]}')
    assert (read(tmp_path), read(tmp_path / "test")) == (["train"], ["test"])


def test_token_ids_in_numpy_files(tmp_path):
    assert read(write(tmp_path / "a.npy", saved(np.save, np.array([97, 98, 255, 99])))) == ["ab", "c"]
    assert read(write(tmp_path / "a.npy", saved(np.save, np.uint8([[97, 98], [99, 100]])))) == ["ab", "cd"]
    assert "not token ids" in refusal(write(tmp_path / "a.npy", saved(np.save, np.array([97, -100]))))
    assert "data.format=bin" in refusal(write(tmp_path / "a.npy", b"a\0b\0" * 9))


def test_a_token_file_must_hold_what_its_header_says(tmp_path):
    header = np.pad(np.array([20240520, 1, 3000], "<i4"), (0, 253)).tobytes()
    assert "cut short: its header says 3,000 tokens, and it holds 1,000" in refusal(
        write(tmp_path / "a.bin", header + b"a\0" * 1000)
    )


def test_a_clone_gives_its_data_without_its_card(tmp_path):
    write(tmp_path / "records/README.md", "# Stories")
    write(tmp_path / "records/data/a.jsonl", json_lines(["one"]))
    write(tmp_path / "plain/README.md", CARD)
    write(tmp_path / "plain/a.txt", "one")
    assert read(tmp_path / "records") == read(tmp_path / "plain") == ["one"]
    write(tmp_path / "records/notes.txt", "mine")
    assert f"a glob such as '{tmp_path}/records/**/*.jsonl'" in refusal(tmp_path / "records")
    assert read(tmp_path / "records/**/*.jsonl") == ["one"]


@pytest.mark.parametrize("name", ["a.txt", "a.parquet", "a.jsonl.gz", "a.bin"])
def test_a_pointer_is_refused_as_one(tmp_path, name):
    write(tmp_path / name, "version https://git-lfs.github.com/spec/v1\noid sha256:0a\nsize 12\n")
    assert "is a Git LFS pointer" in refusal(tmp_path)


def test_a_separators_line_parts_a_text_file(tmp_path):
    path = write(tmp_path / "a.txt", "one\r\n<|endoftext|>\r\ntwo <|endoftext|>\n***\n3\n<|endoftext|>")
    assert read(path) == ["one", "two <|endoftext|>\n***\n3"]
    assert read(path, separator="***") == ["one\n<|endoftext|>\ntwo <|endoftext|>", "3\n<|endoftext|>"]
    assert len(read(path, separator="none")) == 1


@settings(max_examples=300, derandomize=True, deadline=None, database=None)
@given(st.lists(st.text("a*\n", max_size=6)))
def test_separating_does_not_depend_on_the_chunks(chunks):
    expected = [[]]
    found = {}
    for line in "".join(chunks).split("\n"):
        expected.append([]) if line == "**" else expected[-1].append(line)
    for number, text in readers._separated(iter(chunks), "**"):
        found[number] = found.get(number, "") + text
    assert list(filter(None, found.values())) == list(filter(None, map("\n".join, expected)))


def test_one_file_in_another_encoding_is_to_be_converted(tmp_path):
    write(tmp_path / "a.txt", "café")
    path = write(tmp_path / "b.txt", "café".encode("cp1252"))
    assert refusal(tmp_path) == f"{path}, line 1: not utf-8 text; convert it to utf-8, or leave it out with a glob"


@pytest.mark.parametrize("suffix, compress", [("bz2", bz2.compress), ("xz", lzma.compress), ("zst", zstd.compress)])
def test_every_stream_is_read_or_the_file_is_refused(tmp_path, suffix, compress):
    one = compress(prose(300).encode())
    path = tmp_path / f"a.txt.{suffix}"
    assert read(write(path, one + bytes(8) + one + bytes(4))) == [prose(300) * 2]
    assert "can't be read" in refusal(write(path, one + b"?" + one[1:]))


def test_zstd_with_the_longest_window(tmp_path):
    compressor = zstd.ZstdCompressor(options={zstd.CompressionParameter.window_log: 31})
    assert read(write(tmp_path / "a.txt.zst", compressor.compress(b"one") + compressor.flush())) == ["one"]


def test_a_dangling_link_is_refused_and_a_loop_is_read_once(tmp_path):
    write(tmp_path / "a.txt", "one")
    (tmp_path / "loop").symlink_to(tmp_path)
    assert read(tmp_path) == ["one"]
    (tmp_path / "b.txt").symlink_to(tmp_path / "gone")
    assert all("b.txt is a link to nothing" in refusal(source) for source in (tmp_path, tmp_path / "*.txt"))


@pytest.mark.parametrize("pattern", ["{a,b}.txt", "[ab]*.txt"])
def test_globs_as_a_shell_has_them(tmp_path, pattern):
    for name in "abc":
        write(tmp_path / f"{name}.txt", name)
    assert sorted(read(tmp_path / pattern)) == ["a", "b"]


@pytest.mark.parametrize("source", ["", "**/*"])
def test_what_jaxattn_wrote_is_never_corpus(tmp_path, source):
    write(tmp_path / "a.txt", "one")
    of_a_run = "run.json", "config.yaml", "metrics.jsonl", "checkpoints/4/weights/d/0a", "tensorboard/events"
    for name in (f"{run}/{file}" for run in (".", "runs/a", "runs/b/full") for file in of_a_run):
        write(tmp_path / name, b"\0")
    for name in ("results.json", "report.html", "results.csv", "full/mixers.json"):
        write(tmp_path / "runs/b" / name, b"\0")
    assert read(tmp_path / source) == ["one"]


def test_the_default_cache_is_the_users_alone(tmp_path, cache):
    cache.mkdir(0o755)
    read(write(tmp_path / "a.txt", "secret"))
    assert stat.S_IMODE(cache.stat().st_mode) == 0o700
