"""A growing tree of tokens after each prompt of a batch, for searches that look ahead and go back.

A prompt and all its branches share one row of the cache, and each token sees only its own ancestors. So beams hold no
copies of their prompt, and going back to an earlier branch costs nothing.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch.nn.functional import pad
from torch.nn.utils.rnn import pad_sequence
from transformers.cache_utils import DynamicCache, DynamicLayer

from hime_core.engine.attention_maps import last_layer_peaks
from hime_core.engine.forcing import logits, prefill
from hime_core.engine.inputs import Query
from hime_core.engine.vlm import VLM

type Branch = tuple[int, ...]  # the slots of its tokens, from the root on. The root is the prompt's last token.


class Attention(NamedTuple):
    """The last layer's largest weight among its heads, scaled to sum to 1, for each (row, branch, candidate)."""

    to_photo: torch.Tensor
    to_slots: torch.Tensor  # with one more dimension
    to_self: torch.Tensor


def can_branch(vlm: VLM) -> bool:
    """A sliding window or a recurrent layer would mix the branches."""
    return all(type(layer) is DynamicLayer for layer in DynamicCache(config=vlm.model.config).layers)


class Forest:
    """Use one inside `vlm.editing`, without gradients. Each `try_tokens` is followed by a `keep`."""

    def __init__(self, vlm: VLM, queries: Sequence[Query], slots: int) -> None:
        """There is room for so many `slots` a row to begin with."""
        heads = [query.part(slice(-1)) for query in queries]
        ids = pad_sequence([head.tokens["input_ids"] for head in heads], True, -1, padding_side="left")
        self._vlm, self._photo = vlm, (ids == vlm.model.config.image_token_id).to(vlm.device)
        self._cache, self._prompt, self._last_position = prefill(
            vlm, heads, cache=vlm.engine.empty_cache(ids.shape[1] + slots)
        )
        self._hidden = torch.empty(0)
        self.slots = 0  # that are taken in each row

    def try_tokens(self, branches: Sequence[Sequence[Branch]], tokens: torch.Tensor) -> Attention:
        """Run `tokens`, which are (rows, branches, candidates), each at the end of its branch."""
        vlm, (rows, width, candidates), prompt = self._vlm, tokens.shape, self._prompt.shape[1]
        ancestors = torch.zeros(rows, width, self.slots, dtype=torch.bool)
        for row, own in enumerate(branches):
            for index, branch in enumerate(own):
                ancestors[row, index, list(branch)] = True
        ancestors, count = ancestors.repeat_interleave(candidates, 1).to(vlm.device), width * candidates
        itself = torch.eye(count, dtype=torch.bool, device=vlm.device).expand(rows, -1, -1)
        sees = torch.cat([self._prompt[:, None].expand(-1, count, -1), ancestors, itself], dim=2)
        mask = torch.where(sees, 0, torch.finfo(vlm.model.dtype).min).to(vlm.model.dtype)
        with last_layer_peaks(vlm) as peaks:
            self._hidden = vlm.model.base_model(
                input_ids=tokens.flatten(1).to(vlm.device),
                attention_mask=mask[:, None],
                position_ids=self._last_position + 1 + ancestors.sum(2),
                cache=self._cache,
                use_cache=True,
            ).last_hidden_state
        shares = peaks[0] / peaks[0].sum(2, keepdim=True)
        to_photo = (shares * pad(self._photo, (0, self.slots + count))[:, None]).sum(2)
        parts = to_photo, shares[..., prompt:-count], shares[..., -count:].diagonal(dim1=1, dim2=2)
        return Attention(*(part.unflatten(1, (width, candidates)).cpu() for part in parts))

    def keep(self, chosen: torch.Tensor) -> torch.Tensor:
        """Give the next slots to the (rows, kept) places among the tried tokens. Returns the logits after those."""
        chosen, start = chosen.to(self._vlm.device), self._prompt.shape[1] + self.slots
        end = start + chosen.shape[1]
        for layer in self._cache.layers:
            for store in (layer.keys, layer.values):
                store[:, :, start:end] = store.take_along_dim(start + chosen[:, None, :, None], 2)
            layer.keys, layer.values = layer.keys[:, :, :end], layer.values[:, :, :end]
        self.slots += chosen.shape[1]
        return logits(self._vlm, self._hidden.take_along_dim(chosen[..., None], 1))

    def keep_rows(self, rows: Sequence[int]) -> None:
        index = torch.tensor(rows, device=self._vlm.device)
        self._cache.batch_select_indices(index)
        self._prompt, self._photo = self._prompt[index], self._photo[index]
        self._last_position = self._last_position[..., index, :]
