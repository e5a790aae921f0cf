"""Layers that follow another's keys and values, or its indexer's choice: in a model of ours, and in a user's."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from jaxattn.config import kinds
from jaxattn.errors import InputError
from jaxattn.layers import Attention
from jaxattn.layers.parts import projection_flops
from jaxattn.model.batch import Batch
from jaxattn.model.cost import cost
from jaxattn.model.decoder import Model
from jaxattn.model.loss import summed_losses
from tests.model.test_cache import in_pieces
from tests.models import random_model, random_tokens, relative_error, tiny_config, tiny_layer
from tests.ops.harness import assert_close

X = np.random.default_rng(0).normal(size=(2, 13, 16)).astype(np.float32)
IDS = np.array([[0] * 4 + [1] * 9, [0] * 11 + [-1] * 2])


def follower_of(owner, kind, **keywords):
    """A follower with the owner's own weights, as far as it has any."""
    follower = tiny_layer(kind, **keywords)
    weights = nnx.to_flat_state(nnx.state(owner))
    wanted = set(nnx.to_flat_state(nnx.state(follower)).paths)
    nnx.update(follower, nnx.from_flat_state([(path, weight) for path, weight in weights if path in wanted]))
    return follower


@pytest.mark.parametrize(
    ("kind", "keywords", "follows"),
    [
        ("attention", {"qk_norm": "rms"}, {"shared_kv": True}),
        pytest.param(
            "window", {"sink_tokens": 2, "cache_positions": True}, {"shared_kv": True}, marks=pytest.mark.slow
        ),
        pytest.param("mla-dsa", {}, {"shared_choice": True}, marks=pytest.mark.slow),
        pytest.param("block-sparse", {}, {"shared_choice": True, "shared_kv": True}, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_a_follower_with_its_owners_weights_and_input_gives_its_owners_output(kind, keywords, follows):
    owner = tiny_layer(kind, **keywords)
    follower = follower_of(owner, kind, **keywords, **follows)

    @jax.jit
    def whole(owner, follower):
        *of_owner, shared = owner.call_and_share(X, IDS)
        probes = [layer.attention_rows(X, IDS, shared)(jnp.arange(13)) for layer in (owner, follower)]
        return (*of_owner, probes[0]), (*follower.with_losses(X, IDS, shared=shared), probes[1])

    assert_close(*whole(owner, follower), 1e-6)

    @jax.jit
    def step(owner, follower, x, caches):
        y, cache, shared = owner.extend_and_share(x, caches[0])
        followers_y, followers_cache = follower.extend(x, caches[1], shared=shared)
        return y, followers_y, (cache, followers_cache)

    caches = owner.init_cache(2, 13), follower.init_cache(2, 13)
    for piece in np.split(X, [6, 7], axis=1):
        y, followers_y, caches = step(owner, follower, piece, caches)
        assert relative_error(followers_y, y) < 1e-6
    assert sum(x.nbytes for x in jax.tree.leaves(caches[1])) == 2 * (follower.cache_bytes(13, 4) + 8)  # two counts


def test_a_follower_refuses_what_it_would_misread():
    owner, window, follower = tiny_layer("attention"), tiny_layer("window"), tiny_layer("window", shared_kv=True)
    with pytest.raises(InputError, match="has shared_kv=True, so it needs shared="):
        jax.eval_shape(follower, X)
    with pytest.raises(InputError, match=r"needs 2 key/value heads of 8, cached for .*window=4.* given 2 key/value"):
        jax.eval_shape(lambda: follower(X, shared=owner.call_and_share(X)[-1]))
    with pytest.raises(InputError, match=r"from decoding, but was given .* from a whole pass"):
        jax.eval_shape(lambda: follower.extend(X, follower.init_cache(2, 13), shared=window.call_and_share(X)[-1]))


def indexer_gradients(model, phase, remat):
    def kl(weights):
        batch = Batch(*random_tokens(2, 2, 13), IDS)
        return summed_losses(model.with_weights(weights), batch, phase=phase, packed=True, remat=remat)["indexer_kl"]

    return jax.device_get(jax.jit(jax.value_and_grad(kl))(model.weights()))


@pytest.mark.slow
@pytest.mark.parametrize(("phase", "remat"), [("train", True), ("dense", False)])
def test_an_indexer_learns_the_mean_kl_of_the_layers_that_it_serves(phase, remat):
    """With no layer adding anything, all get one input. So a follower is then a layer with a copy of the indexer."""
    sharing = random_model(tiny_config("glm-5.2", "pattern=[sparse, follower, follower]", "model.depth=3"))
    weights = {
        name: x * (not name.endswith(("out.kernel", "mlp.down.kernel"))) for name, x in sharing.weights().items()
    }
    weights |= {f"blocks.{layer}.mixer_norm.scale": weights["blocks.0.mixer_norm.scale"] for layer in (1, 2)}
    sharing = sharing.with_weights(weights)
    for name in [name for name in weights if ".indexer." in name or ".q_down." in name or ".q_norm." in name]:
        weights |= {name.replace(".0.", f".{layer}."): weights[name] for layer in (1, 2) if ".0." in name}
    apart = Model.abstract(tiny_config("glm-5.2", "pattern=[sparse]", "model.depth=3")).with_weights(weights)

    loss, gradients = indexer_gradients(sharing.with_weights(weights), phase, remat)
    summed_loss, separate_gradients = indexer_gradients(apart, phase, False)
    assert loss == pytest.approx(summed_loss / 3, rel=1e-5)
    for name, gradient in gradients.items():
        if ".indexer." in name:
            mean = np.mean([separate_gradients[name.replace(".0.", f".{layer}.")] for layer in range(3)], axis=0)
            assert relative_error(gradient, mean) < 1e-4
        else:
            assert not gradient.any()


@pytest.mark.slow
@pytest.mark.parametrize("architecture", ["gemma4", "glm-5.2"])
def test_any_pieces_give_the_full_pass(architecture):
    model, tokens = random_model(tiny_config(architecture, "model.canon_taps=2")), random_tokens(2, 16)
    logits, _ = in_pieces(model, tokens, [1, 6, 1, 1, 6, 1])
    assert relative_error(logits, model(tokens)) < 1e-4


def test_each_follows_the_last_layer_of_its_owners_name():
    config = tiny_config("glm-5.2", "pattern=[sparse, sparse, follower, follower]", "model.depth=7")
    assert [owners.get("choice") for owners in config.owners] == [None, None, 1, 1, None, None, 5]
    assert config.sharing_groups == [[0], [1, 2, 3], [4], [5, 6]]
    served = [mixer.layers_served for mixer in Model.abstract(config).mixers if mixer.indexer]
    assert served == [1, 3, 1, 2]


def test_a_follower_takes_its_owners_keys_and_keeps_its_owner_under_another_mask():
    config = tiny_config("gemma4", "mixers.local.window=3", "mixers.global.kv_heads=2")
    assert (config.mixer("local-follower").window, config.mixer("global-follower").kv_heads) == (3, 2)
    assert type(config).parse(config.model_dump()).mixer("local-follower") == config.mixer("local-follower")
    windows = config.with_mixers(lambda mixer: kinds.windowed(mixer, 2))
    assert windows.owners == config.owners == [{}, {}, {"kv": 0}, {"kv": 1}]


def test_a_follower_costs_no_cache_or_no_indexer():
    local, full, *followers = (model := Model.abstract(tiny_config("gemma4"))).mixers
    figures = cost(model, 100, 0)
    assert figures.cache_bytes == local.cache_bytes(100, 2) + full.cache_bytes(100, 2) == (4 + 100) * 16 * 2
    assert figures.decode_bytes_per_token == 2 * figures.cache_bytes  # a follower reads it again
    assert full.decode_flops(100) - followers[1].decode_flops(100) == 2 * 2 * 16 * 8

    owner, follower = Model.abstract(tiny_config("glm-5.2")).mixers
    assert (owner.cache_bytes(100, 1), follower.cache_bytes(100, 1)) == (100 * (12 + 8), 100 * 12)
    assert follower.decode_bytes(100, 1) == 4 * 12
    assert follower.decode_score_flops(100) == 4 * 2 * 2 * 12
    # In training it scores the 4 chosen tokens again, for its own KL.
    attention, index_score = 2 * 2 * (12 + 8), 2 * 2 * (8 + 1)
    expected = 3 * projection_flops(follower) + 4 * (3 * attention + 2 * 2 * 12 + 3 * index_score)
    assert follower.train_flops(np.array([100.0]), "train") == expected


class Louder(Attention):
    kind = "test-louder"

    def __call__(self, x, segment_ids=None):
        return 2 * super().__call__(x, segment_ids)


@pytest.mark.parametrize(
    ("architecture", "override", "message"),
    [
        ("glm-5.2", "pattern=[follower, sparse]", "choice_from=sparse needs a layer of that name before"),
        ("glm-5.2", "mixers.follower.choice_from=sprase", "choice_from=sprase needs a layer of that name"),
        ("glm-5.2", "mixers.follower.top_k=2", "needs a choice of 2 tokens, but mixers.sparse has a choice of 4"),
        ("glm-5.2", "mixers.follower.kv_from=sparse", "unknown key 'mixers.follower.kv_from'"),
        ("gemma4", "mixers.global-follower.kv_from=local-follower", "names a follower; name its owner, local"),
        ("gemma4", "mixers.global-follower.kv_from=local", "needs 1 key/value heads of 8, but mixers.local has"),
        ("gemma4", "mixers.global.kind=test-louder", "test-louder is not one"),
        ("lfm2", "mixers.global.kv_from=conv", "kind gated-convolution, which has no kv to share"),
    ],
)
def test_a_wrong_owner_is_refused(architecture, override, message):
    with pytest.raises(InputError, match=message):
        Model.abstract(tiny_config(architecture, override))
