"""`check`: how fast this machine trains and streams, and whether it computes what a CPU does."""

import contextlib
import dataclasses
import functools
import json
import os
import pathlib
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from typing import Any

import imagecodecs
import jax
import numpy as np
from zlib_ng import gzip_ng

from rem_tsrl import agents, specs
from rem_tsrl.agents import presets
from rem_tsrl.data import load_dataset, replay_buffer, statistics, tfrecord
from rem_tsrl.data.normalizer import Normalizer
from rem_tsrl.storage import checkpoints
from rem_tsrl.training import multi_step
from rem_tsrl.training.mesh import Mesh

SHARD_COUNT = 50
EPISODE_FRAMES = 1000
_COMPARED_UPDATE_COUNT = 4
_TIMED_SECONDS = 1.5
_TOLERANCE = 0.1  # Accelerators multiply in lower precision, which changes gradients by a few %.


def check(algos: Sequence[str] = ("rem", "tsrl"), seeds: int = 1) -> dict[str, Any]:
    """Times the papers' presets on random data, and compares their gradients with a CPU's.

    Args:
        algos: The algorithms to run.
        seeds: The number of seeds to train at once.

    Returns:
        A dict with "device", "updates_per_second" and "difference_from_cpu" for each phase,
        "streamed_frames_per_second", and "agrees", which is whether all differences are small.
    """
    update_rates, gradient_norms = {}, {}
    for name, arguments in _list_phases(algos).items():
        benchmark = UpdateBenchmark(*arguments, seeds)
        gradient_norms[name] = benchmark.compute_gradient_norms()
        seconds = benchmark.time_updates(_COMPARED_UPDATE_COUNT)
        update_count = benchmark.update.round_update_count(_TIMED_SECONDS / seconds)
        update_rates[name] = round(1 / benchmark.time_updates(update_count), 1)
    cpu_output = subprocess.check_output(
        [sys.executable, "-m", __name__, *algos], env=os.environ | {"JAX_PLATFORMS": "cpu"}
    )
    differences = {
        name: round(float(np.max(np.abs(np.divide(gradient_norms[name], cpu_norms) - 1))), 4)
        for name, cpu_norms in json.loads(cpu_output).items()
    }
    return {
        "device": f"{jax.device_count()} x {jax.devices()[0].device_kind}",
        "updates_per_second": update_rates,
        "streamed_frames_per_second": round(_measure_streaming_rate()),
        "difference_from_cpu": differences,
        "agrees": all(difference < _TOLERANCE for difference in differences.values()),
    }


class UpdateBenchmark:
    """One phase of an agent's paper preset, on random data in the shapes of Asterix or Walker2d.

    Args:
        algo: The algorithm's name.
        phase: The phase's name.
        seed_count: The number of seeds to train at once.
        **settings: Settings that override the preset.

    Attributes:
        update: The phase's compiled updates.
    """

    def __init__(self, algo: str, phase: str, seed_count: int = 1, **settings: Any) -> None:
        stats, mesh = _compute_statistics(algo), Mesh(seed_count)
        agent = _create_paper_agent(algo, **settings)
        buffer = replay_buffer.ReplayBuffer(
            lambda: stats.episodes, stats, stats.task, np.inf, 1, mesh.replicated
        )
        buffer.advance(0)
        normalizer = mesh.put_on_devices(Normalizer.fit(stats, "scale"), mesh.replicated)
        self._data = buffer.arrays, normalizer
        self._seeds = mesh.put_on_devices(np.arange(seed_count, dtype=np.uint32), mesh.by_seed)
        self._states = multi_step.initialize_states(agent, self._seeds, mesh, {})
        phase_number = 1 + [entry.name for entry in agent.phases()].index(phase)
        self.update = multi_step.MultiStepUpdate(agent, phase_number, mesh)

    def time_updates(self, count: int) -> float:
        """Returns the seconds per update, including compilation on the first call.

        Args:
            count: The number of updates to make.
        """
        start_time = time.perf_counter()
        self._states, _ = self.update(self._states, self._seeds, 0, count, *self._data)
        return (time.perf_counter() - start_time) / count

    def compute_gradient_norms(self) -> list[float]:
        """Returns the norm of Adam's first moment after four updates, for each trained network."""
        self.time_updates(_COMPARED_UPDATE_COUNT)
        squares: dict[str, float] = {}
        for name, values in checkpoints.flatten_state(jax.device_get(self._states)).items():
            if ".adam.mu." in name and values[0].any():
                network = name.partition(".")[0]
                squares[network] = squares.get(network, 0) + float(np.square(values[0]).sum())
        return np.sqrt(list(squares.values())).tolist()


def create_random_dataset(row_count: int, *, pixels: bool) -> dict[str, np.ndarray]:
    """Returns random transitions in D4RL's layout, in episodes of 1,000 steps.

    Args:
        row_count: The number of steps.
        pixels: Whether to use the shapes of Asterix instead of those of Walker2d.
    """
    rng = np.random.default_rng(0)
    return {
        "observations": rng.integers(256, size=(row_count, 84, 84), dtype=np.uint8)
        if pixels
        else rng.random((row_count, 17)),
        "actions": rng.integers(9, size=row_count) if pixels else rng.random((row_count, 6)),
        "rewards": rng.random(row_count),
        "terminals": np.arange(row_count) % EPISODE_FRAMES == EPISODE_FRAMES - 1,
    }


def write_shards(directory: pathlib.Path, frames: Sequence[np.ndarray], episode_count: int) -> None:
    """Writes one Atari run in RL Unplugged's format, as `SHARDS` hard links to one file.

    Args:
        directory: An existing directory.
        frames: uint8 images of shape (84, 84), which the episodes repeat in a cycle.
        episode_count: The episodes in each shard, each of `EPISODE_FRAMES` steps.
    """
    rng = np.random.default_rng(0)
    images = [bytes(imagecodecs.png_encode(frame)) for frame in frames]
    path, *links = (
        directory / f"run_1-{index:05d}-of-{SHARD_COUNT:05d}" for index in range(SHARD_COUNT)
    )
    with gzip_ng.open(path, "wb") as file:
        for steps in np.arange(episode_count * EPISODE_FRAMES).reshape(episode_count, -1):
            columns: dict[str, tfrecord.Column] = {
                "observations": [images[step % len(images)] for step in steps],
                "actions": rng.integers(9, size=len(steps)),
                "clipped_rewards": 1.0 * (rng.random(len(steps)) < 0.02),
                "discounts": 1.0 * (steps < steps[-1]),
            }
            file.write(tfrecord.frame_record(tfrecord.serialize_example(columns)))
    for link in links:
        link.hardlink_to(path)


def _list_phases(algos: Sequence[str]) -> dict[str, tuple[str, str]]:
    return {
        f"{algo} {phase.name}": (algo, phase.name)
        for algo in algos
        for phase in _create_paper_agent(algo).phases()
    }


def _create_paper_agent(algo: str, **settings: Any) -> agents.Agent:
    agent_class, task = agents.find_agent_class(algo), _compute_statistics(algo).task
    preset = presets.get_preset(agent_class, "paper", task, 0)
    return agents.create_agent(agent_class, task, preset | settings)


@functools.cache
def _compute_statistics(algo: str) -> statistics.DatasetStatistics:
    pixels = "discrete" in agents.find_agent_class(algo).action_types
    dataset = load_dataset(create_random_dataset(2000, pixels=pixels))
    dataset = dataclasses.replace(dataset, task=specs.create_atari_task()) if pixels else dataset
    return statistics.compute_statistics(dataset, np.inf)


def _measure_streaming_rate(memory_bytes: float = 2e8) -> float:
    """Returns the frames per second from gzipped shards on the local disk to the device."""
    tiles = np.random.default_rng(0).integers(4, size=(100, 14, 14), dtype=np.uint8) * 60
    with tempfile.TemporaryDirectory() as directory:
        write_shards(pathlib.Path(directory), list(tiles.repeat(6, 1).repeat(6, 2)), 1)
        dataset = load_dataset(directory)
        stats = statistics.compute_statistics(dataset, memory_bytes)
        buffer = replay_buffer.ReplayBuffer(
            dataset.interleave_episodes, stats, stats.task, memory_bytes, 1
        )
        with contextlib.closing(buffer):
            buffer.advance(0)
            frame_count = buffer.count * buffer.layout.size
            start_time = time.perf_counter()
            buffer.advance(frame_count)
            return frame_count / (time.perf_counter() - start_time)


if __name__ == "__main__":  # `check` runs this on a CPU for its float32 reference.
    reference_norms = {
        name: UpdateBenchmark(*arguments, bfloat16=False).compute_gradient_norms()
        for name, arguments in _list_phases(sys.argv[1:]).items()
    }
    print(json.dumps(reference_norms))
