"""How much probability a model puts on absent objects, present objects and vague words along a caption."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from hime_core.data.datasets import Sample
from hime_core.errors import HimeError
from hime_core.evaluation.fluency import HEDGES, VAGUE_WORDS
from hime_core.models.vlm import VLM
from hime_core.objects.vocabulary import Vocabulary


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

    def mass(self, probs: torch.Tensor, mask: torch.Tensor, samples: Sequence[Sample]) -> Mass:
        """Sum over a batch of captions, from `probs`, the next-token distribution at each of their positions.

        A category counts as the chance that some position names it. Saying it again thus adds nothing, as in recall.
        """
        present = self._table([sample.objects or frozenset() for sample in samples])
        absent = (1 - present) * (1 - self._table([sample.unsure for sample in samples]))
        objects = probs[:, :, self._ids] * mask[:, :, None]
        by_category = objects.new_zeros(*mask.shape, len(self._categories)).index_add(2, self._category, objects)
        named = 1 - (1 - by_category).clamp(min=1e-6).log().sum(1).exp()
        return Mass(
            absent=(named * absent).sum(),
            present=(named * present * (1 - self._table([frozenset({"person"})]))).sum(),
            vague=(probs[:, :, self._vague] * mask[:, :, None]).sum(),
        )

    def _table(self, sets: list[frozenset[str]]) -> torch.Tensor:
        """(rows, categories): 1 where the category is in the row's set."""
        return torch.tensor(
            [[float(name in names) for name in self._categories] for names in sets], device=self._ids.device
        )


def _single_tokens(vlm: VLM, words: dict[str, str]) -> dict[int, str]:
    lead = len(vlm.answer_ids("a"))
    spelt = ((vlm.answer_ids(f"a {word}")[lead:], value) for word, value in words.items())
    return {ids[0]: value for ids, value in spelt if len(ids) == 1 and ids[0] != vlm.tokenizer.unk_token_id}
