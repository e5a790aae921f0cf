"""`jaxattn eval`."""

import itertools
import re
from pathlib import Path
from typing import Annotated, Any

import typer

import jaxattn
from jaxattn.cli.arguments import (
    AsJson,
    Step,
    names_and_overrides,
    show_json,
    show_numbers,
)
from jaxattn.cli.plugins import Plugins
from jaxattn.errors import InputError
from jaxattn.runtime import terminal

_FIGURES = Path("runs/figures")
_PASSED_ON = {"tokens", "sequences", "score_from", "window", "sink_tokens", "top_k", "batch", "step"}
_PASSED_ON |= {"needle", "first_token", "share", "far_context", "attention_map"}
_COLUMNS = {"model": "", "step": ",", "length": ",", "loss": ".4f", "perplexity": ".2f", "bits_per_byte": ".4f"}
_COLUMNS |= {"accuracy": ".3f", "far_context_gain": "z.3f", "attention_share": ".3f"}


def _count(help: str, default: str | bool = False) -> Any:
    return typer.Option(metavar="N", help=help, show_default=default)


def evaluate(
    words: Annotated[
        list[str],
        typer.Argument(
            metavar="MODEL... [KEY=VALUE]...",
            help="Run folders, an ablation's folder, or Hugging Face names or folders. Keys say how to read the text, "
            "as in data.text_field=body, or stretch RoPE, as in model.rope_base=1e6.",
        ),
    ],
    data: Annotated[str | None, typer.Option(help="Text to score.", show_default="a run's test text")] = None,
    length: Annotated[
        str | None, _count("Tokens in a sequence; or several, as in 256,1024.", "a run's own, or 2048")
    ] = None,
    sequences: Annotated[int | None, _count("Score the first N sequences.")] = None,
    tokens: Annotated[int | None, _count("Score an even sample of sequences, with about N tokens.")] = None,
    score_from: Annotated[int, _count("Read each sequence's first N tokens without scoring them.")] = 0,
    window: Annotated[int | None, _count("Make every attention layer read only the last N tokens.")] = None,
    sink_tokens: Annotated[int, _count("With --window, also the first N.")] = 0,
    top_k: Annotated[int | None, _count("Make every indexer choose N tokens.")] = None,
    needle: Annotated[bool, typer.Option("--needle", help="Test recall of a key, over length and depth.")] = False,
    first_token: Annotated[
        bool, typer.Option("--first-token", help="Measure each layer's attention to the first token.")
    ] = False,
    share: Annotated[
        bool, typer.Option("--share", help="Measure how much of the real attention the mask or indexer keeps.")
    ] = False,
    far_context: Annotated[int | None, _count("Measure the gain from what lies beyond the last N tokens.")] = None,
    attention_map: Annotated[int | None, _count("Draw layer N's attention on the text's start, and its mask.")] = None,
    probe: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="Run this probe, which may be a plugin's. It can be repeated."),
    ] = None,
    out: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Where figures go.", show_default=str(_FIGURES))
    ] = None,
    batch: Annotated[int | None, _count("Sequences at once. It changes only speed and memory.")] = None,
    step: Step = None,
    as_json: AsJson = False,
    plugin: Plugins = None,
) -> None:
    """Score models on text, or runs on their task. Several models or lengths are set side by side."""
    from jaxattn.evaluation import figures, plots, side_by_side

    options = {key: value for key, value in locals().items() if key in _PASSED_ON}
    options["probes"] = probe or []
    names, options["overrides"] = names_and_overrides(words)
    if length is not None and not re.fullmatch(r"-?\d+(,\d+)*", length):
        raise InputError(f"--length can't be {length!r}; give one number, or several as in 256,1024")
    lengths = [int(each) for each in length.split(",")] if length else []
    if len(names) > 1 or len(lengths) > 1 or side_by_side.is_an_ablation(names[0]):
        results = jaxattn.compare(names, data, lengths, out=out or (None if as_json else _FIGURES), **options)
        return show_json(results) if as_json else _show_side_by_side(results)
    result = jaxattn.evaluate(names[0], data, lengths[0] if lengths else None, **options)
    if out or (attention_map is not None and not as_json):
        plots.save(figures.of_scores({names[0]: result}), out or _FIGURES)
    return show_json(result) if as_json else _show_one(result)


def _show_side_by_side(results: list[dict[str, Any]]) -> None:
    columns = {key: form for key, form in _COLUMNS.items() if any(key in result for result in results)}
    rows = [
        [format(result[key], form) if key in result else "-" for key, form in columns.items()] for result in results
    ]
    probed = list(dict.fromkeys(name for result in results for name in result.get("probes", {})))
    for result, row in zip(results, rows, strict=True):
        numbers = [result["probes"].get(name) for name in probed]
        row += ["-" if number is None else f"{number:z.4g}" for number in numbers]
    terminal.show_table([*columns, *probed], rows)
    for window in {result["far_context"] for result in results if "far_context" in result}:
        print(f"\nThe gain is the nats that a token loses when the model reads only the last {window} tokens.")
    for result in results:
        _show_probes(result, f"{result['model']} at {result['length']:,}: ")


def _show_one(result: dict[str, Any]) -> None:
    show_numbers(result)
    spans = [
        [f"{span['first']}-{span['last']}", f"{span['tokens']:,}", f"{span['loss']:.4f}", f"{span['accuracy']:.3f}"]
        for span in result["loss_by_position"]
    ]
    _table(["position", "tokens", "loss", "accuracy"], spans)
    _show_probes(result)


def _show_probes(result: dict[str, Any], owner: str = "") -> None:
    if cells := result.get("needle"):
        rows = [
            [f"{length:,}", *(f"{cell['gain']:z.2f} ({cell['exact_match']:.0%})" for cell in row)]
            for length, row in itertools.groupby(cells, lambda cell: cell["length"])
        ]
        depths = dict.fromkeys(f"depth {cell['depth']:g}" for cell in cells)
        _table(["length", *depths], rows, f"{owner}Needle: gain in nats (exact matches)")
    if masses := result.get("first_token_mass"):
        rows = [
            [str(layer), *("-" if share is None else f"{share:.3f}" for share in shares)]
            for layer, shares in enumerate(zip(masses, result["sink_head_share"], strict=True))
        ]
        _table(["layer", "attention to the first token", "share of heads that are sinks"], rows, owner)


def _table(header: list[str], rows: list[list[str]], title: str = "") -> None:
    print(f"\n{title}".rstrip())
    terminal.show_table(header, rows)
