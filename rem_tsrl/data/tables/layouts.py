"""Finds a table's key columns: the time, the episode and, in long format, the tag."""

import re
from typing import Any

import numpy as np

from rem_tsrl import errors
from rem_tsrl.data.options import DataOptions
from rem_tsrl.data.tables import cells, column_roles, date_formats, units
from rem_tsrl.data.tables.frames import Table, import_polars

_ENVIRONMENT_COLUMN = "--num_envs"
_SAMPLE_SIZE = 7
# Excel stores a time of day as a time on its day zero.
_TIME_OF_DAY = rf"^(?:1899-12-3[01] |1900-01-01 )?{date_formats.CLOCK}"
_MIDNIGHT = r"[ T]00:00:00(\.0+)?$"


def find_key_columns(table: Table, options: DataOptions) -> None:
    """Sets a table's `episode_column`, `time_column` and `tag_column`, and its header's units.

    A key that is spread over several columns, such as a date and a time of day, becomes one column.

    Args:
        table: The table to modify.
        options: The options that name columns.
    """
    header_units = {name: units.split_unit(name)[1] for name in table.columns}
    table.units = {name: unit for name, unit in header_units.items() if unit} | table.units
    for key in (options.episode_key, options.time_key):
        if "," in key and key.strip().casefold() not in map(str.casefold, table.columns):
            names = [column_roles.get_column(table.columns, part) for part in key.split(",")]
            _combine_columns(table, names, key.strip())
    table.episode_column = column_roles.find_role_column("episode", table.columns, options)
    if options.num_envs > 1:
        table[_ENVIRONMENT_COLUMN] = np.arange(len(table)) % options.num_envs
        names = list(filter(None, (_ENVIRONMENT_COLUMN, table.episode_column)))
        table.episode_column = ",".join(names)
        _combine_columns(table, names, table.episode_column)
    if options.time_key != "none":
        table.time_column = _find_time_column(table, options)
    table.tag_column = _find_tag_column(table, options)


def _classify_times(column: Any) -> str:
    """Returns "clock", "date" or "datetime" for what most of a column holds, or else ""."""
    if not cells.has_text_type(column) or column.dtype.is_nested() or not column.count():
        return ""
    pl = import_polars()
    if column.dtype in (pl.Duration, pl.Binary, pl.Object):
        return ""
    column = column.drop_nulls()
    indices = np.unique(np.geomspace(1, len(column), _SAMPLE_SIZE).astype(int) - 1)
    texts = column.gather(indices).cast(str).to_list()
    clocks = [text for text in texts if re.fullmatch(rf"{_TIME_OF_DAY}( ?[A-Z+-]\S*)?", text)]
    if 2 * sum(":" in text for text in clocks) > len(texts):
        return "clock"
    if 2 * len(dates := list(filter(date_formats.is_date, texts))) <= len(texts):
        return ""
    has_clock = any(re.search(r":|\d \d\d?\.\d\d", re.sub(_MIDNIGHT, "", text)) for text in dates)
    return "datetime" if has_clock else "date"


def _find_time_column(table: Table, options: DataOptions) -> str:
    name = column_roles.find_role_column("time", table.columns, options)
    reserved = {table.episode_column, *column_roles.list_selected_columns(table.columns, options)}
    candidates = [column for column in table.columns if column not in reserved or column == name]
    candidates.sort(key=lambda column: (column != name, not column_roles.is_time_name(column)))
    contents = {column: _classify_times(table[column]) for column in candidates}
    datetimes, dates, clocks = (
        [column for column in candidates if contents[column] == content]
        for content in ("datetime", "date", "clock")
    )
    if not name or (name in clocks and not options.time_key):
        for column in datetimes:
            is_first = column == next(iter(table.columns))
            if column_roles.is_time_name(column) or is_first or _is_unique(table, column):
                return column
    if dates and clocks and name in ("", dates[0], clocks[0]):
        _combine_columns(table, [dates[0], clocks[0]], clocks[0])
        return clocks[0]
    if not name:
        likely = [column for column in candidates if contents[column]]
        likely += filter(column_roles.is_time_name, candidates)
        name = next((column for column in likely if _can_order(table, column, options)), "")
    if name in clocks:
        _convert_times_of_day(table, name)
    return name


def _can_order(table: Table, name: str, options: DataOptions) -> bool:
    """Returns whether a column that no flag or default name selects is the time."""
    if _is_unique(table, name):
        return True
    if not column_roles.is_time_name(name):
        return False
    # Repeated times are an error later, unless the table does not need this column.
    is_date = units.split_unit(name)[0].casefold().startswith("date")
    return (is_date and column_roles.is_export(table.columns, options)) or any(
        map(column_roles.is_tag_name, table.columns)
    )


def _is_unique(table: Table, name: str) -> bool:
    """Returns whether nearly every row of an episode has its own value in a column."""
    keys = import_polars().DataFrame(
        {"episode": table.get_group_ids(table.episode_column), "value": table[name]}
    )
    return table[name].count() > 0 and keys.n_unique() > 0.9 * len(table)


def _combine_columns(table: Table, names: list[str], combined_name: str) -> None:
    """Replaces columns with one that holds their texts, separated by spaces."""
    pl = import_polars()
    texts = []
    for name in names:
        content = _classify_times(table[name])
        column = cells.convert_to_text(table.columns.pop(name))
        if content == "date":
            column = column.str.replace(_MIDNIGHT, "")
        elif content == "clock":
            column = column.str.replace(r"^\d{4}-\d\d-\d\d ", "")
        texts.append(column)
    table[combined_name] = pl.select(pl.concat_str(texts, separator=" ")).to_series()
    table.placeholders = [entry for entry in table.placeholders if entry.column not in names]


def _convert_times_of_day(table: Table, name: str) -> None:
    """Converts times without a date to seconds, which keep increasing past midnight."""
    fields = table[name].cast(str).str.extract_groups(f"{_TIME_OF_DAY}$").struct.unnest()
    seconds = date_formats.compute_clock_seconds(fields)
    is_valid = np.isfinite(seconds)
    if (invalid_rows := np.flatnonzero(~is_valid & table[name].is_not_null().to_numpy())).size:
        table.reject_cell(name, int(invalid_rows[0]), "is not a time of day. Give --time_key")
    if np.nanmax(seconds) < date_formats.DAY_SECONDS:
        # After a gap of over 12 hours, time continues in the direction that most rows take.
        steps = np.diff(seconds[is_valid])
        direction = -1 if np.sign(steps).sum() < 0 else 1
        is_new_day = direction * steps < -3600
        days = np.cumsum(np.append(0, is_new_day))
        seconds[is_valid] += direction * days * date_formats.DAY_SECONDS
    table[name] = seconds


def _find_tag_column(table: Table, options: DataOptions) -> str:
    """Returns the column that names each row's variable, or "" if the table is not long."""
    if options.tag_key == "none":
        return ""
    if options.tag_key:
        if not table.time_column:
            raise errors.InputError("--tag_key needs a time column. Name it with --time_key")
        return column_roles.get_column(table.columns, options.tag_key)
    names = table.value_columns
    if column_roles.list_actions(names, options):
        return ""
    tags = list(filter(column_roles.is_tag_name, names))
    if tags and (options.value_key or any(map(column_roles.is_value_name, names))):
        if not table.time_column:
            raise errors.InputError(
                f"each row has one value of the tag in column {tags[0]!r}, but there is no time "
                "column. Name it with --time_key, or give --tag_key none"
            )
        # Of "tag" and "name", or of "_measurement" and "_field", the more specific one.
        return max(tags, key=lambda name: table[name].n_unique())
    if len(names) != 2 or not table.time_column or not cells.has_text_type(table[names[0]]):
        return ""
    tags = table[names[0]].cast(str).drop_nulls().unique().to_list()
    has_action = column_roles.list_actions(tags, options)
    is_repeated = table[table.time_column].n_unique() < 0.6 * len(table)
    return names[0] if has_action or is_repeated else ""
