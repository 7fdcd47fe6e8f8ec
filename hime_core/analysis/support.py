"""Where in a photo a noun finds its support: the image tokens that it attends to more than a vague noun does."""

from contextlib import ExitStack

import torch
from torch.nn.functional import conv2d, pad

from hime_core.engine.attention_maps import reducing
from hime_core.engine.forcing import Prefix, prefill, run_after
from hime_core.engine.inputs import Query
from hime_core.engine.vlm import VLM
from hime_core.models.families import crops_to_square, image_token_places

_QUESTION, _VAGUE = "Is there {}?", "a thing"
_ASKING_TOKENS = 2  # the noun's last, and the question mark
_NEIGHBOUR = 0.25  # the weight of an adjacent cell in smoothing


def read_photo(vlm: VLM, query: Query) -> Prefix:
    """The state after the token that ends the photo, or before the prompt's last. Call this inside `vlm.editing`."""
    places = _places(vlm, query)
    return prefill(vlm, [query.part(slice(-1 if places is None else int(places.max()) + 2))])


def support_map(vlm: VLM, query: Query, photo: Prefix, noun: str, size: tuple[int, int]) -> torch.Tensor | None:
    """A grid laid over a photo of this width and height, or None where the image tokens have no places.

    `photo` is from `read_photo`. Call this inside `vlm.editing`.
    """
    places = _places(vlm, query)
    return None if places is None else over_photo(vlm, support(vlm, photo, places, noun), *size)


def _places(vlm: VLM, query: Query) -> torch.Tensor | None:
    return image_token_places(vlm.model, vlm.processor, query.tokens["input_ids"], query.layout)


@torch.no_grad()
def support(vlm: VLM, photo: Prefix, places: torch.Tensor, noun: str) -> torch.Tensor:
    """A value for each of `places`, the (rows, columns) of image tokens in `photo`. Call this inside `vlm.editing`.

    Most attention goes to a few tokens whatever is asked, which is why another question's is taken off.
    """
    own, usual = (_attention(vlm, photo, _QUESTION.format(words))[places] for words in (noun, _VAGUE))
    kernel = torch.tensor([_NEIGHBOUR, 1, _NEIGHBOUR])
    return conv2d((own - usual)[None], kernel.outer(kernel)[None, None], padding=1)[0]


def over_photo(vlm: VLM, grid: torch.Tensor, width: int, height: int) -> torch.Tensor:
    """Scaled from 0 to 1, with empty cells for the margins that the model's processor cuts off."""
    grid = grid.clamp(min=0) / grid.max().clamp(min=1e-12)
    if crops_to_square(vlm.processor):
        across, down = (round(len(grid) * (side / min(width, height) - 1) / 2) for side in (width, height))
        grid = pad(grid, (across, across, down, down))
    return grid


def _attention(vlm: VLM, photo: Prefix, question: str) -> torch.Tensor:
    """What each token receives from the question's last tokens, over all layers and heads."""
    ids = vlm.answer_ids(question)
    steps, before = torch.arange(1, len(ids) + 1, device=vlm.device), photo.mask.shape[1]
    asking = (steps > len(steps) - _ASKING_TOKENS)[None, :, None].expand(1, -1, before + len(steps))
    received: list[torch.Tensor] = []
    with reducing(vlm, asking), ExitStack() as hooks:
        for layer in vlm.layers:
            hooks.enter_context(layer.self_attn.register_forward_hook(lambda _, __, out: received.append(out[1][1])))
        run_after(vlm, photo, ids)
    return torch.cat(received).float().mean(0).cpu()
