"""Applying edits through hooks on the decoder's linear maps, which leaves the weights alone."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch.nn.utils.rnn import pad_sequence
from torch.utils.hooks import RemovableHandle

from hime_core.common.errors import HimeError
from hime_core.editing.edit import Edit, Factors, Gains, Side, Site

type Change = Callable[[torch.Tensor], torch.Tensor]


def linear_map(layers: Any, site: Site) -> tuple[str, Any]:
    """A site's path within its layer, such as "mlp.down_proj", and its module."""
    linears = {path: part for path, part in layers[site.layer].named_modules() if isinstance(part, torch.nn.Linear)}
    if len(found := [path for path in linears if f".{path}".endswith(f".{site.matrix}")]) != 1:
        raise HimeError(f"{site.matrix} is not one of layer {site.layer}'s linear maps: {', '.join(linears)}.")
    return found[0], linears[found[0]]


@contextmanager
def applied(layers: Any, edits: Sequence[Edit | None]) -> Iterator[None]:
    """Apply `edits` inside the block. The batch is shared evenly between them, so beams follow their row."""
    rows = [{(site, own.side, type(own)): own for site, own in edit.factors.items()} if edit else {} for edit in edits]
    with ExitStack() as hooks:
        for place in dict.fromkeys(place for row in rows for place in row):
            site, side, kind = place
            _, module = linear_map(layers, site)
            stack: Any = _stack_gains if kind is Gains else _stack_factors
            hooks.enter_context(on_side(module, side, stack([row.get(place) for row in rows], module.weight.device)))
        yield


def on_side(module: Any, side: Side, change: Change) -> RemovableHandle:
    """Pass a linear map's input or output through `change`. The bias stays as it is, as it does in an export."""

    def on_input(module: Any, args: tuple[torch.Tensor]) -> torch.Tensor:
        return change(args[0]).to(args[0].dtype)

    def on_output(module: Any, args: Any, output: torch.Tensor) -> torch.Tensor:
        return (change(output) if module.bias is None else change(output - module.bias) + module.bias).to(output.dtype)

    return module.register_forward_pre_hook(on_input) if side == "input" else module.register_forward_hook(on_output)


def _stack_factors(rows: list[Factors | None], device: torch.device) -> Change:
    """Zero rows pad the smaller ranks and stand for the original."""
    nothing = next(row for row in rows if row).read[:0]
    parts = zip(*((row.read, row.write) if row else (nothing, nothing) for row in rows), strict=True)
    read, write = (pad_sequence(list(part), batch_first=True).to(device) for part in parts)  # (edits, k, width)
    return lambda x: x - (x.reshape(len(read), -1, x.shape[-1]).to(read.dtype) @ read.mT @ write).view(x.shape)


def _stack_gains(rows: list[Gains | None], device: torch.device) -> Change:
    ones = torch.ones_like(next(row for row in rows if row).gains)
    gains = torch.stack([row.gains if row else ones for row in rows])[:, None, :, None].to(device)
    return lambda x: (x.reshape(len(rows), -1, len(ones), x.shape[-1] // len(ones)) * gains).view(x.shape)
