"""Contextual bandits on scikit-learn's datasets."""

import abc
import functools
from typing import override

import numpy as np
import scipy.spatial
import scipy.special
import sklearn.datasets

from experiments.tasks.base import EVALUATION_SEED, Task


class BanditTask(Task):
    """One-step episodes, recorded on one part of a supervised dataset and evaluated on the rest."""

    episode_length = 1
    evaluation_episodes = 6000
    recorded_rows: slice
    evaluation_rows: slice

    @abc.abstractmethod
    def load_examples(self) -> tuple[np.ndarray, np.ndarray]:
        """Returns the features and the targets."""

    @abc.abstractmethod
    def compute_rewards(self, actions: np.ndarray) -> np.ndarray:
        """Returns the rewards of `actions` for the current `targets`."""

    @functools.cached_property
    def examples(self) -> tuple[np.ndarray, np.ndarray]:
        """The features and the targets, in a fixed random order."""
        features, targets = self.load_examples()
        order = np.random.default_rng(0).permutation(len(targets))
        return features[order].astype(np.float32), targets[order]

    @override
    def start_episodes(self, batch_size: int, seed: int) -> np.ndarray:
        self.rows = self.evaluation_rows if seed >= EVALUATION_SEED else self.recorded_rows
        return super().start_episodes(batch_size, seed)

    @override
    def reset(self) -> np.ndarray:
        features, targets = (array[self.rows] for array in self.examples)
        indices = self.rng.integers(len(targets), size=self.batch_size)
        self.features, self.targets = features[indices], targets[indices]
        return self.features

    @override
    def step(self, actions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        self.terminated = np.ones(self.batch_size, bool)
        return np.zeros_like(self.features), self.compute_rewards(actions)


class DigitsBandit(BanditTask):
    """Pays 1 for an 8 × 8 image's digit, and the reference knows that digit.

    The behavior policy is a softmax over the distances to the class means of 60 images.
    """

    dataset_episodes = 10_000
    recorded_rows = slice(60, 1200)
    evaluation_rows = slice(1200, None)
    _TEMPERATURE = 400

    @override
    def load_examples(self) -> tuple[np.ndarray, np.ndarray]:
        return sklearn.datasets.load_digits(return_X_y=True)

    @override
    def compute_rewards(self, actions: np.ndarray) -> np.ndarray:
        return 1.0 * (actions == self.targets)

    def compute_behavior_probabilities(self, observations: np.ndarray) -> np.ndarray:
        """Returns the behavior policy's probability of each action, (batch, 10)."""
        images, digits = (array[: self.recorded_rows.start] for array in self.examples)
        means = np.stack([images[digits == digit].mean(axis=0) for digit in range(10)])
        distances = scipy.spatial.distance.cdist(observations, means, "sqeuclidean")
        return scipy.special.softmax(-distances / self._TEMPERATURE, axis=1)

    @override
    def compute_behavior_actions(self, observations: np.ndarray) -> np.ndarray:
        probabilities = self.compute_behavior_probabilities(observations)
        return self.behavior_rng.multinomial(1, probabilities).argmax(axis=1)

    @override
    def compute_reference_actions(self, observations: np.ndarray) -> np.ndarray:
        return self.targets
