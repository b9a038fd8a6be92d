"""Shared code of the studies: the command line, sweeps, and result files."""

import contextlib
import csv
import json
import pathlib
from collections.abc import Callable, Iterator
from typing import Any

import filelock
import numpy as np
from absl import app, flags, logging

import rem_tsrl
from rem_tsrl import cli
from rem_tsrl.deployment import loading, policy
from rem_tsrl.reporting import figures, results
from rem_tsrl.storage import checkpoints
from rem_tsrl.storage.workdir import Workdir

Row = dict[str, Any]
Trial = dict[str, Any]

# The REM paper's losses on MinAtar, without the additions of the default preset.
PLAIN_Q_LEARNING: Trial = {
    "conservatism": 0,
    "n_step": 1,
    "learning_rate": 2.5e-4,
    "batch_size": 32,
}

ROOT = flags.DEFINE_string("root", "runs", "The parent directory of the work directories.")
DATA_ROOT = flags.DEFINE_string("data_root", "", "A directory with the downloaded datasets.")
RESULTS = flags.DEFINE_string("results", "experiments/results", "The directory for result files.")
_WORKER = flags.DEFINE_integer("worker", 0, "The index of this process.")
_WORKERS = flags.DEFINE_integer("workers", 1, "The number of processes that share the trials.")


def main(**subcommands: Callable[[], None]) -> None:
    """Runs the `subcommands` that the command line names, in its order."""

    def run_subcommands(argv: list[str]) -> None:
        if not argv[1:] or not set(argv[1:]) <= set(subcommands):
            raise app.UsageError(f"Name one or more of: {', '.join(subcommands)}.")
        logging.set_verbosity(logging.WARNING)  # Orbax logs every step of a save.
        for name in argv[1:]:
            subcommands[name]()

    cli.cache_compilations()
    app.run(run_subcommands)


def run_sweep(name: str, trials: list[Trial]) -> str:
    """Runs `trials`, reports those that have finished, and returns the sweep's directory."""
    root = f"{ROOT.value}/{name}"
    if DATA_ROOT.value:
        trials = [trial | {"data_root": DATA_ROOT.value} for trial in trials]
    rem_tsrl.sweep(trials, root, worker=_WORKER.value, workers=_WORKERS.value)
    print(rem_tsrl.report(root, out=pathlib.Path(RESULTS.value, f"{name}.html")))
    return root


def select_assigned_trials(trials: list[Trial]) -> list[Trial]:
    """Returns the trials that `run_sweep` gives to this process."""
    return trials[_WORKER.value :: _WORKERS.value]


def run_and_plot_sweep(
    name: str, trials: list[Trial], methods: list[str], baselines: dict[str, dict[str, float]]
) -> None:
    """Calls `run_sweep`, and plots learning curves with the returns in `baselines[task]`."""
    runs = [run for run in results.find_runs([run_sweep(name, trials)]) if run.is_scored]
    figure = figures.plot_learning_curves(runs, methods, list(baselines), baselines)
    figure.savefig(pathlib.Path(RESULTS.value, f"{name}.png"))


def load_candidates(workdir: Workdir, seed: int) -> Iterator[tuple[Row, policy.Policy]]:
    """Yields the off-policy estimate and the policy of each candidate of a finished run."""
    config, summary = workdir.read_run_config(), workdir.read_run_summary()
    if summary is None:
        raise ValueError(f"The run in {workdir} has not finished.")
    arrays = checkpoints.load_checkpoint(workdir)
    names = [candidate.name for candidate in config.candidates]
    seeds = config.run.seeds
    for row in summary.candidates[seeds.index(seed)]:
        selected = arrays | {"chosen": np.full(len(seeds), names.index(row["name"]))}
        yield row, loading.restore_selected_policies(config, selected, None)[seed]


def cache_rows(study: str, table: str, key: str, rows: Iterator[Row]) -> list[Row]:
    """Returns the rows stored under `key`, after running the generator `rows` if there are none.

    The result is empty while another process is computing them.
    """
    path = pathlib.Path(ROOT.value, study, table, f"{key}.json")
    path.parent.mkdir(parents=True, exist_ok=True)
    with contextlib.suppress(filelock.Timeout), filelock.FileLock(f"{path}.lock", timeout=0):
        if not path.exists():
            path.write_text(json.dumps(list(rows)))
        return json.loads(path.read_text())
    return []


def collect_rows(study: str, table: str) -> list[Row]:
    """Returns all rows that `cache_rows` has stored, and writes them to STUDY_TABLE.csv."""
    paths = sorted(pathlib.Path(ROOT.value, study, table).glob("*.json"))
    rows = [row for path in paths for row in json.loads(path.read_text())]
    if rows:  # A study that has not run leaves the committed results as they are.
        columns = list(dict.fromkeys(column for row in rows for column in row))
        with pathlib.Path(RESULTS.value, f"{study}_{table}.csv").open("w", newline="") as file:
            writer = csv.DictWriter(file, columns, lineterminator="\n")
            writer.writeheader()
            writer.writerows(rows)
    return rows
