"""`jaxattn retrofit`."""

from typing import Annotated, Any

import typer

from jaxattn.cli.arguments import NoTune, StoredModel, parse_overrides, show_numbers
from jaxattn.cli.plugins import Plugins
from jaxattn.runtime import terminal
from jaxattn.runtime.units import binary_bytes


def retrofit(
    model: StoredModel,
    out: Annotated[str, typer.Option(metavar="DIR", help="The new run folder.")],
    overrides: Annotated[
        list[str] | None,
        typer.Argument(metavar="[KEY=VALUE]...", help="As in full_layers=8 model.window=512 train.steps=100."),
    ] = None,
    to: Annotated[str, typer.Option(metavar="ARCHITECTURE", help="What its attention becomes.")] = "dsa",
    data: Annotated[
        str | None, typer.Option(help="Text to learn from; windows alone need none.", show_default="a run's own")
    ] = None,
    no_tune: NoTune = False,
    plugin: Plugins = None,
) -> None:
    """Convert a model's attention to sparse attention, windows or recurrent layers, one layer at a time.

    A budget such as train.steps adds a phase that trains everything. The same command again resumes.
    """
    from jaxattn.retrofit import retrofit

    result = retrofit(model, out, data, parse_overrides(overrides), to=to, tune=not no_tune)
    for change in result["changes"]:
        print(f"{_layers_text(change['layers'])}: {_mixer_text(change['before'])} -> {_mixer_text(change['after'])}")
    if "full_layers" in result:
        print(f"{_layers_text(result['full_layers'])}: kept by full_layers")
    if result["changes"]:
        _show_cache(result)
    else:
        print("No layer was converted.")
    numbers = _other_numbers(result)
    if numbers:
        print()
        show_numbers(numbers)


def _layers_text(layers: list[int]) -> str:
    """Words the numbers of some layers, as in `Layers 0-3, 5`."""
    firsts = [layer for layer in layers if layer - 1 not in layers]
    lasts = [layer for layer in layers if layer + 1 not in layers]
    ranges = [str(first) if first == last else f"{first}-{last}" for first, last in zip(firsts, lasts, strict=True)]
    noun = "Layer" if len(layers) == 1 else "Layers"
    return f"{noun} {', '.join(ranges)}"


def _mixer_text(outline: dict[str, Any]) -> str:
    """Words a mixer, as in `window (window=256, sink_tokens=4)`."""
    keys = [f"{key}={value}" for key, value in outline.items() if key != "kind"]
    return f"{outline['kind']} ({', '.join(keys)})" if keys else outline["kind"]


def _show_cache(result: dict[str, Any]) -> None:
    rows = []
    for label, key in (("cached", "cache_bytes"), ("read for a token", "decode_bytes_per_token")):
        rows.append([label, binary_bytes(result[f"{key}_before"]), binary_bytes(result[f"{key}_after"])])
    print()
    terminal.show_table([f"at {result['cache_length']:,} tokens", "before", "after"], rows)


def _other_numbers(result: dict[str, Any]) -> dict[str, Any]:
    """Returns the result without what has been shown, and without the counts of layers that it has none of."""
    left_out = {key for key in ("indexers", "new_mixers") if not result[key]}
    left_out |= {"changes", "full_layers"}
    left_out |= {key for key in result if key.startswith(("cache_", "decode_bytes_"))}
    return {key: value for key, value in result.items() if key not in left_out}
