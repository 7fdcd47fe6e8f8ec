"""Computing in fp32 while the large weights stay in the checkpoint's 16 bits, mapped from its files."""

import ctypes
import mmap
import sys
from collections.abc import Iterable
from typing import Any

import psutil
import torch
from torch import nn


class NarrowLinear(nn.Linear):
    """Gives exactly what a linear map would if its weight were converted to the input's dtype."""

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return nn.functional.linear(x, self.weight.to(x.dtype), self.bias)


class NarrowEmbedding(nn.Embedding):
    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        return super().forward(ids).float()


def widen(model: Any) -> bool:
    """Make a 16-bit model compute as if it had been loaded in fp32. False if it cannot, which leaves it unusable."""
    if any(buffer.is_floating_point() and buffer.itemsize < 4 for buffer in model.buffers()):
        return False  # such as Gemma's scale for embeddings, which has been rounded already
    narrow: dict[Any, Any] = {module: NarrowLinear for module in model.modules() if type(module) is nn.Linear}
    if type(embedding := model.get_input_embeddings()) is nn.Embedding:
        narrow[embedding] = NarrowEmbedding
    for module in model.modules():
        module.__class__ = narrow.get(module, type(module))
        for name, parameter in module.named_parameters(recurse=False):
            if module not in narrow or name != "weight":
                parameter.data = parameter.data.float()
        if config := getattr(module, "config", None):
            config.dtype = torch.float32
    # A model finds its dtype by looking at its first parameter. A decoder takes it from its embeddings' output.
    parts = [part for part in model.modules() if hasattr(part, "base_model") and part is not model.get_decoder()]
    return all(part.dtype == torch.float32 for part in parts)


class MappedPages:
    """Takes weights out of the process's memory until they are next read, if they are unchanged pages of a file."""

    def __init__(self) -> None:
        maps = psutil.Process().memory_maps(grouped=False) if sys.platform == "linux" else []
        self._clean = [
            [int(edge, 16) for edge in area.addr.split("-")]
            for area in maps
            if area.path.startswith("/") and not area.anonymous and not area.swap
        ]

    def release(self, tensors: Iterable[torch.Tensor]) -> None:
        for tensor in tensors:
            start, end = tensor.data_ptr() // mmap.PAGESIZE * mmap.PAGESIZE, tensor.data_ptr() + tensor.nbytes
            if any(low <= start and end <= high for low, high in self._clean):
                ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(end - start), mmap.MADV_DONTNEED)
