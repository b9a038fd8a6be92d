"""Trains policies on three buildings' raw exports, and evaluates them in the simulators.

python -m experiments.buildings whole five_sensors tables
"""

import functools
import json
import pathlib
import time
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np
import onnxruntime
import pandas as pd

import rem_tsrl
from experiments import air_handler, study
from experiments.air_handler import Building, Readings
from rem_tsrl import errors
from rem_tsrl.deployment.policy import Policy

BUILDINGS = {
    "Chicago": Building(),
    "Berlin": Building(1, 5, "Europe/Berlin"),
    "Sydney": Building(2, 1, "Australia/Sydney"),
}
_FIVE_SENSORS = ("ZN1.TEMP", "AHU1.SAT", "WX.OAT", "PLANT.KW", "AHU1.MODE")
_SEEDS = (1, 2, 3)


class PolicyController:
    """Adapts a policy to the controller interface. Values in `faults` override the readings."""

    def __init__(self, policy: Policy, faults: dict[str, float] | None = None) -> None:
        self._policy = policy
        self._faults = faults or {}
        self._memory: Any = None

    def __call__(self, readings: Readings) -> Any:
        frame = pd.DataFrame(readings | self._faults)
        if self._memory is None:
            self._memory = self._policy.start(len(frame))
        actions, self._memory = self._policy.step(frame, self._memory)
        return actions


class OnnxController:
    """Controls one building with an exported ONNX file, using only onnxruntime."""

    def __init__(self, path: str | pathlib.Path) -> None:
        self._session = onnxruntime.InferenceSession(path)
        metadata = self._session.get_modelmeta().custom_metadata_map
        self._observation_parts = json.loads(metadata["observation_parts"])
        self._action_parts = json.loads(metadata["action_parts"])
        self._memory = np.zeros((1, self._session.get_inputs()[1].shape[1]), np.float32)
        self.latencies: list[float] = []  # In seconds.

    def __call__(self, readings: Readings) -> dict[str, Any]:
        row = []
        for part in self._observation_parts:
            (value,) = readings[part["name"]]
            row.append(part["labels"].index(value) if part["labels"] else value)
        inputs = {"observations": np.array([row], np.float32), "memory": self._memory}
        start_time = time.perf_counter()
        actions, self._memory, _ = self._session.run(None, inputs)
        self.latencies.append(time.perf_counter() - start_time)
        return {
            part["name"]: [part["labels"][int(action)] if part["labels"] else action]
            for part, action in zip(self._action_parts, actions[0], strict=True)
        }


def compare_onnx_controller(
    building: Building, policy: Policy, onnx_controller: OnnxController
) -> study.Row:
    """Returns the largest command difference over a simulated week, and the median latency."""
    expected, actual = (
        np.array(
            [
                [row[air_handler.VALVE], row[air_handler.FAN], row[air_handler.CHILLER] == "ON"]
                for row in building.simulate(controller, [70], 7 * air_handler.STEPS_PER_DAY)
            ]
        )
        for controller in (PolicyController(policy), onnx_controller)
    )
    return {
        "onnx_difference": float(np.abs(expected - actual).max()),
        "onnx_ms": 1000 * float(np.median(onnx_controller.latencies)),
    }


def run_case(case: str, **settings: Any) -> None:
    """Trains and evaluates every building and seed, with `settings` passed to `train`."""
    for seed in _SEEDS:
        for name in BUILDINGS:
            rows = _train_and_evaluate(case, name, seed, settings)
            study.cache_rows("buildings", "runs", f"{case}-{name}-{seed}", rows)


def write_results() -> None:
    """Writes the finished runs to buildings_runs.csv, and prints them."""
    print(pd.DataFrame(study.collect_rows("buildings", "runs")).to_string(index=False))


def _train_and_evaluate(
    case: str, name: str, seed: int, settings: dict[str, Any]
) -> Iterator[study.Row]:
    building = BUILDINGS[name]
    directory = pathlib.Path(study.ROOT.value, f"{case}-{name}-{seed}")
    building.export(directory / "exports")
    start_time = time.perf_counter()
    summary = rem_tsrl.train(
        data=directory / "exports",
        workdir=directory / "run",
        report=directory / "page.html",
        onnx=directory / "policy.onnx",
        allow_unverified=True,  # The simulator also scores the runs that select a clone.
        seeds=seed,
        progress=False,
        **building.read_train_settings() | settings,
    )
    seconds = round(time.perf_counter() - start_time)
    policy = rem_tsrl.load_policy(directory / "run")
    (estimate,) = json.loads((directory / "run/estimate.json").read_text())["by_seed"]
    row = {"case": case, "building": name, "seed": seed, "chosen": summary["chosen"][0]}
    row["outcome"] = estimate["outcome"]
    row |= {key: estimate["gain"][key] for key in ("value", "low", "high")}
    controllers: dict[str, air_handler.Controller] = {
        "current": air_handler.CurrentController(),
        "policy": PolicyController(policy),
    }
    with warnings.catch_warnings(action="ignore", category=errors.OutsideLogWarning):
        for prefix, controller in controllers.items():
            metrics = building.evaluate(controller)._asdict()
            row |= {f"{prefix}_{key}": value for key, value in metrics.items()}
        row["seconds"] = seconds
        if case == "whole":
            faulty = PolicyController(policy, dict.fromkeys(policy.unused, np.nan))
            row["dollars_without_unused_sensors"] = building.evaluate(faulty).dollars_per_day
            onnx_controller = OnnxController(directory / "policy.onnx")
            row |= compare_onnx_controller(building, policy, onnx_controller)
    yield {key: round(cell, 4) if isinstance(cell, float) else cell for key, cell in row.items()}


if __name__ == "__main__":
    study.main(
        whole=functools.partial(run_case, "whole"),
        five_sensors=functools.partial(run_case, "five_sensors", observation_keys=_FIVE_SENSORS),
        tables=write_results,
    )
