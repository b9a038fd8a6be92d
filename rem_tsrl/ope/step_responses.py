"""Open-loop step responses of a fitted ensemble, and their first-order-plus-dead-time fits."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy.optimize
import scipy.special

from rem_tsrl.data.columns import Column
from rem_tsrl.dynamics import AnalyzedDataset, Ensemble, rollouts
from rem_tsrl.dynamics import transitions as sequences

_HORIZON, _START_COUNT = 600, 16
_MIN_HORIZON = 8
_HALF_STEP = 0.005  # In half-ranges. It is small, so that integrators stay in the logged range.
_MIN_EFFECT = 0.02  # In standard deviations of an output, for an actuator's whole range.
# The following are fractions of a response's peak.
_MAX_FIT_ERROR, _MAX_FINAL_DRIFT, _ONSET = 0.15, 0.1, 0.05


class Step(NamedTuple):
    """A step in one actuator.

    Attributes:
        actuator: The action column.
        label_index: For a discrete actuator, the label to which it switches from its first.
    """

    actuator: Column
    label_index: int = 0


class ResponseFit(NamedTuple):
    """The summary of a step response. Times are in steps.

    Attributes:
        shape: "first_order"; "higher_order" if it settles in another way; "integrating" if it still
            ramps at the horizon; "unsettled" if it grows or oscillates; or "none" if the members
            do not agree on any effect.
        gain: The final change of the output, or its change per step if it is integrating.
        relative_error: Half the width of the gain's confidence interval, over the gain.
        time_constant: The time from the end of the dead time to 63% of the final change.
        dead_time: The delay beyond the one step after which any command is first observed.
    """

    shape: str
    gain: float | None = None
    relative_error: float | None = None
    time_constant: float | None = None
    dead_time: float | None = None


def describe_responses(
    ensemble: Ensemble, dataset: AnalyzedDataset, steps: list[Step], outputs: list[Column]
) -> list[dict[str, Any]]:
    """Returns the response of each output to each step, in the data's units, for JSON.

    Args:
        ensemble: The fitted ensemble.
        dataset: The dataset that it was fitted to.
        steps: The steps.
        outputs: Numeric columns that every member predicts.
    """
    entries, responses = tuple(output.entries[0] for output in outputs), []
    output_stds = dataset.transitions.state[:, list(entries)].std(axis=0)
    simulated = simulate_steps(ensemble, dataset.transitions, steps, entries)
    for (actuator, label_index), step_curves in zip(steps, simulated, strict=True):
        labels = actuator.part.labels
        for index, output in enumerate(outputs):
            scale = output.unit / (1 if labels else actuator.unit)
            curves = scale * step_curves[..., index]
            min_peak = scale * _MIN_EFFECT * output_stds[index] / (1 if labels else 2)
            fit = fit_response(curves, dataset.thresholds.confidence, min_peak)
            length = _choose_plotted_length(curves.mean(axis=0))
            bands = [reduce(curves[:, :length], axis=0) for reduce in (np.min, np.mean, np.max)]
            responses.append(
                {
                    "actuator": actuator.name,
                    "labels": [str(labels[0]), str(labels[label_index])] if labels else [],
                    "output": output.name,
                    "horizon": curves.shape[1] - 1,
                    "curves": np.array(bands),
                    **fit._asdict(),
                }
            )
    return responses


def simulate_steps(
    ensemble: Ensemble,
    transitions: sequences.Transitions,
    steps: list[Step],
    entries: tuple[int, ...],
) -> list[np.ndarray]:
    """Compares pairs of rollouts that differ in one actuator, averaged over logged conditions.

    The other actuators and the disturbances are as logged. A pair stops counting once it diverges.

    Args:
        ensemble: The fitted ensemble.
        transitions: The dataset.
        steps: The steps.
        entries: The state entries to return.

    Returns:
        For each step, the change of the normalized entries per unit of the encoded action,
        (members, times, entries). It is 0 at time 0, and ends when half of the pairs have diverged.
    """
    task = ensemble.model.task
    multipliers = np.ones((len(steps), 2, _START_COUNT, task.action_size), np.float32)
    offsets = np.zeros_like(multipliers)
    for index, (actuator, label_index) in enumerate(steps):
        indices = np.subtract(actuator.entries, task.state_size)
        if actuator.part.labels:
            multipliers[index, ..., indices] = 0
            offsets[index, 0, :, indices[0]] = offsets[index, 1, :, indices[label_index]] = 1
        else:
            offsets[index, :, :, indices[0]] = [[-_HALF_STEP], [_HALF_STEP]]
    starts = np.linspace(0, transitions.row_count, _START_COUNT + 2).astype(np.int32)[1:-1]
    rows = rollouts.list_rollout_rows(transitions, starts, _HORIZON)
    results: Any = _roll_out_steps(ensemble, transitions, rows, multipliers, offsets, entries)
    states, distances = (
        array.reshape(*array.shape[:2], *offsets.shape[:3], -1) for array in jax.device_get(results)
    )
    # From here on, arrays are (members, times, steps, starts, entries).
    is_bounded = np.minimum.accumulate((distances < rollouts.MAX_DISTANCE).all(axis=3), axis=1)
    changes: np.ndarray = np.diff(states[:, :, :, 1] - states[:, :, :, 0], axis=1, prepend=0)
    counts = is_bounded.sum(axis=3)
    totals: np.ndarray = np.where(is_bounded, changes, 0).sum(axis=3)
    curves: np.ndarray = np.cumsum(totals / counts.clip(1), axis=1)
    curves = np.pad(curves, [(0, 0), (1, 0), (0, 0), (0, 0)])
    lengths = 1 + np.sum(counts.mean(axis=0)[..., 0] >= _START_COUNT / 2, axis=0)
    return [
        curves[:, : lengths[index], index] / (1 if step.actuator.part.labels else 2 * _HALF_STEP)
        for index, step in enumerate(steps)
    ]


def fit_response(curves: np.ndarray, confidence: float, min_peak: float = 0.0) -> ResponseFit:
    """Fits a first-order lag with dead time to the members' mean response.

    Args:
        curves: Each member's response, (members, times), which is 0 at time 0.
        confidence: The confidence level of the gain's interval.
        min_peak: A response that never exceeds this magnitude counts as none.

    Returns:
        The fit.
    """
    mean, horizon = curves.mean(axis=0), curves.shape[1] - 1
    if horizon < _MIN_HORIZON:
        return ResponseFit("unsettled")
    if not abs(peak := mean[np.abs(mean).argmax()]) > min_peak:
        return ResponseFit("none")
    # The members are bootstrap replicates, so their spread is the standard error.
    spread = np.std(curves @ mean / (mean @ mean), ddof=int(len(curves) > 1))
    error = float(spread * scipy.special.stdtrit(max(len(curves) - 1, 1), (1 + confidence) / 2))
    if error >= 1:
        return ResponseFit("none")
    times, response = np.arange(horizon + 1.0), mean / peak
    onset = float(np.argmax(np.abs(response) > _ONSET) - 1)

    def compute_errors(parameters: np.ndarray) -> np.ndarray:
        slope, rate, dead_time = parameters
        return -slope * np.expm1(-rate * (times - dead_time).clip(0)) / rate - response

    initial_rate = 1 / (np.argmax(response > 1 - 1 / np.e) - onset)
    solution = scipy.optimize.least_squares(
        compute_errors,
        [initial_rate, initial_rate, onset],
        bounds=([0, 1e-6, 0], [np.inf, 10, horizon]),
        x_scale=[initial_rate, initial_rate, 1],
    )
    slope, rate, dead_time = solution.x.tolist()
    if np.abs(solution.fun).max() < _MAX_FIT_ERROR:
        if rate * horizon < 2:
            return ResponseFit("integrating", float(peak * slope), error, None, dead_time)
        return ResponseFit("first_order", float(peak * slope / rate), error, 1 / rate, dead_time)
    tail = response[-(horizon // 4) :]
    if np.ptp(tail) > 2 * _MAX_FINAL_DRIFT:
        return ResponseFit("unsettled")
    final = tail.mean()
    if abs(final) < _MAX_FINAL_DRIFT:  # The effect is only transient, so it has no rise time.
        return ResponseFit("higher_order", float(peak * final), None, None, onset)
    rise_time = float(np.argmax(response / final > 1 - 1 / np.e)) - onset
    return ResponseFit("higher_order", float(peak * final), error, rise_time, onset)


def _choose_plotted_length(response: np.ndarray) -> int:
    """Returns twice the number of steps that a response takes to settle."""
    is_moving = np.abs(response - response[-1]) > _MAX_FINAL_DRIFT * np.abs(response).max()
    return 2 * int(np.flatnonzero(is_moving).max(initial=0)) + _MIN_HORIZON


@functools.partial(jax.jit, static_argnums=5)
def _roll_out_steps(
    ensemble: Ensemble,
    transitions: sequences.Transitions,
    rows: jax.Array,
    multipliers: jax.Array,
    offsets: jax.Array,
    entries: tuple[int, ...],
) -> tuple[jax.Array, jax.Array]:
    """Returns the next states' entries and their distances, with (members, times) in front."""
    task, repetitions = ensemble.model.task, (1, 2 * len(offsets))
    table, indices = rollouts.tabulate_residuals(ensemble, transitions, rows)
    rows, indices = (jnp.tile(array, repetitions) for array in (rows, indices))
    multipliers, offsets = (array.reshape(-1, task.action_size) for array in (multipliers, offsets))

    def choose_actions(_: sequences.History, step_rows: jax.Array) -> tuple[jax.Array, Any]:
        actions = transitions.action[step_rows] * multipliers + offsets
        return jnp.broadcast_to(actions, (ensemble.member_count, *actions.shape)), ()

    state = rollouts.start_rollouts(transitions, rows[0], ensemble.member_count, task.history)
    next_entries = tuple(entry - task.state_size for entry in entries)
    _, trajectory = rollouts.roll_out(
        ensemble, transitions, choose_actions, rows, state, (table, indices), next_entries
    )
    return trajectory.steps, trajectory.distance
