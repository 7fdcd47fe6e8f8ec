"""Commands that use a finished profile: compare and export."""

from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Argument, Option

import hime_core as hime
from hime_core.common import defaults
from hime_ui.cli import options as o
from hime_ui.cli.printing import LEGEND, print_caption, print_json, print_summary, say


def compare(
    images: Annotated[list[Path], Argument(help="One or more photos.")],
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
    """Caption photos before and after the edit, marking each object present, hallucinated or unsure."""
    chosen = o.edit_options(locals())
    from hime_core.common.progress import Bar
    from hime_core.judging.labels import Labels, object_names

    for image in images:
        hime.load_image(image)  # a bad photo should not cost a model load
    samples = hime.read_dataset(truth) if truth else []
    labels = {s.image.resolve(): (s.objects, s.unsure) for s in samples if s.objects is not None}
    if objects is not None:
        named = object_names(filter(str.strip, objects.split(",")), "--objects")
        labels = {image.resolve(): (named, frozenset()) for image in images}
    vlm, fitted = o.open_model(model, quantize, tiled, profile)
    edit, beams = fitted.edit(**chosen), o.beams_for(vlm, beams, paper)
    judge = hime.Checker(*o.judging_model(vlm, fitted, checker, checker_profile), o.detector_name(detector))
    verifiers = {image: Labels.of_coco(present, unsure, judge) for image, (present, unsure) in labels.items()}
    decoding: dict[str, Any] = {"max_new_tokens": max_new_tokens, "num_beams": beams}
    comparisons = [
        hime.compare(vlm, image, edit, verifiers.get(image.resolve(), judge), prompt, **decoding)
        for image in Bar(images, desc="Captioning")
    ]
    if as_json:
        print_json([{"image": str(image), **pair.document()} for image, pair in zip(images, comparisons, strict=True)])
        return
    say(f"Edit: {edit.label}\n{LEGEND} Where no labels decide, the judge is {judge.description}.")
    for image, pair in zip(images, comparisons, strict=True):
        say(f"\n{image}")
        print_caption("Original", pair.original)
        print_caption("Edited", pair.edited)
        print_summary(pair.summary())


def export(
    out: Annotated[Path, Option(help="A new or empty folder.")],
    format: Annotated[Literal["lora", "merged"], Option(help="A PEFT adapter, or a whole checkpoint.")] = "lora",
    model: o.Model = defaults.MODEL,
    quantize: o.Quantize = None,
    tiled: o.Tiled = False,
    profile: o.ProfilePath = None,
    method: o.MethodName = None,
    k: o.K = None,
    layers: o.Layers = None,
    strength: o.Strength = None,
    weighting: o.Weights = None,
    pairs: o.Pairs = None,
    target: o.Targets = None,
    sink: o.Sinks = None,
    paper: o.Paper = False,
    as_json: o.Json = False,
) -> None:
    """Save the edit in a form that needs none of this package."""
    chosen = o.edit_options(locals())
    vlm, fitted = o.open_model(model, quantize, tiled, profile)
    edit = fitted.edit(**chosen)
    hime.export(vlm, edit, out, format)
    if as_json:
        print_json({"out": str(out), "format": format, "setting": edit.setting.model_dump()})
    else:
        say(f"Wrote {out}: {edit.label}")
