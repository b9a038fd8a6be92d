"""A count-based model of stochastic transitions and terminations, where states repeat."""

import functools

import numpy as np
import scipy.sparse

from rem_tsrl.ope.discrete.dataset import DiscreteDataset

_REWARD_QUANTILE = 0.1
_MAX_PRIOR_COUNT = 100.0


class CountModel:
    """The empirical outcomes of each pair of a state and an action.

    Args:
        dataset: The dataset.
        mask: Which rows to count, (rows,).

    Attributes:
        rows: The indices of the counted rows.
        pairs: The pair of each of them, which is state × action_count + action.
        counts: The number of rows of each pair, (pairs,).
        frequencies: The frequency of each action in each state, (states, actions).
        matrix: The probability of continuing in each state, (pairs, states).
    """

    def __init__(self, dataset: DiscreteDataset, mask: np.ndarray) -> None:
        steps, self.rows = dataset.transitions, np.flatnonzero(mask & dataset.is_markov)
        self.shape = len(dataset.observations), dataset.task.action_size
        self.pairs = np.ravel_multi_index((steps.state, steps.action), self.shape)[self.rows]
        self.counts = np.bincount(self.pairs, minlength=np.prod(self.shape))
        counts = self.counts.reshape(self.shape)
        self.frequencies = counts / counts.sum(axis=1, keepdims=True).clip(1)
        self._dataset = dataset
        self._next_states = steps.next_state[self.rows]
        self._continues = ~steps.terminal[self.rows]
        entries = self._continues / self.counts[self.pairs], (self.pairs, self._next_states)
        self.matrix = scipy.sparse.csr_array(entries, (len(self.counts), self.shape[0]))

    @functools.cached_property
    def reliability(self) -> np.ndarray:
        """The empirical Bayes weight of each pair's rows against its state's, (states, actions).

        It is 1 for every logged pair of a deterministic system, and near 0 for a rare pair whose
        outcomes vary far more than the actions' values do.
        """
        rewards, horizon = self._dataset.transitions.reward, self._dataset.windows.horizon
        mean_rewards, values = self.average_rows(rewards[self.rows]), np.zeros(self.shape[0])
        for _ in range(horizon - 1):
            q_values = (mean_rewards + self.matrix @ values).reshape(self.shape)
            values = np.vecdot(self.frequencies, q_values)
        targets, counts = self.compute_targets(rewards, values), self.counts.reshape(self.shape)
        q_values = self.average_rows(targets)
        variances = self.estimate_variances(targets - q_values[self.pairs], self.counts > 0)
        q_values, variances = q_values.reshape(self.shape), variances.reshape(self.shape)
        advantages = q_values - np.vecdot(self.frequencies, q_values)[:, None]
        # The moments of a one-way analysis of variance, pooled over the states.
        weights = (counts > 0) * (1 - self.frequencies)
        between = np.sum(counts * advantages**2 - weights * variances)
        within = np.sum(counts * weights * variances)
        noise_ratio = within / max(between, within / _MAX_PRIOR_COUNT) if within else 0.0
        return counts / (counts + noise_ratio).clip(1)

    @functools.cached_property
    def deterministic_fraction(self) -> float:
        """The fraction of the repeated pairs that always led to the same state."""
        outcome_counts = np.diff(self.matrix.indptr)
        return float(np.average(outcome_counts <= 1, weights=(self.counts > 1) + 1e-12))

    def sum_rows(self, values: np.ndarray) -> np.ndarray:
        """Returns each pair's sum of one value for each counted row, (pairs,).

        Args:
            values: The values, (len(rows),).
        """
        return np.bincount(self.pairs, values, len(self.counts))

    def average_rows(self, values: np.ndarray) -> np.ndarray:
        """Returns each pair's mean of one value for each counted row, or 0 without any, (pairs,).

        Args:
            values: The values, (len(rows),).
        """
        return self.sum_rows(values) / self.counts.clip(1)

    def compute_targets(self, signal: np.ndarray, next_values: np.ndarray) -> np.ndarray:
        """Returns each counted row's reward plus the value of its next state, (len(rows),).

        Args:
            signal: A reward for each row of the dataset, (all rows,).
            next_values: The discounted value of each state, (states,).
        """
        return signal[self.rows] + self._continues * next_values[self._next_states]

    def estimate_variances(self, residuals: np.ndarray, is_pooled: np.ndarray) -> np.ndarray:
        """Returns each pair's variance of one outcome, (pairs,).

        One pseudo-observation of the pooled variance stands in for outcomes too rare to be seen.

        Args:
            residuals: Each counted row's deviation from the mean of its pair, (len(rows),).
            is_pooled: Which pairs the pooled variance is taken from, (pairs,).
        """
        squares, degrees = self.sum_rows(residuals**2), (self.counts - 1).clip(0)
        is_pooled = is_pooled & (degrees > 0) if degrees[is_pooled].any() else degrees > 0
        pooled = np.sum(squares[is_pooled] / degrees[is_pooled]) / max(is_pooled.sum(), 1)
        return (squares + pooled) / (degrees + 1)


def compute_value_bounds(
    dataset: DiscreteDataset, signal: np.ndarray, discount: float
) -> tuple[np.ndarray, np.ndarray]:
    """Returns the lowest and the highest plausible return from each step on, each (horizon,).

    They cover every logged return, and a loop that repeats a low or a high reward until the end.

    Args:
        dataset: The dataset.
        signal: A reward for each row, (rows,).
        discount: The discount of each step.
    """
    terminal = dataset.transitions.terminal & dataset.is_markov
    remaining = np.cumsum(discount ** np.arange(dataset.windows.horizon))[::-1]
    recurring = signal[~terminal] if (~terminal).any() else np.zeros(1)
    low, high = np.outer(
        np.quantile(recurring, [_REWARD_QUANTILE, 1 - _REWARD_QUANTILE]), remaining
    )
    if not terminal.any():
        return low, high
    returns = dataset.compute_returns(signal, discount)
    if terminal.all():
        return np.full_like(low, returns.min()), np.full_like(high, returns.max())
    return np.minimum(low, returns.min()), np.maximum(high, returns.max())
