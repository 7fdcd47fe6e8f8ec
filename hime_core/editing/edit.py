"""An edit as a plain value, and the directions that it is cut from."""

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


@dataclass(frozen=True, eq=False)
class Edit:
    """A low-rank change to some linear maps of a model's decoder. With no factors it is the original model."""

    label: str  # the setting in words
    setting: Setting = field(repr=False)
    model: ModelIdentity = field(repr=False)
    factors: dict[Site, Factors] = field(repr=False)
    measured: Measurement | None = field(default=None, repr=False)
    fitted_on: Sequence[CalibrationPhoto] = field(default=(), repr=False)
    marks: MarkCalibration | None = field(default=None, repr=False)  # its profile's, for judging its captions

    @property
    def rank(self) -> int:
        return max((len(factors.read) for factors in self.factors.values()), default=0)

    @cached_property
    def digest(self) -> str:
        return self.digest_of(self.factors)

    @staticmethod
    def digest_of(factors: dict[Site, Factors]) -> str:
        """Equal for equal matrices. Run folders record it, so it leaves out a side that is the paper's for its map."""
        digest = hashlib.sha256(repr(sorted(factors)).encode())
        for site, (read, write, side) in sorted(factors.items()):
            usual = (side == "input") == (site.matrix == "up_proj")
            digest.update(read.numpy().tobytes() + write.numpy().tobytes() + (b"" if usual else side.encode()))
        return digest.hexdigest()[:16]
