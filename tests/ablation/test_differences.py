"""A style that reaches only some arms is listed for the others."""

import pytest

from jaxattn.ablation.differences import differences
from jaxattn.layers import Mixer
from jaxattn.layers.mixer import MIXERS
from tests.models import tiny_config


@pytest.fixture(autouse=True)
def plugin():
    class Plain(Mixer):
        kind = "test-plain"

        def __init__(self, width: int, *, heads: int): ...

    yield
    del MIXERS["test-plain"]


def listed(*style):
    configs = {name: tiny_config(name, *style) for name in ("full", "mla", "gated-deltanet")}
    return differences(configs | {"mine": tiny_config("full", "mixers.global.kind=test-plain", *style)})


def test_a_mixer_without_a_keyword_for_the_shared_style_says_so():
    assert listed("model.qk_norm=rms", "model.output_gate=true") == {
        "full": ["1 x attention"],
        "mla": ["1 x mla, takes no qk_norm"],
        "gated-deltanet": ["1 x gated-deltanet"],
        "mine": ["1 x test-plain, takes no qk_norm, takes no output_gate"],
    }


def test_a_style_that_no_arm_has_is_not_listed():
    assert listed()["mine"] == ["1 x test-plain"]
