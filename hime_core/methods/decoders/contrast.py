"""What the contrastive decoders share."""

import math
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import Tensor


def implausible(scores: "Tensor", beta: float) -> "Tensor":
    """The tokens that are banned, or less than `beta` times as likely as the likeliest."""
    cut = scores.amax(-1, keepdim=True) + (math.log(beta) if beta else -math.inf)
    return (scores < cut) | scores.isinf()
