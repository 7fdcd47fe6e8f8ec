"""What an edit must keep, however few objects it invents. Each function names what was lost, in words."""

from math import sqrt

from hime_core.evaluation.chair import REPETITION_TOLERANCE, VAGUE_TOLERANCE
from hime_core.evaluation.results import ArmScores

RECALL_TOLERANCE = ACCURACY_TOLERANCE = 1.0  # points
CONFIRMED_TOLERANCE = 0.02  # of the original's confirmed nouns, which stand for recall where there are no labels
LENGTH_TOLERANCE = 0.1  # of the original's words
COMMON, SHARE_KEPT = 15, 0.8  # an object that is found in so many photos must keep this share of them


def caption_losses(original: ArmScores, edited: ArmScores) -> list[str]:
    before, after = ({name: score or 0.0 for name, score in arm.scores.items()} for arm in (original, edited))
    if "confirmed" in before:
        finds_less = after["confirmed"] < before["confirmed"] * (1 - CONFIRMED_TOLERANCE)
    else:
        finds_less = after["recall_without_person"] < before["recall_without_person"] - RECALL_TOLERANCE
    losses = {
        "it finds fewer true objects": finds_less,
        "it changes the length": abs(after["words"] - before["words"]) > LENGTH_TOLERANCE * before["words"],
        "it repeats itself more": after["repetition"] > before["repetition"] + REPETITION_TOLERANCE,
        "it is vaguer": after["vague"] > before["vague"] * (1 + VAGUE_TOLERANCE),
    }
    losses |= {f'it avoids "{name}"': _avoids(name, found, edited) for name, found in original.found.items()}
    return [loss for loss, happened in losses.items() if happened]


def _avoids(name: str, before: int, edited: ArmScores) -> bool:
    """Any edit loses an object in some photos and gains it in others, so the drop must be beyond chance."""
    after, lost = edited.found.get(name, 0), edited.lost.get(name, 0)
    gained = after - before + lost
    return before >= COMMON and after < SHARE_KEPT * before and lost - gained > 2 * sqrt(lost + gained)


def question_losses(edited: ArmScores) -> list[str]:
    return ["it answers yes-or-no questions worse"] * (edited.differences["accuracy"].change < -ACCURACY_TOLERANCE)
