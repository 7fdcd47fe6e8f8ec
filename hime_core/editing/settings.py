"""The choices that make one edit out of a profile."""

import re
from typing import Any, Literal, Self, get_args

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator

from hime_core.common.errors import HimeError, first_line
from hime_core.models.known import preset

Method = Literal["grounded", "hime", "nullu", "random"]
Weighting = Literal["his", "uniform"]
PairStyle = Literal["given", "swap", "add", "own"]
Sink = Literal["keep", "drop"]
Target = Literal["both", "down"]

METHODS: tuple[Method, ...] = get_args(Method)
METHOD_NOTES: dict[Method, str] = {
    "grounded": "this project's extension",
    "hime": "the paper's method",
    "nullu": "the paper's baseline",
    "random": "a control",
}
MAX_STRENGTH = 4.0


class Setting(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    method: Method
    k: int = Field(ge=1)
    layers: tuple[int, int]  # counted from 0, half-open
    strength: float = Field(default=1.0, ge=0, le=MAX_STRENGTH, allow_inf_nan=False)
    weighting: Weighting = "his"
    pairs: PairStyle | None = None  # whose directions and HIS; None is the profile's first style
    target: Target = "both"  # up_proj and down_proj, or down_proj alone
    sink: Sink = "keep"  # whether `hime` pools over the first token, which draws most attention

    @field_validator("layers", mode="before")
    @classmethod
    def _parse_layers(cls, value: Any) -> Any:
        if isinstance(value, str):
            if not (match := re.fullmatch(r"\s*(\d+)\s*:\s*(\d+)\s*", value)):
                raise ValueError(f"write them as START:STOP, such as 20:32, not {value!r}")
            return int(match[1]), int(match[2])
        if isinstance(value, range):
            if value.step != 1:
                raise ValueError("they must be consecutive")
            return value.start, value.stop
        return value

    @field_validator("layers")
    @classmethod
    def _not_empty(cls, value: tuple[int, int]) -> tuple[int, int]:
        if not 0 <= value[0] < value[1]:
            raise ValueError(f"{value[0]}:{value[1]} holds no layer; START must be at least 0 and below STOP")
        return value

    def but(self, **changes: Any) -> Self:
        """A checked copy, with every change that is not None."""
        try:
            return self.model_validate({**dict(self), **{k: v for k, v in changes.items() if v is not None}})
        except ValidationError as error:
            raise HimeError(f"Bad setting for {first_line(error)}.") from None

    @property
    def label(self) -> str:
        """A name that tells any two different edits of one profile apart."""
        parts = [self.method, f"k={self.k}", f"layers={self.layers[0]}:{self.layers[1]}", f"strength={self.strength:g}"]
        parts.append(f"weighting={self.weighting}")
        if self.pairs and (self.method in ("hime", "nullu") or self.weighting == "his"):
            parts.append(f"pairs={self.pairs}")
        if self.target != ("both" if self.method in ("hime", "random") else "down"):
            parts.append(f"target={self.target}")
        if self.sink == "drop":
            parts.append("sink=drop")
        return " ".join(parts)


def from_layer(start_of_32: int, depth: int) -> tuple[int, int]:
    """The layers from the same relative depth as `start_of_32` has in a 32-layer model."""
    return min(round(start_of_32 * depth / 32), depth - 1), depth


def untuned(method: Method, depth: int, family: str) -> Setting:
    """The paper's setting for `hime` and its control, Nullu's own, and our starting point."""
    if method == "nullu":
        return Setting(method=method, k=4, layers=from_layer(16, depth), weighting="uniform", target="down")
    if method == "grounded":
        return Setting(method=method, k=32, layers=from_layer(16, depth), strength=1.5, target="down")
    paper = preset(family)
    return Setting(method=method, k=paper.k, layers=from_layer(paper.first_layer, depth))
