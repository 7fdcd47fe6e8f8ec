"""How verdicts and numbers are written, alike on the terminal, the page and the report."""

from hime_core.editing.provenance import Measurement, Provenance, Tuned
from hime_core.evaluation.intervals import Difference
from hime_core.judging.checker import shipped_calibration
from hime_core.methods import label

SIGNS = {"present": "✓", "hallucinated": "✗", "unsure": "?"}
NOTHING_CLAIMED = "No object was found in this text. Only English is understood."
# The groups of a comparison's summary, each with its verdict. Those in doubt are shown only if they hold anything.
GROUPS = {
    "invented_removed": ("Invented objects removed", "hallucinated"),
    "invented_left": ("Invented objects still there or new", "hallucinated"),
    "true_lost": ("True objects lost", "present"),
    "true_gained": ("True objects gained", "present"),
    "unsure_removed": ("In doubt, and removed", "unsure"),
    "unsure_left": ("In doubt, still there or new", "unsure"),
}


def number(value: float | None) -> str:
    return "n/a" if value is None else f"{value:.1f}"


def percent(probability: float | None) -> str:
    """Only what is certain is 0% or 100%."""
    if probability is None:
        return "n/a"
    return f"{min(max(probability, 0.01), 0.99) if 0 < probability < 1 else probability:.0%}"


def interval(difference: Difference) -> str:
    return f"{difference.change:+.1f} [{difference.low:+.1f}, {difference.high:+.1f}]"


def effect(measured: Measurement) -> str:
    """One sentence, in which the hallucination scores never stand alone."""
    titles = {
        "chair_s": "CHAIRs",
        "chair_i": "CHAIRi",
        "recall_without_person": "recall without person",
        "denied": "nouns denied in 100 captions",
        "confirmed": "nouns confirmed",
        "words": "words",
        "repetition": "repetition",
    }
    changes = ", ".join(
        f"{title} {number(measured.original.get(name))} → {number(measured.edited.get(name))}"
        for name, title in titles.items()
        if name in measured.edited
    )
    return f"On {measured.photos} tuning photos at {measured.tokens} tokens: {changes}. Verdict: {measured.verdict}."


def outcome(tuned: Tuned) -> str:
    opening = "Best setting" if tuned.beats_original else "No setting beats the original without a cost. The closest"
    return f"{opening}: {label(tuned.setting)}. {effect(tuned.measured)}{cost(tuned)}"


def cost(tuned: Tuned) -> str:
    return f" Its cost: {'; '.join(tuned.losses)}." if tuned.losses else ""


def marks_outcome(provenance: Provenance) -> str:
    """What tuning did for the marks, unless the model's calibration is shipped."""
    if shipped_calibration(provenance.model):
        return ""
    if provenance.marks:
        return f" The marks are calibrated on {provenance.marks.claims} objects."
    return " The marks stay uncalibrated: too few invented objects had labels, or the model cannot tell them."


def left_out(problems: list[str]) -> str:
    return f" Photos left out: {len(problems)}. {' '.join(problems[:3])}" if problems else ""
