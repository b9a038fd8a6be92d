"""Converts time columns to numbers. Dates become seconds since 1970, in UTC."""

import collections
import re
from typing import Any

import numpy as np

from rem_tsrl import errors
from rem_tsrl.data.options import DataOptions
from rem_tsrl.data.tables import cells, date_formats, time_zones
from rem_tsrl.data.tables.date_formats import Dates
from rem_tsrl.data.tables.frames import Table, import_polars

_SERIAL_DATE_RANGE = (36526, 54789)  # The years 2000 to 2049, as days since 1900.
_NUMBER_PATTERN = r"^[-+]?[\d,]*\.?[\d,]*([eE][-+]?\d+)?$"


def convert_dates(tables: list[Table], options: DataOptions) -> None:
    """Converts each time column that holds dates, and sets its table's `is_dated`.

    The tables are converted together, as one file can show whether another's days come first.
    A column that cannot be read becomes blank, and its table gets a problem.

    Args:
        tables: The tables to modify.
        options: The options about times.
    """
    for table in tables:
        table.is_dated = bool(table.time_column) and _has_dates(table[table.time_column], options)
    tables = [table for table in tables if table.is_dated]
    parsed = _parse_columns(tables, options.time_format)
    by_style = collections.defaultdict(list)
    for dates in parsed.values():
        by_style[dates.style].append(dates)
    orders = {style: date_formats.select_order(columns) for style, columns in by_style.items()}
    has_zones = any(dates.zones.count() for dates in parsed.values())
    for table in tables:
        seconds = np.full(len(table), np.nan)
        if table in parsed:
            dates = parsed[table]
            with table.collect_errors():
                readings = _select_readings(table, dates, orders[dates.style])
                seconds = _convert_to_utc(table, readings, dates.zones, has_zones, options)
        table[table.time_column] = seconds


def convert_plain_times(table: Table, options: DataOptions) -> None:
    """Converts a time column that holds no dates. If it is invalid, the table gets a problem.

    Args:
        table: The table to modify, whose decimal mark is known.
        options: The options about times.
    """
    name = table.time_column
    times = np.full(len(table), np.nan)
    with table.collect_errors():
        if options.time_zone:
            raise errors.InputError(f"--time_zone needs dates, but column {name!r} has none")
        if table[name].dtype.is_temporal():
            table[name] = table[name].to_physical()
        times = cells.require_numbers(table, name)
    table[name] = times
    first, last = _SERIAL_DATE_RANGE
    if re.search("(?i)date|stamp", name) and ((times > first) & (times < last)).all():
        table.notes.append(
            f"{table.format_cell(name, 0)} may be a spreadsheet's serial date, but is read as a "
            "plain number. To use it as a date, save the column with a date format"
        )


def _has_dates(column: Any, options: DataOptions) -> bool:
    pl = import_polars()
    if column.dtype != pl.String:
        return column.dtype in (pl.Date, pl.Datetime)
    sample = column.drop_nulls().head(100)
    if 2 * sample.str.contains(_NUMBER_PATTERN).sum() < len(sample) or options.time_format:
        return True
    return len(sample) > 0 and column.str.contains(date_formats.COMPACT_DATE).all()


def _parse_columns(tables: list[Table], time_format: str) -> dict[Table, Dates]:
    """Returns each readable table's dates. `time_format` need only apply to some of the tables."""
    parsed, unformatted = {}, []
    for table in tables:
        column = table[table.time_column]
        with table.collect_errors():
            if not (time_format and column.dtype == import_polars().String and column.count()):
                parsed[table] = date_formats.parse_dates(table, table.time_column)
            elif dates := date_formats.parse_formatted_dates(table, table.time_column, time_format):
                parsed[table] = dates
            else:
                unformatted.append(table)
    for table in unformatted:
        name = table.time_column
        with table.collect_errors():
            if len(unformatted) == len(tables):
                row = table[name].is_not_null().arg_max()
                suggestion = date_formats.suggest_format(table[name][row])
                reason = f"does not match --time_format '{time_format}'. It may be '{suggestion}'"
                table.reject_cell(name, row, reason)
            parsed[table] = date_formats.parse_dates(table, name)
    return parsed


def _select_readings(table: Table, dates: Dates, shared_order: str) -> np.ndarray:
    if len(dates.readings) == 1:
        return next(iter(dates.readings.values()))
    row = table[table.time_column].is_not_null().arg_max()
    text = table[table.time_column][row]
    order = shared_order if shared_order in dates.readings else dates.default_order
    if order not in dates.readings:
        choices = [
            f"--time_format '{date_formats.suggest_format(text, order)}' "
            f"({date_formats.describe_order(order)})"
            for order in dates.readings
        ]
        table.reject_cell(table.time_column, row, f"is ambiguous. Give {' or '.join(choices)}")
    if "mdy" in dates.readings and "dmy" in dates.readings:
        table.notes.append(
            f"dates such as {text!r} are read {date_formats.describe_order(order)}. "
            "If not, give --time_format"
        )
    return dates.readings[order]


def _convert_to_utc(
    table: Table, readings: np.ndarray, zones: Any, has_zones: bool, options: DataOptions
) -> np.ndarray:
    """Converts `readings`. `has_zones` is whether any time of any table is written with a zone."""
    offsets = time_zones.compute_offsets(table, readings, zones, options.time_zone)
    table.time_zone = options.time_zone or time_zones.format_latest_offset(readings, offsets)
    is_local = np.isnan(offsets) & ~np.isnan(readings)
    if not is_local.any():
        return readings - offsets
    series_ids = table.get_group_ids(table.episode_column, table.tag_column)
    if options.time_zone:
        local = np.where(is_local, readings, np.nan)
        localized = time_zones.convert_local_times(table, local, series_ids, options.time_zone)
        return np.where(is_local, localized, readings - offsets)
    if zones.count() or (has_zones and not table.episode_column):
        reason = "has no zone, but other times have one. Give its zone with --time_zone"
        table.reject_cell(table.time_column, int(is_local.argmax()), reason)
    time_zones.check_clock_change(table, readings, series_ids, bool(options.interval))
    return readings
