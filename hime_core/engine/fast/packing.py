"""On a CPU, a second copy of the linear layers in oneDNN's own layout, which it otherwise rebuilds at every call."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn

from hime_core.engine.fast.overriding import overridden
from hime_core.models.hardware import cpu_has, free_bytes

_SHARE_OF_FREE_MEMORY = 0.25
_TYPICAL_ROWS = 64


class PackedLayers:
    """Empty where it would not help, or the copy would not fit with ease."""

    def __init__(self, model: Any) -> None:
        linears = [module for module in model.modules() if type(module) is nn.Linear and "forward" not in vars(module)]
        fast_dtypes = (torch.float32, torch.bfloat16) if cpu_has("avx512_bf16") else (torch.float32,)
        helps = model.device.type == "cpu" and model.dtype in fast_dtypes and cpu_has("avx2")
        fits = helps and sum(m.weight.nbytes for m in linears) < _SHARE_OF_FREE_MEMORY * free_bytes(model.device)
        self._linears = linears if fits and torch.backends.mkldnn.is_available() else []
        self._packed: dict[nn.Linear, tuple[object, torch.Tensor]] = {}
        for module in self._linears[:1]:  # these private calls fail here, if they fail, and not in a caption
            _forward(module, self._weight(module), module.weight.new_zeros(1, module.in_features))

    @contextmanager
    def in_use(self) -> Iterator[None]:
        with ExitStack() as undo:
            for module in self._linears:
                if "forward" not in vars(module):  # blocks may nest
                    undo.enter_context(overridden(module, partial(_forward, module, self._weight(module))))
            yield

    def _weight(self, module: nn.Linear) -> torch.Tensor:
        state = module.weight.data_ptr(), module.weight._version  # a caller may have changed the weights
        if module not in self._packed or self._packed[module][0] != state:
            self._packed[module] = state, torch.ops.mkldnn._reorder_linear_weight(module.weight, _TYPICAL_ROWS)
        return self._packed[module][1]


def _forward(module: nn.Linear, packed: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
    if x.requires_grad:  # the packed kernel has no backward pass
        return nn.Linear.forward(module, x)
    return torch.ops.mkldnn._linear_pointwise(x, packed, module.bias, "none", [], "")
