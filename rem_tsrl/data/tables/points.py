"""Joins points: series of one variable each, from a long table or from a file for each point."""

import collections
import dataclasses
import itertools
import re
from typing import Any

import numpy as np

from rem_tsrl import errors, specs
from rem_tsrl.data.dataset import format_count_note
from rem_tsrl.data.options import DataOptions
from rem_tsrl.data.tables import cells, column_roles, frames, ordering, resampling
from rem_tsrl.data.tables.frames import Table, import_polars

_QUALITY_NAME = re.compile(r"quality|status|(trend )?flags?", re.IGNORECASE)
_UNIT_NAME = re.compile(r"(eng(ineering)?[ _]?)?units?|uom", re.IGNORECASE)
_BAD_QUALITY = r"(?i)\b(bad|fault|down|stale|invalid|error|null|disabled)|fail|time ?out"
_MAX_SPARSITY = 20  # Cells for each value, beyond which unaligned points need `--interval`.
_MIN_LIMITED_CELLS = 1_000_000
_MIN_POLLED_SAMPLES = 10


def is_point(table: Table) -> bool:
    """Returns whether a table holds one variable over time, perhaps with its quality and unit.

    Args:
        table: A table whose key columns are known.
    """
    names = table.value_columns
    if not table.time_column or table.tag_column or table.episode_column:
        return False
    values = [name for name in names if not _is_annotation(name)]
    return len(names) == 1 or (len(values) == 1 and column_roles.is_value_name(values[0]))


def create_empty_point(table: Table, example: Table) -> Table:
    """Returns a point without values, for an empty file among point files.

    Args:
        table: The empty file's table.
        example: Another point, whose type of times it gets.
    """
    pl = import_polars()
    columns = {"time": pl.Series("time", dtype=pl.Float64), "value": pl.Series("value")}
    return dataclasses.replace(
        table, columns=columns, time_column="time", is_dated=example.is_dated
    )


def split_tables(tables: list[Table], options: DataOptions) -> tuple[list[Table], list[Table]]:
    """Separates the points of tables that are read together.

    Args:
        tables: Tables whose dates have been converted.
        options: The options, of which `value_key` names a long table's values.

    Returns:
        The tables that stay wide, and a table with one value column for each point.
    """
    point_files = list(filter(is_point, tables))
    points = _convert_point_files(point_files) if len(tables) > 1 else []
    wide_tables = []
    table_counts = collections.Counter(name for table in tables for name in table.value_columns)
    for table in tables:
        names = table.value_columns
        if table.tag_column:
            points += _split_long_table(table, options)
        elif points and is_point(table):
            continue
        elif len(table_counts) > 4 * len(names) and {table_counts[name] for name in names} == {1}:
            # Stacking many tables that each have their own columns would take quadratic memory.
            cells.infer_decimal_mark(table, names)
            points += _copy_messages(table, [_create_point(table, name, name) for name in names])
        else:
            wide_tables.append(table)
    return wide_tables, points


def join_points(points: list[Table], options: DataOptions) -> Table:
    """Returns one table with a column for each point, and a row for each time at which any reports.

    With `--interval`, each time is first moved up to the grid, which keeps the table small.

    Args:
        points: Tables with numeric times and one parsed value column, whose name may repeat.
        options: The options about times.
    """
    pl = import_polars()
    by_name = collections.defaultdict(list)
    for point in points:
        by_name[point.value_columns[0]].append(point)
    series = {name: frames.concatenate_tables(group) for name, group in by_name.items()}
    first = max(points, key=len)
    interval = resampling.resolve_interval(options.interval, first.is_dated)
    end = max(point[first.time_column].max() or 0 for point in points)
    samples = {name: _sort_samples(point, interval, options) for name, point in series.items()}
    index = pl.concat(sample.drop("value") for sample in samples.values())
    index = index.group_by("episode", "time").agg(pl.min("location"))
    index = index.filter(pl.col("time") <= end + interval * resampling.TOLERANCE)
    index = index.sort(pl.min("location").over("episode"), "time")
    _check_size(len(index), list(series.values()), options)
    joined = dataclasses.replace(
        first,
        columns={first.time_column: index["time"]},
        locations=first.locations._replace(numbers=index["location"].to_numpy()),
        units={name: unit for point in points for name, unit in point.units.items()},
        notes=[],
        problems=[],
    )
    if first.episode_column:
        joined[first.episode_column] = index["episode"]
    for name, sample in samples.items():
        rows = index.join(sample, ["episode", "time"], "left", maintain_order="left")
        joined[name] = rows["value"]
        if interval:
            _limit_hold(joined, series[name], interval)
        joined.notes += series[name].notes
        joined.problems += series[name].problems
    return joined


def _is_annotation(name: str) -> bool:
    return bool(_QUALITY_NAME.fullmatch(name) or _UNIT_NAME.fullmatch(name))


def _create_point(table: Table, value_column: str, name: str) -> Table:
    """Returns a table of the key columns and of `value_column`, which is renamed to `name`."""
    keys = filter(None, (table.time_column, table.episode_column))
    point = dataclasses.replace(
        table,
        columns={key: table[key] for key in keys},
        tag_column="",
        units={name: table.units[value_column]} if value_column in table.units else {},
        placeholders=[
            entry._replace(column=name)
            for entry in table.placeholders
            if entry.column == value_column
        ],
        notes=[],
        problems=[],
    )
    if name in point.columns:
        raise errors.InputError(f"two columns are called {name!r}")
    point[name] = table[value_column]
    return point


def _copy_messages(table: Table, points: list[Table]) -> list[Table]:
    """Gives the first of a table's points the table's notes and problems, and returns `points`."""
    points[0].notes += table.notes
    points[0].problems += table.problems
    return points


def _apply_annotations(table: Table, value_column: str) -> Any:
    """Marks values of bad quality as failures, and returns each row's unit or None."""
    row_units, unread = None, []
    for name in table.value_columns:
        if name == value_column:
            continue
        if _UNIT_NAME.fullmatch(name):
            row_units = table[name].cast(str)
        elif _QUALITY_NAME.fullmatch(name):
            texts = cells.convert_to_text(table[name])
            is_bad = texts.str.contains(_BAD_QUALITY)
            if (texts == "192").any():  # In OPC DA, 192 is good and codes below 64 are bad.
                is_bad |= texts.cast(int, strict=False) < 64
            is_bad = is_bad.fill_null(False)
            table.add_note(f"values whose {name!r} is bad, read as missing", is_bad.arg_true())
            failure = cells.get_failure_value(table[value_column])
            table[value_column] = table[value_column].set(is_bad, failure)
            if not is_bad.any() and texts.n_unique() > 1:
                unread.append(name)
        else:
            unread.append(name)
    table.notes += format_count_note("columns that are not read", unread)
    return row_units


def _convert_point_files(tables: list[Table]) -> list[Table]:
    """Returns each file's point, named after the file unless its column's name identifies it."""
    by_column = collections.defaultdict(list)
    for table in tables:
        names = table.value_columns
        name = next((name for name in names if not _is_annotation(name)), names[0])
        by_column[name.casefold()].append((name, table))
    points = []
    for folded_name, group in by_column.items():
        is_generic = len(tables) > 1 and column_roles.is_value_name(folded_name)
        is_renamed = is_generic or _is_overlapping([table for _, table in group])
        for name, table in group:
            row_units = _apply_annotations(table, name)
            if row_units is not None and row_units.count():
                table.units[name] = row_units.drop_nulls()[0]
            point = _create_point(table, name, table.title if is_renamed else group[0][0])
            points += _copy_messages(table, [point])
    return sorted(points, key=lambda point: point.name)


def _is_overlapping(tables: list[Table]) -> bool:
    """Returns whether files cover the same times, and do not continue each other."""
    if not all(table.is_dated for table in tables):
        return len(tables) > 1
    times = [table[table.time_column] for table in tables]
    periods = sorted((column.min(), column.max()) for column in times if column.count())
    return any(
        min(end, next_end) - next_start > max(end - start, next_end - next_start) / 2
        for (start, end), (next_start, next_end) in itertools.pairwise(periods)
    )


def _split_long_table(table: Table, options: DataOptions) -> list[Table]:
    names = table.value_columns
    candidates = list(filter(column_roles.is_value_name, names)) or names
    if options.value_key:
        candidates = [column_roles.get_column(names, options.value_key)]
    if len(candidates) != 1:
        raise errors.InputError(
            f"each row has one value of the tag in column {table.tag_column!r}. Say which of "
            f"{specs.format_list(candidates)} holds it with --value_key"
        )
    (value_column,) = candidates
    cells.infer_decimal_mark(table, [value_column, table.time_column])
    row_units = _apply_annotations(table, value_column)
    table[table.tag_column] = tags = cells.convert_to_text(table[table.tag_column])
    cells.check_spellings(table, table.tag_column)
    table.add_note("rows without a tag, which are left out", tags.is_null().arg_true())
    groups = tags.to_frame("tag").with_row_index("row").drop_nulls()
    groups = groups.group_by("tag", maintain_order=True).agg("row")
    points = []
    for name, rows in zip(frames.normalize_names(groups["tag"]), groups["row"], strict=True):
        point = _create_point(table, value_column, name)
        point.select_rows(rows.to_numpy())
        if row_units is not None and (tag_units := row_units.gather(rows).drop_nulls()).len():
            point.units[name] = tag_units[0]
            if tag_units.n_unique() > 1:
                point.problems.append(
                    f"tag {name!r} has several units: {specs.format_list(sorted(set(tag_units)))}. "
                    "If they are machines, name their column with --episode_key"
                )
        points.append(point)
    if not points:
        raise errors.InputError(f"column {table.tag_column!r} is blank. Give --tag_key none")
    return _copy_messages(table, points)


def _sort_samples(point: Table, interval: float, options: DataOptions) -> Any:
    """Sorts a point, and returns a DataFrame with one row for each of its episodes and times."""
    pl = import_polars()
    (name,) = point.value_columns
    has_time = point[point.time_column].is_not_null()
    if not point.problems:
        point.add_note("rows without a time, which are left out", (~has_time).arg_true())
    point.select_rows(has_time.arg_true().to_numpy())
    ordering.sort_by_time(point, options)
    times = point[point.time_column].to_numpy()
    episodes = pl.repeat("", len(point), eager=True)
    sample = pl.DataFrame(
        {
            "episode": point[point.episode_column].cast(str) if point.episode_column else episodes,
            "time": resampling.round_up(times, interval) * interval if interval else times,
            "location": point.locations.numbers,
            "value": point[name],
        }
    )
    if not interval:
        return sample
    sample = sample.with_row_index("row").drop_nulls("value")
    is_used = sample.select(pl.struct("episode", "time").is_last_distinct()).to_series()
    description = f"values of {name!r} that a later one replaces within --interval"
    point.add_note(description, sample["row"].filter(~is_used).to_numpy())
    return sample.filter(is_used).drop("row")


def _check_size(row_count: int, points: list[Table], options: DataOptions) -> None:
    cell_count = row_count * len(points)
    limit = max(_MAX_SPARSITY * sum(map(len, points)), _MIN_LIMITED_CELLS)
    if options.interval and cell_count > resampling.MAX_GRID_CELLS:
        raise errors.InputError(f"--interval would give {cell_count:,} cells. Give a longer one")
    if not options.interval and cell_count > limit:
        hint = resampling.suggest_interval(points)
        raise errors.InputError(f"its {len(points):,} points report at different times. {hint}")


def _limit_hold(joined: Table, point: Table, interval: float) -> None:
    """Reports the outages of a point that is sampled at a regular rate.

    If the point repeats values, it is polled, and is missing during an outage. Otherwise it may
    be recorded on change, so its value is held.
    """
    pl = import_polars()
    (name,) = point.value_columns
    steps = np.diff(point[point.time_column].to_numpy())
    steps = steps[steps > 0]
    if len(steps) < _MIN_POLLED_SAMPLES:
        return
    shortest, median, longest = np.quantile(steps, [0.1, 0.5, 0.9])
    if longest > 2 * shortest:
        return
    times = joined[joined.time_column]
    ages = times - times.set(joined[name].is_null(), None).forward_fill()
    is_stale = (ages > resampling.MAX_HOLD_RATIO * max(interval, median)).fill_null(False)
    if not is_stale.any():
        return
    last_time = (times - ages).filter(is_stale)[0]
    last_row = max((point[point.time_column] <= last_time).sum() - 1, 0)
    is_polled = (point[name] == point[name].shift()).any()
    if is_polled:
        column = joined[name].cast(float) if joined[name].dtype == pl.Boolean else joined[name]
        joined[name] = column.set(is_stale, cells.get_failure_value(column))
    joined.notes.append(
        f"{name!r} stops reporting after {point.locations.format_row(last_row)}, and is "
        f"{'missing' if is_polled else 'held'} in {is_stale.sum():,} rows"
    )
