"""The sums that `grounded` keeps, whose size does not depend on the photos, and the step that follows from them."""

import math

import torch
from scipy.optimize import nnls

from hime_core.common import distributed
from hime_core.common.errors import HimeError
from hime_core.editing.edit import HeadGains

KL = 0.08  # nats a token at strength 1, by the damped Fisher matrix
DAMPING, OWN_DAMPING = 0.5, 0.05  # of the median diagonal entry, and of each gain's own

FALSE = ("false_listed", "false_other")  # the objective is the mean of their logarithms
# How far a count must rise, or if negative fall, as a share of the objective's fall. Any change to a model loses a
# little of everything at second order, so a count that is only held level would get worse.
MARGINS = {"true_listed": 0.85, "true_other": 0.25, "vague": -1.0, "repeated": -0.2, "ending": -1.6}
HELD = ("entropy",)
COUNTS = (*FALSE, *MARGINS, *HELD)
LENGTHS = ("long", "short")
_INERT = 1e-4  # of the mean diagonal entry; a gain that a norm undoes, as Qwen3's does a query's, lies far below
_STRETCHES = (2, 32)  # tokens


class Statistics:
    """For each length of caption and each soft count, its sum and its gradient. Also the gains' Fisher matrix."""

    def __init__(self, shape: tuple[int, int, int]) -> None:
        self._shape, gains = shape, math.prod(shape)
        self.sums = {
            "counts": torch.zeros(len(LENGTHS), len(COUNTS), dtype=torch.float64),
            "gradients": torch.zeros(len(LENGTHS), len(COUNTS), gains, dtype=torch.float64),
            "fisher": torch.zeros(gains, gains, dtype=torch.float64),
            "fisher_tokens": torch.zeros(1, dtype=torch.float64),
        }

    def add_count(self, length: str, name: str, count: float, gradient: torch.Tensor) -> None:
        place = LENGTHS.index(length), COUNTS.index(name)
        self.sums["counts"][place] += count
        self.sums["gradients"][place] += gradient

    def add_sampled(self, gradient: torch.Tensor, prompt_tokens: int) -> None:
        """Take the (tokens, gains) gradient of the log-probability of tokens that were sampled along one caption.

        A gain acts at all tokens at once, so the exact estimate squares the sum over them. That has one sample a
        caption, which is too few, and so it is averaged with estimates from stretches of tokens.
        """
        prompt, reply = gradient[:prompt_tokens], gradient[prompt_tokens:]
        fine, coarse = ([*prompt.split(8 * size), *reply.split(size)] for size in _STRETCHES)
        samples = torch.stack([stretch.sum(0) for stretch in (*fine, *coarse, gradient)]).double()
        self.sums["fisher"].addmm_(samples.T, samples, alpha=1 / 3)
        self.sums["fisher_tokens"] += len(reply)

    def absorb(self, other: "Statistics") -> None:
        """Add the sums of every process's `other`."""
        for name, total in other.sums.items():
            distributed.all_reduce(total)
            self.sums[name] += total

    def solve(self) -> HeadGains:
        """The step that lowers false objects most for its KL divergence, and to first order keeps every guard."""
        if not self.sums["counts"][:, : len(FALSE)].any():
            raise HimeError(
                "`grounded` found nothing to learn from: the model denies no noun of its own captions. Use more photos."
            )
        false = torch.stack([self._slope(name) for name in FALSE]).mean(0)
        guards = [sign * self._slope(name) for name in HELD for sign in (1, -1)]  # none of these may rise
        for name, margin in MARGINS.items():
            slopes = [self._slope(name, length) for length in LENGTHS] if margin > 0 else [self._slope(name)]
            guards += [-math.copysign(1, margin) * (slope + margin * false) for slope in slopes if slope.any()]
        fisher = self.sums["fisher"] / self.sums["fisher_tokens"]
        own = fisher.diagonal()
        typical = own[own > _INERT * own.mean()].median()
        root = torch.linalg.cholesky(fisher + (OWN_DAMPING * own + DAMPING * typical).diag())
        # Once whitened, the step is the part of the gradient that no positive mix of the guards can cancel.
        whitened = torch.linalg.solve_triangular(root, torch.stack([false, *guards], dim=1), upper=False)
        weights = torch.from_numpy(nnls(whitened[:, 1:].numpy(), -whitened[:, 0].numpy())[0])
        direction = -whitened[:, :1] - whitened[:, 1:] @ weights[:, None]
        if not direction.norm() > 1e-6 * whitened[:, 0].norm():
            raise HimeError("`grounded` found no change that spares the true objects. Use more photos.")
        step = torch.linalg.solve_triangular(root.T, direction / direction.norm() * math.sqrt(2 * KL), upper=True)
        changes = step.view(self._shape)
        return HeadGains(changes.float(), (own.view(self._shape) * changes.square()).sum(1).sqrt().float())

    def _slope(self, name: str, length: str | None = None) -> torch.Tensor:
        """The gradient of a count's logarithm, which is 0 for a count that never occurred."""
        place = [LENGTHS.index(length)] if length else slice(None), COUNTS.index(name)
        return self.sums["gradients"][place].sum(0) / self.sums["counts"][place].sum().clamp(min=1e-12)
