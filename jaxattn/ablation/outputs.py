"""Writes what a comparison leaves beside its runs: the results, the report, and its figures and tables as files."""

import json
import re

from jaxattn.ablation import summary
from jaxattn.ablation.arm_info import ArmInfo
from jaxattn.ablation.folder import FIGURES, AblationFolder
from jaxattn.ablation.report import render_report
from jaxattn.ablation.results import Attempt, Results, as_csv, gather
from jaxattn.evaluation import plots
from jaxattn.runtime.files import atomic_write

_LATEX = {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "±": r"$\pm$"}
_LATEX |= {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}"} | {sign: f"\\{sign}" for sign in "&%$#_{}"}


def write_outputs(
    infos: list[list[ArmInfo]], attempts: list[Attempt], folder: AblationFolder, as_files: bool = False
) -> Results:
    results = gather(infos, attempts)
    page, figures = render_report(results, infos)
    folder.write([text := json.dumps(results, indent=2) + "\n", as_csv(results), page])
    if as_files:
        plots.save(figures, folder.path / FIGURES)
        tables = [(summary.title(each), summary.ranking(each)) for each in summary.shown(results) if each["ranking"]]
        for name, form in (("table.md", as_markdown), ("table.tex", as_latex)):
            atomic_write(folder.path / FIGURES / name, "\n".join(form(*each) for each in tables))
    return json.loads(text)  # with no tuples or NumPy numbers


def as_markdown(title: str, table: summary.Table) -> str:
    def text(cell: str) -> str:
        return re.sub(r"([\\`*_\[\]<>|&$~#])", r"\\\1", " ".join(cell.split()))

    header, *rows = (f"| {' | '.join(map(text, row))} |" for row in (table[0], *table[1]))
    return "\n".join([text(title), "", header, "|---|" + "---:|" * (len(table[0]) - 1), *rows, ""])


def as_latex(title: str, table: summary.Table) -> str:
    """It needs the package booktabs."""

    def text(cell: str) -> str:
        return " ".join(cell.split()).translate(str.maketrans(_LATEX))

    header, *rows = (" & ".join(map(text, row)) + r" \\" for row in (table[0], *table[1]))
    start = rf"\begin{{tabular}}{{l{'r' * (len(table[0]) - 1)}}}"
    body = [start, r"\toprule", header, r"\midrule", *rows, r"\bottomrule", r"\end{tabular}"]
    return "\n".join([r"\begin{table}", rf"\caption{{{text(title)}}}", *body, r"\end{table}", ""])
