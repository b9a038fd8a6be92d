"""A nonlinear check of which columns are unused, by kernel regression with a learned metric.

The metric is the mean outer product of the fit's gradients (Radhakrishnan et al., 2024).
It discounts irrelevant inputs as a network's first layer does, and needs no compilation.
"""

from typing import NamedTuple

import numpy as np
import scipy.spatial

from rem_tsrl.dynamics.ridge import solve_ridge, standardize_columns
from rem_tsrl.dynamics.transitions import Transitions, space_rows_evenly

_MAX_ROWS, _CENTER_COUNT, _ITERATION_COUNT = 8000, 512, 4
_BLOCK_COUNT, _HELD_OUT_PERIOD = 20, 4
_BANDWIDTH = 2.0  # In root-mean-square distances from the mean input.
_PENALTY = 1e-3
_MIN_ERROR_RATIO = 1.1  # Removed entries are needed if some error is this much larger without them.
_MIN_IMPORTANCE = 0.03  # Of a restored entry, as a fraction of the largest.
_NEGLIGIBLE_ERROR = 1e-3  # As a fraction of a target's variance.


class KernelFit(NamedTuple):
    """What a kernel regression shows about its data.

    Attributes:
        errors: Each target's held-out error, as a fraction of its variance, (targets,).
        importances: The mean squared gradient in each standardized input, (inputs,).
    """

    errors: np.ndarray
    importances: np.ndarray


def fit_kernel_regression(inputs: np.ndarray, targets: np.ndarray) -> KernelFit:
    """Fits a Laplace kernel regression, and holds out every fourth block of rows.

    Args:
        inputs: The inputs in time order, (rows, inputs).
        targets: The targets, (rows, targets).

    Returns:
        The errors of the best iteration of the metric, and the importances after the last.
    """
    rows = space_rows_evenly(len(inputs), _MAX_ROWS)
    inputs, targets = standardize_columns(inputs[rows]), standardize_columns(targets[rows])
    is_held_out = np.arange(len(rows)) * _BLOCK_COUNT // len(rows) % _HELD_OUT_PERIOD == 0
    training_rows = np.flatnonzero(~is_held_out)
    centers = np.random.default_rng(0).permutation(training_rows)[:_CENTER_COUNT]
    errors, metric = np.mean(targets[is_held_out] ** 2, axis=0), np.eye(inputs.shape[1])
    for _ in range(_ITERATION_COUNT):
        eigenvalues, eigenvectors = np.linalg.eigh(metric)
        transform = eigenvectors * np.sqrt(eigenvalues.clip(0))[None]
        transform /= _BANDWIDTH * np.linalg.norm(inputs @ transform) / len(rows) ** 0.5 + 1e-12
        points = inputs @ transform
        distances = scipy.spatial.distance.cdist(points, points[centers])
        kernel = np.exp(-distances)
        design = kernel[training_rows]
        gram = design.T @ design + _PENALTY * len(design) ** 0.5 * kernel[centers]
        weights = solve_ridge(gram, design.T @ targets[training_rows], 1e-8)
        residuals = targets[is_held_out] - kernel[is_held_out] @ weights
        errors = np.minimum(errors, np.mean(residuals**2, axis=0))
        gradients = _compute_gradients(points[centers], distances[centers], weights) @ transform.T
        metric = gradients.T @ gradients / len(gradients)
    scale = np.mean(targets[is_held_out] ** 2, axis=0) + 1e-12
    return KernelFit(errors / scale, np.diag(metric))


def _compute_gradients(
    centers: np.ndarray, distances: np.ndarray, weights: np.ndarray
) -> np.ndarray:
    """Returns each target's gradient at each center, (targets * centers, inputs)."""
    slopes = np.exp(-distances) / np.where(distances > 0, distances, np.inf)
    return np.vstack(
        [
            slopes @ (column[:, None] * centers) - (slopes @ column)[:, None] * centers
            for column in weights.T
        ]
    )


def restore_relevant_entries(
    transitions: Transitions, entries: np.ndarray, relevant: np.ndarray, errors: np.ndarray
) -> np.ndarray:
    """Restores the state entries that a linear test removed, and that a nonlinear function needs.

    Args:
        transitions: The dataset.
        entries: A mask of all usable state entries, (state_size,).
        relevant: A mask of those that the linear test kept, (state_size,).
        errors: The linear test's held-out errors with those entries, as fractions of the variance:
            of each entry's change, the reward and each action entry. A target that does not matter
            has an error of 0. The shape is (state_size + 1 + action_size,).

    Returns:
        `relevant`, and the other important entries if they lower some error notably.
        Its shape is (state_size,).
    """
    state, action, size = transitions.state, transitions.action, len(entries)
    responses = np.column_stack([transitions.next_state - state, transitions.reward])
    for targets, linear_errors, other_inputs in [
        (responses, errors[: size + 1], action),
        (action, errors[size + 1 :], action[:, :0]),
    ]:
        is_open = linear_errors > _NEGLIGIBLE_ERROR
        if is_open.any() and (entries & ~relevant).any():
            arguments = other_inputs, targets[:, is_open], linear_errors[is_open]
            relevant = _restore_entries(state, entries, relevant, *arguments)
    return relevant


def _restore_entries(
    state: np.ndarray,
    entries: np.ndarray,
    relevant: np.ndarray,
    other_inputs: np.ndarray,
    targets: np.ndarray,
    errors: np.ndarray,
) -> np.ndarray:
    """Restores the important entries, if some target's error is notably lower with all entries."""
    full = fit_kernel_regression(np.hstack([state * entries[None], other_inputs]), targets)
    limits = _MIN_ERROR_RATIO * full.errors + _NEGLIGIBLE_ERROR
    if (errors <= limits).all():
        return relevant
    reduced = fit_kernel_regression(np.hstack([state * relevant[None], other_inputs]), targets)
    if (np.minimum(errors, reduced.errors) <= limits).all():
        return relevant
    importances = full.importances[: len(entries)]
    return relevant | entries & (importances >= _MIN_IMPORTANCE * importances.max())
