"""Parses a table's cells as numbers, flags and labels. No missing value is imputed here."""

import re
import unicodedata
from typing import Any

import numpy as np

from rem_tsrl import errors, specs
from rem_tsrl.data import outliers, parts
from rem_tsrl.data.tables.frames import Placeholder, Table, import_polars

FAILURE_LABEL = "\0"  # The equivalent of NaN in a text column.
NULL_TEXTS = ["", "NA", "N/A", "n/a", "#N/A", "NaN", "nan", "NULL", "null", "None"]
_BOOLEANS = {"true": 1.0, "false": 0.0, "yes": 1.0, "no": 0.0}
_NUMBER_PREFIX = re.compile(r"\W{0,2}\d")
_FRACTION_PREFIX = re.compile(r"\W{0,2}\d+[.,]\d")
_DATE_PREFIX = re.compile(r"\d+([-/])\d+\1\d+|.*\d:\d\d")
_FAILURE_TEXT = re.compile(
    r"bad(\W.*|_.*|input|quality)?|(i/?o|comms?|scan|calc|sensor)\W?(time\W?out|fail\w*|err\w*|off)"
    r"|no (good )?(data|sample|result|value)|not connect(ed)?|pt created|intf shut|invalid( data)?"
    r"|(over|under) ?range|out of serv\w*|err(or)?\W+\w*\d\w*\W?"
    r"|#(div/0|value|ref|num|null)!|\?{2,}",
    re.IGNORECASE,
)


def is_failure(text: str) -> bool:
    """Returns whether historians or spreadsheets write `text` for a failed measurement.

    Args:
        text: A cell's text.
    """
    return bool(_FAILURE_TEXT.fullmatch(text))


def is_placeholder(text: str) -> bool:
    """Returns whether `text` is a missing value, and not a malformed number, in a numeric column.

    Args:
        text: A cell's text.
    """
    return is_failure(text) or not (re.search(r"\d", text) or text.lower() in _BOOLEANS)


def get_failure_value(column: Any) -> str | float | None:
    """Returns what marks a failure in a column: `FAILURE_LABEL`, NaN, or else null.

    Args:
        column: A Series.
    """
    if column.dtype.is_float():
        return np.nan
    return FAILURE_LABEL if column.dtype == import_polars().String else None


def record_placeholders(table: Table, name: str, rows: np.ndarray, texts: Any) -> None:
    """Adds an entry to `table.placeholders` for each distinct text.

    Args:
        table: The table to modify.
        name: The column that holds the texts.
        rows: Their row indices, of shape (cell_count,).
        texts: A Series of one text for each of `rows`.
    """
    distinct = np.unique(texts.to_list(), return_index=True, return_counts=True)
    for text, index, count in zip(*(array.tolist() for array in distinct), strict=True):
        location = table.locations.numbers[rows[index]]
        table.placeholders.append(Placeholder(text, name, count, location))


def parse_numbers(
    column: Any, decimal_mark: str = ".", *, allow_booleans: bool = True
) -> tuple[Any, np.ndarray]:
    """Parses a column as numbers, which may have thousands separators.

    Args:
        column: A Series of any type.
        decimal_mark: "." or ",".
        allow_booleans: Whether to read the texts TRUE, FALSE, YES and NO as 1 and 0.

    Returns:
        A Float64 Series, and the row indices of the cells that are neither blank nor numbers.
    """
    pl = import_polars()
    if not has_text_type(column):
        return column.cast(pl.Float64), np.zeros(0, int)
    texts = convert_to_text(column).replace(FAILURE_LABEL, "NaN")
    swapped = texts  # With a decimal comma, a point must not pass as the decimal mark.
    if decimal_mark == ",":
        swapped = texts.str.replace_many([",", "."], [".", ","])
    values = swapped.cast(pl.Float64, strict=False)
    if values.null_count() > texts.null_count():
        texts = texts.str.replace("\N{MINUS SIGN}", "-", literal=True)
        separator = "." if decimal_mark == "," else ","
        grouped_pattern = rf"^[+-]?[1-9]\d{{0,2}}([{separator}]\d{{3}})+([{decimal_mark}]\d*)?$"
        is_valid = texts.str.contains(grouped_pattern) | ~texts.str.contains(f"[{separator}]")
        digits = texts.str.replace_all(separator, "", literal=True).str.replace(",", ".")
        values = digits.cast(pl.Float64, strict=False).set(~is_valid.fill_null(True), None)
        if allow_booleans:
            booleans = texts.str.to_lowercase().replace_strict(
                _BOOLEANS, default=None, return_dtype=pl.Float64
            )
            values = values.zip_with(values.is_not_null(), booleans)
    return values, (values.is_null() & texts.is_not_null()).arg_true().to_numpy()


def require_numbers(table: Table, name: str) -> np.ndarray:
    """Returns a column as float64 of shape (row_count,), in which a blank cell is NaN.

    Args:
        table: The table.
        name: The column.

    Raises:
        InputError: If a cell is neither blank nor a finite number.
    """
    values, invalid_rows = parse_numbers(table[name], table.decimal_mark)
    if invalid_rows.size:
        table.reject_cell(name, int(invalid_rows[0]), "is not a number")
    if (infinite_rows := values.is_infinite().arg_true()).len():
        table.reject_cell(name, int(infinite_rows[0]), "is not finite")
    return values.to_numpy()


def is_categorical(tables: list[Table], name: str, *, allow_booleans: bool) -> bool:
    """Returns whether a column holds labels, and not numbers with placeholders or typing errors.

    Args:
        tables: The tables that have the column.
        name: The column.
        allow_booleans: Whether TRUE, FALSE, YES and NO count as numbers.
    """
    if not any(has_text_type(table[name]) for table in tables):
        return False
    results = [
        parse_numbers(table[name], table.decimal_mark, allow_booleans=allow_booleans)
        for table in tables
    ]
    if sum(len(invalid_rows) - values.is_finite().sum() for values, invalid_rows in results) <= 0:
        return False
    texts = {text for table in tables for text in convert_to_text(table[name]).unique()}
    texts = {text for text in texts - {None, FAILURE_LABEL} if not is_failure(text)}
    if all(outliers.parse_number(text.replace(",", ".")) for text in texts):
        return False
    is_mostly_numeric = 2 * sum(bool(_NUMBER_PREFIX.match(text)) for text in texts) > len(texts)
    is_continuous = len(texts) > parts.MAX_DISCRETE_LEVELS or any(
        map(_FRACTION_PREFIX.match, texts)
    )
    return not (is_mostly_numeric and is_continuous)


def has_text_type(column: Any) -> bool:
    """Returns whether a column's type is neither numeric nor boolean.

    Args:
        column: A Series.
    """
    pl = import_polars()
    return not (column.dtype.is_numeric() or column.dtype in (pl.Boolean, pl.Null))


def convert_to_text(column: Any) -> Any:
    """Returns a column as a String Series, in which whole numbers have no decimals.

    Args:
        column: A Series of any type.
    """
    texts = column.cast(str)
    if has_text_type(column):
        return texts
    return texts.str.strip_suffix(".0").replace("NaN", FAILURE_LABEL)


def convert_to_numbers(table: Table, name: str) -> None:
    """Makes a column numeric. Cells that are no finite number become NaN.

    Placeholders are recorded, and any other such cell is added to `table.problems`.

    Args:
        table: The table to modify.
        name: The column.
    """
    values, invalid_rows = parse_numbers(table[name], table.decimal_mark)
    if invalid_rows.size:
        texts = convert_to_text(table[name]).gather(invalid_rows)
        is_missing = texts.is_in(list(filter(is_placeholder, texts.unique()))).to_numpy()
        record_placeholders(table, name, invalid_rows[is_missing], texts.filter(is_missing))
        if malformed_rows := invalid_rows[~is_missing].tolist():
            problem = f"{table.format_cell(name, malformed_rows[0])} is not a number"
            if len(malformed_rows) > 1:
                problem += f", nor are {len(malformed_rows) - 1} more of its cells"
            if _DATE_PREFIX.match(str(table[name][malformed_rows[0]])):
                table.problems.append(f"{problem}. If it is the time, give --time_key")
            else:
                table.problems.append(f"{problem}. Correct it, or give --missing")
        values = values.scatter(invalid_rows, np.nan)
    if (infinite_rows := values.is_infinite().arg_true()).len():
        table.problems.append(f"{table.format_cell(name, infinite_rows[0])} is not finite")
        values = values.scatter(infinite_rows, np.nan)
    table[name] = values


def convert_to_labels(table: Table, name: str, *, is_action: bool) -> None:
    """Makes a column text. Failure texts are missing in an action, and noted in other columns.

    Args:
        table: The table to modify.
        name: The column.
        is_action: Whether the column is an action.
    """
    table[name] = texts = convert_to_text(table[name])
    labels = texts.drop_nulls().unique().to_list()
    failures = list(filter(is_failure, labels))
    if not failures or "good" in map(str.casefold, labels):  # Beside Good, Bad is a label.
        return
    rows = texts.is_in(failures).arg_true().to_numpy()
    if is_action:
        record_placeholders(table, name, rows, texts.gather(rows))
        table[name] = texts.replace(failures, FAILURE_LABEL)
    else:
        table.notes.append(
            f"{table.format_cell(name, rows[0])} is read as a label. "
            f"If it stands for no value, give --missing={texts[int(rows[0])]!r}"
        )


def convert_to_flags(table: Table, name: str) -> None:
    """Makes a column 0, 1 or blank. Any other cell is added to `table.problems`.

    Args:
        table: The table to modify.
        name: The column.
    """
    flags = np.zeros(len(table))
    with table.collect_errors():
        values = require_numbers(table, name)
        if (invalid_rows := np.flatnonzero(~np.isin(values, (0, 1)) & ~np.isnan(values))).size:
            table.reject_cell(name, int(invalid_rows[0]), "is not 0, 1, TRUE or FALSE")
        flags = values
    table[name] = flags


def list_labels(table: Table, name: str) -> list[str]:
    """Returns a text column's distinct values, sorted.

    Args:
        table: The table.
        name: The column.

    Raises:
        InputError: If there are too many, or two differ only by case or Unicode form.
    """
    labels = table[name].drop_nulls().unique().sort().to_list()
    if len(labels) > specs.MAX_LABELS:
        raise errors.InputError(
            f"column {name!r} has {len(labels):,} different texts, such as {labels[0]!r}. "
            f"The limit is {specs.MAX_LABELS:,}"
        )
    check_spellings(table, name)
    return labels


def check_spellings(table: Table, name: str) -> None:
    """Raises an `InputError` if two of a column's texts differ only by case or Unicode form.

    Args:
        table: The table.
        name: A text column.
    """
    spellings: dict[str, str] = {}
    for label in table[name].drop_nulls().unique().sort():
        normalized = unicodedata.normalize("NFKC", label).casefold().rstrip(".\0")
        if (first_spelling := spellings.setdefault(normalized, label)) != label:
            location = table.locations.format_row(table[name].index_of(label))
            raise errors.InputError(
                f"{location}, column {name!r}: {label!a} differs from {first_spelling!a} only by "
                "case or spelling. Write both alike"
            )


def mark_missing_codes(table: Table, name: str, codes: tuple[str, ...]) -> None:
    """Marks as failures the cells that equal one of `codes`, as text or as a number.

    Args:
        table: The table to modify.
        name: The column.
        codes: The values of `--missing`.
    """
    numbers = [number for code in codes for number in outliers.parse_number(code)]
    values, _ = parse_numbers(table[name], table.decimal_mark)
    with np.errstate(over="ignore"):  # Messages show float32 values, which users copy as codes.
        matches = np.isin(values.to_numpy().astype(np.float32), np.array(numbers, np.float32))
    is_code = import_polars().Series(matches)
    if has_text_type(table[name]):
        texts = convert_to_text(table[name])
        table[name] = texts.set(is_code | texts.is_in(codes).fill_null(False), FAILURE_LABEL)
    elif is_code.any():
        table[name] = values.set(is_code, np.nan)


def infer_decimal_mark(table: Table, names: list[str]) -> None:
    """Sets `table.decimal_mark`, if it is empty. An ambiguous comma is added to `table.problems`.

    Args:
        table: The table to modify.
        names: The columns whose cells decide it.
    """
    if table.decimal_mark:
        return
    problems = []
    for mark in ",.":
        for name in (name for name in names if has_text_type(table[name])):
            rows = table[name].str.contains(rf"^[+-]?\d*[{mark}]\d+([eE][+-]?\d+)?$").arg_true()
            thousands_pattern = rf"^[+-]?[1-9]\d{{0,2}}[{mark}]\d{{3}}$"
            if not table[name].gather(rows).str.contains(thousands_pattern).all():
                table.decimal_mark = mark
                return
            if mark == "," and rows.len():
                problems.append(
                    f"{table.format_cell(name, rows[0])} may have a decimal comma or a thousands "
                    "comma. Say which with --decimal"
                )
    table.decimal_mark = "."
    table.problems += problems[:1]
