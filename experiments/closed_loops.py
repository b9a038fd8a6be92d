"""Trains `auto` on noiseless control loops, and checks the estimator against a real rig.

    python -m experiments.closed_loops loops tables
    python -m experiments.closed_loops --data_root TCLAB_DIRECTORY rig tables

The rig is the two-heater TCLab of Kuntz and Rawlings (github.com/rawlings-group/mlid_2024), with
one CSV file of time, Q1, Q2, T1, T2, SP1 and SP2 for each controller.
"""

import dataclasses
import json
import pathlib
import time
from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd
from absl import flags

import rem_tsrl
from experiments import plants, study
from rem_tsrl.ope import controllers
from rem_tsrl.storage.options import RunOptions
from rem_tsrl.workflows import estimation

_LOOPS = flags.DEFINE_list(
    "loops", ["ph_loop", "coupled_zones", "dryer", "level_loop", "steady_dryer"], "The plants."
)
_SEEDS = flags.DEFINE_list("loop_seeds", ["1", "2", "3"], "The seeds of both data and training.")
_STABLE_RUNS = flags.DEFINE_list(
    "rig_runs", ["AugmentedPCA", "AugmentedARX", "ConstrainedML2"], "The datasets to evaluate on."
)
_CONTROLLERS = ("AugmentedPCA", "AugmentedARX", "ConstrainedML2", "RegularizedML1")
_RIG_SETTINGS: dict[str, Any] = {
    "action_keys": ["Q1", "Q2"],
    "reward": "-POWER(next_T1 - SP1, 2) - POWER(next_T2 - SP2, 2)",
}
_LAG_COUNT = 24
_EVALUATION_SEED = 1000


class RegressionClone:
    """A linear clone of one of the rig's controllers, from the rows in which no heater saturates.

    Args:
        frame: That controller's run.
    """

    def __init__(self, frame: pd.DataFrame) -> None:
        rows = frame[["T1", "T2", "SP1", "SP2", "Q1", "Q2"]].to_numpy()
        windows = np.lib.stride_tricks.sliding_window_view(rows, _LAG_COUNT + 1, axis=0)
        windows = windows.swapaxes(1, 2).reshape(len(windows), -1)
        windows = windows[((windows[:, -2:] > 0) & (windows[:, -2:] < 100)).all(axis=1)]
        self._means = windows.mean(axis=0, keepdims=True)
        inputs, actions = np.split(windows - self._means, [-2], axis=1)
        gram = inputs.T @ inputs + 1e-2 * np.eye(inputs.shape[1])
        self._coefficients = np.linalg.solve(gram, inputs.T @ actions)
        self._first_row = rows[0]

    def start(self, episode_count: int) -> np.ndarray:
        """Returns the past rows of a rig that is at rest."""
        return np.tile(self._first_row, (episode_count, _LAG_COUNT))

    def step(self, observations: Any, memory: np.ndarray, last_actions: Any = None) -> Any:
        """Returns the heater powers and the next memory."""
        if last_actions is not None:
            memory = np.hstack([memory[:, :-2], last_actions])
        inputs = np.hstack([memory, observations])
        actions = (inputs - self._means[:, :-2]) @ self._coefficients + self._means[:, -2:]
        actions = actions.clip(0, 100)
        return actions, np.hstack([inputs, actions])[:, len(self._first_row) :]


def run_loops() -> None:
    """Trains and simulates `auto` on each loop with each seed."""
    for seed in map(int, _SEEDS.value):
        for name in _LOOPS.value:
            rows = _train_on_loop(name, seed)
            print(*study.cache_rows("closed_loops", "costs", f"{name}-{seed}", rows), flush=True)


def run_rig() -> None:
    """Trains `auto` on the first run, and evaluates every controller on each stable run."""
    for seed in map(int, _SEEDS.value):
        rows = _train_on_rig(seed)
        print(*study.cache_rows("closed_loops", "retuning", str(seed), rows), flush=True)
    for run in _STABLE_RUNS.value:
        rows = _evaluate_on_rig(run)
        print(*study.cache_rows("closed_loops", "rig", run, rows), sep="\n", flush=True)


def write_results() -> None:
    """Writes the finished runs to the closed_loops_*.csv files."""
    for table in ("costs", "retuning", "rig"):
        study.collect_rows("closed_loops", table)


def _get_workdir(name: str, seed: int) -> pathlib.Path:
    return pathlib.Path(study.ROOT.value, "closed_loops", f"{name}-{seed}")


def _get_rig_path(run: str) -> pathlib.Path:
    return pathlib.Path(study.DATA_ROOT.value, f"{run}.csv")


def _train_on_loop(name: str, seed: int) -> Iterator[study.Row]:
    plant: Any = plants.PLANTS[name]
    dataset, workdir = plants.record_dataset(plant, seed), _get_workdir(name, seed)
    start_time = time.process_time()
    summary = rem_tsrl.train("auto", dataset, workdir, seeds=[seed], progress=False)
    cpu_seconds = time.process_time() - start_time
    (chosen,), (candidates,) = summary["chosen"], summary["candidates"]

    def compute_cost(simulator: plants.Plant, policy: Any = None) -> float:
        rollouts = plants.run_episodes(simulator, 200, _EVALUATION_SEED, policy)
        return round(float(-rollouts.rewards.sum(axis=1).mean()), 2)

    yield {
        "plant": name,
        "seed": seed,
        "cost": compute_cost(plant, rem_tsrl.load_policy(workdir)),
        "behavior_cost": compute_cost(plant),
        "reference_cost": compute_cost(dataclasses.replace(plant, gains=plant.reference_gains)),
        "chosen": chosen,
        "outcome": next(row["outcome"] for row in candidates if row["name"] == chosen),
        "cpu_seconds": round(cpu_seconds),
    }


def _train_on_rig(seed: int) -> Iterator[study.Row]:
    workdir, path = _get_workdir("rig", seed), _get_rig_path(_CONTROLLERS[0])
    summary = rem_tsrl.train("auto", path, workdir, seeds=[seed], progress=False, **_RIG_SETTINGS)
    (result,) = json.loads((workdir / "estimate.json").read_text())["by_seed"]
    yield {"seed": seed, "chosen": summary["chosen"][0], **_describe_estimate(result)}


def _evaluate_on_rig(run: str) -> Iterator[study.Row]:
    """Does what `evaluate --policy` does, with one fit for all controllers."""
    dataset = rem_tsrl.load_dataset(_get_rig_path(run), **_RIG_SETTINGS)
    data = estimation.prepare_for_controller(dataset, RunOptions())
    fitted = estimation.fit_estimators(data, 0.99)
    limits = controllers.find_action_limits(data.statistics, data.normalizer, False, False)
    assert fitted.model_based
    errors = fitted.model_based.forecast_errors
    forecast_error = (errors.model[-1] / data.normalizer.observation_scale[0])[errors.endogenous]
    sources: dict[str, Any] = {
        f"auto-{seed}": rem_tsrl.load_policy(_get_workdir("rig", int(seed)))
        for seed in _SEEDS.value
    }
    costs = {}
    for name in _CONTROLLERS:
        frame = pd.read_csv(_get_rig_path(name))
        offsets = frame[["T1", "T2"]].to_numpy()[1:] - frame[["SP1", "SP2"]].to_numpy()[:-1]
        sources[name], costs[name] = RegressionClone(frame), round(float(np.sum(offsets**2)))
    for name, source in sources.items():
        controller = controllers.load_controller(source, data.task, limits)
        results = fitted.describe_results({None: controller}, [fitted.estimate_values(controller)])
        yield {
            "run": run,
            "controller": name,
            "measured_cost": costs.get(name),
            **_describe_estimate(results["by_seed"][0]),
            "forecast_error": round(float(forecast_error.max()), 3),
        }


def _describe_estimate(result: dict[str, Any]) -> study.Row:
    """Returns the outcome, and the logged and predicted costs of the whole run."""
    gain = result["gain"]
    names = {"predicted_cost": "value", "low_cost": "high", "high_cost": "low"}
    return {
        "outcome": result["outcome"],
        "behavior_cost": round(-gain["logger"]),
        **{
            name: None if gain[key] is None else round(-gain["logger"] - gain[key])
            for name, key in names.items()
        },
    }


if __name__ == "__main__":
    study.main(loops=run_loops, rig=run_rig, tables=write_results)
