"""Gradients, however they are computed, and what the optimiser does with them."""

import functools

import chex
import jax
import numpy as np
import optax
import pytest

from jaxattn.model.batch import Batch
from jaxattn.model.devices import Devices
from jaxattn.model.loss import summed_losses
from jaxattn.training.step import State, TrainStep
from tests.ops.harness import assert_close, segments

TOKENS = np.random.RandomState(0).randint(256, size=(2, 4, 16)).astype(np.int32)
# Rows with very unequal padding, and a few targets that are not scored.
BATCH = Batch(
    TOKENS[0],
    np.where(np.arange(16) == 1, -1, TOKENS[1]),
    np.asarray(segments([16], [9, 4, -3], [2, -14], [11, -5])),
)


@pytest.fixture(scope="module")
def train_step(tiny):
    def make(*overrides, devices=1):
        config = tiny.config("model.vocab_size=256", *overrides, architecture="dsa")
        return TrainStep(config, Devices(jax.devices()[:devices]))

    return make


@pytest.fixture(scope="module")
def weights(train_step):
    return jax.device_get(train_step().start(0).weights)


@pytest.fixture(scope="module")
def expected(train_step, weights):
    """The plain mean loss of all the logits, with nothing of the trainer's."""
    model = train_step().model

    def mean_losses(weights):
        trained = model.with_weights(weights)
        hidden, aux, _ = trained.forward(BATCH.inputs, BATCH.segment_ids)
        each = optax.softmax_cross_entropy(trained.logits(hidden), jax.nn.one_hot(BATCH.targets, 256))
        sums = {"loss": each[BATCH.scored].sum(), "indexer_kl": aux["indexer_kl"][BATCH.segment_ids >= 0].sum()}
        means = {"loss": sums["loss"] / BATCH.scored.sum(), "indexer_kl": sums["indexer_kl"] / BATCH.tokens}
        return sum(means.values()), means

    return jax.device_get(jax.jit(jax.grad(mean_losses, has_aux=True))(weights))


def gradients(train_step, weights, phase="train"):
    return jax.jit(functools.partial(train_step.gradients, phase))(weights, BATCH.with_sequences(train_step.batch))


@pytest.mark.parametrize(
    ("overrides", "devices"),
    [
        (["train.micro_batches=4"], 1),
        pytest.param(["train.remat=true", "train.shard_weights=true"], 2, marks=pytest.mark.slow),
        pytest.param(["train.micro_batches=100"], 2, marks=pytest.mark.slow),
        pytest.param([], 2, marks=pytest.mark.slow),
        pytest.param(["train.micro_batches=3", "train.shard_weights=true"], 2, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_gradients_do_not_depend_on_how_the_work_is_split(train_step, weights, expected, overrides, devices):
    assert any("indexer" in name and np.any(gradient) for name, gradient in expected[0].items())
    assert_close(gradients(train_step(*overrides, devices=devices), weights), expected, 1e-4)


@pytest.mark.slow
def test_bfloat16_arithmetic_gives_float32_gradients_close_to_the_exact_ones(train_step, weights, expected):
    found, losses = gradients(train_step("model.dtype=bfloat16"), weights)
    chex.assert_trees_all_equal_dtypes(found, weights)
    assert losses["loss"] != expected[1]["loss"]
    assert_close(losses["loss"], expected[1]["loss"], 2e-3)
    assert_close(found["unembedding"], expected[0]["unembedding"], 5e-2)


def test_warm_up_ignores_top_k_and_each_loss_trains_only_its_own_weights(train_step, weights):
    def losses(model, weights):
        return summed_losses(model.with_weights(weights), BATCH, phase="dense", packed=True)

    narrow, wide = (functools.partial(losses, train_step(f"model.top_k={top_k}").model) for top_k in (2, 8))
    chex.assert_trees_all_equal(jax.jit(narrow)(weights), jax.jit(wide)(weights))
    by_loss = jax.device_get(jax.jit(jax.jacrev(narrow))(weights))
    reached = {loss: {name for name in weights if by_loss[loss][name].any()} for loss in by_loss}
    assert reached["indexer_kl"] == {name for name in weights if ".indexer." in name}
    assert reached["loss"] == weights.keys() - reached["indexer_kl"]


def test_each_group_is_clipped_alone_and_only_matrices_decay(train_step, weights, monkeypatch):
    train_step = train_step("train.clip_norm=2")
    given = {name: np.full_like(weight, 100 if ".indexer." in name else 1e-3) for name, weight in weights.items()}
    given |= {name: 0 * given[name] for name in ("embedding", "norm.scale")}
    monkeypatch.setattr(train_step, "gradients", lambda *_: (given, {}))
    state, metrics = train_step.compiled("train")(State(weights, train_step.start(0).optimizer), BATCH, np.float32(0.5))

    assert metrics["gradient_norm"] < 2 < metrics["aux_gradient_norm"]
    for name, moment in optax.tree.get(state.optimizer, "mu").items():
        scale = 2 / float(metrics["aux_gradient_norm"]) if ".indexer." in name else 1
        np.testing.assert_allclose(moment, 0.1 * scale * given[name], rtol=1e-5)
    np.testing.assert_allclose(state.weights["embedding"], (1 - 0.5 * 0.1) * weights["embedding"], rtol=1e-6)
    np.testing.assert_array_equal(state.weights["norm.scale"], weights["norm.scale"])
