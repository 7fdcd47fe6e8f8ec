"""A table's arms as SVG: hallucination against recall, and against time."""

from collections.abc import Sequence
from math import ceil, floor, log10
from typing import NamedTuple

from hime_core.evaluation.table import Table
from hime_ui.markup import environment

_SIDE, _LINE = 300, 20  # of a panel, and of the legend's lines
_COLOURS = ["#4b5563", "#0072b2", "#d55e00", "#009e73", "#a8467f", "#8a6d00"]


class Axis(NamedTuple):
    title: str
    ticks: list[float]  # round numbers, of which the first and last are its ends

    @classmethod
    def spanning(cls, title: str, values: Sequence[float]) -> "Axis":
        span = (max(values) - min(values)) or 1
        unit = 10 ** floor(log10(span / 5))
        step = next(size * unit for size in (1, 2, 5, 10) if span / (size * unit) <= 6)
        first = floor(min(values) / step)
        return cls(title, [step * n for n in range(first, max(ceil(max(values) / step), first + 1) + 1)])

    def place(self, value: float) -> float:
        return round(_SIDE * (value - self.ticks[0]) / (self.ticks[-1] - self.ticks[0]), 1)


def table_plot(table: Table) -> str:
    invented = [row.scores["chair_s"] for row in table.rows]
    across: dict[str, list[float]] = {}
    if "recall_without_person" in table.columns:
        across['Recall without "person", %'] = [row.scores["recall_without_person"].mean for row in table.rows]
    if seconds := [row.seconds for row in table.rows if row.seconds is not None]:
        across["Seconds a photo"] = seconds
    return environment.get_template("table_plot.jinja").render(
        table=table,
        invented=invented,
        upward=Axis.spanning("CHAIRs, % of captions", [0, *(sum(spread) for spread in invented)]),
        panels=[(Axis.spanning(title, values), values) for title, values in across.items()],
        colours=_COLOURS,
        side=_SIDE,
        line=_LINE,
    )
