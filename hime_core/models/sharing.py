"""Several questions about one photo share its tokens, so the decoder reads the photo once."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from hime_core.models.families import positions
from hime_core.models.inputs import Encoder, Query
from hime_core.models.kv import reserved_cache


def shared_inputs(model: Any, encoder: Encoder, queries: Sequence[Query], new_tokens: int) -> dict[str, Any] | None:
    """Inputs for `generate` with every photo already in the cache, or None if no two rows share one."""
    image_token = getattr(model.config, "image_token_id", None)
    if image_token is None or len({id(query.features) for query in queries}) == len(queries):
        return None
    heads: dict[object, Query] = {}
    keys, tails = [], []
    for query in queries:
        ids = query.tokens["input_ids"].tolist()
        cut = len(ids) - ids[::-1].index(image_token)
        keys.append((id(query.features), *ids[:cut]))
        heads[keys[-1]] = _part(query, slice(cut))
        tails.append(_part(query, slice(cut, None)))
    head, joined = encoder.collate(list(heads.values())), encoder.collate(tails)
    rows = torch.tensor([list(heads).index(key) for key in keys], device=model.device)
    joined |= {name: torch.cat([head[name][rows], joined[name]], dim=1) for name in queries[0].tokens}
    cache = reserved_cache(model.config, joined["input_ids"].shape[1] + new_tokens)
    if any(cache.is_sliding):  # a window would count the padding between a photo and its question
        return None
    read = model.base_model(**head, position_ids=positions(model, head), use_cache=True).cache
    for index, layer in enumerate(read.layers):
        cache.update(layer.keys[rows], layer.values[rows], index)
    return {
        "input_ids": joined["input_ids"],
        "attention_mask": joined["attention_mask"],
        "position_ids": positions(model, joined),
        "cache": cache,
    }


def _part(query: Query, span: slice) -> Query:
    return replace(query, tokens={name: values[span] for name, values in query.tokens.items()})
