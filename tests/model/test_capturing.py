"""`nnx.capture` and `sow` on whole models."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from jaxattn.layers import Attention, AttentionWeights
from jaxattn.layers.mixer import MIXERS
from jaxattn.layers.parts import split_heads
from jaxattn.layers.softmax_mixer import SoftmaxMixer
from jaxattn.testing import check_mixer
from tests.models import KINDS, random_tokens, relative_error, tiny_layer, tiny_model

TOKENS = random_tokens(2, 9)


@jax.jit
def captured(module, *arguments):
    return nnx.capture(module, nnx.Intermediate, AttentionWeights)(*arguments)


def test_the_hidden_states_and_the_attention_are_those_that_gave_the_logits():
    model = tiny_model("local-global")
    logits, inside, attention = captured(model, TOKENS)
    assert relative_error(logits, model(TOKENS)) < 1e-6
    (first,), (last,) = (inside["blocks"][layer]["hidden"] for layer in range(2))
    (weights,) = attention["blocks"][1]["mixer"]["attention_weights"]

    @jax.jit
    def from_what_was_captured(model):
        block = model.blocks[1]
        x = block.before_mixer(first, None)
        values = split_heads(block.mixer.v(x), block.mixer.head_dim)[:, :, 0]
        attended = jnp.einsum("bhts,bsd->bthd", weights, values)
        return block.mixer.output(attended, x), block.mixer(x), model.logits(model.norm(last))

    by_the_weights, mixed, by_the_hidden_state = from_what_was_captured(model)
    assert relative_error(by_the_weights, mixed) < 1e-5
    assert relative_error(by_the_hidden_state, logits) < 1e-6


@pytest.mark.slow
def test_an_indexers_choice_is_what_attention_reads_also_in_a_follower_and_in_decoding():
    model = tiny_model("glm-5.2")
    _, inside, attention = captured(model, TOKENS)
    extend = nnx.capture(type(model).extend, nnx.Intermediate)
    _, decoded = jax.jit(extend)(model, TOKENS, model.init_cache(2, 9))
    for layer in range(len(model.blocks)):
        (choice,) = inside["blocks"][layer]["mixer"]["choice"]
        (weights,) = attention["blocks"][layer]["mixer"]["attention_weights"]
        is_chosen = (np.asarray(choice)[..., None] == np.arange(9)).any(-2)
        np.testing.assert_array_equal(np.asarray(weights)[:, 0] > 0, is_chosen)
        np.testing.assert_array_equal(np.sort(decoded["blocks"][layer]["mixer"]["choice"][0]), np.sort(choice))


SHOWN = {
    **dict.fromkeys(["block-sparse", "compressed", "dsa", "mla-dsa"], ("choice",)),
    **dict.fromkeys(["gated-deltanet", "kda"], ("log_decay", "output_gate", "write_gate")),
    **dict.fromkeys(["lightning", "mamba", "mamba2"], ("log_decay", "output_gate")),
    "deltanet": ("write_gate",),
    "gated-convolution": ("output_gate",),
}


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_shows_what_the_manual_lists(kind):
    layer = tiny_layer(kind)
    _, inside, attention = jax.eval_shape(captured, layer, np.zeros((2, 9, 16), np.float32))
    assert {name: [x.shape[:2] for x in sown] for name, sown in inside.items()} == {
        name: [(2, 9)] for name in SHOWN.get(kind, ())
    }
    assert [x.shape for x in jax.tree.leaves(attention)] == [(2, 2, 9, 9)] * isinstance(layer, SoftmaxMixer)


@pytest.fixture
def sowing_kind():
    class Sowing(Attention):
        kind = "test-sowing"

        def output(self, attended, x):
            self.sow(nnx.Intermediate, "attended", attended)
            return self.perturb("y", super().output(attended, x))

    yield Sowing
    del MIXERS["test-sowing"]


@pytest.mark.slow
@pytest.mark.filterwarnings("error::DeprecationWarning:jaxattn", f"error::DeprecationWarning:{__name__}")
def test_a_users_layer_may_sow_whether_or_not_anyone_captures(sowing_kind):
    model = tiny_model("full", "mixers.global.kind=test-sowing")
    names = model.weights().keys()
    logits, inside = nnx.capture(model, nnx.Intermediate, method_outputs=nnx.Intermediate)(TOKENS)
    assert inside["blocks"][0]["mixer"]["attended"][0].shape == (2, 9, 2, 8)
    assert inside["blocks"][0]["mlp"]["__call__"][0].shape == (2, 9, 16)
    assert relative_error(model(TOKENS), logits) < 1e-5
    assert relative_error(model.extend(TOKENS, model.init_cache(2, 9))[0], logits) < 1e-5
    assert model.weights().keys() == names
    check_mixer(sowing_kind, heads=2)
