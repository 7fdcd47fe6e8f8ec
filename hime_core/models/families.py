"""What differs between model families: the size of an image, the layout of its tokens, and positions."""

from math import isqrt
from typing import Any

import torch

from hime_core.common.errors import HimeError

_UNTILED = {"do_image_splitting": False}
# Dynamic resolution would give a phone photo thousands of tokens; these allow 576, as LLaVA-1.5 has.
_QWEN2_CAP = {"size": {"shortest_edge": 4 * 28 * 28, "longest_edge": 576 * 28 * 28}}
_QWEN3_CAP = {"size": {"shortest_edge": 4 * 32 * 32, "longest_edge": 576 * 32 * 32}}

_IMAGE_SETTINGS: dict[str, dict[str, Any]] = {
    "idefics3": _UNTILED,
    "smolvlm": _UNTILED,
    "qwen2_vl": _QWEN2_CAP,
    "qwen2_5_vl": _QWEN2_CAP,
    "qwen3_vl": _QWEN3_CAP,
}


def family(model: Any) -> str:
    return getattr(model, "family", model.config.model_type)


def image_settings(family: str, tiled: bool) -> dict[str, Any]:
    """Where we depart from the image processor's own defaults."""
    settings = _IMAGE_SETTINGS.get(family, {})
    if tiled and settings != _UNTILED:
        raise HimeError(f"Only SmolVLM can be tiled, and this model is a {family}.")
    return {"do_image_splitting": True} if tiled else dict(settings)


def image_token_places(
    model: Any, processor: Any, ids: torch.Tensor, layout: dict[str, torch.Tensor]
) -> torch.Tensor | None:
    """Where in `ids` the image tokens are, laid out as (rows, columns) of the photo. None if that is not known."""
    places, name = (ids == getattr(model.config, "image_token_id", -1)).nonzero()[:, 0], family(model)
    if name in ("idefics3", "smolvlm"):
        places = places[-processor.image_seq_len :]  # the whole photo follows its tiles
    if name in ("qwen2_vl", "qwen2_5_vl", "qwen3_vl"):
        return places.view(int(layout["image_grid_thw"][0, 1]) // processor.image_processor.merge_size, -1)
    if name in ("idefics3", "smolvlm", "llava") and (side := isqrt(len(places))) ** 2 == len(places):
        return places.view(side, side)
    return None


def crops_to_square(processor: Any) -> bool:
    return bool(getattr(processor.image_processor, "do_center_crop", False))


def positions(model: Any, inputs: dict[str, Any]) -> torch.Tensor:
    """Position ids of a left-padded batch: (rows, tokens), or (3, rows, tokens) under M-RoPE."""
    if hasattr(model.base_model, "get_rope_index"):
        return model.base_model.get_rope_index(**inputs)[0]
    return (inputs["attention_mask"].cumsum(-1) - 1).clamp(min=0)
