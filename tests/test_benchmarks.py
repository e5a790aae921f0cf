"""That the benchmarks run and count rightly. No time is asserted."""

import dataclasses
import json

import jax
import pytest

from benchmarks import models, ops, sparse, timing
from benchmarks.cases import CASES, Case
from benchmarks.peers import Peer


def test_a_wrong_or_missing_peer_is_named_and_not_timed(monkeypatch):
    def missing(case):
        raise ModuleNotFoundError("No module named 'nothing'")

    def causal(window):
        return lambda case: lambda *x: jax.nn.dot_product_attention(*x, is_causal=True, local_window_size=(window, 0))

    peers = [Peer("right", causal(3)), Peer("one too wide", causal(4)), Peer("missing", missing)]
    monkeypatch.setattr(ops, "peers_of", lambda case: peers)
    monkeypatch.setattr(ops, "compute_capability", lambda: 8.0)
    times, on_xla = iter([1, 2, 3, 8]), ops._ours()[:1]
    monkeypatch.setattr(timing, "seconds", lambda call, wait: next(times))
    monkeypatch.setattr(ops, "_ours", lambda: on_xla)
    ours, right, wrong, absent = ops.measure(Case("tiny", "attention", 1, 32, heads=2, key_heads=1, dim=8, span=4))
    assert (ours["forward_ratio"], ours["both_ratio"], right["both_ratio"]) == (3, 4, 1)
    assert "differs" in wrong["problem"] and "both_seconds" not in wrong
    assert absent["problem"] == "ModuleNotFoundError: No module named 'nothing'"


def test_flops_count_the_pairs_that_the_mask_allows():
    assert Case("", "attention", 1, 2048, heads=1, dim=1, span=512).forward_flops() == 4 * 917_760


def test_an_architecture_overtakes_where_it_stays_ahead():
    full = {1: 1.0, 2: 2.0, 4: 4.0, 8: 8.0}
    assert models.overtakes_at({1: 0.5, 2: 3.0, 4: 3.0, 8: 3.0}, full) == 4
    assert models.overtakes_at(full, full) is None


@pytest.mark.slow
@pytest.mark.parametrize("case", {case.kind: case for case in CASES}.values(), ids=lambda case: case.name)
def test_every_kind_of_case_runs(case):
    row, *_ = ops.measure(dataclasses.replace(case, batch=1, length=64, heads=case.key_heads, dim=8))
    assert row["error"] == 0 and row["peak_bytes"] > 0 and "problem" not in row


@pytest.mark.slow
def test_whole_steps_are_timed_and_plotted(tmp_path):
    tiny = "model={width: 16, depth: 1, heads: 2, kv_heads: 2, head_dim: 8, mlp_width: 16, vocab_size: 32, window: 8}"
    models.main([tiny], "window", "32", 64, tmp_path / "steps.json")
    rows = json.loads((tmp_path / "steps.json").read_text())["rows"]
    assert [row["architecture"] for row in rows if "seconds" in row] == [
        "plain JAX",
        "full",
        "full",
        "window",
        "window",
    ]
    assert (tmp_path / "steps.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.slow
def test_sparse_attention_is_timed_at_each_length(tmp_path):
    sparse.main("16,32", 4, tmp_path / "sparse.json")
    rows = json.loads((tmp_path / "sparse.json").read_text())["rows"]
    assert [row["length"] for row in rows if row["call"] == "both passes: xla" and row["seconds"] > 0] == [16, 32]
