"""Against real ArrayRecord data sets, which tensorflow-datasets builds here from a list."""

import shutil
import sys
from pathlib import Path

import pyarrow.parquet
import pytest
from tensorboardX.record_writer import RecordWriter

from jaxattn.data.sources import absolute
from jaxattn.errors import InputError
from tests.data.texts import TEXTS, corpus_of, documents, read, stream_of

pytest.importorskip("array_record", reason="tensorflow-datasets installs it on Linux alone")

TRAIN = [*TEXTS, *(f"document {number}" for number in range(300))]


def prepare(root, train, form="array_record"):
    import tensorflow_datasets as tfds

    class Notes(tfds.core.GeneratorBasedBuilder, skip_registration=True):
        VERSION = tfds.core.Version("1.0.0")

        def _info(self):
            features = tfds.features.FeaturesDict({"text": tfds.features.Text(), "title": tfds.features.Text()})
            return tfds.core.DatasetInfo(builder=self, features=features)

        def _split_generators(self, dl_manager):
            return {"train": self._generate_examples(train), "validation": self._generate_examples(["held", "out"])}

        def _generate_examples(self, texts):
            return ((number, {"text": text, "title": text.upper()}) for number, text in enumerate(texts))

    builder = Notes(data_dir=root, file_format=form)
    builder.download_and_prepare(download_config=tfds.download.DownloadConfig(try_download_gcs=False, num_shards=2))
    return Path(builder.data_dir)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return prepare(tmp_path_factory.mktemp("me@home é"), TRAIN)


@pytest.fixture(autouse=True)
def data_dir(folder, monkeypatch):
    monkeypatch.setenv("TFDS_DATA_DIR", str(folder.parent.parent))


@pytest.mark.parametrize("source", ["{}", "tfds:{}", "tfds:{}@train", "tfds:notes", "tfds:notes:1.0.0@train"])
def test_by_folder_or_name(folder, source):
    assert sorted(read(source.format(folder))) == sorted(TRAIN)


def test_splits_slices_and_fields(folder):
    corpus = corpus_of(
        "tfds:notes@train[:10]", validation="tfds:notes@validation", test="tfds:notes@validation", text_field="title"
    )
    assert sorted(documents(corpus.test)) == ["HELD", "OUT"]
    assert documents(corpus.train) == [text.upper() for text in read(folder)[:10]]


def test_a_slice_of_the_training_split_is_not_held_out():
    with pytest.raises(InputError, match=r"every document of data\.validation repeats one in data\.source"):
        corpus_of("tfds:notes", validation="tfds:notes@train[:10%]")


def test_the_digest_follows_the_text_and_not_the_description(folder, tmp_path):
    other = prepare(tmp_path / "other", [text.replace("document", "tnemucod") for text in TRAIN])
    moved = shutil.copytree(folder, tmp_path / "moved")
    assert stream_of(other).digest != stream_of(folder).digest == stream_of(moved).digest


def test_a_relative_folder_is_stored_with_its_split(folder, monkeypatch):
    monkeypatch.chdir(folder.parent)
    assert absolute("tfds:1.0.0@train[:5%]") == f"tfds:{folder}@train[:5%]"
    assert absolute("tfds:notes@train") == "tfds:notes@train"


@pytest.mark.parametrize(
    ("source", "settings", "message"),
    [
        ("tfds:nothing", {}, r"no prepared data set 'nothing'.*jaxattn\[tensorflow\].*apache-beam"),
        ("tfds:/no/such/folder", {}, "no prepared data set"),
        ("tfds:notes@valid", {}, "unknown split of notes 'valid'; did you mean 'validation'"),
        ("tfds:notes@train[x]", {}, r"can't read 'train\[x\]'"),
        ("tfds:notes", {"text_field": "body"}, r"record 0: no text in 'body'; set data.text_field \(.*title"),
        ("{}", {}, r"name its own folder, '.*1\.0\.0'"),
        ("tfds:{}", {}, "has no dataset_info.json"),
    ],
)
def test_mistakes_get_one_line(folder, source, settings, message):
    with pytest.raises(InputError, match=message) as error:
        read(source.format(folder.parent), **settings)
    assert "\n" not in str(error.value)


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("dataset_info.json", lambda data: data.replace(b'"array_record"', b'"riegeli"'), "is in riegeli files"),
        ("dataset_info.json", lambda data: data[:50], "can't read"),
        ("notes-train.array_record-00001-of-00002", lambda data: data[:100], "can't be read"),
    ],
)
def test_files_that_cannot_be_read(folder, tmp_path, name, change, message):
    path = shutil.copytree(folder, tmp_path / "copy") / name
    path.write_bytes(change(path.read_bytes()))
    with pytest.raises(InputError, match=message):
        read(path.parent)


def as_tfrecord(folder):
    """Only TensorFlow prepares these, but TensorBoard's logs have the same frames."""
    for path in list(folder.glob("*.parquet-*")):
        writer = RecordWriter(str(path).replace(".parquet-", ".tfrecord-"))
        for data in pyarrow.parquet.read_table(path).column(0).to_pylist():
            writer.write(data)
        writer.close()
        path.unlink()
    (folder / "dataset_info.json").write_text(
        (folder / "dataset_info.json").read_text().replace('"parquet"', '"tfrecord"')
    )


@pytest.mark.parametrize("form", ["array_record", "parquet", "tfrecord"])
def test_a_split_means_what_it_does_in_tensorflow_datasets(tmp_path, form):
    import tensorflow_datasets as tfds

    texts = TRAIN[:150]  # TFDS's writer of Parquet loses records after a shard's first 100
    own = prepare(tmp_path / "own", texts, form.replace("tfrecord", "parquet"))
    folder = prepare(tmp_path / "other", texts)
    if form == "tfrecord":
        as_tfrecord(own)
    for split in ("all", "train+validation", "train[60:90]", "train[-10%:]+validation[:1]"):
        expected = [record["text"].decode() for record in tfds.builder_from_directory(folder).as_data_source(split)]
        assert read(f"{own}@{split}") == expected


@pytest.mark.parametrize("form", ["array_record", "parquet", "tfrecord"])
def test_a_record_must_pass_its_checksum(tmp_path, form):
    folder = prepare(tmp_path, TRAIN[:20], form.replace("tfrecord", "parquet"))
    if form == "tfrecord":
        as_tfrecord(folder)
    shard = next(folder.glob("*-train.*"))
    if form == "parquet":
        options = {"compression": "none", "write_statistics": False, "write_page_checksum": True}
        pyarrow.parquet.write_table(pyarrow.parquet.read_table(shard), shard, **options)
    assert len(read(folder)) == 20
    data = shard.read_bytes()
    assert b"ocum" in data
    shard.write_bytes(data.replace(b"ocum", b"ocun", 1))
    with pytest.raises(InputError, match=r"can't be read: .*(checksum|hash)"):
        read(folder)


def test_without_array_record_there_is_one_line_with_the_remedy(monkeypatch):
    monkeypatch.setitem(sys.modules, "array_record.python.array_record_module", None)
    with pytest.raises(InputError, match=r"needs the package array_record.*file_format='parquet'$"):
        read("tfds:notes")
