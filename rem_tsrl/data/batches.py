"""A dataset's transitions as NumPy arrays in the data's units, for custom training loops."""

import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from flax import traverse_util

from rem_tsrl import errors, specs
from rem_tsrl.data import parts, replay_buffer, statistics
from rem_tsrl.data.dataset import Dataset
from rem_tsrl.data.episode import Episode
from rem_tsrl.settings import Settings, setting

_BYTES_PER_CALL = 8 << 20  # The stored rows that one compiled call samples.


@dataclasses.dataclass(frozen=True, kw_only=True)
class BatchOptions(Settings):
    """The validated arguments of `Dataset.iterate_batches`."""

    batch_size: int = setting(256, "Transitions in a batch.", low=1)
    seed: int = setting(0, "The random seed.", high=2**32 - 1)
    n_step: int = setting(1, "Maximum steps in a transition.", low=1)
    gamma: float = setting(1.0, "The discount factor.", high=1)


def load_arrays(dataset: Dataset) -> dict[str, Any]:
    """Returns the arrays that `Dataset.to_arrays` documents.

    Args:
        dataset: The dataset to load.
    """
    task = _get_task(dataset.infer_task())
    episodes = [
        _select_transitions(task, e) for e in statistics.validate_episodes(dataset, dataset)
    ]
    if not episodes:
        raise errors.InputError(f"{dataset.name}: there is no transition to learn from")
    arrays = jax.tree.map(lambda *leaves: np.concatenate(leaves), *episodes)
    for name in ("observations", "next_observations"):
        arrays[name] = _decode_observations(dataset, task, arrays[name])
    if not dataset.has_rewards:
        del arrays["rewards"]
    return arrays | {"actions": _decode_actions(task, arrays["actions"])}


def iterate_batches(
    dataset: Dataset, options: BatchOptions, memory_bytes: float
) -> Iterator[specs.Transitions]:
    """Yields the batches that `Dataset.iterate_batches` documents.

    Args:
        dataset: The dataset to sample from.
        options: The arguments of `Dataset.iterate_batches`.
        memory_bytes: The replay buffer's size limit.
    """
    batch_size = options.batch_size
    summary = statistics.compute_statistics(dataset, memory_bytes)
    task = _get_task(summary.task)
    read_epoch = functools.partial(statistics.iterate_episodes, dataset, summary)
    buffer = replay_buffer.ReplayBuffer(
        read_epoch, summary, task, memory_bytes, rows_after=options.n_step
    )
    with contextlib.closing(buffer):
        rows_per_call = min(_BYTES_PER_CALL / summary.row_bytes, buffer.advance(0))
        batch_count = max(int(rows_per_call // batch_size), 1)
        n_step = specs.NStep(options.n_step, options.gamma)

        @jax.jit
        def gather_transitions(arrays: replay_buffer.Chunk, indices: Any) -> specs.Transitions:
            batch = replay_buffer.gather_batch(arrays, None, task, indices, n_step)
            return specs.Transitions(*batch[:5])

        rng = np.random.default_rng(options.seed)  # On a CPU it is many times faster than JAX's.
        for sample_count in itertools.count(step=batch_count * batch_size):
            buffer.advance(sample_count)
            transition_count = np.asarray(buffer.arrays.count).sum()
            indices = rng.integers(transition_count, size=(1, batch_count * batch_size), dtype="i")
            stored = jax.device_get(gather_transitions(buffer.arrays, indices))
            transitions = stored._replace(
                observation=_decode_observations(dataset, task, stored.observation),
                action=_decode_actions(task, stored.action),
                discount=stored.discount * options.gamma,
                next_observation=_decode_observations(dataset, task, stored.next_observation),
            )
            leaves, structure = jax.tree.flatten(transitions)
            batched = (leaf.reshape(batch_count, batch_size, *leaf.shape[1:]) for leaf in leaves)
            for batch_leaves in zip(*batched, strict=True):
                yield jax.tree.unflatten(structure, batch_leaves)


def _get_task(task: specs.Task) -> specs.Task:
    """Removes any history but a frame stack."""
    return task if task.stacked else task.replace_history(1)


def _select_transitions(task: specs.Task, episode: Episode) -> dict[str, Any]:
    """Selects the usable steps. Observations are lists, as from `features.stack_fields`."""
    steps = np.flatnonzero(episode.usable)
    fields = [np.asarray(field) for field in parts.split_fields(episode.observations)]
    fields = [np.nan_to_num(field, posinf=0, neginf=0) for field in fields]
    if task.stacked:
        frames = fields[0].reshape(-1, *task.field_shapes[0])
        padded = np.pad(frames, [(task.history - 1, 0), (0, 0), (0, 0), (0, 0)])
        stacks = np.lib.stride_tricks.sliding_window_view(padded, task.history, axis=0)
        fields = [stacks.reshape(*frames.shape[:3], -1)]
    ends_sequence = ~np.append(episode.usable[1:], False)
    return {
        "observations": [field[steps] for field in fields],
        "actions": episode.actions[steps],
        "rewards": episode.rewards[steps],
        "next_observations": [field[steps + 1] for field in fields],
        "terminals": episode.terminal[steps],
        "timeouts": (ends_sequence & ~episode.terminal)[steps],
    }


def _decode_observations(dataset: Dataset, task: specs.Task, fields: list[np.ndarray]) -> Any:
    if task.stacked or dataset.is_table:
        return fields[0]
    named = parts.unpack_observations(task, parts.pack_fields(task, fields))
    return named[""] if "" in named else traverse_util.unflatten_dict(named, sep="/")


def _decode_actions(task: specs.Task, actions: np.ndarray) -> Any:
    if task.dict_actions:
        return dict(parts.unpack_actions(task, actions))
    return parts.decode_stored_actions(task, actions)
