"""Applying edits through hooks on the decoder's linear maps, which leaves the weights alone."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch.nn.utils.rnn import pad_sequence

from hime_core.common.errors import HimeError
from hime_core.editing.edit import Edit, Factors, Site


def linear_map(layers: Any, site: Site) -> tuple[str, Any]:
    """A site's path within its layer, such as "mlp.down_proj", and its module."""
    linears = {path: part for path, part in layers[site.layer].named_modules() if isinstance(part, torch.nn.Linear)}
    if len(found := [path for path in linears if f".{path}".endswith(f".{site.matrix}")]) != 1:
        raise HimeError(f"{site.matrix} is not one of layer {site.layer}'s linear maps: {', '.join(linears)}.")
    return found[0], linears[found[0]]


@contextmanager
def applied(layers: Any, edits: Sequence[Edit | None]) -> Iterator[None]:
    """Apply `edits` inside the block. The batch is shared evenly between them, so beams follow their row."""
    rows = [{(site, own.side): own for site, own in edit.factors.items()} if edit else {} for edit in edits]
    with ExitStack() as hooks:
        for site, side in {place for row in rows for place in row}:
            _, module = linear_map(layers, site)
            factors = _stack([row.get((site, side)) for row in rows], module.weight.device)
            if side == "input":
                hooks.enter_context(module.register_forward_pre_hook(partial(_edit_input, factors)))
            else:
                hooks.enter_context(module.register_forward_hook(partial(_edit_output, factors)))
        yield


def _stack(rows: list[Factors | None], device: torch.device) -> list[torch.Tensor]:
    """`read` and `write`, each as (edits, k, width). Zero rows pad the smaller ranks and stand for the original."""
    nothing = next(row for row in rows if row).read[:0]
    parts = zip(*((row.read, row.write) if row else (nothing, nothing) for row in rows), strict=True)
    return [pad_sequence(list(part), batch_first=True).to(device) for part in parts]


def _removed(factors: list[torch.Tensor], x: torch.Tensor) -> torch.Tensor:
    read, write = factors
    return (x.reshape(len(read), -1, x.shape[-1]).to(read.dtype) @ read.mT @ write).view(x.shape)


def _edit_input(factors: list[torch.Tensor], module: Any, args: tuple[torch.Tensor]) -> torch.Tensor:
    return (args[0] - _removed(factors, args[0])).to(args[0].dtype)


def _edit_output(factors: list[torch.Tensor], module: Any, args: Any, output: torch.Tensor) -> torch.Tensor:
    product = output if module.bias is None else output - module.bias  # N @ W leaves the bias as it is
    return (output - _removed(factors, product)).to(output.dtype)
