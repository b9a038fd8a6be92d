"""Encodes one example's stored rows as an agent's input, for both training and acting.

An agent's vector is the current state; then each past state's difference from the current one,
newest first; then the past actions; then the history mask. Steps before an episode's start or a gap
are masked, and are zero. Past images are additional channels.
"""

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from rem_tsrl import specs
from rem_tsrl.data.normalizer import Normalizer

_MAX_SLICES = 8


def encode_observation(
    task: specs.Task, normalizer: Normalizer, frames: Sequence[Any], actions: Any, history_mask: Any
) -> Any:
    """Returns an agent's input: a vector, an image or, if there are several, a dict of them.

    Args:
        task: The task, with a history of H steps.
        normalizer: The run's normalizer.
        frames: One (H, pixels or features) array for each of `task.field_shapes`, oldest first.
        actions: The (H - 1, ...) stored actions between those steps.
        history_mask: (H - 1,) whether each past step exists.
    """
    encoded, states = {}, None
    if task.vectors:
        states = jax.vmap(functools.partial(encode_state, task, normalizer))(frames[0])
    for index, part in enumerate(task.images, bool(task.vectors)):
        mean, scale = normalizer.observation_mean[index], normalizer.observation_scale[index]
        stack = _stack_frames(part, frames[index], history_mask).astype(jnp.float32)
        centered = stack - (mean[..., None] if mean.ndim else mean)
        encoded[part.name] = (centered * scale).reshape(*part.frame_shape[:2], -1)
    if task.history > 1 and not task.stacked:
        past_actions = jax.vmap(functools.partial(encode_action, task, normalizer))(actions)
        mask = history_mask.astype(jnp.float32)
        encoded[specs.VECTOR] = concatenate_history(states, past_actions, mask)
    elif states is not None:
        encoded[specs.VECTOR] = states.reshape(-1)
    return encoded if len(encoded) > 1 else encoded.popitem()[1]


def stack_fields(task: specs.Task, frames: Sequence[Any], history_mask: Any) -> list[jax.Array]:
    """Returns the stored (features,) vector, if any, and each (height, width, channels * H) image.

    Args:
        task: The task, with a history of H steps.
        frames: One (H, pixels or features) array for each of `task.field_shapes`, oldest first.
        history_mask: (H - 1,) whether each past step exists.
    """
    images = [
        _stack_frames(part, frames[index], history_mask).reshape(*part.frame_shape[:2], -1)
        for index, part in enumerate(task.images, bool(task.vectors))
    ]
    return [frames[0][-1], *images] if task.vectors else images


def encode_state(task: specs.Task, normalizer: Normalizer, stored: Any) -> jax.Array:
    """Returns a (state_size,) vector: the standardized numbers, then each category one-hot.

    Args:
        task: The task.
        normalizer: The run's normalizer.
        stored: One step's (columns,) stored vector.
    """
    ignored = set(task.ignored)
    levels = {i: count for i, count in enumerate(task.observation_levels) if i not in ignored}
    numeric = [index for index, count in levels.items() if not count]
    standardized = (stored - normalizer.observation_mean[0]) * normalizer.observation_scale[0]
    numbers = [select_columns(standardized, numeric)] if numeric else []
    return jnp.concatenate(numbers + _encode_one_hots(stored, levels))


def encode_action(
    task: specs.Task, normalizer: Normalizer, stored: Any, *, clip: bool = True
) -> jax.Array:
    """Returns an (action_size,) vector: continuous columns in [-1, 1], then the others one-hot.

    Args:
        task: The task.
        normalizer: The run's normalizer.
        stored: One stored action: an index, or (columns,) values.
        clip: Whether to clip continuous columns to [-1, 1].
    """
    stored, numbers = stored.reshape(-1), []
    if numeric := [index for index, count in enumerate(task.action_levels) if not count]:
        numbers = [normalizer.normalize_action(select_columns(stored, numeric), clip=clip)]
    return jnp.concatenate(numbers + _encode_one_hots(stored, dict(enumerate(task.action_levels))))


def decode_action(task: specs.Task, normalizer: Normalizer, scores: jax.Array) -> jax.Array:
    """Returns the stored form of an agent's action: a scalar index, or (columns,) values.

    Args:
        task: The task.
        normalizer: The run's normalizer.
        scores: The result of the agent's `act`: a scalar index, or (action_size,) scores.
    """
    if task.discrete:
        return scores
    size = task.continuous_size
    numbers = normalizer.denormalize_action(scores[:size]) if size else None
    choices = [_find_best_labels(task, scores).astype(jnp.float32)] if task.mixed else []
    return restore_column_order(task, numbers, choices)


def restore_column_order(task: specs.Task, numbers: Any, choices: list[Any]) -> jax.Array:
    """Returns a (columns,) vector in the order of the dataset's action columns.

    Args:
        task: The task.
        numbers: (continuous_size,) values. Unused if there is no continuous column.
        choices: Vectors that together have one value for each discrete column.
    """
    order = np.argsort(np.argsort(np.not_equal(task.action_levels, 0), kind="stable"))
    values = [numbers, *choices] if task.continuous_size else choices
    return select_columns(jnp.concatenate(values), order.tolist())


def discretize_scores(task: specs.Task, scores: jax.Array) -> jax.Array:
    """Returns (..., action_size) encoded actions, with each discrete column's argmax one-hot.

    Args:
        task: The task.
        scores: (..., action_size) continuous values and scores of labels.
    """
    levels = dict(enumerate(filter(None, task.action_levels)))
    one_hots = _encode_one_hots(_find_best_labels(task, scores), levels) if levels else []
    numbers = jax.lax.slice_in_dim(scores, 0, task.continuous_size, axis=-1)
    return jnp.concatenate([numbers, *one_hots], axis=-1)


def group_label_scores(task: specs.Task, scores: jax.Array) -> jax.Array:
    """Returns (..., discrete columns, max labels) scores, padded with -inf.

    Operating on this array compiles in constant time, unlike a loop over `task.one_hot_ranges`.

    Args:
        task: A task with at least one discrete action column.
        scores: (..., action_size) continuous values and scores of labels.
    """
    starts, stops = np.transpose(task.one_hot_ranges)[..., None]
    indices = starts + np.arange((stops - starts).max())
    selected = select_columns(scores, np.minimum(indices, stops - 1).ravel().tolist())
    grouped = selected.reshape(*scores.shape[:-1], *indices.shape)
    return jnp.where(jnp.broadcast_to(indices < stops, grouped.shape), grouped, -np.inf)


def compute_label_log_probabilities(task: specs.Task, scores: jax.Array) -> jax.Array:
    """Returns the log-softmax of each discrete column's scores, (..., labels of all columns).

    Args:
        task: The task. Without a discrete action column, the result is empty.
        scores: (..., action_size) continuous values and scores of labels.
    """
    logits = scores[..., task.continuous_size :]
    if len(task.one_hot_ranges) <= 1:
        return jax.nn.log_softmax(logits) if task.one_hot_ranges else logits
    log_totals = jax.nn.logsumexp(group_label_scores(task, scores), axis=-1)
    return logits - log_totals[..., list_label_columns(task)]


def compute_label_cross_entropy(task: specs.Task, scores: jax.Array, action: jax.Array) -> Any:
    """Returns the cross-entropy of one example, summed over its discrete action columns.

    Args:
        task: The task.
        scores: (action_size,) continuous values and scores of labels.
        action: The (action_size,) encoded action that was logged.
    """
    return -jnp.sum(action[task.continuous_size :] * compute_label_log_probabilities(task, scores))


def list_label_columns(task: specs.Task) -> np.ndarray:
    """Returns each label's column among the discrete action columns, (labels of all columns,).

    Args:
        task: The task.
    """
    label_counts = [count for count in task.action_levels if count]
    return np.repeat(np.arange(len(label_counts)), label_counts)


def concatenate_history(states: Any, actions: jax.Array, history_mask: jax.Array) -> jax.Array:
    """Returns an agent's (input_size,) vector, in the layout that this module describes.

    Args:
        states: (H, state_size) encoded states, oldest first, or None if there are only images.
        actions: The (H - 1, action_size) encoded actions between them.
        history_mask: (H - 1,) floats, 1 for each past step that exists.
    """
    mask, current, past = history_mask[::-1], [], [actions[::-1]]
    if states is not None:
        current = [states[-1:].reshape(-1)]
        past.insert(0, (states[:-1] - states[-1:])[::-1])
    masked = [(values * mask[:, None]).reshape(-1) for values in past]
    return jnp.concatenate([*current, *masked, mask])


def select_columns(rows: Any, indices: list[int]) -> jax.Array:
    """Returns `rows[..., indices]`, of shape (..., len(indices)).

    Args:
        rows: A (..., columns) array.
        indices: The columns to select. A few runs of consecutive indices are sliced, which is
            faster than a gather. Many are gathered, since they would be slow to compile.
    """
    groups = itertools.groupby(enumerate(indices), lambda pair: pair[1] - pair[0])
    runs = [[index for _, index in group] for _, group in groups]
    if len(runs) > _MAX_SLICES:
        return jnp.take(rows, np.array(indices, np.int32), axis=-1, mode="clip")
    slices = [jax.lax.slice_in_dim(rows, run[0], run[-1] + 1, axis=-1) for run in runs]
    return jnp.concatenate(slices, axis=-1)


def _find_best_labels(task: specs.Task, scores: jax.Array) -> jax.Array:
    return group_label_scores(task, scores).argmax(axis=-1)


def _encode_one_hots(stored: Any, levels: dict[int, int]) -> list[jax.Array]:
    """Returns the concatenated one-hots of the columns with levels, in a list that may be empty."""
    pairs = [(column, label) for column, count in levels.items() for label in range(count)]
    if not pairs:
        return []
    columns, labels = np.transpose(pairs)
    values = select_columns(stored, columns.tolist()).astype(jnp.float32)
    return [(values == jnp.broadcast_to(np.float32(labels), values.shape)).astype(jnp.float32)]


def _stack_frames(part: specs.Part, frames: Any, history_mask: Any) -> jax.Array:
    """Converts (H, pixels) frames to (height, width, channels, H), with masked frames zeroed."""
    if len(frames) > 1:
        is_valid = jnp.append(history_mask, True)[:, None]
        frames = jnp.where(is_valid, frames, np.zeros((), frames.dtype))
    return frames.T.reshape(*part.frame_shape, len(frames))
