"""Four promises that hold for any sequence of commands, tried on tiny models by a seeded state machine.

1. Text that a model or its ancestors trained on is never scored as unseen.
2. A table compares like with like, and drops nothing.
3. Nothing of the user's is harmed, and a refusal changes nothing.
4. An export behaves as the model did.

What a command trains on and scores is watched where it is read, and not taken from what the command says of it.
`JAXATTN_SEQUENCES=N` tries N new sequences in place of the seeded ones.
"""

import contextlib
import dataclasses
import itertools
import json
import os
import random
import shutil
import tempfile
from pathlib import Path

import hypothesis
import numpy as np
import pytest
from hypothesis import stateful
from hypothesis import strategies as st

import jaxattn
from jaxattn.cli.arguments import parse_overrides
from jaxattn.data.batches import Sequences
from jaxattn.errors import InputError
from jaxattn.evaluation.score import Scorer
from jaxattn.training import trainer
from tests.training.tiny import SETTINGS

pytestmark = pytest.mark.slow

FILES = st.sampled_from(["a.jsonl", "b.jsonl", "some-of-a.jsonl"])
RUNS = st.integers(0, 7)
USERS_FILE = "the user's own"


def documents_of(stream, only_scored=False):
    documents = set()
    for _, part in stream.parts:
        for start, size in zip(part.starts, part.sizes, strict=True):
            if not only_scored or part.is_scored(np.arange(start, start + size)).any():
                documents.add(part.tokens["id"][start : start + size].tobytes().decode())
    return documents


class Watcher:
    """Notes the documents that the latest command drew its batches from, and those that it scored."""

    def __init__(self, monkeypatch):
        self.forget()
        of_step, metric_sums, shared_train_step = Sequences.of_step, Scorer.metric_sums, trainer.shared_train_step
        train_steps = []  # while they live, later runs compile nothing

        def watched_step(sequences, *arguments):
            self.trained |= documents_of(sequences.stream)
            return of_step(sequences, *arguments)

        def watched_sums(scorer, weights, subset, *arguments):
            self.scored.append(documents_of(subset.sequences.stream, only_scored=True))
            return metric_sums(scorer, weights, subset, *arguments)

        def kept_step(*arguments):
            train_steps.append(shared_train_step(*arguments))
            return train_steps[-1]

        monkeypatch.setattr(Sequences, "of_step", watched_step)
        monkeypatch.setattr(Scorer, "metric_sums", watched_sums)
        monkeypatch.setattr(trainer, "shared_train_step", kept_step)
        monkeypatch.setattr("jaxattn.ablation.outputs.render_report", lambda *_: ("<title>jaxattn: ", {}))

    def forget(self):
        self.trained = set()
        self.scored = []


@dataclasses.dataclass
class Run:
    path: Path
    result: dict
    trained: set  # with all that its ancestors trained on
    scored: set
    architecture: str
    edits: int  # how often the corpus had been edited before its first ancestor began


class Project(stateful.RuleBasedStateMachine):
    def __init__(self, watcher, parent):
        super().__init__()
        self.watcher = watcher
        self.folder = Path(tempfile.mkdtemp(dir=parent))
        self.chance = random.Random(0)
        self.numbers = itertools.count()
        self.runs = []
        self.learning_rates = [0.01]
        self.edits = 0
        self.refusal = None
        self.write("a.jsonl", self.new_records(60))
        self.write("b.jsonl", self.new_records(60))
        self.write("some-of-a.jsonl", self.chance.sample(self.read("a.jsonl"), 30))
        self.users_files = [self.folder / "paper" / "figures" / "table.tex", self.folder / "sweep" / "notes.txt"]
        for path in self.users_files:
            path.parent.mkdir(parents=True)
            path.write_text(USERS_FILE)

    def new_records(self, count):
        return ["".join(self.chance.choices("abcdefgh ", k=40)) for _ in range(count)]

    def read(self, name):
        return [json.loads(line)["text"] for line in (self.folder / name).read_text().splitlines()]

    def write(self, name, records):
        (self.folder / name).write_text("".join(json.dumps({"text": record}) + "\n" for record in records))

    def run(self, index):
        return self.runs[index % len(self.runs)]

    def new_folder(self):
        return self.folder / str(next(self.numbers)) / "run"  # all have one last name

    def files(self):
        return {path: path.read_bytes() for path in self.folder.rglob("*") if path.is_file()}

    @contextlib.contextmanager
    def command(self):
        self.watcher.forget()
        self.refusal = None
        before = self.files()
        try:
            yield
        except InputError as error:
            self.refusal = str(error)
            assert self.files() == before

    def add_run(self, out, result, architecture, parent=None):
        trained = self.watcher.trained | (parent.trained if parent else set())
        scored = set().union(*self.watcher.scored)
        assert self.watcher.trained and scored and not scored & trained
        self.runs.append(Run(out, result, trained, scored, architecture, parent.edits if parent else self.edits))

    @stateful.initialize(source=FILES)
    def first_run(self, source):
        self.train(source)
        assert self.runs

    @stateful.rule(source=FILES, second_stage=st.none() | FILES)
    def train(self, source, second_stage=None):
        keys = [*SETTINGS, "train.steps=2", f"data.source={self.folder / source}"]
        if second_stage:
            keys.append(f"stages=[{{share: 0.5}}, {{share: 0.5, data: {{source: {self.folder / second_stage}}}}}]")
        out = self.new_folder()
        with self.command():
            self.add_run(out, jaxattn.train("full", out, parse_overrides(keys)), "full")

    @stateful.rule(index=RUNS, source=FILES, key=st.sampled_from(["continue_from", "start_from"]))
    def go_on(self, index, source, key="continue_from", *more):
        parent = self.run(index)
        keys = [*SETTINGS, f"train.steps={parent.result['steps'] + 2}", f"data.source={self.folder / source}"]
        keys += [f"train.{key}={parent.path}", *more]
        out = self.new_folder()
        if parent.architecture == "full":
            with self.command():
                self.add_run(out, jaxattn.train("full", out, parse_overrides(keys)), "full", parent)

    @stateful.rule(index=RUNS, source=st.none() | FILES)
    def fine_tune(self, index, source):
        parent = self.run(index)
        keys = {"train.steps": 2} | ({"data.source": str(self.folder / source)} if source else {})
        out = self.new_folder()
        with self.command():
            self.add_run(out, jaxattn.train(parent.path, out, keys), parent.architecture, parent)

    @stateful.rule(index=RUNS, source=st.none() | FILES)
    def retrofit(self, index, source):
        parent = self.run(index)
        out = self.new_folder()
        keys = {"train.steps": 2, "model.window": 4}
        with self.command():
            result = jaxattn.retrofit.retrofit(parent.path, out, source and self.folder / source, keys, to="window")
            self.add_run(out, result, "window", parent)

    @stateful.rule(source=FILES, added=st.sampled_from([0, 20]))
    def edit_the_corpus(self, source, added):
        records = self.read(source) + self.new_records(added)
        self.write(source, self.chance.sample(records, len(records)))
        self.edits += 1

    @stateful.rule(indices=st.lists(RUNS, min_size=1, max_size=2))
    def score_on_the_test_text(self, indices):
        runs = [self.run(index) for index in indices]
        with self.command():
            results = jaxattn.compare([run.path for run in runs])
            assert {result["model"] for result in results} == {str(run.path) for run in runs}
            scored = self.watcher.scored  # for each model, the whole test text and then that of each source
            of_the_first = scored[: len(scored) // len(results)]
            assert all(of_the_first) and scored == of_the_first * len(results)
            assert not any(text & run.trained for text in scored for run in runs)

    @stateful.rule(index=RUNS, source=FILES)
    def score_on_a_file(self, index, source):
        run = self.run(index)
        with self.command():
            share = jaxattn.evaluate(run.path, self.folder / source, tokens=64)["trained_share"]
            if share is None:
                assert self.edits > run.edits
            else:
                assert share == pytest.approx(np.mean([record in run.trained for record in self.read(source)]))
        assert not self.refusal

    @stateful.precondition(lambda self: len(self.learning_rates) < 3)
    @stateful.rule()
    def widen_a_sweep(self):
        keys = [*SETTINGS, "arms=full", "recall=false", "train.steps=2", "data.tokenizer=bytes", "train.needle=false"]
        keys += ["train.optimizer=adamw", "model.canon_taps=0", "model.decay_init=mamba"]
        keys += [f"data.source={self.folder / 'a.jsonl'}", f"learning_rates={self.learning_rates}"]
        with self.command():
            results = jaxattn.ablate("default", self.folder / "sweep", parse_overrides(keys))
            assert not self.watcher.trained & set().union(*self.watcher.scored)
            assert jaxattn.report(self.folder / "sweep", self.new_folder())["comparisons"] == results["comparisons"]
        assert not self.refusal
        self.learning_rates.append(self.learning_rates[-1] / 2)

    @stateful.rule()
    def report(self):
        with self.command():
            results = jaxattn.report([run.path for run in self.runs], self.folder / "paper")
            assert {run["loss"] for run in results["runs"]} == {run.result["loss"] for run in self.runs}
            by_loss = {run.result["loss"]: run for run in self.runs}
            for _, ranked in itertools.groupby(results["runs"], lambda run: run["comparison"]):
                first, *others = (by_loss[run["loss"]] for run in ranked)
                for other in others:
                    assert (other.scored, other.result["steps"]) == (first.scored, first.result["steps"])
            assert str(self.folder) not in (self.folder / "paper" / "results.csv").read_text()

    @stateful.rule(index=RUNS, tuned_on=st.none() | FILES)
    def export(self, index, tuned_on=None):
        model = jaxattn.load(self.run(index).path)
        out = self.new_folder()
        jaxattn.export(self.run(index).path, out)
        exported = jaxattn.load(out)
        tokens = model.tokenizer.encode("bad cafe", start=True)
        assert exported.tokenizer.encode("bad cafe", start=True) == tokens
        np.testing.assert_allclose(exported(np.array([tokens])), model(np.array([tokens])), atol=1e-5)
        assert not any(str(self.folder).encode() in path.read_bytes() for path in out.iterdir())
        if tuned_on:
            keys = {"train.steps": 2, "train.length": 16, "data.source": str(self.folder / tuned_on)}
            keys |= {"train.batch": 4, "train.micro_batches": 1, "train.eval_tokens": 64, "data.held_out": 0.1}
            tuned = self.new_folder()
            with self.command():
                jaxattn.train(out, tuned, keys)
                scored = set().union(*self.watcher.scored)
                assert scored and not scored & (self.watcher.trained | self.run(index).trained)

    @stateful.invariant()
    def nothing_is_harmed(self):
        assert all(path.read_text() == USERS_FILE for path in self.users_files)
        for run in self.runs:
            assert json.loads((run.path / "result.json").read_text())["loss"] == run.result["loss"]


@pytest.fixture(scope="module")
def watcher():
    with pytest.MonkeyPatch.context() as monkeypatch:
        yield Watcher(monkeypatch)


@pytest.fixture
def project(watcher, tmp_path):
    project = Project(watcher, tmp_path)
    project.first_run("a.jsonl")
    yield project
    project.nothing_is_harmed()


@pytest.mark.timeout(0 if "JAXATTN_SEQUENCES" in os.environ else 300)
def test_any_sequence_of_commands(watcher, tmp_path):
    settings = hypothesis.settings(
        max_examples=int(os.environ.get("JAXATTN_SEQUENCES", 4)),
        stateful_step_count=10,
        derandomize="JAXATTN_SEQUENCES" not in os.environ,
        database=None,
        deadline=None,
        phases=[hypothesis.Phase.generate],
        suppress_health_check=list(hypothesis.HealthCheck),
    )
    stateful.run_state_machine_as_test(lambda: Project(watcher, tmp_path), settings=settings)


def test_every_command_goes_through_on_text_that_is_left_alone(project):
    project.go_on(0, "b.jsonl")
    project.fine_tune(1, "some-of-a.jsonl")
    project.retrofit(2, None)
    project.retrofit(0, "some-of-a.jsonl")
    project.train("some-of-a.jsonl", "b.jsonl")
    assert len(project.runs) == 6
    project.score_on_a_file(3, "a.jsonl")
    project.score_on_the_test_text([0, 5])
    assert not project.refusal
    project.widen_a_sweep()
    project.widen_a_sweep()
    project.report()
    assert not project.refusal
    project.export(3)


def test_no_run_goes_on_from_text_that_has_changed(project):
    original = shutil.copy(project.folder / "a.jsonl", project.folder / "original.jsonl")
    project.edit_the_corpus("a.jsonl", added=20)
    for source in ("a.jsonl", "b.jsonl"):
        for go_on in (project.go_on, project.fine_tune, project.retrofit):
            go_on(0, source)
            assert "what was trained on is no longer known" in project.refusal
    project.score_on_a_file(0, "a.jsonl")

    project.go_on(0, "a.jsonl", "continue_from", f"data.earlier=[{{source: {original}, held_out: 0.1}}]")
    project.go_on(0, "original.jsonl", "start_from")
    project.go_on(0, "b.jsonl", "continue_from", "data.ignore_earlier=true")
    assert len(project.runs) == 4
