"""Times each command and its Python function, on a small and a large input.

A command is a new process with a warm compilation cache. The Python function, like d3rlpy's, is a
repeated call in a running process.
"""

import itertools
import os
import pathlib
import subprocess
import sys
import tempfile
import time
import uuid
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import h5py
import numpy as np
from absl import app, flags

import rem_tsrl
from experiments.benchmarks import output, peer
from rem_tsrl import cli

_ONLY = flags.DEFINE_list("only", [], "The commands to time. The default is all.")
_ENV = "MountainCarContinuous-v0"
_ROW_COUNTS = (5000, 2_000_000)
_NEW_PATH = "NEW"  # A placeholder, which each call replaces with a unique name.
_NEW_BUCKET_PATH = "gs://b/NEW"
_TD3_BC = {"algo": "td3_bc", "preset": "paper", "progress": False}


class Case(NamedTuple):
    """One command with its arguments, and the equivalent request for d3rlpy."""

    command: str
    description: str
    keywords: dict[str, Any]
    peer_request: dict[str, Any] | None = None
    arguments: tuple[str, ...] = ()


def write_random_dataset(
    path: str, row_count: int, observation_size: int = 24, action_size: int = 4
) -> str:
    """Writes an HDF5 file with episodes of 100 steps, and returns its absolute path."""
    rng = np.random.default_rng(0)
    with h5py.File(path, "w") as file:
        file["observations"] = rng.random((row_count, observation_size), np.float32)
        file["actions"] = rng.random((row_count, action_size), np.float32)
        file["rewards"] = rng.random(row_count, np.float32)
        file["terminals"] = np.arange(row_count) % 100 == 99
        file["timeouts"] = np.zeros(row_count, bool)
    return os.path.abspath(path)


def run_command(command: str, *arguments: str, **keywords: Any) -> None:
    """Runs `rem-tsrl COMMAND` in a new process, with `keywords` as flags."""
    argv = [command, *arguments, *(f"--{name}={value}" for name, value in keywords.items())]
    subprocess.run([sys.executable, "-m", "rem_tsrl", *argv], check=True, capture_output=True)


def call_function(command: str, *arguments: str, **keywords: Any) -> None:
    """Calls the Python function of `command` in this process."""
    getattr(rem_tsrl, command)(*arguments, **keywords)


def time_case(runner: Callable[..., None], case: Case) -> float:
    """Returns the seconds that `runner` takes for `case`."""
    unique_paths = {
        path: path.replace(_NEW_PATH, uuid.uuid4().hex) for path in (_NEW_PATH, _NEW_BUCKET_PATH)
    }
    keywords = {name: unique_paths.get(value, value) for name, value in case.keywords.items()}
    start_time = time.perf_counter()
    runner(case.command, *case.arguments, **keywords)
    return time.perf_counter() - start_time


def _generate_local_cases() -> Iterator[Case]:
    paths = {count: write_random_dataset(f"{count}.hdf5", count) for count in _ROW_COUNTS}
    rem_tsrl.train(**_TD3_BC, data=paths[5000], workdir="run", steps=2)
    car_path = write_random_dataset("car.hdf5", 5000, 2, 1)
    rem_tsrl.train(**_TD3_BC, data=car_path, workdir="car", steps=2)
    for row_count, path in paths.items():
        size = f"{row_count:,} rows"
        yield Case("inspect", size, {"data": path}, {"load_dataset": path})
        yield Case("convert", size, {"data": path, "out": _NEW_PATH}, {"dump_dataset": path})
        keywords = _TD3_BC | {"data": path, "workdir": _NEW_PATH, "steps": 1000}
        yield Case("train", f"1,000 TD3+BC updates, {size}", keywords, {"fit_td3_bc": path})
    for count in (2, 50):
        keywords = {"workdir": "car", "env": _ENV, "eval_episodes": count}
        description = f"{count} episodes of 999 steps"
        yield Case("evaluate", description, keywords, {"run_episodes": [_ENV, count]})
    for count in (5000, 200_000):
        keywords = {"env": _ENV, "steps": count, "out": _NEW_PATH, "policy": "random"}
        keywords["progress"] = False
        yield Case("collect", f"{count:,} random steps", keywords, {"collect_steps": [_ENV, count]})
    yield Case("export", "TD3+BC", {"workdir": "run", "out": "policy.onnx"})
    trial = {"algo": "bc", "data": "car.hdf5", "env": _ENV, "eval_episodes": 1, "steps": 100}
    trial["progress"] = False
    for count in (2, 8):
        indices = range(count)
        sweeps = {
            "seed": [trial | {"seeds": [index], "method": str(index % 2)} for index in indices],
            "learning_rate": [trial | {"learning_rate": 1e-3 / (1 + index)} for index in indices],
        }
        for setting, trials in sweeps.items():
            pathlib.Path(plan := f"{count}_{setting}.py").write_text(f"TRIALS = {trials}")
            description = f"{count} trials that differ in {setting}"
            yield Case("sweep", description, {"root": _NEW_PATH}, arguments=(plan,))
        if not _ONLY.value or "report" in _ONLY.value:
            rem_tsrl.sweep(f"{count}_seed.py", "sweep")
        yield Case("report", f"{count} runs", {"out": "report.html"}, arguments=("sweep",))


def _generate_bucket_cases() -> Iterator[Case]:
    """Yields cases for the emulator at STORAGE_EMULATOR_HOST, which must have a bucket `b`."""
    for row_count in _ROW_COUNTS:
        path = rem_tsrl.convert(f"{row_count}.hdf5", f"gs://b/{uuid.uuid4()}")
        size = f"{row_count:,} rows of RLDS in a bucket"
        yield Case("inspect", size, {"data": path})
        keywords = _TD3_BC | {"data": path, "workdir": _NEW_BUCKET_PATH, "steps": 1000}
        yield Case("train", f"1,000 TD3+BC updates, {size}", keywords)


def main(_: list[str]) -> None:
    """Prints commands.csv."""
    output.print_row("command", "input", "command line (s)", "Python (s)", "d3rlpy (s)")
    with tempfile.TemporaryDirectory() as directory:
        os.chdir(directory)
        os.environ["REM_TSRL_CACHE"] = directory
        cli.cache_compilations()
        help_seconds = time_case(run_command, Case("--help", "", {}))
        output.print_row("`--help`", "", f"{help_seconds:.2f}", "", "")
        bucket_cases = _generate_bucket_cases() if "STORAGE_EMULATOR_HOST" in os.environ else ()
        for case in itertools.chain(_generate_local_cases(), bucket_cases):
            if _ONLY.value and case.command not in _ONLY.value:
                continue
            time_case(call_function, case)  # Fills the compilation cache, for the command too.
            seconds = [time_case(run_command, case), time_case(call_function, case), np.nan]
            if case.peer_request:
                seconds[2] = min(peer.measure_seconds(**case.peer_request) for _ in range(2))
            cells = (f"{value:.2f}" for value in seconds)
            output.print_row(f"`{case.command}`", case.description, *cells)


if __name__ == "__main__":
    app.run(main)
