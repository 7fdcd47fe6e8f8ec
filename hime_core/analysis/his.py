"""The Hallucination Insensitivity Score: how far apart two kinds of caption put a layer's attention."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from hime_core.common.defaults import BINS as BINS

SMOOTHING = 1.0  # added to every bin's count
RESAMPLES = 1000

Array = NDArray[np.float64]


class LayerScores(NamedTuple):
    his: Array  # (layers,)
    low: Array  # the ends of its 95% interval
    high: Array


@dataclass(frozen=True, eq=False)
class PairScores:
    his: Array  # (layers,)
    truthful: Array  # (layers, bins), each a distribution
    hallucinated: Array


def distribution(counts: Array) -> Array:
    smoothed = counts + SMOOTHING
    return smoothed / smoothed.sum(-1, keepdims=True)


def his(truthful: Array, hallucinated: Array) -> Array:
    """Eq. 4 for histogram counts of shape (..., bins)."""
    p, q = distribution(truthful), distribution(hallucinated)
    return (p * np.log(p / q)).sum(-1)


def complement(scores: Array) -> Array:
    """One minus HIS, min-max scaled over the layers. Layers that all score alike all get full strength."""
    spread = np.ptp(scores)
    return 1 - (scores - scores.min()) / spread if spread > 0 else np.ones_like(scores)


def interval(truthful: Array, hallucinated: Array, seed: int) -> Array:
    """The 95% bootstrap interval of each layer's HIS, resampling pairs: (pairs, layers, bins) to (2, layers)."""
    pairs = len(truthful)
    weights = np.random.default_rng(seed).multinomial(pairs, np.full(pairs, 1 / pairs), RESAMPLES).astype(float)
    scores = his(np.tensordot(weights, truthful, 1), np.tensordot(weights, hallucinated, 1))
    return np.quantile(scores, [0.025, 0.975], axis=0)
