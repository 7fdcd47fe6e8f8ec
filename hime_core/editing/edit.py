"""An edit as a plain value, and applying it through hooks that leave the weights alone."""

import hashlib
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any, Literal, NamedTuple

import torch
from torch.nn.utils.rnn import pad_sequence

from hime_core.editing.provenance import CalibrationPhoto, Measurement, ModelIdentity
from hime_core.editing.settings import Setting


class Site(NamedTuple):
    layer: int
    matrix: Literal["up_proj", "down_proj"]


class Factors(NamedTuple):
    """`N = I - write.T @ read`, each of shape (k, width). The edited weights are `W_up @ N` and `N @ W_down`."""

    read: torch.Tensor
    write: torch.Tensor


@dataclass(frozen=True, eq=False)
class Edit:
    """A rank-k change to some MLP matrices. With no factors it is the original model."""

    setting: Setting
    model: ModelIdentity = field(repr=False)
    factors: dict[Site, Factors] = field(repr=False)
    measured: Measurement | None = field(default=None, repr=False)
    fitted_on: Sequence[CalibrationPhoto] = field(default=(), repr=False)

    @cached_property
    def digest(self) -> str:
        """Equal for edits with equal matrices."""
        digest = hashlib.sha256(repr(sorted(self.factors)).encode())
        for site in sorted(self.factors):
            for side in self.factors[site]:
                digest.update(side.numpy().tobytes())
        return digest.hexdigest()[:16]

    def delta(self, site: Site, weight: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Thin matrices (out, k) and (k, in) whose product, added to `weight`, is the edited weight."""
        read, write = self.factors[site]
        weight = weight.to(read)
        return (-weight @ write.T, read) if site.matrix == "up_proj" else (-write.T, read @ weight)


@contextmanager
def applied(layers: Any, edits: Sequence[Edit | None]) -> Iterator[None]:
    """Apply `edits` inside the block. The batch is shared evenly between them, so beams follow their row."""
    with ExitStack() as hooks:
        for site in {site for edit in edits if edit for site in edit.factors}:
            module = getattr(layers[site.layer].mlp, site.matrix)
            factors = _stack([edit.factors.get(site) if edit else None for edit in edits], module.weight.device)
            if site.matrix == "up_proj":
                hooks.enter_context(module.register_forward_pre_hook(partial(_before_up, factors)))
            else:
                hooks.enter_context(module.register_forward_hook(partial(_after_down, factors)))
        yield


def _stack(rows: list[Factors | None], device: torch.device) -> Factors:
    """One tensor for all edits; zero rows pad the smaller ranks and stand for the original."""
    nothing = next(row for row in rows if row).read[:0]
    sides = zip(*(row or (nothing, nothing) for row in rows), strict=True)
    return Factors(*(pad_sequence(list(side), batch_first=True).to(device) for side in sides))


def _removed(factors: Factors, x: torch.Tensor) -> torch.Tensor:
    grouped = x.reshape(len(factors.read), -1, x.shape[-1]).to(factors.read.dtype)
    return (grouped @ factors.read.mT @ factors.write).view(x.shape)


def _before_up(factors: Factors, module: Any, args: tuple[torch.Tensor]) -> torch.Tensor:
    return (args[0] - _removed(factors, args[0])).to(args[0].dtype)


def _after_down(factors: Factors, module: Any, args: Any, output: torch.Tensor) -> torch.Tensor:
    product = output if module.bias is None else output - module.bias  # N @ W leaves the bias as it is
    return (output - _removed(factors, product)).to(output.dtype)
