"""Sorts a table's rows by episode and time, merges duplicate times, and finds the gaps."""

from typing import NamedTuple

import numpy as np

from rem_tsrl import errors
from rem_tsrl.data.options import DataOptions
from rem_tsrl.data.tables import resampling, time_zones, units
from rem_tsrl.data.tables.column_roles import Roles
from rem_tsrl.data.tables.frames import Table, import_polars

_GAP_RATIO = 1.5  # Rows further apart than this many median intervals are not one step.
# Times are irregular if more steps than both of these are too long or too short by `_GAP_RATIO`.
_MAX_IRREGULAR_FRACTION = 0.1
_MAX_IRREGULAR_STEPS = 3
_MAX_LISTED_CONFLICTS = 3
_MIN_INTERLEAVED_FRACTION = 0.3


class Timeline(NamedTuple):
    """How the sorted rows follow each other.

    Attributes:
        is_last: Of shape (row_count,), whether a gap or another episode follows the row.
        sample_period: The median seconds between rows, or 0 if the times have no known unit.
        is_irregular: Whether many steps are far from the median interval.
    """

    is_last: np.ndarray
    sample_period: float = 0
    is_irregular: bool = False


def sort_rows(
    table: Table, roles: Roles, absent_columns: dict[int, list[str]], options: DataOptions
) -> Timeline:
    """Sorts the rows by episode and time, and resamples them if `options.interval` is set.

    Args:
        table: The table to modify, whose times are numeric.
        roles: The role of each column.
        absent_columns: By file index, the columns that only other files have.
        options: The options about times.

    Returns:
        How the new rows follow each other.
    """
    if roles.episode and (blank_rows := table[roles.episode].is_null().arg_true()).len():
        location = table.locations.format_row(blank_rows[0])
        table.problems.append(f"{location}, column {roles.episode!r}: every row needs its episode")
    if not (roles.time and table[roles.time].count()):
        return _group_by_episode(table, options)
    file_periods = resampling.get_file_periods(table)
    sort_by_time(table, options)
    if interval := resampling.resolve_interval(options.interval, table.is_dated):
        for name in [*roles.flag_columns, *roles.successors]:
            raise errors.InputError(f"--interval cannot move column {name!r} to other times")
        resampling.resample_rows(table, interval)
        resampling.clear_absent_columns(table, absent_columns, file_periods)
    return _find_gaps(table, interval)


def sort_by_time(table: Table, options: DataOptions) -> None:
    """Sorts the rows by episode and time, and merges those whose episode and time are equal.

    Args:
        table: The table to modify, whose times are numeric.
        options: The options, which decide what a message about conflicting rows suggests.
    """
    times = table[table.time_column].to_numpy()
    episode_ids = table.get_group_ids(table.episode_column)
    order = np.lexsort((times, episode_ids))
    is_repeat = np.zeros(len(table), bool)
    is_repeat[1:] = (np.diff(times[order]) == 0) & (np.diff(episode_ids[order]) == 0)
    rows = order[~is_repeat]
    is_same_file = np.diff(table.locations.get_file_index(rows)) == 0
    is_moved = (np.diff(rows) < 0) & (np.diff(episode_ids[rows]) == 0) & is_same_file
    table.add_note("rows that were put in order of time", rows[1:][is_moved])
    if is_repeat.any():
        _merge_repeated_times(table, order, is_repeat, table.is_dated and not options.time_zone)
    else:
        table.select_rows(order)


def _group_by_episode(table: Table, options: DataOptions) -> Timeline:
    """Puts the rows of each episode together, in a table without usable times."""
    if table.time_column and not table.problems:
        table.problems.append(f"column {table.time_column!r} is blank. Give --time_key none")
    for flag in ("time_zone", "interval"):
        if getattr(options, flag) and not table.time_column:
            table.problems.append(f"--{flag} needs a time column. Name it with --time_key")
    episode_ids = table.get_group_ids(table.episode_column)
    order = np.argsort(episode_ids, kind="stable")
    is_last = np.append(np.diff(episode_ids[order]) != 0, True)
    splits = np.flatnonzero((np.diff(order) != 1) & ~is_last[:-1])
    # Ids that keep alternating are parallel runs. One that returns once may be a new episode.
    if len(splits) > max(_MIN_INTERLEAVED_FRACTION * np.sum(~is_last), _MAX_IRREGULAR_STEPS):
        description = f"rows that were separated by {table.episode_column!r}"
        table.add_note(description, order[splits + 1])
    elif splits.size and not table.time_column:
        before, after = map(table.locations.format_row, order[splits[0] : splits[0] + 2])
        table.problems.append(
            f"the {table.episode_column!r} that stops at {before} comes back at {after}. Give each "
            "episode its own number and keep its rows together, or give --time_key"
        )
    table.select_rows(order)
    return Timeline(is_last)


def _find_gaps(table: Table, grid_interval: float) -> Timeline:
    is_same_episode = np.diff(table.get_group_ids(table.episode_column)) == 0
    steps = np.diff(table[table.time_column].to_numpy())
    valid_steps = steps[is_same_episode & ~np.isnan(steps)]
    interval = grid_interval or (float(np.median(valid_steps)) if valid_steps.size else 0)
    is_gap = is_same_episode & ~(steps <= _GAP_RATIO * interval)
    table.add_note("gaps in time, after which an episode starts", np.flatnonzero(is_gap))
    early_rows = np.flatnonzero(is_same_episode & (steps < interval / _GAP_RATIO)) + 1
    irregular_count = np.sum(valid_steps > _GAP_RATIO * interval) + len(early_rows)
    tolerance = max(_MAX_IRREGULAR_FRACTION * valid_steps.size, _MAX_IRREGULAR_STEPS)
    is_irregular = not grid_interval and bool(irregular_count > tolerance)
    if is_irregular or early_rows.size:
        table.add_note("rows that follow the previous one sooner than usual", early_rows)
        table.notes.append(
            f"its times are uneven: {irregular_count} of {valid_steps.size} steps are far from "
            f"the usual {interval:.4g}{' s' if table.is_dated else ''}. "
            f"{resampling.suggest_interval([table])}"
        )
    is_last = np.append(~is_same_episode | is_gap, True)
    time_unit = "s" if table.is_dated else table.units.get(table.time_column, "")
    return Timeline(is_last, interval * units.get_unit_seconds(time_unit), is_irregular)


def _merge_repeated_times(
    table: Table, order: np.ndarray, is_repeat: np.ndarray, may_need_zone: bool
) -> None:
    """Sorts by `order`, and merges rows of equal time into one with every value that they have."""
    pl = import_polars()
    is_grouped = is_repeat | np.append(is_repeat[1:], False)
    rows, is_first = order[is_grouped], ~is_repeat[is_grouped]
    group_ids = np.cumsum(is_first) - 1
    grouped = table.frame[rows]
    groups = grouped.group_by(pl.Series("", group_ids), maintain_order=True)
    merged = groups.agg(pl.all().drop_nulls().first())[grouped.columns]
    differences = grouped != merged[group_ids]
    is_conflict = differences.select(pl.any_horizontal(pl.all()).fill_null(False)).to_series()
    if conflicts := is_conflict.arg_true().to_list():
        first_rows = rows[is_first][group_ids]
        pairs = [
            " and ".join(map(table.locations.format_row, (first_rows[index], rows[index])))
            for index in conflicts[:_MAX_LISTED_CONFLICTS]
        ]
        column = differences.columns[differences.row(conflicts[0]).index(True)]
        problem = f"{pairs[0]} have the same {table.time_column!r}, but differ in {column!r}."
        if len(pairs) > 1:
            problem += f" So do {len(conflicts) - 1} more ({'; '.join(pairs[1:])})."
        remedy = f"{time_zones.ZONE_HINT}. Otherwise remove" if may_need_zone else "Remove"
        if table.is_dated and table[table.time_column].n_unique() < len(table) / 2:
            problem += " If another column has the time of day, name both with --time_key A,B."
        flags = "--sheets or --episode_key" if table.workbook else "--episode_key"
        table.problems.append(f"{problem} {remedy} one, or give {flags}")
    duplicate_rows = rows[~is_first & ~is_conflict.to_numpy()]
    table.add_note("rows that repeat a time, and count once", duplicate_rows)
    source_rows = order.copy()
    source_rows[is_grouped] = len(table) + group_ids
    combined = pl.concat([table.frame, merged], rechunk=False)
    table.columns = combined[source_rows[~is_repeat]].to_dict()
    table.locations = table.locations.select_rows(order[~is_repeat])
