"""A table of arms as LaTeX, Markdown and CSV, and the files that `hime table` writes."""

import csv
import io
import re
from collections.abc import Callable
from pathlib import Path

from hime_core.common.files import write_text
from hime_core.common.text import as_cell, encodable
from hime_core.evaluation.any_noun import JUDGED_BY
from hime_core.evaluation.table import Row, Table
from hime_ui.table_plot import table_plot

_COSTS = {"seconds": "Seconds", "gigabytes": "GB"}
_LATEX = {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "|": r"\textbar{}"}
_LATEX |= {"<": r"\textless{}", ">": r"\textgreater{}", "[": "{[}", "*": "{*}"} | {c: f"\\{c}" for c in "&%$#_{}"}


def write_table_files(table: Table, folder: Path) -> None:
    texts = {
        "json": table.model_dump_json(indent=1),
        "md": markdown(table),
        "tex": latex(table),
        "csv": "\ufeff" + spreadsheet(table),  # Excel needs the byte order mark
        "svg": table_plot(table),
    }
    for suffix, text in texts.items():
        write_text(folder / f"table.{suffix}", encodable(text))


def caption(table: Table) -> str:
    sizes, details = sorted({len(sample) for sample in table.samples}), table.details
    size = f"{sizes[0]} to {sizes[-1]}" if sizes[1:] else sizes[0]
    sentences = [
        f"{table.model} on {table.data}, with at most {details['token limit']} tokens: the mean and standard deviation "
        f"over {len(table.samples)} samples of {size} photos.",
        'Recall leaves out "person", and repetition is the percentage of 4-grams that repeat.',
        "Each verdict is against the original under the same beams, by a paired bootstrap over all the photos.",
    ]
    if judge := details.get(JUDGED_BY):
        sentences.append(f"Other nouns are those outside COCO's 80, counted in 100 captions and judged by {judge}.")
    if "timed on" in details:
        sentences.append(
            f"Costs are for one new photo at a time (of {details['timed photos']}), on {details['timed on']}."
        )
    if labels := details.get("labels"):
        sentences.append(f"The labels are {labels}.")
    if unreadable := details.get("unreadable photos"):
        sentences.append(f"{unreadable} unreadable photos are left out.")
    if any("(adapted)" in row.title for row in table.rows):
        sentences.append("An adapted arm departs from its paper.")
    return " ".join(sentences)


def markdown(table: Table) -> str:
    def escaped(text: str) -> str:
        return re.sub(r"[\\`*_\[\]<>|&~]", r"\\\g<0>", " ".join(text.split()))

    header, *rows = _cells(table, escaped, "{:.1f} ± {:.1f}", {-1: " ↓", 1: " ↑"})
    lines = [f"| {' | '.join(cells)} |" for cells in (header, ["---"] * len(header), *rows)]
    arms = [f"- {escaped(row.title)}: {escaped(row.arm)}" for row in table.rows]
    return "\n".join([*lines, "", escaped(caption(table)), "", *arms, ""])


def latex(table: Table) -> str:
    """A whole document, from which the table can be copied. It needs booktabs and graphicx."""

    def escaped(text: str) -> str:
        plain = " ".join(text.split()).encode("ascii", "replace").decode()  # pdflatex stops at a letter that it lacks
        return "".join(_LATEX.get(letter, letter) for letter in re.sub(r'"(.*?)"', r"``\1''", plain))

    header, *rows = _cells(table, escaped, r"${:.2f}_{{\pm {:.2f}}}$", {-1: r" $\downarrow$", 1: r" $\uparrow$"})
    lines = [
        r"\documentclass{article}",
        r"\usepackage{booktabs,graphicx}",
        r"\begin{document}",
        r"\begin{table*}",
        r"\centering",
        r"\resizebox{\textwidth}{!}{%",
        rf"\begin{{tabular}}{{l{'r' * (len(header) - 2)}l}}",
        r"\toprule",
        " & ".join(header) + r" \\",
        r"\midrule",
        *(" & ".join(cells) + r" \\" for cells in rows),
        r"\bottomrule",
        r"\end{tabular}}",
        rf"\caption{{{escaped(caption(table))}}}",
        r"\end{table*}",
        r"\end{document}",
    ]
    return "\n".join([*lines, ""])


def spreadsheet(table: Table) -> str:
    text, names = io.StringIO(), list(table.columns)
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(
        ["title", "arm", *(f"{n}{end}" for n in names for end in ("", "_sd")), *_COSTS, "baseline", "verdict"]
    )
    for row in table.rows:
        numbers = [*(value for name in names for value in row.scores[name]), *(getattr(row, name) for name in _COSTS)]
        title, arm, baseline, verdict = (as_cell(own or "") for own in (row.title, row.arm, row.baseline, row.verdict))
        writer.writerow([title, arm, *("" if n is None else round(n, 4) for n in numbers), baseline, verdict])
    return text.getvalue()


def _cells(table: Table, escaped: Callable[[str], str], spread: str, arrows: dict[int, str]) -> list[list[str]]:
    """The header, and then each row."""
    columns, costs = table.columns, _COSTS if table.rows[0].seconds is not None else {}

    def cells(row: Row) -> list[str]:
        scores = [spread.format(*row.scores[name]) for name in columns]
        return [escaped(row.title), *scores, *(f"{getattr(row, name):.1f}" for name in costs), row.verdict or ""]

    titles = [metric.title + arrows.get(metric.better, "") for metric in columns.values()]
    return [["Method", *titles, *costs.values(), "Verdict"], *map(cells, table.rows)]
