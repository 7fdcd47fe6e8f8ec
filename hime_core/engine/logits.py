"""A model's true logits. Some families scale or cap what the output layer gives, each in its own forward pass."""

from typing import Any

import torch

from hime_core.engine.fast.overriding import overridden


class _NoOutput:
    """In place of the decoder's output, of which a forward pass passes on many fields."""

    def __init__(self, hidden: torch.Tensor) -> None:
        self.last_hidden_state = hidden

    def __getitem__(self, index: int) -> torch.Tensor:
        return self.last_hidden_state

    def __getattr__(self, name: str) -> None:
        return None


def finished(model: Any, raw: torch.Tensor) -> torch.Tensor:
    """What `model` makes of its output layer's `raw` (rows, tokens, vocabulary). The caller must hold the model.

    The model's own forward pass is run with its decoder and output layer stood in for, so no family has to be listed.
    """
    with (
        overridden(model.base_model, lambda *args, **kwargs: _NoOutput(raw)),
        overridden(model.get_output_embeddings(), lambda hidden: raw),
    ):
        return model(input_ids=raw.new_zeros(raw.shape[:2], dtype=torch.long)).logits


def logits(model: Any, hidden: torch.Tensor) -> torch.Tensor:
    """From final hidden states (rows, tokens, width) to logits in fp32."""
    return finished(model, model.get_output_embeddings()(hidden).float())


def logits_and_slopes(model: Any, hidden: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The logits, and how fast each grows with the output layer's value for it."""
    with torch.enable_grad():
        raw = model.get_output_embeddings()(hidden.detach()).float().requires_grad_()
        final = finished(model, raw)
        return final.detach(), torch.autograd.grad(final.sum(), raw)[0]
