"""Encodes a DataFrame as a policy's input. It uses NumPy, which has the least overhead per call."""

from collections.abc import Collection
from typing import Any

import numpy as np

from rem_tsrl import errors, specs
from rem_tsrl.data import parts
from rem_tsrl.data.tables import cells, frames


def encode_columns(
    frame: Any, columns: parts.Parts, *, ignored: Collection[str] = (), lenient: bool = False
) -> np.ndarray:
    """Selects a DataFrame's columns by name, whatever their case and order, and encodes them.

    Args:
        frame: A pandas or Polars DataFrame. A named pandas index counts as columns.
        columns: The name of each column to select, and its labels if it has any.
        ignored: The names of columns that need not exist, and are encoded as 0.
        lenient: Whether an invalid cell is encoded as NaN instead of raising an `InputError`.

    Returns:
        Float32 of shape (row_count, len(columns)): numbers, or label indices. Blank cells are NaN.
    """
    if not hasattr(frame, "get_column") and any(frame.index.names):
        frame = frame.reset_index(allow_duplicates=True)
    names = frames.normalize_names(frame.columns)
    keys = dict(zip(map(str.casefold, names), frame.columns, strict=True))
    ignored_names = set(map(str.casefold, ignored))
    matrix = np.zeros((len(frame), len(columns)), np.float32)
    for index, part in enumerate(columns):
        if part.name.casefold() in ignored_names:
            continue
        if (key := keys.get(part.name.strip().casefold())) is None:
            raise errors.create_unknown_name_error("column", part.name, names)
        with np.errstate(over="ignore"):  # The caller rejects values that overflow to infinity.
            matrix[:, index] = _encode_cells(_convert_series(frame[key]), part, lenient)
    return np.where(np.isinf(matrix), np.nan, matrix) if lenient else matrix


def _convert_series(series: Any) -> np.ndarray:
    """Returns a numeric array, or an object array in which a blank cell is None."""
    if (values := series.to_numpy()).dtype.kind in "fiub":
        return values
    if hasattr(series, "iloc"):
        return series.to_numpy(object, na_value=None)
    return np.array(series.to_list(), object)


def _encode_cells(column: np.ndarray, part: specs.Part, lenient: bool) -> np.ndarray:
    is_blank = np.equal(column, np.array(None)) if column.dtype == object else np.isnan(column)
    if part.labels and isinstance(part.labels[0], str):
        keys = [
            str(cell).lower() if isinstance(cell, bool) else str(cell) for cell in column.tolist()
        ]
    else:
        values = _parse_numbers(column)
        keys = values.tolist()
    if part.labels:
        indices = {label: index for index, label in enumerate(part.labels)}
        values = np.where(is_blank, np.nan, [indices.get(key, np.nan) for key in keys])
    if not lenient and (invalid_rows := np.flatnonzero(~is_blank & ~np.isfinite(values))).size:
        row = invalid_rows[0]
        reason = "is not finite" if np.isinf(values[row]) else "is not a number"
        if part.labels:
            reason = f"is not among {specs.format_list(list(map(repr, part.labels)))}"
        cell = column.tolist()[row]
        raise errors.InputError(f"row {row}, column {part.name!r}: {cell!r} {reason}")
    return values


def _parse_numbers(column: np.ndarray) -> np.ndarray:
    if column.dtype != object:
        return column.astype(float)
    texts = [None if cell is None else str(cell) for cell in column]
    values, _ = cells.parse_numbers(frames.import_polars().Series(texts, dtype=str))
    return values.to_numpy()
