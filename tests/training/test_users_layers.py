"""What the trainer makes of a user's layer: its config keys, its buffers, and the parts that take no weight decay."""

from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jaxattn
from jaxattn.errors import InputError
from jaxattn.layers import Attention, Mixer
from jaxattn.layers.mixer import MIXERS
from jaxattn.model.decoder import Model
from jaxattn.training.metrics import read_metrics
from tests.models import random_tokens, tiny_config, tiny_model
from tests.training.tiny import Crash, crash_after

MINE = "mixers.global.kind=test-mine"


class Buffer(nnx.Variable):
    pass


class Holder(Mixer):
    """Only `used` reaches the output, so weight decay alone moves the other two matrices."""

    no_decay = ("kept",)

    def __init__(self, width: int, *, rngs: nnx.Rngs):
        self.used, self.kept, self.decayed = (nnx.Param(jnp.eye(width)) for _ in range(3))
        self.table, self.order = Buffer(rngs.params.normal((width, width))), Buffer(jnp.arange(width)[::-1])
        self.plain = nnx.Variable(jnp.full(width, 0.5))

    def __call__(self, x, segment_ids=None):
        return (x @ self.used @ self.table)[..., self.order[...]] * self.plain

    def forward_flops(self, lengths):
        return np.full_like(lengths, 1024)

    def cache_bytes(self, length, entry_bytes):
        return 0


@pytest.fixture(autouse=True)
def unregistered():
    yield
    MIXERS.pop("test-mine", None)


def define(base=Holder, **members):
    return type("Mine", (base,), {"kind": "test-mine", "__module__": __name__} | members)


def sowing(self, x, segment_ids=None):
    self.sow(nnx.Intermediate, "gate", jnp.tanh(x))
    self.sow(nnx.Intermediate, "loss", 1000 * self.used[0, 0])
    self.sow(nnx.Intermediate, "undefined", jnp.nan)
    return Holder.__call__(self, x, segment_ids)


@pytest.mark.slow
def test_a_sown_scalar_reaches_the_log_and_changes_nothing_else(tiny, tmp_path):
    more = "train.remat=true", "train.micro_batches=2"
    define()
    tiny.trainer(tmp_path / "plain", MINE, *more).run()
    define(__call__=sowing)
    tiny.trainer(tmp_path / "sowing", MINE, *more).run()
    plain, sown = read_metrics(tmp_path / "plain"), read_metrics(tmp_path / "sowing")
    assert sown[0].keys() - plain[0].keys() == {"sown/loss/0"}
    assert sown[0]["sown/loss/0"] == pytest.approx(1000) != sown[-1]["sown/loss/0"]
    assert [line["loss"] for line in sown] == pytest.approx([line["loss"] for line in plain], rel=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("more", [[], ["train.shard_weights=true"]], ids=str)
def test_buffers_are_stored_but_only_parameters_are_trained(tiny, tmp_path, more):
    define()
    trainer = tiny.trainer(tmp_path, MINE, *more)
    with pytest.raises(Crash):
        trainer.run(crash_after(3))
    result = tiny.trainer(tmp_path, MINE, *more).run()
    loaded, drawn = jaxattn.load(tmp_path), Model(trainer.config, rngs=nnx.Rngs(0)).mixers[0]
    trained = loaded.mixers[0]
    for name in ("table", "order", "plain", "kept"):
        np.testing.assert_allclose(getattr(trained, name)[...], getattr(drawn, name)[...], rtol=1e-6, err_msg=name)
    left = np.prod([1 - 0.1 * trainer.plan.learning_rate(step) for step in range(trainer.plan.steps)])
    np.testing.assert_allclose(trained.decayed[...], left * np.eye(16), rtol=1e-6)
    assert np.abs(np.asarray(trained.used[...]) - np.eye(16)).max() > 0.01
    assert result["parameters"] == sum(weight.size for weight in loaded.weights().values()) - 16 * 16 - 2 * 16


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda rngs: nnx.Dropout(0.1, rngs=rngs), "RNG state"),
        (lambda rngs: rngs, "RNG state"),
        (lambda rngs: jnp.ones(3), "a bare array"),
        (lambda rngs: np.ones(3), "a bare array"),
    ],
)
def test_what_is_neither_a_parameter_nor_a_buffer_is_refused(make, message):
    def constructor(self, width: int, *, rngs: nnx.Rngs):
        self.part = make(rngs)

    define(__init__=constructor)
    with pytest.raises(InputError, match=rf"mixers\.global: Mine\.part holds {message}"):
        Model.abstract(tiny_config("full", MINE))


def test_a_layer_that_updates_a_buffer_is_refused():
    def call(self, x, segment_ids=None):
        self.table[...] += x.mean()
        return x

    define(__call__=call)
    with pytest.raises(InputError, match="Mine changes its own variables"):
        tiny_model("full", MINE)(random_tokens(1, 4))


def test_annotated_keywords_are_keys_and_the_model_gives_the_rest():
    def constructor(self, width, *, heads: int, gain: float = 2, act=abs, depth, layer, norm_eps, dtype, rngs):
        self.given = width, heads, gain, act, depth, layer, norm_eps, dtype

    define(__init__=constructor)
    config = tiny_config("full", MINE, "model.depth=3", "mixers.global.gain=1e3")
    assert Model.abstract(config).mixers[2].given == (16, 2, 1000, abs, 3, 2, 1e-6, np.float32)
    assert config.model_dump()["mixers"]["global"] == {
        "kind": "test-mine",
        "mlp": True,
        "mlp_width_scale": 1,
        "gain": 1000,
    }
    with pytest.raises(InputError, match=r"unknown key 'mixers\.global\.gian'; did you mean 'mixers\.global\.gain'"):
        tiny_config("full", MINE, "mixers.global.gian=3")


def test_a_subclass_that_passes_keywords_on_has_its_bases_keys():
    def constructor(self, width: int, *, gain: float = 2, **keywords):
        Attention.__init__(self, width, **keywords)

    define(Attention, __init__=constructor)
    assert Model.abstract(tiny_config("full", MINE, "mixers.global.softcap=5")).mixers[0].softcap == 5


def of_a_function(self, width: int, *, act: Callable = abs): ...
def of_mlp(self, width: int, *, mlp: int = 1): ...
def of_no_width(self, *, heads: int): ...


@pytest.mark.parametrize(
    ("constructor", "message"),
    [(of_a_function, "YAML can't hold"), (of_mlp, "a key of every mixer"), (of_no_width, "must take the width")],
)
def test_a_constructor_that_gives_no_schema_is_refused(constructor, message):
    define(__init__=constructor)
    with pytest.raises(InputError, match=message):
        tiny_config("full", MINE)


def test_runs_share_a_compiled_step_only_if_all_that_it_depends_on_is_the_same(tiny, tmp_path):
    def train_step(*overrides):
        return tiny.trainer(tmp_path, MINE, *overrides)._train_steps[0]

    define()
    first = train_step()
    assert train_step("train.seed=1", "train.learning_rate=0.5", "train.steps=9") is first
    assert train_step("train.clip_norm=3") is not first and train_step("model.norm_eps=0.1") is not first
    define(no_decay=())  # as when a notebook's cell is edited and run again
    assert train_step() is not first


def test_a_layers_loss_takes_the_place_of_nothing_in_the_log(tiny, unbroken, tmp_path):
    expected = read_metrics(unbroken)[-1]

    def with_losses(self, x, segment_ids=None, phase="train"):
        return self(x, segment_ids), dict.fromkeys([*expected, "mine"], jnp.full(x.shape[:2], 0.5))

    define(Attention, with_losses=with_losses)
    tiny.trainer(tmp_path, MINE).run()
    found = read_metrics(tmp_path)[-1]
    added = dict.fromkeys(["mine", *(f"mixer_{name}" for name in expected)], 0.5)
    assert found.pop("phase") == expected.pop("phase")
    assert found == pytest.approx(expected | added | {"seconds": found["seconds"]}, rel=1e-4)
