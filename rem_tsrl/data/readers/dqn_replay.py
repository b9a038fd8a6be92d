"""The original DQN Replay dataset: Dopamine's replay buffer, checkpointed as gzipped `.npy` files.

Frames are decompressed one episode at a time, so a checkpoint's 7 GB are never in memory at once.
"""

import contextlib
import functools
import io
import itertools
import math
import re
from collections.abc import Iterator
from typing import Any

import numpy as np
from zlib_ng import gzip_ng

from rem_tsrl import errors, specs
from rem_tsrl.data.dataset import Dataset, Shard, wrap_read_errors
from rem_tsrl.data.episode import Episode, create_padded_episode
from rem_tsrl.files import Path

CHECKPOINT_FILE = re.compile(r"(?:\$store\$_[a-z]+|add_count)_ckpt\.(\d+)\.gz")
CHECKPOINT_STEPS = 1_000_000
_ARRAYS = "$store$_observation $store$_action $store$_reward $store$_terminal add_count".split()
_PADDING_ROWS = specs.create_atari_task().history - 1  # All-zero rows before each episode.


def read_dataset(directory: Path, file_names: list[str]) -> Dataset:
    """Returns a streamed dataset with one shard for each checkpoint.

    Args:
        directory: A `replay_logs` directory.
        file_names: The names of the files in `directory`.
    """
    matches = filter(None, map(CHECKPOINT_FILE.fullmatch, file_names))
    shards = []
    for number in sorted({int(match[1]) for match in matches}):
        paths = [directory / f"{array_name}_ckpt.{number}.gz" for array_name in _ARRAYS]
        if missing := [path.name for path in paths if not path.exists()]:
            raise errors.InputError(f"checkpoint {number} lacks {', '.join(missing)}")
        read = functools.partial(_read_checkpoint, *paths)
        shards.append(Shard(str(paths[0]), read, paths[0].stat().st_size, steps=CHECKPOINT_STEPS))
    task = specs.create_atari_task()
    return Dataset(str(directory), shards, task=task, clipped_rewards=True, checkpoints=True)


def _read_checkpoint(frames_path: Path, *array_paths: Path) -> Iterator[Episode]:
    """Yields the episodes of one circular buffer, whose files are in the order of `_ARRAYS`."""
    actions, rewards, terminal, add_count = map(_load_array, array_paths)
    # Rows from the cursor on are older than row 0 if the buffer is full, and invalid otherwise.
    capacity = len(terminal)
    cursor = int(add_count) % capacity
    row_count = min(int(add_count), capacity)
    oldest_row = cursor if row_count == capacity else 0
    boundaries = {0, cursor, row_count, *(np.flatnonzero(terminal[:row_count]) + 1).tolist()}
    # An episode that wraps around the end of the buffer is completed by the first segment.
    wraps_around = oldest_row > 0 and not terminal[-1]
    first_segment = None
    with decompress_file(frames_path) as file:
        np.lib.format.read_magic(file)
        (_, *frame_shape), _, dtype = np.lib.format.read_array_header_1_0(file)
        for start, stop in itertools.pairwise(sorted(boundaries)):
            content = file.read((stop - start) * math.prod(frame_shape) * dtype.itemsize)
            frames = np.frombuffer(content, dtype).reshape(stop - start, *frame_shape)
            rows = np.arange(start, stop)
            if wraps_around and start == 0:
                first_segment = frames
                continue
            if first_segment is not None and stop == capacity:
                frames = np.concatenate([frames, first_segment])
                rows = np.append(rows, np.arange(len(first_segment)))
            terminated, is_oldest = bool(terminal[rows[-1]]), start == oldest_row
            yield from _split_segment(frames, actions[rows], rewards[rows], terminated, is_oldest)
        while file.read(1 << 24):  # gzip verifies its checksum at the end of the stream.
            pass


def _split_segment(
    frames: np.ndarray, actions: np.ndarray, rewards: np.ndarray, terminated: bool, is_oldest: bool
) -> Iterator[Episode]:
    """Yields the episodes in consecutive rows. Interior padding follows a truncated episode."""
    is_zero = ~frames.reshape(len(frames), -1).any(axis=1) & (actions == 0) & (rewards == 0)
    is_padding = np.zeros_like(is_zero)
    for start, stop in _find_runs(is_zero):
        at_boundary = start == 0 or (stop == len(is_zero) and not terminated)
        if stop - start >= _PADDING_ROWS or at_boundary:
            is_padding[start : min(stop, start + _PADDING_ROWS)] = True
    for start, stop in _find_runs(~is_padding):
        arrays = frames[start:stop], actions[start:stop], rewards[start:stop]
        episode = create_padded_episode(*arrays, terminated=terminated and stop == len(frames))
        if is_oldest and start == 0:  # Its first frame stacks begin in the previous checkpoint.
            episode.has_successor[:_PADDING_ROWS] = episode.terminal[:_PADDING_ROWS] = False
        yield episode


def _find_runs(mask: np.ndarray) -> np.ndarray:
    """Returns the start and stop of each run of True, shape (runs, 2)."""
    return np.flatnonzero(np.diff(mask, prepend=False, append=False)).reshape(-1, 2)


@contextlib.contextmanager
def decompress_file(path: Path) -> Iterator[Any]:
    """Yields a binary stream of a gzipped file's content, and reports truncation as `InputError`.

    Args:
        path: The gzipped file.
    """
    with path.open("rb") as compressed, gzip_ng.open(compressed) as file:
        if not path.stat().st_size:  # gzip accepts an empty file.
            raise errors.InputError("it is truncated to 0 bytes")
        try:
            yield file
        except EOFError as error:
            raise errors.InputError("it is truncated") from error


def _load_array(path: Path) -> np.ndarray:
    with wrap_read_errors(path.name), decompress_file(path) as file:
        return np.load(io.BytesIO(file.read()), allow_pickle=False)
