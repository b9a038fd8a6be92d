"""Reads the columns that `--propensity_key` and `--action_mask_key` name."""

import numpy as np

from rem_tsrl import errors, specs
from rem_tsrl.data import action_metadata
from rem_tsrl.data.readers.successors import Rows
from rem_tsrl.data.tables import cells, column_roles
from rem_tsrl.data.tables.frames import Table


def attach_metadata(
    rows: Rows, table: Table, roles: column_roles.Roles, task: specs.Task, mask_pattern: str
) -> Rows:
    """Returns the rows with the table's propensities and action masks, which are not yet validated.

    Args:
        rows: The table's encoded rows.
        table: The table, with parsed cells.
        roles: The role of each column.
        task: The table's task.
        mask_pattern: The mask columns' name with `*` in place of the action's label, or "".
    """
    if roles.propensity:
        rows = rows._replace(propensities=_read_numbers(table, roles.propensity))
    if not mask_pattern:
        return rows
    action_metadata.check_discrete(task, "action_mask_key")
    if "*" not in mask_pattern:
        raise errors.InputError(
            f"--action_mask_key is {mask_pattern!r}, but a table has a mask column for each "
            "action. Give their name with `*` in place of the action, such as allowed_*"
        )
    names = [
        column_roles.get_column(
            table.columns, mask_pattern.replace("*", str(label)), "column in --action_mask_key"
        )
        for label in task.actions[0].labels
    ]
    return rows._replace(action_masks=np.column_stack([_read_numbers(table, n) for n in names]))


def _read_numbers(table: Table, name: str) -> np.ndarray:
    """Returns a column with NaN for a blank cell, shape (row_count,)."""
    if cells.has_text_type(table[name]):
        raise errors.InputError(f"column {name!r} must hold numbers, but has text")
    return table[name].cast(float).to_numpy()
