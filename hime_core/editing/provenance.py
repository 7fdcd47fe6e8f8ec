"""What a profile records about how it was made and what its settings achieved."""

from typing import Any

from pydantic import BaseModel, ConfigDict, FiniteFloat, NonNegativeInt

from hime_core.common.errors import HimeError
from hime_core.common.records import Items, Table
from hime_core.editing.settings import PairStyle, Setting


class ModelIdentity(BaseModel):
    model_config = ConfigDict(frozen=True)

    name: str
    revision: str | None
    fingerprint: str
    family: str
    image_settings: dict[str, Any]
    depth: int
    width: int

    def require_same(self, loaded: "ModelIdentity") -> None:
        """Refuse to use what was fitted for this model on `loaded`."""
        if self.fingerprint != loaded.fingerprint:
            other = "other weights under that name" if self.name == loaded.name else loaded.name
            raise HimeError(f"The profile was fitted for {self.name}, not for {other}; make one with `hime fit`.")
        if (self.depth, self.width) != (loaded.depth, loaded.width):
            raise HimeError(
                f"The profile is for {self.depth} layers of width {self.width}, but {loaded.name} has "
                f"{loaded.depth} of width {loaded.width}; fit or download it again."
            )
        if self.image_settings != loaded.image_settings:
            raise HimeError(
                f"The profile was fitted with the image settings {self.image_settings}, not {loaded.image_settings}; "
                "use --tiled as it was used in fitting, or fit another profile."
            )


class CalibrationPhoto(BaseModel):
    image_id: str
    digest: str
    sketch: str  # its perceptual hash


class Measurement(BaseModel):
    """An edit beside the original on the photos that chose it."""

    photos: int
    tokens: int = 64
    vocabulary: str
    original: Table[str, float | None]
    edited: Table[str, float | None]
    verdict: str

    @property
    def invented_share(self) -> float:
        """What the edit invents as a multiple of the original, averaged over the measures that were taken."""
        names = ["denied"] if "denied" in self.edited else ["chair_s", "chair_i", "other_denied"]
        pairs = [(self.edited[name] or 0, self.original.get(name) or 0) for name in names if name in self.edited]
        return sum((after + 1e-6) / (before + 1e-6) for after, before in pairs) / len(pairs) if pairs else 1.0


class Tuned(BaseModel):
    setting: Setting
    beats_original: bool
    measured: Measurement
    losses: Items[str] = []  # the guards that it broke, in words


class Probe(BaseModel):
    """A linear score of some layers' outputs at one token, each scaled to a root mean square of 1."""

    layers: Items[NonNegativeInt]
    weights: Items[Items[FiniteFloat]]  # (layers, width)
    bias: FiniteFloat


class Probes(BaseModel):
    """What reads a model's state where it would answer a question, and at the noun in its sentence."""

    question: Probe
    sentence: Probe
    together: tuple[FiniteFloat, FiniteFloat, FiniteFloat]  # from both scores to log-odds: two weights and an intercept


class MarkCalibration(BaseModel):
    """From a model's answer to the log-odds that a claim is true: `slope * answer + intercept`.

    The answer is the log-odds of "Yes", or with `probes`, the score of the one for the question.
    """

    slope: FiniteFloat
    intercept: FiniteFloat
    claims: int  # how many labelled ones it was fitted on
    probes: Probes | None = None


class Provenance(BaseModel):
    model: ModelIdentity
    precision: str
    prompt: str
    photos: Items[CalibrationPhoto]
    unreadable: Items[str] = []  # why each photo that was left out could not be read
    pairs: Table[PairStyle, int]  # how many of each style; the first style is the default
    choices: dict[str, Any]  # how each open point of the method was settled
    seed: int
    tuned: Table[str, Tuned] = {}  # by method
    marks: MarkCalibration | None = None
    invented: Items[str] = []  # the nouns that the model invented most often in tuning, the commonest first
