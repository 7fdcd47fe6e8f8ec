"""Figures of a profile: HIS by layer, singular values, and one pair's attention."""

from collections.abc import Sequence
from html import escape
from pathlib import Path

import numpy as np
import plotly.graph_objects as go

from hime_core.analysis.his import BINS, PairScores, complement
from hime_core.editing.edit import HeadGains
from hime_core.editing.settings import Setting
from hime_core.profile import Profile
from hime_ui.chart_style import BLUE, GREEN, GREY, ORANGE, RED, chart

_SCIENTIFIC = {"exponentformat": "power", "rangemode": "tozero"}


def his_chart(profile: Profile, setting: Setting, height: int = 320) -> go.Figure:
    scores, strengths = profile.scores[setting.pairs or profile.pair_styles[0]], profile.strengths(setting).tolist()
    layers, (start, stop) = list(range(profile.model.depth)), setting.layers
    band = go.Scatter(
        x=layers + layers[::-1],
        y=[*scores.high.tolist(), *scores.low.tolist()[::-1]],
        name="95% interval",
        mode="none",
        fill="toself",
        fillcolor="rgba(59, 130, 246, 0.18)",
        hoverinfo="skip",
        yaxis="y2",
    )
    line = go.Scatter(x=layers, y=scores.his.tolist(), name="HIS", mode="lines+markers", line_color=BLUE, yaxis="y2")
    weights = profile.strengths(setting.but(layers=(0, len(layers)), strength=1)).tolist()  # for his_chart.js
    bars = go.Bar(x=layers, y=strengths, customdata=weights, name="Strength", marker_color=ORANGE, opacity=0.45)
    shade = {"type": "rect", "yref": "paper", "y0": 0, "y1": 1, "x0": start - 0.5, "x1": stop - 0.5}
    return chart(
        [band, line, bars],
        "HIS; editing layers %{meta.first} to %{meta.last} with k = %{meta.k}",
        "Layer",
        "Strength",
        height,
        yaxis={"side": "right", "rangemode": "tozero", "autorangeoptions": {"include": 1}},
        meta={"k": setting.k, "first": start, "last": stop - 1},
        # The second axis is drawn on top, so it is the one with the line.
        yaxis2={"title": f"HIS, {setting.pairs} pairs", "overlaying": "y", "showgrid": False, "automargin": True}
        | {**_SCIENTIFIC, "tickmode": "auto"},
        shapes=[{**shade, "fillcolor": GREY, "opacity": 0.15, "line_width": 0, "layer": "below"}],
    )


def overlay_chart(profiles: Sequence[Profile]) -> go.Figure:
    lines = [
        go.Scatter(
            x=np.linspace(0, 1, profile.model.depth).tolist(),
            y=(1 - complement(profile.his)).tolist(),
            name=escape(f"{Path(profile.model.name).name}, {profile.pair_styles[0]} pairs"),
            mode="lines+markers",
        )
        for profile in profiles
    ]
    return chart(lines, "Models side by side", "Relative depth", "HIS, scaled to 0-1", showlegend=True)


def spectrum_chart(profile: Profile, setting: Setting, layer: int) -> go.Figure:
    fitted = profile.subspace(setting)
    values = fitted.values[layer].tolist()
    axes = ("Head, by rank", "Effect") if isinstance(fitted, HeadGains) else ("Direction", "Singular value")
    colours = [ORANGE if rank < setting.k else GREY for rank in range(len(values))]
    cut = {"type": "line", "yref": "paper", "y0": 0, "y1": 1, "x0": setting.k + 0.5, "x1": setting.k + 0.5}
    return chart(
        [go.Bar(x=list(range(1, len(values) + 1)), y=values, marker_color=colours)],
        f"{setting.method} in layer {layer}, cut at k = {setting.k}",
        axes[0],
        axes[1],
        yaxis_type="log",
        shapes=[{**cut, "line": {"color": ORANGE, "dash": "dash"}}],
    )


def pair_chart(pair: PairScores) -> go.Figure:
    line = go.Scatter(y=pair.his.tolist(), mode="lines+markers")
    return chart([line], "This pair's HIS", "Layer", "HIS", yaxis=_SCIENTIFIC)


def histogram_chart(pair: PairScores, layer: int) -> go.Figure:
    centres = ((np.arange(BINS) + 0.5) / BINS).tolist()
    sides = [("Truthful", pair.truthful, GREEN, "solid"), ("Hallucinated", pair.hallucinated, RED, "dot")]
    lines = [
        go.Scatter(x=centres, y=shares[layer].tolist(), name=name, line={"color": colour, "dash": dash, "shape": "hvh"})
        for name, shares, colour, dash in sides
    ]
    title = f"Attention histograms in layer {layer}"
    return chart(lines, title, "Attention weight", "Share of entries", yaxis={"type": "log", "exponentformat": "power"})
