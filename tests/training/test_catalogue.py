"""Every kind of layer learns real text, which is Python's own source, and learns alike on one device and on eight.

One model has a layer of each kind. Any layer's fault reaches its loss, and every layer's gradient is in its norms.
"""

import chex
import jax
import pytest

from jaxattn.checkpoints.run_folder import RunFolder
from jaxattn.config import presets
from jaxattn.config.data import STANDARD_LIBRARY
from jaxattn.config.mixers import owner_names
from jaxattn.data.corpus import unigram_bits_per_byte
from jaxattn.training.metrics import read_metrics
from tests.models import KINDS
from tests.training.tiny import assert_same_curve, finish

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1200)]

REAL_TEXT = f"data.source={STANDARD_LIBRARY}", "data.held_out=0.02", "train.eval_tokens=4096", "train.evaluations=1"
# The models begin to use context at about step 100, sooner or later by the seed, the CPU's rounding and Python's
# version. By step 300 they are 0.7 to 1.1 bits a byte below the unigram entropy.
LEARNING = *REAL_TEXT, "train.steps=300", "train.learning_rate=0.01", "train.checkpoint_every=1000"
# The indexers choose every token, since rounding can flip a close choice, and two curves then part.
EVERY_KIND = f"model.depth={len(KINDS)}", "train.batch=16", "model.top_k=16", "train.dense_fraction=0"


@pytest.fixture(scope="module")
def architecture(tmp_path_factory):
    """A config with each kind as a preset has it."""
    mixers = {}
    for name in presets.preset_names("architecture"):
        of_preset = presets.preset("architecture", name)["mixers"].values()
        mixers |= {mixer["kind"]: mixer for mixer in of_preset if not owner_names(mixer)}
    mixers["mla-window"] = {"kind": "mla-window"}  # no preset has it
    assert sorted(mixers) == KINDS
    path = tmp_path_factory.mktemp("config") / "all.yaml"
    path.write_text(presets.to_yaml({"mixers": mixers, "pattern": list(mixers)}))
    return str(path)


@pytest.fixture(scope="module")
def on_one_device(tiny, architecture, tmp_path_factory):
    """A trainer that has run. While it lives, others of its shape compile nothing."""
    out = tmp_path_factory.mktemp("one")
    trainer = tiny.trainer(out, *EVERY_KIND, "train.steps=4", architecture=architecture, devices=1)
    trainer.run()
    return trainer


def assert_learns(trainer):
    result = trainer.run()
    first, *_, last = read_metrics(trainer.folder.path)
    assert last["loss"] < 0.6 * first["loss"]
    assert result["bits_per_byte"] < unigram_bits_per_byte(trainer.corpus.test) - 0.3


def test_the_loss_falls_below_the_unigram_entropy(tiny, architecture, on_one_device, tmp_path):
    assert_learns(tiny.trainer(tmp_path, *EVERY_KIND, *LEARNING, architecture=architecture, devices=1))


def test_it_falls_as_far_when_indexers_warm_up_and_then_choose_few_tokens(tiny, tmp_path):
    layers = "model.depth=2", "mixers.latent.kind=mla-dsa", "pattern=[sparse, latent]"
    assert_learns(tiny.trainer(tmp_path, *layers, "train.batch=16", *LEARNING, architecture="dsa", devices=1))


def test_eight_devices_give_the_curve_of_one(tiny, architecture, on_one_device, tmp_path):
    settings = *EVERY_KIND, "train.steps=4", "train.shard_weights=true"
    finish(tiny.start(tmp_path, *settings, architecture=architecture, devices=8), timeout=900)
    assert RunFolder(tmp_path).record().devices == "8 x cpu"
    assert_same_curve(tmp_path, on_one_device.folder.path)
    weights = [
        jax.device_get(folder.load_model()[0].weights()) for folder in (RunFolder(tmp_path), on_one_device.folder)
    ]
    chex.assert_trees_all_close(*weights, atol=1e-3)  # a tenth of one update
