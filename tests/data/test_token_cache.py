import errno
import logging
import os
import signal
import subprocess
import sys
import tracemalloc

import numpy as np
import pytest

from jaxattn.data import readers, sources, token_cache
from jaxattn.data.tokenizer import Tokenizer
from jaxattn.errors import InputError
from jaxattn.runtime import terminal
from tests.data.texts import config_of, json_lines, prose, read, stream_of, write

# Says when it has begun to write, and goes on when its input is closed.
WRITER = """
import sys
from jaxattn.data.tokenizer import Tokenizer
from tests.data.texts import read

def encode(self, texts, encode=Tokenizer.records):
    print("writing", flush=True)
    sys.stdin.read()
    return encode(self, texts)

Tokenizer.records = encode
print("starting", flush=True)
print(read(sys.argv[1]))
"""


def writer(path, request):
    command = [sys.executable, "-c", WRITER, path]
    process = subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, cwd=request.config.rootpath
    )
    request.addfinalizer(process.kill)
    assert process.stdout.readline() == "starting\n"
    return process


def forbidden(*_):
    raise AssertionError("this was done before")


def test_the_same_text_is_tokenised_once_whatever_its_name(tmp_path, monkeypatch):
    first = stream_of(write(tmp_path / "a.txt", "one\ntwo"))
    monkeypatch.setattr(Tokenizer, "records", forbidden)
    again = stream_of(write(tmp_path / "elsewhere/b.md", "one\r\ntwo").parent)
    assert isinstance(again.tokens, np.memmap)
    assert (again.digest, again.tokens.filename) == (first.digest, first.tokens.filename)


def test_other_text_boundaries_or_tokenizers_have_other_digests(tmp_path):
    texts = [["one", "two"], ["one", "twO"], ["on", "etwo"], ["two", "one"]]
    digests = [stream_of(write(tmp_path / "a.jsonl", json_lines(each))).digest for each in texts]
    assert len({*digests, stream_of(tmp_path / "a.jsonl", tokenizer="bpe:320").digest}) == 5


def test_a_large_file_is_read_again_only_if_it_or_the_settings_changed(tmp_path, monkeypatch):
    monkeypatch.setattr(sources, "_LEAST_BYTES_TO_KEEP", 0)
    monkeypatch.setattr(sources, "_LEAST_SECONDS_TO_KEEP", -1)
    path = write(tmp_path / "a.jsonl", '{"text": "one", "body": "two"}')
    assert (read(path), read(path, text_field="body")) == (["one"], ["two"])
    with monkeypatch.context() as patch:
        patch.setattr(sources, "file_documents", forbidden)
        assert read(path) == ["one"]

    before = path.stat()
    while path.stat().st_ctime_ns == before.st_ctime_ns:
        write(path, '{"text": "ONE", "body": "two"}')
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert read(path) == ["ONE"]


def test_a_file_that_changes_meanwhile_is_not_cached(tmp_path):
    path = write(tmp_path / "a.txt", "one")
    parts = sources.find_parts("data.source", str(path), config_of(path))
    write(path, "one more")
    with pytest.raises(InputError, match="changed while it was being read"):
        token_cache.tokenised("data.source", parts, Tokenizer(), config_of(path))
    assert read(write(path, "one")) == ["one"]


@pytest.mark.slow
def test_two_processes_at_once_tokenise_once(tmp_path, request):
    path = write(tmp_path / "a.txt", "one")
    first = writer(path, request)
    assert first.stdout.readline() == "writing\n"
    second = writer(path, request)
    assert [process.communicate()[0] for process in (first, second)] == ["['one']\n"] * 2


@pytest.mark.slow
def test_a_killed_writer_leaves_nothing_that_is_taken_for_whole(tmp_path, cache, request):
    path = write(tmp_path / "a.txt", "one")
    with writer(path, request) as process:
        assert process.stdout.readline() == "writing\n"
        process.send_signal(signal.SIGKILL)
    assert list(cache.rglob("*.partial"))
    assert read(path) == ["one"]
    assert not list(cache.rglob("*.partial"))


def test_a_full_disk_names_the_remedy_and_leaves_no_part(tmp_path, cache, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match=r"No space left on device; data\.cache_dir moves the cache"):
        read(write(tmp_path / "a.txt", "one"))
    assert not list(cache.rglob("tokens"))


def zero(path):
    path.write_bytes(bytes(path.stat().st_size))


@pytest.mark.parametrize("name", ["tokens", "starts", ".sizes"])
@pytest.mark.parametrize("damage", [os.unlink, lambda path: os.truncate(path, 2), zero])
def test_a_damaged_entry_is_made_again(tmp_path, cache, name, damage):
    path = write(tmp_path / "a.txt", "one")
    read(path)
    damage(next(cache.rglob(name)))
    assert read(path) == ["one"]


def test_many_batches_keep_their_order_and_report_progress(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(token_cache, "_PIECES_AT_ONCE", 4)
    monkeypatch.setattr(terminal, "_SECONDS", 0)
    monkeypatch.setattr(logging.getLogger("jaxattn"), "propagate", True)
    texts = [f"text {number:03}" for number in range(100)]
    with caplog.at_level(logging.INFO, "jaxattn"):
        assert read(write(tmp_path / "a.jsonl", json_lines(texts))) == texts
    assert {"Reading data.source: 800", "Tokenising data.source: 48%"} <= set(caplog.messages)


@pytest.mark.parametrize(
    ("name", "unit"),
    [("one-line.txt", "word "), ("no-spaces.txt", "x"), ("a.jsonl", json_lines([prose(300)])), ("a.bin", "a\0")],
    ids=lambda value: value[:13],
)
def test_memory_does_not_grow_with_the_file(tmp_path, monkeypatch, name, unit):
    monkeypatch.setattr(readers, "_CHUNK", 1 << 15)
    monkeypatch.setattr(token_cache, "_CHARACTERS_AT_ONCE", 1 << 15)
    path = write(tmp_path / name, unit * ((4 << 20) // len(unit)))
    tracemalloc.start()
    try:
        stream_of(path)
        assert tracemalloc.get_traced_memory()[1] < 1 << 20
    finally:
        tracemalloc.stop()
