"""An ablation in parts, and `report`, which joins them."""

import json
import shutil

import pytest

import jaxattn
from jaxattn.ablation import summary
from jaxattn.ablation.arms import resolve_study
from jaxattn.ablation.config import read_ablation
from jaxattn.ablation.outputs import as_latex, as_markdown
from jaxattn.ablation.results import Results
from jaxattn.ablation.runner import Ablation
from jaxattn.cli.arguments import parse_overrides
from jaxattn.errors import InputError
from jaxattn.ops import hardware
from tests.ablation.test_protocol import ranking


@pytest.fixture
def part(tiny, tmp_path, pretender):
    def run(folder, only, *overrides):
        config = read_ablation("default", parse_overrides([*tiny, "arms=full,window,linear", *overrides]))
        return Ablation(resolve_study(config), tmp_path / folder, only).run()

    return run


@pytest.mark.slow
def test_parts_join_to_what_the_whole_gives(part, pretender, tmp_path):
    search = "seeds=2", "learning_rates=0.01,0.1", "recall=true"
    assert list(ranking(part("a", "full", *search))) == ["full"] and {name[:4] for name in pretender.trained} == {
        "full"
    }
    part("b", "window,linear", *search)
    joined = jaxattn.report([tmp_path / "a", tmp_path / "b"], tmp_path / "joined")
    assert {name: (arm["seeds"], arm["mean"]) for name, arm in ranking(joined).items()} == {
        name: (arm["seeds"], arm["mean"]) for name, arm in ranking(part("whole", None, *search)).items()
    }
    assert all(arm["recall"] for arm in ranking(joined).values())
    assert json.loads((tmp_path / "joined/results.json").read_text()) == joined
    assert "| 1. full |" in (tmp_path / "joined/figures/table.md").read_text()


def test_only_what_is_comparable_is_ranked_together(part, tmp_path):
    part("a", "full,window")
    part("b", "linear", "train.flops=4e7")
    results = jaxattn.report([tmp_path / "a", tmp_path / "b"], tmp_path / "joined")
    assert [[arm["name"] for arm in each["ranking"]] for each in results["comparisons"]] == [
        ["full", "window"],
        ["linear"],
    ]
    assert results["warnings"] == ["linear can't be ranked with full: train.flops is 40000000.0, not 20000000.0."]


@pytest.mark.parametrize(
    "override, reason",
    [
        ("model.canon_taps=2", "model.canon_taps is 2, not 4"),
        ("model.rope_base=100", "model.rope_base is 100.0, not 10000.0"),
        ("model.mlp_width=128", "the count of parameters to match is"),
        ("faithful=true", "faithful is True, not False"),
    ],
)
def test_parts_that_gave_all_their_arms_something_else_are_ranked_apart(part, tmp_path, override, reason):
    part("a", "full")
    part("b", "window", override)
    results = jaxattn.report([tmp_path / "a", tmp_path / "b"], tmp_path / "joined")
    assert [[arm["name"] for arm in each["ranking"]] for each in results["comparisons"]] == [["full"], ["window"]]
    assert reason in results["warnings"][0]


def test_parts_are_ranked_by_the_type_that_auto_stood_for(part, tmp_path, monkeypatch):
    part("a", "full")
    part("b", "window", "model.dtype=float32")
    monkeypatch.setattr(hardware, "has_bfloat16", lambda: True)
    part("c", "linear")
    results = jaxattn.report([tmp_path / name for name in "abc"], tmp_path / "joined")
    assert [len(each["ranking"]) for each in results["comparisons"]] == [2, 1]
    assert results["warnings"] == ["linear can't be ranked with full: model.dtype is bfloat16, not float32."]


def test_parts_join_over_a_key_that_their_study_varies_and_are_costed_at_one_length(part, tmp_path):
    varied = "arms.window.model.canon_taps=0"
    whole = part("whole", "full,window", varied, "serving_length=64")
    part("a", "full", varied, "serving_length=64")
    part("b", "window", varied, "serving_length=4")
    joined = jaxattn.report([tmp_path / "a", tmp_path / "b"], tmp_path / "joined")
    assert joined["serving_length"] == 64 and ranking(joined) == ranking(whole)


def test_two_runs_that_look_alike_but_scored_otherwise_are_both_ranked(part, tmp_path):
    part("a", "full")
    result = shutil.copytree(tmp_path / "a", tmp_path / "b") / "full" / "result.json"
    result.write_text(json.dumps(json.loads(result.read_text()) | {"loss": 9, "bits_per_byte": 9}))
    results = jaxattn.report([tmp_path / "a", tmp_path / "b"], tmp_path / "joined")
    assert {name: arm["mean"] for name, arm in ranking(results).items()} == {"full #1": 3, "full #2": 9}


def test_unfinished_runs_are_named_and_arms_are_ranked_on_the_seeds_that_all_have(part, tmp_path):
    part("a", None, "seeds=2")
    for name in ("linear", "linear_seed-1", "window_seed-1"):
        (tmp_path / "a" / name / "result.json").unlink()
    shutil.copytree(tmp_path / "a", tmp_path / "copy")
    results = jaxattn.report([tmp_path / "a", tmp_path / "copy"], tmp_path / "joined")
    assert {name: arm["seeds"] for name, arm in ranking(results).items()} == {"full": [0], "window": [0]}
    assert summary.problems(Results(**results)) == ["linear is not ranked: it is at step 2 of 2."]


def test_an_arms_model_does_not_depend_on_its_company(ablation):
    def linear(arms):
        return next(arm.config for arm in ablation(f"arms={arms}").arms if arm.name == "linear")

    assert linear("linear") == linear("gated-deltanet,linear") == linear("linear,dsa")


def test_changing_how_runs_are_scored_keeps_their_training(ablation, tmp_path):
    ablation().run()
    planned = ablation("train.eval_tokens=128").preview()
    assert [run["state"] for run in planned["runs"]] == ["started"] * 2


def test_an_arm_may_save_memory_its_own_way_in_every_stage(ablation):
    stages = "stages=[{share: 0.5, train: {remat: false}}, {share: 0.5}]"
    full, window = ablation(stages, "arms.window.train.remat=true").arms
    assert [[each.train.remat for each in arm.config.stage_configs] for arm in (full, window)] == [
        [False] * 2,
        [True] * 2,
    ]


def test_text_without_long_documents_is_refused(ablation):
    with pytest.raises(InputError, match=r"only 0\.0% of the training tokens have 1,024.*min_tokens"):
        ablation("train.length=2048")


def test_an_unknown_part_is_refused(part):
    with pytest.raises(InputError, match="did you mean 'window'"):
        part("a", "windw")


def test_names_stay_text_in_tables():
    table = ["a_b", "50%"], [["x|y & <i>", "1 ± 2"]]
    assert r"| x\|y \& \<i\> | 1 ± 2 |" in as_markdown("", table)
    assert r"a\_b & 50\% \\" in as_latex("", table) and r"\& \textless{}i" in as_latex("", table)
