"""Each layer's leading directions, and the random ones that serve as their control."""

from functools import lru_cache

import numpy as np
import torch

from hime_core.common.defaults import RANK
from hime_core.editing.edit import Subspace

_SEARCHED = 4 * RANK
_ITERATIONS = 6


def leading_directions(differences: torch.Tensor, device: torch.device) -> Subspace:
    """The top right singular vectors of each layer's (pairs, width) matrix; input (pairs, layers, width)."""
    layers = [top_singular(precise(matrix, device))[1:] for matrix in differences.unbind(1)]
    values, directions = (torch.stack(part).float().cpu() for part in zip(*layers, strict=True))
    return Subspace(directions, values)


def precise(matrix: torch.Tensor, device: torch.device) -> torch.Tensor:
    """In float64, on `device` if it has that."""
    return matrix.to(device if device.type == "cuda" else "cpu").double()


def top_singular(matrix: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """The first RANK rows of U^T, S and V^T, by subspace iteration. Exact for a side of up to `_SEARCHED`."""
    noise = np.random.RandomState(0).standard_normal((matrix.shape[1], min(_SEARCHED, *matrix.shape)))
    basis = torch.linalg.qr(matrix @ torch.from_numpy(noise).to(matrix)).Q
    for _ in range(_ITERATIONS if min(matrix.shape) > _SEARCHED else 0):
        basis = torch.linalg.qr(matrix @ (matrix.T @ basis)).Q
    across, small = torch.linalg.qr(matrix.T @ basis)
    v, values, u = (part.to(matrix) for part in torch.linalg.svd(small.cpu()))  # a GPU is slow at so small an SVD
    return u[:RANK] @ basis.T, values[:RANK], v.T[:RANK] @ across.T


@lru_cache(maxsize=2)
def random_directions(depth: int, width: int, seed: int) -> Subspace:
    noise = np.random.RandomState(seed).standard_normal((depth, width, min(RANK, width)))  # a frozen generator
    directions = torch.linalg.qr(torch.from_numpy(noise).float()).Q.mT.contiguous()
    return Subspace(directions, torch.ones(directions.shape[:2]))
