"""An export fills its folder or leaves nothing."""

import resource
import shutil
import signal
import stat

import pytest

import jaxattn
from jaxattn.checkpoints import exporting
from jaxattn.checkpoints.loading import Source
from jaxattn.errors import InputError, RunError
from jaxattn.runtime.new_folder import UNFINISHED, filling
from tests.checkpoints.test_hugging_face import FIXTURES

FILES = {"config.json", "model.safetensors"}


@pytest.fixture(scope="module")
def model():
    return jaxattn.load(FIXTURES / "llama")


def names(folder):
    return {path.name for path in folder.iterdir()}


def test_a_private_folder_behind_a_link_is_filled_and_stays_private(model, tmp_path):
    (private := tmp_path / "private").mkdir(0o700)
    (tmp_path / "link").symlink_to(private)
    inode = private.stat().st_ino
    jaxattn.export(model, tmp_path / "link")
    assert names(private) >= FILES and UNFINISHED not in names(private) and names(tmp_path) == {"link", "private"}
    assert (private.stat().st_ino, stat.S_IMODE(private.stat().st_mode)) == (inode, 0o700)
    assert len({path.stat().st_mode for path in private.iterdir()}) == 1


def test_a_link_to_a_folder_that_is_yet_to_be_made_is_filled(model, tmp_path):
    (tmp_path / "link").symlink_to(tmp_path / "a/b")
    jaxattn.export(model, tmp_path / "link")
    assert names(tmp_path / "a/b") >= FILES


def test_a_full_disk_leaves_nothing(model, tmp_path):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    with pytest.raises(RunError, match=r"left nothing there.*File too large"):
        resource.setrlimit(resource.RLIMIT_FSIZE, (2000, limits[1]))
        try:
            jaxattn.export(model, tmp_path / "new/out")
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert not names(tmp_path)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_leaves_nothing(model, tmp_path, monkeypatch, capsys, number):
    monkeypatch.setattr(exporting, "write_json", lambda *_: signal.raise_signal(number))
    with pytest.raises((SystemExit, KeyboardInterrupt)):
        jaxattn.export(model, tmp_path)
    assert not names(tmp_path) and "left nothing" in capsys.readouterr().err


def test_what_a_kill_left_is_cleared_but_not_the_work_of_a_live_export(model, tmp_path):
    with filling(tmp_path / "live", last="") as files:
        (files / "half").write_text("weights")
        shutil.copytree(tmp_path / "live", tmp_path / "killed")
        with pytest.raises(InputError, match="another process is writing"):
            jaxattn.export(model, tmp_path / "live")
    assert names(tmp_path / "live") == {"half"}
    jaxattn.export(model, tmp_path / "killed")
    assert names(tmp_path / "killed") >= FILES and not names(tmp_path / "killed") & {"half", UNFINISHED}


@pytest.mark.parametrize(
    ("out", "message"), [(".", "not empty"), ("mine", "not empty"), ("mine/out", "can't be written to")]
)
def test_a_folder_is_refused_before_the_weights_are_read(tmp_path, monkeypatch, out, message):
    (tmp_path / "mine").write_text("mine")
    monkeypatch.delattr(Source, "load")
    with pytest.raises(InputError, match=message):
        jaxattn.export(FIXTURES / "llama", tmp_path / out)
    assert names(tmp_path) == {"mine"}
