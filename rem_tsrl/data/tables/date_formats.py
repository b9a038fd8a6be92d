"""Parses dates that are written as text, and infers the order of day, month and year."""

import re
from typing import Any, NamedTuple, NoReturn

import numpy as np

from rem_tsrl.data.tables.frames import Table, import_polars

DAY_SECONDS = 86400
COMPACT_DATE = (
    r"^((?:19|20)\d\d)(0[1-9]|1[0-2])([0-2]\d|3[01])(?:[T _]?([0-2]\d)([0-5]\d)([0-5]\d)?(Z)?)?$"
)
CLOCK = (
    r"(?P<hour>[0-9]{1,2})(?:[:.](?P<minute>[0-9]{2})(?:[:.](?P<second>[0-9]{2}(?:[.,:][0-9]+)?))?)?"
    r"\s*(?:(?P<half>[AaPp])\.?[Mm]\b\.?)?"
)
_MONTHS = "jan feb mar apr may jun jul aug sep oct nov dec".split()
_MONTH = rf"(?i:{'|'.join(_MONTHS)})[a-zA-Z]*"
_WEEKDAY = r"(?i:mon|tue|wed|thu|fri|sat|sun)[a-zA-Z]*"
_DATE = (
    rf"^(?:{_WEEKDAY}[.,]? )?(?P<first>[0-9]{{1,4}}|{_MONTH})(?:st|nd|rd|th)?(?P<separator>[-/. ]+)"
    rf"(?P<middle>[0-9]{{1,2}}|{_MONTH})(?:st|nd|rd|th)?[-/., ]+(?P<last>[0-9]{{1,4}})"
)
_ZONE = r"[+-][0-9].*|[A-Za-z\[(].*"
_TIMESTAMP = rf"{_DATE}(?:(?:T|[\s,_:]+|\s+(?:-|at)\s+){CLOCK})?\s*(?P<zone>{_ZONE})?$"
_ISO_TIMESTAMP = re.compile(r"\d{4}-\d\d-\d\d([ T])\d\d:\d\d(:\d\d(?:\.\d+)?)?")
_ORDERS = {"dmy": "day first", "mdy": "month first", "ymd": "year first"}
_MIN_SECONDS = -200 * 365 * DAY_SECONDS  # `%Y` reads the year 26 as 26 AD, which is before this.


class Dates(NamedTuple):
    """A column of dates, whose order of day, month and year may be ambiguous.

    Attributes:
        readings: For each order in which every cell is valid, such as "dmy", the clock's readings
            in seconds since 1970, of shape (row_count,). A blank cell is NaN.
        zones: A Series of each cell's zone or offset as it is written, or null if it has none.
        default_order: The order to assume if the dates do not decide it, or "" if there is none.
        style: Equal for columns that are written alike, and so presumably have the same order.
    """

    readings: dict[str, np.ndarray]
    zones: Any
    default_order: str = ""
    style: str = ""


def is_date(text: str) -> bool:
    """Returns whether a text is a date, with or without a time of day.

    Args:
        text: A cell's text.
    """
    return bool(re.match(_TIMESTAMP, text)) and not re.fullmatch(r"[\d ]+(\.\d+)?", text)


def convert_to_seconds(dates: Any) -> np.ndarray:
    """Returns seconds since 1970, of shape (row_count,), with NaN for a blank cell.

    Args:
        dates: A Series of dates.
    """
    return (dates.dt.epoch("us") / 1e6).to_numpy()


def parse_dates(table: Table, name: str) -> Dates:
    """Returns the dates of a column of text or of a date type.

    Args:
        table: The table.
        name: The column.

    Raises:
        InputError: If a cell is not a date. The message suggests a `--time_format`.
    """
    pl = import_polars()
    texts = table[name]
    zones = pl.repeat(None, len(table), dtype=pl.String, eager=True)
    if texts.dtype != pl.String or not texts.count():
        if getattr(texts.dtype, "time_zone", None):
            zones = zones.fill_null("UTC")
        seconds = convert_to_seconds(texts) if texts.count() else np.full(len(table), np.nan)
        return Dates({"": seconds}, zones)
    first_row = texts.is_not_null().arg_max()
    if match := _ISO_TIMESTAMP.fullmatch(texts[first_row]):  # Several times faster than below.
        time_format = f"%Y-%m-%d{match[1]}%H:%M{':%S%.f' if match[2] else ''}"
        dates = texts.str.to_datetime(time_format, strict=False)
        if dates.count() == texts.count() and np.nanmin(convert_to_seconds(dates)) > _MIN_SECONDS:
            return Dates({"": convert_to_seconds(dates)}, zones)
    fields = _normalize_layout(texts).str.extract_groups(_TIMESTAMP).struct.unnest()
    orders, default_order = _list_orders(fields.row(first_row, named=True))
    clock_seconds = np.nan_to_num(compute_clock_seconds(fields), nan=0, posinf=np.inf)
    clock_seconds[clock_seconds > DAY_SECONDS] = np.nan
    readings, first_failures = {}, []
    for order in orders:
        seconds = _compute_days(fields, order) * DAY_SECONDS + clock_seconds
        invalid_rows = np.flatnonzero(np.isnan(seconds) & texts.is_not_null().to_numpy())
        first_failures += invalid_rows[:1].tolist()
        if not invalid_rows.size:
            readings[order] = seconds
    if not readings:
        _reject_date(table, name, max(first_failures), first_row)
    return Dates(
        readings, fields["zone"], default_order, f"{orders}{fields['separator'][first_row]}"
    )


def parse_formatted_dates(table: Table, name: str, time_format: str) -> Dates | None:
    """Returns the dates of a text column, or None if no cell has the format.

    Args:
        table: The table.
        name: The column.
        time_format: The value of `--time_format`.

    Raises:
        InputError: If only some cells have the format.
    """
    texts = table[name]
    zone_pattern = r"\s*((?:UTC|GMT)?[+-]\d\d?(?::?\d\d)?|[A-Z]+)$"
    zones = texts.str.extract(rf":\d\d(?:[.,]\d+)?(?:\s*[AP]M)?{zone_pattern}")
    zones = zones.replace(["AM", "PM"], None)
    # Polars skips the text of %Z, so a trailing zone is removed here and resolved later.
    time_format, zone_count = re.subn(r"\s*%[:#]?[zZ]$", "", time_format)
    if zone_count:
        zones, texts = texts.str.extract(zone_pattern), texts.str.replace(zone_pattern, "")
    if re.search(r"%[:#]*[zs+]", time_format):
        zones = zones.clear(len(zones)).fill_null("UTC")
    try:
        dates = texts.str.to_datetime(time_format, time_zone="UTC", strict=False)
    except import_polars().exceptions.PolarsError:
        return None
    seconds = convert_to_seconds(dates)
    if "%Z" in time_format or not (seconds > _MIN_SECONDS).any():
        return None
    if (rows := np.flatnonzero(~(seconds > _MIN_SECONDS) & texts.is_not_null().to_numpy())).size:
        table.reject_cell(name, int(rows[0]), "is not a time like the others")
    return Dates({"": seconds}, zones)


def compute_clock_seconds(fields: Any) -> np.ndarray:
    """Converts times of day to seconds since midnight.

    Args:
        fields: A DataFrame of text with the groups of the pattern `CLOCK`.

    Returns:
        Float64 of shape (row_count,): NaN where there is no time, and infinity where it is invalid.
    """
    hours = fields["hour"].cast(float).to_numpy()
    minutes = fields["minute"].cast(float).fill_null(0).to_numpy()
    seconds = fields["second"].str.replace("[,:]", ".").cast(float).fill_null(0).to_numpy()
    offsets = fields["half"].str.to_lowercase().replace_strict({"a": 0.0, "p": 12.0}, default=None)
    offsets = offsets.cast(float).to_numpy()
    has_half = ~np.isnan(offsets)
    is_invalid = (minutes >= 60) | (seconds >= 61) | (has_half & (hours > 12))
    hours = np.where(has_half, hours % 12 + offsets, hours)
    return np.where(is_invalid, np.inf, hours * 3600 + minutes * 60 + seconds)


def select_order(columns: list[Dates]) -> str:
    """Returns the order of day, month and year that columns share, or "" if it is ambiguous.

    Of the orders that are valid in every column, one is chosen if it alone makes the times
    continue from one day into the next.

    Args:
        columns: The dates of tables that are read together.
    """
    orders = [order for order in _ORDERS if all(order in dates.readings for dates in columns)]
    if len(orders) < 2:
        return orders[0] if orders else ""
    readings = [np.concatenate([dates.readings[order] for dates in columns]) for order in orders]
    if all(np.array_equal(readings[0], other, equal_nan=True) for other in readings[1:]):
        return orders[0]
    counts = list(map(_count_day_changes, readings))
    return orders[counts.index(max(counts))] if counts.count(max(counts)) == 1 else ""


def describe_order(order: str) -> str:
    """Returns the name of an order of day, month and year, such as "day first".

    Args:
        order: "dmy", "mdy" or "ymd".
    """
    return _ORDERS[order]


def suggest_format(text: str, order: str = "") -> str:
    """Returns the `--time_format` that a date appears to have.

    Args:
        text: The date.
        order: The order of its day, month and year, such as "dmy". By default the day comes first,
            unless a year of four digits does.
    """
    clock_format = "%I:%M" if re.search(r"(?i)(?<![a-z])[ap]m\b", text) else "%H:%M"
    for pattern, replacement in [
        (r"\d\d?:\d\d:\d\d\.\d+", f"{clock_format}:%S%.f"),
        (r"\d\d?:\d\d:\d\d", f"{clock_format}:%S"),
        (r"\d\d?:\d\d(?!$)|(?<![+-])\b\d\d?:\d\d", clock_format),
        (r"(?i)(?<![a-z])[ap]m\b", "%p"),
        (r"(?<=%[SMfp])( ?)([+-]\d\d:?\d\d|[A-Z]{3,5})$", r"\1%Z"),
        (rf"\b(?i:{'|'.join(_MONTHS)})\b", "%b"),
        (rf"\b{_MONTH}", "%B"),
        (rf"\b{_WEEKDAY}day\b", "%A"),
        (rf"\b{_WEEKDAY}", "%a"),
        (r"(?<!\d)\d{4}(?!\d)", "%Y"),
    ]:
        text = re.sub(pattern, replacement, text, count=1)
    order = order or ("ymd" if text.startswith("%Y") else "dmy")
    equivalents = {"m": "%[mbB]", "y": "%Y", "H": "%[HI]"}
    for field in order + "HMS":
        if not re.search(equivalents.get(field, f"%{field}"), text):
            text = re.sub(r"\d\d?", f"%{field}", text, count=1)
    return text


def _normalize_layout(texts: Any) -> Any:
    """Rewrites compact dates, `ctime` dates and times before dates in the usual layout."""
    if texts.str.contains(COMPACT_DATE).all():
        texts = texts.str.replace(COMPACT_DATE, "$1-$2-$3 $4:$5:$6$7")
        return texts.str.replace(r"( ::|:)(Z?)$", "$2")
    ctime = rf"^((?:{_WEEKDAY} )?{_MONTH} +\d\d?) (\d\d?:.*) (\d{{4}})$"
    time_first = r"^(\d\d?:[\d:.]+(?: ?[APap][Mm])?),? (.*)$"
    return texts.str.replace(ctime, "$1 $3 $2").str.replace(time_first, "$2 $1")


def _list_orders(fields: dict[str, str | None]) -> tuple[list[str], str]:
    """Returns the orders that one date's fields allow, and the one that is conventional."""
    first, middle, last = (fields[name] or "" for name in ("first", "middle", "last"))
    if first.isalpha():
        return ["mdy"], ""
    if len(first) == 4:
        return ["ymd"], ""
    orders = ["dmy"] if middle.isalpha() else ["dmy", "mdy"]
    is_day_first = middle.isalpha() or (fields["separator"] or "").startswith(".")
    return orders if len(last) == 4 else [*orders, "ymd"], "dmy" if is_day_first else ""


def _compute_days(fields: Any, order: str) -> np.ndarray:
    """Returns days since 1970 of shape (row_count,), or NaN where a date is invalid in `order`."""
    pl = import_polars()
    texts = dict(zip(order, fields["first", "middle", "last"], strict=True))
    day, month, year = (texts[field].cast(pl.Int32, strict=False) for field in "dmy")
    prefixes = texts["m"].str.head(3).str.to_lowercase()
    month = month.fill_null(prefixes.replace_strict(_MONTHS, range(1, 13), default=None))
    day, month, year = (field.fill_null(0).to_numpy() for field in (day, month, year))
    has_year = texts["y"].str.contains(r"^(\d\d|[12]\d{3})$").fill_null(False).to_numpy()
    year = np.where(year < 100, (year + 31) % 100 + 1969, year)  # As in POSIX: 1969 to 2068.
    months = ((year - 1970) * 12 + month - 1).astype("datetime64[M]")
    days = months.astype("datetime64[D]") + (day - 1).astype("timedelta64[D]")
    is_valid = has_year & (month >= 1) & (month <= 12) & (days.astype("datetime64[M]") == months)
    return np.where(is_valid, days.astype(float), np.nan)


def _count_day_changes(seconds: np.ndarray) -> int:
    """Counts the steps of usual length that lead from one day to the next."""
    seconds = np.unique(seconds[~np.isnan(seconds)])
    steps = np.diff(seconds)
    is_day_change = np.diff(seconds // DAY_SECONDS) == 1
    # Up to twelve consecutive days could as well be the first days of consecutive months.
    if not steps.size or (np.median(steps) >= DAY_SECONDS and len(seconds) <= 12):
        return 0
    return int(np.sum(is_day_change & (steps <= 1.5 * np.median(steps))))


def _reject_date(table: Table, name: str, row: int, first_row: int) -> NoReturn:
    if row != first_row:
        example = f"{table[name][first_row]!r} at {table.locations.format_row(first_row)}"
        table.reject_cell(name, row, f"is not a time like the others, such as {example}")
    table.reject_cell(
        name,
        row,
        "is not a time of a known form. Give its format, which may be "
        f"--time_format '{suggest_format(table[name][row])}', or give --time_key",
    )
