"""Trains on each task's dataset, and scores the policy between behavior policy and reference.

    python -m experiments.tasks train tables
    python -m experiments.tasks train --tasks obstacle --algos auto --seeds 1

`train` prints each run's row as JSON. Finished runs are cached, an interrupted one resumes, and
several processes may run the same command concurrently. `baselines` prints the returns of the
behavior policies and the references, and `record` writes the datasets under --root.
"""

import json
import pathlib
import time
from collections.abc import Iterator

import numpy as np
from absl import flags

import rem_tsrl
from experiments import plants, study, tasks

_TASKS = flags.DEFINE_list("tasks", list(tasks.DEVELOPMENT_TASKS), "The tasks.")
_ALGOS = flags.DEFINE_list("algos", ["auto", "bc"], "The algorithms, each with its defaults.")
_SEEDS = flags.DEFINE_list("seeds", ["1", "2", "3"], "The training seeds, one for each run.")
flags.register_validator(
    _TASKS, lambda names: set(names) <= set(tasks.TASKS), f"Choose from {', '.join(tasks.TASKS)}."
)


def train_policies() -> None:
    """Trains and evaluates each algorithm with each seed on each task."""
    for name in _TASKS.value:
        for algo in _ALGOS.value:
            for seed in map(int, _SEEDS.value):
                key = f"{name}-{algo}-{seed}"
                rows = _train_and_evaluate(name, algo, seed, _get_directory() / key)
                for row in study.cache_rows("tasks", "returns", key, rows):
                    print(json.dumps(row), flush=True)


def print_baselines() -> None:
    """Prints the mean returns of each task's behavior policy and reference."""
    for name in _TASKS.value:
        print(json.dumps({"task": name} | _compute_baselines(tasks.TASKS[name])))


def record_datasets() -> None:
    """Writes each task's dataset as TASK.npz."""
    _get_directory().mkdir(parents=True, exist_ok=True)
    for name in _TASKS.value:
        path = _get_directory() / f"{name}.npz"
        np.savez_compressed(path, allow_pickle=False, **plants.record_dataset(tasks.TASKS[name]))
        print(path)


def write_results() -> None:
    """Writes the finished runs to tasks_returns.csv."""
    print(f"tasks_returns.csv: {len(study.collect_rows('tasks', 'returns'))} rows")


def _get_directory() -> pathlib.Path:
    return pathlib.Path(study.ROOT.value, "tasks")


def _compute_baselines(task: tasks.Task) -> dict[str, float]:
    policies = {"behavior_return": None, "reference_return": tasks.ReferencePolicy(task)}
    return {
        key: round(tasks.compute_returns(task, policy).mean(), 4)
        for key, policy in policies.items()
    }


def _train_and_evaluate(
    name: str, algo: str, seed: int, workdir: pathlib.Path
) -> Iterator[study.Row]:
    """Yields the run's row. Its `cpu_seconds` exclude the time before an interruption."""
    task = tasks.TASKS[name]
    dataset = plants.record_dataset(task)
    start_time = time.process_time()
    summary = rem_tsrl.train(algo, dataset, workdir, seeds=[seed], progress=False)
    cpu_seconds = time.process_time() - start_time
    (chosen,) = summary.get("chosen", [""])
    (candidates,) = summary.get("candidates", [[]])
    outcomes = {candidate["name"]: candidate.get("outcome") for candidate in candidates}
    returns = tasks.compute_returns(task, rem_tsrl.load_policy(workdir))
    yield {
        "task": name,
        "method": algo,
        "seed": seed,
        "return": round(returns.mean(), 4),
        "standard_error": round(returns.std() / len(returns) ** 0.5, 4),
        **_compute_baselines(task),
        "chosen": chosen,
        "outcome": outcomes.get(chosen, ""),
        "cpu_seconds": round(cpu_seconds),
    }


if __name__ == "__main__":
    study.main(
        train=train_policies,
        baselines=print_baselines,
        record=record_datasets,
        tables=write_results,
    )
