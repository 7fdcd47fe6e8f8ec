"""The score command, which loads no model."""

from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option

from hime_core.common.errors import HimeError
from hime_core.common.files import write_text
from hime_core.evaluation.answers.chair import score_chair
from hime_core.evaluation.answers.mme import score_mme
from hime_core.evaluation.answers.pope import score_pope
from hime_core.evaluation.layouts import parse_choices
from hime_core.objects.official import read_vocabulary
from hime_ui.cli import options as o
from hime_ui.cli.printing import print_results


def score(
    benchmark: Annotated[Literal["chair", "pope", "mme"], Argument()],
    answers: Annotated[list[Path], Argument(help="Answer files, run folders, or MME's. The first is the baseline.")],
    truth: Annotated[
        list[Path] | None,
        Option(help="Labels for chair, MME's folder for mme, or a question file for pope; repeat it for each split."),
    ] = None,
    field: Annotated[
        list[str] | None, Option(help="The field with the reply, or ROLE=NAME such as photo=image_path; repeatable.")
    ] = None,
    synonyms: o.Synonyms = None,
    report: Annotated[Path | None, Option(help="Also write this HTML report.")] = None,
    as_json: o.Json = False,
) -> None:
    """Score answers that were made elsewhere, and compare them."""
    truth, choices = truth or [], parse_choices(field or ())
    if len(truth) > 1 and benchmark != "pope":
        raise HimeError(f"{benchmark} takes one --truth.")
    if report:
        from hime_ui.report import is_report, render_report

        o.require_replaceable(report, is_report, "reports", [*answers, *truth, synonyms])
    if benchmark == "pope":
        results = score_pope(answers, truth, choices)
    elif benchmark == "chair":
        results = score_chair(answers, truth[0] if truth else None, read_vocabulary(synonyms), choices)
    else:
        results = score_mme(answers, truth[0] if truth else None, choices)
    if report:
        write_text(report, render_report(results, None))
    print_results(results, as_json)
