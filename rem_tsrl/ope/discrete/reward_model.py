"""A ridge regression of the reward on a state, an action and the next state."""

import numpy as np

_UNIT_COUNT = 192
_DENSITY = 0.3  # The fraction of the inputs that each unit sees.
_MAX_ROWS = 30_000
_PENALTIES = np.logspace(-2, 8, 11)
_STRETCH_LENGTH = 100
_CHANGE_PENALTY = 1e-3  # Of φ.


class RewardModel:
    """Fits the reward as φ(next state) - φ(state) + f(state) + a linear function for each action.

    Errors of φ cancel along an episode, but those of f accumulate. So f's penalty minimizes the
    error of the sums over held-out stretches, and not that of single steps.

    Args:
        examples: The network inputs of the states and of the next states, the one-hot actions and
            the rewards, of steps that do not terminate, each with (rows,) in front.
        is_held_out: The rows that only choose the penalty, (rows,).
        seed: The seed of the random features.
    """

    def __init__(
        self, examples: tuple[np.ndarray, ...], is_held_out: np.ndarray, seed: int
    ) -> None:
        rng, inputs = np.random.default_rng(seed), examples[0]
        centers, others = inputs[rng.integers(len(inputs), size=(2, _UNIT_COUNT))]
        directions = (others - centers) * (rng.random(centers.shape) < _DENSITY) + np.float32(1e-3)
        self._directions = directions / np.linalg.norm(directions, axis=1, keepdims=True)
        self._offsets = np.vecdot(centers, self._directions)

        def select_rows(mask: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            *arrays, rewards = (array[mask][:_MAX_ROWS] for array in examples)
            return self._expand_features(*arrays).astype(float), rewards

        design, rewards = select_rows(~is_held_out)
        gram, products = design.T @ design, design.T @ rewards
        is_free = np.arange(len(gram)) < _UNIT_COUNT + inputs.shape[1] + examples[2].shape[1]
        penalties = np.where(is_free, _CHANGE_PENALTY, _PENALTIES[:, None])
        solutions = np.array([np.linalg.solve(gram + np.diag(row), products) for row in penalties])
        design, rewards = select_rows(is_held_out)
        errors = design @ solutions.T - rewards[:, None]
        totals = np.add.reduceat(errors, np.arange(0, len(errors), _STRETCH_LENGTH))
        self._weights = solutions[np.square(totals).sum(axis=0).argmin()].astype(np.float32)

    def predict(
        self, inputs: np.ndarray, next_inputs: np.ndarray, actions: np.ndarray
    ) -> np.ndarray:
        """Returns the expected rewards, (rows,).

        Args:
            inputs: The network inputs of the states, (rows, inputs).
            next_inputs: Those of the next states, (rows, inputs).
            actions: The one-hot actions, (rows, actions).
        """
        return self._expand_features(inputs, next_inputs, actions) @ self._weights

    def _expand_features(
        self, inputs: np.ndarray, next_inputs: np.ndarray, actions: np.ndarray
    ) -> np.ndarray:
        units, next_units = (
            np.maximum(x @ self._directions.T - self._offsets, 0) for x in (inputs, next_inputs)
        )
        products = (actions[:, :, None] * inputs[:, None]).reshape(len(inputs), -1)
        return np.hstack([next_units - units, next_inputs - inputs, actions, units, products])
