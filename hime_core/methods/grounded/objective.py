"""What the gains are fitted to do: name fewer false objects, keep everything else, and stay close to the original."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import NamedTuple

import torch

from hime_core.analysis import soft_counts
from hime_core.analysis.near_misses import Judged
from hime_core.analysis.soft_counts import SoftCounts, falseness
from hime_core.common.errors import HimeError
from hime_core.engine.vlm import VLM
from hime_core.methods.grounded.lessons import SHORT_TOKENS, Lesson, Lessons, Request


class Guard(NamedTuple):
    name: str  # of a soft count
    sign: int  # AT_MOST or AT_LEAST
    bound: float  # as a multiple of the original's count
    weight: float  # in the loss, at the start


AT_MOST, AT_LEAST = 1, -1
FALSE = ("false_listed", "false_other")
GUARDS = [
    Guard("true_listed", AT_LEAST, 1.12, 1.5),
    Guard("true_other", AT_LEAST, 1.0, 0.6),
    Guard("vague", AT_MOST, 0.7, 0.1),
    Guard("repeated", AT_MOST, 0.87, 0.3),
    Guard("renamed", AT_MOST, 0.97, 0.5),
    Guard("entropy", AT_LEAST, 1.0, 0.8),
    Guard("ending", AT_MOST, 0.95, 0.03),
]
COUNTS = (*FALSE, *(guard.name for guard in GUARDS))
KL_WEIGHT = 1.0  # for a nat a token
# A reply's first tokens, and the places where it has a chance to end, choose the manner and length of all of it.
# They count so many times in the KL divergence.
OPENING_TOKENS, OPENING_WEIGHT = 2, 75
ENDING_CHANCE, ENDING_WEIGHT = 0.01, 25
SHORT_WEIGHT = 0.5  # of the counts in a short reply, since most inventions and losses come late in a long one
USUAL_FALSE_SHARE, USUAL_PHOTOS = 0.25, 2  # what is assumed of a noun before it is seen
CONSTANTS = soft_counts.CONSTANTS | {
    "guards": [list(guard) for guard in GUARDS],
    "kl_weight": KL_WEIGHT,
    "opening": [OPENING_TOKENS, OPENING_WEIGHT],
    "ending": [ENDING_CHANCE, ENDING_WEIGHT],
    "short_weight": SHORT_WEIGHT,
    "worth": [USUAL_FALSE_SHARE, USUAL_PHOTOS],
}
_NEGLIGIBLE = 1e-4  # a count with a smaller mean never occurs, and is left out


class Objective:
    """Each count is measured in units of the original's mean, so that 1 is an average photo's."""

    def __init__(self, vlm: VLM, listed: Iterable[str], lessons: Lessons) -> None:
        self._counts = SoftCounts(vlm, listed, worth(lesson.judged for lesson in lessons))
        self._end, vocabulary = torch.tensor(vlm.end_tokens), vlm.model.get_output_embeddings().out_features
        self._originals: dict[Request, torch.Tensor] = {}
        places = 0
        for request, lesson in zip(lessons.requests, lessons, strict=True):
            self._originals[request] = self._count(request, lesson.judged, lesson.original(vocabulary))
            places += len(lesson.likely)
        means = torch.stack(list(self._originals.values())).sum(0) / len(lessons.by_photo)
        if not means[: len(FALSE)].any():
            raise HimeError(
                "`grounded` found nothing to learn from: the model denies no noun of its own captions. Use more photos."
            )
        self._units, self._places = torch.where(means > _NEGLIGIBLE, means, torch.inf), places / len(lessons.by_photo)
        self._signs, self._bounds = torch.tensor([[guard.sign, guard.bound] for guard in GUARDS]).T

    def terms(self, request: Request, lesson: Lesson, log_probs: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """The loss without its guards, and how far each guard is broken, which is negative where it holds."""
        after = self._count(request, lesson.judged, log_probs) / self._units
        before = self._originals[request] / self._units
        kl = self._weights(lesson) @ lesson.divergence(log_probs).cpu() / self._places
        broken = self._signs * (after[len(FALSE) :] - self._bounds * before[len(FALSE) :])
        return after[: len(FALSE)].mean() + KL_WEIGHT * kl, broken

    def _weights(self, lesson: Lesson) -> torch.Tensor:
        """Of each place in the KL divergence. A brief reply counts as much as one of `SHORT_TOKENS`."""
        may_end = (torch.isin(lesson.likely, self._end) & (lesson.log_probs.exp() > ENDING_CHANCE)).any(1)
        weights = torch.where(may_end, ENDING_WEIGHT, max(1.0, SHORT_TOKENS / len(may_end)))
        weights[:OPENING_TOKENS] = OPENING_WEIGHT
        return weights

    def _count(self, request: Request, judged: Judged, log_probs: torch.Tensor) -> torch.Tensor:
        counts = torch.stack([getattr(self._counts, name)(judged, log_probs) for name in COUNTS]).cpu()
        return counts * (SHORT_WEIGHT if request.tokens == SHORT_TOKENS else 1)


def worth(captions: Iterable[Judged]) -> dict[str, float]:
    """What a true mention of each object is worth: the more, the more often that object is false.

    Otherwise the fit would gain by avoiding doubtful words such as "table" for safe ones such as "floor".
    """
    seen, false = Counter[str](), defaultdict[str, float](float)
    for judged in captions:
        for name, weight in falseness(judged).items():
            seen[name] += 1
            false[name] += weight
    shares = {name: (false[name] + USUAL_PHOTOS * USUAL_FALSE_SHARE) / (n + USUAL_PHOTOS) for name, n in seen.items()}
    return {name: (1 + share / USUAL_FALSE_SHARE) / 2 for name, share in shares.items()}
