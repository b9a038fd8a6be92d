"""Measures `collect` on Atari with a learning DQN, and prints a row of collection_speed.csv.

    python -m experiments.collection_speed --steps 100000 measure

The timed interval starts after the first update, which excludes the random warm-up and most
compilation, and ends when the last split is written.
"""

import tempfile
import time
from typing import Any
from unittest import mock

import jax
from absl import flags

import rem_tsrl
from experiments import study
from experiments.benchmarks import output
from rem_tsrl.training.multi_step import MultiStepUpdate

_GAME = flags.DEFINE_string("game", "Pong", "The Atari game.")
_STEPS = flags.DEFINE_integer("steps", 100_000, "The environment steps to record.")
_GAMES = flags.DEFINE_integer("games", 0, "Parallel games. 0 means the default of `collect`.")


def measure_collection() -> None:
    """Prints the steps per second, and the fraction of the wall time outside the updates."""
    run_updates, calls = MultiStepUpdate.__call__, []

    def time_updates(*arguments: Any) -> Any:
        start_time = time.perf_counter()
        states, metrics = run_updates(*arguments)
        calls.append((start_time, time.perf_counter(), metrics.shape[1]))
        return states, metrics

    with (
        tempfile.TemporaryDirectory() as directory,
        mock.patch.object(MultiStepUpdate, "__call__", time_updates),
    ):
        env = f"atari/{_GAME.value}"
        rem_tsrl.collect(env, _STEPS.value, directory, games=_GAMES.value, progress=False)
        seconds = time.perf_counter() - calls[0][1]
    update_seconds = sum(stop - start for start, stop, _ in calls[1:])
    step_count = 4 * sum(count for _, _, count in calls[1:])
    output.print_row("device", "game", "steps", "steps a second", "time outside the updates")
    output.print_row(
        jax.devices()[0].device_kind,
        _GAME.value,
        _STEPS.value,
        round(step_count / seconds),
        f"{1 - update_seconds / seconds:.0%}",
    )


if __name__ == "__main__":
    study.main(measure=measure_collection)
