"""Measures the monitor's false alarms, and how soon it detects a fault, under `auto`'s policies.

python -m experiments.monitoring --plants hidden_load,ph_loop run tables
"""

import pathlib
from collections.abc import Callable, Iterator
from typing import Any, override

import numpy as np
import pandas as pd
from absl import flags

import rem_tsrl
from experiments import air_handler, plants, study
from rem_tsrl.deployment import packing
from rem_tsrl.deployment.policy import Policy

_EPISODE_COUNT, _STEP_COUNT, _FAULT_STEP, _MAX_DELAY = 200, 400, 60, 50
_SEED = 1_000_000
_HARMFUL_STEP_COUNT = 25  # A fault matters once it has cost as much as this many healthy steps.


class HiddenLoad(plants.Plant):
    """A level whose operator offsets a load that is not recorded, so the valve seems reversed."""

    episode_length = 200
    dataset_episodes = 60

    @override
    def reset(self) -> np.ndarray:
        self.level, self.load = self.rng.normal(size=(2, self.batch_size, 1))
        return self.level

    @override
    def step(self, actions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        self.level = self.rng.normal(0.9 * self.level + 0.4 * actions - 0.52 * self.load, 0.05)
        self.load = self.rng.normal(0.3 * self.load, 0.95)
        return self.level, -(self.level**2 + 0.01 * actions**2)[:, 0]

    @override
    def compute_behavior_actions(self, observations: np.ndarray) -> np.ndarray:
        return self.load - 0.1 * observations


_PLANTS = plants.PLANTS | {"hidden_load": HiddenLoad()}
_NAMES = flags.DEFINE_list("plants", "hidden_load,ph_loop", "Plants, or `building`.")


class FaultyLoop:
    """Runs a policy without any fallback, and injects a fault at `_FAULT_STEP`.

    `stuck` freezes the first observation column. `gain` doubles each continuous command's distance
    from the dataset's mean, which causes no offset at the usual operating point.
    """

    def __init__(self, policy: Policy, fault: str) -> None:
        self._policy, self._fault = policy, fault
        self._memory: Any = None
        self.in_data: list[np.ndarray] = []

    def start(self, episode_count: int) -> None:
        """Returns no memory, because the loop keeps its own."""

    def step(self, observations: Any, *_: Any) -> tuple[Any, None]:
        """Returns the actions that reach the plant, and no memory."""
        policy, step = self._policy, len(self.in_data)
        stored = packing.pack_observations(policy.task, observations, (), lenient=False).copy()
        if step <= _FAULT_STEP:
            self._last_reading = stored[:, 0]
        elif self._fault == "stuck":
            stored[:, 0] = self._last_reading
        memory = self._memory if step else policy.start(len(stored))
        actions, self._memory, in_data = policy.run_step(stored, memory)
        self.in_data.append(in_data)
        if self._fault == "gain" and step >= _FAULT_STEP:
            assert policy.monitor
            mean = policy.monitor.calibration.mean_action[: policy.task.continuous_size]
            columns = np.equal(policy.task.action_levels, 0)
            actions[:, columns] *= 2
            actions[:, columns] -= np.asarray(policy.normalizer.denormalize_action(mean))
        return policy.format_actions(actions, observations), None


def simulate_plant(plant: plants.Plant, loop: Any) -> tuple[np.ndarray, np.ndarray]:
    """Returns each step's cost and whether its episode is running, both (episodes, steps)."""
    rollouts = plants.run_episodes(plant, _EPISODE_COUNT, _SEED, loop, step_count=_STEP_COUNT)
    return -rollouts.rewards, rollouts.active


def simulate_building(loop: FaultyLoop) -> tuple[np.ndarray, np.ndarray]:
    """Returns the same for the building, whose episodes last a week and start on each day."""
    rows = air_handler.Building().simulate(
        lambda readings: loop.step(pd.DataFrame(readings))[0],
        list(range(93)),
        7 * air_handler.STEPS_PER_DAY,
    )
    costs = np.transpose([row["cost"] for row in rows])
    return costs, np.ones(costs.shape, bool)


def measure_alarms(
    policy: Policy, simulate_loop: Callable[[FaultyLoop], Any], faults: list[str]
) -> study.Row:
    """Returns the counts of episodes in which `in_data` turned false, in time or by mistake."""

    def run_loop(fault: str) -> tuple[np.ndarray, np.ndarray]:
        costs, is_running = simulate_loop(loop := FaultyLoop(policy, fault))
        return costs, _find_first_step(~np.transpose(loop.in_data) & is_running)

    healthy_costs, alarm_steps = run_loop("")
    row: study.Row = {"episodes": len(healthy_costs), "steps": healthy_costs.shape[1]}
    row["alarms_without_fault"] = int(np.isfinite(alarm_steps).sum())
    row["latest_alarm_step"] = alarm_steps.max(initial=0, where=np.isfinite(alarm_steps))
    for fault in faults:
        costs, alarm_steps = run_loop(fault)
        extra_costs = np.cumsum(costs - healthy_costs, axis=1)[:, :-_MAX_DELAY]
        harm_steps = _find_first_step(extra_costs > _HARMFUL_STEP_COUNT * abs(healthy_costs.mean()))
        is_harmful = np.isfinite(harm_steps)
        row[f"{fault}_median_delay"] = np.median(alarm_steps) - _FAULT_STEP
        row[f"{fault}_harmful"] = int(is_harmful.sum())
        row[f"{fault}_missed"] = int(np.sum(alarm_steps > harm_steps + _MAX_DELAY))
    return row


def run_plants() -> None:
    """Trains `auto` on each plant, unless its run is finished, and measures its monitor."""
    for name in _NAMES.value:
        study.cache_rows("monitoring", "alarms", name, _train_and_measure(name))


def write_results() -> None:
    """Writes the finished plants to monitoring_alarms.csv, and prints them."""
    print(pd.DataFrame(study.collect_rows("monitoring", "alarms")).to_string(index=False))


def _train_and_measure(name: str) -> Iterator[study.Row]:
    directory = pathlib.Path(study.ROOT.value, "monitoring", name)
    if name == "building":
        (building := air_handler.Building()).export(directory / "exports")
        settings = building.read_train_settings() | {"data": directory / "exports"}
    else:
        settings = {"data": plants.record_dataset(_PLANTS[name])}
    summary = rem_tsrl.train(workdir=directory / "run", progress=False, **settings)
    policy, row = rem_tsrl.load_policy(directory / "run"), {"plant": name}
    row["chosen"] = summary["chosen"][0]

    def simulate_loop(loop: FaultyLoop) -> tuple[np.ndarray, np.ndarray]:
        return simulate_plant(_PLANTS[name], loop) if name in _PLANTS else simulate_building(loop)

    faults = ["stuck", "gain"] if policy.task.continuous_size else ["stuck"]
    if policy.monitor:
        row |= measure_alarms(policy, simulate_loop, [] if name == "hidden_load" else faults)
    yield row


def _find_first_step(flags: np.ndarray) -> np.ndarray:
    """Returns the first true step of each episode, or infinity."""
    return np.where(flags.any(axis=1), flags.argmax(axis=1), np.inf)


if __name__ == "__main__":
    study.main(run=run_plants, tables=write_results)
