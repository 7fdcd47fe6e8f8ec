"""The command that runs the paper's whole comparison: table."""

import shlex
import sys
from pathlib import Path
from typing import Annotated

from typer import Context, Option

import hime_core as hime
from hime_core.common import defaults, distributed
from hime_core.common.text import printable
from hime_core.evaluation.table import SAMPLES, draw_samples
from hime_core.objects.official import read_vocabulary
from hime_ui.cli import options as o
from hime_ui.cli.evaluating import AnyNoun, BatchSize, Out
from hime_ui.cli.printing import print_json


def table(
    context: Context,
    data: o.Data,
    out: Out,
    images: o.Images = None,
    limit: o.Limit = None,
    samples: Annotated[int, Option(min=2, help="Random samples of the photos, which share none.")] = SAMPLES,
    sample_size: Annotated[int | None, Option(min=1, help="By default 500, or as many as the photos allow.")] = None,
    seed: Annotated[int, Option(help="For drawing the samples.")] = 0,
    edit: Annotated[
        list[str] | None, Option(help="An arm, as for evaluate; repeatable. By default those of Table 1, and ours.")
    ] = None,
    tune: Annotated[
        Path | None, Option(help="Other labelled photos, on which each arm tries two more settings.")
    ] = None,
    tune_photos: Annotated[int, Option(min=10, help="How many of those to use.")] = defaults.TUNING_PHOTOS,
    timed_photos: Annotated[int, Option(min=0, help="Photos for each arm's cost.")] = defaults.TIMED_PHOTOS,
    model: o.Model = defaults.MODEL,
    quantize: o.Quantize = None,
    tiled: o.Tiled = False,
    profile: o.ProfilePath = None,
    prompt: o.Prompt = defaults.PROMPT,
    max_new_tokens: o.CaptionTokens = defaults.NEW_TOKENS,
    batch_size: BatchSize = defaults.BATCH_SIZE,
    synonyms: o.Synonyms = None,
    any_noun: AnyNoun = True,
    checker: o.CheckerName = None,
    checker_profile: o.CheckerProfile = None,
    as_json: o.Json = False,
) -> None:
    """Run every cure of the paper's Table 1, and write the table as LaTeX, Markdown, CSV and SVG."""
    from hime_core.evaluation.results import Results
    from hime_ui.report import write_run_report
    from hime_ui.table_files import markdown, write_table_files

    vocabulary = read_vocabulary(synonyms)
    photos = hime.read_dataset(data, images, vocabulary=vocabulary, limit=limit)
    tuning = hime.read_dataset(tune, images, vocabulary=vocabulary, limit=tune_photos) if tune else []
    draw_samples(photos, samples, sample_size, seed)  # too few photos should not cost a model load
    vlm, fitted = o.open_model(model, quantize, tiled, profile)
    made = hime.tabulate(
        vlm,
        fitted,
        photos,
        out,
        edit,
        data=data.name,
        samples=samples,
        sample_size=sample_size,
        seed=seed,
        tuning_photos=tuning,
        timed_photos=timed_photos,
        prompt=prompt,
        max_new_tokens=max_new_tokens,
        batch_size=batch_size,
        vocabulary=vocabulary,
        any_noun=any_noun,
        checker=hime.Checker(*o.judging_model(vlm, fitted, checker, checker_profile), None, persist=True),
    )
    made.command = printable(shlex.join(["hime", *context.obj]))
    if distributed.is_main():
        write_table_files(made, out)
        write_run_report(Results.load(out), out)
        print(printable(f"In {out}: table.tex, .md, .csv, .svg and .json, and report.html"), file=sys.stderr)
    if as_json:
        print_json(made.model_dump())
    else:
        print(printable(markdown(made)))
