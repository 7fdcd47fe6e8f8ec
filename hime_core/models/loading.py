"""Loading a vision-language model: one that transformers supports natively, or one of our ports."""

import inspect
import os
from collections import Counter
from functools import partial
from importlib.util import find_spec
from typing import Any

import torch
from transformers import AutoModelForImageTextToText, AutoProcessor, BitsAndBytesConfig

from hime_core.common.errors import HimeError, first_line, is_out_of_memory
from hime_core.common.files import PathLike
from hime_core.common.progress import announce
from hime_core.models.checkpoint import Checkpoint, find_checkpoint
from hime_core.models.hardware import best_device, fast_dtype, free_bytes, lock_for, multiplies_halves
from hime_core.models.known import KNOWN_MODELS
from hime_core.models.ports import find_port
from hime_core.models.storage import widen

_QUANTISED_BYTES = {"nf4": 0.6, "int8": 1.05}  # a parameter, with the scales and the embeddings


def load_model(
    model: PathLike, quantize: str | None, device: str | torch.device | None, dtype: torch.dtype | None, narrow: bool
) -> tuple[Any, Any, Checkpoint]:
    """The model, its processor and its files. Refuses one that is unsupported or would not fit.

    With `narrow`, a 16-bit checkpoint that computes in fp32 keeps its 16 bits, where there is a kernel for that.
    """
    device = torch.device(device) if device else best_device()
    dtype = dtype or fast_dtype(device)
    options = {"quantization_config": _quantization(quantize, dtype)} if quantize else {}
    narrow = narrow and not quantize and dtype == torch.float32 and multiplies_halves(device)
    bytes_each = _QUANTISED_BYTES[quantize] if quantize else 2 if narrow else dtype.itemsize
    if known := KNOWN_MODELS.get(str(model)):  # before a download of many gigabytes
        _require_room(model, known.billions * 1e9 * bytes_each, device, quantize)
    checkpoint = find_checkpoint(model)
    stored = Counter[torch.dtype]()
    for tensor in checkpoint.weights().values():
        stored[tensor.dtype] += tensor.numel()
    kinds = [kind for kind in stored if kind.is_floating_point]
    if narrow and (len(kinds) != 1 or kinds[0].itemsize != 2 or find_port(checkpoint)):
        narrow, bytes_each = False, dtype.itemsize
    _require_room(model, stored.total() * bytes_each, device, quantize)
    announce(f"Loading {checkpoint.name}")
    if device.type == "mps":  # transformers' threads crash there when they convert the dtype
        os.environ["HF_DEACTIVATE_ASYNC_LOAD"] = "1"
    with lock_for(device):
        opened = partial(_open, checkpoint, device_map=device, output_loading_info=True, **options)
        loaded, processor = opened(dtype=kinds[0] if narrow else dtype)
        if narrow and not widen(loaded):
            loaded, processor = opened(dtype=dtype)
    if reason := _unsupported(loaded, processor):
        raise HimeError(f"{model} ({loaded.config.model_type}) is not supported: {reason}.")
    for module in loaded.modules():
        # On some CPUs bitsandbytes would repack its weights for a kernel that has no backward pass.
        if getattr(module, "support_avx512bf16_for_cpu", False):
            module.support_avx512bf16_for_cpu = False
    return loaded, processor, checkpoint


def _open(checkpoint: Checkpoint, **options: Any) -> tuple[Any, Any]:
    folder = checkpoint.folder
    options["use_kernels"] = False  # on a GPU they are code from the Hub, missing offline, and for inference only
    try:
        if port := find_port(checkpoint):
            (model, report), processor = port.open(checkpoint, **options)
        else:
            model, report = AutoModelForImageTextToText.from_pretrained(folder, trust_remote_code=False, **options)
            processor = AutoProcessor.from_pretrained(folder, trust_remote_code=False)
    except ImportError as error:
        raise HimeError(f"{checkpoint.name} needs a package that is not installed: {first_line(error)}") from error
    except (ValueError, OSError, KeyError, RuntimeError) as error:
        if is_out_of_memory(error):
            raise
        raise HimeError(f"{checkpoint.name} does not load as a vision-language model: {first_line(error)}") from error
    if missing := sorted(report["missing_keys"]):  # transformers would fill them with noise
        raise HimeError(f"{checkpoint.name} lacks {len(missing)} of its weights, such as {missing[0]}.")
    return model, processor


def _require_room(model: PathLike, needed: float, device: torch.device, quantize: str | None) -> None:
    if needed > (free := free_bytes(device)):
        remedy = "choose a smaller model" if quantize == "nf4" else "try --quantize nf4, or a smaller model"
        raise HimeError(f"{model} needs about {needed / 1e9:.1f} GB, and {free / 1e9:.1f} GB is free; {remedy}.")


def _quantization(name: str, dtype: torch.dtype) -> BitsAndBytesConfig:
    if not find_spec("bitsandbytes"):
        raise HimeError("Quantising needs bitsandbytes, which has no build for Intel Macs or for macOS before 14.")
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
