"""Sizes the signals of a plant test from the recorded data."""

from typing import Any

import numpy as np

# An offset's amplitude is the larger of these fractions of a command's deviation and of its range.
_AMPLITUDE_STD_FRACTION, _AMPLITUDE_RANGE_FRACTION = 0.5, 0.05
_RATE_FRACTION = 0.5  # Of the rate limit. The remainder is left to the controller.
_TARGET_EXCITATION = 0.2  # The one-step innovation, in standard deviations of the command.
_OFFSET_HOLDS, _OVERRIDE_HOLDS, _SET_POINT_HOLDS = (2, 16), (1, 30), (30, 120)  # In steps.
_MAX_LAG = 64


def create_offset_signal(
    values: np.ndarray, continues: np.ndarray, low: float, high: float, rate_limit: float
) -> dict[str, Any] | None:
    """Returns the size and timing of a random binary offset, or None if there is no room for one.

    Args:
        values: The actuator's logged commands, (rows,).
        continues: Whether each row is followed by the next step of its episode, (rows,).
        low: The command's lower bound.
        high: Its upper bound.
        rate_limit: Its largest change in one step, or 0 if it has never changed.
    """
    if not high > low:
        return None
    std, rate_limit = float(values.std()), min(rate_limit or np.inf, high - low)
    amplitude = max(_AMPLITUDE_STD_FRACTION * std, _AMPLITUDE_RANGE_FRACTION * (high - low))
    change = min(2 * amplitude, _RATE_FRACTION * rate_limit)
    # Only a switch is unpredictable, so small changes must switch often to count as excitation.
    max_hold = (change / (_TARGET_EXCITATION * std)) ** 2 if std else np.inf
    hold = np.clip(min(_measure_correlation_time(values, continues) / 2, max_hold), *_OFFSET_HOLDS)
    return {
        "type": "offset",
        "amplitude": _round_down(min(amplitude, change * hold)),
        "change": _round_down(change),
        "hold_steps": round(hold),
        "low": low,
        "high": high,
        "rate_limit": rate_limit,
    }


def create_set_point_signal(
    values: np.ndarray, continues: np.ndarray, settling_steps: float
) -> dict[str, Any] | None:
    """Returns the size and timing of set-point steps, or None if the set point has never moved.

    Args:
        values: The logged set points, (rows,).
        continues: As for `create_offset_signal`, (rows,).
        settling_steps: The time that the loop takes to respond.
    """
    if not (largest_move := float(np.abs(np.diff(values))[continues[:-1]].max(initial=0))):
        return None
    return {
        "type": "set_point",
        "hold_steps": round(np.clip(settling_steps, *_SET_POINT_HOLDS)),
        "low": float(values.min()),
        "high": float(values.max()),
        "rate_limit": largest_move,
    }


def create_override_signal(
    indices: np.ndarray, continues: np.ndarray, labels: list[str]
) -> dict[str, Any] | None:
    """Returns the timing of random overrides of a discrete actuator, or None if it never switched.

    Args:
        indices: The index of each logged label, (rows,).
        continues: As for `create_offset_signal`, (rows,).
        labels: All labels. Only the logged ones are used.
    """
    if len(logged := np.unique(indices)) < 2:
        return None
    ends = np.flatnonzero(np.append((np.diff(indices) != 0) | ~continues[:-1], True))
    hold = np.clip(np.quantile(np.diff(ends, prepend=-1), 0.25), *_OVERRIDE_HOLDS)
    return {"type": "override", "hold_steps": round(hold), "labels": [labels[i] for i in logged]}


def estimate_settling_steps(commands: np.ndarray, continues: np.ndarray) -> float:
    """Returns twice the correlation time of the slowest command, which needs no plant model.

    Args:
        commands: The logged commands, (rows, actuators).
        continues: As for `create_offset_signal`, (rows,).
    """
    return 2 * max(_measure_correlation_time(values, continues) for values in commands.T)


def _measure_correlation_time(values: np.ndarray, continues: np.ndarray) -> int:
    """Returns the first lag at which the autocorrelation within episodes is below 1/e."""
    episode_ids, variance = np.cumsum(np.append(False, ~continues[:-1])), values.var()
    for lag in range(1, _MAX_LAG):
        changes = (values[lag:] - values[:-lag])[episode_ids[lag:] == episode_ids[:-lag]]
        if not changes.size or np.mean(changes**2) > 2 * variance * (1 - 1 / np.e):
            return lag
    return _MAX_LAG


def _round_down(value: float) -> float:
    """Rounds a positive number down to two significant digits."""
    unit = 10.0 ** (np.floor(np.log10(value)) - 1)
    return float(f"{np.floor(value / unit + 1e-6) * unit:.2g}")
