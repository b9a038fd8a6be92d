"""Feature vectors of stored observations, for regressions that are solved in closed form."""

import numpy as np

from rem_tsrl import specs
from rem_tsrl.data import parts

_MAX_FEATURES = 128  # Wider observations are projected on their principal components.
_MAX_IMAGE_SIDE = 16
_MAX_DEVIATIONS = 8  # In a column's range. Standardizing would inflate rare pixels and labels.
_SAMPLE_ROWS = 4096
_CHUNK_ROWS = 1024


def encode_states(
    task: specs.Task, observations: np.ndarray, action_masks: np.ndarray | None
) -> np.ndarray:
    """Returns centered float32 features whose mean squared norm is 1, (states, features).

    Args:
        task: The task.
        observations: Stored observations, (states, ...).
        action_masks: The actions that each state allows, (states, actions), or None.
    """
    fields = parts.split_fields(observations)
    blocks = [_encode_vector(task, fields.pop(0))] if task.vectors else []
    blocks += [_reduce_images(*pair) for pair in zip(task.images, fields, strict=True)]
    blocks += [] if action_masks is None else [action_masks.astype(np.float32)]
    features = np.hstack([_normalize_block(block) for block in blocks])
    if features.shape[1] > _MAX_FEATURES:
        sample = features[:: len(features) // _SAMPLE_ROWS + 1]
        features = features @ np.linalg.eigh(sample.T @ sample)[1][:, -_MAX_FEATURES:]
    return _normalize_block(features)


def expand_features(features: np.ndarray, size: int, seed: int) -> np.ndarray:
    """Returns a constant, the features and random ReLU units, (states, at most `size`).

    Each unit's kink passes through a logged state, so that the units resolve the dense regions.

    Args:
        features: The result of `encode_states`, (states, features).
        size: The number of columns, of which the features take at most half.
        seed: The seed of the units.
    """
    rng, linear = np.random.default_rng(seed), features[:, -(size // 2) :]
    unit_count = size - linear.shape[1] - 1
    centers, others = features[rng.integers(len(features), size=(2, unit_count))]
    directions = others - centers + 1e-3 * rng.standard_normal(centers.shape, np.float32)
    directions /= np.linalg.norm(directions, axis=1, keepdims=True)
    units = np.maximum(features @ directions.T - np.vecdot(centers, directions), 0)
    constant = np.full((len(features), 1), 10, np.float32)  # A ridge penalty hardly shrinks it.
    return np.hstack([constant, linear, _normalize_block(units)])


def _encode_vector(task: specs.Task, vector: np.ndarray) -> np.ndarray:
    levels = np.array(task.observation_levels)
    one_hots = [vector[:, [i]] == np.arange(levels[i]) for i in np.flatnonzero(levels)]
    columns = np.hstack([vector[:, levels == 0], *one_hots], dtype=np.float32)
    scales = np.maximum(columns.std(axis=0), np.ptp(columns, axis=0) / _MAX_DEVIATIONS)
    return columns / np.where(scales > 0, scales, 1)


def _reduce_images(part: specs.Part, frames: np.ndarray) -> np.ndarray:
    """Returns flattened sums over the cells of a grid."""
    height, width, _ = part.frame_shape
    rows, columns = (np.arange(0, side, -(-side // _MAX_IMAGE_SIDE)) for side in (height, width))
    chunks = []
    for start in range(0, len(frames), _CHUNK_ROWS):
        chunk = frames[start : start + _CHUNK_ROWS].reshape(-1, *part.frame_shape)
        sums = np.add.reduceat(chunk, rows, axis=1, dtype=np.float32)
        chunks.append(parts.flatten_rows(np.add.reduceat(sums, columns, axis=2)))
    return np.concatenate(chunks)


def _normalize_block(block: np.ndarray) -> np.ndarray:
    block = block - block.mean(axis=0, dtype=float).astype(np.float32)
    return block / np.float32(np.vecdot(block, block).mean(dtype=float) ** 0.5 or 1)
