"""Episode boundaries of D4RL's AntMaze datasets, whose flags do not mark them.

Every step at the goal is terminal although the episode continues, and in some files the timeouts
are offset from the resets.
"""

import numpy as np

from rem_tsrl.data.dataset import format_count_note
from rem_tsrl.data.readers import successors

_POSITION_COLUMNS = slice(0, 2)
_JOINT_COLUMNS = slice(7, 15)


def is_antmaze(rows: successors.Rows) -> bool:
    """Returns whether the rows have AntMaze's shapes, and rewards equal to the terminal flags.

    Args:
        rows: The rows of a flat-array dataset.
    """
    shapes = rows.observations.shape[1:], rows.actions.shape[1:]
    return shapes == ((29,), (8,)) and np.array_equal(rows.rewards, rows.terminal)


def is_reset(observations: np.ndarray, next_observations: np.ndarray) -> np.ndarray:
    """Detects resets: a step moves the ant under 0.4 m, and only a reset zeroes its joint angles.

    Args:
        observations: Shape (N, 29).
        next_observations: Shape (N, 29).

    Returns:
        Whether the environment was reset between each pair, shape (N,).
    """
    distance = np.linalg.norm((next_observations - observations)[:, _POSITION_COLUMNS], axis=1)
    max_angle = np.abs(observations[:, _JOINT_COLUMNS]).max(axis=1)
    next_max_angle = np.abs(next_observations[:, _JOINT_COLUMNS]).max(axis=1)
    return (distance > 1) | ((max_angle > 0.4) & (next_max_angle < 0.15))


def mark_resets(rows: successors.Rows) -> tuple[successors.Rows, list[str]]:
    """Locates the episode boundaries from the observations.

    Args:
        rows: Steps for which `is_antmaze` holds.

    Returns:
        The rows with absorbing goal steps and a timeout at each reset, and notes.
    """
    if rows.successors is None:
        resets = np.append(is_reset(rows.observations[:-1], rows.observations[1:]), False)
        resets = is_last = resets if (resets & ~rows.truncated).any() else rows.truncated
    else:
        resets = is_reset(rows.observations, rows.successors)
        is_last = successors.find_breaks(rows) | rows.truncated | resets
    unflagged = np.flatnonzero((is_last & ~rows.truncated)[:-1]).tolist()
    notes = format_count_note("resets of the ant that no timeout marks", unflagged, "row")
    flags = {"terminal": np.zeros_like(resets), "absorbing": rows.terminal}
    return rows._replace(truncated=is_last, has_successor=~resets, **flags), notes
