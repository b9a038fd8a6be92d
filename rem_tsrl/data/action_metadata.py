"""Validates the optional fields about a discrete action: its propensity, and the action mask.

In an array with a column for each action, column i belongs to the action whose value is i or, if
the source has exactly as many labels as there are columns, to its i-th label.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np

from rem_tsrl import errors, specs
from rem_tsrl.data import parts
from rem_tsrl.data.episode import Episode

_MAX_PROBABILITY = 1 + 1e-5  # A float32 softmax may exceed 1 by rounding.

FormatRow = Callable[[int], str]  # It returns the location of a row, for error messages.


def find_action_columns(task: specs.Task, column_count: int, flag: str) -> np.ndarray:
    """Returns each stored action index's column in an array of all actions, shape (labels,).

    Args:
        task: The task. Its labels may be absent, if they are still to be counted.
        column_count: The width of the array.
        flag: The name of the option in errors.
    """
    check_discrete(task, flag)
    labels = task.actions[0].labels
    if len(labels) in (0, column_count):
        return np.arange(column_count)
    if not all(isinstance(label, int) and 0 <= label < column_count for label in labels):
        raise errors.InputError(
            f"--{flag} has {column_count} columns, but the actions are {specs.format_list(labels)}"
        )
    return np.array(labels, int)


def enable_action_masks(task: specs.Task, column_count: int) -> specs.Task:
    """Returns the task with `has_action_masks`, and with one label for each column of the masks.

    Args:
        task: The task.
        column_count: The width of the masks.
    """
    find_action_columns(task, column_count, "action_mask_key")
    (part,) = task.actions
    if len(part.labels) != column_count:
        part = parts.create_labelled_part(part.name, range(column_count), part.shape)
        part = part._replace(kind="label")
    return dataclasses.replace(task, actions=(part,), has_action_masks=True)


def convert_propensities(
    task: specs.Task, values: Any, actions: np.ndarray, usable: np.ndarray, format_row: FormatRow
) -> np.ndarray:
    """Returns the behavior policy's probability of each logged action, as (N,) float32.

    Args:
        task: The task.
        values: Those probabilities, shape (N,), or those of every action, shape (N, actions).
        actions: The stored actions, shape (N,).
        usable: Whether each step is trained on, shape (N,). The others are not validated.
        format_row: Returns a row's location.
    """
    check_discrete(task, "propensity_key")
    matrix = _convert_matrix(values, "propensity_key")
    if matrix.shape[1] > 1:
        matrix = matrix[:, find_action_columns(task, matrix.shape[1], "propensity_key")]
        matrix = _select_logged(matrix, actions, usable, format_row, "propensity_key")
    propensities = matrix.reshape(-1).astype(np.float32)
    is_valid = (propensities > 0) & (propensities <= _MAX_PROBABILITY)
    for row in np.flatnonzero(usable & ~is_valid)[:1].tolist():
        raise errors.InputError(
            f"--propensity_key must be a probability above 0 and at most 1, but the logged action "
            f"in {format_row(row)} has {propensities[row]:g}"
        )
    return np.minimum(propensities, 1)


def convert_action_masks(values: Any, format_row: FormatRow) -> np.ndarray:
    """Returns (N, actions) booleans. A row with a missing value allows no action.

    Args:
        values: Shape (N, actions), with 1 for an allowed action, 0 for any other, or NaN.
        format_row: Returns a row's location.
    """
    matrix = _convert_matrix(values, "action_mask_key")
    is_missing = np.isnan(matrix)
    for row, column in np.argwhere((matrix != 0) & (matrix != 1) & ~is_missing)[:1].tolist():
        raise errors.InputError(
            f"--action_mask_key must be 1 for an allowed action and 0 for any other, but "
            f"{format_row(row)} has {matrix[row, column]:g}"
        )
    return (matrix == 1) & ~is_missing.any(axis=1, keepdims=True)


def check_actions_allowed(
    masks: np.ndarray, actions: np.ndarray, usable: np.ndarray, format_row: FormatRow
) -> None:
    """Raises `InputError` if a usable step takes an action that its mask does not allow.

    Args:
        masks: Shape (N, actions).
        actions: The stored actions, shape (N,).
        usable: Whether each step is trained on, shape (N,).
        format_row: Returns a row's location.
    """
    is_allowed = _select_logged(masks, actions, usable, format_row, "action_mask_key")
    for row in np.flatnonzero(usable & ~is_allowed)[:1].tolist():
        raise errors.InputError(
            f"--action_mask_key does not allow the action that {format_row(row)} takes. A mask "
            "belongs to the observation in its row, and has 1 for each allowed action"
        )


def attach_metadata(
    episode: Episode, task: specs.Task, propensities: Any, action_masks: Any
) -> Episode:
    """Returns an episode of T steps with validated `propensities` and `action_masks`.

    A step that is not terminal becomes unusable if its successor has no mask with an allowed
    action, because its target is then unknown.

    Args:
        episode: The episode.
        task: Its task.
        propensities: At least T rows, as `convert_propensities` takes them, or None.
        action_masks: At least T rows, one for each observation, or None.
    """
    step_count, format_row = len(episode), "step {}".format
    for flag, values in [("propensity_key", propensities), ("action_mask_key", action_masks)]:
        if values is not None and len(values) < step_count:
            raise errors.InputError(f"--{flag} has {len(values)} rows for {step_count} steps")
    steps = episode.actions, episode.usable, format_row
    if propensities is not None:
        propensities = convert_propensities(task, propensities[:step_count], *steps)
        episode = dataclasses.replace(episode, propensities=propensities)
    if action_masks is None:
        return episode
    masks = convert_action_masks(action_masks[: step_count + 1], format_row)
    masks = np.pad(masks, [(0, step_count + 1 - len(masks)), (0, 0)])
    check_actions_allowed(masks[:-1], *steps)
    has_successor = episode.has_successor & (episode.terminal | masks[1:].any(axis=1))
    return dataclasses.replace(episode, action_masks=masks, has_successor=has_successor)


def check_discrete(task: specs.Task, flag: str) -> None:
    """Raises `InputError` unless the task's action is one discrete column.

    Args:
        task: The task.
        flag: The name of the option that needs such an action.
    """
    if not task.discrete:
        raise errors.InputError(
            f"--{flag} needs one discrete action a step, not {specs.format_list(task.actions)}"
        )


def _convert_matrix(values: Any, flag: str) -> np.ndarray:
    values = np.asarray(values)
    if values.dtype.kind not in "fiub":
        raise errors.InputError(f"--{flag} must hold numbers, not {values.dtype}")
    return parts.flatten_rows(values)


def _select_logged(
    matrix: np.ndarray, actions: np.ndarray, usable: np.ndarray, format_row: FormatRow, flag: str
) -> np.ndarray:
    """Reduces (N, actions) to each row's entry for its logged action."""
    column_count = matrix.shape[1]
    for row in np.flatnonzero(usable & ((actions < 0) | (actions >= column_count)))[:1].tolist():
        raise errors.InputError(
            f"--{flag} needs a column for each action, but has {column_count}, and "
            f"{format_row(row)} takes action {actions[row]}"
        )
    return matrix[np.arange(len(matrix)), actions.clip(0, column_count - 1)]
