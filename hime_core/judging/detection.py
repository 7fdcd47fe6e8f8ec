"""What a detector found in a photo, and the verdicts that follow from it."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from hime_core.objects.vocabulary import Verdict, coco_vocabulary

# Chosen for DETR and SmolVLM-500M; benchmarks/red_marks.py measures them.
PRESENT = 0.7
ABSENT = 0.15
CERTAIN = 0.995  # a captioner this sure of an object is right more often than the detector that missed it


class Box(NamedTuple):
    object: str
    score: float
    corners: tuple[float, float, float, float]  # left, top, right, bottom, as shares of the photo


@dataclass(frozen=True)
class Detection:
    scores: dict[str, float]  # the best box's score, for each category that the detector knows
    boxes: list[Box]
    opinions: dict[str, float] = field(default_factory=dict)  # the captioner's own "yes", where it was asked

    def verdict(self, category: str) -> Verdict:
        if (score := self.scores.get(category)) is None:
            return "unsure"
        if score >= PRESENT:
            return "present"
        return "unsure" if score >= ABSENT or self.opinions.get(category, 0.0) >= CERTAIN else "hallucinated"

    def objects(self, verdict: Verdict) -> frozenset[str]:
        return frozenset(name for name in coco_vocabulary().categories if self.verdict(name) == verdict)

    def disputed(self, texts: Iterable[str]) -> list[str]:
        """What `texts` name and the detector denies, with no second opinion yet."""
        named = {mention.object for text in texts for mention in coco_vocabulary().find(text)}
        return sorted(name for name in named - self.opinions.keys() if self.verdict(name) == "hallucinated")

    def with_opinions(self, opinions: Mapping[str, float]) -> "Detection":
        return replace(self, opinions={**self.opinions, **opinions})
