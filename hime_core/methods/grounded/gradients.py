"""Gradients with respect to each attention head's gains, one caption at a time."""

from collections.abc import Sequence
from contextlib import ExitStack

import torch
from PIL import Image

from hime_core.common.errors import HimeError
from hime_core.editing.edit import Edit, Site
from hime_core.engine.forcing import log_probabilities, read_reply
from hime_core.engine.hooks import Change, linear_map, on_side
from hime_core.engine.inputs import Query
from hime_core.engine.vlm import VLM
from hime_core.methods.grounded import MAPS
from hime_core.models.hardware import free_bytes
from hime_core.models.storage import NarrowLinear

LONG_TOKENS = 224  # of the longest caption that is read
_REMEDY = "Use `hime fit --no-grounded` or `hime tune --method hime`."


class TracedReply:
    """One pass over a prompt and its reply, which is kept so that several objectives can be differentiated."""

    def __init__(self, vlm: VLM, query: Query, reply: Sequence[int], edit: Edit | None) -> None:
        self._vlm, self.prompt_tokens = vlm, len(query) - 1
        self._scaled: dict[Site, torch.Tensor] = {}  # what each gain multiplies, as (1, tokens, heads * head size)
        self._sites = [Site(layer, matrix) for layer in range(len(vlm.layers)) for matrix in MAPS]
        with vlm.editing([edit]), torch.enable_grad(), ExitStack() as hooks:
            for site in self._sites:
                hooks.enter_context(on_side(linear_map(vlm.layers, site)[1], MAPS[site.matrix], self._keeper(site)))
            states = read_reply(vlm, query, reply)
            hooks.close()
            self.log_probs = log_probabilities(vlm, states)  # (reply's tokens + 1, vocabulary)
        if self.log_probs.isnan().any():
            raise HimeError("The model gave probabilities that are not finite; load it in bf16 or fp32.")

    def _keeper(self, site: Site) -> Change:
        return lambda x: self._scaled.setdefault(site, x.requires_grad_())

    def gradient(self, objective: torch.Tensor) -> torch.Tensor:
        """With respect to the logarithm of each gain, were it set for each token apart: (tokens, gains)."""
        scaled, heads = [self._scaled[site] for site in self._sites], gain_shape(self._vlm)[2]
        with self._vlm.editing():
            slopes = torch.autograd.grad(objective, scaled, retain_graph=True)
        parts = [(x.detach().float() * s).unflatten(2, (heads, -1)).sum(3) for x, s in zip(scaled, slopes, strict=True)]
        if not (joined := torch.cat(parts, dim=2)[0].cpu()).isfinite().all():
            raise HimeError("The model gave gradients that are not finite; load it in bf16 or fp32.")
        return joined


def gain_shape(vlm: VLM) -> tuple[int, int, int]:
    return len(vlm.layers), len(MAPS), vlm.decoder.config.num_attention_heads


def working_bytes(vlm: VLM) -> tuple[int, int]:
    """About how much memory one caption's pass needs beside the model, and how much main memory the sums need."""
    config, (layers, maps, heads) = vlm.decoder.config, gain_shape(vlm)
    tokens, size = len(vlm.encode(Image.new("RGB", (2048, 2048)))) + LONG_TOKENS, vlm.model.dtype.itemsize
    a_token = size * (12 * config.hidden_size + 3 * config.intermediate_size) + 8 * config.hidden_size
    attention_maps = size * heads * tokens * (vlm.device.type == "cpu")
    logits = 5 * 4 * LONG_TOKENS * config.vocab_size
    widened = sum(size * part.weight.numel() for part in vlm.model.modules() if isinstance(part, NarrowLinear))
    return layers * tokens * (a_token + attention_maps) + logits + widened, 6 * 8 * (layers * maps * heads) ** 2


def require_room(vlm: VLM) -> None:
    """Raise if a layer lacks one of the maps, or if the fit would run out of memory."""
    for site in (Site(layer, matrix) for layer in range(len(vlm.layers)) for matrix in MAPS):
        try:
            linear_map(vlm.layers, site)
        except HimeError as error:
            raise HimeError(f"`grounded` cannot edit this model: {error} {_REMEDY}") from error
    for device, needed in zip((vlm.device, torch.device("cpu")), working_bytes(vlm), strict=True):
        if needed > (free := free_bytes(device)):
            raise HimeError(
                f"Fitting `grounded` needs about {needed / 1e9:.1f} GB of {device.type} memory beside the model, and "
                f"{free / 1e9:.1f} GB is free. {_REMEDY}"
            )
