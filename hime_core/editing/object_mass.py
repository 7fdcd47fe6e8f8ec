"""How near a model comes to naming absent objects, present objects and vague words along a caption."""

import math
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch

from hime_core.data.datasets import Sample
from hime_core.errors import HimeError
from hime_core.evaluation.fluency import HEDGES, VAGUE_WORDS
from hime_core.models.vlm import VLM
from hime_core.objects.vocabulary import Vocabulary, coco_vocabulary

PERSON_WEIGHT = 0.25  # nearly always found, so recall gains little from it
WINDOW = 64  # tokens; a late mention does not make up for an early one, which a short caption would need
NEAR_MISS = 0.04  # above this probability an object's count flattens, so that near misses teach as much as mentions
OPENINGS = 3  # times that a token must open a word of an object's name, to stand for it

_WORD = re.compile(r"(?<= )[A-Za-z]+")


class Mass(NamedTuple):
    absent: torch.Tensor  # H
    present: torch.Tensor  # T
    vague: torch.Tensor  # V


class ObjectTokens:
    """The vocabulary's words that are one token after a space, and the tokens that open its longer ones."""

    def __init__(self, vlm: VLM, vocabulary: Vocabulary, captions: Sequence[str]) -> None:
        self._categories = vocabulary.categories
        names = _opening_tokens(vlm, captions) | _single_tokens(vlm, vocabulary.trigger_words())
        found = {token: self._categories.index(name) for token, name in names.items() if name in self._categories}
        if not found:
            raise HimeError("The model's tokeniser spells no object word as one token, which `grounded` needs.")
        self._ids = torch.tensor(list(found), device=vlm.device)
        self._category = torch.tensor(list(found.values()), device=vlm.device)
        vague = _single_tokens(vlm, dict.fromkeys(sorted(VAGUE_WORDS | HEDGES), ""))
        self.watched = torch.tensor([*found, *vague], device=vlm.device)

    def mass(self, probs: torch.Tensor, ids: torch.Tensor, mask: torch.Tensor, samples: Sequence[Sample]) -> Mass:
        """Sum over a batch. `probs` is the next-token distribution after each token of the captions `ids`."""
        probs = probs[:, :, self.watched]
        absent, present = self.objects(probs, ids, mask, samples)
        return Mass(absent.sum(), present.sum(), self.vague(probs, mask))

    def objects(
        self, probs: torch.Tensor, ids: torch.Tensor, mask: torch.Tensor, samples: Sequence[Sample]
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Each caption's soft count of absent and of present objects, from the `probs` of the watched tokens."""
        present = self._table([sample.objects or frozenset() for sample in samples])
        absent = (1 - present) * (1 - self._table([sample.unsure for sample in samples]))
        present = present * (1 - (1 - PERSON_WEIGHT) * self._table([frozenset({"person"})]))
        said = self._by_category((ids[:, :, None] == self._ids).float()).cumsum(1) > 0
        # Once an object is named, naming it again is copying and says nothing of the photo.
        chances = self._by_category(probs[:, :, : len(self._ids)]) * (mask[:, :, None] & ~said)
        by_window = torch.stack([window.sum(1) for window in chances.split(WINDOW, dim=1)], dim=1)
        counts = (by_window / NEAR_MISS).log1p() / math.log1p(1 / NEAR_MISS)
        return (counts * absent).sum((1, 2)), (counts * present).sum((1, 2))

    def vague(self, probs: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
        return (probs[:, :, len(self._ids) :] * mask[:, :, None]).sum()

    def _by_category(self, by_token: torch.Tensor) -> torch.Tensor:
        return by_token.new_zeros(*by_token.shape[:2], len(self._categories)).index_add(2, self._category, by_token)

    def _table(self, sets: list[frozenset[str]]) -> torch.Tensor:
        """(rows, 1, categories): 1 where the category is in the row's set."""
        rows = [[float(name in names) for name in self._categories] for names in sets]
        return torch.tensor(rows, device=self._ids.device)[:, None]


def _single_tokens(vlm: VLM, words: dict[str, str]) -> dict[int, str]:
    return {ids[0]: words[word] for word, ids in _spelt(vlm, words).items() if len(ids) == 1}


def _opening_tokens(vlm: VLM, captions: Sequence[str]) -> dict[int, str]:
    """Tokens such as "hyd" and "traffic": most words that open with one, in `captions`, are in one object's name."""
    uses: list[tuple[str, str | None]] = []
    for caption in captions:
        named = {place: m.object for m in coco_vocabulary().find(caption) for place in range(m.start, m.end)}
        uses += [(word[0], named.get(word.start())) for word in _WORD.finditer(caption)]
    spelt = _spelt(vlm, {word for word, _ in uses})
    meanings = Counter((spelt[word][0], name) for word, name in uses if word in spelt)
    totals = Counter(token for token, _ in meanings.elements())
    return {token: name for (token, name), n in meanings.items() if name and n >= OPENINGS and 2 * n > totals[token]}


def _spelt(vlm: VLM, words: Iterable[str]) -> dict[str, list[int]]:
    """Each word's tokens after a space, if the tokeniser knows it."""
    lead = len(vlm.answer_ids("a"))
    spelt = ((word, vlm.answer_ids(f"a {word}")[lead:]) for word in words)
    return {word: ids for word, ids in spelt if ids and ids[0] != vlm.tokenizer.unk_token_id}
