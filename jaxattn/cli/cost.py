"""`jaxattn cost`."""

from pathlib import Path
from typing import Annotated, Any

import typer

import jaxattn
from jaxattn.cli.arguments import AsJson, ChipName, names_and_overrides, show_json
from jaxattn.cli.plugins import Plugins
from jaxattn.runtime import terminal
from jaxattn.runtime.units import binary_bytes, count


def cost(
    words: Annotated[
        list[str],
        typer.Argument(
            metavar="CONFIG... [KEY=VALUE]...",
            help="Architectures, published shapes, YAML files, run folders, or Hugging Face names or configs.",
        ),
    ],
    length: Annotated[
        int | None, typer.Option(help="Of one document.", show_default="train.length; 131072 if published")
    ] = None,
    batch: Annotated[int, typer.Option(help="Sequences that are decoded together.")] = 1,
    cache_dtype: Annotated[str | None, typer.Option(help="Of the KV cache, such as float8.")] = None,
    chip: ChipName = None,
    plot: Annotated[Path | None, typer.Option(metavar="DIR", help="Draw cost against length there.")] = None,
    as_json: AsJson = False,
    plugin: Plugins = None,
) -> None:
    """Count models' parameters, FLOPs and bytes, without building them."""
    names, overrides = names_and_overrides(words)

    def count_at(name: str, length: int | None) -> dict[str, Any]:
        return jaxattn.cost(name, length, overrides, batch=batch, cache_dtype=cache_dtype, chip=chip)

    results = {name: count_at(name, length) for name in names}
    longest = max(result["length"] for result in results.values())
    for name in names:  # models are compared at one length
        if results[name]["length"] != longest:
            results[name] = count_at(name, longest)

    if plot:
        from jaxattn.evaluation import figures, plots

        plots.save(figures.of_costs(results), plot, "cost")
    if as_json and len(names) > 1:
        show_json([{"model": name} | result for name, result in results.items()])
    elif as_json:
        show_json(results[names[0]])
    else:
        _show_table(results)
        _show_notes(batch, chip)


def _show_table(results: dict[str, dict[str, Any]]) -> None:
    """Prints a column for each model, or for each length if there is only one model."""
    first = next(iter(results.values()))
    if len(results) > 1:
        title = f"at {first['length']:,} tokens"
        columns = results
    else:
        title = "length"
        columns = {f"{costs['length']:,}": costs for costs in first["by_length"]}
    rows = []
    for key in first["by_length"][0]:
        if key != "length":
            as_text = binary_bytes if "bytes" in key else count
            rows.append([key, *(as_text(column[key]) for column in columns.values())])
    terminal.show_table([title, *columns], rows)


def _show_notes(batch: int, chip: str | None) -> None:
    print("\ndense_: with every window and top-k replaced by full attention.")
    print(f"total_bytes_per_token: the cache that a token reads, and its share of the weights in a batch of {batch}.")
    if chip:
        print("_bound: a roofline bound on decoding, which no real server reaches; 0 if the batch doesn't fit.")
