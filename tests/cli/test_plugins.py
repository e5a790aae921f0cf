"""Runs the page on adding a mixer as its reader would."""

import json
import re
import sys
from pathlib import Path

import pytest

from jaxattn.cli import main
from jaxattn.layers.mixer import MIXERS
from tests.training.tiny import Tiny

PAGE = (Path(__file__).parents[2] / "docs/adding-a-mixer.md").read_text()
MIXER, CHECK, ABLATION, COMMAND = re.findall(r"```\w+\n(.*?)```", PAGE, re.DOTALL)[:4]


@pytest.fixture(autouse=True)
def readers_folder(tmp_path, monkeypatch):
    (tmp_path / "moving_average.py").write_text(MIXER)
    (tmp_path / "mine.yaml").write_text(ABLATION)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [path for path in sys.path if path])
    yield
    sys.modules.pop("moving_average", None)
    MIXERS.pop("moving-average", None)


def status(*arguments):
    with pytest.raises(SystemExit) as end:
        main(arguments)
    return end.value.code


def test_the_pages_mixer_is_short_and_conforms(tmp_path):
    assert len((MIXER + CHECK).splitlines()) < 60
    sys.path.append(str(tmp_path))
    exec(CHECK, {})


@pytest.mark.slow
def test_the_pages_comparison_runs_and_only_the_option_imports(tmp_path, capsys):
    _, *arguments = COMMAND.split()
    overrides = [*Tiny(tmp_path).overrides("train.flops=2e7"), "arms=[average]"]
    assert status(*arguments[:2], *overrides) == 2
    assert "--plugin" in capsys.readouterr().err
    assert "moving_average" not in sys.modules

    assert status(*arguments, *overrides) == 0
    (run,) = json.loads((tmp_path / "runs/mine/results.json").read_text())["runs"]
    assert run["name"] == "average"
    assert run["bits_per_byte"] < 8


def test_a_plugin_may_be_a_file(tmp_path, capsys):
    (tmp_path / "elsewhere").mkdir()
    path = (tmp_path / "moving_average.py").rename(tmp_path / "elsewhere/moving_average.py")
    assert status("cost", "full", "mixers.global.kind=moving-average", "--json", "--plugin", str(path)) == 0
    assert json.loads(capsys.readouterr().out)["cache_bytes"] == 6 * 4 * 64


@pytest.mark.parametrize(
    ("plugin", "message"),
    [
        ("moving_avrage.py", "the nearest is 'moving_average.py'"),
        ("no_such.module", "is neither a .py file nor a module"),
        ("json.py", "has the name of another module"),
    ],
)
def test_a_wrong_plugin_gets_one_line(tmp_path, capsys, plugin, message):
    (tmp_path / "json.py").touch()
    assert status("cost", "full", "--plugin", plugin) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
