"""The paper's Algorithm 1: project out the directions in which truthful and hallucinated captions differ."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from hime_core.editing.edit import Subspace
from hime_core.editing.provenance import ModelIdentity
from hime_core.editing.settings import PairStyle, Setting, Sink, from_layer
from hime_core.methods.base import Axis, Method, vary
from hime_core.models.known import preset

if TYPE_CHECKING:
    from hime_core.analysis.calibration import Calibration

_POOLINGS: dict[Sink, str] = {"keep": "attention", "drop": "attention-without-sink"}


class Hime(Method):
    name, description, credit = "hime", "the paper's method", "the paper"
    sinks, uses_pairs = tuple(_POOLINGS), True

    def default(self, model: ModelIdentity) -> Setting:
        paper = preset(model.family)
        return Setting(method=self.name, k=paper.k, layers=from_layer(paper.first_layer, model.depth))

    def fit(self, calibration: "Calibration") -> dict[str, Subspace]:
        return {
            self.subspace_name(style, sink): by_pooling[pooling]
            for style, by_pooling in calibration.pair_directions.items()
            for sink, pooling in _POOLINGS.items()
        }

    def search_axes(self, styles: Sequence[PairStyle], depth: int) -> list[Axis]:
        sources: Axis = [{"pairs": style, "sink": sink} for style in styles for sink in self.sinks]
        return [
            sources,
            vary("target", "down"),
            *super().search_axes(styles, depth),
            vary("weighting", "his", "uniform"),
        ]

    def describe(self, setting: Setting) -> str:
        changed = setting.sink == "drop" or setting.target == "down"
        return f"hime is {self.description}{', here with a change of ours to its matrices or pooling' * changed}."
