"""How verdicts and numbers are written, alike on the terminal, the page and the report."""

from collections.abc import Mapping
from math import ceil

from hime_core.editing.provenance import Measurement, Provenance, Tuned
from hime_core.evaluation.intervals import MIN_PHOTOS, TOO_FEW, Difference
from hime_core.evaluation.results import ArmScores, Results
from hime_core.judging.checker import shipped_calibration
from hime_core.methods import label

SIGNS = {"present": "✓", "hallucinated": "✗", "unsure": "?"}
NOTHING_CLAIMED = "No object was found in this text. Only English is understood."
CHAIR_TERMS = (
    "CHAIRs is the percentage of captions that name an absent object of COCO's 80 categories, and CHAIRi the "
    "percentage of such mentions that are absent. Recall is the percentage of the objects in the photos that are named."
)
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
    if difference.verdict == TOO_FEW:
        return f"{difference.change:+.1f}"
    return f"{difference.change:+.1f} [{difference.low:+.1f}, {difference.high:+.1f}]"


def effect(measured: Measurement) -> str:
    """One sentence, in which the hallucination scores never stand alone."""
    if measured.photos < MIN_PHOTOS:
        return f"On {measured.photos} tuning photos its effect cannot be measured; that takes {MIN_PHOTOS} at least."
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


def change(measured: Measurement) -> str:
    """The effect in everyday words, as changes from the original."""
    if measured.photos < MIN_PHOTOS:
        return effect(measured)
    where = f"On {measured.photos} tuning photos at {measured.tokens} tokens"
    return f"{where}, this setting gave {_changes(measured.original, measured.edited)}."


def average(results: Results, arm: ArmScores) -> str:
    method = arm.setting.method if arm.setting else arm.name
    return (
        f'Over {results.photos} test photos, the edit "{method}" gave {_changes(results.arms[0].scores, arm.scores)}.'
    )


def _changes(before: Mapping[str, float | None], after: Mapping[str, float | None]) -> str:
    things = {  # each with its word for a fall
        "chair_s": ("fewer", "captions that invent an everyday object"),
        "denied": ("fewer", "invented objects"),
        "other_denied": ("fewer", "other objects that the model itself denies"),
        "recall_without_person": ("fewer", "true objects"),
        "confirmed": ("fewer", "true objects"),
        "words": ("fewer", "words"),
        "repetition": ("less", "repetition"),
    }
    phrases = [
        f"{_amount((after[name] or 0) / start - 1, fall)} {thing}"
        for name, (fall, thing) in things.items()
        if (start := before.get(name))
    ]
    *first, last = phrases or ["nothing that was measured"]
    return f"{', '.join(first)} and {last}" if first else last


def _amount(share: float, fall: str) -> str:
    """Such as "14% fewer", "3% more" or "as much"."""
    if points := round(100 * share):
        return f"{abs(points)}% {fall if points < 0 else 'more'}"
    return "as many" if fall == "fewer" else "as much"


def time_left(seconds: float | None) -> str:
    if seconds is None:
        return ""
    return f"about {ceil(seconds)} s left" if seconds < 90 else f"about {round(seconds / 60)} min left"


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


def chances(word: str, probability: dict[str, float], edit: str = "the edit") -> str:
    edited = f" and {probability['edited']:.1%} under {edit}" if "edited" in probability else ""
    return f'The chance of writing "{word}" at this point is {probability["original"]:.1%} in the original{edited}.'


NO_MAP = "There is no map, since it is not known which part of the photo each of this model's image tokens stands for."
