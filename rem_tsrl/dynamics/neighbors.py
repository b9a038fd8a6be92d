"""A nonparametric model of a system with few columns, which follows nearby logged transitions.

It is model-free Monte Carlo (Fonteneau et al., 2010) with a linear correction for the distance to
the neighbor. It reproduces walls, terminations and sparse rewards, which smooth models blur, and
the distance to the neighbor shows where the dataset has no support.
"""

from typing import NamedTuple

import numpy as np
import scipy.spatial

from rem_tsrl import specs
from rem_tsrl.dynamics import ridge
from rem_tsrl.dynamics import transitions as sequences
from rem_tsrl.dynamics.transitions import Transitions

_NEIGHBOR_COUNT = 3
_AVERAGED_NEIGHBOR_COUNT = 32
# The regression explains most of a continuous action's effect, and none of a discrete one's.
_CONTINUOUS_ACTION_WEIGHT, _DISCRETE_ACTION_WEIGHT = 0.15, 10.0
_SEARCH_TOLERANCE = 0.5  # A neighbor may be this fraction further away than the true one.
_MIN_SPEED = 0.01  # An entry's change in one step, in its standard deviations.
_SUPPORT_QUANTILE, _SUPPORT_FACTOR = 0.99, 1.5  # Of held-out transitions' distances.
_MAX_SUPPORT_RADIUS = 1.0  # In standard deviations of a typical column.
_PENALTY = 1e-6
_MAX_REWARD_LEVELS = 16


class NeighborStep(NamedTuple):
    """A batch of predicted steps.

    Attributes:
        next_state: The normalized next states, (batch, state_size).
        reward: The rewards in the data's units, (batch,).
        terminal: Whether each episode terminates, (batch,).
        distance: The distance to the nearest logged transition, (batch,).
    """

    next_state: np.ndarray
    reward: np.ndarray
    terminal: np.ndarray
    distance: np.ndarray


class NeighborModel:
    """Predicts steps, and the behavior policy's actions, from some of a dataset's rows.

    Args:
        transitions: The whole dataset, which sets the metric.
        task: Its task.
        rows: The indices of the rows to predict from.

    Attributes:
        support_radius: The `NeighborStep.distance` beyond which a step has left the data.
    """

    def __init__(self, transitions: Transitions, task: specs.Task, rows: np.ndarray) -> None:
        state, self._actions = transitions.state[rows], transitions.action[rows]
        self._terminal, self._state_size = transitions.terminal[rows], task.state_size
        self._weights = _compute_weights(transitions, task)[None]
        points = self._weights * np.hstack([state, self._actions])
        self._tree = scipy.spatial.KDTree(points)
        self._state_tree = scipy.spatial.KDTree(points[:, : task.state_size])
        targets = np.column_stack([transitions.next_state[rows] - state, transitions.reward[rows]])
        features = _expand_features(state, self._actions)
        # A terminal step's reward and missing successor are no part of the smooth trend.
        design = features * ~self._terminal[:, None]
        penalty = _PENALTY * len(rows)
        self._coefficients = ridge.solve_ridge(design.T @ design, design.T @ targets, penalty)
        self._residuals = targets - features @ self._coefficients
        self.support_radius = self._measure_support(transitions, rows)

    def sample_step(
        self, states: np.ndarray, actions: np.ndarray, rng: np.random.Generator
    ) -> NeighborStep:
        """Returns steps that follow one of the nearest logged transitions, chosen at random.

        Args:
            states: Normalized states, (batch, state_size).
            actions: Encoded actions, (batch, action_size).
            rng: The random number generator.
        """
        points = self._weights * np.hstack([states, actions])
        distances, indices = self._tree.query(points, _NEIGHBOR_COUNT, eps=_SEARCH_TOLERANCE)
        indices = _choose_neighbors(indices, rng)
        targets = _expand_features(states, actions) @ self._coefficients + self._residuals[indices]
        return NeighborStep(
            states + targets[:, :-1], targets[:, -1], self._terminal[indices], distances[:, 0]
        )

    def sample_behavior(self, states: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Returns the logged action of a random near state, (batch, action_size).

        Unlike a regression, this keeps every mode of the behavior policy.

        Args:
            states: Normalized states, (batch, state_size).
            rng: The random number generator.
        """
        return self._actions[_choose_neighbors(self._find_states(states, _NEIGHBOR_COUNT), rng)]

    def average_behavior(self, states: np.ndarray) -> np.ndarray:
        """Returns the mean logged action of the near states, (batch, action_size).

        Args:
            states: Normalized states, (batch, state_size).
        """
        return self._actions[self._find_states(states, _AVERAGED_NEIGHBOR_COUNT)].mean(axis=1)

    def _measure_support(self, transitions: Transitions, rows: np.ndarray) -> float:
        """Measures how far logged transitions are from those of other blocks of rows."""
        is_held_out = sequences.get_block_indices(transitions, rows) // 4 % 4 == 0
        points = self._tree.data
        distances, _ = scipy.spatial.KDTree(points[~is_held_out]).query(points[is_held_out])
        radius = _SUPPORT_FACTOR * np.quantile(distances, _SUPPORT_QUANTILE)
        return float(min(radius + 1e-6, _MAX_SUPPORT_RADIUS))

    def _find_states(self, states: np.ndarray, count: int) -> np.ndarray:
        points = self._weights[:, : self._state_size] * states
        return self._state_tree.query(points, count, eps=_SEARCH_TOLERANCE)[1]


def compute_return_bounds(transitions: Transitions, gamma: float) -> tuple[float, float]:
    """Returns the discounted returns of always getting the worst, and the best, logged reward.

    Args:
        transitions: The dataset. The reward of a terminal step counts once.
        gamma: The discount of each step.
    """
    returns = transitions.reward * np.where(transitions.terminal, 1, 1 / (1 - gamma))
    return float(returns.min()), float(returns.max())


def has_discontinuous_rewards(transitions: Transitions) -> bool:
    """Returns whether the rewards take only a few values, or the state can end an episode.

    Args:
        transitions: The dataset.
    """
    has_terminations = transitions.terminal.any() and not transitions.has_time_limit.any()
    return bool(has_terminations) or has_few_reward_levels(transitions)


def has_few_reward_levels(transitions: Transitions) -> bool:
    """Returns whether the rewards take only a few values, so that they have no useful gradient.

    Args:
        transitions: The dataset.
    """
    return len(np.unique(transitions.reward)) <= _MAX_REWARD_LEVELS


def _compute_weights(transitions: Transitions, task: specs.Task) -> np.ndarray:
    """Returns the metric's weight of each entry of a state and an action, (entries,).

    Slow entries weigh more, since a wall is thin beside a position's range but many steps thick.
    """
    weights = ridge.Standardizer.fit(np.hstack([transitions.state, transitions.action])).scale
    size, changes = task.state_size, transitions.next_state - transitions.state
    speeds = (np.sqrt(np.mean(changes**2, axis=0)) * weights[:size]).clip(_MIN_SPEED, 1)
    weights[:size] *= np.exp(np.log(speeds).mean()) / speeds
    weights[size:] *= _CONTINUOUS_ACTION_WEIGHT
    weights[size + task.continuous_size :] = _DISCRETE_ACTION_WEIGHT
    return weights


def _expand_features(states: np.ndarray, actions: np.ndarray) -> np.ndarray:
    """Includes the squared actions, since most rewards charge for them."""
    return np.hstack([states, actions, np.square(actions), np.ones((len(states), 1))])


def _choose_neighbors(indices: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    return indices[np.arange(len(indices)), rng.integers(indices.shape[1], size=len(indices))]
