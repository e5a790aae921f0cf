"""Draws figures, and saves them as files or as `data:` addresses."""

import base64
import contextlib
import io
import itertools
import logging
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import matplotlib
import numpy as np
from jaxtyping import Float
from matplotlib import colors, image, ticker
from matplotlib.figure import Figure

from jaxattn.runtime.files import atomic_write

log = logging.getLogger(__name__)

# Okabe and Ito's colours, which stay apart under colour blindness; markers tell the lines apart without them.
_COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
_MARKERS = "osD^vPX*<>"
_WIDTH = 4.4  # inches: two fit side by side, and one is legible on a phone
_SETTINGS: dict[Any, Any] = {
    "font.size": 9,
    "text.parse_math": False,  # a "$" in a name is only that
    "svg.fonttype": "none",  # the browser draws the text, so any script shows
    "pdf.fonttype": 42,  # journals refuse matplotlib's default
    "svg.hashsalt": "jaxattn",
    "axes.spines.top": False,
    "axes.spines.right": False,
}

Style = dict[str, Any]


class Series(NamedTuple):
    name: str
    x: Sequence[Any]
    y: Sequence[float]
    intervals: Sequence[float | None] = ()


def styles(names: Sequence[str]) -> dict[str, Style]:
    """An arm looks the same in every picture."""
    pairs = zip(names, itertools.cycle(_COLOURS), itertools.cycle(_MARKERS))
    return {name: {"color": colour, "marker": marker} for name, colour, marker in pairs}


def lines(
    series: list[Series], looks: dict[str, Style], x: str, y: str, *, log_x: Any = None, log_y: bool = False
) -> Figure:
    """`log_x` makes that axis logarithmic, and is the function that words its ticks."""
    columns = 2 if max(len(each.name) for each in series) <= 26 else 1
    with _axes(2.9 + 0.2 * -(-len(series) // columns)) as (figure, axes):
        handles = []
        for each in series:
            joined = "-" if len(each.x) > 1 else ""
            handles += axes.plot(each.x, each.y, linestyle=joined, linewidth=1.3, markersize=5, **looks[each.name])
            spread, colour = np.array([half or 0 for half in each.intervals]), looks[each.name]["color"]
            if spread.any() and joined:
                axes.fill_between(each.x, each.y - spread, each.y + spread, color=colour, alpha=0.2, linewidth=0)
            elif spread.any():
                axes.errorbar(each.x, each.y, spread, fmt="none", ecolor=colour, alpha=0.5)
        if log_x:
            axes.set_xscale("log", base=2)
            axes.xaxis.set_major_locator(ticker.FixedLocator(_log_ticks([x for each in series for x in each.x])))
            axes.xaxis.set_major_formatter(lambda value, _: log_x(value))
        axes.set(xlabel=x, ylabel=y, yscale="log" if log_y else "linear")
        axes.grid(alpha=0.25)
        names = [each.name for each in series]
        axes.figure.legend(handles, names, loc="outside lower center", ncols=columns, frameon=False)
    return figure


def gaps(arms: list[tuple[str, float, float]], looks: dict[str, Style], x: str) -> Figure:
    """A row for each arm, with its gap and that gap's interval."""
    with _axes(0.8 + 0.26 * len(arms)) as (figure, axes):
        axes.axvline(0, color="#555", linewidth=0.8)
        for row, (name, gap, half_width) in enumerate(arms):
            axes.errorbar(gap, row, xerr=half_width, capsize=3, **looks[name])
        axes.set_yticks(range(len(arms)), [name for name, *_ in arms])
        axes.set(xlabel=x, ylim=(len(arms) - 0.5, -0.5))
        axes.xaxis.set_major_locator(ticker.MaxNLocator(4))
        axes.grid(alpha=0.25, axis="x")
    return figure


def maps(panels: dict[str, Float[np.ndarray, "length length"]]) -> Figure:
    """Side by side, with queries down and the tokens that they read across. The root brings out small weights."""
    with _axes(2.6, len(panels)) as (figure, row):
        for axes, (title, values) in zip(row, panels.items(), strict=True):
            axes.imshow(values, cmap="Blues", norm=colors.PowerNorm(0.5, 0, 1), interpolation="nearest")
            axes.set(title=title, xlabel="Key", ylabel="Query" * (axes is row[0]))
    return figure


def address(figure: Figure) -> str:
    return _address("image/svg+xml", _file(figure, "svg"))


def save(figures: dict[str, Figure], folder: Path) -> None:
    """Each as SVG and as PDF, under its name."""
    folder.expanduser().mkdir(parents=True, exist_ok=True)
    for (name, figure), kind in itertools.product(figures.items(), ("svg", "pdf")):
        atomic_write(folder.expanduser() / f"{name}.{kind}", _file(figure, kind).getvalue())
    log.info("Drew %s in %s", ", ".join(figures) if len(figures) < 5 else f"{len(figures)} figures", folder)


def mask(reads: Float[np.ndarray, "length length"], colour: str) -> str:
    """A pixel for each query and token, or for each block of them."""
    starts = np.arange(0, len(reads), -(-len(reads) // 128))
    sizes = np.diff(starts, append=len(reads))
    blocks = np.add.reduceat(np.add.reduceat(np.asarray(reads, float), starts, 0), starts, 1) / np.outer(sizes, sizes)
    file, shades = io.BytesIO(), colors.LinearSegmentedColormap.from_list("", ["white", colour])
    image.imsave(file, blocks, vmin=0, vmax=1, cmap=shades, format="png")
    return _address("image/png", file)


def _log_ticks(values: list[float]) -> list[float]:
    """The values themselves if they are few and far apart, or else up to five powers of two around them."""
    powers = np.log2(distinct := sorted({value for value in values if value > 0}) or [1])
    if len(distinct) <= 5 and (np.diff(powers) >= np.ptp(powers) / 6).all():
        return distinct
    low, high = int(np.ceil(powers[0])), int(powers[-1])
    return (
        [2.0**power for power in range(low, high + 1, (high - low) // 5 + 1)]
        if high > low
        else distinct[:: len(distinct) - 1]
    )


@contextlib.contextmanager
def _axes(height: float, columns: int = 1) -> Iterator[tuple[Figure, Any]]:
    with matplotlib.rc_context(_SETTINGS):
        figure = Figure(figsize=(_WIDTH, height), layout="constrained")
        yield figure, figure.subplots(ncols=columns)


def _file(figure: Figure, kind: str) -> io.BytesIO:
    with matplotlib.rc_context(_SETTINGS), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure.savefig(file := io.BytesIO(), format=kind, metadata={"Date" if kind == "svg" else "CreationDate": None})
    return file


def _address(kind: str, file: io.BytesIO) -> str:
    return f"data:{kind};base64,{base64.b64encode(file.getvalue()).decode()}"
