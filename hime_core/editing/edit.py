"""An edit as a plain value, and the directions or gains that it is cut from."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Literal, NamedTuple

from hime_core.editing.provenance import CalibrationPhoto, MarkCalibration, Measurement, ModelIdentity
from hime_core.editing.settings import Setting

if TYPE_CHECKING:
    from torch import Tensor

type Side = Literal["input", "output"]


class Subspace(NamedTuple):
    """Each layer's directions in order of importance, so that any k is a slice."""

    read: "Tensor"  # (layers, rank, width)
    values: "Tensor"  # (layers, rank) singular values
    write: "Tensor | None" = None  # like `read`; None for an orthogonal projector, which writes what it reads

    @property
    def written(self) -> "Tensor":
        return self.read if self.write is None else self.write


class HeadGains(NamedTuple):
    """Gains for each attention head. A layer's heads are ranked by their effects, so that any k is a slice."""

    # The logarithm of each gain at strength 1: (layers, maps, heads, channels of a head). Format version 2 has one gain
    # for all of a head's channels, and lacks that axis.
    changes: "Tensor"
    effects: "Tensor"  # (layers, heads): how far each head's gains move the model's answers

    @property
    def values(self) -> "Tensor":
        """Each layer's effects, the largest first."""
        return self.effects.sort(descending=True).values

    @property
    def first_layer(self) -> int:
        """The first that has any gains."""
        return int(self.changes.flatten(1).any(1).byte().argmax())

    def heads(self, layer: int, k: int) -> list[int]:
        return self.effects[layer].argsort(descending=True, stable=True)[:k].tolist()

    def gains(self, layer: int, k: int, strength: float) -> "Tensor":
        """One layer's, shaped like its changes. They are 1 for all but its first k heads."""
        gains, heads = self.changes.new_ones(self.changes.shape[1:]), self.heads(layer, k)
        gains[:, heads] = (strength * self.changes[layer][:, heads]).exp()
        return gains


type Fitted = Subspace | HeadGains  # what a profile stores for a method


class Site(NamedTuple):
    layer: int
    matrix: str  # any linear map of a decoder layer, such as down_proj or o_proj


class Factors(NamedTuple):
    """The operator `N = I - write.T @ read`. On a map's input its weight becomes `W @ N`, and on its output `N @ W`."""

    read: "Tensor"  # (k, width of that side)
    write: "Tensor"
    side: Side = "output"

    def delta(self, weight: "Tensor") -> tuple["Tensor", "Tensor"]:
        """Thin matrices (out, k) and (k, in) whose product, added to `weight`, is the edited weight."""
        weight = weight.to(self.read)
        return (-weight @ self.write.T, self.read) if self.side == "input" else (-self.write.T, self.read @ weight)


class Gains(NamedTuple):
    """A diagonal `N`: the channels of a map's input or output are cut into equal groups, and each has its gain."""

    gains: "Tensor"  # (groups,), such as one for each attention head, or for each channel
    side: Side

    def of_channels(self, width: int) -> "Tensor":
        return self.gains.repeat_interleave(width // len(self.gains))

    def delta(self, weight: "Tensor") -> tuple["Tensor", "Tensor"]:
        """As for `Factors`, with a row for each channel that changes."""
        scale = self.of_channels(weight.shape[self.side == "input"])
        read = scale.new_ones(len(scale)).diag()[scale != 1]
        return Factors(read, read * (1 - scale), self.side).delta(weight)


type Operator = Factors | Gains


@dataclass(frozen=True, eq=False)
class Edit:
    """A change to some linear maps of a model's decoder. With no factors it is the original model."""

    label: str  # the setting in words
    setting: Setting = field(repr=False)
    model: ModelIdentity = field(repr=False)
    factors: dict[Site, Operator] = field(repr=False)
    measured: Measurement | None = field(default=None, repr=False)
    fitted_on: Sequence[CalibrationPhoto] = field(default=(), repr=False)
    marks: MarkCalibration | None = field(default=None, repr=False)  # its profile's, for judging its captions
    losses: Sequence[str] = field(default=(), repr=False)  # the guards that it broke when it was measured

    @cached_property
    def digest(self) -> str:
        return self.digest_of(self.factors)

    @staticmethod
    def digest_of(factors: dict[Site, Operator]) -> str:
        """Equal for equal matrices. Run folders record it, so it leaves out a side that is the paper's for its map."""
        digest = hashlib.sha256(repr(sorted(factors)).encode())
        for site, own in sorted(factors.items()):
            usual = (own.side == "input") == (site.matrix == "up_proj")
            digest.update(b"".join(t.numpy().tobytes() for t in own[:-1]) + (b"" if usual else own.side.encode()))
        return digest.hexdigest()[:16]
