"""Smooth counts of what a model would write along a caption, which have gradients and need no labels."""

import math
from collections import defaultdict
from collections.abc import Iterable, Set
from typing import NamedTuple

import torch

from hime_core.analysis.near_misses import LEAST_CHANCE, Naming, Namings, chances
from hime_core.data.datasets import Sample
from hime_core.engine.values import Generation
from hime_core.engine.vlm import VLM
from hime_core.judging.checker import Checker
from hime_core.objects.fluency import HEDGES, VAGUE_WORDS

WINDOW = 64  # tokens; a late mention does not make up for an early one, which a short caption would need
NEAR_MISS = 0.05  # above this probability a count flattens, so that near misses teach as much as mentions
# Between the two confidences of each pair, an object's weight goes from 0 to 1.
FALSE_RAMP, TRUE_RAMP = (0.78, 0.45), (0.72, 0.9)
CONSTANTS = {"window": WINDOW, "near_miss": NEAR_MISS, "least_chance": LEAST_CHANCE, "ramps": [*FALSE_RAMP, *TRUE_RAMP]}

_UNSURE = 0.75  # the confidence of a label that is in doubt
_NEARLY_GREEDY, _PAIR_WEIGHT = 0.5, 3  # for repeats: a temperature, and how much more a repeated pair counts


class Judged(NamedTuple):
    """A caption with the nouns along it, and the checker's confidence in each object."""

    caption: Generation
    namings: list[Naming]
    confidences: dict[str, float]


class SoftCounts:
    """Each count takes a judged caption and `log_probs`, as (tokens + 1, vocabulary), and gives one number.

    The `listed` categories are counted apart, since walls, skies and parts of things would outnumber them.
    """

    def __init__(self, vlm: VLM, checker: Checker, captions: Iterable[Generation], listed: Iterable[str]) -> None:
        self._checker, self._namings, self._listed = checker, Namings(vlm, captions), frozenset(listed)
        self._things = self._listed - {"person"}  # people are nearly always found
        spelt = map(vlm.word_ids, sorted(VAGUE_WORDS | HEDGES))
        self._vague, self._end = [ids[0] for ids in spelt if len(ids) == 1], vlm.end_tokens

    def judge(self, sample: Sample, caption: Generation, log_probs: torch.Tensor, known: dict[str, float]) -> Judged:
        """Labels decide where there are any. `known` holds this photo's confidences by noun, and is added to."""
        namings = self._namings.along(caption, log_probs.detach())
        claims = [naming.claim for naming in namings]
        for claim in claims:
            if sample.objects is not None and claim.object in self._listed:
                known[claim.noun] = _UNSURE if claim.object in sample.unsure else float(claim.object in sample.objects)
        new = {claim.noun: claim for claim in claims if claim.noun not in known}
        known.update(zip(new, self._checker.ask(sample.image, list(new.values())), strict=True))
        claims.sort(key=lambda claim: known[claim.noun])  # an object is there if any of its wordings is
        return Judged(caption, namings, {claim.object: known[claim.noun] for claim in claims})

    def false_listed(self, judged: Judged, log_probs: torch.Tensor) -> torch.Tensor:
        return _objects(judged, log_probs, self._listed, *FALSE_RAMP)

    def false_other(self, judged: Judged, log_probs: torch.Tensor) -> torch.Tensor:
        return _objects(judged, log_probs, judged.confidences.keys() - self._listed, *FALSE_RAMP)

    def true_listed(self, judged: Judged, log_probs: torch.Tensor) -> torch.Tensor:
        return _objects(judged, log_probs, self._things, *TRUE_RAMP)

    def true_other(self, judged: Judged, log_probs: torch.Tensor) -> torch.Tensor:
        return _objects(judged, log_probs, judged.confidences.keys() - self._things, *TRUE_RAMP)

    def vague(self, judged: Judged, log_probs: torch.Tensor) -> torch.Tensor:
        return log_probs[:, self._vague].exp().sum()

    def repeated(self, judged: Judged, log_probs: torch.Tensor) -> torch.Tensor:
        """Tokens and pairs of tokens that the caption already has. A loop starts with those."""
        tokens, sharpened = judged.caption.tokens, (log_probs / _NEARLY_GREEDY).softmax(1)
        weights = torch.zeros(sharpened.shape)
        for place, token in enumerate(tokens):
            weights[place + 1 :, token] = 1
        followers: dict[int, set[int]] = defaultdict(set)
        for place in range(1, len(tokens)):
            weights[place, list(followers[tokens[place - 1]])] += _PAIR_WEIGHT
            followers[tokens[place - 1]].add(tokens[place])
        return (sharpened * weights.to(sharpened)).sum()

    def entropy(self, judged: Judged, log_probs: torch.Tensor) -> torch.Tensor:
        """A flatter distribution would move every count, and change no greedy caption."""
        return -(log_probs.exp() * log_probs.clamp(min=-100)).sum()

    def ending(self, judged: Judged, log_probs: torch.Tensor) -> torch.Tensor:
        """Places at which the caption would end."""
        return _flattened(log_probs[:, self._end].exp().sum(1)).sum()


def _objects(judged: Judged, log_probs: torch.Tensor, among: Set[str], none: float, whole: float) -> torch.Tensor:
    """Each object counts once in each window, by the summed chances of all the ways to name it there."""
    groups: dict[tuple[str, int], int] = {}
    owners = [groups.setdefault((n.claim.object, n.place // WINDOW), len(groups)) for n in judged.namings]
    index = torch.tensor(owners, dtype=torch.long, device=log_probs.device)
    masses = log_probs.new_zeros(len(groups)).index_add(0, index, chances(judged.namings, log_probs))
    confidences = log_probs.new_tensor([judged.confidences[name] if name in among else none for name, _ in groups])
    return ((confidences - none) / (whole - none)).clamp(0, 1) @ _flattened(masses)


def _flattened(chance: torch.Tensor) -> torch.Tensor:
    return (chance / NEAR_MISS).log1p() / math.log1p(1 / NEAR_MISS)
