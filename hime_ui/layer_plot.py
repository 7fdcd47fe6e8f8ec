"""Plots over a model's layers, as the data for `page.jinja` to draw in SVG.

They are on the first screen and follow a drag, for both of which Plotly is too slow to load and to draw.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from hime_core.editing.settings import Setting
from hime_core.profile import Profile
from hime_ui.chart_style import BLUE, GREEN, ORANGE, RED


@dataclass(frozen=True)
class LayerPlot:
    """Heights run from 0 to 1, each series on its own scale, which the legend gives."""

    title: str
    height: int
    depth: int
    first: int
    last: int
    legend: list[tuple[str, str]]  # text and colour
    lines: list[tuple[Sequence[float], str, str]]  # heights, colour and dashes
    band: tuple[Sequence[float], Sequence[float]] | None = None
    bars: Sequence[float] = field(default=())


def his_plot(profile: Profile, setting: Setting, height: int = 190) -> LayerPlot:
    scores, strengths = profile.scores[setting.pairs or profile.pair_styles[0]], profile.strengths(setting)
    top, strongest = max(scores.high.max(), scores.his.max(), 1e-30), max(strengths.max(), 1)
    first, last = setting.layers[0], setting.layers[1] - 1
    return LayerPlot(
        title=f"HIS; editing layers {first} to {last} with k = {setting.k}",
        height=height,
        depth=profile.model.depth,
        first=first,
        last=last,
        legend=[(f"HIS of {setting.pairs} pairs, 0 to {top:.2g}", BLUE), (f"strength, 0 to {strongest:.2g}", ORANGE)],
        lines=[((scores.his / top).tolist(), BLUE, "none")],
        band=((scores.low / top).tolist(), (scores.high / top).tolist()),
        bars=(strengths / strongest).tolist(),
    )


def word_plot(profile: Profile, setting: Setting, layers: Mapping[str, Sequence[float]], edit: str) -> LayerPlot:
    """A word's probability after each layer, over HIS."""
    his, top = his_plot(profile, setting, 210), max(1e-9, *map(max, layers.values()))
    styles = {"original": ("original", RED, "none"), "edited": (f"{edit}, dashed", GREEN, "6 4")}
    return replace(
        his,
        title=f"Its chance after each layer, 0 to {top:.0%}",
        legend=[*(styles[name][:2] for name in layers), ("HIS", BLUE)],
        lines=[*his.lines, *(([p / top for p in values], *styles[name][1:]) for name, values in layers.items())],
        bars=(),
    )
