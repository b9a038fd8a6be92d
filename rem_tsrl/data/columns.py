"""Maps the entries of a concatenated state and encoded action back to the dataset's columns."""

import collections
from typing import NamedTuple

import numpy as np

from rem_tsrl import specs
from rem_tsrl.data.normalizer import Normalizer


class Column(NamedTuple):
    """One column of the dataset. A numeric value is `mean + unit * entry`.

    Attributes:
        name: The column's name.
        part: The part that it belongs to.
        entries: Its indices in the concatenated vector: one if numeric, or else one per label.
        mean: The value that an entry of 0 encodes.
        unit: The difference that an entry of 1 encodes.
    """

    name: str
    part: specs.Part
    entries: list[int]
    mean: float = 0.0
    unit: float = 1.0

    def denormalize(self, rows: np.ndarray) -> np.ndarray:
        """Returns the column's (...) values in the data's units, or the indices of its labels.

        Args:
            rows: (..., entries) concatenated vectors.
        """
        values = rows[..., self.entries].astype(float)
        if self.part.labels:
            return values.argmax(axis=-1)
        return self.mean + self.unit * values[..., 0]


def list_observation_columns(task: specs.Task, normalizer: Normalizer) -> list[Column]:
    """Returns the columns of the observation vector that are not ignored.

    Args:
        task: The task.
        normalizer: The run's normalizer.
    """
    means, scales = normalizer.observation_mean[0], normalizer.observation_scale[0].tolist()
    names, parts = specs.get_column_names(task.vectors), specs.list_column_parts(task.vectors)
    entries = collections.defaultdict(list)
    for entry, index in enumerate(task.state_columns):
        entries[index].append(entry)
    return [
        Column(names[i], parts[i], entries[i], float(means[i]), 1 / scales[i] if scales[i] else 0)
        for i in sorted(entries)
    ]


def list_action_columns(task: specs.Task, normalizer: Normalizer) -> list[Column]:
    """Returns the action columns, whose entries follow the state's.

    Args:
        task: The task.
        normalizer: The run's normalizer.
    """
    names, parts = specs.get_column_names(task.actions), specs.list_column_parts(task.actions)
    lows, highs = normalizer.action_low.tolist(), normalizer.action_high.tolist()
    bounds, one_hot_ranges = enumerate(zip(lows, highs, strict=True)), iter(task.one_hot_ranges)
    offset, columns = task.state_size, []
    for name, part in zip(names, parts, strict=True):
        if part.labels:
            columns.append(Column(name, part, [offset + i for i in range(*next(one_hot_ranges))]))
        else:
            index, (low, high) = next(bounds)
            half_width = (high - low or 1) / 2  # As in `Normalizer.normalize_action`.
            columns.append(Column(name, part, [offset + index], low + half_width, half_width))
    return columns
