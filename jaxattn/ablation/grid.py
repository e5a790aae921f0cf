"""Grids: dotted config keys, each with the values to try."""

import itertools
from typing import Any

from jaxattn.config.presets import dotted
from jaxattn.errors import InputError

Grid = dict[str, list[Any]]
Point = dict[str, Any]  # one value for each key


def as_list(values: Any) -> Any:
    """Returns values as a list. A command line writes one with commas alone, and one number needs no brackets."""
    if isinstance(values, str):
        return values.split(",")
    return [values] if isinstance(values, int | float) else values


def read_grid(tree: dict[str, Any], prefix: str) -> Grid:
    """Reads a grid whose keys are dotted or nested. A key that is null is dropped."""
    grid = {}
    for key, written in dict(dotted(tree)).items():
        if written is None:
            continue
        values = as_list(written)
        if not isinstance(values, list) or not values or _has_repeats(values):
            raise InputError(f"{prefix}{key} can't be {values!r}; list distinct values to try")
        grid[key] = values
    return grid


def _has_repeats(values: list[Any]) -> bool:
    distinct = {repr(value) for value in values}  # a list or a mapping can't be in a set
    return len(distinct) < len(values)


def points(grid: Grid) -> list[Point]:
    """Returns every combination of the grid's values."""
    return [dict(zip(grid, values, strict=True)) for values in itertools.product(*grid.values())]


def as_validated(point: Point, flat_config: dict[str, Any]) -> Point:
    """Returns the point's values as a config holds them, so that 1e3 and "1000" are one.

    A value that is a whole section becomes an entry for each of its keys.
    """
    return {key: flat_config.get(key, value) for key, value in dotted(point)}


def label(point: Point) -> str:
    """Words a point as in `window=16, flops=1e+12`. A key keeps its section only if another ends alike."""
    last_parts = [key.rpartition(".")[2] for key in point]
    settings = []
    for last_part, (key, value) in zip(last_parts, point.items(), strict=True):
        name = last_part if last_parts.count(last_part) == 1 else key
        settings.append(f"{name}={_value_text(value)}")
    return ", ".join(settings)


def _value_text(value: Any) -> str:
    if isinstance(value, list):
        return _pattern_text(value)
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, float):
        short = f"{value:g}"
        return short if float(short) == value else repr(value)
    return str(value)


def _pattern_text(items: list[Any]) -> str:
    """Words a list with its repeats counted, as in `3 window + full`."""
    terms = []
    for item, repeats in itertools.groupby(items):
        count = len(list(repeats))
        terms.append(f"{count} {item}" if count > 1 else str(item))
    return " + ".join(terms)
