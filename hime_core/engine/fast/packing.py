"""On a CPU, the linear layers in the layout of a kernel that reads each weight once, in as few bits as it has."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from typing import Any

import torch
from torch import nn

from hime_core.engine.fast.overriding import overridden
from hime_core.models.hardware import cpu_has, free_bytes
from hime_core.models.storage import MappedPages, NarrowLinear

_SHARE_OF_FREE_MEMORY = 0.25
_TYPICAL_ROWS = 64
_INT8_ROWS = 32  # the most for which torch's int8 kernel is faster than bitsandbytes
_INT8_BLOCK = 16  # columns that it reads at once

type Product = Callable[[torch.Tensor], torch.Tensor]


class PackedLayers:
    """Empty where it would not help, or where a copy beside the weights would not fit with ease."""

    def __init__(self, model: Any) -> None:
        linears = [m for m in model.modules() if type(m) in (nn.Linear, NarrowLinear) and "forward" not in vars(m)]
        fast_dtypes = (torch.float32, torch.bfloat16) if cpu_has("avx512_bf16") else (torch.float32,)
        helps = model.device.type == "cpu" and model.dtype in fast_dtypes and cpu_has("avx2")
        extra = sum(module.weight.nbytes for module in linears if type(module) is nn.Linear)
        fits = helps and extra < _SHARE_OF_FREE_MEMORY * free_bytes(model.device)
        self._linears = linears if fits and torch.backends.mkldnn.is_available() else []
        if helps:  # these need no copy
            self._linears += [m for m in model.modules() if _is_int8(m) and m.in_features % _INT8_BLOCK == 0]
        self._packed: dict[nn.Linear, tuple[object, Product]] = {}
        for module in self._linears[:1]:  # these private calls fail here, if they fail, and not in a caption
            _pack(module)(torch.zeros(1, module.in_features, dtype=model.dtype))

    @contextmanager
    def in_use(self) -> Iterator[None]:
        if stale := [m for m in self._linears if m not in self._packed or self._packed[m][0] != _state(m)]:
            self._repack(stale)
        with ExitStack() as undo:
            for module in self._linears:
                if "forward" not in vars(module):  # blocks may nest
                    undo.enter_context(overridden(module, partial(_forward, module, self._packed[module][1])))
            yield

    def _repack(self, modules: list[nn.Linear]) -> None:
        pages = MappedPages()

        def one(module: nn.Linear) -> None:
            self._packed[module] = _state(module), _pack(module)
            pages.release([module.weight])

        with ThreadPoolExecutor(min(4, torch.get_num_threads())) as pool:
            list(pool.map(one, sorted(modules, key=lambda module: -module.weight.numel())))


def _state(module: nn.Linear) -> object:
    """Differs once a caller has changed the weights."""
    return [(tensor.data_ptr(), tensor._version) for tensor in (module.weight, module.bias) if tensor is not None]


def _is_int8(module: nn.Module) -> bool:
    return type(module).__name__ == "Linear8bitLt"  # bitsandbytes need not be installed


def _int8_product(module: Any, x: torch.Tensor) -> torch.Tensor:
    """For a few rows, bitsandbytes takes several times as long on a CPU. Its first call moves the scales."""
    if x.numel() > _INT8_ROWS * module.in_features:
        return type(module).forward(module, x)
    scales = module.state.SCB if module.weight.SCB is None else module.weight.SCB
    rows = x.reshape(-1, module.in_features).bfloat16().contiguous()
    output = torch._weight_int8pack_mm(rows, module.weight.data, _ones(module.out_features)) * (scales / 127)
    return (output if module.bias is None else output + module.bias).to(x.dtype).view(*x.shape[:-1], -1)


@cache
def _ones(count: int) -> torch.Tensor:
    """The kernel's own scales would be rounded to bf16."""
    return torch.ones(count, dtype=torch.bfloat16)


def _pack(module: nn.Linear) -> Product:
    if _is_int8(module):
        return partial(_int8_product, module)
    if type(module) is NarrowLinear:
        # FBGEMM stores fp16 and sums in fp32. That holds a bf16 weight to within 3e-8.
        half = torch.ops.quantized.linear_prepack_fp16(module.weight.float(), module.bias)
        product = torch.ops.quantized.linear_dynamic_fp16.default._op  # its Python wrapper takes 15 microseconds
        return lambda x: product(x, half)
    packed = torch.ops.mkldnn._reorder_linear_weight(module.weight, _TYPICAL_ROWS)
    return lambda x: torch.ops.mkldnn._linear_pointwise(x, packed, module.bias, "none", [], "")


def _forward(module: nn.Linear, product: Product, x: torch.Tensor) -> torch.Tensor:
    return type(module).forward(module, x) if x.requires_grad else product(x)  # a packed kernel has no backward pass
