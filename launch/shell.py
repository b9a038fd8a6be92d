"""Runs external commands. Each is printed first, and a dry run only prints it."""

import shlex
import subprocess
import sys

from absl import flags

DRY_RUN = flags.DEFINE_bool("dry_run", False, "Only print the commands.")


def run_command(
    command: list[str],
    *,
    dry_run: bool,
    check: bool = True,
    capture: bool = False,
    echo: bool = True,
) -> subprocess.CompletedProcess[str]:
    """Runs `command`. Exits if it is not installed or, with `check`, if it fails."""
    if echo:
        print(shlex.join(command), flush=True)
    if dry_run:
        return subprocess.CompletedProcess(command, 0, "")
    try:
        result = subprocess.run(command, text=True, capture_output=capture)
    except FileNotFoundError:
        sys.exit(f"{command[0]} is not on the PATH.")
    if check and result.returncode:
        sys.exit(f"{command[0]} failed with status {result.returncode}.")
    return result
