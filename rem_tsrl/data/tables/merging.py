"""Merges the tables of one or more files into one, with a single type for each column."""

import collections
from typing import NamedTuple

import numpy as np

from rem_tsrl import errors, specs
from rem_tsrl.data.dataset import format_count_note
from rem_tsrl.data.options import DataOptions
from rem_tsrl.data.tables import cells, column_roles, frames, points, row_order, timestamps
from rem_tsrl.data.tables.column_roles import Roles
from rem_tsrl.data.tables.frames import Table, import_polars

_MAX_PLACEHOLDER_NOTES = 8
_MAX_POINT_MESSAGES = 20


class MergedTable(NamedTuple):
    """The result of `merge_tables`.

    Attributes:
        table: The rows of every file, in the columns that have a role.
        roles: The role of each column.
        column_names: The names of all columns, including those that are not read.
        absent_columns: By file index, the columns that only other files have.
    """

    table: Table
    roles: Roles
    column_names: list[str]
    absent_columns: dict[int, list[str]]


def group_tables(tables: list[Table]) -> list[list[Table]]:
    """Returns the groups of tables that each become one dataset, in the order of `tables`.

    Tables with dates and no episode column are one group, and so are points with plain times.

    Args:
        tables: Tables whose dates have been converted.
    """
    groups = collections.defaultdict[Table | str, list[Table]](list)
    for table in tables:
        if table.is_dated and not table.episode_column:
            groups["dated"].append(table)
        else:
            groups["points" if points.is_point(table) else table].append(table)
    return list(groups.values())


def merge_tables(tables: list[Table], options: DataOptions) -> MergedTable:
    """Returns one table of parsed cells from tables whose columns are matched by name.

    Args:
        tables: One group of `group_tables`. They are modified.
        options: The options that name columns and say how cells are written.
    """
    if len(tables) > 1:
        _assign_file_names(tables)
        tables = _align_names(tables)
    wide_tables, all_points = points.split_tables(tables, options)
    if all_points and (problems := [problem for table in tables for problem in table.problems]):
        raise errors.InputError("\n  ".join(_truncate_messages(problems)))  # A join needs times.
    names = list(
        dict.fromkeys(name for table in wide_tables + all_points for name in table.columns)
    )
    roles = column_roles.assign_roles(frames.normalize_names(names), tables[0], options)
    used_names = set(roles.used_columns)
    used_points = [point for point in all_points if point.value_columns[0] in used_names]
    sources = wide_tables + used_points
    _convert_columns(sources, roles, options)
    # Until the order of the rows is checked, a column without a role may identify their units.
    common_names = [] if used_points else _list_common_columns(wide_tables, used_names)
    absent_columns: dict[int, list[str]] = {}
    parts = list(wide_tables)
    if used_points:
        parts.append(joined := points.join_points(used_points, options))
        joined.notes, joined.problems = map(_truncate_messages, (joined.notes, joined.problems))
    for table in parts:
        absent = _select_columns(table, [*roles.used_columns, *common_names])
        file_indices = np.unique(table.locations.get_file_index(slice(None))).tolist()
        absent_columns |= dict.fromkeys(file_indices, absent)
        if absent and table in wide_tables:
            file_name = table.locations.files[file_indices[0]]
            description = f"columns that {file_name} lacks, which are missing there"
            table.notes += format_count_note(description, absent)
    merged = frames.concatenate_tables(parts)
    for point in all_points:
        if point.value_columns[0] not in used_names:
            merged.notes += point.notes
            merged.problems += point.problems
    if not merged.problems:
        row_order.check_row_order(merged, roles, names[0], options)
    _select_columns(merged, roles.used_columns)
    merged.notes += _describe_placeholders(sources, set(roles.value_columns), options.missing)
    unused = [name for name in names if name not in used_names]
    merged.notes += [*roles.notes, *format_count_note("columns that are not read", unused)]
    return MergedTable(merged, roles, names, absent_columns)


def _assign_file_names(tables: list[Table]) -> None:
    """Makes each table's locations, notes and problems name its file."""
    names = tuple(table.short_name for table in tables)
    if len(set(names)) < len(names):
        names = tuple(table.name for table in tables)
    for index, table in enumerate(tables):
        table.locations = table.locations.assign_file(index, names)
        table.notes = [f"{names[index]}: {note}" for note in table.notes]
        table.problems = [f"{names[index]} {problem}" for problem in table.problems]


def _align_names(tables: list[Table]) -> list[Table]:
    """Sorts dated tables by their start, and spells every column as the first table does."""
    if tables[0].is_dated:
        tables = sorted(tables, key=lambda table: (table[table.time_column].min() or 0, table.name))
    time_column = next(table.time_column for table in tables if len(table))
    spellings: dict[str, str] = {}
    for table in tables:
        names = {name: spellings.setdefault(name.casefold(), name) for name in table.columns}
        names[table.time_column] = time_column
        table.time_column = time_column
        table.columns = table.frame.rename(names).to_dict()
        table.units = {names[name]: unit for name, unit in table.units.items() if name in names}
        table.placeholders = [
            placeholder._replace(column=names[placeholder.column])
            for placeholder in table.placeholders
        ]
    return tables


def _list_common_columns(tables: list[Table], excluded: set[str]) -> list[str]:
    """Returns the columns, other than `excluded`, that every table has with the same type."""
    counts = collections.Counter(
        (name, column.dtype) for table in tables for name, column in table.columns.items()
    )
    return [
        name for (name, _), count in counts.items() if count == len(tables) and name not in excluded
    ]


def _truncate_messages(messages: list[str]) -> list[str]:
    if (excess := len(messages) - _MAX_POINT_MESSAGES) <= 0:
        return messages
    return [
        *messages[:_MAX_POINT_MESSAGES],
        f"{excess:,} more messages about its points are omitted",
    ]


def _select_columns(table: Table, names: list[str]) -> list[str]:
    """Restricts a table to `names`, and returns those that it lacked, which become blank."""
    absent = [name for name in names if name not in table.columns]
    for name in absent:
        table[name] = import_polars().repeat(None, len(table), eager=True)
    table.columns = {name: table[name] for name in names}
    return absent


def _convert_columns(tables: list[Table], roles: Roles, options: DataOptions) -> None:
    """Converts each column to times, flags, numbers or labels, alike in every table."""
    pl = import_polars()
    value_columns = set(roles.value_columns)
    tables_by_column = collections.defaultdict(list)
    for table in tables:
        names = [name for name in table.columns if name in value_columns]
        has_plain_times = table.time_column and not table.is_dated
        cells.infer_decimal_mark(table, [*names, table.time_column] if has_plain_times else names)
        for name in names:
            tables_by_column[name].append(table)
            if options.missing:
                cells.mark_missing_codes(table, name, options.missing)
        for name in table.columns.keys() & roles.flag_columns:
            cells.convert_to_flags(table, name)
        if has_plain_times:
            timestamps.convert_plain_times(table, options)
    actions = set(roles.actions)
    numeric_columns = {roles.reward, *(actions if options.action_type == "continuous" else ())}
    predecessors = dict(zip(roles.successors, roles.observations, strict=False))
    is_categorical: dict[str, bool] = {}
    for name in roles.value_columns:
        if name in predecessors:
            is_categorical[name] = is_categorical[predecessors[name]]
        else:
            allow_booleans = name in numeric_columns or name not in actions
            is_categorical[name] = cells.is_categorical(
                tables_by_column[name], name, allow_booleans=allow_booleans
            )
        for table in tables_by_column[name]:
            if is_categorical[name] and name in numeric_columns:
                with table.collect_errors():
                    cells.require_numbers(table, name)
                table[name] = np.zeros(len(table))
            elif is_categorical[name]:
                cells.convert_to_labels(table, name, is_action=name in actions)
            elif table[name].dtype not in (pl.Boolean, pl.Null):
                cells.convert_to_numbers(table, name)


def _describe_placeholders(
    tables: list[Table], names: set[str], codes: tuple[str, ...]
) -> list[str]:
    """Returns a note for each placeholder in the columns `names`, except those in `codes`."""
    by_text = collections.defaultdict(list)
    first_locations: dict[str, str] = {}
    for table in tables:
        for placeholder in table.placeholders:
            if placeholder.column in names and placeholder.text not in codes:
                by_text[placeholder.text].append(placeholder)
                location = table.locations.format_number(placeholder.first_location)
                first_locations.setdefault(placeholder.text, location)
    notes = []
    for text, entries in list(by_text.items())[:_MAX_PLACEHOLDER_NOTES]:
        columns = specs.format_list(list(dict.fromkeys(entry.column for entry in entries)))
        notes.append(
            f"cells of {text!r}, read as missing: {sum(entry.cell_count for entry in entries)} "
            f"(in {columns}, as at {first_locations[text]})"
        )
    remaining = list(by_text)[_MAX_PLACEHOLDER_NOTES:]
    return notes + format_count_note("other words that are read as missing", remaining)
