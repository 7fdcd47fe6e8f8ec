"""All that one visitor has chosen. It holds nothing large, since there may be many visitors."""

from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict

from hime_core.common import defaults
from hime_core.editing.settings import Setting
from hime_core.methods import DECODERS, METHODS
from hime_ui.page.studio import APP_BEAMS, APP_TOKENS, PAGE_TOKENS

PUBLISHED = "paper"  # the slot of the paper's method at its published setting; any other slot is a method's name
DECODED = "decoded"  # the slot of the decoder's caption, on which the sliders never act


def within(value: Any, low: float, high: float) -> float:
    """A typed number, brought into its range. Raises ValueError or TypeError for anything else."""
    if (number := float(value)) != number:
        raise ValueError("it is not a number")
    return min(max(number, low), high)


def _whole(low: int, high: int) -> BeforeValidator:
    return BeforeValidator(lambda value: round(within(value, low, high)))


def _decoder(name: str) -> str:
    if name and name not in DECODERS:
        raise ValueError("it is no decoder")
    return name


class OwnProfile(NamedTuple):
    path: Path
    name: str  # as the page calls it


class Word(NamedTuple):
    """A mention that was clicked."""

    slot: str | None  # of its caption; None is the original's
    text: str
    start: int
    end: int


class Choices(BaseModel):
    model_config = ConfigDict(validate_assignment=True, extra="forbid")

    model: Annotated[str, BeforeValidator(lambda name: str(name or "").strip())]
    profiles: dict[str, OwnProfile] = {}  # calibrated or uploaded, by model
    tab: str = "Compare"
    # Compare
    settings: dict[tuple[Any, str], Setting] = {}  # by profile and slot, where they were moved
    slot: str | None = None  # that the sliders act on
    third: str | None = None  # the slot of the last caption
    decoder: Annotated[str, AfterValidator(_decoder)] = ""  # of one more caption
    decoder_edited: bool = False  # whether that caption also has the edit that the sliders act on
    prompt: str = defaults.PROMPT
    tokens: Annotated[int, _whole(1, APP_TOKENS)] = PAGE_TOKENS
    beams: Annotated[int, _whole(1, APP_BEAMS)] = 1
    present: tuple[str, ...] = ()
    absent: tuple[str, ...] = ()
    word: Word | None = None
    export_format: Literal["adapter", "merged"] = "adapter"
    # Folder
    folder_files: tuple[str, ...] = ()
    folder_path: str = ""
    folder_view: Literal["table", "blind"] = "table"
    # Check
    check_photo: str | None = None
    check_text: str = ""
    check_files: tuple[str, ...] = ()
    # Layers
    layer: Annotated[int, _whole(0, 999)] = 999  # which is the last
    truthful: str = ""
    hallucinated: str = ""
    # Evaluate
    runs: dict[str, Path] = {}  # each a run folder or its scores.json, by name
    run: str | None = None
    arm: str | None = None
    outcome: Literal["fixed", "broken"] = "fixed"
    benchmark: Literal["chair", "pope", "mme"] = "chair"
    data: str = ""
    limit: Annotated[int, _whole(0, 10**7)] = 100
    run_folder: str = "runs/app"
    # Calibrate
    calibration_files: tuple[str, ...] = ()
    tuned_method: str = next(iter(METHODS))
    saved_profile: str | None = None
