"""The command that captions photos before and after the edit: compare."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

import hime_core as hime
from hime_core.common import defaults
from hime_core.common.errors import HimeError, log
from hime_ui.cli import options as o
from hime_ui.cli.printing import LEGEND, print_caption, print_json, print_summary, say

if TYPE_CHECKING:
    from hime_core.workflows.compare_all import ComparedPhoto


def compare(
    images: Annotated[list[Path], Argument(help="Photos, or folders of them.")],
    csv: Annotated[Path | None, Option(help="Also write this table, with a row for each photo, worst first.")] = None,
    report: Annotated[Path | None, Option(help="Also write this HTML report, with thumbnails.")] = None,
    work: Annotated[Path | None, Option(help="Where captions are kept, to resume; by default in the cache.")] = None,
    objects: Annotated[str | None, Option(help="What the photos really show, separated by commas.")] = None,
    truth: Annotated[Path | None, Option(help="A dataset whose labels overrule the checker.")] = None,
    model: o.Model = defaults.MODEL,
    quantize: o.Quantize = None,
    tiled: o.Tiled = False,
    profile: o.ProfilePath = None,
    checker: o.CheckerName = None,
    checker_profile: o.CheckerProfile = None,
    detector: o.SecondVoice = defaults.DETECTOR,
    method: o.MethodName = None,
    k: o.K = None,
    layers: o.Layers = None,
    strength: o.Strength = None,
    weighting: o.Weights = None,
    pairs: o.Pairs = None,
    target: o.Targets = None,
    sink: o.Sinks = None,
    paper: o.Paper = False,
    prompt: o.Prompt = defaults.PROMPT,
    max_new_tokens: o.CaptionTokens = defaults.NEW_TOKENS,
    beams: o.Beams = None,
    as_json: o.Json = False,
) -> None:
    """Caption photos before and after the edit, marking each object present, hallucinated or unsure.

    With several photos, run it again to resume.
    """
    chosen = o.edit_options(locals())
    from hime_core.judging.labels import Labels
    from hime_core.workflows.compare_all import ComparedPhoto, list_photos
    from hime_ui import photo_report
    from hime_ui.report import is_report

    photos = list_photos(images)
    o.require_replaceable(csv, photo_report.is_table, "tables", [truth])
    o.require_replaceable(report, is_report, "reports", [truth])
    if csv and report and csv.resolve() == report.resolve():
        raise HimeError("--csv and --report name the same file.")
    for photo in photos:
        if len(photos) == 1 or not photo.exists():  # a mistyped name should not cost a model load
            hime.load_image(photo)
    labels = _labels(photos, objects, truth)
    vlm, fitted = o.open_model(model, quantize, tiled, profile)
    edit = fitted.edit(**chosen)
    judge = hime.Checker(*o.judging_model(vlm, fitted, checker, checker_profile), o.detector_name(detector))
    decoding: dict[str, Any] = {"max_new_tokens": max_new_tokens, "num_beams": o.beams_for(vlm, beams, paper)}
    if len(photos) == 1:  # its two captions are decoded together
        verifier = Labels.of_sample(next((s for s in labels if s.image.resolve() == photos[0].resolve()), None), judge)
        coming = iter([ComparedPhoto(photos[0], hime.compare(vlm, photos[0], edit, verifier, prompt, **decoding))])
    else:
        coming = hime.compare_all(vlm, photos, edit, judge, prompt, labels=labels, work=work, **decoding)
    judged_by, compared = f"Where no labels decide, the judge is {judge.description}.", []
    if not as_json:
        say(f"Edit: {edit.label}\n{LEGEND} {judged_by}")
    for one in coming:
        compared.append(one)
        if not as_json:
            _print(one)
    if as_json:
        print_json([one.document() for one in compared])
    if csv:
        photo_report.write_table(csv, compared)
    if report:
        photo_report.write_report(report, compared, f'{vlm.name} under {edit.label}, asked "{prompt}" {judged_by}')
    if problems := [one.problem for one in compared if one.problem]:
        for problem in problems:
            log.warning("Left out: %s", problem)
        raise HimeError(f"{len(problems)} of {len(compared)} photos could not be read; each is listed above.")


def _labels(photos: list[Path], objects: str | None, truth: Path | None) -> "list[hime.Sample]":
    from hime_core.judging.labels import object_names

    if objects is None:
        return hime.read_dataset(truth) if truth else []
    named = object_names(filter(str.strip, objects.split(",")), "--objects")
    return [hime.Sample(photo, photo.name, objects=named) for photo in photos]


def _print(photo: "ComparedPhoto") -> None:
    from hime_core.common.progress import Bar

    if photo.comparison:
        with Bar.external_write_mode():
            say(f"\n{photo.image}")
            print_caption("Original", photo.comparison.original)
            print_caption("Edited", photo.comparison.edited)
            print_summary(photo.comparison.summary())
