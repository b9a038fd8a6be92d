"""Measures streaming from generated RL Unplugged shards. Run one process for each --frames.

The frames are Asterix under a random policy. The 50 shards have the same content.
"""

import os
import pathlib
import resource
import subprocess
import sys
import tempfile
import time

import jax
import numpy as np
from absl import app, flags

import rem_tsrl
from experiments.benchmarks import output
from rem_tsrl import envs
from rem_tsrl.data import replay_buffer, statistics
from rem_tsrl.data.normalizer import Normalizer
from rem_tsrl.envs import recording
from rem_tsrl.training import self_test

_FRAMES = flags.DEFINE_integer("frames", 500_000, "The number of frames in the dataset.")
_MEMORY_GB = flags.DEFINE_float("data_memory_gb", 2, "The size of the replay buffer.")
_DIRECTORY = flags.DEFINE_string("directory", "runs/shards", "The directory for the shards.")
_SECONDS = flags.DEFINE_integer("seconds", 10, "The duration of the rate-limited sampling.")
_WHOLE_PASS = flags.DEFINE_bool("whole_pass", False, "Also read every frame, and seek to 99%.")
_BATCH_SIZE = 32
_BATCHES_PER_SECOND = 1000
_BATCHES_PER_CALL = 50
_SAMPLES_PER_FRAME = 8


def _write_shards(directory: pathlib.Path, frame_count: int) -> None:
    rng = np.random.default_rng(0)
    environment = envs.create_environment("atari/Asterix")
    episodes = recording.record_episodes(environment, lambda _: rng.integers(9), 5000)
    frames = [frame for episode in episodes for frame in episode.observations[:-1]]
    directory.mkdir(parents=True)
    episodes_per_shard = frame_count // self_test.SHARD_COUNT // self_test.EPISODE_FRAMES
    self_test.write_shards(directory, frames, episodes_per_shard)


def _time_first_update(directory: pathlib.Path) -> float:
    """Returns the seconds of a one-update `train` command with an empty compilation cache."""
    with tempfile.TemporaryDirectory() as temporary_directory:
        arguments = ["train", "--algo=rem", "--preset=paper", "--steps=1", "--noprogress"]
        arguments += [f"--data={directory}", f"--data_memory_gb={_MEMORY_GB.value}"]
        start_time = time.perf_counter()
        subprocess.run(
            [sys.executable, "-m", "rem_tsrl", *arguments, f"--workdir={temporary_directory}/run"],
            env=os.environ | {"REM_TSRL_CACHE": temporary_directory},
            check=True,
            stdout=subprocess.DEVNULL,
        )
        return time.perf_counter() - start_time


def _measure_stall_fraction(
    buffer: replay_buffer.ReplayBuffer, stats: statistics.DatasetStatistics
) -> float:
    """Returns the fraction of time that a rate-limited consumer is blocked in `buffer.advance`."""
    normalizer = Normalizer.fit(stats, "clip")

    @jax.jit
    def consume_batches(arrays: replay_buffer.Chunk, keys: jax.Array) -> jax.Array:
        def consume_batch(key: jax.Array) -> jax.Array:
            batch = replay_buffer.sample_batch(arrays, normalizer, stats.task, key, _BATCH_SIZE)
            return batch.observation[:, 40].sum()

        return jax.lax.map(consume_batch, keys)

    call_count = _SECONDS.value * _BATCHES_PER_SECOND // _BATCHES_PER_CALL
    keys = jax.random.split(jax.random.key(0), (call_count, _BATCHES_PER_CALL))
    consume_batches(buffer.arrays, keys[0]).block_until_ready()
    stall_seconds = 0.0
    start_time = time.perf_counter()
    for call_index, call_keys in enumerate(keys):
        request_time = time.perf_counter()
        buffer.advance(call_index * _BATCHES_PER_CALL * _BATCH_SIZE)
        ready_time = time.perf_counter()
        stall_seconds += ready_time - request_time
        consume_batches(buffer.arrays, call_keys).block_until_ready()
        next_call_time = ready_time + _BATCHES_PER_CALL / _BATCHES_PER_SECOND
        time.sleep(max(0, next_call_time - time.perf_counter()))
    return stall_seconds / (time.perf_counter() - start_time)


def _format_peak_memory(scope: int) -> str:
    return f"{resource.getrusage(scope).ru_maxrss / 1e6:.1f} GB"


def main(_: list[str]) -> None:
    """Prints one column of streaming.csv."""
    directory = pathlib.Path(_DIRECTORY.value, str(_FRAMES.value))
    budget_bytes = _MEMORY_GB.value * 1e9
    if not directory.exists():
        _write_shards(directory, _FRAMES.value)
    output.print_row("frames", f"{_FRAMES.value:,}")
    seconds = _time_first_update(directory)
    output.print_row("one-update `train` of REM, cold cache", f"{seconds:.0f} s")
    output.print_row("peak memory of that command", _format_peak_memory(resource.RUSAGE_CHILDREN))
    dataset = rem_tsrl.load_dataset(directory)
    stats = statistics.compute_statistics(dataset, budget_bytes)

    def open_buffer(sample_count: int) -> tuple[replay_buffer.ReplayBuffer, float]:
        buffer = replay_buffer.ReplayBuffer(
            dataset.interleave_episodes, stats, stats.task, budget_bytes, _SAMPLES_PER_FRAME
        )
        start_time = time.perf_counter()
        buffer.advance(sample_count)
        return buffer, time.perf_counter() - start_time

    buffer, seconds = open_buffer(0)
    rate = buffer.count * buffer.layout.size / seconds / len(os.sched_getaffinity(0))
    output.print_row("frames read per second and core", f"{rate:,.0f}")
    stall_fraction = _measure_stall_fraction(buffer, stats)
    output.print_row("stall time at 1,000 batches per second", f"{stall_fraction:.1%}")
    if _WHOLE_PASS.value:
        sample_count = _FRAMES.value * _SAMPLES_PER_FRAME
        start_time = time.perf_counter()
        buffer.advance(sample_count)
        output.print_row("one full pass", f"{(time.perf_counter() - start_time) / 60:.0f} min")
        output.print_row("peak memory of that pass", _format_peak_memory(resource.RUSAGE_SELF))
        buffer.close()
        del buffer
        seconds = open_buffer(sample_count * 99 // 100)[1]
        output.print_row("resuming at 99% of the pass", f"{seconds:.0f} s")


if __name__ == "__main__":
    app.run(main)
