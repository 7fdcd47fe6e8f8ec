"""Leaving a batch's finished rows out of its later steps. transformers would compute padding for them to the end."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any

import torch

from hime_core.engine.fast.kv import cache_of_rows
from hime_core.engine.fast.overriding import overridden

_SHARE_THAT_GOES_ON = 7 / 8  # at most, before the cache is copied for them


def without_finished_rows(model: Any, inputs: dict[str, Any], end_tokens: Sequence[int]) -> AbstractContextManager[Any]:
    """For greedy decoding in which all rows have the same edit. A finished row's state is zero."""
    forward, whole, (rows, start) = model.base_model.forward, inputs["cache"], inputs["input_ids"].shape
    ends, going = torch.tensor(end_tokens), torch.ones(rows, dtype=torch.bool)
    kept, cache = torch.arange(rows), whole

    def call(**given: Any) -> Any:
        nonlocal kept, cache
        if whole.get_seq_length() >= start:
            going[torch.isin(given["input_ids"][:, -1], ends)] = False
        if 0 < going.sum() <= _SHARE_THAT_GOES_ON * len(kept):
            kept, cache = kept[going[kept]], cache_of_rows(cache, going[kept])
        if cache is whole:
            return forward(**given)
        mask = given.get("attention_mask")
        output = forward(
            input_ids=given["input_ids"][kept],
            attention_mask=None if mask is None else mask[kept],
            position_ids=given["position_ids"][..., kept, :],
            cache=cache,
            use_cache=True,
        )
        for layer in whole.layers:
            layer.fill_to(cache.get_seq_length())
        states = output.last_hidden_state
        return replace(
            output,
            last_hidden_state=states.new_zeros(rows, *states.shape[1:]).index_copy_(0, kept, states),
            cache=whole,
        )

    return overridden(model.base_model, call)
