"""Says what a conversion has changed: the layers, and what they cache and read."""

from typing import Any

from jaxattn.config.mixers import MixerSettings, span_of
from jaxattn.config.run import RunConfig
from jaxattn.model.cost import cost
from jaxattn.model.decoder import Model

# With the kind and the window or top-k, these say which tokens a layer reads.
_KEYS_OF_A_MASK = ("sink_tokens", "global_every", "within", "block", "choice_from", "kv_from")


def changed_layers(before: RunConfig, after: RunConfig, layers: list[int]) -> list[dict[str, Any]]:
    """Groups the layers by what each was and what it is now."""
    groups: dict[tuple[str, str], list[int]] = {}
    for layer in layers:
        groups.setdefault((before.layers[layer], after.layers[layer]), []).append(layer)
    return [
        {"layers": group, "before": _outline(before.mixer(old)), "after": _outline(after.mixer(new))}
        for (old, new), group in groups.items()
    ]


def _outline(mixer: MixerSettings) -> dict[str, Any]:
    """Returns a mixer's kind, and those of its keys that limit what it reads."""
    outline: dict[str, Any] = {"kind": mixer.kind}
    span = span_of(mixer)
    if span:
        outline.update([span])
    keys = dict(mixer)
    return outline | {key: keys[key] for key in _KEYS_OF_A_MASK if keys.get(key)}


def cache_sizes(before: RunConfig, after: RunConfig, length: int) -> dict[str, int]:
    """Returns the bytes that a sequence of that length caches, and that its next token reads, in both models."""
    sizes = {"cache_length": length}
    for when, config in (("before", before), ("after", after)):
        costs = cost(Model.abstract(config), length, dense_fraction=0)
        sizes[f"cache_bytes_{when}"] = costs.cache_bytes
        sizes[f"decode_bytes_per_token_{when}"] = costs.decode_bytes_per_token
    return sizes
