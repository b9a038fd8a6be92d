"""Evaluates the formulas of `--reward` and `--keep` on a table's rows."""

import numpy as np

from rem_tsrl import errors
from rem_tsrl.data import formulas
from rem_tsrl.data.tables.frames import Table


def compute_rewards(
    table: Table, sql: str, has_next: np.ndarray, terminals: np.ndarray
) -> np.ndarray:
    """Evaluates the reward formula, and notes the rows that it leaves without a reward.

    Args:
        table: The sorted table.
        sql: The formula.
        has_next: Of shape (row_count,), whether the next row is the row's successor.
        terminals: Of shape (row_count,), whether the row is terminal.

    Returns:
        Float64 of shape (row_count,), with NaN where the reward is undefined.
    """
    columns = _get_operands(table, sql)
    rewards = _evaluate_rows(table, sql, columns, has_next)
    is_missing = np.isnan(rewards)
    is_complete = np.ones(len(table), bool)
    for name in columns:
        is_complete &= table[name].is_not_null().to_numpy()
    undefined_rows = np.flatnonzero(is_missing & has_next & is_complete & np.roll(is_complete, -1))
    table.add_note("rows in which the reward is undefined, which are dropped", undefined_rows)
    terminal_rows = np.flatnonzero(is_missing & terminals)
    table.add_note("terminal rows without a reward, which are dropped", terminal_rows)
    return rewards


def count_violations(table: Table, sql: str, has_next: np.ndarray) -> tuple[int, int]:
    """Evaluates the constraint, and notes the rows that violate it.

    Args:
        table: The sorted table.
        sql: The constraint.
        has_next: Of shape (row_count,), whether the next row is the row's successor.

    Returns:
        The number of rows that violate it, and the number in which it has a value.
    """
    columns = _get_operands(table, sql)
    values = _evaluate_rows(table, sql, columns, has_next)
    if not formulas.is_condition(sql, columns):
        raise errors.InputError(f"--keep must be true or false in each row, but {sql} is a number")
    table.add_note("rows that break --keep", np.flatnonzero(values == 0))
    return int(np.sum(values == 0)), int(np.sum(~np.isnan(values)))


def _get_operands(table: Table, sql: str) -> dict[str, np.ndarray]:
    columns = [table[name] for name in formulas.find_used_columns(sql, list(table.columns))]
    return {
        column.name: (column if column.dtype.to_python() is str else column.cast(float)).to_numpy()
        for column in columns
    }


def _evaluate_rows(
    table: Table, sql: str, columns: dict[str, np.ndarray], has_next: np.ndarray
) -> np.ndarray:
    next_columns = {}
    for name, column in columns.items():
        missing = np.array(None if column.dtype == object else np.nan)
        next_columns[name] = np.where(has_next, np.roll(column, -1), missing)
    values = np.full(len(table), formulas.evaluate_formula(sql, columns, next_columns))
    if np.isnan(values).all():
        causes = [f". Column {name!r} has none" for name in columns if not table[name].count()]
        raise errors.InputError(f"the formula {sql} has a value in no row{''.join(causes)}")
    return values
