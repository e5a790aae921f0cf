"""`report.html`: one file that needs no network."""

import base64
import io
import itertools

import jinja2
from matplotlib.figure import Figure

from jaxattn import presets
from jaxattn.ablation import summary

# Okabe and Ito's colours, which stay apart under colour blindness; markers tell the lines apart without them.
_COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
_MARKERS = "osD^vPX*"


def render_report(results: summary.Results) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("jaxattn.ablation", "."), autoescape=True, undefined=jinja2.StrictUndefined
    )
    header, rows = summary.ranking(results)
    return environment.get_template("report.html.jinja").render(
        runs=results["runs"],
        title=summary.title(results),
        header=header,
        rows=rows,
        notes=summary.notes(results),
        problems=summary.problems(results),
        differences=summary.differences(results),
        plot=_loss_against_flops(results),
        to_yaml=presets.to_yaml,
    )


def _loss_against_flops(results: summary.Results) -> str:
    """An SVG, in base 64."""
    figure = Figure(figsize=(7, 4.2), layout="constrained")
    axes, lines = figure.subplots(), []
    for run, colour, marker in zip(results["runs"], itertools.cycle(_COLOURS), itertools.cycle(_MARKERS)):
        flops, bits = ([point[key] for point in run["curve"]] for key in ("flops", "validation_bits_per_byte"))
        lines += axes.plot(flops, bits, color=colour, marker=marker, markersize=5)
    axes.set(xlabel="Training FLOPs", ylabel="Validation bits per byte")
    axes.set_xlim(left=0)
    axes.grid(alpha=0.25)
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(lines, [run["name"] for run in results["runs"]], loc="outside upper center", ncols=3, frameon=False)
    picture = io.BytesIO()
    figure.savefig(picture, format="svg", metadata={"Date": None})
    return base64.b64encode(picture.getvalue()).decode()
