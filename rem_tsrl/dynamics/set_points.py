"""Detection of set points, whose moves excite a loop that has a noiseless controller."""

from typing import NamedTuple

import numpy as np

from rem_tsrl import specs
from rem_tsrl.data.normalizer import Normalizer
from rem_tsrl.dynamics import behavior_regression, ridge
from rem_tsrl.dynamics.transitions import Transitions

_MAX_BEND_FRACTION, _MIN_MOVE_COUNT = 0.2, 3  # A step has two bends, and so has a ramp.
_BEND_TOLERANCE = 0.05  # As a fraction of the slope, for ramps that were rounded.
_MAX_GAIN_MISMATCH = 0.5  # Two gains are opposite if their sum is below this part of the larger.
_NEGLIGIBLE_GAIN = 0.05  # Relative. A predictive controller hardly responds to a single reading.
_MAX_OFFSET = 4.0  # Between the means of a pair, in the sum of their standard deviations.
_MIN_EFFECT = 0.02  # In standard deviations of an action, per standard deviation of a column.
_MIN_Z_SCORE = 5.0
_PID_HISTORY = 4
_TIME_CONSTANTS = 2.0 ** np.arange(9)  # In steps.


class Loop(NamedTuple):
    """A feedback loop, as indices of state entries or of stored columns.

    Attributes:
        set_point: The set point, which reaches the plant only through the behavior policy.
        measurement: The measurement that the behavior policy drives toward it.
    """

    set_point: int
    measurement: int


def find_held_entries(transitions: Transitions) -> np.ndarray:
    """Returns a mask, (state_size,), of the entries that are constant between steps and ramps.

    Args:
        transitions: The dataset.
    """
    moves = np.diff(transitions.state, axis=0)
    is_often_constant = (moves == 0).mean(axis=0) > _MAX_BEND_FRACTION  # A smooth curve is not.
    return is_often_constant & (_measure_bend_fractions(moves) < _MAX_BEND_FRACTION)


def _measure_bend_fractions(moves: np.ndarray) -> np.ndarray:
    """Returns the fraction of the steps at which each entry's slope changes, (state_size,)."""
    return np.mean(np.abs(np.diff(moves, axis=0)) > _BEND_TOLERANCE * np.abs(moves[1:]), axis=0)


def find_loops(
    transitions: Transitions, task: specs.Task, normalizer: Normalizer
) -> tuple[list[Loop], np.ndarray]:
    """Finds set points from the step responses of a linear regression of the behavior policy.

    A set point is held or ramped. Either the controller's gains on it and on a measurement are
    opposite in the data's units, or the measurement follows it. A measurement may also follow a
    disturbance, but then the controller counteracts both, with gains of the same sign.

    Args:
        transitions: The dataset.
        task: Its task.
        normalizer: The units of `transitions`.

    Returns:
        The loops, and a mask, (state_size,), of all the held entries that the policy responds to.
    """
    columns, moves = list(task.state_columns), np.diff(transitions.state, axis=0)
    bend_fractions = _measure_bend_fractions(moves)
    is_held = find_held_entries(transitions) & (np.count_nonzero(moves, axis=0) >= _MIN_MOVE_COUNT)
    if not (task.continuous_size and is_held.any()):
        return [], np.zeros(task.state_size, bool)

    task = task.replace_history(min(task.history, _PID_HISTORY))
    model = behavior_regression.fit_linear_part(transitions, task, task.history)
    effects = behavior_regression.compute_gains(task, model)  # (state_size, continuous_size)
    action_stds = transitions.action[:, : task.continuous_size].std(axis=0)
    z_scores = np.abs(effects) * np.linalg.norm(moves, axis=0)[:, None] / model.residual_std[None]
    has_effect = np.abs(effects) > _MIN_EFFECT * action_stds[None] + 1e-5
    is_operator_input = is_held & (has_effect & (z_scores > _MIN_Z_SCORE)).any(axis=1)

    scales = normalizer.observation_scale[0][columns]
    is_numeric = np.equal(task.observation_levels, 0)[columns] & (scales > 0)
    values = transitions.state / np.where(is_numeric, scales, 1)[None]
    values = values + normalizer.observation_mean[0][None, columns]
    stds, loops = values.std(axis=0), []
    for entry in np.flatnonzero(is_operator_input & is_numeric).tolist():
        gains = scales * effects[:, z_scores[entry].argmax()]
        deviations = values - values[:, [entry]]
        distances = np.sqrt(np.mean(deviations**2, axis=0))
        larger_gains = np.maximum(np.abs(gains), abs(gains[entry]))
        is_equal = np.abs(gains + gains[entry]) < _MAX_GAIN_MISMATCH * larger_gains
        is_near = np.abs(deviations.mean(axis=0)) < _MAX_OFFSET * (stds + stds[entry])
        follows = (distances < stds[entry]) & (gains / gains[entry] < _NEGLIGIBLE_GAIN)
        is_measurement = is_numeric & (bend_fractions > 2 * bend_fractions[entry])
        is_measurement &= is_equal & is_near | follows
        if is_measurement.any():
            loops.append(Loop(entry, int(np.where(is_measurement, distances, np.inf).argmin())))
    return loops, is_operator_input


def measure_driven_actions(
    transitions: Transitions, gains: np.ndarray, set_points: np.ndarray, disturbances: np.ndarray
) -> np.ndarray:
    """Measures how much of the actions' variation the moves of set points cause.

    A set point excites one direction of the actions. Set points that move together excite one
    between them, and one that moves with a measured disturbance excites none.

    Args:
        transitions: The dataset.
        gains: The behavior policy's `compute_gains`, (state_size, continuous_size).
        set_points: A mask of the set points, (state_size,).
        disturbances: A mask of the exogenous inputs of the plant, (state_size,).

    Returns:
        The covariance of that variation, (continuous_size, continuous_size).
    """
    actions, responses = transitions.action[:, : gains.shape[1]], []
    for entry in np.flatnonzero(set_points):
        direction = gains[entry] / (np.linalg.norm(gains[entry]) + 1e-12)
        history = ridge.filter_signal(transitions.state[:, entry], _TIME_CONSTANTS)
        responses.append(direction * ridge.project_columns(actions @ direction, history).std())
    moves = np.diff(transitions.state, axis=0)
    set_point_moves = ridge.standardize_columns(moves[:, set_points])
    set_point_moves -= ridge.project_columns(set_point_moves, moves[:, disturbances])
    driven = set_point_moves @ np.reshape(responses, (len(responses), gains.shape[1]))
    return driven.T @ driven / len(driven)
