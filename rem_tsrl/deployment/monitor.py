"""The monitor: sequential tests of one episode's readings against a dynamics model's predictions.

Each test keeps a cumulative sum (CUSUM) for each state entry, as a fraction of its threshold. Once
one reaches 1, all of them stop changing, so the alarm holds and names its first cause. States are
normalized, actions are encoded, and every operation can be exported to ONNX.
"""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from rem_tsrl import specs
from rem_tsrl.checkpoint_keys import declare_keys
from rem_tsrl.dynamics.ensemble import Ensemble
from rem_tsrl.dynamics.transitions import History

TESTS = ("prediction_error", "gain_high", "gain_low", "stuck")

_SPREAD_WEIGHT = 3.0  # Members share part of their error, so their spread understates it.
_EFFECT_TOLERANCE = 0.2  # The error of a healthy model, as a fraction of the actions' effect.
_MAX_NORMAL_ERROR = 2.5  # Errors of more than this many scales add to `prediction_error`.
_MIN_ERROR_EVIDENCE = -0.4  # A small error may be chance, so it cancels only part of a large one.
_MAX_STEP_FRACTION = 0.75  # Of a threshold, so that one jump of a disturbance is no alarm.
# A model that is wrong from the start should cause an alarm at once, so errors then weigh more.
# This is the fast initial response of control charts. It risks one false alarm for each episode.
_STARTUP_STEPS, _STARTUP_WEIGHT = 8, 2.0
_AVERAGING_RATE = 0.05
_MAX_GAIN_EVIDENCE, _GAIN_ALLOWANCE = 2.0, 0.05  # Log-likelihood ratios for one step.
_STUCK_ALLOWANCE = 0.25  # The square of the expected movement below which a repeat is normal.
_MAX_ACTION = 1.1  # The model is not validated for commands beyond their range.
_MAX_MEMORY_VALUE = 1000.0


@declare_keys(
    is_predicted="is_predicted",
    mean_action="mean_action",
    error_factor="error_factor",
    min_error="min_error",
    restart_error="restart_error",
    resolution="resolution",
    min_movement="min_movement",
    noise="noise",
    moving_range="moving_range",
    thresholds="thresholds",
)
class Calibration(NamedTuple):
    """What is normal for each state entry. Arrays are (state_size,) unless stated otherwise.

    Attributes:
        is_predicted: Whether the entry is numeric and all members predict it.
        mean_action: The dataset's mean action, (action_size,), from which effects are measured.
        error_factor: Converts `Prediction.error_scale` to a standard deviation of held-out errors.
        min_error: The least standard deviation that is assumed of an error.
        restart_error: The further one with only 0, 1, ... past steps, (history, state_size).
        resolution: The smallest change of its readings.
        min_movement: The expected change at which its reading can hardly repeat.
        noise: Its typical change that no input explains.
        moving_range: The bounds at or beyond which it may be saturated, (2, state_size).
        thresholds: The threshold of each of `TESTS`, (tests, state_size).
    """

    is_predicted: Any
    mean_action: Any
    error_factor: Any = None
    min_error: Any = None
    restart_error: Any = None
    resolution: Any = None
    min_movement: Any = None
    noise: Any = None
    moving_range: Any = None
    thresholds: Any = None


@declare_keys(ensemble="ensemble", calibration="calibration")
class Monitor(NamedTuple):
    """A calibrated monitor as a pytree.

    Attributes:
        ensemble: The members of a built-in dynamics model, or of a `LinearSurrogate`.
        calibration: What is normal for each entry.
    """

    ensemble: Ensemble
    calibration: Calibration

    @property
    def task(self) -> specs.Task:
        """The policy's task, with the history that the model sees."""
        return self.ensemble.model.task

    @property
    def state_shapes(self) -> list[tuple[int, ...]]:
        """The shapes of `Statistics`, and of the recent states, actions and flags."""
        task = self.task
        size, length = task.state_size, task.history
        window = [(length, size), (length - 1, task.action_size), (length,)]
        return [(len(TESTS), size), (2, size), (), *window]

    @property
    def state_size(self) -> int:
        """The number of entries that it keeps in an episode's memory."""
        return sum(map(math.prod, self.state_shapes))


class Comparison(NamedTuple):
    """One step beside its prediction. Arrays are (state_size,) unless stated otherwise.

    Attributes:
        state: The new state.
        change: Its difference from the previous one.
        residual: Its difference from the prediction.
        effect: How much of the prediction is due to the actions' distance from their mean.
        error_scale: The members' mean `Prediction.error_scale`.
        spread: The standard deviation of their predictions.
        past_step_count: The number of valid steps before the previous one, a scalar.
        is_usable: Whether the step counts, a scalar.
    """

    state: Any
    change: Any
    residual: Any
    effect: Any
    error_scale: Any
    spread: Any
    past_step_count: Any
    is_usable: Any


class Statistics(NamedTuple):
    """The state of the tests.

    Attributes:
        sums: Each test's cumulative sum over its threshold, (tests, state_size).
        averages: The moving averages of the residual and of the effect, (2, state_size).
        step_count: The number of usable steps so far, up to the length of the startup.
    """

    sums: Any
    averages: Any
    step_count: Any = float(_STARTUP_STEPS)


def compare_step(
    monitor: Monitor, history: History, action: Any, state: Any, member_weights: Any = None
) -> Comparison:
    """Compares one step with the members' predictions.

    Args:
        monitor: The monitor.
        history: The steps up to the previous state.
        action: The action that was applied there, (action_size,).
        state: The state that followed, (state_size,).
        member_weights: The members' weights in the residual, (members,). By default they are equal.

    Returns:
        The comparison.
    """
    ensemble, calibration = monitor
    actions = jnp.concatenate([history.actions, action[None]])

    def predict_state(actions: Any, member: Any) -> tuple[Any, Any]:
        inputs = history._replace(actions=actions[:-1])
        prediction = ensemble.model.predict(member, inputs, actions[-1])
        scale = jnp.broadcast_to(prediction.error_scale, state.shape)
        return jnp.clip(prediction.next_state, *ensemble.scope.limits), scale

    alternatives = jnp.stack([actions, jnp.broadcast_to(calibration.mean_action, actions.shape)])
    predict_all = jax.vmap(jax.vmap(predict_state, (None, 0)), (0, None))
    (predicted, references), (error_scales, _) = predict_all(alternatives, ensemble.members)
    mean = predicted.mean(axis=0)
    return Comparison(
        state=state,
        change=state - history.states[-1],
        residual=state - (mean if member_weights is None else member_weights @ predicted),
        effect=mean - references.mean(axis=0),
        error_scale=error_scales.mean(axis=0),
        spread=jnp.sqrt(jnp.square(predicted - mean[None]).mean(axis=0)),
        past_step_count=history.mask.sum(),
        is_usable=(jnp.abs(actions) * jnp.append(history.mask, 1)[:, None] <= _MAX_ACTION).all(),
    )


def update_statistics(
    calibration: Calibration, statistics: Statistics, comparison: Comparison
) -> Statistics:
    """Adds one step's evidence to the tests.

    Args:
        calibration: The calibration.
        statistics: The state of the tests.
        comparison: The step.

    Returns:
        The new state, or `statistics` if the step is not usable or an alarm holds.
    """
    step_counts = np.arange(len(calibration.restart_error), dtype=np.float32)
    is_selected = (step_counts == comparison.past_step_count)[:, None]
    restart_error = jnp.where(is_selected, calibration.restart_error, 0).sum(axis=0)
    model_error = _SPREAD_WEIGHT * comparison.spread + restart_error
    # A model's slowly varying bias is no evidence about its gain, so the averages are removed.
    deviations = jnp.stack([comparison.residual, comparison.effect]) - statistics.averages
    residual, effect = deviations
    scales = calibration.error_factor * comparison.error_scale, calibration.min_error, model_error
    variance = sum(map(jnp.square, (*scales, _EFFECT_TOLERANCE * effect)))
    # The logarithm turns the heavy tail of the errors into an exponential one.
    error_ratio = jnp.abs(comparison.residual) / (_MAX_NORMAL_ERROR * jnp.sqrt(variance))
    error_evidence = jnp.log(jnp.maximum(error_ratio, math.exp(_MIN_ERROR_EVIDENCE)))
    # These are the log-likelihood ratios of twice the modelled effect, and of none.
    gain_ratios = jnp.stack([residual - effect / 2, -residual - effect / 2])
    gain_ratios *= (effect / variance)[None]
    gain_evidence = jnp.clip(gain_ratios, -_MAX_GAIN_EVIDENCE, _MAX_GAIN_EVIDENCE) - _GAIN_ALLOWANCE
    evidence = jnp.concatenate([error_evidence[None], gain_evidence])
    evidence = jnp.where(calibration.is_predicted[None], evidence, 0)
    is_repeat, stuck_evidence = _measure_repeats(calibration, comparison, model_error)
    increments = jnp.concatenate([evidence, stuck_evidence[None]]) / calibration.thresholds
    startup_weights = np.array([_STARTUP_WEIGHT, 1, 1, 1], np.float32)[:, None]
    weights = jnp.where(statistics.step_count < _STARTUP_STEPS, startup_weights, 1)
    sums = jnp.clip(statistics.sums + weights * jnp.minimum(increments, _MAX_STEP_FRACTION), 0, 1)
    sums = jnp.concatenate([sums[:-1], jnp.where(is_repeat[None], sums[-1:], 0)])
    # An outlier or an uncertain prediction must not bias the later steps.
    max_residual = _MAX_NORMAL_ERROR * jnp.sqrt(variance) + jnp.abs(effect)
    deviations = jnp.stack([jnp.clip(residual, -max_residual, max_residual), effect])
    rates = _AVERAGING_RATE * (1 - jnp.square(restart_error) / variance)
    step_count = jnp.minimum(statistics.step_count + 1, _STARTUP_STEPS)
    updated = Statistics(sums, statistics.averages + rates[None] * deviations, step_count)
    is_active = comparison.is_usable & ~has_alarm(statistics.sums)
    return jax.tree.map(lambda new, old: jnp.where(is_active, new, old), updated, statistics)


def has_alarm(sums: Any) -> Any:
    """Returns whether any test has reached its threshold.

    Args:
        sums: `Statistics.sums`.
    """
    return (sums >= 1).any()


def step_monitor(
    monitor: Monitor, memory: Any, action: Any, state: Any, is_valid: Any
) -> tuple[Any, Any]:
    """Tests one episode's new state.

    After an invalid reading, command or memory entry, the history restarts and the sums stay.

    Args:
        monitor: The monitor.
        memory: Its part of the episode's memory, (monitor.state_size,), which is zero at first.
        action: The finite action that was applied at the previous step, (action_size,).
        state: The finite new state, (state_size,).
        is_valid: Whether the guards accepted both.

    Returns:
        The next memory, and whether the memory was valid and no alarm holds.
    """
    (*previous, states, actions, flags), is_memory_valid = _guard_memory(monitor, memory)
    flags = jnp.where(is_valid & is_memory_valid, flags, 0)
    comparison = compare_step(monitor, History(states, actions, flags[:-1]), action, state)
    comparison = comparison._replace(is_usable=comparison.is_usable & (flags[-1] > 0))
    statistics = update_statistics(monitor.calibration, Statistics(*previous), comparison)
    pairs = (states, state), (actions, action), (flags, is_valid.astype(jnp.float32))
    window = [jnp.concatenate([past, latest[None]])[1:] for past, latest in pairs]
    memory = jnp.concatenate([array.reshape(-1) for array in (*statistics, *window)])
    memory = jnp.clip(memory, -_MAX_MEMORY_VALUE, _MAX_MEMORY_VALUE)
    return memory, is_memory_valid & ~has_alarm(statistics.sums)


def _measure_repeats(
    calibration: Calibration, comparison: Comparison, model_error: Any
) -> tuple[Any, Any]:
    """Returns which readings repeat without being saturated, and how unexpected a repeat is."""
    tolerance, (low, high) = calibration.resolution / 2, calibration.moving_range
    is_inside = (comparison.state > low + tolerance) & (comparison.state < high - tolerance)
    predicted_change = jnp.abs(comparison.change - comparison.residual) - model_error
    predicted_change = jnp.where(calibration.is_predicted, jnp.maximum(predicted_change, 0), 0)
    movement = jnp.square(predicted_change) + jnp.square(calibration.noise)
    evidence = jnp.minimum(movement / jnp.square(calibration.min_movement), 1) - _STUCK_ALLOWANCE
    return is_inside & (jnp.abs(comparison.change) < tolerance), evidence


def _guard_memory(monitor: Monitor, memory: Any) -> tuple[list[Any], Any]:
    """Returns the memory's arrays with zeros for invalid entries, and whether there were none."""
    shapes = monitor.state_shapes
    offsets = np.cumsum([math.prod(shape) for shape in shapes[:-1]])
    indices = np.arange(monitor.state_size)
    is_valid = jnp.abs(memory) <= _MAX_MEMORY_VALUE
    is_valid &= (indices >= offsets[0]) | ((memory >= 0) & (memory <= 1))
    is_valid &= (indices < offsets[-1]) | (memory == 0) | (memory == 1)
    segments = jnp.split(jnp.where(is_valid, memory, 0), offsets)
    return list(map(jnp.reshape, segments, shapes)), is_valid.all()
