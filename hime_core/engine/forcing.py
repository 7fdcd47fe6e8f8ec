"""Teacher forcing: running a model over captions that are given, where `generate` would choose them."""

import copy
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import torch
from torch.nn.utils.rnn import pad_sequence
from transformers.cache_utils import DynamicCache, DynamicLayer

from hime_core.engine.inputs import Query
from hime_core.engine.vlm import VLM
from hime_core.models.families import positions

type Hooks = Callable[[torch.Tensor], AbstractContextManager[Any]]  # takes the (rows, tokens) mask of the pass


class Prefix(NamedTuple):
    """The decoder's state after a batch of left-padded prompts."""

    cache: Any
    mask: torch.Tensor  # (rows, prompt tokens)
    last_position: torch.Tensor  # (rows, 1), or (3, rows, 1) under M-RoPE


class Forced(NamedTuple):
    ids: torch.Tensor  # (rows, tokens), padded on the right
    mask: torch.Tensor  # (rows, tokens), false on the padding
    hidden: torch.Tensor  # (rows, tokens, width): the final state at each token, which predicts the next


@torch.no_grad()
def prefill(vlm: VLM, queries: Sequence[Query], hooks: Hooks = nullcontext, cache: Any = None) -> Prefix:
    """Run the prompts, so that any number of captions can follow them. `cache` is an empty one to fill."""
    inputs = vlm.encoder.collate(queries)
    position_ids, mask = positions(vlm.model, inputs), inputs["attention_mask"].bool()
    if cache is None:
        cache = DynamicCache(config=vlm.model.config)  # made here, since `hooks` may end the pass early
    with hooks(mask):
        vlm.model.base_model(**inputs, position_ids=position_ids, cache=cache, use_cache=True)
    return Prefix(cache, mask, position_ids[..., -1:])


def teacher_force(
    vlm: VLM, prompts: Sequence[Query] | Prefix, captions: Sequence[str], hooks: Hooks = nullcontext
) -> Forced:
    """Run each caption after its prompt, as if the model had written it. Call this inside `vlm.editing`.

    `hooks` are in place for the captions alone, and gradients reach no further back. A `Prefix` stays as it is.
    """
    prefix = prompts if isinstance(prompts, Prefix) else prefill(vlm, prompts)
    rows = [torch.tensor(vlm.answer_ids(text), dtype=torch.long) for text in captions]
    ids = pad_sequence(rows, batch_first=True, padding_value=vlm.tokenizer.pad_token_id or 0).to(vlm.device)
    steps = torch.arange(1, ids.shape[1] + 1, device=vlm.device)
    mask = steps <= steps.new_tensor([len(row) for row in rows])[:, None]
    cache = branch(prefix.cache)
    seen, places = torch.cat([prefix.mask, mask], dim=1).long(), prefix.last_position + steps
    with hooks(mask):
        output = vlm.model.base_model(
            input_ids=ids, attention_mask=seen, position_ids=places, cache=cache, use_cache=True
        )
    return Forced(ids, mask, output.last_hidden_state)


def read_reply(vlm: VLM, query: Query, reply: Sequence[int]) -> torch.Tensor:
    """The final states that predict each token of a reply and the one after it, as (tokens + 1, width).

    The prompt and the reply run in one pass, so gradients reach the photo's tokens. Call this inside `vlm.editing`.
    """
    inputs = vlm.encoder.collate([query.followed_by(reply)])
    output = vlm.model.base_model(**inputs, position_ids=positions(vlm.model, inputs), use_cache=False)
    return output.last_hidden_state[0, len(query) - 1 :]


def branch(cache: Any) -> Any:
    """A cache that can grow while this one stays as it is. A recurrent layer changes its state in place."""
    copied = copy.copy(cache)
    copied.layers = [(copy.copy if isinstance(layer, DynamicLayer) else copy.deepcopy)(layer) for layer in cache.layers]
    return copied


def run_after(vlm: VLM, prefix: Prefix, tokens: Sequence[int]) -> None:
    """Run text after one prompt, for hooks to read. The prefix stays as it is."""
    ids = torch.tensor([tokens], device=vlm.device)
    places = prefix.last_position + torch.arange(1, len(tokens) + 1, device=vlm.device)
    vlm.model.base_model(input_ids=ids, position_ids=places, cache=branch(prefix.cache), use_cache=True)


def logits(vlm: VLM, hidden: torch.Tensor) -> torch.Tensor:
    """From final states (rows, tokens, width) to the model's logits (rows, tokens, vocabulary), in fp32."""
    return finish_logits(vlm.model, vlm.model.get_output_embeddings()(hidden).float())


def log_probabilities(vlm: VLM, states: torch.Tensor) -> torch.Tensor:
    """From one row's final states (tokens, width) to (tokens, vocabulary)."""
    return logits(vlm, states[None])[0].log_softmax(-1)


def finish_logits(model: Any, raw: torch.Tensor) -> torch.Tensor:
    """Scale or cap the output layer's values as the model does, by running it on one token with `raw` swapped in."""
    with model.get_output_embeddings().register_forward_hook(lambda *unused: raw):
        return model(input_ids=raw.new_zeros(1, 1, dtype=torch.long)).logits
