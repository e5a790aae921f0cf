"""A digest of a checkpoint's weights changes with them, and with nothing else."""

import contextlib
import shutil

import jax
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from safetensors.numpy import load_file, save_file

from jaxattn.checkpoints.arrays import Checkpoints, CheckpointWriter, Damaged
from jaxattn.checkpoints.hugging_face.checkpoint import Pretrained
from jaxattn.errors import InputError
from tests.checkpoints.test_hugging_face import FIXTURES, altered

LAST_SHARD = "model-00003-of-00003.safetensors"
WEIGHTS = {"embedding": np.random.default_rng(0).normal(size=(4, 6)).astype(np.float32), "scale": np.ones(6, "float32")}


@pytest.mark.parametrize("family", ["llama", "mistral"], ids=["one file", "shards"])
def test_a_published_models_digest_ignores_its_place_and_its_other_files(family, tmp_path):
    copy = altered(tmp_path, family, max_position_embeddings=7).rename(tmp_path / "renamed")
    (copy / "expected.safetensors").unlink()
    expected = Pretrained(FIXTURES / family).weights_digest()
    assert Pretrained(copy).weights_digest() == expected
    assert Pretrained(copy / "config.json").weights_digest() == expected


@pytest.mark.parametrize(("family", "file"), [("llama", "model.safetensors"), ("mistral", LAST_SHARD)])
def test_a_published_models_digest_changes_with_one_weight(family, file, tmp_path):
    copy = altered(tmp_path, family)
    tensors = load_file(copy / file)
    save_file(tensors, copy / file)
    before = Pretrained(copy).weights_digest()
    tensors[min(tensors)].flat[-1] += 1
    save_file(tensors, copy / file)
    assert Pretrained(copy).weights_digest() != before


def test_a_published_model_that_lacks_a_shard_has_no_digest(tmp_path):
    copy = altered(tmp_path, "mistral")
    (copy / LAST_SHARD).unlink()
    with pytest.raises(InputError, match=f"mistral: it has no {LAST_SHARD}"):
        Pretrained(copy).weights_digest()


def saved(folder, step, **trees):
    with contextlib.closing(CheckpointWriter(folder, keep=2)) as writer:
        writer.tidy()
        writer.save(step, **trees)
    return Checkpoints(folder)


def test_a_runs_digest_depends_on_its_weights_alone(tmp_path):
    digest = saved(tmp_path / "first", 1, weights=WEIGHTS).weights_digest(1)

    sharded = jax.device_put(WEIGHTS, NamedSharding(Mesh(jax.devices(), "data"), PartitionSpec("data")))
    assert len(sharded["embedding"].devices()) > 1
    assert saved(tmp_path / "second", 5, weights=sharded, optimizer={"moment": np.ones(3)}).weights_digest(5) == digest

    both = saved(tmp_path / "first", 2, weights=WEIGHTS | {"scale": WEIGHTS["scale"] + 0.1})
    assert both.weights_digest(2) != digest
    assert both.weights_digest(1) == digest


def test_a_runs_digest_reads_no_array(tmp_path):
    checkpoints = saved(tmp_path, 1, weights=WEIGHTS)
    digest = checkpoints.weights_digest(1)
    shutil.rmtree(tmp_path / "1" / "weights")
    assert checkpoints.weights_digest(1) == digest


@pytest.mark.parametrize("content", [None, "{", "[]", '{"optimizer": [1]}'])
def test_checksums_that_cannot_be_read_give_no_digest(content, tmp_path):
    (tmp_path / "1" / "checksums").mkdir(parents=True)
    if content is not None:
        (tmp_path / "1" / "checksums" / "metadata").write_text(content)
    with pytest.raises(Damaged, match="1 is damaged"):
        Checkpoints(tmp_path).weights_digest(1)
