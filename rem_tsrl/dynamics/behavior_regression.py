"""A linear regression of the behavior policy, and the excitation that it leaves unexplained."""

import functools
from typing import Any

import numpy as np

from rem_tsrl import specs
from rem_tsrl.dynamics import ridge
from rem_tsrl.dynamics import transitions as sequences
from rem_tsrl.dynamics.behavior import BehaviorModel, Excitation
from rem_tsrl.dynamics.transitions import Transitions
from rem_tsrl.thresholds import SafetyThresholds

_PENALTY = 1e-8
_SHORT_HISTORY_WEIGHT = 1e-4  # Of a row near an episode's start, whose history is incomplete.


def fit_linear_part(transitions: Transitions, task: specs.Task, history: int) -> BehaviorModel:
    """Returns the model without its network.

    Args:
        transitions: The dataset.
        task: Its task.
        history: The number of steps that the model uses, at most `task.history`.
    """
    inputs, actions, has_history = _gather_examples(transitions, task, history)
    standardizer = ridge.Standardizer.fit(inputs, sequences.list_input_lags(task) < history)
    inputs, limits = standardizer(inputs), ridge.find_limits(actions)
    weights = np.where(has_history, 1, _SHORT_HISTORY_WEIGHT)
    censored = ridge.find_censored(actions, limits)
    coefficients = ridge.fit_regression(inputs, actions, weights, censored, _PENALTY)
    predicted = np.clip(ridge.apply_regression(coefficients, inputs), limits[:1], limits[1:])
    residual_std = np.sqrt(np.mean((predicted - actions) ** 2, axis=0)) + 1e-6
    return ridge.cast_float32(BehaviorModel(standardizer, coefficients, residual_std, limits, None))


def compute_gains(task: specs.Task, model: BehaviorModel) -> np.ndarray:
    """Returns the regression's response to a step in each state entry, (state_size, actions).

    Args:
        task: The task.
        model: The behavior model.
    """
    shape = len(sequences.list_state_lags(task)), task.state_size, task.continuous_size
    slopes = model.coefficients[:-1] * model.standardizer.scale[:, None]
    current, *past = slopes[: shape[0] * shape[1]].reshape(shape)
    return current - sum(past)  # Past states are encoded as differences from the current one.


def measure_excitation(
    transitions: Transitions,
    task: specs.Task,
    driven_covariance: Any = 0.0,
    min_excitation: float = SafetyThresholds.min_excitation,
) -> Excitation:
    """Measures the action variation that no linear function of the history explains.

    Only that variation separates a plant's response to an action from its response to the past.

    Args:
        transitions: The dataset.
        task: Its task, whose history is used.
        driven_covariance: The covariance of the variation that set points cause, which is
            excitation too, (continuous_size, continuous_size).
        min_excitation: See `SafetyThresholds`.

    Returns:
        The excitation.
    """
    inputs, actions, has_history = _gather_examples(transitions, task, task.history)
    inputs, weights = ridge.Standardizer.fit(inputs)(inputs), 1.0 * has_history
    uncensored = np.zeros(actions.shape, bool)
    coefficients = ridge.fit_regression(inputs, actions, weights, uncensored, _PENALTY)
    residuals = actions - ridge.apply_regression(coefficients, inputs)
    covariance = (residuals.T * weights[None]) @ residuals / weights.sum()
    variances, directions = np.linalg.eigh(covariance + driven_covariance)
    residual_std, action_std = np.sqrt(variances.clip(0)), (actions @ directions).std(axis=0)
    residual_std *= residual_std > min_excitation * action_std + 1e-5
    return ridge.cast_float32(Excitation(directions, action_std, residual_std))


def _gather_examples(transitions: Transitions, task: specs.Task, history: int) -> Any:
    """Returns float64 inputs and continuous actions, and whether each row has `history` steps."""
    rows = sequences.space_rows_evenly(transitions.row_count, ridge.MAX_ROWS)
    to_float64 = functools.partial(np.asarray, dtype=np.float64)
    inputs = to_float64(sequences.gather_inputs(task, transitions, rows))
    actions = to_float64(transitions.action[rows, : task.continuous_size])
    return inputs, actions, transitions.age[rows] >= history - 1
