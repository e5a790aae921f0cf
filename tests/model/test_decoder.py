import chex
import jax
import jax.extend
import jax.numpy as jnp
import numpy as np
import pytest

from jaxattn.cli.arguments import parse_overrides
from jaxattn.config import presets
from jaxattn.config.run import read_run_config
from jaxattn.errors import InputError
from jaxattn.model.block import Stream
from jaxattn.model.cost import parameters
from jaxattn.model.decoder import Model
from jaxattn.ops.backends import record_choices
from tests.models import KINDS, random_tokens, relative_error, tiny_config, tiny_model

CATALOGUE = [
    *("full", "window", "local-global", "gated-deltanet", "deltanet-hybrid", "linear", "dsa", "streaming"),
    *("longformer", "gemma2", "gpt-oss", "mimo", "olmo3", "trinity", "mla", "deepseek-v3.2", "lightning"),
    *("deltanet", "deltanet-window", "kimi-linear", "mamba", "mamba2", "nemotron-h", "granite-hybrid"),
    *("qwen4", "glm-5.2", "deepseek-v4", "gemma4", "lfm2"),
]


@pytest.mark.slow
def test_l_layers_of_window_w_reach_l_times_w_minus_1_plus_1_tokens():
    model, length = tiny_model("window", "model.depth=6"), 24

    def last_token_after_each_layer(x):
        stream, outputs = Stream(x, {}, None), []
        for block in model.blocks:
            stream, _, _ = block(stream, None, "train")
            outputs.append(stream.x[0, -1].sum())
        return jnp.stack(outputs)

    x = np.random.default_rng(0).normal(size=(1, length, 16)).astype(np.float32)
    reached = np.asarray(jax.jit(jax.jacrev(last_token_after_each_layer))(x)).any(axis=(1, 3))
    for layers, row in enumerate(reached, 1):
        assert row.tolist() == (np.arange(length) >= length - (layers * (4 - 1) + 1)).tolist()


@pytest.mark.parametrize(
    ("limited", "dense"),
    [("window", "full"), ("dsa", "full"), pytest.param("deepseek-v3.2", "mla", marks=pytest.mark.slow)],
)
def test_a_span_that_covers_the_text_is_dense_attention(limited, dense):
    model, tokens = tiny_model(limited, "model.window=12", "model.top_k=12"), random_tokens(2, 12)
    control = Model.abstract(tiny_config(dense)).with_weights(model.weights())
    assert relative_error(model(tokens), control(tokens)) < 1e-5


def test_packed_documents_are_read_as_if_alone():
    model, tokens = tiny_model("deltanet-hybrid"), random_tokens(3, 6)
    packed = np.concatenate([[-1, 99], tokens.ravel(), [-1]])[None]  # padding may hold any id
    segment_ids = np.array([[-1] * 2 + [4] * 6 + [0] * 6 + [4] * 6 + [-1]])
    logits = model(packed, segment_ids)
    assert relative_error(logits[0, 2:-1].reshape(3, 6, -1), model(tokens)) < 1e-4
    chex.assert_tree_all_finite(logits)


@pytest.mark.parametrize("token", [-1, 32])
def test_a_token_outside_the_vocabulary_gives_nan(token):
    tokens = random_tokens(2, 12)
    tokens[0, -1] = token
    assert np.isnan(tiny_model("full")(tokens)[:, -1]).all(-1).tolist() == [True, False]


def types_of_arithmetic(model):
    """Of the inputs of every product with a weight matrix, and of every op, in a full pass and in decoding."""
    tokens, matrices = random_tokens(1, 7), {weight.shape for weight in model.weights().values() if weight.ndim == 2}

    def products(jaxpr):
        for equation in jaxpr.eqns:
            if equation.primitive.name == "dot_general" and equation.invars[1].aval.shape in matrices:
                yield from (operand.aval.dtype.name for operand in equation.invars)
            for inner in jax.extend.core.jaxprs_in_params(equation.params):
                yield from products(inner)

    def run(model):
        cache = model.init_cache(1, 16)
        return model.forward(tokens).hidden, cache, *model.extend(tokens, cache)

    with record_choices() as choices:
        jaxpr, (hidden, cache, logits, extended) = jax.make_jaxpr(run, return_shape=True)(model)
    assert (hidden.dtype, logits.dtype) == (jnp.bfloat16, jnp.float32)
    chex.assert_trees_all_equal_shapes_and_dtypes(cache, extended)
    return set(products(jaxpr.jaxpr)), {choice.call["dtype"] for choice in choices}


@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_computes_in_bfloat16_over_float32_weights(kind):
    model = Model.abstract(tiny_config("full", f"mixers.global.kind={kind}", "model.dtype=bfloat16"))
    assert {weight.dtype for weight in model.weights().values()} == {np.dtype("float32")}
    calls_no_op = kind == "gated-convolution"
    assert types_of_arithmetic(model) == ({"bfloat16"}, set() if calls_no_op else {"bfloat16"})


def test_a_layer_that_computes_in_float32_would_be_seen():
    model = Model.abstract(tiny_config("gated-deltanet", "model.dtype=bfloat16"))
    model.mixers[0].qkv.dtype = jnp.dtype("float32")
    model.mixers[0].dtype = jnp.dtype("float32")
    assert all("float32" in types for types in types_of_arithmetic(model))


def test_the_catalogue_is_what_ships():
    assert presets.preset_names("architecture") == sorted(CATALOGUE)


@pytest.mark.parametrize(("size", "expected"), [("25m", 25e6), ("125m", 125e6)])
def test_sizes_have_their_parameters(size, expected):
    config = read_run_config("full", parse_overrides([f"size={size}", "model.vocab_size=256"]))
    assert parameters(Model.abstract(config)) == pytest.approx(expected, rel=0.02)


def test_a_presets_depth_grows_to_hold_its_pattern_but_a_given_depth_is_checked():
    assert read_run_config("lightning").layers == ["linear"] * 7 + ["global"]
    assert read_run_config("lightning", parse_overrides(["size=25m"])).model.depth == 12
    with pytest.raises(InputError, match="leaves out the 'global' mixer; the least is 8"):
        read_run_config("lightning", parse_overrides(["model.depth=6"]))


def test_a_small_window_follows_the_size_unless_it_is_given():
    assert read_run_config("gpt-oss", parse_overrides(["model.window=64"])).spans == [("window", 16)]
    assert read_run_config("gpt-oss", parse_overrides(["mixers.local.window=64"])).spans == [("window", 64)]
    config = read_run_config("gpt-oss")
    assert type(config).parse(config.model_dump()).spans == config.spans == [("window", 8)]


@pytest.mark.parametrize(
    ("architecture", "override", "message"),
    [
        ("streaming", "mixers.local={cache_positions: true, softcap: 5}", "can't be combined"),
        ("mamba2", "mixers.ssm.groups=3", "groups=3 must divide"),
        ("deltanet", "mixers.delta.key_heads=3", "key_heads=3 must divide"),
        ("deepseek-v3.2", "mixers.sparse.index_dim=2", "index_dim=2 is less than"),
        ("dsa", "mixers.sparse.sink_tokens=4", "unknown key 'mixers.sparse.sink_tokens'"),
        ("full", "model.rope_scaling={kind: yarn, factor: 2}", "yarn needs original_length"),
        ("full", "mixers.global.kind=mamba3", "did you mean 'mamba.?'.* --plugin"),
    ],
)
def test_a_wrong_mixer_is_refused(architecture, override, message):
    with pytest.raises(InputError, match=message):
        Model.abstract(tiny_config(architecture, override))
