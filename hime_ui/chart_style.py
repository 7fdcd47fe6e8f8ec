"""One look for every Plotly figure, readable on a light or a dark page."""

from typing import Any

import plotly.graph_objects as go

BLUE, ORANGE, GREEN, PURPLE, RED, GREY = "#3b82f6", "#f59e0b", "#10b981", "#a855f7", "#ef4444", "#858b96"
PALETTE = [BLUE, ORANGE, GREEN, PURPLE, RED, GREY]
_GRID = "rgba(133, 139, 150, 0.2)"


def chart(traces: list[Any], title: str, x: str, y: str, height: int = 320, **layout: Any) -> go.Figure:
    axis = {"gridcolor": _GRID, "zerolinecolor": _GRID, "automargin": True}
    figure = go.Figure(
        traces,
        {
            "template": "none",
            "title": {"text": title, "x": 0.02, "y": 1, "yanchor": "top", "pad": {"t": 10}, "font": {"size": 14}},
            "xaxis": {**axis, "title": {"text": x, "standoff": 6}},
            "yaxis": {**axis, "title": {"text": y, "standoff": 6}},
            "height": height,
            "margin": {"l": 50, "r": 20, "t": 36, "b": 40},
            "legend": {
                "orientation": "h",
                "xref": "container",
                "x": 0,
                "yref": "container",
                "y": 0,
                "yanchor": "bottom",
            },
            "colorway": PALETTE,
            "font": {"color": GREY},
            "paper_bgcolor": "rgba(0,0,0,0)",
            "plot_bgcolor": "rgba(0,0,0,0)",
        },
    )
    return figure.update_layout(**layout) if layout else figure
