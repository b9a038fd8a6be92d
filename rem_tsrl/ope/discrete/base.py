"""What the estimators for a discrete action share: from a policy's choices to an estimate."""

import abc
from collections.abc import Callable
from typing import Any, NamedTuple, Self, override

import jax
import numpy as np
import scipy.special

from rem_tsrl import errors
from rem_tsrl.deployment.policy import Policy
from rem_tsrl.dynamics import AnalyzedDataset, ValidationReport
from rem_tsrl.ope.controller_rollouts import step_through_episodes
from rem_tsrl.ope.controllers import Controller
from rem_tsrl.ope.discrete.dataset import DiscreteDataset, TrainingRows, read_discrete_dataset
from rem_tsrl.ope.estimator import Diagnostics, OffPolicyEstimator, ValueEstimate

NEEDS_DISCRETE_ACTION = "it needs one discrete action"
_MAX_TIME_BLOCKS = 16
_SIGNIFICANCE = 2.0  # In standard errors.
_MIN_EVALUATION_WINDOWS = 8


class Choices(NamedTuple):
    """A policy's actions along the logged episodes.

    Attributes:
        action: Its action at each row's state, (rows,).
        next_action: Its action at each row's next state, (rows,).
        has_memory: Whether they may depend on earlier steps.
    """

    action: np.ndarray
    next_action: np.ndarray
    has_memory: bool


class ReturnSamples(NamedTuple):
    """An estimate of a policy's return from the start of a window.

    Attributes:
        samples: The estimate and its resamples, (members, 1 + resamples).
        bias: A bound on its systematic error.
    """

    samples: np.ndarray
    bias: float


class Evaluation(NamedTuple):
    """An estimator's work for one policy.

    Attributes:
        sample_return: Maps a reward for each row, and a discount, to the policy's return.
        unlogged_fraction: The fraction of the policy's actions that the data does not cover.
        objection: Why the estimate does not count for this policy, or "" if it does.
    """

    sample_return: Callable[[np.ndarray, float], ReturnSamples]
    unlogged_fraction: float = 0.0
    objection: str = ""


class DiscreteEstimator(OffPolicyEstimator):
    """Estimates returns from the start of an episode, up to the dataset's time limit.

    Attributes:
        dataset: The dataset that it is fitted to.
        margin_scale: See `ValueEstimate`.
    """

    margin_scale = 1.0

    @override
    def fit(self, dataset: AnalyzedDataset | DiscreteDataset, key: jax.Array | None = None) -> Self:
        self._inapplicable_reason = NEEDS_DISCRETE_ACTION
        self._report = ValidationReport(False, self._inapplicable_reason)
        if not dataset.task.discrete:
            return self
        if isinstance(dataset, AnalyzedDataset):
            inputs = dataset.task, dataset.total_count, dataset.specification, TrainingRows.NONE
            dataset = read_discrete_dataset(dataset.read_episodes(), *inputs)
        self.dataset = dataset
        self._inapplicable_reason = self._explain_inapplicable()
        self._report = (
            ValidationReport(False, self._inapplicable_reason)
            if self._inapplicable_reason
            else self._check_dataset()
        )
        return self

    @override
    def validate(self) -> ValidationReport:
        return self._report

    @override
    def estimate(self, policy: Policy | Controller) -> ValueEstimate:
        if self._inapplicable_reason:
            raise errors.NoEstimatorError(f"{self.name} does not apply: {self._report.reason}.")
        dataset, windows = self.dataset, self.dataset.windows
        evaluation = self._evaluate_policy(policy)
        rewards = dataset.transitions.reward

        def compare_returns(discount: float) -> tuple[np.ndarray, np.ndarray, float]:
            behavior = self._sample_behavior_return(discount)[0][None]
            samples, bias = evaluation.sample_return(rewards, discount)
            return behavior, samples - behavior, float(bias)

        behavior, difference, bias = compare_returns(self.gamma)
        _, total_difference, total_bias = compare_returns(1.0)
        mean_length = float(windows.length[windows.is_complete].mean())
        estimate = ValueEstimate(
            behavior=behavior,
            difference=difference,
            step_difference=total_difference / mean_length,
            bias=bias,
            step_bias=total_bias / mean_length,
            diagnostics=Diagnostics(unlogged_action_fraction=evaluation.unlogged_fraction),
            margin_scale=self.margin_scale,
            is_episodic=True,
            objection=evaluation.objection,
        )
        if dataset.violations is None:
            return estimate
        violations, steps = (
            evaluation.sample_return(signal, 1.0).samples
            for signal in (dataset.violations, np.ones(dataset.row_count))
        )
        rates = violations.mean(axis=0) / steps.mean(axis=0).clip(1)
        rates = rates[0] + np.array([-1, 1]) * rates[1:].std()  # Like two members of an ensemble.
        return estimate._replace(
            violation_rates=rates.clip(0, 1),
            behavior_violation_rate=float(dataset.violations.mean()),
        )

    def _explain_inapplicable(self) -> str:
        """Returns why the estimator cannot even be computed on `dataset`, if it cannot."""
        count = len(self.dataset.evaluation_windows)
        return f"it has only {count} complete episodes" if count < _MIN_EVALUATION_WINDOWS else ""

    def _measure_behavior_error(self, estimate: ReturnSamples, discount: float) -> float:
        """Returns by how much an estimate misses the behavior policy's return, beyond chance."""
        errors = estimate.samples.mean(axis=0) - self._sample_behavior_return(discount)[0]
        return max(abs(errors[0]) - _SIGNIFICANCE * errors[1:].std() - estimate.bias, 0.0)

    def _check_behavior_value(self, estimate: ReturnSamples) -> str:
        """Returns why an estimate of the behavior policy's return is too inaccurate, if it is."""
        samples, std = self._sample_behavior_return(self.gamma)
        error = self._measure_behavior_error(estimate, self.gamma) / (
            max(abs(samples[0]), std) or 1
        )
        if error < self.dataset.thresholds.max_behavior_value_error:
            return ""
        return f"it misses the behavior policy's value by {error:.0%}"

    def _sample_behavior_return(self, discount: float) -> tuple[np.ndarray, float]:
        """Returns samples of the logged mean return, and the returns' standard deviation."""
        dataset, complete = self.dataset, np.flatnonzero(self.dataset.windows.is_complete)
        returns = dataset.compute_returns(dataset.transitions.reward, discount)
        returns = returns[dataset.windows.first_row[complete]]
        return dataset.resample_mean(returns, complete), float(returns.std())

    @abc.abstractmethod
    def _check_dataset(self) -> ValidationReport:
        """Returns whether held-out rows show that the estimator applies to `dataset`."""

    @abc.abstractmethod
    def _evaluate_policy(self, policy: Policy | Controller) -> Evaluation:
        """Does the work for one policy that does not depend on the reward or the discount."""


def compute_choices(policy: Policy | Controller, dataset: DiscreteDataset) -> Choices:
    """Runs a policy along the logged episodes, with the logged actions as the applied ones.

    Args:
        policy: The policy.
        dataset: The dataset.

    Returns:
        Its actions.
    """
    steps = dataset.transitions
    # The observation after an episode's last row becomes a row of its own.
    ends = np.flatnonzero(~dataset.continues & ~steps.terminal)
    states = np.insert(steps.state, ends + 1, steps.next_state[ends])
    logged_actions = np.insert(steps.action, ends + 1, 0)
    age = np.insert(dataset.age, ends + 1, dataset.age[ends] + 1)
    start: Callable[..., Any]
    if isinstance(policy, Controller):
        start, has_memory = policy.start, bool(jax.tree.leaves(policy.start(1)))
    else:
        has_memory = bool(policy.task.memory_length)
        start = policy.start if has_memory else lambda _: None

    def step_logged(rows: np.ndarray, memory: Any, is_first: bool) -> tuple[np.ndarray, Any]:
        observations = dataset.observations[states[rows]]
        last_actions = None if is_first else logged_actions[rows - 1]
        masks = None if dataset.action_masks is None else dataset.action_masks[states[rows]]
        if isinstance(policy, Controller):
            return policy.step(observations, memory, last_actions, masks)
        if not has_memory:
            memory = policy.start(len(rows))
        elif last_actions is not None:
            memory = policy.replace_last_actions(memory, last_actions)
        actions, memory, _ = policy.run_step(observations, memory, action_mask=masks)
        return actions, memory if has_memory else None

    actions, _ = step_through_episodes(start, step_logged, age, np.arange(len(states)))
    rows = np.arange(dataset.row_count)
    rows += ends.searchsorted(rows)
    return Choices(actions[rows], actions[rows + ~steps.terminal], has_memory)


def list_block_starts(horizon: int) -> np.ndarray:
    """Returns the first step of each block in which values count as constant, (blocks,).

    Args:
        horizon: The number of steps.
    """
    return np.linspace(0, horizon, min(horizon, _MAX_TIME_BLOCKS), endpoint=False).astype(int)


def add_noise(samples: np.ndarray, variance: float) -> np.ndarray:
    """Returns samples, (1 + resamples,), whose resamples have a further, independent error.

    Args:
        samples: An estimate and its resamples, (1 + resamples,).
        variance: The variance of the further error.
    """
    count = len(samples) - 1
    quantiles = (np.random.default_rng(2).permutation(count) + 0.5) / count
    return samples + variance**0.5 * np.append(0, scipy.special.ndtri(quantiles))
