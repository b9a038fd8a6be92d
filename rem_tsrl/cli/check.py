"""Prints this machine's update and streaming rates, and compares its gradients with its CPU's.

rem-tsrl check
rem-tsrl check --algos tsrl --seeds 16
"""

import sys
from typing import Any

from rem_tsrl.cli import command, flags, output
from rem_tsrl.training.self_test import check


def _run_check(json: bool = False, **keywords: Any) -> None:
    output.print_result(result := check(**keywords), as_json=json)
    if not result["agrees"]:
        sys.exit("Error: this device's results differ from the CPU's. Do not train on it.")


_FLAGS = {
    "algos": flags.define_flag("The algorithms to test. By default rem,tsrl.", tuple[str, ...]),
    "seeds": flags.define_flag("The number of seeds trained at once. By default 1.", int, low=1),
    "json": flags.JSON,
}
COMMAND = command.Command(__doc__, _run_check, [command.Group("Flags", _FLAGS)])
