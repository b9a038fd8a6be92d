"""Runs the trials that a Python file lists in TRIALS. A rerun skips the finished ones.

rem-tsrl sweep launch/tsrl_paper.py --root runs/tsrl --worker 0 --workers 4
rem-tsrl sweep launch/tsrl_paper.py --root runs/tsrl --status
"""

import collections
import sys
from typing import Any

from rem_tsrl import errors
from rem_tsrl.cli import command, flags
from rem_tsrl.workflows.sweep import sweep


def _run_sweep(*paths: str, status: bool = False, dry_run: bool = False, **keywords: Any) -> None:
    if len(paths) > 1:
        raise errors.InputError(f"Give one sweep file, not {len(paths)}.")
    trials = sweep(paths[0], dry_run=dry_run or status, **keywords)
    for trial in trials:
        settings = " ".join(f"{name}={value}" for name, value in trial["settings"].items())
        detail = f"{trial['trial']}  {settings if dry_run else trial['cause']}".rstrip()
        print(f"{trial['status']:8} worker {trial['worker']:<3} {detail}")
    counts = collections.Counter(trial["status"] for trial in trials)
    print(", ".join(f"{count} {name}" for name, count in counts.items()))
    assigned = [trial for trial in trials if trial["worker"] == keywords.get("worker", 0)]
    if not (status or dry_run) and any(trial["status"] != "done" for trial in assigned):
        sys.exit(1)


_FLAGS = {
    "root": flags.define_flag("The sweep's directory, local or on gs://."),
    "workers": flags.define_flag("The number of worker processes. By default 1.", int, low=1),
    "worker": flags.define_flag("The index of this worker, from 0.", int),
    "parallel": flags.define_flag(
        "Trials to run at once. By default, one for each core of a CPU.", int, low=1
    ),
    "status": flags.define_flag("Run nothing; print each trial's status.", bool),
    "dry_run": flags.define_flag("Run nothing; print each trial's worker and settings.", bool),
}
_GROUPS = [command.Group("Flags", _FLAGS)]
COMMAND = command.Command(__doc__, _run_sweep, _GROUPS, ("root",), positional="a sweep file")
