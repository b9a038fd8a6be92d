"""Detects values that would dominate a column's scale, or that float32 cannot distinguish."""

import contextlib
import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from rem_tsrl import errors, specs
from rem_tsrl.data import parts
from rem_tsrl.data.dataset import Dataset, format_count_note
from rem_tsrl.data.episode import Episode

# The sentinels that historians and instruments write for a missing value, such as -9999.
_NINES = [10.0**digits - offset for digits in range(3, 10) for offset in (1, 0.1, 0.01, 0.75)]
_POSITIVE_SENTINELS = np.array([*_NINES, 32767, 32768, 65535, 2**31, 2**32], np.float32)
_SENTINELS = np.append(_POSITIVE_SENTINELS, -_POSITIVE_SENTINELS)
# More extreme values than either limit are a mode of the distribution, and not outliers.
_MAX_OUTLIER_COUNT = 32
_MAX_OUTLIER_FRACTION = 0.01
_BLOCK_ROWS = 4096
# Thresholds on an outlier's distance from the other values, as a multiple of their range.
_SENTINEL_GAP = 3
_WARNING_GAP = 10
_ERROR_GAPS = {"observations": 50, "actions": 10, "rewards": 1000}  # Rare large rewards are real.
_MIN_FLOAT32_STEPS = 32  # The representable values across a column's range.


class _Outlier(NamedTuple):
    """A value whose distance from the other values' range [low, high] is `gap` times its width."""

    column: int
    value: float
    gap: float
    low: float
    high: float


class _ExtremeValues:
    """Tracks each column's largest values. Columns are followed by their negations, for minima."""

    def __init__(self, column_count: int) -> None:
        self._largest = np.full((_MAX_OUTLIER_COUNT + 1, 2 * column_count), -np.inf, np.float32)
        self._sentinels = np.full(2 * column_count, -np.inf)  # Not included in `_largest`.
        self._buffer: list[np.ndarray] = []
        self._column_count, self._row_count, self._buffered_count = column_count, 0, 0

    def add(self, rows: np.ndarray) -> None:
        for start in range(0, len(rows), _BLOCK_ROWS):
            self._buffer.append(rows[start : start + _BLOCK_ROWS])
            self._buffered_count += len(self._buffer[-1])
            if self._buffered_count >= _BLOCK_ROWS:
                self._flush()

    def _flush(self) -> None:
        if not self._buffer:
            return
        rows, (high, negated_low) = np.concatenate(self._buffer), np.split(self._largest[0], 2)
        self._buffer, self._buffered_count = [], 0
        self._row_count += len(rows)
        is_extreme = (rows > high) | (rows < -negated_low)
        rows = rows[np.unique(np.flatnonzero(is_extreme) // self._column_count)]
        values = np.hstack([rows, -rows])
        is_sentinel = np.isin(values, _SENTINELS)
        sentinels = np.where(is_sentinel, values, -np.inf).max(axis=0, initial=-np.inf)
        self._sentinels = np.maximum(self._sentinels, sentinels)
        values = np.where(is_sentinel | np.isnan(values), -np.inf, values)
        self._largest = np.sort(np.vstack([self._largest, values]), axis=0)[-len(self._largest) :]

    def find_outliers(self) -> Iterator[_Outlier]:
        self._flush()
        max_count = min(int(_MAX_OUTLIER_FRACTION * self._row_count), _MAX_OUTLIER_COUNT)
        for index in range(2 * self._column_count):
            tail = self._largest[-max_count - 1 :, index].astype(np.float64)
            tail = np.append(tail, max(self._sentinels[index], tail[-1]))
            lower_bound = -self._largest[-max_count - 1, index - self._column_count]
            if not np.isfinite([tail[0], lower_bound]).all():
                continue
            ranges = tail[:-1] - lower_bound
            gaps = np.diff(tail) / np.where(ranges > 0, ranges, np.inf)
            if tail[-1] > tail[-2] == lower_bound:  # A sentinel in an otherwise constant column.
                gaps[-1] = np.inf
            if gaps.max() > _SENTINEL_GAP:
                sign = 1 if index < self._column_count else -1
                bounds = sorted([float(sign * lower_bound), float(sign * tail[gaps.argmax()])])
                yield _Outlier(index % self._column_count, sign * tail[-1], gaps.max(), *bounds)


class OutlierDetector:
    """Finds outliers in the episodes of `dataset`, whose complete task is `task`."""

    def __init__(self, dataset: Dataset, task: specs.Task) -> None:
        self._dataset = dataset
        self._names = {
            "observations": specs.get_column_names(task.vectors),
            "actions": specs.get_column_names(task.actions) if task.continuous_size else [],
            "rewards": [""],
        }
        self._extremes = {
            field: _ExtremeValues(len(names))
            for field, names in self._names.items()
            if names and dataset.outliers == "refuse"
        }

    def add(self, episode: Episode) -> None:
        """Includes an episode's values.

        Args:
            episode: A non-empty episode.
        """
        for field, extremes in self._extremes.items():
            values, is_used = _get_field(episode, field)
            extremes.add(values if is_used.all() else values[is_used])

    def list_warnings(self, *, strict: bool = False) -> list[str]:
        """Returns a message with the location of each outlier.

        Args:
            strict: Whether a sentinel or an extreme outlier raises `InputError` instead.
        """
        warnings = []
        for field, extremes in self._extremes.items():
            outliers = [
                outlier
                for outlier in extremes.find_outliers()
                if outlier.gap > _WARNING_GAP or outlier.value in _SENTINELS
            ]
            for outlier, location in zip(
                outliers, self._locate_outliers(field, outliers), strict=True
            ):
                column, value, gap, low, high = outlier
                name = self._names[field][column]
                subject = f"{field}, column {name!r}" if name else field
                warnings.append(
                    f"{location}, {subject}: {value:.9g} is far outside the other values, which "
                    f"lie from {low:.4g} to {high:.4g}. If it marks a missing value, give "
                    f"--missing={value:.9g}. If it is real, give --outliers keep"
                )
                if strict and (gap > _ERROR_GAPS[field] or value in _SENTINELS):
                    raise errors.InputError(f"{warnings[-1]}.")
        return warnings

    def _locate_outliers(self, field: str, outliers: list[_Outlier]) -> list[str]:
        """Finds the first occurrence of every outlier, in at most one pass over the dataset."""
        columns, targets = [o.column for o in outliers], [o.value for o in outliers]
        locations, steps_before = [""] * len(outliers), 0
        for episode_index, episode in enumerate(self._dataset if outliers else ()):
            if not len(episode):
                continue
            values, is_used = _get_field(episode, field)
            matches = is_used[:, None] & (values[:, columns] == targets)
            for index in np.flatnonzero(matches.any(axis=0)):
                step = int(matches[:, index].argmax())
                location = f"episode {episode_index} step {step}"
                if rows := self._dataset.locations:
                    location = rows.format_row(steps_before + min(step, len(episode) - 1))
                locations[index] = locations[index] or location
            if all(locations):
                break
            steps_before += len(episode)
        return locations


def _get_field(episode: Episode, field: str) -> tuple[np.ndarray, np.ndarray]:
    """Returns a field as a matrix, and a mask of the rows that training uses."""
    if field == "observations":
        return parts.split_fields(episode.observations)[0], episode.used_observations
    return getattr(episode, field).reshape(len(episode), -1), episode.usable


def check_float32_precision(values: np.ndarray, names: Sequence[str]) -> None:
    """Raises `InputError` if a column's offset is too large for float32 to resolve its variation.

    Args:
        values: (rows, ...) values that are about to be converted to float32.
        names: The name of each flattened column.
    """
    if values.dtype.kind not in "fiu" or values.dtype.itemsize < 4 + (values.dtype.kind == "f"):
        return
    values = values.reshape(len(values), -1)
    # Few columns have large values, so a sample of the rows excludes most of them.
    sampled_magnitudes = np.abs(values[:: len(values) // 64 + 1].astype(np.float64))
    for column in np.flatnonzero((sampled_magnitudes > 1000).any(axis=0)).tolist():
        finite = values[:, column][np.isfinite(values[:, column])].astype(np.float64)
        magnitude = np.abs(finite).max(initial=0)
        value_range = np.ptp(finite) if finite.size else 0
        if 1e-12 * magnitude < value_range < _MIN_FLOAT32_STEPS * magnitude * 2.0**-24 < 1e30:
            raise errors.InputError(
                f"column {names[column]!r} varies by only {value_range:.3g} around {magnitude:.9g},"
                " which float32 cannot resolve. Subtract that offset, or leave the column out"
            )


def drop_missing_values(dataset: Dataset, codes: Sequence[str]) -> Dataset:
    """Returns the dataset with the transitions that contain a sentinel marked as unusable.

    Args:
        dataset: The dataset, which is read once to count those transitions.
        codes: The sentinels that mark a missing value. Those that are not numbers are skipped.
    """
    task = dataset.infer_task()
    sentinels = np.array([number for code in codes for number in parse_number(code)], np.float32)

    def find_missing_rows(values: np.ndarray, levels: Any = 0) -> Any:
        is_numeric = np.equal(levels, 0)  # The other columns hold indices of labels.
        return (np.isin(values, sentinels).reshape(len(values), -1) & is_numeric).any(axis=1)

    def mask_steps(episode: Episode) -> Episode:
        if not len(episode):
            return episode
        lacks_observation = np.zeros(len(episode) + 1, bool)
        if task.vectors:
            vectors = parts.split_fields(episode.observations)[0]
            lacks_observation = find_missing_rows(vectors, task.observation_levels)
        lacks_action = find_missing_rows(episode.actions, task.action_levels)
        lacks_reward = find_missing_rows(episode.rewards)
        is_complete = ~(lacks_observation[:-1] | lacks_action | lacks_reward)
        rewards = np.where(lacks_reward, np.nan, episode.rewards)
        terminal = episode.terminal & is_complete
        has_successor = episode.has_successor & is_complete & ~lacks_observation[1:]
        return dataclasses.replace(
            episode, rewards=rewards, terminal=terminal, has_successor=has_successor
        )

    dropped = [
        f"episode {index} step {step}"
        for index, episode in enumerate(filter(len, dataset))
        for step in np.flatnonzero(episode.usable & ~mask_steps(episode).usable)
    ]
    notes = format_count_note("transitions dropped for missing values", dropped)
    return dataset.map_episodes(mask_steps, dataset.task).add_notes(notes)


def parse_number(text: str) -> list[float]:
    """Returns a list of one number, or an empty list if `text` is not a number.

    Args:
        text: The text to parse.
    """
    with contextlib.suppress(ValueError):
        return [float(text)]
    return []
