"""The in-memory form of a table: Polars columns, the source location of each row, and notes."""

import contextlib
import dataclasses
import os
import re
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple, NoReturn

import numpy as np

from rem_tsrl import errors
from rem_tsrl.data.dataset import Locations

SUMMARY_LABEL = re.compile(r"(grand |sub)?(totals?|sum|average|mean):?", re.IGNORECASE)
_INDEX_COLUMN = "Unnamed: 0"  # As pandas names a saved index when it reads it back.
_MAX_COLUMNS = 10_000
_MAX_SUMMARY_ROWS = 3


class Placeholder(NamedTuple):
    """A text, such as `Bad`, that a column holds instead of a value.

    Attributes:
        text: The cell's text.
        column: The column's name.
        cell_count: How many cells of the column hold it.
        first_location: The entry of `Locations.numbers` for the first of them.
    """

    text: str
    column: str
    cell_count: int
    first_location: int


@dataclasses.dataclass(eq=False)
class Table:
    """A table that the reader transforms in place. Indexing by name gets or sets a column.

    A blank cell is null. A cell that reports a failure is NaN, or `cells.FAILURE_LABEL` in a text
    column. The two differ only in resampling, where a value is held across blank cells.

    Attributes:
        columns: One Polars Series by name. Replacing a column of a DataFrame instead would take
            time in proportion to the number of columns.
        locations: The line or row of the source that each row comes from.
        name: The source's name in messages.
        title: The sheet's title, or the file's name without its suffix.
        workbook: The workbook's path, if the table is a sheet.
        time_column: The column that orders the rows, if any.
        episode_column: The column of episode ids, if any.
        tag_column: In long format, the column that names each row's variable.
        is_dated: Whether the time column holds dates, as seconds since 1970.
        time_zone: The zone in which to show its dates: an IANA name, an offset such as "-0600", or
            empty if they have none.
        units: The unit of each column that states one.
        decimal_mark: "." or ",", or empty if it is still to be inferred from the cells.
        placeholders: The texts that were read as missing values.
        notes: What was dropped, repaired or ignored.
        problems: Deferred errors, any of which makes the table unfit for training.
    """

    columns: dict[str, Any]
    locations: Locations
    name: str = "DataFrame"
    title: str = "DataFrame"
    workbook: str = ""
    time_column: str = ""
    episode_column: str = ""
    tag_column: str = ""
    is_dated: bool = False
    time_zone: str = ""
    units: dict[str, str] = dataclasses.field(default_factory=dict)
    decimal_mark: str = "."
    placeholders: list[Placeholder] = dataclasses.field(default_factory=list)
    notes: list[str] = dataclasses.field(default_factory=list)
    problems: list[str] = dataclasses.field(default_factory=list)

    def __len__(self) -> int:
        return len(self.locations.numbers)

    def __getitem__(self, name: str) -> Any:
        return self.columns[name]

    def __setitem__(self, name: str, values: Any) -> None:
        """Sets a column to a Series, or to a NumPy array in which NaN is a blank cell."""
        self.columns[name] = import_polars().Series(name, values, nan_to_null=True)

    @property
    def frame(self) -> Any:
        """The columns as a Polars DataFrame, without a copy."""
        return import_polars().DataFrame(self.columns)

    @property
    def short_name(self) -> str:
        """The source's name without its directory."""
        return os.path.basename(self.name)

    @property
    def value_columns(self) -> list[str]:
        """The columns other than the time, the episode and the tag."""
        keys = (self.time_column, self.episode_column, self.tag_column)
        return [name for name in self.columns if name not in keys]

    def get_group_ids(self, *names: str) -> np.ndarray:
        """Returns for each row the first row with equal values, of shape (row_count,).

        Args:
            *names: The columns to compare. Empty names are skipped.
        """
        keys = {f"key {index}": self[name] for index, name in enumerate(names) if name}
        if not keys:
            return np.zeros(len(self), int)
        pl = import_polars()
        frame = pl.DataFrame(keys).with_row_index("row")
        return frame.select(pl.first("row").over(list(keys))).to_numpy()[:, 0].astype(int)

    def add_note(self, description: str, rows: Any) -> None:
        """Notes the count and the locations of some rows, if there are any.

        Args:
            description: What the rows have in common.
            rows: Their indices.
        """
        self.notes += self.locations.format_count_note(description, np.asarray(rows, int))

    def select_rows(self, rows: np.ndarray) -> None:
        """Replaces the rows with a selection of them.

        Args:
            rows: Row indices of shape (new_row_count,), which may repeat.
        """
        if not np.array_equal(rows, np.arange(len(self))):
            self.columns = self.frame[rows].to_dict()
            self.locations = self.locations.select_rows(rows)

    def format_cell(self, name: str, row: int) -> str:
        """Returns a cell's location and content, for the start of a message.

        Args:
            name: The cell's column.
            row: The cell's row index.
        """
        return f"{self.locations.format_row(row)}, column {name!r}: {self[name][int(row)]!r}"

    def reject_cell(self, name: str, row: int, reason: str) -> NoReturn:
        """Raises an `InputError` about one cell.

        Args:
            name: The cell's column.
            row: The cell's row index.
            reason: The rest of a sentence whose subject is the cell.
        """
        raise errors.InputError(f"{self.format_cell(name, row)} {reason}")

    @contextlib.contextmanager
    def collect_errors(self) -> Iterator[None]:
        """Returns a context that appends an `InputError` to `problems` instead of raising it."""
        try:
            yield
        except errors.InputError as error:
            self.problems.append(str(error))


def import_polars() -> Any:
    """Returns the `polars` module, which is part of the `tables` extra."""
    return errors.import_optional("polars", extra="tables")


def convert_dataframe(source: Any) -> Table:
    """Returns a DataFrame as a table.

    A pandas index becomes a column unless it is unnamed and holds sorted numbers.

    Args:
        source: A pandas or Polars DataFrame.
    """
    pl = import_polars()
    if not isinstance(source, pl.DataFrame):
        source = _label_index(source)
        normalize_names(source.columns)
        mixed_columns = [
            name
            for name, column in source.items()
            if column.dtype == object and column.dropna().map(type).nunique() > 1
        ]
        source = source.astype(dict.fromkeys(mixed_columns, "string"))
        source = pl.from_pandas(source, include_index=any(source.index.names))
    frame = source.with_columns(pl.selectors.float().fill_nan(None))
    frame.columns = normalize_names(frame.columns)
    return Table(frame.to_dict(), Locations("row", np.arange(len(frame))))


def _label_index(source: Any) -> Any:
    """Returns a pandas DataFrame whose index has a name if it can show the order of the rows."""
    if hasattr(source.index, "to_timestamp"):
        source = source.to_timestamp()
    index = source.index
    if index.name is not None or index.nlevels > 1 or _INDEX_COLUMN in source.columns:
        return source
    if index.dtype.kind in "Mm":
        return source.rename_axis(_INDEX_COLUMN if "time" in source.columns else "time")
    if index.dtype.kind not in "iuf":
        return source.set_axis(index.astype(str).rename(_INDEX_COLUMN))
    return source if index.is_monotonic_increasing else source.rename_axis(_INDEX_COLUMN)


def concatenate_tables(tables: list[Table]) -> Table:
    """Returns a table with the rows, notes and problems of several.

    Args:
        tables: Tables with the same columns in the same order.
    """
    frames = [table.frame for table in tables]
    numbers = np.concatenate([table.locations.numbers for table in tables])
    return dataclasses.replace(
        tables[0],
        columns=import_polars().concat(frames, how="vertical_relaxed", rechunk=False).to_dict(),
        locations=tables[0].locations._replace(numbers=numbers),
        units={name: unit for table in tables for name, unit in table.units.items()},
        notes=[note for table in tables for note in table.notes],
        problems=[problem for table in tables for problem in table.problems],
    )


def normalize_names(header: Iterable[Any]) -> list[str]:
    """Returns column names without padding, and with a numbered name for each blank one.

    Args:
        header: The names as the source has them.

    Raises:
        InputError: If there are too many, or two differ at most by case.
    """
    names = [str(name).strip() or f"column {number}" for number, name in enumerate(header, 1)]
    if len(names) > _MAX_COLUMNS:
        raise errors.InputError(f"it has {len(names):,} columns, and the limit is {_MAX_COLUMNS:,}")
    folded_names = set()
    for name in names:
        if name.casefold() in folded_names:
            raise errors.InputError(f"two columns are called {name!r}")
        folded_names.add(name.casefold())
    return names


def drop_non_data_rows(table: Table) -> None:
    """Drops empty rows and trailing rows of totals.

    Args:
        table: The table to modify.
    """
    is_data = np.zeros(len(table), bool)
    for column in table.columns.values():
        is_data |= column.is_not_null().to_numpy()
    data_rows = np.flatnonzero(is_data)
    table.add_note("empty rows", np.flatnonzero(~is_data[: data_rows.max(initial=0)]))
    for row in data_rows[::-1][:_MAX_SUMMARY_ROWS].tolist():
        if not any(
            SUMMARY_LABEL.fullmatch(str(column[row])) and (column == column[row]).sum() == 1
            for column in table.columns.values()
        ):
            break
        is_data[row] = False
        table.add_note("rows of totals, which are left out", [row])
    table.select_rows(np.flatnonzero(is_data))
