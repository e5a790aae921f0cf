"""Our figures and tables replace our own, and never the user's."""

import shutil

import pytest
from matplotlib.figure import Figure

import jaxattn
from jaxattn.errors import InputError
from jaxattn.evaluation import plots
from jaxattn.evaluation.figure_folder import write_files
from jaxattn.runtime.short_paths import without_absolute_paths


def texts(folder):
    return {path.name: path.read_text() for path in folder.glob("[!.]*") if path.is_file()}


def test_only_this_commands_unedited_files_go(tmp_path):
    (tmp_path / "table.tex").write_text("mine")
    write_files({"score.svg": b"1"}, tmp_path, "eval")
    write_files(dict.fromkeys(["table.tex", "stale.svg", "edited.svg"], b"1"), tmp_path, "report")
    (tmp_path / "edited.svg").write_text("edited")
    shutil.copy(tmp_path / "stale.svg", tmp_path / "copy.svg")
    write_files({"table.tex": b"2"}, tmp_path, "report")
    kept = {"table.tex": "mine", "edited.svg": "edited", "copy.svg": "1", "score.svg": "1"}
    assert texts(tmp_path) == kept | {"table.jaxattn.tex": "2"}


def test_figures_from_before_the_listing_are_replaced_but_not_the_users_own_plots(tmp_path):
    plots.save(dict.fromkeys(["loss-against-time", "2-loss-against-flops"], Figure()), tmp_path, "report")
    (tmp_path / ".jaxattn.json").unlink()
    for name in ("loss-against-size.svg", "loss-against-size.pdf"):
        Figure().savefig(tmp_path / name)
    write_files({"loss-against-time.svg": b"new"}, tmp_path, "report")
    left = {path.name for path in tmp_path.glob("*.???")}
    assert left == {"loss-against-time.svg", "loss-against-size.svg", "loss-against-size.pdf"}
    assert (tmp_path / "loss-against-time.svg").read_text() == "new"
    assert len(list((tmp_path / "superseded").iterdir())) == 4


def test_a_file_in_the_folders_place_is_refused_before_any_model_is_read(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(InputError, match="is a file, so figures can't go"):
        jaxattn.compare(["no", "models"], out=tmp_path / "file/figures")


def test_only_absolute_paths_are_shortened():
    same = ["bits/byte", "a / b", "books/*.txt", "gs://bucket/run", "Qwen/Qwen3-0.6B", "**/x", "../text", 3, None]
    assert without_absolute_paths(same) == same
    text = "full (source=/a/b/text) is not '/a/c/text'; see /a/c/text."
    assert without_absolute_paths(text) == "full (source=.../b/text) is not '.../c/text'; see .../c/text."
