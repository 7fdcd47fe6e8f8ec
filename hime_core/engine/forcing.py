"""Teacher forcing: run a photo's prompt once, then any number of given captions after it."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn.utils.rnn import pad_sequence

from hime_core.engine.inputs import Query
from hime_core.engine.vlm import VLM
from hime_core.models.families import positions


@dataclass(frozen=True)
class Prefix:
    """The decoder's state after a batch of prompts."""

    vlm: VLM
    cache: Any
    mask: torch.Tensor
    last_position: torch.Tensor

    def follow(self, ids: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
        """The final hidden states of right-padded captions. The prefix stays as it is."""
        cache = copy.copy(self.cache)
        cache.layers = [copy.copy(layer) for layer in cache.layers]
        return self.vlm.model.base_model(
            input_ids=ids,
            attention_mask=torch.cat([self.mask, mask], dim=1).long(),
            position_ids=self.last_position + torch.arange(1, ids.shape[1] + 1, device=ids.device),
            cache=cache,
            use_cache=True,
        ).last_hidden_state


@torch.no_grad()
def prefill(vlm: VLM, queries: Sequence[Query]) -> Prefix:
    inputs = vlm.encoder.collate(queries)
    position_ids = positions(vlm.model, inputs)
    output = vlm.model.base_model(**inputs, position_ids=position_ids, use_cache=True)
    return Prefix(vlm, output.cache, inputs["attention_mask"].bool(), position_ids[..., -1:])


def caption_tokens(vlm: VLM, texts: Sequence[str]) -> tuple[torch.Tensor, torch.Tensor]:
    """Right-padded token ids of `texts` as the model would have written them, and their mask."""
    rows = [torch.tensor(vlm.answer_ids(text), dtype=torch.long) for text in texts]
    ids = pad_sequence(rows, batch_first=True, padding_value=vlm.tokenizer.pad_token_id or 0)
    mask = torch.arange(ids.shape[1]) < torch.tensor([len(row) for row in rows])[:, None]
    return ids.to(vlm.device), mask.to(vlm.device)
