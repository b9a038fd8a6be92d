"""Converts a clock's readings to UTC, by their offsets, zone abbreviations or `--time_zone`."""

import datetime
import re
import zoneinfo
from typing import Any

import numpy as np

from rem_tsrl.data.tables.date_formats import DAY_SECONDS, convert_to_seconds
from rem_tsrl.data.tables.frames import Table, import_polars

ZONE_HINT = "If the clocks went back there, give the zone with --time_zone"
_HOUR_SECONDS = 3600
_OFFSET = re.compile(r"\(?(?:UTC|GMT)? ?([+-])(\d\d?)(?::?(\d\d))?\b")
# Hours from UTC. Abbreviations with no predominant meaning, such as IST and AST, need --time_zone.
_ABBREVIATIONS = {
    abbreviation: hours
    for hours, abbreviations in {
        -10: "HST",
        -9: "AKST",
        -8: "PST AKDT",
        -7: "MST PDT",
        -6: "CST MDT",
        -5: "EST CDT",
        -4: "EDT",
        0: "Z UTC GMT WET",
        1: "CET MEZ WEST BST",
        2: "CEST MESZ EET SAST",
        3: "EEST MSK",
        8: "AWST HKT SGT",
        9: "JST KST",
        9.5: "ACST",
        10: "AEST",
        10.5: "ACDT",
        11: "AEDT",
        12: "NZST",
        13: "NZDT",
    }.items()
    for abbreviation in abbreviations.split()
}


def compute_offsets(table: Table, readings: np.ndarray, zones: Any, time_zone: str) -> np.ndarray:
    """Resolves the zones that are written in a table's time column.

    Args:
        table: The table, which gets a note for each abbreviation whose meaning is assumed.
        readings: The clock's readings in seconds since 1970, of shape (row_count,).
        zones: A Series of each row's zone as it is written, or null if it has none.
        time_zone: The value of `--time_zone`, whose own abbreviations take precedence.

    Returns:
        Seconds ahead of UTC, of shape (row_count,), or NaN for a row that is in local time.
    """
    zone_offsets = {}
    if time_zone and zones.count():
        for seconds in np.arange(np.nanmin(readings) - 2e7, np.nanmax(readings) + 2e7, 5e6):
            date = datetime.datetime.fromtimestamp(seconds, zoneinfo.ZoneInfo(time_zone))
            zone_offsets[date.tzname()] = (date.utcoffset() or datetime.timedelta()).total_seconds()
    offsets: dict[str, float] = {}
    for text in zones.drop_nulls().unique(maintain_order=True):
        abbreviation = text.strip("()[]").upper()
        if match := _OFFSET.match(text):
            sign = -1 if match[1] == "-" else 1
            offsets[text] = sign * (int(match[2]) * _HOUR_SECONDS + int(match[3] or 0) * 60)
        elif abbreviation in zone_offsets:
            offsets[text] = zone_offsets[abbreviation]
        elif (hours := _ABBREVIATIONS.get(abbreviation)) is not None:
            offsets[text] = hours * _HOUR_SECONDS
            if hours:
                table.notes.append(f"{text} is read as UTC{hours:+g}. If not, give --time_zone")
        elif not time_zone:
            reason = f"has the zone {text!r}, whose offset is not known. Give --time_zone"
            table.reject_cell(table.time_column, zones.index_of(text), reason)
    return zones.replace_strict(offsets, default=None, return_dtype=float).to_numpy()


def format_latest_offset(readings: np.ndarray, offsets: np.ndarray) -> str:
    """Returns the offset of the latest time that has one, such as "-0600", or "" if none has.

    Args:
        readings: The clock's readings in seconds since 1970, of shape (row_count,).
        offsets: The result of `compute_offsets`, of shape (row_count,).
    """
    if np.isnan(times := readings - offsets).all():
        return ""
    offset = offsets[np.nanargmax(times)]
    hours, minutes = divmod(round(abs(offset) / 60), 60)
    return f"{'-' if offset < 0 else '+'}{hours:02}{minutes:02}"


def convert_local_times(
    table: Table, readings: np.ndarray, series_ids: np.ndarray, zone: str
) -> np.ndarray:
    """Converts local times to UTC. The order of the rows resolves an hour that occurs twice.

    Args:
        table: The table, for the location in an error.
        readings: The clock's readings in seconds since 1970, of shape (row_count,). NaN is skipped.
        series_ids: Of shape (row_count,), equal for the rows of one episode and tag.
        zone: An IANA time zone.

    Returns:
        Seconds since 1970 in UTC, of shape (row_count,).
    """
    pl = import_polars()
    microseconds = pl.Series(np.round(readings * 1e6), nan_to_null=True).cast(pl.Int64)
    dates = microseconds.cast(pl.Datetime("us"))
    earliest, latest = (
        convert_to_seconds(dates.dt.replace_time_zone(zone, ambiguous=rule, non_existent="null"))
        for rule in ("earliest", "latest")
    )
    if (skipped_rows := np.flatnonzero(np.isnan(earliest) & ~np.isnan(readings))).size:
        reason = f"was skipped by the clocks in {zone}. If they never change, give --time_zone UTC"
        table.reject_cell(table.time_column, int(skipped_rows[0]), reason)
    seconds = earliest.copy()
    is_ambiguous = earliest < latest
    candidates = np.flatnonzero(np.isin(series_ids, series_ids[is_ambiguous]) & ~np.isnan(earliest))
    candidates = candidates[np.argsort(series_ids[candidates], kind="stable")]
    series_starts = np.flatnonzero(np.diff(series_ids[candidates])) + 1
    for rows in np.split(candidates, series_starts) if candidates.size else ():
        if np.sign(np.diff(earliest[rows])).sum() < 0:  # The newest row is first.
            rows = rows[::-1]
        ambiguous_rows = rows[is_ambiguous[rows]]
        boundaries = np.flatnonzero(np.abs(np.diff(earliest[ambiguous_rows])) > DAY_SECONDS) + 1
        for hour_rows in np.split(ambiguous_rows, boundaries):
            steps = np.diff(earliest[hour_rows])
            # If the clock never goes back, a file that starts in this hour starts in the second.
            starts_file = hour_rows[0] == rows[0] and hour_rows[-1] != rows[-1]
            default = -1 if starts_file else len(hour_rows)
            last_index = [*np.flatnonzero(steps < 0), *np.flatnonzero(steps == 0), default][0]
            second_rows = hour_rows[last_index + 1 :]
            seconds[second_rows] = latest[second_rows]
    return seconds


def check_clock_change(
    table: Table, readings: np.ndarray, series_ids: np.ndarray, is_resampled: bool
) -> None:
    """Reports a backward step at night, as sorting would silently interleave a repeated hour.

    Args:
        table: The table, which gets a note or a problem.
        readings: Local times in seconds since 1970, of shape (row_count,).
        series_ids: Of shape (row_count,), equal for the rows of one episode and tag.
        is_resampled: Whether `--interval` is given, which would hide the repeated hour.
    """
    order = np.argsort(series_ids, kind="stable")
    steps = np.diff(readings[order])
    indices = np.flatnonzero((steps < 0) & (np.diff(series_ids[order]) == 0))
    rows = order[indices + 1]
    is_night = (readings[rows] + _HOUR_SECONDS) % DAY_SECONDS < 5 * _HOUR_SECONDS
    is_within_hour = (steps[indices] >= -_HOUR_SECONDS) & (steps[indices] < -_HOUR_SECONDS / 6)
    rows = rows[is_night & is_within_hour]
    if not rows.size or len(indices) > max(2, len(steps) / 1000, len(rows)):
        return
    reason = f"is before the row above it. {ZONE_HINT}, and otherwise --time_zone UTC"
    if is_resampled:
        table.problems.append(f"{table.format_cell(table.time_column, rows[0])} {reason}")
    elif np.count_nonzero(readings == readings[rows[0]]) == 1:  # Equal times are compared later.
        table.notes.append(f"{table.locations.format_row(rows[0])} {reason}")
