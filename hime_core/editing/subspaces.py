"""Each layer's leading directions, and the random ones that serve as their control."""

from typing import NamedTuple

import numpy as np
import torch

from hime_core.defaults import RANK


class Subspace(NamedTuple):
    """Directions in order of importance, so that any k is a slice."""

    read: torch.Tensor  # (layers, rank, width)
    values: torch.Tensor  # (layers, rank) singular values
    write: torch.Tensor | None = None  # None for an orthogonal projector, which writes what it reads

    @property
    def written(self) -> torch.Tensor:
        return self.read if self.write is None else self.write


def leading_directions(differences: torch.Tensor) -> Subspace:
    """The top right singular vectors of each layer's (pairs, width) matrix; input (pairs, layers, width)."""
    directions, values = [], []
    for matrix in differences.unbind(1):
        _, singular, right = torch.linalg.svd(matrix.double(), full_matrices=False)
        directions.append(right[:RANK].float())
        values.append(singular[:RANK].float())
    return Subspace(torch.stack(directions), torch.stack(values))


def random_directions(depth: int, width: int, seed: int) -> Subspace:
    noise = np.random.RandomState(seed).standard_normal((depth, width, min(RANK, width)))  # a frozen generator
    directions = torch.linalg.qr(torch.from_numpy(noise).float()).Q.mT.contiguous()
    return Subspace(directions, torch.ones(directions.shape[:2]))
