"""The nouns that a model names along a caption, those that it comes near to naming, and which of them are there."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from hime_core.data.datasets import Sample
from hime_core.engine.values import Generation
from hime_core.engine.vlm import VLM
from hime_core.judging.checker import Checker
from hime_core.objects.claims import Claim, find_claims
from hime_core.objects.lexicon import visible_noun

LEAST_CHANCE = 0.003  # of a token that counts as a near miss
NOUN_PLACE = 0.1  # the least chance of a new noun at a place whose near misses count
ALTERNATIVES = 24  # the most tokens of a place that are looked at
CONSTANTS: dict[str, Any] = {"least_chance": LEAST_CHANCE, "noun_place": NOUN_PLACE, "alternatives": ALTERNATIVES}

_UNSURE = 0.75  # the confidence of a label that is in doubt
_SENTENCE_END = re.compile(r"[.!?]\s+|\n+")


class Naming(NamedTuple):
    """One way to name an object: its whole noun's tokens, the first of them at this place of the caption."""

    claim: Claim
    place: int
    tokens: tuple[int, ...]


class Judged(NamedTuple):
    """A caption with the nouns along it, and the confidence that each object is there."""

    tokens: tuple[int, ...]
    namings: list[Naming]
    confidences: dict[str, float]


class NounJudge:
    """Labels decide about the `listed` categories where a photo has labels, and the checker about all other nouns."""

    def __init__(self, vlm: VLM, checker: Checker, captions: Iterable[Generation], listed: Iterable[str]) -> None:
        self._checker, self._namings, self._listed = checker, Namings(vlm, captions), frozenset(listed)

    def __call__(self, sample: Sample, caption: Generation, log_probs: torch.Tensor, known: dict[str, float]) -> Judged:
        """`known` holds this photo's confidences by noun, and is added to."""
        namings = self._namings.along(caption, log_probs)
        claims = [naming.claim for naming in namings]
        for claim in claims:
            if sample.objects is not None and claim.object in self._listed:
                known[claim.noun] = _UNSURE if claim.object in sample.unsure else float(claim.object in sample.objects)
        asked = zip(self._checker.ask(sample.image, claims, known), claims, strict=True)
        ranked = sorted(asked, key=lambda pair: pair[0])  # an object is there if any of its wordings is
        return Judged(caption.tokens, namings, {claim.object: confidence for confidence, claim in ranked})


class Namings:
    """Finds whole words under any tokeniser.

    A noun that the caption has counts with all its tokens. A token that was passed over counts if it is a whole noun,
    unless in `captions` it mostly opens something longer, as "rack" opens "racket" and "coffee" opens "coffee table".
    """

    def __init__(self, vlm: VLM, captions: Iterable[Generation]) -> None:
        self._tokenizer = vlm.tokenizer
        balance: Counter[int] = Counter()
        for caption in captions:
            ends = {claim.end for claim in find_claims(caption.text)}
            for token, (_, end) in zip(caption.tokens, caption.offsets, strict=True):
                balance[token] += 1 if end in ends else -1
        self._openers = {token for token, count in balance.items() if count < 0}

    def along(self, caption: Generation, log_probs: torch.Tensor) -> list[Naming]:
        """`log_probs` is (tokens + 1, vocabulary). Naming an object again is copying, and is left out."""
        first: dict[str, Naming] = {}
        for claim in find_claims(caption.text):
            start, last = caption.token_at(claim.start), caption.token_at(claim.end - 1)
            first.setdefault(claim.object, Naming(claim, start, caption.tokens[start : last + 1]))
        missed = self._missed(caption, log_probs)
        namings = [
            *first.values(),
            *(n for n in missed if n.claim.object not in first or n.place <= first[n.claim.object].place),
        ]
        at_place: dict[int, float] = defaultdict(float)
        for naming, chance in zip(namings, chances(namings, log_probs).tolist(), strict=True):
            at_place[naming.place] += chance
        return [*first.values(), *(n for n in namings[len(first) :] if at_place[n.place] >= NOUN_PLACE)]

    def _missed(self, caption: Generation, log_probs: torch.Tensor) -> Iterator[Naming]:
        best = log_probs[: len(caption.tokens)].topk(min(ALTERNATIVES, log_probs.shape[1]))
        likely = best.values.exp() > LEAST_CHANCE
        for place, token in zip(likely.nonzero()[:, 0].tolist(), best.indices[likely].tolist(), strict=True):
            if place and token != caption.tokens[place] and token not in self._openers:
                word = self._word(caption.tokens[place - 1], token)
                if word.startswith(" ") and visible_noun(word.strip().lower()):
                    text = _SENTENCE_END.split(caption.text[: caption.offsets[place][0]] + word)[-1]
                    yield from (Naming(c, place, (token,)) for c in find_claims(text) if c.end == len(text))

    def _word(self, before: int, token: int) -> str:
        """A token's text with its leading space, which some tokenisers drop from a lone token."""
        return self._tokenizer.decode([before, token]).removeprefix(self._tokenizer.decode([before]))


def chances(namings: Sequence[Naming], log_probs: torch.Tensor) -> torch.Tensor:
    """The probability of each whole noun: the product of its tokens' probabilities."""
    steps = [(n, one.place + step, token) for n, one in enumerate(namings) for step, token in enumerate(one.tokens)]
    owners, places, tokens = torch.tensor(steps, dtype=torch.long, device=log_probs.device).view(-1, 3).T
    return log_probs.new_zeros(len(namings)).index_add(0, owners, log_probs[places, tokens]).exp()
