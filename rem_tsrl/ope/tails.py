"""A policy's occupancy of the dataset's tails, which say little about staying there."""

import numpy as np

_TAIL_PROBABILITIES = np.geomspace(0.0025, 0.04, 5)  # The first allows brief visits past the range.
_TOLERANCE = 1e-3  # In normalized units.


def find_tail_boundaries(states: np.ndarray) -> np.ndarray:
    """Returns where the upper and the negated lower tails begin, (tails, 2 * columns).

    Args:
        states: The logged states, (rows, columns).
    """
    return np.quantile(np.hstack([states, -states]), 1 - _TAIL_PROBABILITIES, axis=0) + _TOLERANCE


def measure_tail_occupancy(
    boundaries: np.ndarray, states: np.ndarray, weights: np.ndarray, max_concentration: float
) -> float:
    """Returns the largest fraction of steps in one tail, beyond the fraction that is allowed.

    Args:
        boundaries: The result of `find_tail_boundaries`, (tails, 2 * columns).
        states: The policy's states, (..., columns).
        weights: The weight of each of them, (...,).
        max_concentration: The allowed occupancy, as a multiple of the dataset's.
    """
    signed = np.concatenate([states, -states], axis=-1).reshape(weights.size, boundaries.shape[1])
    fractions = (weights / weights.sum()).astype(np.float32).ravel()
    occupancy = np.array([fractions @ (signed > boundary[None]) for boundary in boundaries])
    return float(np.max(occupancy - max_concentration * _TAIL_PROBABILITIES[:, None], initial=0))
