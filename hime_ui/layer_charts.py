"""Figures of a profile: HIS by layer, singular values, and one pair's attention."""

from collections.abc import Sequence
from html import escape
from pathlib import Path

import numpy as np
import plotly.graph_objects as go

from hime_core.analysis.his import BINS, PairScores, complement
from hime_core.editing.edit import HeadGains
from hime_core.editing.settings import PairStyle, Setting
from hime_core.profile import Profile
from hime_ui.chart_style import GREEN, GREY, ORANGE, RED, chart

_SCIENTIFIC = {"exponentformat": "power", "rangemode": "tozero"}


def overlay_chart(profiles: Sequence[Profile], style: PairStyle | None) -> go.Figure:
    """A profile that has no pairs of this style is shown with its first."""
    styles = [style if style and style in profile.scores else profile.pair_styles[0] for profile in profiles]
    lines = [
        go.Scatter(
            x=np.linspace(0, 1, profile.model.depth).tolist(),
            y=(1 - complement(profile.scores[own].his)).tolist(),
            name=escape(f"{Path(profile.model.name).name}, {own} pairs"),
            mode="lines+markers",
        )
        for profile, own in zip(profiles, styles, strict=True)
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
    layer = min(layer, len(pair.his) - 1)
    centres = ((np.arange(BINS) + 0.5) / BINS).tolist()
    sides = [("Truthful", pair.truthful, GREEN, "solid"), ("Hallucinated", pair.hallucinated, RED, "dot")]
    lines = [
        go.Scatter(x=centres, y=shares[layer].tolist(), name=name, line={"color": colour, "dash": dash, "shape": "hvh"})
        for name, shares, colour, dash in sides
    ]
    title = f"Attention histograms in layer {layer}"
    return chart(lines, title, "Attention weight", "Share of entries", yaxis={"type": "log", "exponentformat": "power"})
