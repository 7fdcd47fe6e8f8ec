"""The command that marks captions from anywhere: check."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import hime_core as hime
from hime_core.common import defaults
from hime_core.common.errors import HimeError, log
from hime_core.data.captions import CaptionLine, require_text
from hime_core.data.images import SUFFIXES
from hime_ui.cli import options as o
from hime_ui.cli.printing import LEGEND, print_caption, print_doubts, print_json, say


def check(
    files: Annotated[list[Path], Argument(help="Photos, with --text. Or JSON Lines, CSV or .xlsx of image and text.")],
    text: Annotated[str | None, Option(help="The caption of the photos.", callback=o.checked_by(require_text))] = None,
    images: o.Images = None,
    model: o.Model = defaults.MODEL,
    checker: o.CheckerName = None,
    quantize: o.Quantize = None,
    tiled: o.Tiled = False,
    profile: Annotated[Path | None, Option(help="A tuned profile of the judge, which calibrates its marks.")] = None,
    detector: o.SecondVoice = defaults.DETECTOR,
    work: Annotated[Path | None, Option(help="Where findings are kept, to resume; by default in the cache.")] = None,
    as_json: o.Json = False,
) -> None:
    """Mark each object that a caption names as present, hallucinated or unsure. Run it again to resume a file."""
    from hime_core.workflows.check import CheckedLine, load_judge

    if text is not None:
        lines = [CaptionLine.of(file, text) for file in files]
    elif photo := next((file for file in files if file.suffix.lower() in SUFFIXES or file.is_dir()), None):
        raise HimeError(f"{photo} is not a file of captions; to check a photo, give its caption with --text.")
    else:
        lines = [line for file in files for line in hime.read_captions(file, images)]
    checked = [CheckedLine.refused(line) for line in lines]
    if not all(line.problem for line in lines):  # or the model would be loaded for nothing
        vlm, calibration = load_judge(checker or model, profile, quantize=quantize, tiled=tiled)
        judge = hime.Checker(vlm, calibration, o.detector_name(detector))
        if not as_json:
            say(f"{LEGEND} The judge is {judge.description}.")
        checked = list(hime.check_all(judge, lines, work, resume=text is None))
    if as_json:
        print_json([line.document() for line in checked])
    for line in checked:
        if not (as_json or line.problem):
            say("")
            print_caption(line.image, line.caption)
            print_doubts(line.caption)
    if problems := [line.problem for line in checked if line.problem]:
        if len(checked) == 1:
            raise HimeError(problems[0])
        for problem in problems:
            log.warning("%s", problem)
        raise HimeError(f"{len(problems)} of {len(checked)} captions could not be checked; each is listed above.")
