"""A cache stands in for a source's files only where they are surely the ones that were prepared."""

import shutil
from pathlib import Path

import pytest

from jaxattn.data import reading, sources
from jaxattn.data.corpus import load_corpus
from jaxattn.errors import InputError
from tests.data.test_sources import refusal
from tests.data.texts import config_of, corpus_of, prose, read, write


@pytest.fixture
def enter(tmp_path, monkeypatch):
    def enter(project):
        (tmp_path / project).mkdir(exist_ok=True)
        monkeypatch.chdir(tmp_path / project)

    return enter


@pytest.fixture
def on_another_machine(tmp_path, cache, monkeypatch):
    def move():
        shutil.copytree(cache, tmp_path / "other cache/jaxattn")
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "other cache"))

    return move


def prepare(source="data", seed=0, **settings):
    for number, split in enumerate(("train", "valid", "test")):
        write(Path(f"data/{split}.txt"), prose(100, 3 * seed + number))
    config = config_of(source, **settings)
    sources.note_as_prepared(config)
    return load_corpus(config).digests


@pytest.mark.parametrize("source", ["data", "data/*.txt", "data/train.txt"])
@pytest.mark.parametrize("shared_folder", [False, True])
def test_another_project_does_not_get_the_text(enter, tmp_path, source, shared_folder):
    settings = {"cache_dir": tmp_path / "shared"} if shared_folder else {}
    enter("first")
    digests = prepare(source, **settings)
    shutil.rmtree("data")
    assert corpus_of(source, **settings).digests == digests

    enter("second")
    assert refusal(source, **settings).startswith(f"data.source {source!r}")
    Path("data").mkdir()
    assert refusal(source, **settings).startswith(f"data.source {source!r}")


@pytest.mark.parametrize("source", ["data", "data/*.txt"])
def test_a_copy_serves_the_first_project_that_lacks_the_files(enter, on_another_machine, source):
    enter("first")
    digests = prepare(source)
    on_another_machine()
    enter("empty")
    Path("data").mkdir()
    assert "holds no files" in refusal(source)
    enter("clone")
    assert corpus_of(source).digests == corpus_of(source).digests == digests
    enter("unrelated")
    assert refusal(source).startswith(f"data.source {source!r}")


def test_a_copy_does_not_choose_between_two_projects(enter, on_another_machine):
    for seed, project in enumerate(("first", "second")):
        enter(project)
        prepare(seed=seed)
    on_another_machine()
    enter("clone")
    assert "does not exist" in refusal("data")


def test_what_the_cache_remembers_of_a_file_is_not_used_once_it_is_read_otherwise(enter, monkeypatch):
    monkeypatch.setattr(sources, "_LEAST_BYTES_TO_KEEP", 0)
    monkeypatch.setattr(sources, "_LEAST_SECONDS_TO_KEEP", -1)
    enter("first")
    write(Path("a.json"), '{"text": ["one", "two"]}')
    with monkeypatch.context() as earlier_release:
        earlier_release.setattr(reading, "READING_VERSION", reading.READING_VERSION - 1)
        earlier_release.setattr("jaxattn.data.readers.records_in", lambda value, *_, **__: [value])
        assert read("a.json") == ["one\ntwo"]
        sources.note_as_prepared(config_of("a.json"))
    assert read("a.json") == ["one", "two"]
    Path("a.json").unlink()
    with pytest.raises(InputError, match="does not exist"):
        read("a.json")
