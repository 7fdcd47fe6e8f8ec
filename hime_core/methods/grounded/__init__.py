"""`grounded`, this project's extension: gains on the attention heads, taught by the model's own checks of its nouns."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from hime_core.analysis.his import Array
from hime_core.common.defaults import MAX_HEADS
from hime_core.common.errors import HimeError
from hime_core.editing.edit import Fitted, Gains, HeadGains, Operator, Side, Site, Subspace
from hime_core.editing.provenance import ModelIdentity
from hime_core.editing.settings import PairStyle, Setting, from_layer
from hime_core.methods.base import Axis, Method, layer_strengths, vary

if TYPE_CHECKING:
    from hime_core.analysis.calibration import Calibration
    from hime_core.engine.vlm import VLM

# Gains on a head's output say what it passes on, and gains on its query say what it attends to.
MAPS: dict[str, Side] = {"o_proj": "input", "q_proj": "output"}


class Grounded(Method):
    name, description, credit = "grounded", "this project's extension", "ours"
    targets, is_slow, is_screened = ("down",), True, False

    def __init__(self, first_layer: int = 0) -> None:
        self._first_layer = first_layer

    def default(self, model: ModelIdentity) -> Setting:
        layers = self._first_layer, model.depth
        return Setting(method=self.name, k=MAX_HEADS, layers=layers, weighting="uniform", target="down")

    def as_stored(self, fitted: Fitted | None) -> Method:
        if isinstance(fitted, HeadGains):
            return Grounded(fitted.first_layer)
        return _Directions() if fitted else self

    def fit(self, calibration: "Calibration") -> dict[str, Fitted]:
        from hime_core.methods.grounded.fit import fit_gains

        return {self.name: fit_gains(self, calibration)}

    def check(self, vlm: "VLM") -> None:
        from hime_core.methods.grounded.requirements import require_room

        require_room(vlm)

    def constants(self) -> dict[str, Any]:
        from hime_core.methods.grounded.fit import CONSTANTS

        return CONSTANTS

    def factors(self, setting: Setting, fitted: Fitted, his: Array) -> dict[Site, Operator]:
        """The gains of each layer's k heads that matter most, raised to the power of the layer's strength."""
        assert isinstance(fitted, HeadGains)
        strengths, factors = layer_strengths(setting, his), dict[Site, Operator]()
        for layer in strengths.nonzero()[0].tolist():
            gains = fitted.gains(layer, setting.k, float(strengths[layer]))
            if not gains.isfinite().all():
                raise HimeError(f"The profile gives an edit that is not finite in layer {layer}; fit it again.")
            for (matrix, side), own in zip(MAPS.items(), gains, strict=True):
                if own.requires_grad or (own != 1).any():  # a fit starts from gains of 1
                    factors[Site(layer, matrix)] = Gains(own.flatten(), side)
        return factors

    def search_axes(self, styles: Sequence[PairStyle], depth: int) -> list[Axis]:
        return [vary("strength", 0.7, 0.4), vary("weighting", "his", "uniform")]


class _Directions(Grounded):
    """What a profile of format version 1 holds as `grounded`: oblique directions for `down_proj`."""

    _STEP = 2.0  # the first-order drop in their objective at strength 1

    def default(self, model: ModelIdentity) -> Setting:
        return Setting(method=self.name, k=32, layers=from_layer(16, model.depth), strength=1.5, target="down")

    def factors(self, setting: Setting, fitted: Fitted, his: Array) -> dict[Site, Operator]:
        return Method.factors(self, setting, fitted, his)

    def scale(self, setting: Setting, subspace: Subspace, strengths: Array) -> float:
        """Each direction lowers the objective by its squared singular value, to first order."""
        if not (drop := strengths @ subspace.values[:, : setting.k].double().square().sum(1).numpy()) > 0:
            raise HimeError("The profile's `grounded` directions are empty in these layers; fit it again.")
        return self._STEP * setting.strength / drop
