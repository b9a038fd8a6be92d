"""A sweep's directory: its plan, and one work directory for each trial."""

import hashlib
import json
import re
from typing import Any

from rem_tsrl import locks
from rem_tsrl.storage.workdir import CONFIG, Workdir

PLAN, FAILURE = "sweep.json", "failure.txt"
LABELS = ("method", "task")  # Keys of a trial that only label it in reports.

Trial = dict[str, Any]


def get_data_name(trial: Trial) -> str:
    """Returns the name of a trial's dataset. Several sources are joined by plus signs.

    Args:
        trial: The keywords of `train`, with any labels.
    """
    return " + ".join(trial["data"]) if isinstance(trial["data"], list) else str(trial["data"])


def remove_labels(trial: Trial) -> dict[str, Any]:
    """Returns the entries of a trial that are keywords of `train`.

    Args:
        trial: The keywords of `train`, with any labels.
    """
    return {name: value for name, value in trial.items() if name not in LABELS}


def get_directory_name(trial: Trial) -> str:
    """Returns the name of a trial's work directory, which does not depend on the other trials.

    Args:
        trial: The keywords of `train`, with any labels.
    """
    digest = hashlib.sha256(json.dumps(remove_labels(trial), sort_keys=True).encode()).hexdigest()
    data_name = "-".join(get_data_name(trial).strip("/").split("/")[-2:])
    return re.sub(r"[^\w.-]+", "_", f"{trial['algo']}-{data_name[-48:]}-{digest[:8]}")


def get_status(workdir: Workdir) -> tuple[str, str]:
    """Reads a trial's status from its work directory.

    Args:
        workdir: The trial's work directory, which need not exist.

    Returns:
        One of done, running, failed, stopped and missing, and the cause of a failure or "".
    """
    if workdir.has_file(FAILURE):
        return "failed", (workdir.path / FAILURE).read_text().strip().rpartition("\n")[2]
    if workdir.read_run_summary():
        return "done", ""
    if locks.is_locked(workdir.path):
        return "running", ""
    return "stopped" if workdir.has_file(CONFIG) else "missing", ""
