"""Writes what a comparison leaves beside its runs: the results, the report, and its figures and tables as files."""

import json
import re
from typing import Any

from jaxattn.ablation import summary
from jaxattn.ablation.folder import StudyFolder
from jaxattn.ablation.report import render_report
from jaxattn.ablation.results import Results
from jaxattn.ablation.study import FIGURES, OUTPUTS, ArmInfo
from jaxattn.evaluation import plots
from jaxattn.runtime.files import atomic_write

_LATEX = {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "±": r"$\pm$"}
_LATEX |= {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}"} | {sign: f"\\{sign}" for sign in "&%$#_{}"}


def write_outputs(
    results: Results, infos: list[list[ArmInfo]], folder: StudyFolder, with_figures: bool
) -> dict[str, Any]:
    """Returns what `results.json` now holds."""
    page, figures = render_report(results, infos)
    text = results.as_json()
    folder.write(dict(zip(OUTPUTS, (text, results.as_csv(), page), strict=True)))
    if with_figures:
        plots.save(figures, folder.path / FIGURES)
        tables = [(summary.title(each), summary.ranking(each)) for each in results.shown if each.ranking]
        for name, render in (("table.md", as_markdown), ("table.tex", as_latex)):
            atomic_write(folder.path / FIGURES / name, "\n".join(render(*table) for table in tables))
    return json.loads(text)


def as_markdown(title: str, table: summary.Table) -> str:
    def text(cell: str) -> str:
        return re.sub(r"([\\`*_\[\]<>|&$~#])", r"\\\1", " ".join(cell.split()))

    header, *rows = (f"| {' | '.join(map(text, row))} |" for row in (table[0], *table[1]))
    return "\n".join([text(title), "", header, "|---|" + "---:|" * (len(table[0]) - 1), *rows, ""])


def as_latex(title: str, table: summary.Table) -> str:
    """Returns a table that needs the package booktabs."""

    def text(cell: str) -> str:
        return " ".join(cell.split()).translate(str.maketrans(_LATEX))

    header, *rows = (" & ".join(map(text, row)) + r" \\" for row in (table[0], *table[1]))
    start = rf"\begin{{tabular}}{{l{'r' * (len(table[0]) - 1)}}}"
    body = [start, r"\toprule", header, r"\midrule", *rows, r"\bottomrule", r"\end{tabular}"]
    return "\n".join([r"\begin{table}", rf"\caption{{{text(title)}}}", *body, r"\end{table}", ""])
