"""The role that each observed column has in the dynamics models, for the user to check."""

from rem_tsrl import specs
from rem_tsrl.dynamics.analysis import AnalyzedDataset

_TITLES = {
    "outputs": "Outputs, which the actions affect",
    "uncertain": "Outputs or disturbances, which the data cannot tell apart",
    "disturbances": "Disturbances",
    "set_points": "Set points",
    "unused": "Unused",
}


def list_column_roles(dataset: AnalyzedDataset) -> dict[str, list[str]]:
    """Returns the column names of each role, with each set point as SETPOINT=MEASUREMENT.

    The roles are `outputs`, `uncertain`, `disturbances`, `set_points` and `unused`.

    Args:
        dataset: The dataset.
    """
    structure, columns = dataset.structure, dataset.task.state_columns
    names = specs.get_column_names(dataset.task.vectors)
    roles: dict[str, list[str]] = {role: [] for role in _TITLES}
    for loop in structure.loops:
        roles["set_points"].append("=".join(names[columns[entry]] for entry in loop))
    masks = {
        "outputs": structure.endogenous & dataset.plant_inputs,
        "uncertain": dataset.endogenous & dataset.plant_inputs,
        "disturbances": dataset.plant_inputs,
    }
    role_by_column = {
        column: role
        for role, mask in reversed(masks.items())
        for column, has_role in zip(columns, mask, strict=True)
        if has_role
    }
    set_point_columns = {columns[set_point] for set_point, _ in structure.loops}
    for column, name in enumerate(names):
        if column not in set_point_columns:
            roles[role_by_column.get(column, "unused")].append(name)
    return roles


def describe_column_roles(dataset: AnalyzedDataset) -> str:
    """Returns a line for each role that some column has, and the flags that correct them.

    Args:
        dataset: The dataset.
    """
    roles = list_column_roles(dataset)
    lines = [f"{_TITLES[role]}: {specs.format_list(roles[role])}." for role in roles if roles[role]]
    return "\n".join([*lines, "--endogenous, --exogenous and --setpoints correct these roles."])
