"""Concatenates episodes into rows, and splits the rows into equal chunks for the device.

An episode of T steps takes T + 1 rows. A chunk overlaps its neighbors by a few rows, so the history
and the successor of each of its transitions are in the same chunk.
"""

import collections
import concurrent.futures
import functools
import itertools
import math
import os
from collections.abc import Callable, Generator, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from rem_tsrl.data import parts
from rem_tsrl.data.episode import Episode

_DECODER_THREADS = min(os.cpu_count() or 1, 16)


class Chunk(NamedTuple):
    """Consecutive rows of a dataset. R counts the rows, including the overlap.

    Attributes:
        frames: One (R, pixels or features) array for each of `Task.field_shapes`. They are flat to
            minimize padding on an accelerator.
        action: (R,) indices or (R, columns) values, in the stored form.
        reward: (R,) rewards.
        terminal: (R,) terminal flags.
        has_successor: (R,) whether the next row is the step's real successor.
        history: (R,) how many immediately preceding rows led to this row without a gap.
        episode_return: (R,) the return of the row's episode.
        episode_length: (R,) the length of the row's episode.
        episode_terminated: (R,) whether the row's episode ends in a terminal step.
        usable_rows: (Layout.size,) indices, of which the first `count` may be sampled.
        count: The number of usable rows.
        action_mask: (R, actions) whether each action is allowed, or None without action masks.
    """

    frames: Any
    action: Any
    reward: Any
    terminal: Any
    has_successor: Any
    history: Any
    episode_return: Any
    episode_length: Any
    episode_terminated: Any
    usable_rows: Any
    count: Any
    action_mask: Any = None


class Segment(NamedTuple):
    """An episode that overlaps a chunk.

    Attributes:
        episode: The whole episode.
        first_row: The episode's start, relative to the chunk's first row. May be negative.
    """

    episode: Episode
    first_row: int


class Layout(NamedTuple):
    """The dimensions of a chunk.

    Attributes:
        size: The number of rows, without the overlap.
        rows_before: The overlap with the previous chunk, which holds history.
        stacked: Whether history is a frame stack, which also includes unusable steps.
        rows_after: The overlap with the next chunk, which holds successors.
    """

    size: int
    rows_before: int = 0
    stacked: bool = False
    rows_after: int = 1


def iterate_chunks(
    episodes: Iterable[Episode], layout: Layout, skip_rows: int = 0
) -> Generator[Chunk]:
    """Yields the chunks of `episodes`, which background threads read and decode in advance.

    Args:
        episodes: The episodes to concatenate.
        layout: The dimensions of a chunk.
        skip_rows: The row at which the first chunk starts.
    """
    plans = _plan_chunks(episodes, layout.size, skip_rows)
    return _map_with_prefetch(functools.partial(build_chunk, layout=layout), plans)


def cycle_chunks(
    read_epoch: Callable[[], Iterable[Episode]], layout: Layout, first_index: int
) -> Generator[Chunk]:
    """Yields chunks over an endless sequence of epochs.

    Args:
        read_epoch: Returns the same episodes on each call.
        layout: The dimensions of a chunk.
        first_index: The index of the first chunk. Seeking to it reads fewer than two epochs.
    """
    episodes = iter(read_epoch())
    skip_rows, rows_read = first_index * layout.size, 0
    while True:
        if (episode := next(episodes, None)) is None:  # rows_read is now the length of an epoch.
            episodes, skip_rows, rows_read = iter(read_epoch()), skip_rows % rows_read, 0
        elif rows_read + len(episode) + 1 > skip_rows:
            break
        else:
            rows_read += len(episode) + 1
    later_epochs = itertools.chain.from_iterable(read_epoch() for _ in itertools.count())
    remaining = itertools.chain([episode], episodes, later_epochs)
    return iterate_chunks(remaining, layout, skip_rows - rows_read)


class ChunkPlanner:
    """Assigns episodes to chunks of `size` rows, starting at row `skip_rows`.

    Attributes:
        segments: The segments of the chunk that is not yet full.
    """

    def __init__(self, size: int, skip_rows: int = 0) -> None:
        self.segments: list[Segment] = []
        self._size, self._row_count = size, -skip_rows

    def add(self, episode: Episode) -> Iterator[list[Segment]]:
        """Yields the segments of each chunk that `episode` completes.

        Args:
            episode: The next episode.
        """
        self.segments.append(Segment(episode, self._row_count))
        self._row_count += len(episode) + 1
        while self._row_count >= self._size:
            completed = self.segments
            self._row_count -= self._size
            remainder = Segment(episode, completed[-1].first_row - self._size)
            self.segments = [remainder] if self._row_count else []
            yield completed


def _plan_chunks(episodes: Iterable[Episode], size: int, skip_rows: int) -> Iterator[list[Segment]]:
    planner = ChunkPlanner(size, skip_rows)
    for episode in episodes:
        yield from planner.add(episode)
    if planner.segments:
        yield planner.segments


def build_chunk(segments: list[Segment], layout: Layout) -> Chunk:
    """Returns one chunk of NumPy arrays, with images decoded.

    Args:
        segments: The episodes that overlap the chunk, from `ChunkPlanner`.
        layout: The dimensions of the chunk.
    """
    size, rows_before, stacked, rows_after = layout
    sample, row_count = segments[0].episode, rows_before + size + rows_after
    frames = tuple(
        np.zeros((row_count, math.prod(field.shape[1:])), field.dtype)
        for field in parts.split_fields(sample.observations)
    )
    action = np.zeros((row_count, *sample.actions.shape[1:]), sample.actions.dtype)
    reward, returns, lengths = np.zeros((3, row_count), np.float32)
    terminal, has_successor, terminated = np.zeros((3, row_count), bool)
    history = np.zeros(row_count, np.int8)
    action_mask = None
    if sample.action_masks is not None:
        action_mask = np.zeros((row_count, sample.action_masks.shape[1]), bool)
    for episode, first_row in segments:
        offset = first_row + rows_before
        start, stop = max(-offset, 0), min(len(episode) + 1, row_count - offset)
        for frame, field in zip(frames, parts.split_fields(episode.observations), strict=True):
            frame[offset + start : offset + stop] = field[start:stop].reshape(stop - start, -1)
        if action_mask is not None and episode.action_masks is not None:
            action_mask[offset + start : offset + stop] = episode.action_masks[start:stop]
        steps = slice(start, min(stop, len(episode)))
        rows = slice(offset + steps.start, offset + steps.stop)
        action[rows], reward[rows] = episode.actions[steps], episode.rewards[steps]
        terminal[rows], has_successor[rows] = episode.terminal[steps], episode.has_successor[steps]
        if rows_before:
            predecessor_counts = _count_predecessors(episode.has_successor | stacked)
            history[rows] = np.minimum(predecessor_counts[steps], rows_before)
        returns[rows], lengths[rows] = episode.total_reward, len(episode)
        terminated[rows] = episode.terminated
    for values in (*frames, action, reward):
        if values.dtype.kind == "f":
            values[~np.isfinite(values)] = 0  # Padding may be NaN, and 0 * NaN is not 0.
    usable_rows = rows_before + np.flatnonzero((terminal | has_successor)[rows_before:-rows_after])
    return Chunk(
        *(frames, action, reward, terminal, has_successor, history, returns, lengths, terminated),
        usable_rows=np.pad(usable_rows.astype(np.int32), (0, size - len(usable_rows))),
        count=np.asarray(len(usable_rows), np.int32),
        action_mask=action_mask,
    )


def _count_predecessors(has_successor: np.ndarray) -> np.ndarray:
    """Counts, for each step, the consecutive steps before it that have a real successor."""
    step = np.arange(len(has_successor))
    return step - np.maximum.accumulate(np.where(np.append(False, has_successor[:-1]), 0, step))


def _map_with_prefetch(function: Callable[[Any], Chunk], items: Iterator[Any]) -> Generator[Chunk]:
    """Maps in order, with a bounded queue. One thread reads `items`; several apply `function`."""
    reader = concurrent.futures.ThreadPoolExecutor(1)
    decoders = concurrent.futures.ThreadPoolExecutor(_DECODER_THREADS)

    def submit_next() -> concurrent.futures.Future[Chunk] | None:
        item = next(items, None)
        return None if item is None else decoders.submit(function, item)

    try:
        pending = collections.deque(reader.submit(submit_next) for _ in range(_DECODER_THREADS + 1))
        while future := pending.popleft().result():
            pending.append(reader.submit(submit_next))
            yield future.result()
    finally:
        reader.shutdown(cancel_futures=True)
        decoders.shutdown(cancel_futures=True)
