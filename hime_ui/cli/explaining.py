"""The command that shows why a word is in a caption: explain."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

import hime_core as hime
from hime_core.common import defaults
from hime_ui.cli import options as o
from hime_ui.cli.printing import print_json, say
from hime_ui.wording import NO_MAP, SIGNS, chances, percent

if TYPE_CHECKING:
    from hime_core.workflows.explain import Explanation

_SHADES = " .:-=+*#%@"


def explain(
    photo: Annotated[Path, Argument(help="The photo.")],
    text: Annotated[str, Option(help="Its caption.")],
    word: Annotated[str, Option(help="A word of the caption. Its first mention is explained.")],
    model: o.Model = defaults.MODEL,
    quantize: o.Quantize = None,
    tiled: o.Tiled = False,
    profile: o.ProfilePath = None,
    detector: o.SecondVoice = defaults.DETECTOR,
    edit: Annotated[str, Option(help='The edit to compare with, such as "hime paper"; by default the best.')] = "",
    prompt: o.Prompt = defaults.PROMPT,
    as_json: o.Json = False,
) -> None:
    """Show where a word finds support in a photo, and how likely it is before and after the edit."""
    from hime_core.workflows.explain import find_word

    span, picture = find_word(text, word), hime.load_image(photo)
    vlm, fitted = o.open_model(model, quantize, tiled, profile)
    judge = hime.Checker(vlm, fitted.provenance.marks, o.detector_name(detector))
    found = hime.explain(vlm, picture, text, span, fitted.arm(edit).edit, judge, prompt)
    if as_json:
        print_json(found.model_dump())
    else:
        _print(found, fitted.his.tolist())


def _print(found: "Explanation", his: list[float]) -> None:
    if found.verdict:
        say(f"{SIGNS[found.verdict]} {found.word}, {percent(found.confidence)} likely to be there. {found.reason}")
    say(f"{chances(found.word, found.probability)}\n")
    say(NO_MAP if found.grid is None else f"Its support in the photo, from '{_SHADES[1]}' to '{_SHADES[-1]}':")
    for row in found.grid or ():
        say("|" + "".join(2 * _SHADES[round(value * (len(_SHADES) - 1))] for value in row) + "|")
    say("\nlayer      HIS" + "".join(f"{name:>10}" for name in found.layers))
    for layer, (score, *values) in enumerate(zip(his, *found.layers.values(), strict=True)):
        say(f"{layer:5} {score:8.1e}" + "".join(f"{value:10.1%}" for value in values))
