"""Minimum on and off times of actions, which the guards and model rollouts both enforce.

Each label of a discrete column is a mode. A continuous column has two: off, at its lower bound,
and on. A column may leave a mode only after it has been in it for that mode's minimum time.
"""

import dataclasses
import math
from typing import Any

import jax.numpy as jnp
import numpy as np

from rem_tsrl import errors, specs
from rem_tsrl.data.tables import resampling

MAX_STEPS = 256  # The policy's memory holds this many past steps.
_OFF_LABELS = ("off", "false", "no", "stop", "0", "0.0")
_MAX_OFF_ACTION = -0.98  # Within 1% of the range, since a network seldom reaches its bound exactly.


def resolve_dwell_times(
    task: specs.Task,
    min_on_times: tuple[str, ...],
    min_off_times: tuple[str, ...],
    sample_period: float,
) -> specs.Task:
    """Returns the task with the minimum times that the user gave.

    Args:
        task: The task.
        min_on_times: Entries "COLUMN=TIME", with a number of steps or a duration such as 30m.
        min_off_times: Likewise.
        sample_period: The seconds between the dataset's rows, or 0 if they have no dates.
    """
    if not (min_on_times or min_off_times):
        return task
    if task.stacked:
        raise errors.InputError(
            "min_on_time and min_off_time need past actions, and a frame stack keeps none."
        )
    names = specs.get_column_names(task.actions)
    return dataclasses.replace(
        task,
        min_on_steps=_parse_step_counts("min_on_time", min_on_times, names, sample_period),
        min_off_steps=_parse_step_counts("min_off_time", min_off_times, names, sample_period),
    )


def find_early_switches(task: specs.Task, past_actions: Any, mask: Any, action: Any) -> Any:
    """Returns which action columns would leave their mode too early, (action_columns,).

    A mode is taken to have begun at the first known step.

    Args:
        task: A task with minimum times.
        past_actions: At least `task.memory_length` encoded actions, oldest first.
        mask: 1 for each of them that is known, (steps,).
        action: The requested encoded action, (action_size,).
    """
    entry_columns, columns = list_entry_columns(task), np.arange(len(task.action_levels))
    label_indices = [index for count in task.action_levels for index in range(count)]
    # An entry counts if it is a continuous one that is on, or the label that is taken.
    mode_values = np.r_[np.ones(task.continuous_size), label_indices]
    matrix = (mode_values[:, None] * (entry_columns[:, None] == columns[None])).astype(np.float32)
    limits = np.array([_MAX_OFF_ACTION] * task.continuous_size + [0.5] * len(label_indices))
    is_active = jnp.concatenate([past_actions, action[None]]) > limits[None]
    modes = jnp.matmul(is_active.astype(jnp.float32), matrix, precision="highest")
    past, last, requested = modes[:-1], modes[-2:-1], modes[-1:]
    off_modes = np.array([list(map(_find_off_mode, specs.list_column_parts(task.actions)))])
    required = jnp.where(
        last == off_modes, np.array([task.min_off_steps]), np.array([task.min_on_steps])
    )
    is_recent = np.arange(len(past), 0, -1, dtype=np.int32)[:, None] <= required
    has_other_mode = (past != last) | (mask[:, None] == 0)
    return (is_recent & has_other_mode & (requested != last)).any(axis=0)


def enforce_dwell_times(task: specs.Task, past_actions: Any, mask: Any, action: Any) -> Any:
    """Returns an encoded action, (action_size,), that repeats each column which may not switch.

    Args:
        task: The policy's task.
        past_actions: As for `find_early_switches`. The last one must be known.
        mask: As for `find_early_switches`.
        action: The requested encoded action, (action_size,).
    """
    if not task.min_on_steps:
        return action
    is_early = find_early_switches(task, past_actions, mask, action)
    return jnp.where(is_early[list_entry_columns(task)], past_actions[-1], action)


def list_entry_columns(task: specs.Task) -> np.ndarray:
    """Returns the action column of each entry of an encoded action, (action_size,).

    Args:
        task: The task.
    """
    levels = np.array(task.action_levels)
    return np.r_[np.flatnonzero(levels == 0), np.arange(len(levels)).repeat(levels)]


def _find_off_mode(part: specs.Part) -> int:
    """Returns the index of the label that means off, or else 0."""
    labels = [str(label).casefold() for label in part.labels]
    return next((labels.index(label) for label in _OFF_LABELS if label in labels), 0)


def _parse_step_counts(
    flag: str, entries: tuple[str, ...], names: list[str], sample_period: float
) -> tuple[int, ...]:
    """Returns the steps for each of `names`, with durations rounded up."""
    step_counts = [0] * len(names)
    for entry in entries:
        name, _, time = entry.rpartition("=")
        try:
            number, unit = resampling.parse_interval(time if name else "")
        except errors.InputError:
            raise errors.InputError(
                f"{flag} takes COLUMN=TIME, with a number of steps above 0 or a duration such as "
                f"30m, not {entry!r}."
            ) from None
        if unit and not sample_period:
            raise errors.InputError(
                f"{flag} has the duration {time}, but the dataset has no dates. Give it in steps."
            )
        if unit:
            number = resampling.resolve_interval(time, is_dated=True) / sample_period
        if (step_count := math.ceil(number - resampling.TOLERANCE)) > MAX_STEPS:
            raise errors.InputError(
                f"{flag} {entry} is {step_count} steps, and the limit is {MAX_STEPS}."
            )
        step_counts[specs.find_column_index(name.strip(), names)] = step_count
    return tuple(step_counts)
