"""What a detector found in a photo, and the labels that follow from it."""

from dataclasses import dataclass, field

from hime_core.objects.vocabulary import Verdict, coco_vocabulary

# Chosen for DETR.
PRESENT = 0.7
ABSENT = 0.15

type Box = tuple[float, float, float, float]  # its centre's x and y, its width and its height, as shares of the photo


@dataclass(frozen=True)
class Detection:
    scores: dict[str, float]  # the best box's score, for each category that the detector knows
    boxes: dict[str, Box] = field(default_factory=dict, compare=False)  # those best boxes, after a glance

    def verdict(self, category: str) -> Verdict:
        score = self.scores.get(category, ABSENT)
        return "present" if score >= PRESENT else "unsure" if score >= ABSENT else "hallucinated"

    def objects(self, verdict: Verdict) -> frozenset[str]:
        return frozenset(name for name in coco_vocabulary().categories if self.verdict(name) == verdict)
