"""Bootstrapped returns of rollouts that follow a dataset whose episodes may be cut off."""

import numpy as np

from rem_tsrl.dynamics import Transitions, rollouts
from rem_tsrl.dynamics.transitions import BLOCK_COUNT, get_block_indices

_RESAMPLE_COUNT = 64
_MIN_UNCENSORED_FRACTION = 0.1  # Rollouts end once fewer of them still follow the dataset.
_MIN_STEADY_STATE_STEPS = 200  # In rollouts this long, the first half counts as a transient.


class ReturnSampler:
    """Weights rollouts by a block bootstrap, and by Kaplan and Meier's rule for censoring.

    Its methods take arrays shaped (members, steps, starts).

    Attributes:
        rows: The logged row of each step of each rollout, (steps, starts).
        weights: The weight of each, (1 + resamples, steps, starts). The first is not resampled.
        logged_rewards: The rewards of those rows, (1, steps, starts).
        logged_survival: Whether the logged episode is still running, (1, steps, starts).
    """

    def __init__(
        self, transitions: Transitions, starts: np.ndarray, max_steps: int, gamma: float
    ) -> None:
        rows = rollouts.list_rollout_rows(transitions, starts, max_steps)
        survival, is_uncensored = rollouts.find_logged_survival(transitions, rows)
        weights = draw_bootstrap_weights(transitions, starts)
        self.weights = redistribute_weights(weights, survival, is_uncensored)
        self.rows = rows[: self.weights.shape[1]]
        self.logged_rewards = transitions.reward[self.rows][None]
        self.logged_survival = survival[None, : len(self.rows)]
        self._gamma, self._has_terminals = gamma, transitions.terminal.any()

    def sample_returns(self, rewards: np.ndarray, survival: np.ndarray) -> np.ndarray:
        """Returns discounted returns, (members, 1 + resamples), extrapolated from the last quarter.

        Args:
            rewards: The rewards, (members, steps, starts).
            survival: The survival probabilities, (members, steps, starts).
        """
        step_count, gamma, tail = len(self.rows), self._gamma, len(self.rows) // 4 + 1
        mean_rewards, mean_survival = (
            self._average(rewards * survival),
            self._average(1.0 * survival),
        )
        survival_rate = (mean_survival[..., -1] / (mean_survival[..., -tail] + 1e-12)) ** (
            1 / max(tail - 1, 1)
        )
        tail_reward = mean_rewards[..., -tail:].sum(axis=2) / (
            mean_survival[..., -tail:].sum(axis=2) + 1e-12
        )
        decay = gamma * survival_rate.clip(max=1)
        remainder = (
            gamma ** (step_count - 1) * mean_survival[..., -1] * tail_reward * decay / (1 - decay)
        )
        return mean_rewards @ gamma ** np.arange(step_count) + remainder

    def sample_step_rewards(self, rewards: np.ndarray, survival: np.ndarray) -> np.ndarray:
        """Returns the steady-state reward for each logged step, (members, 1 + resamples).

        Args:
            rewards: The rewards, (members, steps, starts).
            survival: The survival probabilities, (members, steps, starts).
        """
        has_transient = len(self.rows) >= _MIN_STEADY_STATE_STEPS and not self._has_terminals
        first = len(self.rows) // 2 if has_transient else 0
        total = self._average(rewards * survival)[..., first:].sum(axis=2)
        return total / self._average(1.0 * self.logged_survival)[..., first:].sum(axis=2)

    def average_steps(self, values: np.ndarray, survival: np.ndarray) -> np.ndarray:
        """Returns each member's mean of a quantity over the running steps, (members,).

        Args:
            values: The quantity, (members, steps, starts).
            survival: The survival probabilities, (members, steps, starts).
        """
        weights = self.weights[:1] * survival
        return (weights * values).sum(axis=(1, 2)) / weights.sum(axis=(1, 2))

    def compute_start_differences(self, rewards: np.ndarray, survival: np.ndarray) -> np.ndarray:
        """Returns each rollout's mean gain for a step, (starts,), or NaN if it is cut off early.

        Args:
            rewards: The rewards, (members, steps, starts).
            survival: The survival probabilities, (members, steps, starts).
        """
        gains = (rewards * survival - self.logged_rewards * self.logged_survival).mean(axis=0)
        is_uncensored = self.weights[0] > 0
        lengths = is_uncensored.sum(axis=0)
        means = (gains * is_uncensored).sum(axis=0) / lengths
        return np.where(lengths < len(self.rows) / 4, np.nan, means)

    def _average(self, values: np.ndarray) -> np.ndarray:
        """Returns the weighted mean over the starts, (members, 1 + resamples, steps)."""
        return np.einsum("kts,bts->kbt", values, self.weights)


def draw_bootstrap_weights(transitions: Transitions, rows: np.ndarray) -> np.ndarray:
    """Returns block bootstrap weights, (1 + resamples, rows). The first resample is all ones.

    Args:
        transitions: The dataset.
        rows: Row indices, (rows,).
    """
    weights = np.random.default_rng(0).exponential(size=(_RESAMPLE_COUNT, BLOCK_COUNT // 2))
    weights = np.vstack([np.ones(BLOCK_COUNT // 2), weights])
    return weights[:, get_block_indices(transitions, rows) // 2]


def redistribute_weights(
    weights: np.ndarray, survival: np.ndarray, is_uncensored: np.ndarray
) -> np.ndarray:
    """Passes the weight of each censored rollout to those that are still running.

    Args:
        weights: The initial weights, (resamples, starts).
        survival: Whether each logged episode is running, (steps, starts).
        is_uncensored: Whether the dataset still covers each rollout, (steps, starts).

    Returns:
        Weights that sum to 1 at each step, (resamples, steps, starts), for as many steps as
        enough rollouts are uncensored.
    """
    step_weights = []
    for is_running, is_covered in zip(survival, is_uncensored, strict=True):
        if is_covered.mean() < _MIN_UNCENSORED_FRACTION:
            break
        factors = (weights @ is_running) / (weights @ (is_running & is_covered) + 1e-12)
        weights = weights * is_covered[None] * np.where(is_running[None], factors[:, None], 1)
        step_weights.append(weights / weights.sum(axis=1, keepdims=True))
    return np.stack(step_weights, axis=1)
