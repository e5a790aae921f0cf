"""Roles, and the one comparison of two runs."""

import pytest

from jaxattn.config.key_roles import Role, declared_role
from jaxattn.config.run import RunConfig, read_run_config
from jaxattn.config.spec import Digests, RunSpec, in_words
from jaxattn.config.train import TrainConfig
from jaxattn.errors import InputError

STAGES = {"stages": [{"share": 0.5}, {"share": 0.5}]}


def test_every_key_declares_its_role():
    fields = TrainConfig.model_fields | Digests.model_fields | RunConfig.model_fields
    assert [key for key, field in fields.items() if not declared_role(field)] == ["train"]


@pytest.mark.parametrize(
    "key, value, role",
    [
        ("model.width", 32, Role.SHAPE),
        ("mixers.global.sink_logits", True, Role.SHAPE),
        ("mixers.global.rope_base", 5.0, Role.ROPE),
        ("stages.1.model.rope_base", 5.0, Role.ROPE),
        ("train.seed", 3, Role.SETUP),
        ("stages.1.train.length", 32, Role.LEARNING),
        ("train.test_length", 32, Role.SCORING),
        ("train.probes", ["mine"], Role.PROBES),
        ("mixers.global.backend", "xla", Role.SPEED),
        ("stages.0.train.remat", True, Role.SPEED),
        ("train.evaluations", 3, Role.HOUSEKEEPING),
        ("stages.0.data.source", "elsewhere", Role.NAME),
    ],
)
def test_a_change_has_its_keys_role_wherever_the_key_stands(key, value, role):
    old, new = (RunSpec(read_run_config("full", [STAGES, changes])) for changes in ({}, {key: value}))
    assert [(change.key, change.role, change.new) for change in old.diff(new, Role.ANY)] == [(key, role, value)]
    assert not old.diff(new, ~role)


@pytest.mark.parametrize(
    "old, new, words",
    [
        ({"code": {"mine": "a"}}, {"code": {"mine": "b"}}, "the source of mine differs"),
        ({"code": None}, {"code": {"mine": "b"}}, ""),
        ({"start": {}}, {"start": {"continued": "a"}}, "the continued model differs"),
        ({"start": {}}, {"start": {"continued": None}}, "the continued model differs"),
        ({"start": {"continued": None}}, {"start": {"continued": "a"}}, ""),
        ({"optimizer": [1, 2]}, {"optimizer": [1, 2.000001]}, ""),
        ({"optimizer": [1, 2]}, {"optimizer": [1, 2.01]}, "the optimiser's schedule differs"),
    ],
)
def test_digests_differ_unless_one_is_unknown(old, new, words):
    config = read_run_config("full")
    assert in_words(RunSpec(config, Digests(**old)).diff(RunSpec(config, Digests(**new)), Role.TRAINING)) == words


def test_only_the_ways_to_save_memory_that_the_user_left_unset_may_be_raised():
    def free(*layers):
        return read_run_config({"size": "125m", **layers[0]}, layers[1:]).train.raise_to_fit

    assert free({}) == ["micro_batches", "remat", "shard_weights", "sequence_shards"]
    assert free({"train.remat": False}, {"train.micro_batches": 2}) == ["shard_weights", "sequence_shards"]
    assert free({"train.raise_to_fit": ["remat", "shard_weights"]}, {"train.remat": False}) == ["shard_weights"]
    with pytest.raises(InputError, match="it can list only micro_batches"):
        free({"train.raise_to_fit": "batch"})
