"""Loading a vision-language model that transformers supports natively."""

import inspect
from typing import Any

import torch
from transformers import AutoModelForImageTextToText, AutoProcessor, BitsAndBytesConfig

from hime_core import defaults
from hime_core.errors import HimeError, first_line
from hime_core.files import PathLike
from hime_core.models.checkpoint import find_checkpoint
from hime_core.models.hardware import best_device, fast_dtype
from hime_core.models.vlm import VLM
from hime_core.progress import announce


def load(
    model: PathLike = defaults.MODEL,
    *,
    quantize: str | None = None,
    device: str | torch.device | None = None,
    dtype: torch.dtype | None = None,
) -> VLM:
    """Load a model by Hub name or folder, on the best device and in the dtype that is fast there."""
    device = torch.device(device) if device else best_device()
    dtype = dtype or fast_dtype(device)
    options = {"quantization_config": _quantization(quantize, dtype)} if quantize else {}
    checkpoint = find_checkpoint(model)
    _ = checkpoint.fingerprint  # reads every shard's header, so a damaged file is named here
    announce(f"Loading {checkpoint.name}")
    try:
        loaded = AutoModelForImageTextToText.from_pretrained(
            checkpoint.folder, dtype=dtype, device_map=device, trust_remote_code=False, **options
        )
        processor = AutoProcessor.from_pretrained(checkpoint.folder, trust_remote_code=False)
    except (ValueError, OSError) as error:
        raise HimeError(f"{model} does not load as a vision-language model: {first_line(error)}") from error
    if reason := _unsupported(loaded, processor):
        raise HimeError(f"{model} ({loaded.config.model_type}) is not supported: {reason}.")
    return VLM(loaded, processor, checkpoint, quantize)


def _quantization(name: str, dtype: torch.dtype) -> BitsAndBytesConfig:
    if name == "nf4":
        return BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=dtype)
    if name == "int8":
        return BitsAndBytesConfig(load_in_8bit=True)
    raise HimeError(f"Quantisation must be nf4 or int8, not {name!r}.")


def _unsupported(model: Any, processor: Any) -> str | None:
    if model.config.is_encoder_decoder or "mm_encoder_outputs" not in inspect.signature(model.forward).parameters:
        return "its image does not enter a decoder as tokens"
    layers = getattr(model.get_decoder(), "layers", None)
    if not layers or not all(hasattr(layer, "self_attn") for layer in layers):
        return "HIS needs softmax self-attention in every decoder layer"
    if not all(hasattr(getattr(layer, "mlp", None), part) for layer in layers for part in ("up_proj", "down_proj")):
        return "the edit needs a dense MLP with separate up_proj and down_proj in every decoder layer"
    if not getattr(processor, "chat_template", None):
        return "its processor has no chat template"
    return None
