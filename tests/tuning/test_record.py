"""The record, and what `auto` makes of it."""

import concurrent.futures

import jax
import jax.numpy as jnp
import pytest

from jaxattn import ops
from jaxattn.ops import backends, hardware, record
from jaxattn.ops.record import Candidate
from tests.tuning.calls import CALLS

TUNED = [Candidate("xla", {"tile": 32}, True, 2.0), Candidate("xla", {"tile": 128}, True, 1.0)]


def choice(batch=1, length=40, heads=2, dim=64, dtype="bfloat16", **keywords):
    x = jax.ShapeDtypeStruct((batch, length, heads, dim), dtype)
    with backends.record_choices() as choices:
        jax.eval_shape(lambda x: ops.attention(x, x, x, **keywords), x)
    return choices[0]


def write(candidates, **call):
    description = choice(**call).call
    record.write(record.folder_of(record.setting()), description, candidates)
    return record.folder_of(record.setting()) / f"{record.key_of(description)}.json"


@pytest.fixture
def hopper(monkeypatch):
    monkeypatch.setattr(hardware, "compute_capability", lambda: 9.0)
    monkeypatch.setattr(backends, "_run", lambda implementation, options, call: (call.q, None))


def test_auto_takes_the_records_choice_for_that_call_alone():
    assert choice().options == {"tile": 32} and choice().reason.startswith("not tuned")
    write(TUNED)
    assert choice()[1:4] == ("xla", {"tile": 128}, "tuned: at 1e+03 ms, the fastest of 2 that were right")
    assert choice(batch=3, length=64, heads=6).options == {"tile": 128}
    others = [
        {"length": 65},
        {"dim": 32},
        {"dtype": "float32"},
        {"window": 8},
        {"segment_ids": jnp.zeros((1, 40), int)},
    ]
    assert [choice(**other).options for other in others] == [{"tile": 32}] * len(others)
    assert choice(backend="xla").options == {"tile": 32}


def test_calls_share_a_verdict_unless_their_kernels_differ():
    def key(name, **changes):
        return record.key_of(CALLS[name] | changes)

    assert key("attention") == key("attention", window=8, softcap=30.0, heads=8, key_heads=4, batch=9)
    assert key("attention") not in (key("attention", **{name: 9}) for name in ("window", "heads", "sink_tokens"))
    assert key("attention") != key("attention", softcap=None)
    assert key("sparse KL") != key("sparse KL", heads=4, key_heads=2)


def test_a_check_at_one_batch_does_not_stand_for_the_other_kernels_of_a_smaller_one(hopper):
    def delta_rule(batch):
        x = jax.ShapeDtypeStruct((batch, 2048, 6, 64), "bfloat16")
        with backends.record_choices() as choices:
            jax.eval_shape(lambda x: ops.delta_rule(x, x, x, x[..., 0]), x)
        return choices[0]

    whole = delta_rule(32).candidates[0]
    record.write(record.folder_of(record.setting()), delta_rule(32).call, [whole._replace(ok=True)])
    assert delta_rule(32)[1:4] == delta_rule(4)[1:4] == ("mosaic_gpu", {"in_pieces": False}, "checked on this chip")
    assert delta_rule(4).candidates[0] == Candidate("mosaic_gpu", {"in_pieces": True})


def test_a_checked_kernel_runs_unless_a_rival_was_timed_faster(hopper):
    kernel, xla = Candidate("mosaic_gpu", {"tile": 128}, True), Candidate("xla", {"tile": 32}, True, 1.0)
    for tried, backend in (
        ([xla], "cudnn"),
        ([kernel, xla], "mosaic_gpu"),
        ([kernel._replace(seconds=2.0), xla], "xla"),
    ):
        write(tried)
        assert choice().backend == backend
    write([kernel._replace(seconds=2.0, timed_size=4), xla])
    assert choice().backend == "mosaic_gpu"


@pytest.mark.parametrize("changed", ["chip", "jax", "runtime", "kernels"])
def test_a_record_holds_only_for_its_chip_versions_and_source(monkeypatch, changed):
    write(TUNED)
    other = record.setting() | {changed: record.setting()[changed] + "2"}
    monkeypatch.setattr(record, "setting", lambda: other)
    assert choice().reason.startswith("not tuned")


@pytest.mark.parametrize(
    "damage",
    [lambda x: x[:50], lambda x: b"", lambda x: b"\xff" + x, lambda x: b"[]", lambda x: x.replace(b"128", b"64")],
    ids=["cut short", "empty", "not text", "other JSON", "edited"],
)
def test_a_damaged_record_is_none(damage):
    path = write(TUNED)
    path.write_bytes(damage(path.read_bytes()))
    assert choice().reason.startswith("not tuned") and record.read_all() == {}


def test_writers_at_once_never_leave_a_reader_half_a_record():
    call, folder = choice().call, write(TUNED).parent

    def write_then_read(count):
        record.write(folder, call, TUNED * count)
        return record.read(folder, record.key_of(call))

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        assert all(pool.map(write_then_read, range(1, 100)))
    assert len(list(folder.iterdir())) == 1


def test_a_kernel_of_ours_needs_its_proof_and_its_hardware(hopper, monkeypatch):
    assert choice().backend == "cudnn"
    assert list(dict.fromkeys(x.backend for x in choice().candidates)) == ["mosaic_gpu", "cudnn", "mosaic_mma", "xla"]
    write([Candidate("mosaic_gpu", {"tile": 64}, True, 1.0)])
    assert choice()[1:3] == ("mosaic_gpu", {"tile": 64})
    monkeypatch.setattr(hardware, "compute_capability", lambda: 8.0)
    assert choice().backend == "cudnn"


def test_what_failed_is_never_chosen_even_as_the_default(hopper):
    crashed = Candidate("cudnn", {}, False, problem="crashed")
    write([crashed])
    assert choice().backend == "xla" and "cudnn: failed in tuning (crashed)" in choice().reason
    write([crashed, Candidate("xla", choice().options, False, problem="its output differs by 1", wrong=True)])
    with pytest.raises(ValueError, match=r"no right backend for attention .*its output differs by 1"):
        choice()


def test_a_pin_reaches_a_function_that_is_already_compiled():
    x, attend = jnp.zeros((1, 40, 2, 64), "bfloat16"), jax.jit(lambda x: ops.attention(x, x, x))
    verdicts = {record.key_of(choice().call): [candidate._asdict() for candidate in TUNED]}
    attend.trace(x)
    with record.pinned(verdicts), backends.record_choices() as choices:
        attend.trace(x)
    assert [each.options for each in choices] == [{"tile": 128}]
