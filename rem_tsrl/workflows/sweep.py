"""`sweep`: a list of trials, divided among workers that do not communicate."""

import glob
import hashlib
import json
import os
import runpy
import subprocess
import sys
from collections.abc import Iterable
from typing import Any

from rem_tsrl import errors, imports, specs
from rem_tsrl.storage import sweep_plan
from rem_tsrl.storage.options import RunOptions
from rem_tsrl.storage.records import CodeRecord
from rem_tsrl.storage.sweep_plan import Trial
from rem_tsrl.storage.workdir import CONFIG, SUMMARY, Workdir
from rem_tsrl.training import stopping
from rem_tsrl.workflows import scheduling
from rem_tsrl.workflows.train import compute_code_record, validate_settings


def sweep(
    trials: str | os.PathLike[str] | Iterable[Trial],
    root: str | os.PathLike[str],
    *,
    worker: int = 0,
    workers: int = 1,
    parallel: int = 0,
    dry_run: bool = False,
) -> list[dict[str, Any]]:
    """Runs this worker's unfinished trials.

    Args:
        trials: Dicts of `train`'s keywords, or a Python file that lists them in `TRIALS`. The
            optional keys `method` and `task` label a trial in reports.
        root: The directory for the plan and for each trial's work directory.
        worker: This worker's index. It runs `trials[worker::workers]`.
        workers: The number of workers.
        parallel: The largest number of this worker's trials that run at once. On a CPU each is a
            process. On an accelerator, those that differ only in seeds or numeric settings train
            in one program. 0 means one for each core of a CPU if `workers` is 1, and otherwise 1.
        dry_run: Whether to only validate the trials and read their status.

    Returns:
        For each trial of any worker, a dict of `trial` (its directory's name), `worker`,
        `settings`, `status` and `cause` (of a failure).
    """
    if not 0 <= worker < workers:
        raise errors.InputError(f"worker must be from 0 to {workers - 1}, not {worker}.")
    if parallel < 0:
        raise errors.InputError(f"parallel must be at least 0, not {parallel}.")
    directory = Workdir(root)
    plan = _rename_edited_trials(_create_plan(trials), directory)
    if not dry_run:
        directory.write_json(sweep_plan.PLAN, plan)
        pending = []
        for name, trial in list(plan.items())[worker::workers]:
            workdir = Workdir(directory.path / name)
            if sweep_plan.get_status(workdir)[0] != "done" or _has_newer_data(trial, workdir):
                pending.append(sweep_plan.remove_labels(trial) | {"workdir": str(workdir)})
        if not parallel:  # Several workers may already share this machine.
            parallel = scheduling.compute_default_parallelism(pending) if workers == 1 else 1
        with stopping.catch_stop_signals() as stop_event:
            scheduling.run_trials(pending, parallel, stop_event)
        if stop_event.is_set():
            raise errors.StoppedError("The sweep was stopped. The same command resumes it.")
    rows = []
    for index, (name, trial) in enumerate(plan.items()):
        status, cause = sweep_plan.get_status(Workdir(directory.path / name))
        row = {"trial": name, "worker": index % workers, "settings": trial}
        rows.append(row | {"status": status, "cause": cause})
    return rows


def _create_plan(trials: str | os.PathLike[str] | Iterable[Trial]) -> dict[str, Trial]:
    """Returns the validated trials as JSON values, by the name of their work directory."""
    if isinstance(trials, str | os.PathLike):
        try:
            trials = runpy.run_path(os.fspath(trials))["TRIALS"]
        except Exception as error:  # The user's file may raise anything.
            raise errors.InputError(f"Cannot take TRIALS from {trials}: {error!r}") from error
    plan: dict[str, Trial] = {}
    for entries in json.loads(json.dumps(list(trials), default=_serialize_value)):
        trial = {name: value for name, value in entries.items() if value is not None}
        if "data" not in trial:
            raise errors.InputError(f"A trial needs `data`: {trial}")
        trial.setdefault("algo", "auto")
        names = trial.keys() - {"algo", "data", "callback", *sweep_plan.LABELS}
        validate_settings(trial["algo"], {name: trial[name] for name in names})
        if plan.setdefault(sweep_plan.get_directory_name(trial), trial) is not trial:
            raise errors.InputError(f"Two trials have the same settings: {trial}")
    return plan


def _rename_edited_trials(plan: dict[str, Trial], root: Workdir) -> dict[str, Trial]:
    """Gives a new directory to each trial whose user-defined code changed after it began."""
    workdirs = {name: Workdir(root.path / name) for name in plan}
    stored = {
        name: record
        for name, workdir in workdirs.items()
        if workdir.has_file(CONFIG) and (record := workdir.read_run_config().code).checksums
    }
    new_names = {}
    for name, current in zip(
        stored, _compute_code_records([plan[name] for name in stored]), strict=True
    ):
        if changes := stored[name].list_changes(current):
            digest = hashlib.sha256(json.dumps(current.checksums, sort_keys=True).encode())
            new_names[name] = f"{name}-{digest.hexdigest()[:8]}"
            print(
                f"{new_names[name]} replaces {name}: {specs.format_list(changes)} changed.",
                file=sys.stderr,
            )
    return {new_names.get(name, name): trial for name, trial in plan.items()}


def _compute_code_records(trials: list[Trial]) -> list[CodeRecord]:
    """Computes the checksums in a new process, because this one may have imported older code."""
    if not trials:
        return []
    command = [sys.executable, "-m", __name__]
    result = subprocess.run(
        command, input=json.dumps(trials), capture_output=True, text=True, check=False
    )
    if result.returncode:
        cause = result.stderr.strip().rpartition("\n")[2]
        raise errors.InputError(f"Cannot load the code of the trials: {cause}")
    return [CodeRecord(**fields) for fields in json.loads(result.stdout.splitlines()[-1])]


def _print_code_records() -> None:
    """Reads trials from standard input, and prints their checksums on a line of their own."""
    records = [
        compute_code_record(trial["algo"], RunOptions(**RunOptions.select_values(trial)))
        for trial in json.load(sys.stdin)
    ]
    print("\n" + json.dumps([record.model_dump() for record in records]))


def _has_newer_data(trial: Trial, workdir: Workdir) -> bool:
    """Returns whether a local data file was modified after a local trial finished.

    Such a trial is run again. That trains nothing, but fails if the data's fingerprint differs.
    """
    if not workdir.local:
        return False
    finish_time = os.path.getmtime(os.path.join(str(workdir), SUMMARY))
    sources = trial["data"] if isinstance(trial["data"], list) else [trial["data"]]
    patterns = [
        f"{os.path.expanduser(str(source))}{suffix}" for source in sources for suffix in ("", "/**")
    ]
    paths = (path for pattern in patterns for path in glob.iglob(pattern, recursive=True))
    return any(os.path.isfile(path) and os.path.getmtime(path) > finish_time for path in paths)


def _serialize_value(value: Any) -> str:
    """Converts a path, class or function to the string by which the child process finds it."""
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    name = imports.get_qualified_name(value) if callable(value) else ""
    if not name or "<" in name or name.startswith("__main__:"):
        raise errors.InputError(
            f"A trial cannot hold {name or type(value).__name__}. Put data in a file, "
            "and a class or function in a module that can be imported."
        )
    return name


if __name__ == "__main__":
    _print_code_records()
