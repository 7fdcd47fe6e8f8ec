"""What a detector found in a photo, and the verdicts that follow from it."""

from dataclasses import dataclass
from typing import NamedTuple

from hime_core.objects.vocabulary import Verdict, coco_vocabulary, look_alikes

# Chosen for DETR; benchmarks/red_marks.py measures them.
PRESENT = 0.7
ABSENT = 0.1
LOOK_ALIKE = 0.9


class Box(NamedTuple):
    object: str
    score: float
    corners: tuple[float, float, float, float]  # left, top, right, bottom, as shares of the photo


@dataclass(frozen=True)
class Detection:
    scores: dict[str, float]  # the best box's score, for each category that the detector knows
    boxes: list[Box]

    def verdict(self, category: str) -> Verdict:
        if (score := self.scores.get(category)) is None:
            return "unsure"
        if score >= PRESENT:
            return "present"
        confusable = any(self.scores.get(other, 0.0) >= LOOK_ALIKE for other in look_alikes(category))
        return "unsure" if score >= ABSENT or confusable else "hallucinated"

    def objects(self, verdict: Verdict) -> frozenset[str]:
        return frozenset(name for name in coco_vocabulary().categories if self.verdict(name) == verdict)
