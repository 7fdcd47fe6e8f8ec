"""What differs between model families: how large an image may be, and how positions are counted."""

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


def positions(model: Any, inputs: dict[str, Any]) -> torch.Tensor:
    """Position ids of a left-padded batch: (rows, tokens), or (3, rows, tokens) under M-RoPE."""
    if hasattr(model.base_model, "get_rope_index"):
        return model.base_model.get_rope_index(**inputs)[0]
    return (inputs["attention_mask"].cumsum(-1) - 1).clamp(min=0)
