"""Scores with paired bootstrap intervals over photos, and a plain verdict on each difference."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel

RESAMPLES = 2000
MIN_PHOTOS = 10  # for a verdict; resampling fewer gives intervals that are far too narrow
BETTER, WORSE, NO_CHANGE = "better", "worse", "no detectable change"
SAYING_LESS = "fewer hallucinations by saying less"
TOO_FEW = "too few photos to tell"

Array = NDArray[np.float64]
Counts = Mapping[str, Array]  # one value a photo, or their sums
Formula = Callable[[Counts], dict[str, Array]]


class Metric(NamedTuple):
    title: str
    better: int  # 1 where higher is better, -1 where lower is, 0 where neither is


class Difference(BaseModel):
    """An arm's score minus the original's, with its 95% interval."""

    change: float
    low: float
    high: float
    verdict: str


def ratio(numerator: Array, denominator: Array, scale: float = 100.0) -> Array:
    """NaN where there is nothing to divide by."""
    with np.errstate(divide="ignore", invalid="ignore"):
        return np.divide(scale * numerator, denominator)


def tabulate(rows: list[dict[str, float]]) -> Counts:
    return {name: np.array([row[name] for row in rows], dtype=float) for name in rows[0]}


def totals(counts: Counts, formula: Formula) -> dict[str, float | None]:
    scores = formula({name: np.asarray(values.sum()) for name, values in counts.items()})
    return {name: float(value) if np.isfinite(value) else None for name, value in scores.items()}


def differences(
    original: Counts, edited: Counts, formula: Formula, metrics: Mapping[str, Metric]
) -> dict[str, Difference]:
    """Both arms are resampled with the same photos, which cancels how hard each photo is."""
    before, after = totals(original, formula), totals(edited, formula)
    draws_before, draws_after = (formula(sums) for sums in _resample(original, edited))
    found = {}
    for name, metric in metrics.items():
        first, second, draws = before[name], after[name], draws_after[name] - draws_before[name]
        if first is not None and second is not None and np.isfinite(draws).any():
            low, high = np.nanquantile(draws, [0.025, 0.975])
            found[name] = Difference(change=second - first, low=low, high=high, verdict=_verdict(low, high, metric))
    return found


def overall(verdicts: list[str]) -> str:
    """One verdict for several: harm outweighs gain."""
    return next((verdict for verdict in (WORSE, BETTER) if verdict in verdicts), NO_CHANGE)


def _resample(*arms: Counts) -> list[Counts]:
    tables = [np.stack(list(arm.values()), axis=1) for arm in arms]
    photos, rng = len(tables[0]), np.random.default_rng(0)
    sums = np.empty((len(arms), RESAMPLES, tables[0].shape[1]))
    for draw in range(RESAMPLES):
        weights = np.bincount(rng.integers(photos, size=photos), minlength=photos).astype(float)
        sums[:, draw] = [weights @ table for table in tables]
    return [dict(zip(arm, columns.T, strict=True)) for arm, columns in zip(arms, sums, strict=True)]


def _verdict(low: float, high: float, metric: Metric) -> str:
    if low <= 0 <= high:
        return NO_CHANGE
    if metric.better == 0:
        return "higher" if low > 0 else "lower"
    return BETTER if low * metric.better > 0 else WORSE


def win_rate(wins: int, losses: int) -> tuple[float, float, float] | None:
    """The share of decided trials that were won, and its 95% Wilson interval."""
    from scipy.stats import binomtest

    if not wins + losses:
        return None
    low, high = binomtest(wins, wins + losses).proportion_ci(method="wilson")
    return wins / (wins + losses), float(low), float(high)
