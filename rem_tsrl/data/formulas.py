"""Evaluates a reward or a constraint: one Polars SQL expression over a row and the next row."""

import functools
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from rem_tsrl import errors
from rem_tsrl.data.tables import formula_syntax
from rem_tsrl.data.tables.frames import import_polars

NEXT = "next_"


def find_used_columns(sql: str, columns: Sequence[str]) -> list[str]:
    """Returns the columns that a formula uses, in the current row or the next.

    Args:
        sql: The formula.
        columns: The available column names, whose order and case the result keeps.

    Raises:
        InputError: If the formula is invalid, or names another column.
    """
    used = {column for column, _ in _resolve_identifiers(sql, columns).values()}
    return [column for column in columns if column in used]


def evaluate_formula(
    sql: str, columns: Mapping[str, np.ndarray], next_columns: Mapping[str, np.ndarray]
) -> np.ndarray:
    """Evaluates a formula on each row.

    Args:
        sql: The formula.
        columns: Arrays of shape (row_count,) by name, of numbers or of text.
        next_columns: The same for the next rows, which the formula names with the prefix `next_`.

    Returns:
        Float64 of shape (row_count,), in which true is 1. It is NaN where the result is not
        finite, or a column that the formula names is NaN or None.
    """
    row_count = max(map(len, [*columns.values(), *next_columns.values()]), default=1)
    operands = _bind_operands(sql, columns, next_columns)
    values = np.full(row_count, _evaluate_expression(sql, operands).cast(float).to_numpy())
    for operand in operands.values():  # CASE WHEN would treat a missing value as false.
        values[operand.is_null().to_numpy()] = np.nan
    return np.where(np.isfinite(values), values, np.nan)


def is_condition(sql: str, columns: Mapping[str, np.ndarray]) -> bool:
    """Returns whether a formula's result is boolean.

    Args:
        sql: The formula.
        columns: Arrays of shape (row_count,) by name, which give the operands' types.
    """
    result = _evaluate_expression(sql, _bind_operands(sql, columns, columns))
    return result.dtype == import_polars().Boolean


def list_identifiers(sql: str) -> list[str]:
    """Returns the distinct names in a formula, spelled as it spells them.

    Args:
        sql: The formula.
    """
    return list(dict.fromkeys(_parse_formula(sql).meta.root_names()))


def _evaluate_expression(sql: str, operands: Mapping[str, Any]) -> Any:
    pl = import_polars()
    try:
        result = pl.DataFrame(operands).select(_parse_formula(sql)).to_series()
    except pl.exceptions.PolarsError as error:
        raise _create_error(sql, "cannot be computed", error) from None
    if not (result.dtype.is_numeric() or result.dtype == pl.Boolean):
        raise errors.InputError(f"the formula {sql} gives {result.dtype}, not a number")
    return result


@functools.lru_cache
def _parse_formula(sql: str) -> Any:
    pl = import_polars()
    try:  # Without the parentheses, `a b` would be `a` with the alias `b`.
        return pl.sql_expr(f"({formula_syntax.normalize_formula(sql)})")
    except pl.exceptions.PolarsError as error:
        raise _create_error(sql, "is not one SQL expression", error) from None


def _resolve_identifiers(sql: str, columns: Collection[str]) -> dict[str, tuple[str, bool]]:
    """Maps each identifier to its column, and to whether it refers to the next row."""
    references = {f"{NEXT}{column}".casefold(): (column, True) for column in columns}
    references |= {column.casefold(): (column, False) for column in columns}
    identifiers = list_identifiers(sql)
    for identifier in identifiers:
        if identifier.casefold() not in references:
            name = identifier.removeprefix(NEXT)
            cause = errors.create_unknown_name_error("column", name, dict.fromkeys(columns))
            raise errors.InputError(
                f"in the formula {sql}: {cause} "
                "Write a column's name in double quotes, and text in single quotes"
            )
    return {identifier: references[identifier.casefold()] for identifier in identifiers}


def _bind_operands(
    sql: str, columns: Mapping[str, np.ndarray], next_columns: Mapping[str, np.ndarray]
) -> dict[str, Any]:
    """Returns a Polars Series for each identifier."""
    pl = import_polars()
    operands = {}
    for identifier, (name, is_next) in _resolve_identifiers(sql, [*columns, *next_columns]).items():
        values = (next_columns if is_next else columns)[name]
        if values.dtype.kind in "OU":
            operands[identifier] = pl.Series(values.tolist(), dtype=pl.String)
        else:
            operands[identifier] = pl.Series(values.astype(float, copy=False), nan_to_null=True)
    return operands


def _create_error(sql: str, reason: str, cause: Exception) -> errors.InputError:
    return errors.InputError(f"the formula {sql} {reason}: {str(cause).strip().splitlines()[0]}")
