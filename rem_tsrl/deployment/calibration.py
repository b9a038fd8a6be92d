"""Calibrates a monitor on the residuals that an ensemble's members have on their held-out rows."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from rem_tsrl.deployment import monitor_files
from rem_tsrl.deployment.monitor import (
    TESTS,
    Calibration,
    Comparison,
    Monitor,
    Statistics,
    compare_step,
    update_statistics,
)
from rem_tsrl.dynamics import AnalyzedDataset, Ensemble, Transitions, ridge, surrogate
from rem_tsrl.dynamics import transitions as sequences
from rem_tsrl.storage.workdir import Workdir

_FALSE_ALARM_RATE = 1e-7  # For each test, entry and step, if the plant is run as it was logged.
# The dataset cannot show how the model errs under another policy, so no threshold is below these.
_MIN_THRESHOLDS = {"prediction_error": 2.4, "gain_high": 12.0, "gain_low": 12.0, "stuck": 8.0}
_NEGLIGIBLE_CHANGE = 0.1  # In standard deviations of a change.
_MIN_RESOLUTION = 2e-6  # Above the rounding of a normalized float32 reading.
_RESTART_MARGIN = 2.0
_SCALE_QUANTILE, _NORMAL_QUANTILE = 0.95, 1.96  # Of the absolute errors.
_MAX_ROWS_PER_BLOCK, _ROWS_PER_RESTART_LENGTH, _CHUNK_ROWS = 400, 128, 1024
_EXCEEDANCE_COUNT = 8
_UNREACHABLE_THRESHOLD = 2.0**20


def store_monitor(
    workdir: Workdir, seeds: Sequence[int], dataset: AnalyzedDataset, ensemble: Ensemble
) -> None:
    """Calibrates a monitor and writes it to a work directory.

    It writes none if the model predicts no numeric column, or needs one that the policies ignore.

    Args:
        workdir: The run's work directory.
        seeds: The seeds whose policies were evaluated in `ensemble`.
        dataset: The dataset that the ensemble was fitted to, in the run's units.
        ensemble: The validated ensemble, with all its members.
    """
    if not dataset.transitions.has_successor.any():  # A bandit has no plant to monitor.
        return
    if seeds and dataset.task.state_columns == workdir.read_run_config().task.state_columns:
        monitor = calibrate_monitor(dataset, ensemble)
        for seed in seeds if monitor.calibration.is_predicted.any() else ():
            monitor_files.write_monitor(workdir, seed, monitor)


def calibrate_monitor(dataset: AnalyzedDataset, ensemble: Ensemble) -> Monitor:
    """Returns the monitor of a fitted ensemble.

    A model that `monitor_files.MODELS` lacks is replaced by its linear approximation, because
    loading a policy imports no code.

    Args:
        dataset: The dataset that the ensemble was fitted to.
        ensemble: The ensemble.
    """
    transitions, task, scope = dataset.transitions, dataset.task, jax.device_get(ensemble.scope)
    device_transitions = jax.device_put(transitions)
    if type(ensemble.model) not in monitor_files.MODELS.values():
        ensemble = surrogate.fit_surrogate(ensemble, device_transitions)
    changes = np.abs(transitions.next_state - transitions.state)
    change_std = np.std(transitions.next_state - transitions.state, axis=0)
    is_sensor = np.equal(task.observation_levels, 0)[list(task.state_columns)] & (change_std > 0)
    is_predicted = is_sensor & (scope.endogenous.min(axis=0) > 0)
    calibration = Calibration(is_predicted, transitions.action.mean(axis=0))
    monitor = Monitor(jax.device_put(ensemble), calibration)

    rows, member_weights = _select_held_out_rows(transitions, scope.block_weights)
    past_step_counts = np.full(len(rows), task.history - 1)
    held_out = _compare_rows(monitor, device_transitions, rows, past_step_counts, member_weights)
    errors = np.abs(held_out.residual)
    relative_errors = errors / np.maximum(held_out.error_scale, 1e-12)
    resolution = np.where(changes > _MIN_RESOLUTION, changes, changes.max()).min(axis=0)
    resolution = np.maximum(resolution, _MIN_RESOLUTION)
    # Where members disagree as much as they err, the error is theirs and not the plant's noise.
    plant_noise = np.maximum(np.median(errors, axis=0) - 2 * np.median(held_out.spread, axis=0), 0)
    noise = np.where(is_predicted, plant_noise, np.median(changes, axis=0))
    calibration = calibration._replace(
        error_factor=np.quantile(relative_errors, _SCALE_QUANTILE, axis=0) / _NORMAL_QUANTILE,
        min_error=np.maximum(_NEGLIGIBLE_CHANGE * change_std, resolution / math.sqrt(12)),
        restart_error=_measure_restart_errors(monitor, device_transitions, rows, member_weights),
        resolution=resolution,
        min_movement=np.maximum(_NEGLIGIBLE_CHANGE * change_std, resolution),
        noise=noise * (is_sensor & ~dataset.structure.instruments),
        # Another policy may saturate an output at a limit that the dataset never reached.
        moving_range=np.where(is_predicted, scope.state_range, scope.limits),
        thresholds=np.full((len(TESTS), task.state_size), _UNREACHABLE_THRESHOLD),
    )
    calibration = ridge.cast_float32(calibration)._replace(is_predicted=is_predicted)
    sums = _UNREACHABLE_THRESHOLD * np.asarray(_accumulate_evidence(calibration, held_out))
    thresholds = np.maximum(estimate_thresholds(sums), [[_MIN_THRESHOLDS[test]] for test in TESTS])
    calibration = calibration._replace(thresholds=thresholds.astype(np.float32))
    return jax.device_get(monitor._replace(calibration=calibration))


def estimate_thresholds(sums: np.ndarray) -> np.ndarray:
    """Estimates the level that each cumulative sum exceeds at `_FALSE_ALARM_RATE`.

    This is the peaks-over-threshold method, with an exponential tail for the maxima of blocks.

    Args:
        sums: The sums at each held-out step, (steps, ...).

    Returns:
        The levels, (...).
    """
    blocks = np.array_split(sums, min(sequences.BLOCK_COUNT, len(sums)))
    maxima = np.sort([block.max(axis=0) for block in blocks], axis=0)[-_EXCEEDANCE_COUNT - 1 :]
    mean_excess = (maxima - maxima[0]).sum(axis=0) / _EXCEEDANCE_COUNT
    return maxima[0] + mean_excess * math.log(_EXCEEDANCE_COUNT / len(sums) / _FALSE_ALARM_RATE)


def _select_held_out_rows(transitions: Transitions, block_weights: Any) -> tuple[Any, Any]:
    """Returns runs of consecutive rows, and the weights of the members that held out each row."""
    rows = np.flatnonzero(transitions.has_successor)
    blocks = sequences.get_block_indices(transitions, rows)
    is_held_out = (block_weights == 0) | (block_weights != 0).all()  # A model may hold out nothing.
    offsets = np.arange(len(rows)) - np.searchsorted(blocks, blocks)
    is_selected = is_held_out.any(axis=0)[blocks] & (offsets < _MAX_ROWS_PER_BLOCK)
    weights = is_held_out.T[blocks[is_selected]]
    return rows[is_selected], (weights / weights.sum(axis=1, keepdims=True)).astype(np.float32)


def _measure_restart_errors(
    monitor: Monitor, transitions: Transitions, rows: np.ndarray, member_weights: np.ndarray
) -> np.ndarray:
    """Returns how much a prediction changes when a history is cut short, (history, state_size).

    A monitor starts on a running plant, whose recent past the dataset's first steps do not share.
    """
    history = monitor.task.history
    indices = np.tile(sequences.space_rows_evenly(len(rows), _ROWS_PER_RESTART_LENGTH), history)
    past_step_counts = np.arange(history).repeat(len(indices) // history)
    comparisons = _compare_rows(
        monitor, transitions, rows[indices], past_step_counts, member_weights[indices]
    )
    residuals = comparisons.residual.reshape(history, len(indices) // history, -1)
    return _RESTART_MARGIN * np.sqrt(np.square(residuals - residuals[-1]).mean(axis=1))


def _compare_rows(monitor: Monitor, transitions: Transitions, *arrays: np.ndarray) -> Comparison:
    """Calls `_compare_chunk` on chunks of one size, so that it compiles once."""
    row_count = len(arrays[0])
    indices = np.resize(np.arange(row_count), (math.ceil(row_count / _CHUNK_ROWS), _CHUNK_ROWS))
    chunks = [_compare_chunk(monitor, transitions, *(a[i] for a in arrays)) for i in indices]
    return jax.tree.map(lambda *values: np.concatenate(values)[:row_count], *chunks)


@jax.jit
@jax.default_matmul_precision("highest")
def _compare_chunk(
    monitor: Monitor, transitions: Transitions, rows: Any, past_step_counts: Any, weights: Any
) -> Comparison:
    length = monitor.task.history

    def compare_row(row: Any, past_step_count: Any, member_weights: Any) -> Comparison:
        history = sequences.gather_histories(transitions, row, length)
        is_known = jnp.arange(length - 1, 0, -1) <= past_step_count
        history = history._replace(mask=history.mask * is_known)
        action, state = transitions.action[row], transitions.next_state[row]
        return compare_step(monitor, history, action, state, member_weights)

    return jax.vmap(compare_row)(rows, past_step_counts, weights)


@jax.jit
def _accumulate_evidence(calibration: Calibration, comparisons: Comparison) -> jax.Array:
    """Returns `Statistics.sums` after each step, (steps, tests, state_size)."""

    def add_step(statistics: Statistics, comparison: Comparison) -> tuple[Statistics, Any]:
        statistics = update_statistics(calibration, statistics, comparison)
        return statistics, statistics.sums

    sums = jnp.zeros_like(calibration.thresholds)
    return jax.lax.scan(add_step, Statistics(sums, sums[:2]), comparisons)[1]
