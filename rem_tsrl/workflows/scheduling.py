"""Runs a worker's trials several at a time: in processes on a CPU, or else as populations."""

import concurrent.futures
import contextlib
import importlib.metadata
import importlib.util
import json
import os
import queue
import sys
import threading
from typing import Any

import jax

from rem_tsrl import specs
from rem_tsrl.selection import planning
from rem_tsrl.storage import sweep_plan
from rem_tsrl.storage.options import RunOptions
from rem_tsrl.storage.workdir import Workdir
from rem_tsrl.training import cores
from rem_tsrl.workflows.trial import Keywords, TrialRunner

_PROCESS_GIGABYTES = 1.5  # A trial's memory besides its replay buffer.


def run_trials(trials: list[Keywords], parallel: int, stop_event: threading.Event) -> None:
    """Runs trials to their end. A failure is recorded in the trial's work directory.

    If a process dies while other trials run, perhaps for lack of memory, its trials are repeated
    one at a time after the others.

    Args:
        trials: The keywords of `train`, including `workdir`.
        parallel: The largest number of trials that run at once.
        stop_event: Once set, makes the running trials save a checkpoint, and starts no others.
    """
    if min(parallel, len(trials)) > 1:
        quiet_trials = [{"progress": False} | trial for trial in trials]
        if has_accelerator():
            jobs, process_count = group_trials(quiet_trials, parallel), 1
        else:
            jobs, process_count = [[trial] for trial in quiet_trials], min(parallel, len(trials))
        trials = _run_jobs(jobs, process_count, stop_event)
    _run_jobs([[trial] for trial in trials], 1, stop_event)


def compute_default_parallelism(trials: list[Keywords]) -> int:
    """Returns how many trials run at once by default: on a CPU, as many as cores and memory allow.

    Args:
        trials: The keywords of `train`.
    """
    options = [RunOptions(**RunOptions.select_values(trial)) for trial in trials]
    # A trial that starts from another run may need an earlier trial to have finished.
    if not trials or has_accelerator() or any(o.init_from or o.tdm_from for o in options):
        return 1
    gigabytes = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") / 1e9
    trial_gigabytes = max(o.data_memory_gb for o in options) + _PROCESS_GIGABYTES
    return max(min(len(cores.list_cores()), int(gigabytes // trial_gigabytes)), 1)


def has_accelerator() -> bool:
    """Returns whether JAX may use an accelerator. Asking JAX would take it from the trials."""
    if platforms := os.environ.get("JAX_PLATFORMS"):
        return not platforms.startswith("cpu")
    plugins = importlib.metadata.entry_points(group="jax_plugins")
    return bool(plugins or importlib.util.find_spec("libtpu"))


def group_trials(trials: list[Keywords], max_size: int) -> list[list[Keywords]]:
    """Divides trials into populations, whose trials differ only in seeds and traced settings.

    Args:
        trials: The keywords of `train`, including `workdir`.
        max_size: The largest number of trials in a population.

    Returns:
        The populations. A trial that selects among candidates is alone in its own.
    """
    groups: dict[Any, list[Keywords]] = {}
    for trial in trials:
        groups.setdefault(_get_group_key(trial), []).append(trial)
    return [
        group[start : start + max_size]
        for group in groups.values()
        for start in range(0, len(group), max_size)
    ]


def _get_group_key(trial: Keywords) -> Any:
    if planning.needs_selection(
        trial["algo"], RunOptions(**RunOptions.select_values(trial)), trial
    ):
        return trial["workdir"]
    agent_class: Any = planning.find_settings_class(trial["algo"])
    settings = agent_class.select_values(trial)
    # Runs whose phases differ in length would be at different positions in a stream.
    varying = {"workdir", "seeds", *(name for name in settings if not name.endswith("steps"))}
    shared = {name: None if name in varying else value for name, value in trial.items()}
    structure = jax.tree.structure(agent_class(task=specs.Task(), **settings))
    return json.dumps(shared, sort_keys=True), structure


def _run_jobs(
    jobs: list[list[Keywords]], process_count: int, stop_event: threading.Event
) -> list[Keywords]:
    """Runs each list of trials in one of the processes, and returns the trials to repeat alone."""
    remaining, crashed = queue.SimpleQueue[list[Keywords] | None](), list[Keywords]()
    for entry in [*jobs, *[None] * process_count]:
        remaining.put(entry)
    all_cores = cores.list_cores()

    def run_process(index: int) -> None:
        core_subset = all_cores[index::process_count] or all_cores
        with contextlib.closing(TrialRunner(core_subset)) as runner:
            while not stop_event.is_set() and (job := remaining.get()):
                for trial in job:
                    path = Workdir(trial["workdir"]).path
                    print(f"Trial {path.name}", file=sys.stderr)
                    (path / sweep_plan.FAILURE).unlink(missing_ok=True)
                unfinished = runner.run_trials(job, stop_event)
                if process_count > 1 or len(job) > 1:
                    crashed.extend(unfinished)

    with concurrent.futures.ThreadPoolExecutor(process_count) as pool:
        list(pool.map(run_process, range(process_count)))
    return crashed
