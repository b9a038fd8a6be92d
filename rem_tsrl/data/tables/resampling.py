"""Resamples irregular rows onto a regular grid of times, with a zero-order hold."""

import re

import numpy as np

from rem_tsrl import errors
from rem_tsrl.data.tables.frames import Table, import_polars

_UNIT_SECONDS = {"ms": 1e-3, "s": 1, "m": 60, "min": 60, "h": 3600, "d": 86400}
# The longest hold, in multiples of the interval or of the 90th-percentile step if that is longer.
MAX_HOLD_RATIO = 4
MAX_GRID_CELLS = 250_000_000
_MAX_UPSAMPLING_RATIO = 1000
_ROUND_INTERVALS = "1s 2s 5s 10s 15s 30s 1m 2m 5m 10m 15m 20m 30m 1h 2h 3h 6h 12h 1d".split()
_SAMPLE_COLUMNS = 32
TOLERANCE = 1e-6  # In intervals, so that 3 * 0.1 is no later than 0.3.


def parse_interval(text: str) -> tuple[float, str]:
    """Returns the number and the unit of an interval. The unit is "" for a plain number.

    Args:
        text: The value of `--interval`, such as "10m".
    """
    match = re.fullmatch(rf"(\d*\.?\d+) ?({'|'.join(_UNIT_SECONDS)})?", text.strip())
    if not (match and float(match[1])):
        raise errors.InputError(
            f"--interval must be a length such as 30s, 10m or 1h, or a number, not {text!r}"
        )
    return float(match[1]), match[2] or ""


def resolve_interval(text: str, is_dated: bool) -> float:
    """Returns an interval in the unit of the time column, which is seconds for dates.

    Args:
        text: The value of `--interval`. If it is empty, the result is 0.
        is_dated: Whether the times are dates, which need a unit. Plain numbers allow none.
    """
    if not text:
        return 0
    number, unit = parse_interval(text)
    if is_dated and not unit:
        raise errors.InputError(f"its times are dates, so --interval needs a unit, as in {text}m")
    if unit and not is_dated:
        raise errors.InputError("its times are plain numbers, so --interval must be one too")
    return number * _UNIT_SECONDS.get(unit, 1)


def suggest_interval(tables: list[Table]) -> str:
    """Returns a sentence that suggests the `--interval` at which most columns report.

    Args:
        tables: Tables that are sorted by time.
    """
    intervals = []
    for table in tables:
        for name in table.value_columns[:_SAMPLE_COLUMNS]:
            steps = np.diff(table[table.time_column].filter(table[name].is_not_null()).to_numpy())
            if (steps := steps[steps > 0]).size:
                values, counts = np.unique(steps.round(3), return_counts=True)
                has_mode = 4 * counts.max() > len(steps) and values[counts.argmax()] > 0
                intervals.append(values[counts.argmax()] if has_mode else np.median(steps))
    interval = float(np.quantile(intervals or [60], 0.5, method="lower"))
    text = _format_seconds(interval) if tables[0].is_dated else f"{float(f'{interval:.3g}'):g}"
    return f"To put its rows on one grid of times, give --interval, such as --interval {text}"


def _format_seconds(seconds: float) -> str:
    if seconds < 1:
        return f"{seconds * 1000:.3g}ms"
    for unit in "dhm":
        if seconds % _UNIT_SECONDS[unit] == 0:
            return f"{seconds / _UNIT_SECONDS[unit]:g}{unit}"
    return min(
        _ROUND_INTERVALS, key=lambda text: abs(np.log(resolve_interval(text, True) / seconds))
    )


def round_up(times: np.ndarray, interval: float) -> np.ndarray:
    """Returns the index of the first grid point at or after each time, of shape (row_count,).

    Args:
        times: Of shape (row_count,).
        interval: The grid's spacing, in the unit of `times`.
    """
    return np.ceil(times / interval - TOLERANCE)


def resample_rows(table: Table, interval: float) -> None:
    """Replaces the rows with one for each multiple of `interval`, holding each column's last value.

    Args:
        table: The table to modify, sorted by episode and time.
        interval: The grid's spacing, in the unit of the time column.
    """
    pl = import_polars()
    name = table.time_column
    has_time = table[name].is_not_null().to_numpy()
    table.add_note("rows without a time, which are left out", np.flatnonzero(~has_time))
    table.select_rows(np.flatnonzero(has_time))
    times, episode_ids = table[name].to_numpy(), table.get_group_ids(table.episode_column)
    steps = np.diff(times)
    is_same_episode = np.diff(episode_ids) == 0
    long_step = 0
    if is_same_episode.any():
        long_step = np.quantile(steps[is_same_episode], 0.9, method="lower")
    is_held = is_same_episode & (steps <= MAX_HOLD_RATIO * max(interval, long_step))
    # A row supplies the grid points from its own time up to the next row's.
    starts = round_up(times, interval)
    stops = np.floor(times / interval + TOLERANCE) + 1
    stops[:-1][is_held] = starts[1:][is_held]
    counts = stops - starts
    max_row_count = min(MAX_GRID_CELLS / len(table.columns), _MAX_UPSAMPLING_RATIO * len(times))
    if not 0 < (row_count := counts.sum()) <= max_row_count:
        raise errors.InputError(
            f"--interval would turn {len(times):,} rows into {row_count:,.0f}. "
            f"Give a {'longer' if row_count else 'shorter'} one"
        )
    description = "rows whose values last less than --interval, and may be skipped"
    table.add_note(description, np.flatnonzero(counts == 0))
    rows = np.repeat(np.arange(len(times)), counts.astype(int))
    filled = pl.all().forward_fill()
    if not is_same_episode.all():
        filled = filled.over(pl.Series(episode_ids))
    table.columns = table.frame.select(filled).to_dict()
    table.select_rows(rows)
    offsets = np.arange(len(rows)) - (np.cumsum(counts) - counts)[rows]
    table[name] = (starts[rows] + offsets) * interval


def get_file_periods(table: Table) -> dict[int, tuple[float, float]]:
    """Returns each file's first and last time, by file index.

    Args:
        table: The merged table.
    """
    pl = import_polars()
    file_indices = table.locations.get_file_index(slice(None))
    frame = pl.DataFrame({"file": file_indices, "time": table[table.time_column]})
    periods = frame.drop_nulls().group_by("file").agg(start=pl.min("time"), end=pl.max("time"))
    return {file_index: (start, end) for file_index, start, end in periods.rows()}


def clear_absent_columns(
    table: Table,
    absent_columns: dict[int, list[str]],
    file_periods: dict[int, tuple[float, float]],
) -> None:
    """Blanks held values at the times that are covered only by files without their column.

    Args:
        table: The resampled table to modify.
        absent_columns: By file index, the columns that only other files have.
        file_periods: The result of `get_file_periods` before resampling.
    """
    file_indices = table.locations.get_file_index(slice(None))
    grid = table[table.time_column].to_numpy()
    for name in set().union(*absent_columns.values()):
        lacking_files = [index for index, names in absent_columns.items() if name in names]
        is_blank = np.isin(file_indices, lacking_files)
        for index, (start, end) in file_periods.items():
            if index not in lacking_files:
                is_blank &= (grid < start) | (grid > end)
        table[name] = table[name].set(import_polars().Series(is_blank), None)
