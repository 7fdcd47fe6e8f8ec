"""The logit lens: how likely a word of a caption would be if the model stopped after each layer."""

from collections.abc import Sequence
from contextlib import ExitStack

import torch

from hime_core.engine.forcing import Prefix, logits, run_after
from hime_core.engine.inputs import Query
from hime_core.engine.vlm import VLM


@torch.no_grad()
def word_by_layer(vlm: VLM, query: Query, photo: Prefix, before: Sequence[int], word: Sequence[int]) -> list[float]:
    """The probability of all the word's tokens after each layer. `photo` is the state after the start of `query`.

    The last layer's is the model's own. Call this inside `vlm.editing`.
    """
    states: list[torch.Tensor] = []
    with ExitStack() as hooks:
        for layer in vlm.layers:
            hooks.enter_context(layer.register_forward_hook(lambda _, __, out: states.append(out[0, -len(word) :])))
        run_after(vlm, photo, [*query.tokens["input_ids"][photo.mask.shape[1] :].tolist(), *before, *word[:-1]])
    log_probs = logits(vlm, vlm.decoder.norm(torch.cat(states))[None])[0].log_softmax(-1)
    chosen = log_probs.unflatten(0, (len(states), -1))[:, range(len(word)), word]  # (layers, the word's tokens)
    return chosen.sum(1).exp().tolist()
