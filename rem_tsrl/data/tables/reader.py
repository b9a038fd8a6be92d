"""Reads tables with one row for each step as datasets."""

import dataclasses
import difflib
import os
import zoneinfo
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from rem_tsrl import errors, files, specs
from rem_tsrl.data import formulas
from rem_tsrl.data.dataset import Dataset, TableReport, format_count_note, wrap_read_errors
from rem_tsrl.data.options import DataOptions
from rem_tsrl.data.readers import successors, vector_envs
from rem_tsrl.data.tables import (
    cells,
    encoding,
    file_formats,
    frames,
    imputation,
    layouts,
    merging,
    metadata_columns,
    ordering,
    points,
    resampling,
    reward_formulas,
    selection,
    timestamps,
)
from rem_tsrl.data.tables.column_roles import Roles
from rem_tsrl.data.tables.frames import Table, import_polars

_SPARSE_FRACTION = 0.3  # With more blank cells, the columns probably report at different times.


def is_table(source: Any) -> bool:
    """Returns whether a source is a DataFrame, or the path of a file in a table format.

    Args:
        source: Any source that `load_dataset` accepts.
    """
    if isinstance(source, str | os.PathLike):
        path = files.resolve_path(source)
        return path.suffix.lower() in file_formats.SUFFIXES and not path.is_dir()
    return not isinstance(source, Dataset | Mapping) and hasattr(source, "columns")


def check_options(options: DataOptions) -> None:
    """Raises an `InputError` for table options that are invalid whatever the files hold.

    Args:
        options: The options.
    """
    if options.reward and options.reward_key:
        raise errors.InputError("Give --reward or --reward_key, not both.")
    for sql in filter(None, (options.reward, options.keep)):
        formulas.list_identifiers(sql)
    if options.interval:
        resampling.parse_interval(options.interval)
    if zone := options.time_zone:
        pl = import_polars()
        try:
            pl.Series([0], dtype=pl.Datetime).dt.replace_time_zone(zone)
        except pl.exceptions.ComputeError:
            matches = difflib.get_close_matches(zone, zoneinfo.available_timezones())
            example = matches[0] if matches else "America/Chicago"
            message = f"Unknown --time_zone {zone!r}. Give a name such as {example}."
            raise errors.InputError(message) from None


def read_sources(sources: Sequence[Any], options: DataOptions) -> list[Dataset]:
    """Reads tables. Invalid cells are not raised, but listed in each dataset's `table_report`.

    Args:
        sources: The sources for which `is_table` holds.
        options: The options that name columns and say how cells are written.

    Returns:
        One dataset for all the tables that have dates and no episode column, and one for each
        other table, in the order of `sources`.
    """
    tables = _load_sources(sources, options)
    empty_tables = [table for table in tables if not len(table)]
    if not (tables := [table for table in tables if len(table)]):
        raise errors.InputError(f"{empty_tables[0].name}: it has no rows")
    for table in tables:
        with wrap_read_errors(table.name):
            layouts.find_key_columns(table, options)
    with wrap_read_errors(_join_names(tables)):
        timestamps.convert_dates(tables, options)
        tables, notes = selection.select_tables(tables, options)
    if point := next(filter(points.is_point, tables), None):
        tables += [points.create_empty_point(table, point) for table in empty_tables]
    else:
        empty_names = [table.short_name for table in empty_tables]
        notes += format_count_note("files without rows", empty_names)
    datasets = []
    groups = merging.group_tables(tables)
    del table, tables, point  # Each group's cells are released once they are encoded.
    for group in groups:
        with wrap_read_errors(name := _join_names(group)):
            datasets.append(_read_group(name, group, options))
    return [datasets[0].add_notes(notes), *datasets[1:]]


def _join_names(tables: list[Table]) -> str:
    names = [table.name for table in tables]
    return " + ".join(names) if len(names) < 4 else f"{names[0]} and {len(names) - 1} more"


def _load_sources(sources: Sequence[Any], options: DataOptions) -> list[Table]:
    tables, real_paths = [], set()
    for number, source in enumerate(sources, 1):
        if not isinstance(source, str | os.PathLike):
            name = f"DataFrame {number}" if len(sources) > 1 else "DataFrame"
            with wrap_read_errors(name):
                table = file_formats.load_dataframe(source, options)
            tables.append(dataclasses.replace(table, name=name, title=name))
            continue
        path = files.resolve_path(source)
        if os.path.realpath(path) in real_paths:
            raise errors.InputError(f"{source} is given twice.")
        real_paths.add(os.path.realpath(path))
        with wrap_read_errors(os.fspath(source)):
            if not path.exists():
                raise errors.InputError("there is no such file or directory")
            tables += file_formats.load_tables(path, options)
    for table in tables:
        with wrap_read_errors(table.name):
            frames.drop_non_data_rows(table)
    return tables


def _read_group(name: str, tables: list[Table], options: DataOptions) -> Dataset:
    """Returns the dataset of one group of tables, and empties the list to release their memory."""
    table, roles, column_names, absent_columns = merging.merge_tables(tables, options)
    tables.clear()
    timeline = ordering.sort_rows(table, roles, absent_columns, options)
    _clear_failures(table)
    empty_columns = [column for column in roles.observations if not table[column].count()]
    description = "columns without any value, which are taken as 0"
    table.notes += format_count_note(description, empty_columns)
    task = encoding.infer_task(table, roles, options.action_type)
    rows, report = _encode_rows(table, roles, task, timeline.is_last, options)
    if roles.actions and not table.problems:
        rows = metadata_columns.attach_metadata(rows, table, roles, task, options.action_mask_key)
    if not table.problems and (roles.flag_columns or not roles.time):
        with table.collect_errors():
            rows = _normalize_vector_rows(table, rows, options)
    pairs = list(zip(roles.observations, roles.successors or roles.observations, strict=True))
    ignored = {column for pair in pairs if not table[pair[0]].count() for column in pair}
    missing_counts = {
        column: table[column].null_count() for column in roles.used_columns if column not in ignored
    }
    incomplete_columns = [pair[0] for pair in pairs if any(map(missing_counts.get, pair))]
    blank_counts = [missing_counts.get(column, 0) for column in roles.value_columns]
    is_sparse = len(incomplete_columns) > 1 and np.mean(blank_counts) > _SPARSE_FRACTION * len(
        table
    )
    interval_hint = ""
    if roles.time and not options.interval and (is_sparse or timeline.is_irregular):
        interval_hint = resampling.suggest_interval([table])
        table.notes += [f"many of its cells are blank. {interval_hint}"] if is_sparse else []
    missing_rows = sorted(missing_counts.items(), key=lambda pair: -pair[1])
    report = report._replace(
        problems=tuple(table.problems),
        missing_roles=_list_absent_roles(column_names, roles, options),
        empty_columns=tuple(empty_columns),
        units=tuple(pair for pair in table.units.items() if pair[0] in table.columns),
        row_count=len(table),
        time_zones=(table.time_zone,) if table.is_dated else (),
        missing_rows=tuple(pair for pair in missing_rows if pair[1]),
    )
    encoded = imputation.EncodedTable(
        name=name,
        rows=rows,
        task=task,
        locations=table.locations,
        notes=table.notes,
        missing_summary=imputation.describe_missing_cells(table, list(missing_counts)),
        incomplete_columns=incomplete_columns,
        times=table[roles.time].to_numpy() if table.is_dated else None,
        report=report,
        last_reward=options.last_reward,
    )
    table.columns.clear()
    dataset = imputation.create_dataset(encoded)
    if interval_hint and not any(episode.usable.any() for episode in dataset):
        problem = f"no two consecutive rows are complete. {interval_hint}"
        report = report._replace(problems=(*report.problems, problem))
    # A constraint without columns has the same violation rate under every policy.
    is_binding = options.keep and formulas.list_identifiers(options.keep)
    return dataclasses.replace(
        dataset,
        reward=options.reward,
        keep=options.keep if is_binding else "",
        sample_period=timeline.sample_period,
        table_report=report,
        is_table=True,
    )


def _clear_failures(table: Table) -> None:
    """Makes every failure a blank cell. The two differ only in resampling."""
    for name, column in table.columns.items():
        if column.dtype == import_polars().String:
            table[name] = column.replace(cells.FAILURE_LABEL, None)
        elif column.dtype.is_float() and column.is_nan().any():
            table[name] = column.fill_nan(None)


def _encode_rows(
    table: Table, roles: Roles, task: specs.Task, is_last: np.ndarray, options: DataOptions
) -> tuple[successors.Rows, TableReport]:
    is_empty = [not table[name].count() for name in roles.observations]
    observations = encoding.encode_columns(table, task.observations)
    observations[:, is_empty] = 0
    terminals, timeouts, rewards = (
        table[name].cast(float).to_numpy() if name else np.zeros(len(table))
        for name in (roles.terminal, roles.timeout, roles.reward)
    )
    # A blank flag may hide an episode's end, so the episode is cut there and the step is dropped.
    is_cut = is_last | np.isnan(terminals) | (timeouts != 0)
    is_terminal = terminals == 1
    has_next = ~is_cut & ~is_terminal
    next_observations = None
    if roles.successors:
        pairs = zip(task.observations, roles.successors, strict=True)
        next_parts = [part._replace(name=name) for part, name in pairs]
        next_observations = encoding.encode_columns(table, next_parts)
        next_observations[:, is_empty] = 0
        is_equal = np.isclose(next_observations[:-1], observations[1:], 0, 0, equal_nan=True)
        has_next[:-1] &= is_equal.all(axis=1)
    report = TableReport()
    if options.reward:
        with table.collect_errors():
            rewards = reward_formulas.compute_rewards(table, options.reward, has_next, is_terminal)
    if options.keep:
        with table.collect_errors():
            counts = reward_formulas.count_violations(table, options.keep, has_next)
            report = TableReport(violation_count=counts[0], checked_row_count=counts[1])
    if roles.actions:
        actions = encoding.encode_columns(table, task.actions)
    else:
        actions = np.zeros((len(table), 1), np.float32)
        descriptions = [(name, _describe_column(table[name])) for name in roles.observations]
        report = report._replace(columns=tuple(descriptions))
    is_complete = successors.find_complete_rows(actions) & ~np.isnan(rewards + terminals + timeouts)
    actions = np.nan_to_num(actions)
    actions = actions[:, 0].astype(np.int32) if task.discrete else actions
    with np.errstate(over="ignore"):
        rewards = rewards.astype(np.float32)
    steps = (observations, actions, rewards, is_terminal, is_cut)
    return successors.Rows(*steps, table.locations.numbers, next_observations, is_complete), report


def _normalize_vector_rows(
    table: Table, rows: successors.Rows, options: DataOptions
) -> successors.Rows:
    """Detects interleaved environments and drops autoreset rows, in `table` as in `rows`."""
    episode_ids = table.get_group_ids(table.episode_column) if table.episode_column else None
    if table.time_column:  # Distinct times order the rows, and equal ones have been merged.
        options = dataclasses.replace(options, num_envs=1)
    rows, notes = vector_envs.normalize_rows(rows, options, table.locations, episode_ids)
    table.notes += notes
    order = np.argsort(table.locations.numbers)
    table.select_rows(order[np.searchsorted(table.locations.numbers[order], rows.row_numbers)])
    return rows


def _list_absent_roles(
    column_names: list[str], roles: Roles, options: DataOptions
) -> tuple[tuple[str, str], ...]:
    """Returns each required role that no column has, with a message that says how to give it."""
    listing = f"Found: {', '.join(column_names)}"
    absent = []
    if not roles.actions:
        absent.append(("action", f"no column matches 'action*'. Give --action_keys. {listing}"))
    if not (roles.reward or options.reward):
        remedy = "Give a formula with --reward, or name a column with --reward_key"
        absent.append(("reward", f"no column is called reward. {remedy}. {listing}"))
    return tuple(absent)


def _describe_column(column: Any) -> str:
    if not column.count():
        return "no value"
    if column.dtype == import_polars().String:
        description = f"text: {specs.format_list(column.drop_nulls().unique().sort().to_list())}"
    else:
        description = f"numbers from {column.min():.6g} to {column.max():.6g}"
    return f"{description} ({column.null_count()} missing)" if column.has_nulls() else description
