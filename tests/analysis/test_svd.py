"""Finding only the top directions, against NumPy's full SVD."""

import numpy as np
import pytest
import torch

from hime_core.analysis.svd import top_singular
from hime_core.common.defaults import RANK


@pytest.mark.parametrize("shape", [(5, 48), (300, 48), (200, 500), (600, 300)])
@pytest.mark.parametrize("first", [1, 1000])  # the attention sink swamps every other direction
def test_the_top_directions_equal_the_full_svds(shape, first):
    rng, side = np.random.default_rng(sum(shape)), min(shape)
    left, right = (np.linalg.qr(rng.standard_normal((size, side)))[0] for size in shape)
    spectrum = np.arange(1, side + 1) ** -0.5
    spectrum[0] *= first
    matrix = left * spectrum @ right.T
    u, values, vh = (part.numpy() for part in top_singular(torch.from_numpy(matrix)))
    full_u, full_values, full_vh = np.linalg.svd(matrix, full_matrices=False)
    np.testing.assert_allclose(values, full_values[:RANK], rtol=1e-6)
    np.testing.assert_allclose((vh * full_vh[:RANK]).sum(1) * (u * full_u.T[:RANK]).sum(1), 1, atol=1e-5)
