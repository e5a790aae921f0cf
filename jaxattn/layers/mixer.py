"""The interface of every layer that mixes over time. The model, trainer and report use it, and never ask its kind."""

import abc
from typing import Any, ClassVar, Literal, get_args

import numpy as np
from flax import nnx
from jaxtyping import Array, Float, Int, PyTree

from jaxattn.errors import InputError, unknown
from jaxattn.layers import blank_padding
from jaxattn.layers.sharing import Shared
from jaxattn.runtime.registry import register

Activations = Float[Array, "batch time width"]
# A document is a run of one id, and a negative id is padding. None is one document in each sequence.
SegmentIds = Int[Array, "batch time"] | None
# How many of each sequence's tokens are real. They come first, and padding follows. None is all of them.
SeqLengths = Int[Array, " batch"] | None
# "dense" is the first `train.dense_fraction` of the steps, for a model with a mixer that asks for it.
Phase = Literal["dense", "train", "inference"]
AuxLosses = dict[str, Float[Array, "batch time"]]
# For each of some tokens, the length of its document so far, itself included; and what each of them costs.
Lengths = Float[np.ndarray, " tokens"]
Flops = Float[np.ndarray, " tokens"]

MIXERS: dict[str, type["Mixer"]] = {}
_METHODS_WITH_PADDING = {
    "__call__": blank_padding.by_segment_ids,
    "with_losses": blank_padding.by_segment_ids,
    "call_and_share": blank_padding.by_segment_ids,
    "extend": blank_padding.by_seq_lengths,
    "extend_and_share": blank_padding.by_seq_lengths,
}


def check_phase(phase: Phase) -> None:
    if phase not in get_args(Phase):
        raise unknown("phase", phase, get_args(Phase))


class Mixer(nnx.Module, abc.ABC):
    """The base class of the layers, ours and yours.

    A subclass's `__init__` takes the model's width, then keywords. Its annotated keywords are its config keys, except
    for `rngs`, `dtype`, `depth`, `layer` and `norm_eps`, which the model gives to a signature that names them.

    Its `__call__`, `with_losses` and `extend` get ones at the padding of `x`, whatever the caller had there.

    Attributes:
        kind: The name by which a config asks for this layer.
        no_decay: Attributes whose parameters take no weight decay. By default, vectors take none either.
        auxiliary: Attributes whose parameters learn from the auxiliary losses alone, and are clipped apart.
        has_dense_phase: Whether training starts with `phase="dense"`.
        splits_time: Whether `__call__` and `with_losses` take `shard=`, one device's part of each sequence under
            sequence parallelism. Otherwise every device gives the layer the whole sequence.
        span_key: The keyword that limits how many tokens a query reads, if there is one.
        compiler_bytes: What XLA needs on a CPU to compile each family of kernels that the layer has, as measured.
            Layers that have the same family share that.
    """

    kind: ClassVar[str]
    no_decay: ClassVar[tuple[str, ...]] = ()
    auxiliary: ClassVar[tuple[str, ...]] = ()
    has_dense_phase: bool = False
    splits_time: ClassVar[bool] = False
    span_key: ClassVar[str | None] = None
    compiler_bytes: ClassVar[dict[str, int]] = {}
    # A built-in layer raises it when its maths changes, so that stored comparisons train it again.
    revision: ClassVar[int] = 1

    def __init_subclass__(cls, **keywords: Any) -> None:
        super().__init_subclass__(**keywords)
        register(MIXERS, cls, "kind")
        for name, with_blank_padding in _METHODS_WITH_PADDING.items():
            if name in vars(cls):
                setattr(cls, name, with_blank_padding(vars(cls)[name]))

    @abc.abstractmethod
    def __call__(self, x: Activations, segment_ids: SegmentIds = None) -> Activations:
        """Returns the output for whole sequences. A token reads only itself and the earlier tokens of its document.

        Args:
            x: The input, `[batch, time, width]`.
            segment_ids: `[batch, time]`. A document is a run of one id, and a negative id is padding. None is one
                document in each sequence.
        """

    def with_losses(
        self, x: Activations, segment_ids: SegmentIds = None, phase: Phase = "train", **keywords: Any
    ) -> tuple[Activations, AuxLosses]:
        """Returns the output, and `[batch, time]` losses by name, which training adds to the language loss."""
        return self(x, segment_ids, **keywords), {}

    def init_cache(self, batch: int, max_length: int) -> PyTree:
        """Returns an empty cache for `batch` sequences of up to `max_length` tokens."""
        raise InputError(f"{type(self).__name__} can't decode: it has no init_cache and extend")

    def extend(self, x: Activations, cache: Any, seq_lengths: SeqLengths = None) -> tuple[Activations, PyTree]:
        """Continues one document in each sequence, with the output that `__call__` gives for all of it.

        Args:
            x: A prompt, a piece of one, or one token: `[batch, time, width]`.
            cache: From `init_cache` or the last call. It isn't changed; a new one is returned.
            seq_lengths: `[batch]`, how many tokens of `x` are real. They come first, and the rest are ignored.

        Running past the cache's `max_length` raises an error, or under `jit` gives NaN. So does a cache whose `lengths`
        were lowered, unless it `can_truncate`.
        """
        raise InputError(f"{type(self).__name__} can't decode: it has no extend")

    def head_axes(self, devices: int) -> dict[str, int]:
        """Says how `shard_heads` splits the layer over so many devices.

        Returns:
            The axis that runs over heads, by a parameter's dotted path, or by an attribute for all the parameters in
            it. Any other parameter stays whole. Counted from the end, an axis also fits a stack of layers.
        """
        raise InputError(f"{type(self).__name__} can't be split by heads: it has no head_axes")

    @abc.abstractmethod
    def forward_flops(self, lengths: Lengths) -> Flops:
        """Returns each token's FLOPs at inference, given its document's length so far. A multiply-add counts two."""

    def train_flops(self, lengths: Lengths, phase: Phase) -> Flops:
        """Returns each token's FLOPs with the backward pass, which by default costs twice the forward."""
        return 3 * self.forward_flops(lengths)

    def decode_flops(self, length: int) -> float:
        """Returns the FLOPs of the token that brings a cache to `length`."""
        return float(self.forward_flops(np.array([length], float))[0])

    def decode_score_flops(self, length: int) -> float:
        """Returns the part of `decode_flops` that compares the token with earlier ones."""
        return 0.0

    @abc.abstractmethod
    def cache_bytes(self, length: int, entry_bytes: int) -> int:
        """Returns the size of one sequence's cache, if a cached activation takes `entry_bytes`."""

    def decode_bytes(self, length: int, entry_bytes: int) -> int:
        """Returns how much of the cache one decoding step reads."""
        return self.cache_bytes(length, entry_bytes)

    def kept_bytes(self, length: int) -> int:
        """Returns the bytes that a token keeps for the backward pass, beyond arrays of the projections' sizes."""
        return 0

    def kept_bytes_on_cpu(self, length: int) -> int:
        """Returns what a token keeps beyond `kept_bytes` on a CPU, where no kernel recomputes it."""
        return 0

    def scratch_bytes(self, tokens: int) -> int:
        """Returns the bytes that a step on so many tokens needs briefly, beyond arrays of the projections' sizes."""
        return 0

    def reads(self, length: int) -> Float[np.ndarray, "length length"]:
        """Returns a schematic for reports: how much each query reads from each token, from 0 to 1."""
        return np.tri(length)

    def first_token_mass(
        self, x: Activations, segment_ids: SegmentIds, shared: Shared | None = None
    ) -> Float[Array, "batch time heads"] | None:
        """Returns the share of each query's attention that the first token gets, or None without a softmax."""
        return None
