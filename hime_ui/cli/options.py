"""Options that several commands share, and turning them into a model, a profile and edits."""

from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from typer import Argument, Option

import hime_core as hime
from hime_core.common.errors import HimeError
from hime_core.common.files import require_not_an_input
from hime_core.editing.settings import PairStyle, Setting, Sink, Target, Weighting
from hime_core.engine.values import check_decoding, check_prompt
from hime_core.methods import METHODS
from hime_core.models.known import preset

if TYPE_CHECKING:
    from hime_core import VLM, Profile

METHOD_TITLES = ", ".join(method.title for method in METHODS.values())


def checked_by(check: Callable[..., None]) -> Callable[..., Any]:
    """An option's callback, so that a bad value is refused before any model is loaded."""

    def callback(value: Any) -> Any:
        if value is not None:
            check(value)
        return value

    return callback


Data = Annotated[Path, Argument(help="A dataset (JSON Lines, COCO or LURE), or a folder of photos.")]
Images = Annotated[Path | None, Option(help="The photos' folder, if the dataset's paths do not lead there.")]
Limit = Annotated[int | None, Option(min=1, help="Use only the first so many photos.")]

Model = Annotated[str, Option(help="A Hub name or a folder.")]
Quantize = Annotated[Literal["nf4", "int8"] | None, Option(help="Load the model quantised.")]
Tiled = Annotated[bool, Option("--tiled", help="Show SmolVLM each photo in tiles; this needs a profile of its own.")]
ProfilePath = Annotated[Path | None, Option("--profile", help="By default, the one shipped for the model.")]
DetectorName = Annotated[str, Option("--detector", help="The object detector for photos without labels.")]
SecondVoice = Annotated[str, Option("--detector", help="The detector that helps with doubtful objects, or none.")]
CheckerName = Annotated[str | None, Option("--checker", help="The model that judges; by default the unedited --model.")]
CheckerProfile = Annotated[Path | None, Option(help="A tuned profile of the checker, which calibrates its marks.")]

MethodName = Annotated[str | None, Option("--method", help=f"{METHOD_TITLES}. By default, the profile's best.")]
K = Annotated[int | None, Option("--k", help="Directions a layer; for grounded, attention heads a layer.")]
Layers = Annotated[str | None, Option(help="START:STOP, counted from 0, without STOP.")]
Strength = Annotated[float | None, Option(help="0 is the original model.")]
Weights = Annotated[Weighting | None, Option("--weighting", help="Scale each layer by its HIS complement, or not.")]
Pairs = Annotated[PairStyle | None, Option(help="Which of the profile's pair styles to use.")]
Targets = Annotated[Target | None, Option("--target", help="up_proj and down_proj, or down_proj alone.")]
Sinks = Annotated[Sink | None, Option("--sink", help="Whether hime pools over the first token.")]
Paper = Annotated[bool, Option("--paper", help="Start from the published setting, not the tuned one.")]

Prompt = Annotated[str, Option(help="What to ask about each photo.", callback=checked_by(check_prompt))]
Beams = Annotated[
    int | None,
    Option(
        "--beams",
        "--num-beams",
        help="By default 1, greedy; with --paper, the paper's for the model.",
        callback=checked_by(lambda beams: check_decoding(num_beams=beams)),
    ),
]
CaptionTokens = Annotated[int, Option(help="The longest caption.", callback=checked_by(check_decoding))]
Synonyms = Annotated[Path | None, Option(help="Count with this CHAIR synonyms file and the official rules.")]
Replace = Annotated[bool, Option("--replace", help="Overwrite the profile at --out.")]
Json = Annotated[bool, Option("--json", help="Print one JSON document.")]

EDIT_OPTIONS = (*Setting.model_fields, "paper")


def edit_options(arguments: dict[str, Any]) -> dict[str, Any]:
    """The edit options that were given, out of a command's arguments."""
    return {name: value for name in EDIT_OPTIONS if (value := arguments[name]) is not None and value is not False}


def open_model(model: str, quantize: str | None, tiled: bool, profile: Path | None) -> tuple["VLM", "Profile"]:
    loaded = hime.Profile.load(profile) if profile else None  # a bad path should not cost a model load
    vlm = hime.load(model, quantize=quantize, tiled=tiled)
    loaded = loaded or hime.shipped_profile(vlm.identity)
    loaded.model.require_same(vlm.identity)
    return vlm, loaded


def judging_model(vlm: "VLM", profile: "Profile", name: str | None, own: Path | None) -> tuple["VLM", Any]:
    """The model that judges, and its profile's calibration: `vlm` itself, unless another is named."""
    from hime_core.workflows.check import load_judge

    if name in (None, vlm.name) and own is None:
        return vlm, profile.provenance.marks
    return load_judge(name or vlm.name, own, quantize=vlm.quantize)


def detector_name(given: str) -> str | None:
    return None if given.lower() == "none" else given


def beams_for(vlm: "VLM", beams: int | None, paper: bool) -> int:
    if beams is not None:
        return beams
    return preset(vlm.identity.family).beams if paper else 1


def require_replaceable(
    out: Path | None, is_ours: Callable[[Path], bool], kind: str, inputs: Iterable[Path | None]
) -> None:
    """A file that is to be written may take the place only of an earlier one of its kind."""
    if out:
        require_not_an_input(out, inputs)
        if out.exists() and not is_ours(out):
            raise HimeError(f"{out} exists and is not one of our {kind}; name another file.")
