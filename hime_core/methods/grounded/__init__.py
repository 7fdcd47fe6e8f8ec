"""`grounded`, this project's extension: directions from where the model comes near to naming absent objects."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from hime_core.analysis.his import Array
from hime_core.common.errors import HimeError
from hime_core.editing.edit import Subspace
from hime_core.editing.provenance import ModelIdentity
from hime_core.editing.settings import PairStyle, Setting, from_layer
from hime_core.methods.base import Axis, Method, vary, vary_layers

if TYPE_CHECKING:
    from hime_core.analysis.calibration import Calibration
    from hime_core.engine.vlm import VLM

STEP = 2.0  # the first-order drop in its objective at strength 1


class Grounded(Method):
    name, description, credit = "grounded", "this project's extension", "ours"
    targets, is_slow, caption_tokens = ("down",), True, 128
    screened_only = ("weighting",)  # captions are too noisy to tell the two weightings apart

    def default(self, model: ModelIdentity) -> Setting:
        return Setting(method=self.name, k=32, layers=from_layer(16, model.depth), strength=1.5, target="down")

    def fit(self, calibration: "Calibration") -> dict[str, Subspace]:
        from hime_core.methods.grounded.fit import fit_rounds

        return {self.name: fit_rounds(self, calibration)}

    def check(self, vlm: "VLM") -> None:
        from hime_core.methods.grounded.statistics import statistics_device

        statistics_device(vlm)

    def constants(self) -> dict[str, Any]:
        from hime_core.methods.grounded.fit import CONSTANTS

        return CONSTANTS | {"step": STEP}

    def scale(self, setting: Setting, subspace: Subspace, strengths: Array) -> float:
        """Each direction lowers the objective by its squared singular value, to first order."""
        if not (drop := strengths @ subspace.values[:, : setting.k].double().square().sum(1).numpy()) > 0:
            raise HimeError("The profile's `grounded` directions are empty in these layers; fit it again.")
        return STEP * setting.strength / drop

    def search_axes(self, styles: Sequence[PairStyle], depth: int) -> list[Axis]:
        weighting = vary("weighting", "his", "uniform")
        return [vary("strength", 0.5, 1, 2), vary("k", 8, 16), vary_layers(depth, 10, 22), weighting]

    def screening_bonus(self, setting: Setting) -> float:
        """HIS weighting is kept unless it costs more than about the screening's noise."""
        return 0.05 if setting.weighting == "his" else 0.0
