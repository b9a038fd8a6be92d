"""Finds the columns' units, in the header or in rows below it."""

import re

from rem_tsrl.data.tables import cells, date_formats

SAMPLE_ROWS = 20
_MAX_UNIT_ROWS = 3
_NUMBER = re.compile(r"\W?[\d.,' ]*\d[.,]?([eE][+-]?\d+)?")
_BRACKETED_UNIT = re.compile(r"(.*?)\s*[\[(](?!\d+[\])])([^\[\]()]+)[\])]")
_SECONDS_PER_UNIT = {
    name: seconds
    for seconds, names in {
        0.001: "ms msec",
        1: "s sec secs second seconds",
        60: "min mins minute minutes",
        3600: "h hr hrs hour hours",
    }.items()
    for name in names.split()
}


def get_unit_seconds(unit: str) -> float:
    """Returns the length of a unit of time in seconds, or 0 if it is not recognized.

    Args:
        unit: A unit such as "min".
    """
    return _SECONDS_PER_UNIT.get(unit.casefold(), 0)


def split_unit(name: str) -> tuple[str, str]:
    """Returns a column's name without the unit in brackets that ends it, and that unit or "".

    Args:
        name: A name such as "Flow [m3/h]".
    """
    match = _BRACKETED_UNIT.fullmatch(name)
    return (match[1], match[2].strip()) if match else (name, "")


def find_unit_rows(names: list[str], rows: list[list[str]]) -> tuple[int, dict[str, str]]:
    """Finds the rows of units or descriptions that precede a table's data.

    Args:
        names: The column names.
        rows: The cells of up to `SAMPLE_ROWS` rows below the header. A blank cell is "".

    Returns:
        The number of such rows, and the units by column name, which are taken from the row with
        the shortest texts.
    """
    rows = [[cell.strip() for cell in row] for row in rows]
    count = 0
    while count < min(_MAX_UNIT_ROWS, len(rows)) and _is_unit_row(rows[count], rows[count + 1 :]):
        count += 1
    if not count:
        return 0, {}
    shortest = min(rows[:count], key=lambda row: max(map(len, row)))
    pairs = zip(names, shortest, strict=False)
    return count, {name: split_unit(text)[1] or text for name, text in pairs if text}


def _is_value(text: str) -> bool:
    return bool(_NUMBER.fullmatch(text)) or date_formats.is_date(text)


def _is_unit_row(row: list[str], later_rows: list[list[str]]) -> bool:
    """Returns whether `row` has no value, and has words above the values of `later_rows`."""
    if any(_is_value(text) and text != "1" for text in row):  # 1 is the unit of a ratio.
        return False
    word_count = sum(
        any(_is_value(later[index]) for later in later_rows if index < len(later))
        for index, text in enumerate(row)
        if text not in cells.NULL_TEXTS
        and not (cells.is_failure(text) or re.match(r"\W?\d(?!/)|.*\d:\d\d", text))
    )
    return word_count > row.count("1")
