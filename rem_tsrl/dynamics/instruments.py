"""Whether a plant model rests on the moves of set points, and not on variation of unknown origin.

A regression credits an action with the effects of any unrecorded input that the action answered.
The part of an action that a set point causes answers nothing, so it is an instrumental variable.
"""

from typing import TYPE_CHECKING

import numpy as np

from rem_tsrl.dynamics import behavior_regression, ridge
from rem_tsrl.dynamics import transitions as sequences

if TYPE_CHECKING:
    from rem_tsrl.dynamics.analysis import AnalyzedDataset

_NEGLIGIBLE_GAIN = 0.1  # Relative to a set point's largest gain.
_MAX_NOISE_RATIO = 0.25  # Of variances. It bounds the relative bias of an action's effect.
_MAX_EFFECT_ERROR, _Z_SCORE = 0.3, 2.0  # The error is relative to the modelled effect.
_PENALTY = 1e-6


def find_driven_actions(dataset: "AnalyzedDataset", set_points: np.ndarray) -> np.ndarray:
    """Returns a mask, (continuous_size,), of the actions that respond to some set points.

    Args:
        dataset: The dataset.
        set_points: A mask of those set points, (state_size,).
    """
    gains = np.abs(behavior_regression.compute_gains(dataset.task, dataset.linear_behavior))
    gains = gains[set_points]
    return (gains > _NEGLIGIBLE_GAIN * gains.max(axis=1, keepdims=True, initial=0)).any(axis=0)


def check_instruments(dataset: "AnalyzedDataset") -> tuple[np.ndarray, np.ndarray]:
    """Checks whether set-point moves confirm the effect that a regression gives each action.

    They do if they cause nearly all of the action's innovations. Otherwise the outputs' response to
    them must agree with the regression.

    Args:
        dataset: A dataset with loops.

    Returns:
        Masks, (continuous_size,), of the actions that set points drive, and of those among them
        whose effect is confirmed.
    """
    transitions, task, model = dataset.transitions, dataset.task, dataset.linear_behavior
    mask, size = dataset.structure.instruments, task.continuous_size
    gains = behavior_regression.compute_gains(task, model)[mask]
    moves = np.diff(transitions.state[:, mask], axis=0, prepend=transitions.state[:1, mask])
    innovations = (moves * (transitions.age > 0)[:, None]) @ gains
    rows = np.flatnonzero(transitions.age >= task.history - 1)[: ridge.MAX_ROWS]
    inputs = np.asarray(sequences.gather_inputs(task, transitions, rows))
    actions = transitions.action[rows, :size]
    residuals = actions - ridge.apply_regression(model.coefficients, model.standardizer(inputs))
    # A controller is not linear while an action is at a limit, or just after.
    is_saturated = ridge.find_censored(transitions.action[:, :size], model.limits).any(axis=1)
    is_linear = np.convolve(is_saturated, np.ones(dataset.structure.behavior_history))[rows] == 0
    noise_variances = np.sum(residuals[is_linear] ** 2, axis=0) / max(is_linear.sum(), 1)
    is_driven = find_driven_actions(dataset, mask)
    is_confirmed = is_linear.any() & (noise_variances < _MAX_NOISE_RATIO * innovations.var(axis=0))
    if (is_driven & ~is_confirmed).any():
        errors = _bound_effect_errors(dataset, rows, inputs, innovations)
        is_confirmed |= errors < _MAX_EFFECT_ERROR
    return is_driven, is_driven & is_confirmed


def _bound_effect_errors(
    dataset: "AnalyzedDataset", rows: np.ndarray, inputs: np.ndarray, innovations: np.ndarray
) -> np.ndarray:
    """Regresses an ARX model's residuals on its response to each action's set-point innovations."""
    transitions, task, outputs = dataset.transitions, dataset.task, dataset.endogenous
    design = dataset.mask_set_points(
        dataset.standardizer(np.hstack([inputs, transitions.action[rows]]))
    )
    changes = (transitions.next_state - transitions.state)[rows][:, outputs & dataset.plant_inputs]
    weights, uncensored = 1.0 * transitions.has_successor[rows], np.zeros(changes.shape, bool)
    coefficients = ridge.fit_regression(design, changes, weights, uncensored, _PENALTY)
    residuals = weights[:, None] * (changes - ridge.apply_regression(coefficients, design))
    stds = residuals.std(axis=0, keepdims=True) + 1e-12
    slopes = coefficients[:-1] * dataset.standardizer.scale[:, None] / stds
    bounds = []
    for action, indices in enumerate(dataset.action_inputs.T[: task.continuous_size]):
        responses = (
            innovations[rows[:, None] - np.arange(task.history)[None], action] @ slopes[indices]
        )
        energy = np.sum(responses**2) + 1e-12
        bounds.append(abs(np.sum(responses * residuals / stds)) / energy + _Z_SCORE / energy**0.5)
    return np.array(bounds)
