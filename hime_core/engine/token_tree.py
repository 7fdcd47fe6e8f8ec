"""Many short rows of tokens after one prefix, run as one row in which each token sees only its own ancestors."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import torch
from transformers.cache_utils import DynamicLayer

from hime_core.engine.forcing import Prefix, branch
from hime_core.engine.vlm import VLM

type Row = tuple[int, ...]  # token ids

_MOST_TOKENS = 512  # of one pass, whose attention grows with the square of this


@dataclass
class TokenTree:
    """Rows that start alike share those tokens, and none is padded."""

    places: dict[Row, int] = field(default_factory=dict)  # from each start of a row to the place of its last token

    def add(self, row: Row) -> None:
        for length in range(1, len(row) + 1):
            self.places.setdefault(row[:length], len(self.places))

    def run(self, vlm: VLM, prefix: Prefix) -> torch.Tensor:
        """The final states as (tokens, width). Call this inside `vlm.editing`. The prefix stays as it is."""
        starts, device = list(self.places), vlm.device
        ids, depths = torch.tensor([(start[-1], len(start)) for start in starts], device=device).T[:, None]
        mask = torch.ones(1, prefix.mask.shape[1] + len(starts), dtype=torch.long, device=device)
        if len(starts[-1]) < len(starts):  # it branches
            sees = torch.eye(len(starts), dtype=torch.bool)
            for start, place in self.places.items():
                sees[place] |= sees[self.places.get(start[:-1], place)]
            bias = torch.zeros(sees.shape, dtype=vlm.model.dtype).masked_fill(~sees, torch.finfo(vlm.model.dtype).min)
            mask = torch.nn.functional.pad(bias, (prefix.mask.shape[1], 0))[None, None].to(device)
        places = prefix.last_position + depths
        return vlm.model.base_model(
            input_ids=ids, attention_mask=mask, position_ids=places, cache=branch(prefix.cache), use_cache=True
        ).last_hidden_state[0]


def trees(rows: Sequence[Row], prefix: Prefix) -> Iterator[TokenTree]:
    """Trees that hold all the rows. A sliding window or a recurrent layer would mix branches, so there each has one."""
    most = _MOST_TOKENS if all(type(layer) is DynamicLayer for layer in prefix.cache.layers) else 0
    tree = TokenTree()
    for row in sorted(set(rows), reverse=True):  # a row comes right after those that it is the start of
        if tree.places and row not in tree.places and len(tree.places) + len(row) > most:
            yield tree
            tree = TokenTree()
        tree.add(row)
    yield tree
