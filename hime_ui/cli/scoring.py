"""The score command, which loads no model."""

from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option

from hime_core.evaluation.answers import score_chair, score_mme, score_pope
from hime_core.files import write_text
from hime_core.objects.official import read_vocabulary
from hime_ui.cli import options as o
from hime_ui.cli.printing import print_results


def score(
    benchmark: Annotated[Literal["chair", "pope", "mme"], Argument()],
    answers: Annotated[list[Path], Argument(help="Answer files, or folders for mme. The first is the baseline.")],
    truth: Annotated[Path | None, Option(help="Labels for chair; the question file for pope.")] = None,
    synonyms: o.Synonyms = None,
    report: Annotated[Path | None, Option(help="Also write this HTML report.")] = None,
    as_json: o.Json = False,
) -> None:
    """Score answers that were made elsewhere, and compare them."""
    if benchmark == "chair":
        results = score_chair(answers, truth, read_vocabulary(synonyms))
    else:
        results = score_pope(answers, truth) if benchmark == "pope" else score_mme(answers)
    if report:
        from hime_ui.report import render_report

        write_text(report, render_report(results, {}))
    print_results(results, as_json)
