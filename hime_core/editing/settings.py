"""The choices that make one edit out of a profile."""

import re
from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator

from hime_core.common.errors import HimeError, first_line

Weighting = Literal["his", "uniform"]
PairStyle = Literal["given", "swap", "add", "own"]
Sink = Literal["keep", "drop"]
Target = Literal["both", "down"]

MAX_STRENGTH = 4.0


class Setting(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    method: str = Field(pattern=r"^[\w-]{1,40}$")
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


def from_layer(start_of_32: int, depth: int) -> tuple[int, int]:
    """The layers from the same relative depth as `start_of_32` has in a 32-layer model."""
    return min(round(start_of_32 * depth / 32), depth - 1), depth
