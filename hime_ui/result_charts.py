"""Figures of a run. Each function returns None for a run that has nothing for it to show."""

from html import escape

import plotly.graph_objects as go

from hime_core.editing.settings import Setting
from hime_core.evaluation.any_noun import ALL_NOUNS
from hime_core.evaluation.chair import METRICS
from hime_core.evaluation.mme import TASKS
from hime_core.evaluation.results import ArmScores, Results
from hime_core.methods import DECODERS
from hime_ui.chart_style import GREY, ORANGE, RED, chart

_SYMBOLS = ["star", "circle", "square", "diamond", "triangle-up", "x"]
_CATEGORIES = 10
_TITLES = {name: metric.title for name, metric in (METRICS | ALL_NOUNS).items()}


def tradeoff_chart(results: Results) -> go.Figure | None:
    if results.benchmark != "chair":
        return None
    found, invented = _axes(results)
    groups: dict[str, list[ArmScores]] = {}
    for arm in results.arms:
        decoders = [word for word in arm.name.split() if word in DECODERS]
        method = [arm.setting.method] if arm.setting else []
        groups.setdefault(" + ".join(method + decoders) or arm.name, []).append(arm)
    points = [
        go.Scatter(
            x=[arm.scores.get(found) for arm in arms],
            y=[arm.scores.get(invented) for arm in arms],
            hovertext=[escape(arm.name) for arm in arms],
            name=escape(name),
            mode="markers",
            marker={"size": 13, "symbol": _SYMBOLS[index % len(_SYMBOLS)], "opacity": 0.85},
        )
        for index, (name, arms) in enumerate(groups.items())
    ]
    title = "Trade-off: lower right is better"
    return chart(points, title, _TITLES[found], _TITLES[invented], showlegend=True, yaxis_rangemode="tozero")


def _axes(results: Results) -> tuple[str, str]:
    """The measures of what is found and of what is invented. Photos without labels have the verifier's."""
    return ("confirmed", "denied") if "denied" in results.metrics else ("recall_without_person", "chair_i")


def grid_chart(results: Results) -> go.Figure | None:
    """The largest group of settings that differ only in k and layers."""
    groups: dict[Setting, dict[tuple[int, tuple[int, int]], ArmScores]] = {}
    for arm in results.arms:
        if arm.setting:
            groups.setdefault(arm.setting.but(k=1, layers=(0, 1)), {})[arm.setting.k, arm.setting.layers] = arm
    common = max(groups, key=lambda setting: len(groups[setting]), default=None)
    if results.benchmark != "chair" or common is None or len(cells := groups[common]) < 2:
        return None
    found, invented = _axes(results)
    ks, spans = sorted({k for k, _ in cells}), sorted({span for _, span in cells})
    rows = [[cells[k, span].scores if (k, span) in cells else {} for k in ks] for span in spans]
    heat = go.Heatmap(
        x=[f"k = {k}" for k in ks],
        y=[f"{start}:{stop}" for start, stop in spans],
        z=[[scores.get(invented) for scores in row] for row in rows],
        text=[[f"{s[invented]:.1f} ({s[found] or 0:.0f})" if s else "" for s in row] for row in rows],
        texttemplate="%{text}",
        colorscale="RdBu_r",
        zmid=results.arms[0].scores.get(invented),
        showscale=False,
        xgap=2,
        ygap=2,
    )
    title = f"{common.method}: {_TITLES[invented]} ({_TITLES[found].lower()})"
    return chart([heat], title, "Blue is below the original", "Layers", yaxis_type="category")


def mme_chart(results: Results) -> go.Figure | None:
    if results.benchmark != "mme":
        return None
    tasks = [task for task in TASKS if task in results.metrics]
    bars = [go.Bar(x=tasks, y=[arm.scores.get(task) for task in tasks], name=escape(arm.name)) for arm in results.arms]
    return chart(bars, "MME by task", "", "Score out of 200", 400, showlegend=True)


def invented_chart(results: Results, arm: ArmScores) -> go.Figure | None:
    first = results.baseline(arm)
    sides = [(first, GREY)] if arm is first else [(first, GREY), (arm, RED)]
    names = sorted(first.invented | arm.invented, key=lambda n: -max(side.invented.get(n, 0) for side, _ in sides))
    bars = [
        go.Bar(
            x=[escape(name) for name in names[:_CATEGORIES]],
            y=[side.invented.get(name, 0) for name in names[:_CATEGORIES]],
            name="edited" if side.setting else escape(side.name),
            marker_color=colour,
        )
        for side, colour in sides
    ]
    return chart(bars, "Most often invented", "", "Photos") if names else None


def lost_chart(arm: ArmScores) -> go.Figure | None:
    names = list(arm.lost)[:_CATEGORIES]
    bars = go.Bar(x=[escape(name) for name in names], y=[arm.lost[name] for name in names], marker_color=ORANGE)
    return chart([bars], "True objects most often lost", "", "Photos") if names else None
