"""Summarizes a dataset in one streaming pass, and lists its likely faults.

rem-tsrl inspect --data hopper_medium-v2.hdf5 --plot returns.png
"""

from typing import Any

from rem_tsrl.cli import command, flags, output
from rem_tsrl.data.options import DataOptions
from rem_tsrl.storage.options import RunOptions
from rem_tsrl.workflows.inspect import ROLE_SETTINGS, inspect

_ROLE_TITLES = {"uncertain": "outputs or disturbances", "set_points": "set points"}


def _run_inspect(json: bool = False, **keywords: Any) -> None:
    summary = inspect(**keywords)
    columns = {} if json else summary.pop("columns", {})
    roles = {} if json else summary.pop("column_roles", {})
    output.print_result(summary, as_json=json)
    if columns:
        print()
        output.print_result({f"{name} ": content for name, content in columns.items()})
    if roles:
        print()
        output.print_result({_ROLE_TITLES.get(k, k): names or "none" for k, names in roles.items()})


_ROLES = flags.define_flag("Identify the outputs, disturbances and set points.", bool)
_FLAGS = {
    "data": flags.DATA,
    "json": flags.JSON,
    "plot": flags.define_flag("An image file in which to plot the episodes' returns."),
    "roles": flags.replace_default(_ROLES, "unless the dataset is large or wide"),
    **{name: RunOptions.get_fields()[name] for name in ROLE_SETTINGS},
}
_GROUPS = [command.Group("Flags", _FLAGS), command.Group("Reading", DataOptions.get_fields())]
COMMAND = command.Command(__doc__, _run_inspect, _GROUPS, required=("data",))
