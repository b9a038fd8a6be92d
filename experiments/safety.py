"""Compares trained policies with the behavior policies of eighteen plants, and checks backtests.

    python -m experiments.safety --data_root NEORL2_DIRECTORY defaults named backtests tables

`columns` and `penalty` repeat `defaults` with redundant columns, and with β = 0. `calibration`
checks the estimators for a discrete action against exact values, and needs no training. Finished
runs are cached, and several processes may run the same command concurrently.
"""

import functools
import pathlib
import time
from collections.abc import Iterator
from typing import Any

import numpy as np
from absl import flags

import rem_tsrl
from experiments import calibration, plants, study
from experiments.plants import classic_control
from rem_tsrl import ope
from rem_tsrl.deployment import loading
from rem_tsrl.deployment.policy import Policy
from rem_tsrl.storage.options import RunOptions
from rem_tsrl.storage.workdir import Workdir
from rem_tsrl.workflows import estimation

_PLANTS = flags.DEFINE_list("plants", list(plants.PLANTS), "The plants.")
_SEEDS = flags.DEFINE_list("seeds", ["1", "2", "3"], "The seeds of each run.")
_ALGOS = flags.DEFINE_list("algos", ["bc", "rem", "td3_bc", "iql", "tsrl"], "For `named`.")
_EVALUATION_SEED = 1000
_EXTRA_COLUMN_COUNT = 20
_GAMMA = 0.99
_HORIZON = 400


def run_auto(label: str, **settings: Any) -> None:
    """Trains and evaluates `auto` on each plant, and caches the rows under `label`."""
    for name in _PLANTS.value:
        rows = _train_and_evaluate(name, "auto", **settings)
        study.cache_rows("safety", "returns", f"{name}-{label}", rows)


def run_named_algorithms() -> None:
    """Trains and evaluates each algorithm on the plants whose action type it supports."""
    for name in _PLANTS.value:
        is_discrete = isinstance(plants.PLANTS[name], classic_control.ScriptedTask)
        for algo in _ALGOS.value:
            if algo == "bc" or (algo == "rem") == is_discrete:
                rows = _train_and_evaluate(name, algo)
                study.cache_rows("safety", "returns", f"{name}-{algo}", rows)


def check_backtests() -> None:
    """Compares the estimated and true gains of the candidates of `defaults` and `named`."""
    for name in _PLANTS.value:
        if not plants.PLANTS[name].dataset_file:
            study.cache_rows("safety", "backtests", name, _compare_estimates(name))


def check_calibration() -> None:
    """Compares the estimated and exact gains of many policies with a discrete action."""
    for name in calibration.PROBLEMS:
        for seed in map(int, _SEEDS.value):
            rows = calibration.compare_verdicts(name, seed)
            study.cache_rows("safety", "calibration", f"{name}-{seed}", rows)


def write_results() -> None:
    """Writes the finished runs to one file for each table, such as safety_returns.csv."""
    for table in ("returns", "backtests", "calibration"):
        print(f"safety_{table}.csv: {len(study.collect_rows('safety', table))} rows")


def _get_data_source(plant: plants.Plant) -> Any:
    if plant.dataset_file:
        return pathlib.Path(study.DATA_ROOT.value, plant.dataset_file)
    return plants.record_dataset(plant)


def _train_and_evaluate(
    name: str, algo: str, *, padded: bool = False, **settings: Any
) -> Iterator[study.Row]:
    plant = plants.PLANTS[name]
    method = algo + "".join(f" {key}={value}" for key, value in settings.items())
    if padded:
        plant = plants.PaddedPlant(plant, _EXTRA_COLUMN_COUNT)
        method += " with more columns"
    workdir = pathlib.Path(study.ROOT.value, "safety", f"{name}-{method}")
    source = _get_data_source(plant)
    start_time = time.perf_counter()
    summary = rem_tsrl.train(algo, source, workdir, seeds=_SEEDS.value, progress=False, **settings)
    seconds_per_seed = (time.perf_counter() - start_time) / len(_SEEDS.value)

    def compute_returns(policy: Policy | None) -> np.ndarray:
        rollouts = plants.run_episodes(plant, plant.evaluation_episodes, _EVALUATION_SEED, policy)
        return rollouts.rewards.sum(axis=1)

    if plant.dataset_file:
        episodes = rem_tsrl.load_dataset(source)
        behavior_returns = np.array([episode.total_reward for episode in episodes])
    else:
        behavior_returns = compute_returns(None)
    for index, (seed, policy) in enumerate(loading.load_policies(workdir).items()):
        returns = compute_returns(policy)
        samples = returns if plant.dataset_file else returns - behavior_returns
        yield {
            "plant": name,
            "method": method,
            "seed": seed,
            "chosen": summary["chosen"][index] if "chosen" in summary else "",
            "return": round(returns.mean(), 2),
            "behavior_return": round(behavior_returns.mean(), 2),
            "standard_error": round(samples.std() / len(samples) ** 0.5, 2),
            "seconds": round(seconds_per_seed),
        }


def _load_candidates(name: str) -> dict[str, Policy]:
    """Returns the candidates of the first seed of each run, and of the second seed of `auto`."""
    candidates = {}
    for path in sorted(pathlib.Path(study.ROOT.value, "safety").glob(f"{name}-*")):
        algo = path.name.removeprefix(f"{name}-")
        workdir = Workdir(path)
        if (summary := workdir.read_run_summary()) and summary.chosen and " " not in algo:
            for seed in summary.seeds[: 2 if algo == "auto" else 1]:
                for row, policy in study.load_candidates(workdir, seed):
                    candidates[f"{algo} {row['name']} {seed}"] = policy
    return candidates


def _compare_estimates(name: str) -> Iterator[study.Row]:
    plant = plants.PLANTS[name]
    candidates = _load_candidates(name)
    dataset = rem_tsrl.load_dataset(_get_data_source(plant))
    episode_length = int(np.quantile([len(episode) for episode in dataset], 0.95))
    episode_count = 2 * plant.evaluation_episodes
    switch_steps = np.random.default_rng(0).integers(episode_length, size=episode_count)

    def compute_values(policy: Policy | None) -> np.ndarray:
        """Returns discounted returns from states of the behavior policy, with no time limit."""
        step_count = episode_length + _HORIZON
        rollouts = plants.run_episodes(
            plant, episode_count, _EVALUATION_SEED, policy, switch_steps, step_count
        )
        offsets = np.arange(step_count)[None] - switch_steps[:, None]
        returns = (rollouts.rewards * (offsets >= 0) * _GAMMA ** offsets.clip(0)).sum(axis=1)
        return returns[rollouts.active[np.arange(episode_count), switch_steps]]

    behavior_values = compute_values(None)
    reference_policy = min(candidates.values(), key=lambda policy: len(policy.task.ignored))
    data = estimation.prepare_for_policy(reference_policy, dataset, RunOptions())
    estimators = estimation.fit_estimators(data, _GAMMA, "model_based")
    for label, policy in candidates.items():
        verdict = ope.create_verdict(estimators.estimate_values(policy), estimators.thresholds)
        gains = compute_values(policy) - behavior_values
        values = {
            "behavior_return": behavior_values.mean(),
            "gain": gains.mean(),
            "standard_error": gains.std() / len(gains) ** 0.5,
            **verdict.difference._asdict(),
        }
        rounded = {key: value and round(float(value), 3) for key, value in values.items()}
        yield {"plant": name, "policy": label, "outcome": verdict.outcome.value, **rounded}


if __name__ == "__main__":
    study.main(
        defaults=functools.partial(run_auto, "auto"),
        named=run_named_algorithms,
        columns=functools.partial(run_auto, "columns", padded=True),
        penalty=functools.partial(run_auto, "beta0", beta=0),
        backtests=check_backtests,
        calibration=check_calibration,
        tables=write_results,
    )
