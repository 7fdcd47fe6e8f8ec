"""What a method is, and what it is given to learn from."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar

from hime_core.analysis.his import Array, complement
from hime_core.common.errors import HimeError
from hime_core.editing.edit import Factors, Fitted, Operator, Side, Site, Subspace
from hime_core.editing.provenance import ModelIdentity, Provenance
from hime_core.editing.settings import PairStyle, Setting, Sink, Target, from_layer

if TYPE_CHECKING:
    from hime_core.analysis.calibration import Calibration
    from hime_core.engine.vlm import VLM

type Axis = list[dict[str, Any]]  # changes to a setting, of which tuning keeps the best


class Method(ABC):
    """One way to find and apply an edit. A subclass needs a name, a description, `default` and `fit`.

    Importing a method must not import torch, since `hime --help` and `hime score` list the methods.
    """

    name: ClassVar[str]
    description: ClassVar[str]  # completes "NAME is ..."
    credit: ClassVar[str] = ""  # shown after the name wherever it could be taken for the paper's
    targets: ClassVar[tuple[Target, ...]] = ("both", "down")  # those that it allows; the first is the usual one
    sinks: ClassVar[tuple[Sink, ...]] = ("keep",)
    uses_pairs: ClassVar[bool] = False  # whether it has other directions for each pair style
    is_slow: ClassVar[bool] = False  # if so it is not fitted for the tuning of another method
    is_screened: ClassVar[bool] = True  # if not, tuning tries its settings in order, and keeps the first that passes

    @abstractmethod
    def default(self, model: ModelIdentity) -> Setting:
        """The published setting, or the one that tuning starts from."""

    @abstractmethod
    def fit(self, calibration: "Calibration") -> Mapping[str, Fitted]:
        """The directions or gains to store in a profile, each under its `subspace_name`."""

    def as_stored(self, fitted: Fitted | None) -> "Method":
        """The method that makes edits from what a profile has under this one's name."""
        return self

    def check(self, vlm: "VLM") -> None:  # noqa: B027 (optional)
        """Raise HimeError, before any slow work, if this method cannot be fitted here."""

    def constants(self) -> dict[str, Any]:
        """What else the fit depends on, for a profile to record and for the keys of saved work."""
        return {}

    def subspace_name(self, pairs: PairStyle | None = None, sink: Sink = "keep") -> str:
        return self.name + (f"/{pairs}" if self.uses_pairs else "") + ("/without-sink" if sink == "drop" else "")

    def stored_names(self, styles: Sequence[PairStyle]) -> set[str]:
        return {self.subspace_name(style, sink) for style in styles for sink in self.sinks}

    def subspace(self, setting: Setting, stored: Mapping[str, Fitted], provenance: Provenance) -> Fitted:
        return stored[self.subspace_name(setting.pairs, setting.sink)]

    def maps(self, setting: Setting) -> dict[str, Side]:
        """The linear maps that it edits in each layer, and on which side."""
        return {"down_proj": "output", "up_proj": "input"} if setting.target == "both" else {"down_proj": "output"}

    def scale(self, setting: Setting, subspace: Subspace, strengths: Array) -> float:
        """One factor for the strengths of all layers."""
        return 1.0

    def factors(self, setting: Setting, fitted: Fitted, his: Array) -> dict[Site, Operator]:
        """Cut an edit's matrices from the first k directions of each layer that has any strength."""
        assert isinstance(fitted, Subspace)
        strengths, factors = layer_strengths(setting, his), dict[Site, Operator]()
        strengths *= self.scale(setting, fitted, strengths) if strengths.any() else 0
        for layer in strengths.nonzero()[0].tolist():
            read = fitted.read[layer, : setting.k].clone()
            if not (write := float(strengths[layer]) * fitted.written[layer, : setting.k]).isfinite().all():
                raise HimeError(f"The profile gives an edit that is not finite in layer {layer}; fit it again.")
            factors |= {Site(layer, matrix): Factors(read, write, side) for matrix, side in self.maps(setting).items()}
        return factors

    def search_axes(self, styles: Sequence[PairStyle], depth: int) -> list[Axis]:
        """What tuning varies, one axis after another."""
        return [vary("k", 1, 2, 10, 32), vary_layers(depth, 10, 20, 26), vary("strength", 0.25, 0.5)]

    @property
    def title(self) -> str:
        return f"{self.name} ({self.credit})" if self.credit else self.name

    def describe(self, setting: Setting) -> str:
        return f"{self.name} is {self.description}."

    def label(self, setting: Setting) -> str:
        """A name that tells any two different edits of one profile apart."""
        parts = [self.name, f"k={setting.k}", "layers={}:{}".format(*setting.layers), f"strength={setting.strength:g}"]
        parts.append(f"weighting={setting.weighting}")
        if setting.pairs and (self.uses_pairs or setting.weighting == "his"):
            parts.append(f"pairs={setting.pairs}")
        if setting.target != self.targets[0]:
            parts.append(f"target={setting.target}")
        return " ".join(parts) + (" sink=drop" if setting.sink == "drop" else "")


def layer_strengths(setting: Setting, his: Array) -> Array:
    """The strength that each layer of the model gets: 0 outside the range."""
    strengths, chosen = 0.0 * his, slice(*setting.layers)
    strengths[chosen] = setting.strength * (complement(his)[chosen] if setting.weighting == "his" else 1.0)
    return strengths


def vary(name: str, *values: Any) -> Axis:
    return [{name: value} for value in values]


def vary_layers(depth: int, *starts_of_32: int) -> Axis:
    return vary("layers", *(from_layer(start, depth) for start in starts_of_32))
