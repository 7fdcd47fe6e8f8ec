"""How verdicts and numbers are written, alike on the terminal, the page and the report."""

from hime_core.editing.provenance import Measurement, Tuned
from hime_core.evaluation.intervals import Difference
from hime_core.methods import label

SIGNS = {"present": "✓", "hallucinated": "✗", "unsure": "?"}


def number(value: float | None) -> str:
    return "n/a" if value is None else f"{value:.1f}"


def interval(difference: Difference) -> str:
    return f"{difference.change:+.1f} [{difference.low:+.1f}, {difference.high:+.1f}]"


def effect(measured: Measurement) -> str:
    """One sentence, in which the hallucination scores never stand alone."""
    titles = {
        "chair_s": "CHAIRs",
        "chair_i": "CHAIRi",
        "recall_without_person": "recall without person",
        "words": "words",
        "repetition": "repetition",
    }
    changes = ", ".join(
        f"{title} {number(measured.original.get(name))} → {number(measured.edited.get(name))}"
        for name, title in titles.items()
    )
    return f"On {measured.photos} tuning photos: {changes}. Verdict: {measured.verdict}."


def outcome(tuned: Tuned) -> str:
    opening = "Best setting" if tuned.beats_original else "No setting beats the original without a cost. The closest"
    return f"{opening}: {label(tuned.setting)}. {effect(tuned.measured)}"


def left_out(problems: list[str]) -> str:
    return f" Photos left out: {len(problems)}. {' '.join(problems[:3])}" if problems else ""
