"""A parameter's role, and not its path or its layer's class, decides how it is trained, counted and stored."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from jaxattn.errors import InputError
from jaxattn.layers import Mixer
from jaxattn.layers.declarations import check_flops
from jaxattn.layers.mixer import MIXERS
from jaxattn.layers.parts import projection_flops
from jaxattn.layers.roles import ParamRole
from jaxattn.model.cost import block_parameters, mlp_parameters
from jaxattn.model.decoder import Model
from jaxattn.model.parameter_groups import decayed_weights, muon_weights
from jaxattn.training.optimizers import auxiliary_weights, optimizer_for
from tests.models import tiny_config

MIXER = "blocks.0.mixer."
CONFIG_OVERRIDES = "mixers.global.kind=test-roles", "mixers.global.mlp=false", "train.optimizer=muon"


@pytest.fixture(autouse=True)
def unregistered():
    yield
    MIXERS.pop("test-roles", None)


def model_holding(make_parts, **class_attributes):
    """Returns an abstract model of width 16, whose one mixer has the attributes that `make_parts(rngs)` gives."""

    def constructor(self, width: int, *, rngs: nnx.Rngs):
        for name, part in make_parts(rngs).items():
            setattr(self, name, part)

    members = {
        "kind": "test-roles",
        "__module__": __name__,
        "__init__": constructor,
        "__call__": lambda self, x, segment_ids=None: x,
        "forward_flops": lambda self, lengths: np.ones_like(lengths),
        "cache_bytes": lambda self, length, entry_bytes: 0,
    }
    type("Mine", (Mixer,), members | class_attributes)
    return Model.abstract(tiny_config("full", *CONFIG_OVERRIDES))


def in_mixer(names):
    return {name.removeprefix(MIXER) for name in names if name.startswith(MIXER)}


def ones(*shape, **metadata):
    return nnx.Param(jnp.ones(shape), **metadata)


def test_any_projection_takes_the_update_of_its_linear_twin():
    def parts(rngs):
        return {
            "linear": nnx.Linear(16, 6, rngs=rngs),
            "to_heads": nnx.LinearGeneral(16, (2, 3), rngs=rngs),
            "from_heads": nnx.LinearGeneral((2, 8), 6, axis=(-2, -1), rngs=rngs),
            "einsum": nnx.Einsum("...d,hdk->...hk", (2, 16, 3), (2, 3), rngs=rngs),
            "per_head": nnx.Einsum("bthd,hdk->bthk", (2, 16, 6), rngs=rngs),
            "bare": ones(16, 6),
            "bare_from_heads": ones(2, 8, 6),
            "bare_to_heads": ones(16, 2, 3, matrix_axes=((0,), (1, 2))),
        }

    def laid_out(kernel, bias):
        arrays = {
            "linear.kernel": kernel,
            "to_heads.kernel": kernel.reshape(16, 2, 3),
            "from_heads.kernel": kernel.reshape(2, 8, 6),
            "einsum.kernel": kernel.reshape(16, 2, 3).transpose(1, 0, 2),
            "per_head.kernel": np.stack([kernel, kernel]),
            "bare": kernel,
            "bare_from_heads": kernel.reshape(2, 8, 6),
            "bare_to_heads": kernel.reshape(16, 2, 3),
            "linear.bias": bias,
            "to_heads.bias": bias.reshape(2, 3),
            "einsum.bias": bias.reshape(2, 3),
        }
        return {MIXER + name: array for name, array in arrays.items()}

    model = model_holding(parts)
    rng = np.random.default_rng(0)
    kernels = rng.normal(size=(2, 16, 6)).astype(np.float32)
    biases = rng.normal(size=(2, 6)).astype(np.float32)
    weights = laid_out(kernels[0], biases[0])
    gradients = laid_out(kernels[1], biases[1])
    optimizer = optimizer_for(tiny_config("full", *CONFIG_OVERRIDES).train, model, 0.01, list(weights))
    updates, _ = jax.device_get(jax.jit(lambda: optimizer.update(gradients, optimizer.init(weights), weights))())

    expected = laid_out(updates[MIXER + "linear.kernel"], updates[MIXER + "linear.bias"])
    for name in weights:
        np.testing.assert_allclose(updates[name], expected[name], atol=1e-6, err_msg=name)
    assert in_mixer(muon_weights(model)) == {name for name in in_mixer(weights) if "bias" not in name}


def test_flaxs_attention_is_trained_and_counted_as_ours_is():
    model = model_holding(lambda rngs: {"attention": nnx.MultiHeadAttention(2, 16, decode=False, rngs=rngs)})
    kernels = {f"attention.{name}.kernel" for name in ("query", "key", "value", "out")}
    assert in_mixer(muon_weights(model)) == in_mixer(decayed_weights(model)) == kernels
    assert projection_flops(model.mixers[0]) == 4 * 2 * 16 * 16


def test_tables_filters_and_gains_are_no_matrices():
    def parts(rngs):
        return {
            "table": nnx.Embed(100, 16, rngs=rngs),
            "filter": nnx.Conv(16, 16, 3, feature_group_count=16, rngs=rngs),
            "gain": nnx.Einsum("bthd,hd->bthd", (2, 8), rngs=rngs),
            "vector": ones(16),
        }

    model = model_holding(parts)
    assert not muon_weights(model) and projection_flops(model.mixers[0]) == 0
    assert in_mixer(decayed_weights(model)) == {"table.embedding", "filter.kernel"}
    with pytest.raises(InputError, match="projections alone cost 96"):
        check_flops(model.mixers[0], 16, 8)


def test_a_role_in_the_metadata_decides():
    def parts(rngs):
        return {
            "adamw": nnx.Linear(16, 4, use_bias=False, kernel_metadata={"role": ParamRole.ADAMW}, rngs=rngs),
            "table": ones(100, 16, role=ParamRole.EMBEDDING),
            "rates": ones(16, 4, role=ParamRole.NO_DECAY),
            "router": ones(16, 2, role=ParamRole.AUXILIARY),
        }

    model = model_holding(parts)
    assert in_mixer(muon_weights(model)) == in_mixer(auxiliary_weights(model)) == {"router"}
    assert in_mixer(decayed_weights(model)) == {"adamw.kernel", "table", "router"}
    assert projection_flops(model.mixers[0]) == 2 * 16 * (4 + 2)


def test_a_mixers_attributes_give_roles_to_what_they_name():
    def parts(rngs):
        return {name: nnx.Linear(16, 4, rngs=rngs) for name in ("gate", "gate_up", "router")}

    model = model_holding(parts, no_decay=("gate",), auxiliary=("router.kernel",))
    assert in_mixer(muon_weights(model)) == in_mixer(decayed_weights(model)) == {"gate_up.kernel", "router.kernel"}
    assert in_mixer(auxiliary_weights(model)) == {"router.kernel"}
    assert projection_flops(model.mixers[0]) == 3 * 2 * 16 * 4


def test_the_names_of_a_users_attributes_mean_nothing():
    model = model_holding(lambda rngs: {name: nnx.Linear(16, 4, rngs=rngs) for name in ("canon", "mlp")})
    assert in_mixer(muon_weights(model)) == {"canon.kernel", "mlp.kernel"}
    assert mlp_parameters(model) == 0 and block_parameters(model) == 2 * (16 * 4 + 4) + 16


def test_a_bare_array_without_the_models_width_is_not_held_against_a_layers_flops():
    model = model_holding(lambda rngs: {"bias_by_distance": ones(2, 1024), "matrix": ones(16, 4)})
    with pytest.raises(InputError, match="projections alone cost 128"):
        check_flops(model.mixers[0], 16, 8)


def test_only_large_weights_are_narrowed():
    def parts(rngs):
        return {
            "heads": nnx.LinearGeneral(16, (2, 3), dtype=jnp.bfloat16, rngs=rngs),
            "bare": ones(16, 4),
            "kernel": ones(16, 4, role=ParamRole.NO_DECAY),
            "order": nnx.Variable(jnp.arange(4)),
        }

    def narrow(weights):
        return in_mixer(name for name, weight in weights.items() if weight.dtype == jnp.bfloat16)

    model = model_holding(parts)
    stored = jax.eval_shape(lambda weights: model.in_dtype(weights.items(), "bfloat16"), model.weights())
    assert narrow(stored) == {"heads.kernel", "bare"} and stored[MIXER + "order"].dtype == jnp.int32
    # Nothing says to which type a call converts the bare matrix, so serving leaves it as it is.
    assert narrow(jax.eval_shape(Model.in_compute_dtype, model).weights()) == {"heads.kernel"}


@pytest.mark.parametrize(
    ("shape", "metadata", "message"),
    [
        ((4, 4), {"role": "matrix"}, "the role of part must be a .*ParamRole, not 'matrix'"),
        ((4,), {"role": ParamRole.MATRIX}, r"part has shape \(4,\), so it can't be a matrix"),
        ((4, 4), {"matrix_axes": ((0,), (2,))}, r"can't be a matrix from axes \(0,\) to \(2,\)"),
        ((4, 4), {"matrix_axes": ((1,), (-1,))}, "can't be a matrix"),
        ((4, 4), {"matrix_axes": (0, 1)}, "matrix_axes of part must be two tuples"),
    ],
)
def test_an_impossible_role_is_refused(shape, metadata, message):
    with pytest.raises(InputError, match=rf"mixers\.global: .*{message}"):
        model_holding(lambda rngs: {"part": ones(*shape, **metadata)})


def test_the_built_in_layers_give_muon_their_projections_and_decay_no_filter_or_rate():
    for architecture in ("mamba", "kimi-linear", "dsa"):
        model = Model.abstract(tiny_config(architecture, "model.canon_taps=4"))
        kernels = {name for name in model.weights() if name.endswith(".kernel")}
        projections = {name for name in kernels if not name.endswith(("conv.kernel", "canon.kernel"))}
        assert muon_weights(model) == projections
        assert decayed_weights(model) == projections | {"embedding", "unembedding"}
        assert auxiliary_weights(model) == {name for name in model.weights() if ".indexer." in name}
