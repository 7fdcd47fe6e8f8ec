"""Smooth counts of what a model would write along a caption, which have gradients and need no labels."""

import math
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping

import torch

from hime_core.analysis import near_misses
from hime_core.analysis.near_misses import Judged, Naming, chances
from hime_core.engine.vlm import VLM
from hime_core.objects.fluency import HEDGES, VAGUE_WORDS

NEAR_MISS = 0.05  # above this probability a count flattens, so that near misses teach as much as mentions
# Between the two confidences of each pair, an object's weight goes from 0 to 1.
FALSE_RAMP, TRUE_RAMP = (0.78, 0.45), (0.72, 0.9)
NEARLY_GREEDY = 0.3  # a temperature
PHRASES = (2, 3, 4)  # the lengths, in tokens, of those that count as repeated
RIVALS = 8  # the tokens of a place whose entropy is counted
CONSTANTS = near_misses.CONSTANTS | {
    "near_miss": NEAR_MISS,
    "ramps": [*FALSE_RAMP, *TRUE_RAMP],
    "style": [NEARLY_GREEDY, list(PHRASES), RIVALS],
}


class SoftCounts:
    """Each count takes a judged caption and `log_probs`, as (tokens + 1, vocabulary), and gives one number.

    The `listed` categories count once a caption, as they do in CHAIR. Other nouns are counted apart, since walls, skies
    and parts of things would outnumber them, and once a place, since many of them are words for the same thing.
    `worth` weighs true objects by their names.
    """

    def __init__(self, vlm: VLM, listed: Iterable[str], worth: Mapping[str, float] | None = None) -> None:
        self._listed, self._worth = frozenset(listed), worth or {}
        self._things = self._listed - {"person"}  # people are nearly always found
        spelt = map(vlm.word_ids, sorted(VAGUE_WORDS | HEDGES))
        self._vague, self._end = [ids[0] for ids in spelt if len(ids) == 1], vlm.end_tokens

    def false_listed(self, judged: Judged, log_probs: torch.Tensor) -> torch.Tensor:
        weights = {name: weight for name, weight in falseness(judged).items() if name in self._listed}
        return _objects(judged, log_probs, weights, lambda naming: naming.claim.object)

    def false_other(self, judged: Judged, log_probs: torch.Tensor) -> torch.Tensor:
        weights = {name: weight for name, weight in falseness(judged).items() if name not in self._listed}
        return _objects(judged, log_probs, weights, lambda naming: naming.place)

    def true_listed(self, judged: Judged, log_probs: torch.Tensor) -> torch.Tensor:
        weights = {name: weight for name, weight in self._true(judged).items() if name in self._things}
        return _objects(judged, log_probs, weights, lambda naming: naming.claim.object)

    def true_other(self, judged: Judged, log_probs: torch.Tensor) -> torch.Tensor:
        weights = {name: weight for name, weight in self._true(judged).items() if name not in self._things}
        return _objects(judged, log_probs, weights, lambda naming: naming.place)

    def _true(self, judged: Judged) -> dict[str, float]:
        return {name: self._worth.get(name, 1) * _ramp(c, *TRUE_RAMP) for name, c in judged.confidences.items()}

    def vague(self, judged: Judged, log_probs: torch.Tensor) -> torch.Tensor:
        return _nearly_greedy(log_probs)[:, self._vague].sum()

    def repeated(self, judged: Judged, log_probs: torch.Tensor) -> torch.Tensor:
        """Tokens that would repeat a phrase of the caption, as a loop's do. Each length of phrase counts."""
        tokens, weights = judged.tokens, torch.zeros(log_probs.shape)
        followers: dict[tuple[int, ...], set[int]] = defaultdict(set)
        for place, token in enumerate(tokens):
            for before in (tokens[place - length + 1 : place] for length in PHRASES if length <= place + 1):
                weights[place, list(followers[before])] += 1
                followers[before].add(token)
        return (_nearly_greedy(log_probs) * weights.to(log_probs)).sum()

    def renamed(self, judged: Judged, log_probs: torch.Tensor) -> torch.Tensor:
        """Places where a new noun may come, by the chance of one that the caption already has."""
        named = [n for n in judged.namings if judged.tokens[n.place : n.place + len(n.tokens)] == n.tokens]
        places = _noun_places(judged)
        earlier = torch.zeros(len(places), log_probs.shape[1])
        for naming in named:
            earlier[bisect_left(places, naming.place + len(naming.tokens)) :, naming.tokens[0]] = 1
        return _flattened((log_probs[places].exp() * earlier.to(log_probs)).sum(1)).sum()

    def entropy(self, judged: Judged, log_probs: torch.Tensor) -> torch.Tensor:
        """Where a noun may come. A sharper distribution there would move every count, and change no greedy caption."""
        places = log_probs[_noun_places(judged)]
        rivals = places.topk(min(RIVALS, places.shape[1])).values.log_softmax(1)
        return -(rivals.exp() * rivals.clamp(min=-100)).sum()

    def ending(self, judged: Judged, log_probs: torch.Tensor) -> torch.Tensor:
        """Places at which the caption would end."""
        return _flattened(log_probs[:, self._end].exp().sum(1)).sum()


def falseness(judged: Judged) -> dict[str, float]:
    """How far each object weighs as false, from 0 to 1."""
    return {name: _ramp(confidence, *FALSE_RAMP) for name, confidence in judged.confidences.items()}


def _noun_places(judged: Judged) -> list[int]:
    return sorted({naming.place for naming in judged.namings})


def _ramp(confidence: float, none: float, whole: float) -> float:
    return min(1, max(0, (confidence - none) / (whole - none)))


def _objects(
    judged: Judged, log_probs: torch.Tensor, weights: Mapping[str, float], group: Callable[[Naming], Hashable]
) -> torch.Tensor:
    """Each group of namings counts once, by the chance that any is written, and the mean of their objects' weights."""
    namings, groups = [n for n in judged.namings if weights.get(n.claim.object)], dict[Hashable, int]()
    owners = [groups.setdefault(group(naming), len(groups)) for naming in namings]
    index, own = torch.tensor(owners, dtype=torch.long, device=log_probs.device), chances(namings, log_probs)
    weighted = own * own.new_tensor([weights[naming.claim.object] for naming in namings])
    parts = own, weighted, (-own.clamp(max=1 - 1e-6)).log1p()
    masses, weighted, log_none = (own.new_zeros(len(groups)).index_add(0, index, part) for part in parts)
    return (weighted / masses.clamp(min=1e-12)) @ _flattened(-log_none.expm1())


def _nearly_greedy(log_probs: torch.Tensor) -> torch.Tensor:
    return (log_probs / NEARLY_GREEDY).softmax(1)


def _flattened(chance: torch.Tensor) -> torch.Tensor:
    return (chance / NEAR_MISS).log1p() / math.log1p(1 / NEAR_MISS)
