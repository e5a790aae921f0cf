"""`jaxattn tune`, and the runs that use what it finds."""

import json
import subprocess
import sys

import jax
import pytest

from jaxattn.cli import main
from jaxattn.ops import record
from jaxattn.ops.record import Candidate
from jaxattn.runtime import hosts
from tests.training.tiny import ROOT, Crash, assert_same_run, crash_after

FASTEST = [Candidate("xla", {"tile": 128}, True, 1e-3), Candidate("xla", {"tile": 32}, True, 2e-3)]


def jaxattn(*arguments, status=0):
    with pytest.raises(SystemExit) as end:
        main(list(map(str, arguments)))
    assert end.value.code == status


@pytest.mark.slow
def test_two_commands_at_once_give_one_record_that_a_run_then_uses(tiny, tmp_path):
    arguments = [sys.executable, "-m", "jaxattn", "tune", "window", "--json", *tiny.overrides()]
    processes = [subprocess.Popen(arguments, cwd=ROOT, stdout=subprocess.PIPE) for _ in range(2)]
    rows, others = (json.loads(process.communicate()[0]) for process in processes)
    assert (
        rows == others and [(row["op"], row["backend"], row["ok"]) for row in rows] == [("attention", "xla", True)] * 3
    )
    assert {"packed": True, "window": 4, "dim": 8, "dtype": "float32"}.items() <= rows[0]["call"].items()
    (chosen,) = (row for row in rows if row["chosen"])
    assert chosen["seconds"] == min(row["seconds"] for row in rows)
    (used,) = tiny.trainer(tmp_path / "run", architecture="window").backends
    assert used["options"] == chosen["options"] and used["reason"].startswith("tuned")


def test_only_what_is_missing_damaged_or_unfinished_is_tried_again(tiny, pretended, capsys):
    def ops_checked(*options):
        pretended.checked.clear()
        jaxattn("tune", "dsa", *tiny.overrides(), *options)
        return sorted(op for op, _ in pretended.checked)

    jax.devices()  # so that the model is traced in this process
    pretended.seconds["xla tile=64"] = 1e-3
    everything = ops_checked()
    assert everything == sorted(["attention", "indexer_loss", "select_tokens", "sparse_attention", "indexer_loss"] * 3)
    table = capsys.readouterr().out
    assert "select_tokens: batch=2 length=16" in table and table.count(" 1.000 ms  chosen") == 5
    folder = record.folder_of(record.setting())
    next(folder.glob("select_tokens-*")).write_text("{")
    record.write(folder, json.loads(next(folder.glob("attention-*")).read_text())["call"], FASTEST)
    assert ops_checked() == ["attention"] + ["select_tokens"] * 3
    assert ops_checked() == [] and ops_checked("--again") == everything


def test_a_call_with_no_right_candidate_is_an_error(tiny, pretended, capsys):
    jax.devices()
    pretended.failures = {f"xla tile={tile}": RuntimeError("crashed") for tile in (32, 64, 128)}
    jaxattn("tune", "full", "--json", *tiny.overrides(), status=1)
    out, errors = capsys.readouterr()
    assert json.loads(out)[0]["problem"] == "RuntimeError: crashed"
    assert "no candidate was proved right for attention" in errors


def test_every_host_takes_the_first_ones_record(tiny, tmp_path, monkeypatch):
    call = tiny.trainer(tmp_path).backends[0]["call"]
    monkeypatch.setattr(
        hosts, "run_on_process_zero", lambda function: {record.key_of(call): [each._asdict() for each in FASTEST]}
    )
    assert tiny.trainer(tmp_path).backends[0]["options"] == {"tile": 128}


@pytest.mark.slow
@pytest.mark.skipif(jax.default_backend() != "cpu", reason="only a CPU repeats its bits")
def test_a_run_resumes_to_the_same_bits_whatever_is_tuned_meanwhile(tiny, tmp_path):
    def trainer(name):
        return tiny.trainer(tmp_path / name, "train.length=64")

    (whole := trainer("whole")).run()
    with pytest.raises(Crash):
        trainer("resumed").run(crash_after(3))
    record.write(record.folder_of(record.setting()), whole.backends[0]["call"], FASTEST)
    trainer("resumed").run()
    assert_same_run(tmp_path / "resumed", tmp_path / "whole")

    (tuned := trainer("tuned")).run()
    (ran,) = tuned.folder.record().backends
    assert ran["options"] == {"tile": 128} and ran["reason"].startswith("tuned")
    with pytest.raises(AssertionError):  # so the step really had the other tile
        assert_same_run(tmp_path / "tuned", tmp_path / "whole")
