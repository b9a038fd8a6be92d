"""The terms of a linear controller, and their gains in the controller that wrote a dataset.

A controller acts on signals, one for each state entry: the control error for a measurement that has
a set point, and otherwise the negated entry. Everything here is in normalized units.
"""

from typing import Any, NamedTuple

import numpy as np

from rem_tsrl import specs
from rem_tsrl.checkpoint_keys import declare_keys
from rem_tsrl.dynamics import AnalyzedDataset, behavior_regression, ridge

_MAX_GAIN_COUNT = 64  # Of each term. Nobody could review a larger controller.
_MIN_EXCITED_FRACTION = 0.999  # Of an action column's squared projection.
_MIN_COUPLING = 0.2  # A weaker feedback path than this part of an action's strongest is absent.
_INTEGRAL_STEPS = 10  # Integral and proportional gains are compared over this many steps.
_SEGMENT_LENGTH = 64
_MIN_START_COUNT = 5
_ROWS_PER_UPDATE = 1024
_HORIZON_BOUNDS, _HORIZON_TIME_CONSTANTS = (64, 256), 4


@declare_keys(
    proportional="proportional",
    integral="integral",
    derivative="derivative",
    bias="bias",
    target="target",
)
class Gains(NamedTuple):
    """The parameters of a linear controller, or a mask or a scale for each.

    Attributes:
        proportional: The gain on each signal, (state_size, continuous_size). On an exogenous entry
            it is a feedforward gain.
        integral: The gain on its sum over the steps, with the same shape.
        derivative: The gain on each entry's negated change in one step, with the same shape.
        bias: The constant part of each action, or its first integral, (continuous_size,).
        target: The constant set point of each output that has none in the data, (state_size,).
    """

    proportional: Any
    integral: Any
    derivative: Any
    bias: Any
    target: Any


def list_controller_candidates(
    dataset: AnalyzedDataset, task: specs.Task
) -> list[tuple[str, str, dict[str, Any]]]:
    """Returns the name, description and settings of each linear controller that is worth tuning.

    Args:
        dataset: The dataset.
        task: The policies' task.
    """
    structure, actions = dataset.structure, find_excited_actions(dataset)
    inputs = _find_inputs(dataset)
    if not (actions and (inputs & dataset.endogenous).any()):
        return []
    if structure.loops and not structure.tracked_set_points.any():
        return []  # Closer tracking earns nothing, and other set points are another candidate.
    if inputs.sum() * len(actions) > _MAX_GAIN_COUNT:
        return []
    is_incremental = task.history > 1 and bool(structure.loops or structure.behavior_has_memory)
    settings = {"action_indices": actions, "incremental": is_incremental}
    horizon = _choose_horizon(dataset)
    settings |= {"horizon": horizon, "batch_size": _ROWS_PER_UPDATE // horizon}
    linear = "linear", "a linear controller", settings | {"cross_terms": True}
    if not is_incremental:
        return [linear]
    retuned = "retuned", "the current loops with new PID gains", settings
    masks = [select_terms(dataset, actions, True, flag).integral for flag in (False, True)]
    return [retuned] if np.array_equal(*masks) else [retuned, linear]


def find_excited_actions(dataset: AnalyzedDataset) -> list[int]:
    """Returns the continuous actions that can change alone without leaving the excited directions.

    Args:
        dataset: The dataset.
    """
    return np.flatnonzero(dataset.excitation.excited_fractions > _MIN_EXCITED_FRACTION).tolist()


def compute_signal_map(dataset: AnalyzedDataset) -> np.ndarray:
    """Returns the affine map from a state to the signals, (state_size + 1, state_size).

    Args:
        dataset: The dataset.
    """
    size, columns = dataset.task.state_size, list(dataset.task.state_columns)
    means, scales = (fields[0][columns].astype(float) for fields in dataset.normalizer[:2])
    signal_map = -np.eye(size + 1, size)
    for measurement, set_point in _map_set_points(dataset).items():
        signal_map[set_point, measurement] = scales[measurement] / (scales[set_point] or np.inf)
        signal_map[-1, measurement] = scales[measurement] * (means[set_point] - means[measurement])
    return signal_map


def select_terms(
    dataset: AnalyzedDataset, actions: Any, incremental: bool, cross_terms: bool
) -> Gains:
    """Returns a mask of the parameters that a controller has.

    Args:
        dataset: The dataset.
        actions: The indices of the continuous actions that it computes.
        incremental: Whether it has integrators.
        cross_terms: Whether every action has feedback from every output, and not only the feedback
            that the behavior policy has.
    """
    task, inputs = dataset.task, _find_inputs(dataset)
    is_computed = np.isin(np.arange(task.continuous_size), actions)
    outputs, pairs = inputs & dataset.endogenous, _map_set_points(dataset)
    has_set_point = np.isin(np.arange(task.state_size), list(pairs))

    def create_mask(feedback: np.ndarray) -> Gains:
        proportional = np.where(outputs[:, None], feedback, np.outer(inputs, is_computed))
        for measurement, set_point in pairs.items():
            proportional[set_point] = feedback[measurement]
        # An action that follows a set point integrates only errors, or it would keep an offset.
        follows = (feedback & has_set_point[:, None]).any(axis=0)
        integral = feedback & (has_set_point[:, None] | ~follows[None]) & incremental
        derivative = feedback & (task.history > 1 + incremental)
        target = integral.any(axis=1) & ~has_set_point
        return Gains(proportional, integral, derivative, is_computed, target)

    mask = create_mask(np.outer(outputs, is_computed))
    if cross_terms:
        return mask
    gains, _ = fit_gains(dataset, mask, incremental)
    strengths = np.abs(gains.proportional) + _INTEGRAL_STEPS * np.abs(gains.integral)
    # The response to a set point shows the pairing even in a controller that is no PID.
    responses = np.abs(behavior_regression.compute_gains(task, dataset.linear_behavior))
    for measurement, set_point in pairs.items():
        strengths[measurement] = responses[set_point]
    strengths *= outputs[:, None]
    is_strong = strengths >= _MIN_COUPLING * strengths.max(axis=0, keepdims=True)
    return create_mask(is_strong & np.outer(outputs, is_computed))


def fit_gains(dataset: AnalyzedDataset, mask: Gains, incremental: bool) -> tuple[Gains, float]:
    """Fits a controller to the logged actions.

    The regression has an intercept for each stretch without saturation, so it needs no model of
    the anti-windup. A regression of the increments would be biased by any action noise.

    Args:
        dataset: The dataset.
        mask: The result of `select_terms`.
        incremental: Whether the controller has integrators.

    Returns:
        The gains, and the smallest fraction of an action's variance that they explain.
    """
    transitions, size = dataset.transitions, dataset.task.continuous_size
    states, actions = transitions.state.astype(float), transitions.action[:, :size].astype(float)
    signals = ridge.apply_regression(compute_signal_map(dataset), states)
    changes = np.diff(states, axis=0, prepend=states[:1]) * (transitions.age > 0)[:, None]
    regressors = np.hstack([signals, signals.cumsum(axis=0), -changes])
    is_saturated = ridge.find_censored(actions, ridge.find_limits(actions))
    coefficients, is_used = np.zeros((regressors.shape[1], size)), np.vstack(mask[:3])
    fractions = []
    for action in np.flatnonzero(mask.bias):
        is_start = (transitions.age % _SEGMENT_LENGTH == 0) | is_saturated[:, action]
        rows = np.flatnonzero(~is_saturated[:, action])
        _, segments = np.unique(incremental * is_start.cumsum()[rows], return_inverse=True)
        columns = np.column_stack([regressors[rows][:, is_used[:, action]], actions[rows, action]])
        sums = np.column_stack([np.bincount(segments, column) for column in columns.T])
        columns -= (sums / np.bincount(segments)[:, None])[segments]
        gram = columns.T @ columns
        solution = ridge.solve_ridge(gram[:-1, :-1], gram[:-1, -1], 1e-5 * len(rows))
        coefficients[is_used[:, action], action] = solution
        fractions.append(solution @ gram[:-1, -1] / (gram[-1, -1] + 1e-12))
    proportional, integral, derivative = np.split(coefficients, 3)
    biases, is_first = actions - signals @ (proportional + integral), transitions.age == 0
    if incremental and is_first.sum() >= _MIN_START_COUNT:
        biases = biases[is_first]
    gains = Gains(proportional, integral, derivative, biases.mean(axis=0), 0.0 * mask.target)
    return gains, float(min(fractions))


def _find_inputs(dataset: AnalyzedDataset) -> np.ndarray:
    """Returns a mask of the numeric entries that a controller may use, (state_size,)."""
    is_numeric = np.equal(dataset.task.observation_levels, 0)[list(dataset.task.state_columns)]
    return is_numeric & (dataset.plant_inputs | dataset.structure.instruments)


def _map_set_points(dataset: AnalyzedDataset) -> dict[int, int]:
    """Returns one set point for each measurement that has any."""
    return {measurement: set_point for set_point, measurement in dataset.structure.loops}


def _choose_horizon(dataset: AnalyzedDataset) -> int:
    """Returns a power of two that covers the time in which the control errors decay."""
    transitions, entries = dataset.transitions, list(_map_set_points(dataset))
    errors = ridge.apply_regression(compute_signal_map(dataset), transitions.state)[:, entries]
    errors, (horizon, max_horizon) = ridge.standardize_columns(errors), _HORIZON_BOUNDS
    while horizon < max_horizon:
        lag = horizon // _HORIZON_TIME_CONSTANTS
        products = errors[lag:] * errors[:-lag] * (transitions.age[lag:] >= lag)[:, None]
        if products.mean(axis=0).max(initial=0) < np.exp(-1):
            break
        horizon *= 2
    return horizon
