"""How much probability a model puts on absent objects, present objects and vague words along a caption."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from hime_core.data.datasets import Sample
from hime_core.errors import HimeError
from hime_core.evaluation.fluency import HEDGES, VAGUE_WORDS
from hime_core.models.vlm import VLM
from hime_core.objects.vocabulary import Vocabulary

# Recall gains nothing from naming an object again and little from "person", which is nearly always found.
REPEAT_WEIGHT = 0.25
PERSON_WEIGHT = 0.25


class Mass(NamedTuple):
    absent: torch.Tensor  # H
    present: torch.Tensor  # T
    vague: torch.Tensor  # V


class ObjectTokens:
    """The vocabulary's words that are one token after a space."""

    def __init__(self, vlm: VLM, vocabulary: Vocabulary) -> None:
        self._categories = vocabulary.categories
        found = {
            token: self._categories.index(name)
            for token, name in _single_tokens(vlm, vocabulary.trigger_words()).items()
        }
        if not found:
            raise HimeError("The model's tokeniser spells no object word as one token, which `grounded` needs.")
        self._ids = torch.tensor(list(found), device=vlm.device)
        self._category = torch.tensor(list(found.values()), device=vlm.device)
        vague = _single_tokens(vlm, dict.fromkeys(sorted(VAGUE_WORDS | HEDGES), ""))
        self._vague = torch.tensor(list(vague), dtype=torch.long, device=vlm.device)

    def mass(self, probs: torch.Tensor, ids: torch.Tensor, mask: torch.Tensor, samples: Sequence[Sample]) -> Mass:
        """Sum `probs`, the next-token distribution after each token of the captions `ids`, over the batch."""
        present = self._table([sample.objects or frozenset() for sample in samples])
        absent = (1 - present) * (1 - self._table([sample.unsure for sample in samples]))
        present = present * (1 - (1 - PERSON_WEIGHT) * self._table([frozenset({"person"})]))
        said = torch.zeros(*ids.shape, len(self._categories), device=ids.device)
        said.index_add_(2, self._category, (ids[:, :, None] == self._ids).float())
        novelty = torch.where(said.cumsum(1) > 0, REPEAT_WEIGHT, 1.0)[:, :, self._category]
        objects = probs[:, :, self._ids] * mask[:, :, None]
        return Mass(
            absent=(objects * absent).sum(),
            present=(objects * present * novelty).sum(),
            vague=(probs[:, :, self._vague] * mask[:, :, None]).sum(),
        )

    def _table(self, sets: list[frozenset[str]]) -> torch.Tensor:
        """(rows, 1, object tokens): 1 where the token's category is in the row's set."""
        rows = [[float(name in names) for name in self._categories] for names in sets]
        return torch.tensor(rows, device=self._ids.device)[:, None, self._category]


def _single_tokens(vlm: VLM, words: dict[str, str]) -> dict[int, str]:
    lead = len(vlm.answer_ids("a"))
    spelt = ((vlm.answer_ids(f"a {word}")[lead:], value) for word, value in words.items())
    return {ids[0]: value for ids, value in spelt if len(ids) == 1 and ids[0] != vlm.tokenizer.unk_token_id}
