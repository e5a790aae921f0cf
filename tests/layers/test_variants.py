"""A new softmax layer brings its own mask and its own place among the kinds."""

import dataclasses

import numpy as np
import pytest

from jaxattn.config import kinds
from jaxattn.layers import Attention
from jaxattn.layers.mask import Mask
from jaxattn.layers.mixer import MIXERS
from jaxattn.layers.parts import projection_flops
from jaxattn.layers.softmax_mixer import Variant
from jaxattn.model.decoder import Model
from tests.models import tiny_config


@dataclasses.dataclass(frozen=True)
class EveryOther(Mask):
    def read(self, lengths):
        return np.ceil(lengths / 2)


@pytest.fixture
def dilated():
    class Dilated(Attention):
        kind = "test-dilated"
        variant = Variant(family="attention", mask="dilated")
        mask = EveryOther()

    yield tiny_config("full", "mixers.global.kind=test-dilated", "model.qk_norm=rms")
    del MIXERS["test-dilated"]


def test_a_layer_that_names_its_family_can_be_swapped_within_it(dilated):
    mixer = dilated.mixer("global")
    assert kinds.has_softmax(mixer) and not kinds.has_indexer(mixer)
    assert (kinds.dense(mixer).kind, kinds.dense(mixer).qk_norm) == ("attention", "rms")
    assert kinds.windowed(mixer, 3).kind == "window"
    assert kinds.indexed(mixer, 3) is None  # an indexer couldn't keep to its mask


def test_its_costs_follow_from_its_mask(dilated):
    (layer,) = Model.abstract(dilated).mixers
    assert layer.decode_flops(10) == projection_flops(layer) + 5 * (2 * 2 * 16)
    assert layer.decode_bytes(10, 2) == layer.cache_bytes(10, 2) / 2
