"""The replay buffer on the device, and the sampling of batches from it inside compiled code.

A dataset that fits is loaded once. A larger one streams through S slots: chunk k occupies slot
k mod S until chunk k + S replaces it, so every row is in the buffer for equally long.
"""

import functools
import itertools
import math
import weakref
from collections.abc import Callable, Generator, Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from rem_tsrl import errors, specs
from rem_tsrl.data import chunks, features
from rem_tsrl.data.chunks import Chunk
from rem_tsrl.data.episode import Episode
from rem_tsrl.data.normalizer import Normalizer
from rem_tsrl.data.statistics import DatasetStatistics

_CHUNK_BYTES = 16 << 20
_MIN_SLOTS = 16


class ChunkRing:
    """A ring buffer of chunks, whose host axis `sharding` splits or replicates.

    Attributes:
        count: The number of slots.
        appended_count: The number of chunks appended so far.
        arrays: A `Chunk` whose arrays have two leading axes: host and slot.
    """

    def __init__(self, count: int, sharding: jax.sharding.Sharding) -> None:
        self.count, self._sharding = count, sharding
        self.appended_count = 0
        self.arrays: Chunk

    def append(self, chunk: Chunk) -> None:
        """Overwrites the oldest slot.

        Args:
            chunk: This host's next chunk.
        """
        transfer = functools.partial(jax.make_array_from_process_local_data, self._sharding)
        chunk = jax.tree.map(lambda field: transfer(field[None, None]), chunk)
        if not hasattr(self, "arrays"):
            allocate = jax.jit(_allocate_slots, static_argnums=1, out_shardings=self._sharding)
            self.arrays = allocate(chunk, self.count)
        # Blocking keeps chunks from accumulating in the device's queue.
        slot = self.appended_count % self.count
        self.arrays = jax.block_until_ready(_write_slot(self.arrays, chunk, slot))
        self.appended_count += 1


class ReplayBuffer(ChunkRing):
    """A ring buffer that loads or streams a dataset.

    Args:
        read_epoch: Returns this host's episodes, the same on each call.
        statistics: The dataset's statistics, computed with the same `memory_bytes`.
        task: The task, whose history length sets the overlap of chunks.
        memory_bytes: The buffer's size limit on each device.
        samples_per_frame: When streaming, the samples drawn for each row read.
        sharding: Splits or replicates the host axis. By default, the first local device holds it.
        rows_after: Each chunk's overlap with the next. An n-step transition is shortened at the end
            of a chunk unless this is at least n.

    Attributes:
        layout: The dimensions of a chunk.
        reader_count: The number of hosts whose buffers hold different data.
    """

    def __init__(
        self,
        read_epoch: Callable[[], Iterable[Episode]],
        statistics: DatasetStatistics,
        task: specs.Task,
        memory_bytes: float,
        samples_per_frame: float = 8,
        sharding: jax.sharding.Sharding | None = None,
        rows_after: int = 1,
    ) -> None:
        self._read_epoch, self._is_streaming = read_epoch, not statistics.fits_in_memory
        self._example_episode = statistics.leading_episodes[0]
        self.reader_count = jax.process_count() if self._is_streaming else 1
        max_chunk_rows = max(_CHUNK_BYTES // statistics.row_bytes, 1)
        if self._is_streaming:
            capacity = int(memory_bytes // statistics.row_bytes)
            overlap = task.history - 1 + rows_after
            chunk_rows = min(max_chunk_rows, capacity // _MIN_SLOTS)
            if chunk_rows < overlap:
                min_gigabytes = _MIN_SLOTS * overlap * statistics.row_bytes / 1e9
                raise errors.InputError(
                    f"data_memory_gb must be at least {min_gigabytes:.2g} for this data."
                )
            slot_count = capacity // (chunk_rows + overlap)
            self._samples_per_chunk: float = math.ceil(chunk_rows * samples_per_frame)
        else:
            # Padding gives datasets of similar size equal shapes, and so the same programs.
            chunk_rows = min(2 ** math.ceil(math.log2(statistics.rows)), max_chunk_rows)
            slot_count = math.ceil(statistics.rows / chunk_rows)
            self._samples_per_chunk = math.inf
        self.layout = chunks.Layout(chunk_rows, task.history - 1, task.stacked, rows_after)
        self._chunks: Generator[Chunk] | None = None
        sharding = sharding or jax.sharding.SingleDeviceSharding(jax.local_devices()[0])
        super().__init__(slot_count, sharding)

    def advance(self, sample_count: int) -> float:
        """Loads the chunks that belong in the buffer after `sample_count` samples.

        Args:
            sample_count: The samples drawn from this buffer so far, per seed.

        Returns:
            How many more may be drawn before the next call. Infinite unless streaming.
        """
        oldest_index = int(sample_count // self._samples_per_chunk)
        if self._chunks is None:
            self.appended_count = oldest_index
            self._chunks = (
                chunks.cycle_chunks(self._read_epoch, self.layout, oldest_index)
                if self._is_streaming
                else chunks.iterate_chunks(self._read_epoch(), self.layout)
            )
            weakref.finalize(self, self._chunks.close)
        for chunk in itertools.islice(
            self._chunks, oldest_index + self.count - self.appended_count
        ):
            self.append(chunk)
        return (oldest_index + 1) * self._samples_per_chunk - sample_count

    def compute_shapes(self) -> Chunk:
        """Returns the shapes and shardings of `arrays` on one host, without reading any data."""
        return jax.tree.map(
            lambda x: jax.ShapeDtypeStruct(
                (1, self.count, *x.shape),
                jax.dtypes.canonicalize_dtype(x.dtype),
                sharding=self._sharding,
            ),
            chunks.build_chunk([chunks.Segment(self._example_episode, 0)], self.layout),
        )

    def close(self) -> None:
        """Stops the prefetching threads."""
        if self._chunks:
            self._chunks.close()


def _allocate_slots(chunk: Chunk, slot_count: int) -> Chunk:
    return jax.tree.map(lambda x: jnp.zeros((len(x), slot_count, *x.shape[2:]), x.dtype), chunk)


@functools.partial(jax.jit, donate_argnums=0)
def _write_slot(arrays: Chunk, chunk: Chunk, slot: int) -> Chunk:
    return jax.tree.map(
        lambda x, update: jax.lax.dynamic_update_slice_in_dim(x, update, slot, 1), arrays, chunk
    )


@jax.jit
def _count_transitions(counts: jax.Array) -> jax.Array:
    """Counts the transitions of the host that has the fewest."""
    return counts.sum(axis=1).min()


def sample_batch(
    arrays: Chunk,
    normalizer: Normalizer | None,
    task: specs.Task,
    key: jax.Array,
    batch_size: int,
    n_step: specs.NStep = specs.ONE_STEP,
) -> specs.Batch:
    """Returns transitions sampled uniformly with replacement, equally many from each host.

    Args:
        arrays: `ChunkRing.arrays`.
        normalizer: As in `gather_batch`.
        task: The task.
        key: A PRNG key.
        batch_size: The number of transitions, a multiple of the number of hosts.
        n_step: The maximum number of steps in a transition, and their discount.
    """
    totals = arrays.count.sum(axis=1, keepdims=True)
    indices = jax.random.randint(key, (len(totals), batch_size // len(totals)), 0, totals)
    return gather_batch(arrays, normalizer, task, indices, n_step)


def take_evenly_spaced(
    arrays: Chunk, normalizer: Normalizer, task: specs.Task, max_count: int
) -> specs.Batch:
    """Returns the buffer's transitions in order. It cannot be called under `jit`.

    Args:
        arrays: `ChunkRing.arrays`.
        normalizer: The run's normalizer.
        task: The task.
        max_count: The limit per host. Beyond it, evenly spaced transitions are returned.
    """
    total = int(_count_transitions(arrays.count))
    indices = np.linspace(0, total - 1, min(total, max_count)).round().astype(np.int32)
    gather = jax.jit(gather_batch, static_argnums=2)
    return gather(arrays, normalizer, task, np.tile(indices, (len(arrays.count), 1)))


def gather_batch(
    arrays: Chunk,
    normalizer: Normalizer | None,
    task: specs.Task,
    indices: jax.Array,
    n_step: specs.NStep = specs.ONE_STEP,
) -> specs.Batch:
    """Returns the transitions at `indices`, as a batch of hosts * N.

    Args:
        arrays: `ChunkRing.arrays`.
        normalizer: The run's normalizer. With None, actions and rewards stay as they are stored,
            an observation is the list from `features.stack_fields`, and `episode_quality` is None.
        task: The task.
        indices: (hosts, N) indices among the usable transitions of each host's buffer.
        n_step: The maximum number of steps in a transition, and their discount.
    """
    gather = functools.partial(_gather_transition, normalizer=normalizer, task=task, n_step=n_step)
    batch = jax.vmap(jax.vmap(gather, in_axes=(None, 0)))(arrays, indices)
    return jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), batch)


def _gather_transition(
    arrays: Chunk,
    index: jax.Array,
    normalizer: Normalizer | None,
    task: specs.Task,
    n_step: specs.NStep,
) -> specs.Batch:
    slot_ends = jnp.cumsum(arrays.count)
    slot = jnp.sum(slot_ends[:-1] <= index)
    first_row = arrays.usable_rows[slot, index - slot_ends[slot] + arrays.count[slot]]

    def get_observation(row: jax.Array, offset: int) -> Any:
        lags = jnp.arange(task.history - 1, -1, -1) - offset
        frames = [frame[slot, row - lags] for frame in arrays.frames]
        history_mask = lags[:-1] <= arrays.history[slot, row]
        if normalizer is None:
            return features.stack_fields(task, frames, history_mask)
        past_actions = arrays.action[slot, row - lags[:-1]]
        return features.encode_observation(task, normalizer, frames, past_actions, history_mask)

    def get_action(row: jax.Array) -> jax.Array:
        stored = arrays.action[slot, row]
        if task.discrete or normalizer is None:
            return stored
        return features.encode_action(task, normalizer, stored)

    def get_reward(row: jax.Array) -> jax.Array:
        stored = arrays.reward[slot, row]
        return stored if normalizer is None else normalizer.normalize_reward(stored)

    def get_action_mask(row: jax.Array) -> jax.Array | None:
        return None if arrays.action_mask is None else arrays.action_mask[slot, row]

    def can_continue(row: jax.Array) -> jax.Array:
        next_is_usable = arrays.terminal[slot, row + 1] | arrays.has_successor[slot, row + 1]
        return next_is_usable & ~arrays.terminal[slot, row]

    # A transition stops at a terminal step, before an unusable step, and at the end of the chunk.
    last_row, reward, discount = first_row, get_reward(first_row), jnp.float32(1)
    for _ in range(n_step.steps - 1):
        continues = can_continue(last_row) & (last_row + 2 < arrays.reward.shape[1])
        last_row += continues
        discount = jnp.where(continues, n_step.gamma * discount, discount)
        reward += continues * discount * get_reward(last_row)

    outcome = arrays.episode_return, arrays.episode_length, arrays.episode_terminated
    return specs.Batch(
        observation=get_observation(first_row, 0),
        action=get_action(first_row),
        reward=reward,
        discount=discount * ~arrays.terminal[slot, last_row],
        next_observation=get_observation(last_row, 1),
        has_successor=arrays.has_successor[slot, last_row].astype(jnp.float32),
        episode_quality=normalizer
        and normalizer.compute_episode_quality(*(field[slot, first_row] for field in outcome)),
        next_action=get_action(last_row + 1),
        has_next_action=1.0 * can_continue(last_row),
        action_mask=get_action_mask(first_row),
        next_action_mask=get_action_mask(last_row + 1),
    )
