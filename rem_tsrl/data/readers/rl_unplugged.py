"""RL Unplugged's Atari shards: gzipped TFRecord files with one episode in each record."""

import functools
import re
from collections.abc import Iterator
from typing import Any

import numpy as np

from rem_tsrl import errors, specs
from rem_tsrl.data import tfrecord
from rem_tsrl.data.dataset import Dataset, Shard
from rem_tsrl.data.episode import Episode, create_padded_episode
from rem_tsrl.data.images import EncodedImages
from rem_tsrl.data.options import DataOptions
from rem_tsrl.data.readers import dqn_replay
from rem_tsrl.files import Path, list_children

SHARD_FILE = re.compile(r"run_(\d+)-(\d+)-of-(\d+)")
SHIFT_NOTE = "each reward is shifted one step later, to the step at which the emulator emits it"
_UNORDERED_SUFFIX = "-of-00100"  # The files of 2021, whose shards are not checkpoints.


def read_shards(name: str, paths: list[Path], options: DataOptions) -> Dataset:
    """Returns a streamed dataset of shard files.

    Args:
        name: The dataset's name in messages.
        paths: The shards of one run, in order.
        options: Supplies `shift_rewards`.
    """
    checkpoints = not paths[0].name.endswith(_UNORDERED_SUFFIX)
    steps = dqn_replay.CHECKPOINT_STEPS / (1 if checkpoints else 2)
    read_shard = functools.partial(_read_episodes, options=options)
    shards = [
        Shard(str(path), functools.partial(read_shard, path), path.stat().st_size, steps=steps)
        for path in paths
    ]
    task = specs.create_atari_task()
    dataset = Dataset(name, shards, task=task, clipped_rewards=True, checkpoints=checkpoints)
    return dataset.add_notes([SHIFT_NOTE] if options.shift_rewards else [])


def read_run(directory: Path, run: int | None, options: DataOptions) -> Dataset:
    """Returns the shards of one run that are present, with a note of any that are absent.

    Args:
        directory: A game's directory.
        run: The run's number. It may be None if `directory` holds only one run.
        options: Supplies `shift_rewards`.
    """
    paths_by_run: dict[int, list[Path]] = {}
    for path in list_children(directory):
        if match := SHARD_FILE.fullmatch(path.name):
            paths_by_run.setdefault(int(match[1]), []).append(path)
    runs = sorted(paths_by_run)
    if run is None and len(runs) > 1:
        raise errors.InputError(f"it holds runs {runs}. Name one, as in {directory}/run_1")
    run = runs[0] if run is None else run
    if run not in runs:
        raise errors.InputError(f"there is no run {run}. Present: {runs}")
    paths = paths_by_run[run]
    dataset = read_shards(f"{directory}/run_{run}", paths, options)
    shard_count = int(paths[0].name.rpartition("-")[2])
    if absent := sorted(set(range(shard_count)) - {int(p.name.split("-")[1]) for p in paths}):
        return dataset.add_notes([f"shards {absent} of {shard_count} are absent"])
    return dataset


def create_atari_episode(
    frames: Any, actions: np.ndarray, rewards: np.ndarray, terminated: bool, options: DataOptions
) -> Episode:
    """Returns the episode of a record in which all T actions are valid.

    Args:
        frames: The T frames, as an array or as `EncodedImages`.
        actions: Shape (T,).
        rewards: Shape (T,). Each is stored one step before the emulator emits it.
        terminated: Whether the last action ended the game.
        options: With `shift_rewards`, rewards move one step later and keep their sum.
    """
    if options.shift_rewards:
        shifted = np.append(np.float32(0), rewards[:-1])
        shifted[-1] += rewards[-1]
        rewards = shifted
    return create_padded_episode(frames, actions, rewards, terminated=terminated)


def _read_episodes(path: Path, options: DataOptions) -> Iterator[Episode]:
    """Yields a shard's episodes, using only the keys that both schemas have."""
    with dqn_replay.decompress_file(path) as file:
        for example in map(tfrecord.Example, tfrecord.read_records(file)):
            if not (frames := EncodedImages(example.get_bytes("observations"), str(path))):
                raise errors.InputError("a record has no `observations`, so it is not an episode")
            actions = example.get_integers("actions")
            rewards = example.get_floats("clipped_rewards")
            terminated = example.get_floats("discounts")[-1] == 0
            yield create_atari_episode(frames, actions, rewards, terminated, options)
