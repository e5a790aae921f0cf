"""What a user hooks into a run: callbacks, probes, and W&B's hook on the TensorBoard writer."""

import csv
import json
import shutil

import jax
import numpy as np
import pytest
import tensorboardX.writer

import jaxattn
from jaxattn.ablation import summary
from jaxattn.ablation.results import Results
from jaxattn.cli import main
from jaxattn.cli.arguments import parse_overrides
from jaxattn.errors import InputError
from jaxattn.evaluation.probes.probe import PROBES
from jaxattn.training.metrics import read_metrics
from jaxattn.training.step import TrainStep
from tests.training.tiny import STEPS, assert_same_run, crash_after, final_state


@pytest.fixture
def define(monkeypatch):
    """Defines a probe of that name and `__call__`, for one test."""

    def define(name, call):
        monkeypatch.setitem(PROBES, name, type("Mine", (jaxattn.Probe,), {"__call__": call}))
        PROBES[name].name = name

    return define


def confidence(self, model, tokens):
    return {"confidence": float(jax.nn.softmax(model(tokens)).max(-1).mean())}


@pytest.fixture
def train(tiny, finished):
    return lambda out, *more, **options: jaxattn.train("full", out, parse_overrides(tiny.overrides(*more)), **options)


def test_each_callback_gets_its_own_copy_of_every_line(train, unbroken, tmp_path):
    lines = []
    train(tmp_path, callbacks=[dict.clear, lines.append])
    assert lines == read_metrics(tmp_path) and len(lines) == STEPS
    assert_same_run(tmp_path, unbroken)


@pytest.mark.parametrize("callbacks", [print, ["print"]])
def test_what_is_no_list_of_functions_is_refused(train, tmp_path, callbacks):
    with pytest.raises(InputError, match="callbacks must be a list of functions"):
        train(tmp_path, callbacks=callbacks)


def test_a_step_starts_before_the_last_is_read_unless_the_state_is_needed(tiny, finished, tmp_path, monkeypatch):
    events, compiled = [], TrainStep.compiled

    class Watched:
        def __init__(self, step):
            self.step, self.memory_analysis = step, step.memory_analysis

        def __call__(self, *arguments):
            events.append("start")
            return self.step(*arguments)

    monkeypatch.setattr(TrainStep, "compiled", lambda *arguments: Watched(compiled(*arguments)))
    tiny.trainer(tmp_path, "train.checkpoint_every=100").run(lambda line: events.append(line["step"]))
    assert events == ["start", "start", 1, "start", 2, 3, "start", "start", 4, "start", 5, 6]  # 3 and 6 are validated


def test_events_go_through_the_writer_that_wandb_replaces(tiny, finished, tmp_path, monkeypatch):
    folders = []

    class Watched(tensorboardX.writer.EventFileWriter):
        def __init__(self, logdir, *arguments, **keywords):
            folders.append(logdir)
            super().__init__(logdir, *arguments, **keywords)

    monkeypatch.setattr(tensorboardX.writer, "EventFileWriter", Watched)
    tiny.trainer(tmp_path).run()
    assert folders == [str(tmp_path / "tensorboard")]


def test_a_probe_reaches_the_log_the_result_and_eval(train, define, unbroken, tmp_path, capsys):
    define("confidence", confidence)
    result = train(tmp_path, "train.probes=[confidence]")
    assert [line["step"] for line in read_metrics(tmp_path) if "validation_confidence" in line] == [3, 6]
    assert final_state(tmp_path) == final_state(unbroken)
    assert 1 / 256 < result["probes"]["confidence"] < 1
    assert jaxattn.evaluate(tmp_path, probes="confidence", batch=1)["probes"] == pytest.approx(result["probes"])
    with pytest.raises(SystemExit):
        main(["eval", str(tmp_path), "--probe", "confidence"])
    assert ["confidence", f"{result['probes']['confidence']:.5g}"] in map(
        str.split, capsys.readouterr().out.split("\n")
    )
    del PROBES["confidence"]
    assert jaxattn.evaluate(tmp_path)["loss"] == pytest.approx(result["loss"])  # the run opens without the plugin
    PROBES["confidence"] = None  # for `monkeypatch` to take out


def test_a_probe_gets_every_token_once_and_no_padding(define, unbroken, tmp_path):
    (text := tmp_path / "text.jsonl").write_text('{"text": "aaaaaaaaaaaaaaaaaaaab"}\n{"text": "ccccc"}\n')
    seen = []

    def record(self, model, tokens, segment_ids):
        seen.append((np.asarray(tokens), np.asarray(segment_ids)))
        return {"share_of_c": (tokens == ord("c")).mean()}

    define("record", record)
    assert jaxattn.evaluate(unbroken, text, probes=["record"])["probes"] == {"share_of_c": pytest.approx(4 / 26)}
    assert sorted(ids.tolist() for _, ids in seen) == [[[0] * 16], [[0] * 5 + [1] * 5]]


def test_a_new_or_changed_probe_scores_a_finished_run_again_without_training(tiny, define, unbroken, tmp_path):
    run = shutil.copytree(unbroken, tmp_path / "run")
    for value in (1, 2):
        define("constant", eval(f"lambda self, model, tokens: {{'constant': {value}}}", {"__name__": "__main__"}))
        PROBES["constant"].__module__ = "__main__"  # as in a notebook
        assert tiny.trainer(run, "train.probes=constant").run(crash_after(STEPS))["probes"] == {"constant": value}


def test_a_number_that_is_not_finite_is_null_and_stops_nothing(train, define, tmp_path):
    define("broken", lambda self, model, tokens: {"broken": np.nan})
    train(tmp_path, "train.probes=broken")
    assert json.loads((tmp_path / "result.json").read_text())["probes"] == {"broken": None}


@pytest.mark.parametrize(
    "returned, problem",
    [
        (0.5, "must return a dict of numbers, not a float"),
        ({"each": np.ones(3)}, "must return one number for 'each'"),
        ({"loss": 0}, "returns 'loss', which is another measure's name"),
    ],
)
def test_a_mistake_in_a_probe_shows_before_any_step(train, define, tmp_path, returned, problem):
    define("mine", lambda self, model, tokens: returned)
    with pytest.raises(InputError, match=f"the probe mine {problem}"):
        train(tmp_path, "train.probes=mine")
    assert not (tmp_path / "metrics.jsonl").exists()


@pytest.mark.parametrize("dry_run", [False, True])
def test_an_unknown_probe_is_refused(train, tmp_path, dry_run):
    with pytest.raises(InputError, match=r"unknown probe 'nedle'; did you mean 'needle'\?.*--plugin"):
        train(tmp_path, "train.probes=nedle", dry_run=dry_run)


@pytest.mark.slow
def test_the_built_in_probes_give_the_means_of_their_details(unbroken):
    options = {"needle": True, "first_token": True, "far_context": 4, "length": 48}
    result = jaxattn.evaluate(unbroken, probes=["needle", "first-token", "far-context"], **options)
    assert result["probes"] == pytest.approx(
        {
            "needle_gain": np.mean([cell["gain"] for cell in result["needle"]]),
            "needle_exact_match": np.mean([cell["exact_match"] for cell in result["needle"]]),
            "first_token_mass": result["first_token_mass"][0],
            "sink_head_share": result["sink_head_share"][0],
            "far_context_gain": result["far_context_gain"],
        },
        abs=1e-6,
    )


@pytest.mark.slow
def test_a_comparison_names_each_lines_run_and_gives_a_probe_a_column(tiny, define, tmp_path):
    define("confidence", confidence)
    lines = []
    overrides = parse_overrides(tiny.overrides("train.probes=confidence", "train.needle=false"))
    results = jaxattn.ablate({"arms": ["full", "window"]}, tmp_path, overrides, callbacks=[lines.append])
    assert lines == [
        {"run": arm, "arm": arm} | line for arm in ("full", "window") for line in read_metrics(tmp_path / arm)
    ]
    header, rows = summary.ranking(Results(**results).comparisons[0])
    expected = {run["name"]: run["probes"]["confidence"] for run in results["runs"]}
    assert header[-1] == "confidence"
    assert {row[0]: float(row[-1]) for row in rows} == pytest.approx(expected, rel=1e-3)
    with (tmp_path / "results.csv").open() as file:
        assert {row["name"]: float(row["probes.confidence"]) for row in csv.DictReader(file)} == expected
