"""Off-policy evaluation by rollouts along nearby logged transitions."""

import functools
from collections.abc import Callable
from typing import NamedTuple, Self, override

import jax
import numpy as np

from rem_tsrl.deployment.policy import Policy
from rem_tsrl.dynamics import AnalyzedDataset, History, Transitions, ValidationReport, ridge
from rem_tsrl.dynamics import transitions as sequences
from rem_tsrl.dynamics.neighbors import (
    NeighborModel,
    compute_return_bounds,
    has_discontinuous_rewards,
    has_few_reward_levels,
)
from rem_tsrl.ope import decision
from rem_tsrl.ope.controller_rollouts import ControllerDriver
from rem_tsrl.ope.controllers import Controller
from rem_tsrl.ope.estimator import Diagnostics, OffPolicyEstimator, ValueEstimate, compute_horizon
from rem_tsrl.ope.policy_rollouts import compute_limited_actions
from rem_tsrl.ope.returns import ReturnSampler

_MAX_STATE_SIZE = 8
_MIN_TRANSITIONS = 2000
_START_COUNT, _ROLLOUT_LENGTH = 192, 300
_VALIDATION_ROW_COUNT, _VALIDATION_HISTORY = 4000, 8
_MAX_ERROR = 0.5  # The squared error of a step, as a fraction of that of predicting no change.
_MAX_LAG_GAIN = 0.05  # The fraction of the latter that earlier steps may still explain.
_MAX_FRACTION_AFTER_LEAVING = 0.5  # Of a policy's steps, where rewards take few values.

# Maps a member's index and its histories to encoded actions.
_Act = Callable[[int, History], np.ndarray]


class _Rollouts(NamedTuple):
    """Each array is (members, steps, starts)."""

    reward: np.ndarray
    survival: np.ndarray
    is_unsupported: np.ndarray


class NeighborEstimator(OffPolicyEstimator):
    """Suits a nearly deterministic system with few columns, for which smooth models are wrong.

    Those have sparse rewards, terminations, or a behavior policy that avoids its own mean action.
    Each of the four members predicts from half of the dataset's blocks.
    """

    name = "neighbors"

    @override
    def fit(self, dataset: AnalyzedDataset, key: jax.Array) -> Self:
        self._dataset, transitions = dataset, dataset.transitions
        if reason := _explain_inapplicable(dataset):
            self._report = ValidationReport(False, reason)
            return self
        rows = np.arange(transitions.row_count)
        blocks = sequences.get_block_indices(transitions, rows)
        halves = [rows[blocks // period % 2 == parity] for period in (1, 2) for parity in (0, 1)]
        self._members = [NeighborModel(transitions, dataset.task, half) for half in halves]
        reason = self._check_predictions(held_out_rows=halves[1]) or self._check_rollouts()
        self._report = ValidationReport(
            not reason, reason or "it predicts held-out steps and the behavior policy's value"
        )
        return self

    @override
    def validate(self) -> ValidationReport:
        return self._report

    @override
    def estimate(self, policy: Policy | Controller) -> ValueEstimate:
        dataset = self._dataset
        if isinstance(policy, Controller):
            drivers, rows = (
                [ControllerDriver(policy, dataset) for _ in self._members],
                self._sampler.rows,
            )
            rollouts = self._run_rollouts(
                lambda index, histories: drivers[index].act(
                    sequences.select_rows(histories, None), rows[0]
                )[0]
            )
        else:
            rates = np.array(dataset.normalizer.normalize_action_rates(), np.float32)
            arguments = dataset.task, policy.agent, *jax.device_put((policy.state, rates))
            rollouts = self._run_rollouts(
                lambda _, histories: np.asarray(
                    compute_limited_actions(*arguments, sequences.select_rows(histories, None))
                )[0],
                policy.task.memory_length + 1,
            )
        return ValueEstimate(
            behavior=self._logged_returns,
            difference=self._sample_differences(rollouts),
            bias=self._bias + self._bound_unsupported_error(rollouts),
            diagnostics=Diagnostics(out_of_range_fraction=self._measure_forbidden(rollouts)),
        )

    def _check_predictions(self, held_out_rows: np.ndarray) -> str:
        """Returns why the first member fails, if it does."""
        transitions, rng = self._dataset.transitions, np.random.default_rng(0)
        rows = held_out_rows[sequences.space_rows_evenly(len(held_out_rows), _VALIDATION_ROW_COUNT)]
        logged = sequences.select_rows(transitions, rows)
        step = self._members[0].sample_step(logged.state, logged.action, rng)
        changes = logged.next_state - logged.state
        scale = np.sqrt(np.mean(changes**2, axis=0, keepdims=True)) + 1e-9
        errors = (logged.next_state - step.next_state) * logged.has_successor[:, None] / scale
        # A sampled step has the noise of two transitions.
        if (error := np.mean(errors**2, axis=0).max() / 2) > _MAX_ERROR:
            return f"its held-out squared error is {error:.2g} of that of predicting no change"
        reward_errors = (logged.reward - step.reward) / (transitions.reward.std() or np.inf)
        gain = _measure_lag_gain(transitions, rows, np.column_stack([errors, reward_errors]))
        if gain > _MAX_LAG_GAIN:
            return f"earlier steps explain another {gain:.0%} of a step's change or reward"
        return ""

    def _check_rollouts(self) -> str:
        """Prepares the rollouts, and returns why the behavior policy's fail, if they do."""
        dataset, rng = self._dataset, np.random.default_rng(0)
        transitions, thresholds = dataset.transitions, dataset.thresholds
        offsets = np.arange(_START_COUNT) + rng.random(_START_COUNT)
        starts = (offsets * transitions.row_count / _START_COUNT).astype(np.int32)
        self._sampler = sampler = ReturnSampler(transitions, starts, _ROLLOUT_LENGTH, self.gamma)
        self._logged_returns = sampler.sample_returns(
            sampler.logged_rewards, sampler.logged_survival
        )
        if not (self._avoids_mean_action or has_discontinuous_rewards(transitions)):
            return "the rewards are smooth and the behavior is unimodal, which suits other models"
        baseline = self._run_rollouts(
            lambda index, histories: self._members[index].sample_behavior(
                histories.states[:, -1], rng
            )
        )
        if (fraction := self._measure_unsupported(baseline)) > thresholds.max_out_of_range_fraction:
            return f"the behavior policy leaves the data in {fraction:.0%} of its rollouts' steps"
        differences = self._sample_differences(baseline).mean(axis=0, keepdims=True)
        error, _, high = decision.compute_interval(differences, thresholds.confidence)
        self._bias = max(abs(error) - (high - error), 0.0)
        scale = decision.compute_value_scale(
            float(self._logged_returns[0, 0]),
            compute_horizon(dataset, self.gamma),
            float(transitions.reward.std()),
        )
        if not self._bias < thresholds.max_behavior_value_error * scale:
            return f"it misses the behavior policy's value by {self._bias / scale:.0%}"
        return ""

    @functools.cached_property
    def _avoids_mean_action(self) -> bool:
        """Whether the behavior policy is multimodal, such that its mean action leaves the data."""
        if self._dataset.task.one_hot_ranges:
            return False
        rollouts = self._run_rollouts(
            lambda index, histories: self._members[index].average_behavior(histories.states[:, -1]),
            member_count=1,
        )
        limit = self._dataset.thresholds.max_out_of_range_fraction
        return self._measure_unsupported(rollouts) > limit

    def _run_rollouts(self, act: _Act, history: int = 1, member_count: int = 4) -> _Rollouts:
        members = [self._roll_out(act, index, history) for index in range(member_count)]
        return _Rollouts(*map(np.stack, zip(*members, strict=True)))

    def _roll_out(self, act: _Act, index: int, history: int) -> _Rollouts:
        """Returns one member's rollouts, without the members' axis."""
        transitions, rows, member = (
            self._dataset.transitions,
            self._sampler.rows,
            self._members[index],
        )
        histories = jax.device_get(sequences.gather_histories(transitions, rows[0], history))
        low, high = transitions.state.min(axis=0), transitions.state.max(axis=0)
        rollouts = _Rollouts(np.zeros(rows.shape), *np.zeros((2, *rows.shape), bool))
        is_running, rng = np.ones(rows.shape[1], bool), np.random.default_rng(index)
        for step_index, logged_rows in enumerate(rows):
            if not is_running.any():
                break
            actions = act(index, histories)
            step = member.sample_step(histories.states[:, -1], actions, rng)
            for array, values in zip(
                rollouts,
                (step.reward, is_running, step.distance > member.support_radius),
                strict=True,
            ):
                array[step_index] = values
            # A time limit is exogenous, and no model of the state could predict it.
            has_time_limit = transitions.has_time_limit[logged_rows]
            is_running &= ~np.where(
                has_time_limit, transitions.terminal[logged_rows], step.terminal
            )
            latest = step.next_state.clip(low[None], high[None]), actions, np.ones(len(actions))
            histories = History(
                *(
                    np.concatenate([past, values[:, None]], axis=1, dtype=np.float32)[:, 1:]
                    for past, values in zip(histories, latest, strict=True)
                )
            )
        return rollouts

    def _sample_differences(self, rollouts: _Rollouts) -> np.ndarray:
        returns = self._sampler.sample_returns(rollouts.reward, rollouts.survival)
        return returns - self._logged_returns

    def _bound_unsupported_error(self, rollouts: _Rollouts) -> float:
        """Once a rollout has left the data, any return that the logged rewards allow may follow."""
        has_left = np.logical_or.accumulate(rollouts.is_unsupported, axis=1)
        is_leaving = np.diff(has_left, axis=1, prepend=False)
        predicted, probability = (
            self._sampler.sample_returns(values, rollouts.survival)[:, 0].mean()
            for values in (rollouts.reward * has_left, 1.0 * is_leaving)
        )
        # The episode may also terminate there, although no logged one did.
        bounds = 0.0, *compute_return_bounds(self._dataset.transitions, self.gamma)
        return float(np.abs(probability * np.array(bounds) - predicted).max())

    def _measure_forbidden(self, rollouts: _Rollouts) -> float:
        """Returns the fraction of steps outside the data where no smooth model is reliable."""
        if self._avoids_mean_action:  # The behavior policy steers around something.
            return self._measure_unsupported(rollouts)
        # A smooth model rewards a shortcut through a wall, which takes only a few steps.
        has_left = np.logical_or.accumulate(rollouts.is_unsupported, axis=1)
        fraction = self._measure_unsupported(rollouts._replace(is_unsupported=has_left))
        is_sparse = has_few_reward_levels(self._dataset.transitions)
        return fraction if is_sparse and fraction > _MAX_FRACTION_AFTER_LEAVING else 0.0

    def _measure_unsupported(self, rollouts: _Rollouts) -> float:
        return float(self._sampler.average_steps(rollouts.is_unsupported, rollouts.survival).mean())


def _explain_inapplicable(dataset: AnalyzedDataset) -> str:
    transitions = dataset.transitions
    if dataset.task.state_size > _MAX_STATE_SIZE:
        return f"neighbors are too far apart in more than {_MAX_STATE_SIZE} columns"
    if transitions.continues.sum() < _MIN_TRANSITIONS:
        return f"fewer than {_MIN_TRANSITIONS} transitions continue an episode"
    if not dataset.action_noise.is_complete:
        return "the actions are not excited in every direction"
    return ""


def _measure_lag_gain(transitions: Transitions, rows: np.ndarray, errors: np.ndarray) -> float:
    """Returns the largest mean square of `errors` that a regression on earlier steps explains."""
    lags = np.arange(1, _VALIDATION_HISTORY + 1)
    past_rows, exists = rows[:, None] - lags[None], lags[None] <= transitions.age[rows, None]
    past = np.concatenate([transitions.state[past_rows], transitions.action[past_rows]], axis=2)
    current = np.hstack([transitions.state[rows], transitions.action[rows]])
    past = np.where(exists[..., None], past, current[:, None]).reshape(len(rows), -1)

    def compute_explained(inputs: np.ndarray) -> np.ndarray:
        inputs = ridge.standardize_columns(inputs)
        moments = inputs.T @ errors / len(rows)
        coefficients = ridge.solve_ridge(inputs.T @ inputs / len(rows), moments, 1e-4)
        chance = inputs.shape[1] / len(rows) * errors.var(axis=0)
        return np.sum(coefficients * moments, axis=0) - chance

    return float(np.max(compute_explained(np.hstack([current, past])) - compute_explained(current)))
