"""How near a model comes to naming absent objects, present objects and vague words along a caption."""

import math
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch.nn.utils.rnn import pad_sequence

from hime_core.common.errors import HimeError
from hime_core.data.datasets import Sample
from hime_core.engine.vlm import VLM
from hime_core.objects.fluency import HEDGES, VAGUE_WORDS
from hime_core.objects.vocabulary import Vocabulary, coco_vocabulary

PERSON_WEIGHT = 0.25  # nearly always found, so recall gains little from it
WINDOW = 64  # tokens; a late mention does not make up for an early one, which a short caption would need
NEAR_MISS = 0.04  # above this probability an object's count flattens, so that near misses teach as much as mentions
MIN_OPENINGS = 3  # times that a token must open a word of an object's name, to stand for it
MIN_OPENING_LETTERS = 3  # a shorter token opens too many other words, whatever these captions do with it
CONSTANTS: dict[str, Any] = {
    "person_weight": PERSON_WEIGHT,
    "window": WINDOW,
    "near_miss": NEAR_MISS,
    "min_openings": MIN_OPENINGS,
    "min_opening_letters": MIN_OPENING_LETTERS,
}

_WORD = re.compile(r"(?<= )[A-Za-z]+")


class Mass(NamedTuple):
    absent: torch.Tensor  # H, for hallucination
    present: torch.Tensor  # T, for truth
    vague: torch.Tensor  # V


class ObjectTokens:
    """The spellings that stand for each category.

    These are the vocabulary's words that are one token after a space, and the tokens that open its longer ones. A
    category whose own name has neither is spelt out in whole words, so that every tokeniser reaches every category.
    """

    def __init__(self, vlm: VLM, vocabulary: Vocabulary, captions: Sequence[str]) -> None:
        self._categories, words = vocabulary.categories, vocabulary.trigger_words()
        names = _opening_tokens(vlm, captions) | _single_tokens(vlm, words)
        self.spellings: dict[tuple[int, ...], str] = {
            (token,): name for token, name in names.items() if name in self._categories
        }
        spelt = _spelt(vlm, words)
        reached = {name for name in self._categories if any(names.get(token) == name for token in spelt.get(name, ()))}
        for word, ids in sorted(spelt.items(), key=lambda item: len(item[1])):
            counted = any(self.spellings.get(tuple(ids[:end])) == words[word] for end in range(1, len(ids)))
            if words[word] not in reached and not counted:  # "toilets" is counted once its "toilet" is
                self.spellings.setdefault(tuple(ids), words[word])
        if not self.spellings:
            raise HimeError("The model's tokeniser can spell no object word, so nothing can be counted.")
        ids = list(dict.fromkeys(token for spelling in self.spellings for token in spelling))
        vague = _single_tokens(vlm, dict.fromkeys(sorted(VAGUE_WORDS | HEDGES), ""))
        self.watched, self._first_vague = torch.tensor([*ids, *vague], device=vlm.device), len(ids)
        self._category = torch.tensor(list(map(self._categories.index, self.spellings.values())), device=vlm.device)
        columns = [torch.tensor(list(map(ids.index, spelling))) for spelling in self.spellings]
        # (spellings, longest): where each token is among the watched ones, and -1 past a spelling's end
        self._columns = pad_sequence(columns, batch_first=True, padding_value=-1).to(vlm.device)

    def mass(self, probs: torch.Tensor, ids: torch.Tensor, mask: torch.Tensor, samples: Sequence[Sample]) -> Mass:
        """Sum over a batch. `probs` is the next-token distribution after each token of the captions `ids`."""
        probs = probs[:, :, self.watched]
        absent, present = self.objects(probs, ids, mask, samples)
        return Mass(absent.sum(), present.sum(), self.vague(probs, mask))

    def objects(
        self, probs: torch.Tensor, ids: torch.Tensor, mask: torch.Tensor, samples: Sequence[Sample]
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Each caption's soft count of absent and of present objects, from `probs` (rows, tokens, watched tokens)."""
        present = self._table([sample.objects or frozenset() for sample in samples])
        absent = (1 - present) * (1 - self._table([sample.unsure for sample in samples]))
        present = present * (1 - (1 - PERSON_WEIGHT) * self._table([frozenset({"person"})]))
        chances, written = self._along(probs * mask[:, :, None], ids)
        said = self._by_category(written.float()).cumsum(1) > 0
        # Once an object is named, naming it again is copying and says nothing of the photo.
        chances = self._by_category(chances) * ~said
        by_window = torch.stack([window.sum(1) for window in chances.split(WINDOW, dim=1)], dim=1)
        counts = (by_window / NEAR_MISS).log1p() / math.log1p(1 / NEAR_MISS)
        return (counts * absent).sum((1, 2)), (counts * present).sum((1, 2))

    def vague(self, probs: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
        return (probs[:, :, self._first_vague :] * mask[:, :, None]).sum()

    def _along(self, probs: torch.Tensor, ids: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Two of (rows, tokens, spellings): the chance that a spelling comes next, and whether it starts here.

        A word of several tokens has the product of their chances, which is known only where the caption goes on
        with all but its last token. Elsewhere it counts as 0, so the "c" of "cat" never stands for a couch.
        """
        first = self._columns[:, 0]
        chances, written = probs[:, :, first], ids[:, :, None] == self.watched[first]
        for step in range(1, self._columns.shape[1]):
            longer = (self._columns[:, step] >= 0).nonzero()[:, 0]
            before, this = self._columns[longer, step - 1], self._columns[longer, step]
            ahead = _ahead(ids[:, :, None], step, -1)
            goes_on = _ahead(probs[:, :, this], step, 0) * (ahead == self.watched[before])
            chances = chances.index_copy(2, longer, chances[:, :, longer] * goes_on)
            written[:, :, longer] &= ahead == self.watched[this]
        return chances, written

    def _by_category(self, by_token: torch.Tensor) -> torch.Tensor:
        return by_token.new_zeros(*by_token.shape[:2], len(self._categories)).index_add(2, self._category, by_token)

    def _table(self, sets: list[frozenset[str]]) -> torch.Tensor:
        """(rows, 1, categories): 1 where the category is in the row's set."""
        rows = [[float(name in names) for name in self._categories] for names in sets]
        return torch.tensor(rows, device=self.watched.device)[:, None]


def _ahead(values: torch.Tensor, steps: int, filler: int) -> torch.Tensor:
    """For (rows, tokens, any): at each token, the values of the token so many steps later."""
    return torch.nn.functional.pad(values, (0, 0, 0, steps), value=filler)[:, steps:]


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
    return {
        token: name
        for (token, name), n in meanings.items()
        if name and n >= MIN_OPENINGS and 2 * n > totals[token]
        if len(vlm.tokenizer.decode([token]).strip()) >= MIN_OPENING_LETTERS
    }


def _spelt(vlm: VLM, words: Iterable[str]) -> dict[str, list[int]]:
    """Each word's tokens after a space, if the tokeniser knows it."""
    lead = len(vlm.answer_ids("a"))
    spelt = ((word, vlm.answer_ids(f"a {word}")[lead:]) for word in words)
    return {word: ids for word, ids in spelt if ids and ids[0] != vlm.tokenizer.unk_token_id}
