"""Fitted Q iteration with one ridge regression on random features for each action."""

from typing import NamedTuple

import numpy as np

from rem_tsrl.ope.discrete import base, state_features
from rem_tsrl.ope.discrete.dataset import DiscreteDataset

_MAX_BASIS_SIZE, _MIN_BASIS_SIZE = 256, 16
_MAX_PARAMETERS = 1024  # Of all actions together, since each step multiplies by their square.
_ROWS_PER_PARAMETER = 4
_PENALTIES = np.logspace(-4, 2, 13)


def create_basis(dataset: DiscreteDataset, seed: int) -> np.ndarray:
    """Returns as many random features as the dataset supports, (states, basis_size).

    Args:
        dataset: The dataset.
        seed: The seed of the features.
    """
    parameter_count = dataset.row_count // _ROWS_PER_PARAMETER
    if not dataset.transitions.terminal.all():
        parameter_count = min(parameter_count, _MAX_PARAMETERS)
    size = np.clip(parameter_count // dataset.task.action_size, _MIN_BASIS_SIZE, _MAX_BASIS_SIZE)
    return state_features.expand_features(dataset.features, int(size), seed)


class QFunction(NamedTuple):
    """The weights of a finite-horizon Q-function, each (blocks, actions, basis_size).

    Attributes:
        weights: Those at the first step of each time block.
        next_weights: Those one step later.
    """

    weights: np.ndarray
    next_weights: np.ndarray


class LinearQ:
    """The regressions of some rows, with the penalty that generalized cross-validation chooses.

    Args:
        dataset: The dataset.
        basis: The result of `create_basis`.
        mask: Which rows to fit, (rows,).

    Attributes:
        basis: The features of each state, (states, basis_size).
        rows: The fitted rows of each action.
        degrees_of_freedom: The effective number of parameters.
        inverses: The inverse of each action's regularized Gram matrix, (actions, size, size).
    """

    def __init__(self, dataset: DiscreteDataset, basis: np.ndarray, mask: np.ndarray) -> None:
        steps, mask = dataset.transitions, mask & dataset.is_markov
        self._dataset, self.basis = dataset, basis
        actions = range(dataset.task.action_size)
        self.rows = [np.flatnonzero(mask & (steps.action == action)) for action in actions]
        inputs = (basis[steps.state[rows]].astype(float) for rows in self.rows)
        eigenvalues, vectors = np.linalg.eigh([block.T @ block for block in inputs])
        eigenvalues, targets = eigenvalues.clip(0), steps.reward[mask].astype(float)
        projections = np.einsum("aij,ai->aj", vectors, self.project_signal(steps.reward)) ** 2
        inverted = 1 / (eigenvalues + _PENALTIES[:, None, None])
        explained = np.sum(projections * inverted * (2 - eigenvalues * inverted), axis=(1, 2))
        leverage = np.sum(eigenvalues * inverted, axis=(1, 2)) / (len(targets) + 1)
        best = int(np.argmin((targets @ targets - explained) / (1 - leverage) ** 2))
        if not steps.terminal.all():  # Shrinkage would accumulate over the steps.
            best = min(best, len(_PENALTIES) // 3)
        self.degrees_of_freedom = float(np.sum(eigenvalues * inverted[best]))
        self.inverses = (vectors * inverted[best][:, None]) @ vectors.mT

    def project_signal(self, signal: np.ndarray) -> np.ndarray:
        """Returns each action's sum of features times a signal, (actions, basis_size).

        Args:
            signal: A value for each row of the dataset, (rows,).
        """
        states = self._dataset.transitions.state
        return np.array(
            [signal[rows].astype(float) @ self.basis[states[rows]] for rows in self.rows]
        )

    def create_operator(self, next_actions: np.ndarray) -> np.ndarray | None:
        """Returns the matrix that regresses flattened weights one step back in time.

        Args:
            next_actions: The policy's action at each row's next state, (rows,).

        Returns:
            The undiscounted matrix, (parameters, parameters), or None if every step is terminal.
        """
        steps, (action_count, size, _) = self._dataset.transitions, self.inverses.shape
        if steps.terminal.all():
            return None
        products = np.zeros((action_count, size, action_count, size))
        for action, rows in enumerate(self.rows):
            rows = rows[~steps.terminal[rows]]
            for next_action in np.unique(next_actions[rows]):
                group = rows[next_actions[rows] == next_action]
                inputs = self.basis[steps.state[group]].astype(float)
                products[action, :, next_action] = inputs.T @ self.basis[steps.next_state[group]]
        operator = self.inverses @ products.reshape(action_count, size, -1)
        return operator.reshape(action_count * size, -1).astype(np.float32)

    def solve_q(
        self, operator: np.ndarray | None, signal: np.ndarray, discount: float
    ) -> QFunction:
        """Runs fitted Q iteration over the dataset's horizon.

        Args:
            operator: The result of `create_operator`, (parameters, parameters).
            signal: A reward for each row, (rows,).
            discount: The discount of each step.

        Returns:
            The Q-function, which is not finite if the iteration diverges.
        """
        rewards = np.vecdot(self.inverses, self.project_signal(signal)[:, None]).astype(np.float32)
        weights, horizon = [0 * rewards, rewards], self._dataset.windows.horizon
        with np.errstate(over="ignore", invalid="ignore"):
            while operator is not None and len(weights) <= horizon:
                future = (operator @ weights[-1].ravel()).reshape(rewards.shape)
                weights.append(rewards + np.float32(discount) * future)
        by_step, block_starts = np.array(weights[::-1]), base.list_block_starts(horizon)
        return QFunction(by_step[block_starts], by_step[block_starts + 1])

    def solve_occupancy(
        self, operator: np.ndarray | None, states: np.ndarray, actions: np.ndarray, discount: float
    ) -> np.ndarray:
        """Solves for the weight that each row's reward has in the policy's estimated return.

        Args:
            operator: The result of `create_operator`, (parameters, parameters).
            states: The initial states, (starts,).
            actions: The policy's actions in them, (starts,).
            discount: The discount of each step.

        Returns:
            Coefficients, (blocks, actions, basis_size), from which `predict` gives those weights.
        """
        horizon, moments = (
            self._dataset.windows.horizon,
            np.zeros(self.inverses.shape[:2], np.float32),
        )
        np.add.at(moments, actions, self.basis[states] / len(states))
        by_step = [moments.ravel()]
        with np.errstate(over="ignore", invalid="ignore"):
            while operator is not None and len(by_step) < horizon:
                by_step.append(np.float32(discount) * (by_step[-1] @ operator))
            totals = np.add.reduceat(
                np.array(by_step), base.list_block_starts(horizon), dtype=float
            )
            return np.vecdot(self.inverses, totals.reshape(-1, len(moments), 1, moments.shape[1]))

    def predict(self, weights: np.ndarray, states: np.ndarray, actions: np.ndarray) -> np.ndarray:
        """Returns the product of each pair's features with each block's weights, (pairs, blocks).

        Args:
            weights: The weights, (blocks, actions, basis_size).
            states: State indices, (pairs,).
            actions: Action indices, (pairs,).
        """
        values = np.zeros((len(states), len(weights)))
        for action in np.unique(actions):
            is_taken = actions == action
            values[is_taken] = self.basis[states[is_taken]] @ weights[:, action].T
        return values
