"""Aggregates with stratified bootstrap intervals (Agarwal et al., https://arxiv.org/abs/2108.13264).

`Scores` has one (..., runs) array per task. The number of runs may differ between tasks.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import scipy  # It loads `stats`, which is slow to import, on first use.

Scores = Sequence[np.ndarray]
_RESAMPLE_COUNT = 5000


class Estimate(NamedTuple):
    """A point estimate with a 95% interval.

    Attributes:
        value: The point estimate.
        low: The lower bound. It is NaN if there are too few runs, and None if there is no bound.
        high: The upper bound.
    """

    value: Any
    low: Any
    high: Any


def compute_mean(scores: Scores) -> Any:
    """Returns the mean of the tasks' mean scores.

    Args:
        scores: One method's scores.
    """
    return np.mean([runs.mean(axis=-1) for runs in scores], axis=0)


def compute_median(scores: Scores) -> Any:
    """Returns the median of the tasks' mean scores.

    Args:
        scores: One method's scores.
    """
    return np.median([runs.mean(axis=-1) for runs in scores], axis=0)


def compute_interquartile_mean(scores: Scores) -> Any:
    """Returns the mean of the middle half of all runs.

    Args:
        scores: One method's scores.
    """
    return scipy.stats.trim_mean(np.concatenate(scores, axis=-1), 0.25, axis=-1)


def compute_performance_profile(scores: Scores, thresholds: np.ndarray) -> Any:
    """Returns the (..., N) fractions of runs above each threshold, with tasks weighted equally.

    Args:
        scores: One method's scores.
        thresholds: (N,) scores to compare with.
    """
    return np.mean([(runs[..., None] > thresholds).mean(axis=-2) for runs in scores], axis=0)


def compute_improvement_probability(scores: Scores, baseline: Scores) -> Any:
    """Returns the probability that a run beats a baseline run on a random task. Ties count half.

    Args:
        scores: One method's scores.
        baseline: Another method's scores on the same tasks.
    """
    pairs = zip(scores, baseline, strict=True)
    signs = (np.sign(x[..., :, None] - y[..., None, :]) for x, y in pairs)
    return np.mean([(sign.mean(axis=(-2, -1)) + 1) / 2 for sign in signs], axis=0)


def bootstrap_estimate(statistic: Callable[..., Any], *methods: Scores) -> Estimate:
    """Returns a statistic with its percentile interval, which is NaN if no task has two runs.

    Args:
        statistic: A function of one `Scores` per method.
        *methods: Each method's scores. Runs are resampled within each task and method.
    """
    value, rng = statistic(*methods), np.random.default_rng(0)
    if any(all(len(runs) < 2 for runs in scores) for scores in methods):
        return Estimate(value, value * np.nan, value * np.nan)
    resampled = (
        [rng.choice(runs, (_RESAMPLE_COUNT, len(runs))) for runs in scores] for scores in methods
    )
    return Estimate(value, *np.percentile(statistic(*resampled), [2.5, 97.5], axis=0))
