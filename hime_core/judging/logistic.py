"""Logistic regression, which turns what a model makes of a claim into the log-odds that the claim is true."""

import torch


@torch.enable_grad()
def fit_logistic(features: torch.Tensor, truths: torch.Tensor, penalty: float = 1.0) -> tuple[torch.Tensor, float]:
    """The weights and intercept for (claims, features), minimising the summed log loss plus `penalty / 2 * |w|^2`."""
    mean = features.double().mean(0)
    centred, weights = features.double() - mean, torch.zeros(len(mean) + 1, dtype=torch.float64, requires_grad=True)
    optimiser = torch.optim.LBFGS([weights], max_iter=500, line_search_fn="strong_wolfe")

    def loss() -> torch.Tensor:
        optimiser.zero_grad()
        log_odds = centred @ weights[:-1] + weights[-1]
        total = torch.nn.functional.binary_cross_entropy_with_logits(log_odds, truths.double(), reduction="sum")
        total = total + penalty / 2 * weights[:-1].square().sum()
        total.backward()
        return total

    optimiser.step(loss)
    fitted = weights.detach()
    return fitted[:-1].float(), float(fitted[-1] - mean @ fitted[:-1])
