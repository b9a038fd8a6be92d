"""Builds a dataset from a table's rows, and forward-fills missing observations on request."""

import dataclasses
import datetime
from collections.abc import Collection
from typing import NamedTuple

import numpy as np

from rem_tsrl import specs
from rem_tsrl.data.dataset import Dataset, Locations, TableReport, format_count_note
from rem_tsrl.data.readers import successors
from rem_tsrl.data.tables.frames import Table

_MAX_LISTED_CELLS = 5
# A note names the columns that are responsible if more transitions than both of these are dropped.
_MAX_UNEXPLAINED_FRACTION = 0.1
_MAX_UNEXPLAINED_ROWS = 10


class EncodedTable(NamedTuple):
    """A table as arrays, before any imputation.

    Attributes:
        name: The dataset's name.
        rows: The arrays. A missing observation is NaN, and `rows.complete` covers the other fields.
        task: The observed and action columns.
        locations: The source location of each row.
        notes: What the reader dropped, repaired or ignored.
        missing_summary: The result of `describe_missing_cells`.
        incomplete_columns: The observed columns that have both values and missing cells.
        times: Of shape (row_count,), each row's date in seconds since 1970, if the table has dates.
        report: What the reader found in the table.
        last_reward: The value of `--last_reward`.
    """

    name: str
    rows: successors.Rows
    task: specs.Task
    locations: Locations
    notes: list[str]
    missing_summary: str
    incomplete_columns: list[str]
    times: np.ndarray | None
    report: TableReport
    last_reward: str


def create_dataset(table: EncodedTable, imputed_columns: Collection[str] = ()) -> Dataset:
    """Returns a dataset in which the transitions that touch a missing value are not usable.

    Args:
        table: The rows.
        imputed_columns: The observed columns to forward-fill first.
    """
    imputed = set(imputed_columns)
    indices = [index for index, part in enumerate(table.task.observations) if part.name in imputed]
    rows = _fill_forward(table.rows, indices) if indices else table.rows
    rows = rows._replace(complete=successors.find_complete_rows(rows.observations) & rows.complete)
    dataset = successors.create_dataset(
        table.name,
        rows,
        table.task,
        table.locations.unit,
        files=table.locations.files,
        last_reward=table.last_reward,
    )
    if table.times is not None:
        dataset = _attach_times(dataset, table.times, table.locations)
    usable = np.concatenate([episode.usable for episode in dataset])
    period = _compute_used_period(table, dataset, usable)
    missing_rows = tuple(pair for pair in table.report.missing_rows if pair[0] not in imputed)
    notes = list(table.notes)
    if table.missing_summary:
        # Without stored successors, an episode's last row is no transition even if it is complete.
        is_final = rows.truncated & ~rows.terminal & (rows.successors is None)
        dropped_count = np.sum(~usable & ~is_final)
        notes.append(f"{table.missing_summary}. Transitions dropped for them: {dropped_count}")
        tolerance = max(_MAX_UNEXPLAINED_FRACTION * len(usable), _MAX_UNEXPLAINED_ROWS)
        if missing_rows and dropped_count > tolerance:
            notes.append(_describe_loss(usable, period, missing_rows))
    description = "columns that hold their last good value where one is missing"
    notes += format_count_note(description, list(imputed_columns))
    if rows.successors is None:  # The episodes hold the observations, so this copy is released.
        table = table._replace(rows=table.rows._replace(observations=np.zeros(0)))

    def impute_columns(names: Collection[str]) -> Dataset:
        observations = table.rows.observations
        if not observations.size:
            observations = np.concatenate([episode.observations[:-1] for episode in dataset])
        restored = table._replace(rows=table.rows._replace(observations=observations))
        return create_dataset(restored, [*imputed_columns, *names])

    remaining = tuple(name for name in table.incomplete_columns if name not in imputed)
    return dataclasses.replace(
        dataset.add_notes(notes),
        period=period,
        table_report=table.report._replace(missing_rows=missing_rows),
        gappy=remaining,
        refill=impute_columns if remaining else None,
    )


def describe_missing_cells(table: Table, names: list[str]) -> str:
    """Returns the count and the first locations of missing cells, or "" if there are none.

    Args:
        table: The table, in which every missing cell is null.
        names: The columns to search.
    """
    if not (count := sum(table[name].null_count() for name in names)):
        return ""
    first_cells = sorted(
        (int(table.locations.numbers[row]), row, name)
        for name in names
        for row in table[name].is_null().arg_true()[:_MAX_LISTED_CELLS]
    )[:_MAX_LISTED_CELLS]
    listed = [f"{table.locations.format_row(row)} {name!r}" for _, row, name in first_cells]
    return f"missing values: {count} ({', '.join(listed)}{', ...' if count > len(listed) else ''})"


def _attach_times(dataset: Dataset, times: np.ndarray, locations: Locations) -> Dataset:
    """Sets each episode's `times`, unless the rows were reordered by their successors."""
    if dataset.locations and (dataset.locations.numbers != locations.numbers).any():
        return dataset
    episodes = list(dataset)
    episode_times = np.split(times, np.cumsum(list(map(len, episodes)))[:-1])
    episodes = [
        dataclasses.replace(episode, times=step_times)
        for episode, step_times in zip(episodes, episode_times, strict=True)
    ]
    return dataclasses.replace(dataset, shards=Dataset.from_episodes(episodes, dataset.name).shards)


def _compute_used_period(
    table: EncodedTable, dataset: Dataset, usable: np.ndarray
) -> tuple[float, float] | None:
    """Returns the first and last date of the usable transitions, or of the table if it has none."""
    if table.times is None or np.isnan(times := table.times).all():
        return None
    is_used = usable.copy()
    if table.rows.successors is None:
        is_used[1:] |= (usable & ~table.rows.terminal)[:-1]
    is_reordered = (
        dataset.locations and (dataset.locations.numbers != table.locations.numbers).any()
    )
    if not is_reordered and np.isfinite(times[is_used]).any():
        times = times[is_used]
    return float(np.nanmin(times)), float(np.nanmax(times))


def _describe_loss(
    usable: np.ndarray,
    period: tuple[float, float] | None,
    missing_rows: tuple[tuple[str, int], ...],
) -> str:
    summary = f"only {usable.sum():,} of {len(usable):,} rows ({usable.mean():.0%}) are used"
    if period and usable.any():
        start, end = (datetime.datetime.fromtimestamp(time, datetime.UTC) for time in period)
        summary += f", from {start:%Y-%m-%d %H:%M} to {end:%Y-%m-%d %H:%M} UTC"
    costs = specs.format_list([f"{name!r} in {count:,}" for name, count in missing_rows])
    return (
        f"{summary}. Rows with a missing value: {costs}. "
        "To leave an observed column out, give --observation_keys"
    )


def _fill_forward(rows: successors.Rows, column_indices: list[int]) -> successors.Rows:
    """Replaces NaN with the column's previous value, or with its first if there is none."""
    observations = rows.observations.copy()
    next_observations = None if rows.successors is None else rows.successors.copy()
    for index in column_indices:
        column = observations[:, index]
        missing_rows = np.flatnonzero(np.isnan(column))
        valid_rows = np.flatnonzero(~np.isnan(column))
        previous = (np.searchsorted(valid_rows, missing_rows) - 1).clip(0)
        column[missing_rows] = column[valid_rows[previous]]
        if next_observations is not None:
            next_column = next_observations[:, index]
            np.copyto(next_column, column, where=np.isnan(next_column))
    return rows._replace(observations=observations, successors=next_observations)
