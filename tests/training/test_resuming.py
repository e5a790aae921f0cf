"""Whatever stops a run, the same command ends it as if nothing had."""

import errno
import json
import math
import os
import shutil
import signal

import orbax.checkpoint as ocp
import pytest

import jaxattn
from jaxattn import cli
from jaxattn.checkpoints.arrays import Checkpoints
from jaxattn.checkpoints.run_folder import RunFolder
from jaxattn.errors import InputError, RunError
from jaxattn.training.loop import Diverged
from jaxattn.training.metrics import read_metrics
from tests.training.tiny import (
    STEPS,
    Crash,
    assert_same_run,
    crash_after,
    log_of,
    saved_steps,
    signal_once,
    write_documents,
)


@pytest.fixture
def run(unbroken, tmp_path):
    """A run that was stopped just before it wrote its result."""
    return shutil.copytree(unbroken, tmp_path / "run", ignore=shutil.ignore_patterns("result.json"))


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_stopping_at_each_step_changes_nothing(tiny, unbroken, tmp_path):
    for step in (2, 3, 4, 6):  # steps 2 and 6 have begun when the one before is logged
        number, stop = [(signal.SIGINT, KeyboardInterrupt), (signal.SIGTERM, SystemExit)][step % 2]
        handler = signal.getsignal(number)
        with pytest.raises(stop):
            tiny.trainer(tmp_path).run(signal_once(number))
        assert saved_steps(tmp_path)[-1] == str(step)
        assert signal.getsignal(number) is handler
    tiny.trainer(tmp_path).run()
    assert_same_run(tmp_path, unbroken)


def test_a_second_ctrl_c_does_not_wait(tiny, finished, tmp_path):
    with pytest.raises(KeyboardInterrupt):
        tiny.trainer(tmp_path).run(lambda line: [signal.raise_signal(signal.SIGINT) for _ in range(2)])
    assert saved_steps(tmp_path) == []


def test_a_half_written_checkpoint_and_line_are_not_taken_for_whole(tiny, unbroken, run):
    partial = (run / "checkpoints" / "6").rename(run / "checkpoints" / "6.orbax-checkpoint-tmp")
    shutil.rmtree(partial / "optimizer")
    os.truncate(run / "metrics.jsonl", (run / "metrics.jsonl").stat().st_size - 20)
    assert (RunFolder(run).load_model()[1], len(read_metrics(run))) == (4, 5)
    tiny.trainer(run).run()
    assert_same_run(run, unbroken)
    assert saved_steps(run) == ["4", "6"]


def arrays_file(checkpoint):
    return max((path for path in (checkpoint / "weights").rglob("d/*")), key=lambda path: path.stat().st_size)


def flip_a_bit(checkpoint):
    data = bytearray((path := arrays_file(checkpoint)).read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


def change_a_checksum(checkpoint):
    checksums = json.loads((path := checkpoint / "checksums" / "metadata").read_bytes())
    checksums["weights"][0] ^= 1
    path.write_text(json.dumps(checksums))


@pytest.mark.parametrize(
    "damage",
    [
        flip_a_bit,
        change_a_checksum,
        pytest.param(lambda path: os.truncate(arrays_file(path), 100), id="cut short", marks=pytest.mark.slow),
        pytest.param(lambda path: shutil.rmtree(path / "weights"), id="part missing", marks=pytest.mark.slow),
    ],
)
def test_a_damaged_checkpoint_is_reported_and_kept_and_the_one_before_used(tiny, unbroken, run, caplog, damage):
    damage(run / "checkpoints" / "6")
    damaged = contents(run / "checkpoints" / "6")
    assert RunFolder(run).load_model()[1] == 4
    tiny.trainer(run).run()
    assert_same_run(run, unbroken)
    assert contents(run / "checkpoints" / "6.damaged-1") == damaged
    assert sum("6 is damaged" in message for message in caplog.messages) == 2


def test_with_every_checkpoint_damaged_nothing_is_touched(tiny, run):
    for step in "46":
        shutil.rmtree(run / "checkpoints" / step / "weights")
    before = contents(run)
    with pytest.raises(RunError, match=r"no checkpoint in .* can be read"):
        tiny.trainer(run).run()
    assert contents(run) == before


def test_a_log_that_lacks_steps_is_refused(tiny, run):
    (run / "metrics.jsonl").write_text("".join((run / "metrics.jsonl").read_text().splitlines(keepends=True)[1:]))
    with pytest.raises(RunError, match="lacks some of the 6 steps"):
        tiny.trainer(run).run()


def test_a_failure_of_the_last_background_save_is_seen(tiny, unbroken, tmp_path, monkeypatch, capsys):
    finalize = ocp.CompositeCheckpointHandler.finalize

    def fail_at_the_end(handler, directory):
        if directory.name.startswith(str(STEPS)):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        finalize(handler, directory)

    with monkeypatch.context() as patch, pytest.raises(SystemExit) as stop:
        patch.setattr(ocp.CompositeCheckpointHandler, "finalize", fail_at_the_end)
        cli.main(["train", "full", "--out", str(tmp_path), *tiny.overrides("train.keep_checkpoints=1")])
    assert stop.value.code == 1
    assert "earlier ones are whole ([Errno 28] No space left on device)" in capsys.readouterr().err
    assert RunFolder(tmp_path).result() is None and RunFolder(tmp_path).load_model()[1] == 4
    tiny.trainer(tmp_path).run()
    assert_same_run(tmp_path, unbroken)


def test_a_loss_that_is_not_finite_never_costs_a_good_checkpoint(tiny, finished, tmp_path, monkeypatch):
    """Step 3 has a finite loss and ruins the weights."""
    trainer = tiny.trainer(tmp_path, "train.checkpoint_every=1", "train.keep_checkpoints=1", "train.evaluations=1")
    monkeypatch.setattr(type(trainer.plan), "learning_rate", lambda plan, step: 1e38 if step == 2 else 0.01)
    with pytest.raises(Diverged, match="not finite at step 3"):
        trainer.run()
    assert RunFolder(tmp_path).load_model()[1] == 2
    assert all(math.isfinite(line["loss"]) for line in read_metrics(tmp_path))


def test_another_config_or_other_data_is_refused_with_the_difference(tiny, run, tmp_path):
    before = contents(run)
    for override, message in [
        ("model.width=32", r"\(model.width was 16, now 32\); choose another --out\. To finish"),
        ("model.dtype=bfloat16", "model.dtype was auto, now bfloat16"),
        ("train.steps=9", r"\(train.steps was 6, now 9\).* add train.continue_from="),
        (f"data.source={write_documents(tmp_path / 'other.jsonl', seed=1)}", "the train data differs"),
    ]:
        with pytest.raises(InputError, match=message):
            tiny.trainer(run, override)
    assert contents(run) == before


def test_moved_data_and_keys_that_change_nothing_are_accepted(tiny, run, tmp_path):
    moved = write_documents(tmp_path / "moved.jsonl")
    assert tiny.trainer(run, f"data.source={moved}", "train.checkpoint_every=5").run()["steps"] == STEPS


def test_a_run_goes_on_when_the_type_that_auto_stood_for_is_named(tiny, run):
    result = tiny.trainer(run, "model.dtype=float32").run()
    assert result["steps"] == STEPS and tiny.trainer(run).run() == result


def test_somebody_elses_files_are_not_overwritten(tiny, tmp_path):
    (tmp_path / "config.yaml").write_text("mine")
    with pytest.raises(InputError, match=r"not a run folder, but has a config\.yaml"):
        tiny.trainer(tmp_path)
    with pytest.raises(InputError, match="is a file"):
        tiny.trainer(tmp_path / "config.yaml")


def test_a_longer_run_goes_on_from_a_checkpoint_and_leaves_it_alone(tiny, unbroken, run, tmp_path):
    before, longer = contents(run), ["train.tokens=600", f"train.continue_from={run}"]
    result = tiny.trainer(tmp_path / "longer", *longer).run()
    assert (result["steps"], result["tokens"]) == (10, 600)
    assert log_of(tmp_path / "longer")[:STEPS] == log_of(unbroken)
    assert result["loss"] < RunFolder(unbroken).result()["loss"]
    assert contents(run) == before

    with pytest.raises(Crash):
        tiny.trainer(tmp_path / "broken", *longer).run(crash_after(9))
    shutil.rmtree(run)  # no longer needed
    tiny.trainer(tmp_path / "broken", *longer).run()
    assert_same_run(tmp_path / "broken", tmp_path / "longer")


def test_continuing_carries_the_weights_and_the_optimiser_over(tiny, unbroken, run, tmp_path):
    shutil.rmtree(run / "checkpoints" / "6")
    tiny.trainer(tmp_path / "rest", f"train.continue_from={run}").run()
    assert_same_run(tmp_path / "rest", unbroken)


@pytest.mark.parametrize(
    ("override", "message"), [("train.steps=6", "must be more than the 6"), ("train.seed=1", "seed was 0, now 1")]
)
def test_what_cannot_continue_a_run_is_refused(tiny, unbroken, tmp_path, override, message):
    with pytest.raises(InputError, match=message):
        tiny.trainer(tmp_path, override, f"train.continue_from={unbroken}")


def test_a_folder_in_training_can_be_read_but_not_trained_in(tiny, unbroken, tmp_path):
    def meddle(line):
        if line["step"] == 5:
            with pytest.raises(InputError, match="another process is training"):
                tiny.trainer(tmp_path).run()
            assert RunFolder.open(tmp_path).load_model()[1] in (2, 4)

    tiny.trainer(tmp_path).run(meddle)
    assert_same_run(tmp_path, unbroken)


def test_a_reader_whose_checkpoint_is_pruned_takes_the_new_one(run, monkeypatch, caplog):
    listings = iter([[2]])
    steps = Checkpoints.steps
    monkeypatch.setattr(Checkpoints, "steps", lambda self: next(listings, None) or steps(self))
    assert RunFolder(run).load_model()[1] == 6
    assert "damaged" not in caplog.text


def test_a_newer_format_is_refused(tiny, run):
    (run / "run.json").write_text(json.dumps({"format_version": 99}))
    for open_it in (jaxattn.load, tiny.trainer):
        with pytest.raises(InputError, match="format 99, from a newer jaxattn"):
            open_it(run)
