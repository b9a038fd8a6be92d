"""Loads CSV, TSV, Excel and Parquet files as tables."""

import csv
import io
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from rem_tsrl import errors, files
from rem_tsrl.data.dataset import Locations, format_count_note
from rem_tsrl.data.options import DataOptions
from rem_tsrl.data.tables import cells, column_roles, frames, units
from rem_tsrl.data.tables.frames import Table, import_polars

_PARQUET_SUFFIXES = (".parquet", ".pq")
_WORKBOOK_SUFFIXES = (".xlsx", ".xlsm", ".xlsb", ".xls")
SUFFIXES = (".csv", ".tsv", ".txt", *_PARQUET_SUFFIXES, *_WORKBOOK_SUFFIXES)
_MAX_FILE_GIB = 8
_BATCH_CHARACTERS = 16 << 20
_SEPARATORS = ",;\t|"
_HEADER_SEARCH_LINES = 50
_SPACES = "[ '\N{NO-BREAK SPACE}\N{NARROW NO-BREAK SPACE}\N{RIGHT SINGLE QUOTATION MARK}]"
_SPACED_THOUSANDS = "^[-+\N{MINUS SIGN}]?" + rf"[1-9]\d{{0,2}}({_SPACES}\d{{3}})+([.,]\d+)?$"
_OVERFLOW_COLUMN = ""  # Follows the header's last column, to detect rows with too many cells.

# Yields the named columns as DataFrames of text, a batch of rows at a time.
_BatchReader = Callable[[list[str]], Iterable[Any]]


class _Header(NamedTuple):
    """The rows above a table's data: a title, the column names, and rows of units."""

    names: list[str]
    units: dict[str, str]
    title_numbers: list[int]
    unit_row_count: int
    row_count: int


def load_tables(path: files.Path, options: DataOptions) -> list[Table]:
    """Returns a file's table, or one table for each data sheet of a workbook.

    Args:
        path: A file whose suffix is one of `SUFFIXES`.
        options: The options that name columns and say how cells are written.
    """
    if path.stat().st_size > _MAX_FILE_GIB << 30:
        raise errors.InputError(f"tables are read whole, up to {_MAX_FILE_GIB} GiB. Split it.")
    if path.suffix.lower() in _WORKBOOK_SUFFIXES:
        return _load_workbook(path, options)
    if path.suffix.lower() in _PARQUET_SUFFIXES:
        content = path.read_bytes()
        column_roles.parse_header(list(import_polars().read_parquet_schema(content)), options)
        table = load_dataframe(import_polars().read_parquet(content), options)
    else:
        try:
            with files.open_local_copy(path) as copy:
                table = _load_text_file(copy, options)
        except UnicodeDecodeError as error:
            message = f"it is not UTF-8 text ({error}). Save it as CSV UTF-8"
            raise errors.InputError(message) from None
    table.name, table.title = str(path), path.name.removesuffix(path.suffix)
    return [table]


def load_dataframe(source: Any, options: DataOptions) -> Table:
    """Returns a DataFrame's table, without any rows of units.

    Args:
        source: A pandas or Polars DataFrame.
        options: The options that name columns.
    """
    column_roles.parse_header(list(map(str, source.columns)), options)
    table = frames.convert_dataframe(source)
    rows = table.frame.head(units.SAMPLE_ROWS).rows()
    texts = [["" if cell is None else str(cell) for cell in row] for row in rows]
    unit_row_count, table.units = units.find_unit_rows(list(table.columns), texts)
    table.add_note("rows of units or descriptions", range(unit_row_count))
    table.select_rows(np.arange(unit_row_count, len(table)))
    return table


def _parse_header(rows: list[list[str]], index: int, options: DataOptions) -> _Header:
    names = column_roles.parse_header(rows[index], options)
    unit_row_count, column_units = units.find_unit_rows(names, rows[index + 1 :])
    title_numbers = [number for number, row in enumerate(rows[:index], 1) if "".join(row).strip()]
    return _Header(names, column_units, title_numbers, unit_row_count, index + 1 + unit_row_count)


def _split_line(line: str, separator: str) -> list[str]:
    try:
        return next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
    except csv.Error:  # With the wrong separator, a long line exceeds the size limit of a cell.
        return []


def _open_text(path: files.Path) -> io.TextIOWrapper:
    stream: Any = path.open("rb")
    return io.TextIOWrapper(stream, encoding="utf-8-sig")


def _load_text_file(path: files.Path, options: DataOptions) -> Table:
    pl = import_polars()
    with _open_text(path) as file:
        lines = (file.read(1 << 20) + file.readline(1 << 22)).split("\n")
    pairs = itertools.product(lines[:_HEADER_SEARCH_LINES], _SEPARATORS)
    candidates = list(itertools.starmap(_split_line, pairs))
    best_index = column_roles.find_header(candidates, options)
    header_index, separator_index = divmod(best_index, len(_SEPARATORS))
    separator = _SEPARATORS[separator_index]
    rows = [_split_line(line, separator) for line in lines[: header_index + 1 + units.SAMPLE_ROWS]]
    header = _parse_header(rows, header_index, options)
    names = [*header.names, _OVERFLOW_COLUMN]
    column_ids = {name: str(index) for index, name in enumerate(names)}

    def read_batches(selected: list[str]) -> Iterator[Any]:
        with _open_text(path) as file:
            for _ in range(header.row_count):
                file.readline()
            while text := file.read(_BATCH_CHARACTERS) + file.readline():
                while text.count('"') % 2 and (rest := file.read(len(text)) + file.readline()):
                    text += rest  # A quoted cell may contain line breaks.
                batch = pl.scan_csv(
                    (separator.join(column_ids.values()) + "\n" + text).encode(),
                    separator=separator,
                    schema=dict.fromkeys(column_ids.values(), pl.String),
                    truncate_ragged_lines=True,
                ).select(pl.col(column_ids[name]).alias(name) for name in selected)
                is_padded = f"{separator} " in text[: 1 << 16]
                yield (batch.select(pl.all().str.strip_chars()) if is_padded else batch).collect()

    if next(read_batches([_OVERFLOW_COLUMN]), None) is None:
        return Table({}, Locations("line", np.zeros(0, int)))
    table = _build_table(read_batches, header._replace(names=names), "line", options)
    if (long_rows := table.columns.pop(_OVERFLOW_COLUMN).is_not_null().arg_true()).len():
        location = table.locations.format_row(long_rows[0])
        raise errors.InputError(f"{location} has more cells than the header")
    return table


def _load_workbook(path: files.Path, options: DataOptions) -> list[Table]:
    """Loads the largest sheet, and every sheet that shares a column with it."""
    errors.import_optional("fastexcel", extra="tables")
    texts, numbers = (
        import_polars().read_excel(
            path.read_bytes(),
            sheet_id=0,
            has_header=False,
            read_options={"dtypes": dtype, "skip_rows": 0},
            drop_empty_rows=False,
            drop_empty_cols=False,
            raise_if_empty=False,
        )
        for dtype in ("string", "float")
    )
    titles = [title for title, sheet in texts.items() if len(sheet)]
    if options.sheets:
        titles = [column_roles.get_column(titles, title, "sheet") for title in options.sheets]
    sheets, failures = {}, []
    for title in titles:
        try:
            sheets[title] = _convert_sheet(texts[title], numbers[title], options)
        except errors.InputError as error:  # A cover or a chart's data need not be a valid table.
            failures.append((texts[title].height * texts[title].width, title, error))
    largest = max(sheets.values(), key=lambda table: len(table) * len(table.columns), default=None)
    for size, title, cause in failures:
        if options.sheets or largest is None or 4 * size > len(largest) * len(largest.columns):
            raise errors.InputError(f"sheet {title!r}: {cause}. To skip it, give --sheets")
    if largest is None:
        raise errors.InputError("it has no rows")
    names = {name.casefold() for name in largest.columns if not column_roles.is_unnamed(name)}
    tables = {}
    for title, table in sheets.items():
        is_related = len(table) and names & set(map(str.casefold, table.columns))
        if table is largest or is_related or options.sheets:
            table.name = f"{path}[{title}]" if len(sheets) > 1 else str(path)
            table.title = title if len(sheets) > 1 else path.name.removesuffix(path.suffix)
            table.workbook = str(path)
            tables[title] = table
    skipped_titles = [title for title in titles if title not in tables]
    description = "sheets without rows in its columns, which are not read"
    largest.notes += format_count_note(description, skipped_titles)
    return list(tables.values())


def _convert_sheet(texts: Any, numbers: Any, options: DataOptions) -> Table:
    """Builds a table from one sheet, which was read once as text and once as numbers."""
    pl = import_polars()
    decimal_mark = options.decimal or "."
    rows = [[cell or "" for cell in row] for row in texts.head(_HEADER_SEARCH_LINES).rows()]
    header_index = column_roles.find_header(rows, options)
    header = _parse_header(rows[: header_index + 1 + units.SAMPLE_ROWS], header_index, options)
    body = slice(header.row_count, None)
    columns = {}
    for name, text, number in zip(header.names, texts[body], numbers[body], strict=True):
        is_rounded = text.cast(pl.Float64, strict=False) != number  # Text has only 9 decimals.
        text = number.cast(pl.String).zip_with(is_rounded.fill_null(False), text)
        localized = text.str.replace(".", decimal_mark, literal=True)
        columns[name] = localized.zip_with(number.is_not_null(), text)
    frame = pl.DataFrame(columns)
    table = _build_table(lambda selected: [frame[selected]], header, "row", options)
    table.decimal_mark = decimal_mark
    return table


def _build_table(
    read_batches: _BatchReader, header: _Header, unit: str, options: DataOptions
) -> Table:
    """Reads the rows. Numeric columns are parsed by batch, as their text is far larger."""
    names = header.names
    candidates = [name for name in names if name and not column_roles.is_key_name(name, options)]
    if len(candidates) <= 3 and not column_roles.list_actions(names, options):
        candidates = []  # In a long table, words among the numbers are other tags' values.
    numbers: dict[str, Any] = {}
    placeholders: dict[str, Any] = {}
    if candidates and options.decimal != ",":
        numbers, placeholders = _read_numeric_columns(read_batches, candidates, options)
    texts = _read_text_columns(read_batches, [name for name in names if name not in numbers])
    if not options.decimal and any(
        column.str.contains(r"^[+-]?\d*,\d+([eE][+-]?\d+)?$").any() for column in texts.values()
    ):  # If the comma is the decimal mark, then 1.234 is over a thousand.
        numbers, placeholders = _read_text_columns(read_batches, list(numbers)), {}
    columns = {name: (numbers if name in numbers else texts)[name] for name in names}
    locations = Locations(unit, header.row_count + 1 + np.arange(len(columns[names[0]])))
    table = Table(columns, locations, units=header.units, decimal_mark=options.decimal)
    for name, (rows, cell_texts) in placeholders.items():
        cells.record_placeholders(table, name, rows, cell_texts)
    unit_numbers = range(header.row_count - header.unit_row_count + 1, header.row_count + 1)
    table.notes += format_count_note(f"{unit}s above the header", header.title_numbers, unit)
    table.notes += format_count_note(f"{unit}s of units or descriptions", unit_numbers, unit)
    return table


def _read_text_columns(read_batches: _BatchReader, names: list[str]) -> dict[str, Any]:
    return import_polars().concat(map(_clean_cells, read_batches(names))).to_dict() if names else {}


def _read_numeric_columns(
    read_batches: _BatchReader, names: list[str], options: DataOptions
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Parses those of `names` that hold numbers and at most a minority of placeholders.

    Returns:
        Those columns, and the row indices and texts of each one's placeholders.
    """
    pl = import_polars()
    row_count = 0
    chunks: dict[str, list[Any]] = {name: [] for name in names}
    invalid_cells: dict[str, list[Any]] = {name: [] for name in names}
    for batch in read_batches(names):
        batch_texts = batch.to_dict()
        for values in batch.select(pl.col(list(chunks)).cast(pl.Float64, strict=False)):
            name, texts = values.name, batch_texts[values.name]
            chunks[name].append(values)
            if values.null_count() > texts.null_count():
                rows = (values.is_null() & texts.is_not_null()).arg_true()
                invalid_cells[name].append((row_count + rows.to_numpy(), texts.gather(rows)))
                if 2 * sum(len(rows) for rows, _ in invalid_cells[name]) > row_count + len(batch):
                    del chunks[name], invalid_cells[name]
        row_count += len(batch)
        if not chunks:
            break
    columns, placeholders = {}, {}
    for name in list(chunks):
        values = pl.concat(chunks.pop(name), rechunk=True).fill_nan(None)
        if invalid_cells[name]:
            row_chunks, text_chunks = zip(*invalid_cells[name], strict=True)
            texts = _clean_cells(pl.concat(text_chunks).to_frame()).to_series()
            rows = np.concatenate(row_chunks)[texts.is_not_null().to_numpy()]
            texts = texts.drop_nulls()
            are_missing = all(_is_missing_value(text, options) for text in texts.unique())
            if len(texts) > values.count() or not are_missing:
                continue
            values = values.scatter(rows, np.nan)
            placeholders[name] = (rows, texts)
        columns[name] = values
    return columns, placeholders


def _is_missing_value(text: str, options: DataOptions) -> bool:
    if options.missing:  # Once the codes are removed, the column's other texts may be labels.
        return text in options.missing or cells.is_failure(text)
    return cells.is_placeholder(text) and not frames.SUMMARY_LABEL.fullmatch(text)


def _clean_cells(frame: Any) -> Any:
    """Strips padding and spaces between thousands, and replaces `cells.NULL_TEXTS` with null."""
    pl = import_polars()
    stripped = pl.all().str.strip_chars()
    frame = frame.select(pl.when(~stripped.is_in(cells.NULL_TEXTS)).then(stripped))
    is_spaced = pl.all().str.contains(_SPACED_THOUSANDS)
    unspaced = pl.all().str.replace_all(_SPACES, "")
    return frame.select(pl.when(is_spaced).then(unspaced).otherwise(pl.all()))
