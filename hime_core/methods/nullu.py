"""The paper's baseline: the same projection, from a plain mean over tokens and with no HIS weighting."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from hime_core.editing.edit import Subspace
from hime_core.editing.provenance import ModelIdentity
from hime_core.editing.settings import PairStyle, Setting, from_layer
from hime_core.methods.base import Axis, Method, vary

if TYPE_CHECKING:
    from hime_core.analysis.calibration import Calibration


class Nullu(Method):
    name, description = "nullu", "the paper's baseline"
    targets, uses_pairs = ("down", "both"), True

    def default(self, model: ModelIdentity) -> Setting:
        return Setting(method=self.name, k=4, layers=from_layer(16, model.depth), weighting="uniform", target="down")

    def fit(self, calibration: "Calibration") -> dict[str, Subspace]:
        return {self.subspace_name(style): found["mean"] for style, found in calibration.pair_directions.items()}

    def search_axes(self, styles: Sequence[PairStyle], depth: int) -> list[Axis]:
        return [vary("pairs", *styles), *super().search_axes(styles, depth)]
