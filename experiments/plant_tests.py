"""Plays the test plan of a run that found nothing in its plant's simulator, and trains again.

python -m experiments.plant_tests steady_dryer steady_ph_loop steady_zones tables
"""

import collections
import csv
import functools
import pathlib
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np
from absl import flags

import rem_tsrl
from experiments import plants, study
from experiments.plants import loops
from rem_tsrl import errors
from rem_tsrl.storage.workdir import ESTIMATE, Workdir

PLANTS: dict[str, Any] = {
    "steady_dryer": plants.PLANTS["steady_dryer"],
    "steady_ph_loop": loops.PhLoop(move_probability=0),
    "steady_zones": loops.CoupledZones(move_probability=0),
}
_SEEDS = flags.DEFINE_list("plant_test_seeds", "1,2,3", "The seeds of the data and of the runs.")
_TEST_SEED_OFFSET, _EVALUATION_SEED = 1000, 1_000_000


def play_plan(plant: plants.Plant, path: pathlib.Path, seed: int) -> dict[str, np.ndarray]:
    """Returns the transitions of a plant whose controller's output gets a plan's offsets."""
    rows_by_step = collections.defaultdict(list)
    for row in csv.DictReader(path.read_text("utf-8-sig").splitlines()):
        rows_by_step[int(row["step"])].append(row)
    active_rows: dict[int, dict[str, str]] = {}
    transitions, previous_actions = [], None
    for step in range(step_count := max(rows_by_step)):
        if step % plant.episode_length == 0:
            observations, previous_actions = plant.start_episodes(1, seed + step), None
        active_rows |= {int(row["tag"].removeprefix("action ")): row for row in rows_by_step[step]}
        (actions,) = plant.compute_behavior_actions(observations).copy()
        for index, row in active_rows.items():
            command = actions[index] + float(row["value"])
            if previous_actions is not None:
                previous, limit = previous_actions[index], float(row["rate_limit"])
                command = np.clip(command, previous - limit, previous + limit)
            actions[index] = np.clip(command, float(row["low"]), float(row["high"]))
        next_observations, (reward,) = plant.step(actions[None])
        is_last = (step + 1) % plant.episode_length == 0 or step + 1 == step_count
        transitions.append((observations[0], actions, reward, next_observations[0], False, is_last))
        observations, previous_actions = next_observations, actions
    keys = "observations", "actions", "rewards", "next_observations", "terminals", "timeouts"
    return dict(zip(keys, map(np.array, zip(*transitions, strict=True)), strict=True))


def run_plant(name: str) -> None:
    """Runs the study on one plant, for every seed."""
    for seed in map(int, _SEEDS.value):
        study.cache_rows("plant_tests", "runs", f"{name}-{seed}", _train_twice(name, seed))


def write_results() -> None:
    """Writes the finished runs to plant_tests_runs.csv, and prints them."""
    print(*study.collect_rows("plant_tests", "runs"), sep="\n")


def _train_twice(name: str, seed: int) -> Iterator[study.Row]:
    plant, directory = PLANTS[name], pathlib.Path(study.ROOT.value, f"plant_tests/{name}-{seed}")
    row: study.Row = {"plant": name, "seed": seed}

    def train_stage(stage: str, data: dict[str, np.ndarray]) -> None:
        workdir, page = directory / stage, directory / f"{stage}.html"
        summary = rem_tsrl.train(
            data=data, workdir=workdir, report=page, seeds=seed, progress=False
        )
        with warnings.catch_warnings(action="ignore", category=errors.OutsideLogWarning):
            policy_return, behavior_return = (
                plants.run_episodes(
                    plant, plant.evaluation_episodes, _EVALUATION_SEED, policy
                ).rewards.sum()
                for policy in (rem_tsrl.load_policy(workdir), None)
            )
        row[f"{stage}_outcome"] = Workdir(workdir).read_json(ESTIMATE)["by_seed"][0]["outcome"]
        row[f"{stage}_chosen"] = summary["chosen"][0]
        row[f"{stage}_cost_ratio"] = round(float(policy_return / behavior_return), 3)

    train_stage("before", recorded := plants.record_dataset(plant, seed))
    test_data = play_plan(plant, directory / "before.test_plan.csv", seed * _TEST_SEED_OFFSET)
    row["test_cost_ratio"] = round(test_data["rewards"].mean() / recorded["rewards"].mean(), 3)
    train_stage("after", test_data)
    yield row


if __name__ == "__main__":
    subcommands = {name: functools.partial(run_plant, name) for name in PLANTS}
    study.main(**subcommands, tables=write_results)
