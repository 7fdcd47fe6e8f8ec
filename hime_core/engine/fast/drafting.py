"""Greedy decoding of one row that checks several guessed tokens a step. Wrong guesses change nothing."""

from collections.abc import Sequence
from typing import Any

import torch

from hime_core.models.families import positions

LONGEST_GUESS = 12


def guess(drafts: Sequence[list[int]], written: list[int]) -> list[int]:
    """What follows, in the drafts, the longest match with the end of `written`. A longer match risks more."""
    best: tuple[int, list[int]] = (0, [])
    for draft in drafts:
        for end in range(1, len(draft)):
            length = 0
            while length < min(end, len(written)) and draft[end - 1 - length] == written[-1 - length]:
                length += 1
            if length >= max(best[0], 1):  # of equal matches, the newest draft's
                best = length, draft[end:]
    return best[1][: min(LONGEST_GUESS, 2 + 2 * best[0])]


def drafted_greedy(
    drafts: Sequence[list[int]],
    inputs: dict[str, Any],
    model: Any,
    ids: torch.Tensor,
    logits_processor: Any,
    stopping_criteria: Any,
    generation_config: Any,
    **unused: Any,
) -> torch.Tensor:
    """A `custom_generate` once `drafts` and the row's `inputs` are bound, so the model's generation config holds."""
    cache, start, head = inputs["cache"], ids.shape[1], model.get_output_embeddings()
    position_ids = positions(model, {name: value for name, value in inputs.items() if name != "cache"})
    hidden = model.base_model(**inputs, position_ids=position_ids, use_cache=True).last_hidden_state[:, -1:]
    guessed: list[int] = []
    while True:
        for logits, expected in zip(head(hidden).float().unbind(1), [*guessed, None], strict=True):
            token = logits_processor(ids, logits).argmax(-1, keepdim=True)
            ids = torch.cat([ids, token], dim=1)
            if stopping_criteria(ids, None).all():
                return ids
            if token.item() != expected:
                break
        if wrong := cache.get_seq_length() - (ids.shape[1] - 1):
            cache.crop(-wrong)
        written = ids[0, start:].tolist()
        guessed = guess([written, *drafts], written)[: generation_config.max_length - ids.shape[1] - 1]
        step = ids.new_tensor([[written[-1], *guessed]])
        offsets = len(written) + torch.arange(step.shape[1], device=ids.device)
        hidden = model.base_model(
            input_ids=step, position_ids=position_ids[..., -1:] + offsets, cache=cache, use_cache=True
        ).last_hidden_state
