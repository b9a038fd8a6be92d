"""Converts a caller's arrays, dicts and DataFrames to the form that episodes store."""

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from rem_tsrl import errors, specs
from rem_tsrl.data import features, images, parts
from rem_tsrl.data.tables import inference


def pack_observations(
    task: specs.Task, values: Any, unused: Collection[str], *, lenient: bool
) -> np.ndarray:
    """Returns a batch of observations in stored form, (batch, ...).

    Args:
        task: The run's task.
        values: The observations in the dataset's layout.
        unused: The names of the columns that a DataFrame may lack.
        lenient: Whether an invalid reading becomes NaN, instead of raising `InputError`.
    """
    if task.observations[0].name and hasattr(values, "columns"):
        values = inference.encode_columns(
            values, task.observations, ignored=unused, lenient=lenient
        )
    elif task.resized:
        values = _resize_images(task, values)
    return np.asarray(parts.pack_observations(task, values, lenient=lenient))


def pack_actions(task: specs.Task, values: Any, *, lenient: bool) -> np.ndarray:
    """Returns a batch of actions in stored form, (batch,) or (batch, action_columns).

    Args:
        task: The run's task.
        values: The actions in the dataset's layout and labels.
        lenient: Whether an invalid action becomes NaN. The result is then always a matrix.
    """
    if task.actions[0].name and hasattr(values, "columns"):
        return inference.encode_columns(values, task.actions, lenient=lenient)
    return parts.pack_actions(task, values, lenient=lenient)


def pack_action_mask(
    task: specs.Task, values: Any, row_count: int, *, lenient: bool
) -> np.ndarray | None:
    """Returns a bool mask, (row_count, labels of all discrete columns), or None for None.

    Args:
        task: The run's task.
        values: The mask, as bools or as 0 and 1.
        row_count: The number of observations.
        lenient: Whether to accept a row that allows no label of a column.
    """
    if values is None:
        return None
    values, label_columns = np.asarray(values), features.list_label_columns(task)
    if not len(label_columns):
        raise errors.InputError("action_mask needs discrete actions, and this policy has none.")
    if values.shape != (shape := (row_count, len(label_columns))):
        raise errors.InputError(f"action_mask must have shape {shape}, not {values.shape}.")
    if not np.isin(values, (0, 1)).all():
        raise errors.InputError("action_mask must hold bools or 0 and 1, where 1 means allowed.")
    mask = values.astype(bool)
    allows_label = mask @ (label_columns[:, None] == np.unique(label_columns))
    if not (lenient or allows_label.all()):
        raise errors.InputError(
            f"action_mask allows no action in row {allows_label.all(1).argmin()}."
        )
    return mask


def _resize_images(task: specs.Task, observations: Any) -> Any:
    """Resizes the images in a batch of observations as the dataset's reader did."""
    sizes = {part.name.casefold(): part.frame_shape[:2] for part in task.images}
    arrays = parts.flatten_mapping(observations)
    for name, values in arrays.items():
        size = sizes.get(name.casefold()) if name else task.images[0].frame_shape[:2]
        if size and (frames := np.asarray(values)).ndim in (3, 4):
            if specs.Part(name, "picture", frames.shape[1:]).channels_first:
                frames = np.moveaxis(frames, 1, -1)
            arrays[name] = images.resize_images(frames, size)
    return arrays if isinstance(observations, Mapping) else arrays[""]
