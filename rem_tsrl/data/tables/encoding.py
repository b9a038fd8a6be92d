"""Infers the task from a sorted table's columns, and encodes its rows as arrays."""

from collections.abc import Sequence

import numpy as np

from rem_tsrl import errors, specs
from rem_tsrl.data import outliers, parts
from rem_tsrl.data.tables import cells
from rem_tsrl.data.tables.column_roles import Roles
from rem_tsrl.data.tables.frames import Table, import_polars


def infer_task(table: Table, roles: Roles, action_type: str) -> specs.Task:
    """Returns a task with one part for each observed column and each action column.

    Args:
        table: The table, with parsed cells. Invalid columns are added to its problems.
        roles: The role of each column.
        action_type: "discrete", "continuous", or "" to infer it.
    """
    if len(roles.actions) > 1 and action_type == "discrete":
        raise errors.InputError(f"a discrete action is one column, not {roles.actions}")
    pairs = zip(roles.observations, roles.successors or roles.observations, strict=True)
    observations = tuple(_infer_observation(table, *pair) for pair in pairs)
    actions = [specs.Part(name, "continuous") for name in roles.actions or [""]]
    for index, name in enumerate(roles.actions):
        with table.collect_errors():
            actions[index] = _infer_action(table, name, action_type, len(actions) == 1)
    return specs.Task(observations, tuple(actions))


def encode_columns(table: Table, columns: Sequence[specs.Part]) -> np.ndarray:
    """Encodes columns as numbers or label indices, with NaN for a missing cell.

    Args:
        table: The table, with parsed cells.
        columns: The part that describes each column.

    Returns:
        Float32 of shape (row_count, len(columns)).
    """
    pl = import_polars()
    transposed = np.zeros((len(columns), len(table)), np.float32)
    for values, part in zip(transposed, columns, strict=True):
        column = table[part.name]
        if part.labels:
            label_type = str if isinstance(part.labels[0], str) else float
            indices = {label_type(label): index for index, label in enumerate(part.labels)}
            column = column.cast(label_type).replace_strict(
                indices, default=None, return_dtype=pl.Int64
            )
        if not cells.has_text_type(column):  # Text without labels is among the table's problems.
            with np.errstate(over="ignore"):  # Infinite values are rejected before training.
                values[:] = column.cast(float).to_numpy()
    return np.ascontiguousarray(transposed.T)


def _infer_observation(table: Table, name: str, successor: str) -> specs.Part:
    with table.collect_errors():
        if table[name].dtype != import_polars().String:
            outliers.check_float32_precision(table[name].cast(float).to_numpy(), [name])
        elif labels := {*cells.list_labels(table, name), *cells.list_labels(table, successor)}:
            return specs.Part(name, "category", labels=tuple(sorted(labels)))
    return specs.Part(name, "vector")


def _infer_action(table: Table, name: str, action_type: str, is_only_action: bool) -> specs.Part:
    pl = import_polars()
    column = table[name]
    continuous = specs.Part(name, "continuous")
    if not column.count():
        raise errors.InputError(f"column {name!r} is an action, but has no value")
    if action_type == "continuous":
        return continuous
    if column.dtype == pl.String:
        return parts.create_labelled_part(name, cells.list_labels(table, name))
    if column.dtype == pl.Boolean:
        return parts.create_labelled_part(name, (False, True))
    values = column.drop_nulls().to_numpy()
    outliers.check_float32_precision(values, [name])
    distinct = np.unique(values)
    if not action_type and len(distinct) > parts.MAX_DISCRETE_LEVELS:
        return continuous
    levels = [int(level) if level.is_integer() else level for level in distinct.tolist()]
    part = parts.create_labelled_part(name, levels)
    if not is_only_action:
        return part if part.kind == "switch" else continuous
    if action_type or part.has_index_labels:
        return part._replace(kind="label")
    if len(levels) == 1 or float in map(type, levels):
        return continuous
    raise errors.InputError(
        f"column {name!r} holds only {levels}. Give --action_type "
        "discrete if these are the choices, or continuous if values between are allowed"
    )
