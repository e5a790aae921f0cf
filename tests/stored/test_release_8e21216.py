"""What release 8e21216 computed and stored. A layer whose maths changes raises its `revision`, and leaves this file."""

import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest

import jaxattn
from jaxattn.cli import main
from jaxattn.config.model import ModelConfig
from jaxattn.config.presets import dotted
from jaxattn.layers.mixer import MIXERS
from jaxattn.model.cost import cost
from tests.models import random_model, random_tokens, relative_error
from tests.training.tiny import losses_of

STORED = Path(__file__).with_name("release-8e21216")
LAYERS = json.loads((STORED / "layers.json").read_text())


@pytest.fixture
def copy(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(STORED, tmp_path / "copy"))
    shutil.copy(STORED.with_name("format-1") / "text.jsonl", ".")


def command(*arguments):
    with pytest.raises(SystemExit) as end:
        main(arguments)
    assert end.value.code == 0


@pytest.mark.parametrize(
    "kind", [kind if kind in ("window", "mamba2") else pytest.param(kind, marks=pytest.mark.slow) for kind in LAYERS]
)
def test_each_kind_has_its_config_keys_weights_cost_and_logits(kind):
    stored = LAYERS[kind]
    config = ModelConfig.parse(stored["config"])
    model = random_model(config)
    assert dict(dotted(config.model_dump())).items() >= dict(dotted(stored["config"])).items()
    assert list(model.weights()) == stored["weights"]
    found = cost(model, 50, 0.25)._asdict()
    # That release charged an indexer a backward pass to its detached input.
    found["train_flops_per_token"] += sum(each.indexer.detached_flops for each in model.mixers if each.auxiliary)
    assert found == pytest.approx(stored["cost"], rel=1e-12)
    logits = model(random_tokens(1, 20), np.array([[0] * 5 + [1] * 15]))
    assert relative_error(np.asarray(logits)[0, :, 0], stored["logits"]) < 1e-5


@pytest.mark.slow
@pytest.mark.parametrize("name", ["softmax", "recurrent"])
def test_a_run_from_a_seed_has_its_losses(name, copy):
    command("train", f"{name}.yaml", "--out", "run")
    np.testing.assert_allclose(losses_of(Path("run")), json.loads(Path("losses.json").read_text())[name], rtol=1e-5)


FIRST_RECIPE = "train.optimizer=adamw", "model.canon_taps=0", "model.decay_init=mamba", "train.far_context=none"


def test_with_its_recipe_an_ablation_is_trained_again_only_when_a_revision_is_raised(copy, capsys, monkeypatch):
    command("ablate", "ablation.yaml", "--out", "ablation", *FIRST_RECIPE)
    results = json.loads(Path("ablation/results.json").read_text())
    (run,) = results["runs"]
    assert run["seconds"] == json.loads((STORED / "ablation/window/result.json").read_text())["seconds"]
    assert not results["warnings"] and Path("ablation/study.json").exists()
    monkeypatch.setattr(MIXERS["window"], "revision", 2)
    command("ablate", "ablation.yaml", "--out", "ablation", *FIRST_RECIPE, "--dry-run")
    assert "redo: the source of window changed" in capsys.readouterr().out


def test_the_same_command_finishes_an_ablations_started_runs_from_their_own_configs(copy, capsys):
    Path("ablation/window/result.json").unlink()
    command("ablate", "ablation.yaml", "--out", "ablation", "--dry-run")
    assert "1 of 1 runs to do" in capsys.readouterr().out
    command("ablate", "ablation.yaml", "--out", "ablation")
    results = json.loads(Path("ablation/results.json").read_text())
    (run,) = results["runs"]
    assert run["loss"] == pytest.approx(json.loads((STORED / "ablation/window/result.json").read_text())["loss"], 1e-5)
    assert "began under an earlier recipe" in results["warnings"][0]
    assert not Path("ablation/superseded").exists()


def test_a_plugins_run_opens_once_the_plugin_is_upgraded(copy, monkeypatch):
    page = (Path(__file__).parents[2] / "docs/adding-a-mixer.md").read_text()
    exec(re.findall(r"```python\n(.*?)```", page, re.DOTALL)[0], {"__name__": "upgraded"})
    monkeypatch.setitem(MIXERS, "moving-average", MIXERS.pop("moving-average"))  # so that it is taken out afterwards
    logits = np.asarray(jaxattn.load("plugin-run")([list(b"the cat")]))[0, -1, :16]
    np.testing.assert_allclose(logits, json.loads(Path("plugin-logits.json").read_text()), atol=1e-5)
