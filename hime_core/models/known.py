"""The full-size models that we list, and the paper's setting for each."""

import tomllib
from pathlib import Path

from pydantic import BaseModel


class Preset(BaseModel):
    k: int = 5
    first_layer: int = 20  # of 32
    beams: int = 1


class KnownModel(BaseModel):
    name: str
    title: str | None = None
    billions: float  # of parameters
    family: str
    paper: Preset = Preset()


_LISTED = tomllib.loads(Path(__file__).with_name("known.toml").read_text(encoding="utf-8"))["model"]
KNOWN_MODELS = {entry["name"]: KnownModel(**entry) for entry in _LISTED}


def preset(family: str) -> Preset:
    return next((model.paper for model in KNOWN_MODELS.values() if model.family == family), Preset())
