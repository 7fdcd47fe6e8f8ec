"""Captions and scores on a terminal, or as JSON."""

import json
from typing import Any

from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from hime_core.common.text import printable
from hime_core.evaluation.any_noun import JUDGED_BY
from hime_core.evaluation.mme import GROUPS
from hime_core.evaluation.results import ArmScores, Results
from hime_core.judging.verdicts import Caption
from hime_ui.wording import GROUPS as SUMMARY_GROUPS
from hime_ui.wording import NOTHING_CLAIMED, SIGNS, interval, number, percent

LEGEND = "✓ present, ✗ hallucinated, ? unsure."
_STYLES = {"present": "green", "hallucinated": "bold red", "unsure": "yellow"}


def say(text: str) -> None:
    """Print a line that may hold a file's name or a model's words."""
    print(printable(text))


def _text(text: str, style: str = "") -> Text:
    return Text(printable(text), style)


def print_json(document: Any) -> None:
    print(json.dumps(document, indent=2))


def print_caption(title: str, caption: Caption) -> None:
    line = Text.assemble((f"{title}: ", "bold"))
    for text, mention in caption.pieces():
        line.append(_text(text + SIGNS[mention.verdict], _STYLES[mention.verdict]) if mention else _text(text))
    Console().print(line)


def print_doubts(caption: Caption) -> None:
    """A line for each object that is not confirmed, the least likely first."""
    if not caption.mentions:
        say(f"  {NOTHING_CLAIMED}")
    doubted = {mention.object: mention for mention in caption.mentions if mention.verdict != "present"}
    for mention in sorted(doubted.values(), key=lambda mention: mention.confidence or 0):
        likely = f"{percent(mention.confidence)} likely to be there"
        say(f"  {SIGNS[mention.verdict]} {mention.object}, {likely}. {mention.reason}")


def print_summary(summary: dict[str, list[str]]) -> None:
    for name, (title, verdict) in SUMMARY_GROUPS.items():
        if summary[name] or verdict != "unsure":
            say(f"  {title}: {', '.join(summary[name]) or 'none'}")


def print_results(results: Results, as_json: bool) -> None:
    if as_json:
        arms = [_arm_document(results, arm) for arm in results.arms]
        about = {"benchmark": results.benchmark, "photos": results.photos}
        about |= {"nouns_judged_by": results.details[JUDGED_BY]} if JUDGED_BY in results.details else {}
        warnings = [f"{arm.name}: {warning}" for arm in results.arms for warning in arm.warnings]
        print_json(about | (arms[0] if len(arms) == 1 else {"warnings": warnings, "arms": arms}))
        return
    console = Console()
    for arm in results.arms[1:] or results.arms:
        first = results.baseline(arm)
        console.print(_text(f"\n{arm.name}: {arm.verdict}" if arm.verdict else arm.name, "bold"))
        compared = [first.name, "this", "change [95% interval]", "verdict"] if arm is not first else ["score"]
        table = Table(f"{results.photos} photos", *(Column(_text(title)) for title in compared), box=None)
        for name, metric in results.metrics.items():
            row = [metric.title, number(first.scores.get(name))]
            if arm is not first:
                difference = arm.differences.get(name)
                row += [
                    number(arm.scores.get(name)),
                    *([interval(difference), difference.verdict] if difference else []),
                ]
            table.add_row(*map(_text, row))
        console.print(table)
    if judge := results.details.get(JUDGED_BY):
        console.print(_text(f"\nNouns are counted in 100 captions, and judged by {judge}, not by labels."))
    for arm in results.arms:
        if arm.splits:
            table = Table(
                Column(_text(f"{arm.name}, by split")), *(m.title for m in results.metrics.values()), box=None
            )
            for split, scores in [*arm.splits.items(), ("mean", arm.scores)]:
                table.add_row(_text(split), *(number(scores.get(name)) for name in results.metrics))
            console.print("", table)
    for arm in results.arms:
        for warning in arm.warnings:
            console.print(_text(f"Warning, {arm.name}: {warning}", "yellow"))


def _arm_document(results: Results, arm: ArmScores) -> dict[str, Any]:
    scores: dict[str, Any] = dict(arm.scores)
    if results.benchmark == "mme":
        scores = {name: scores.pop(name) for name in GROUPS} | {"tasks": scores}
    shown = {"name", "warnings"} | ({"verdict", "differences"} if arm.differences else set())
    shown |= {name for name in ("splits", "baseline") if getattr(arm, name)}
    return scores | arm.model_dump(include=shown)
