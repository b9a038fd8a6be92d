"""The behavior policy's action probabilities, each predicted by a model of the other folds."""

import functools
from collections.abc import Callable

import numpy as np
import scipy.optimize
import scipy.special

from rem_tsrl.ope.discrete import state_features
from rem_tsrl.ope.discrete.dataset import FOLD_COUNT, DiscreteDataset

_MAX_TRAINING_ROWS, _MAX_PRODUCTS = 10_000, 20_000_000  # Of rows, features and actions.
_MAX_ITERATIONS = 60
_BASIS_SIZE = 192
_L2_PENALTIES = (3.0, 0.03)
_PSEUDO_COUNTS = (0.1, 30.0)
_BIN_EDGES = (0.01, 0.03, 0.1, 0.3, 0.6, 0.9)
_SIGNIFICANCE = 3.0  # In standard errors.

# Maps the training rows and the held-out rows to probabilities, (held-out rows, actions).
_Predict = Callable[[np.ndarray, np.ndarray], np.ndarray]


@functools.lru_cache(maxsize=1)
def predict_behavior(dataset: DiscreteDataset) -> np.ndarray:
    """Returns the cross-fitted probability of each action in each row's state, (rows, actions).

    The model is the one with the best held-out likelihood: constant probabilities, counts for
    each state, or a linear or nonlinear softmax with ε-greedy exploration.

    Args:
        dataset: The dataset.
    """
    states, actions = dataset.transitions.state, dataset.transitions.action
    action_count, features = dataset.task.action_size, dataset.features

    masks = dataset.action_masks
    masks = np.ones((len(features), action_count), bool) if masks is None else masks

    def predict_counts(pseudo_count: float, training: np.ndarray, rows: np.ndarray) -> np.ndarray:
        counts = np.zeros((len(features), action_count))
        np.add.at(counts, (states[training], actions[training]), 1)
        prior = (counts.sum(axis=0) + 1e-3) / (len(training) + 1e-3 * action_count)
        counts = counts[states[rows]] + pseudo_count * prior * masks[states[rows]]
        return counts / counts.sum(axis=1, keepdims=True)

    def predict_softmax(basis: np.ndarray, penalty: float, *row_sets: np.ndarray) -> np.ndarray:
        training, rows = row_sets
        max_rows = min(_MAX_TRAINING_ROWS, _MAX_PRODUCTS // (basis.shape[1] * action_count))
        training = np.random.default_rng(0).permutation(training)[:max_rows]
        inputs, allowed = basis[states[training]], masks[states[training]]
        weights, epsilon = _fit_softmax(inputs, allowed, actions[training], penalty)
        allowed = masks[states[rows]]
        softmax = _compute_softmax(basis[states[rows]] @ weights, allowed)
        return (1 - epsilon) * softmax + epsilon * allowed / allowed.sum(axis=1, keepdims=True)

    def score_model(predict: _Predict) -> float:
        rows = np.flatnonzero(dataset.fold == 1)
        probabilities = predict(np.flatnonzero(dataset.fold != 1), rows)
        return float(np.log(probabilities[np.arange(len(rows)), actions[rows]] + 1e-12).mean())

    linear = np.hstack([np.ones_like(features[:, :1]), features])
    nonlinear = state_features.expand_features(features, _BASIS_SIZE, seed=0)
    nonlinear[:, 0] = 1
    models: list[_Predict] = [
        *(functools.partial(predict_counts, count) for count in (1e9, *_PSEUDO_COUNTS)),
        *(functools.partial(predict_softmax, linear, penalty) for penalty in _L2_PENALTIES),
        functools.partial(predict_softmax, nonlinear, _L2_PENALTIES[-1]),
    ]
    predict = max(models, key=score_model)
    probabilities = np.zeros((dataset.row_count, action_count), np.float32)
    for fold in range(FOLD_COUNT):
        rows = np.flatnonzero(dataset.fold == fold)
        probabilities[rows] = predict(np.flatnonzero(dataset.fold != fold), rows)
    return probabilities


def measure_miscalibration(probabilities: np.ndarray, actions: np.ndarray) -> float:
    """Returns the largest relative error of the probabilities in any bin, beyond chance.

    Args:
        probabilities: Held-out predictions, (rows, actions).
        actions: The logged actions, (rows,).
    """
    bins, size = np.digitize(probabilities, _BIN_EDGES), len(_BIN_EDGES) + 1
    expected = np.bincount(bins.ravel(), probabilities.ravel(), size)
    observed = np.bincount(bins[np.arange(len(actions)), actions], minlength=size)
    excess = np.abs(observed - expected) - _SIGNIFICANCE * np.sqrt(expected + 1)
    return float(np.max((excess / expected.clip(1))[1:], initial=0))  # The first bin is unbounded.


def _fit_softmax(
    inputs: np.ndarray, masks: np.ndarray, actions: np.ndarray, penalty: float
) -> tuple[np.ndarray, float]:
    """Returns the weights of a softmax over the allowed actions, (inputs, actions), and ε."""
    rows, action_count = np.arange(len(actions)), masks.shape[1]
    # Whitening lets L-BFGS converge in few iterations.
    eigenvalues, vectors = np.linalg.eigh((inputs.T @ inputs).astype(float))
    scales = (0.1 * eigenvalues.clip(0) + penalty) ** -0.5
    whitening = (vectors * scales).astype(np.float32)
    whitened, ridge, logit_scale = inputs @ whitening, penalty * scales[:, None] ** 2, 0.05
    uniform = 1 / masks.sum(axis=1)

    def compute_loss(parameters: np.ndarray) -> tuple[float, np.ndarray]:
        weights = parameters[:-1].reshape(-1, action_count)
        epsilon = scipy.special.expit(logit_scale * parameters[-1])
        softmax = _compute_softmax(whitened @ np.float32(weights), masks)
        chosen = softmax[rows, actions].astype(float)
        likelihoods = (1 - epsilon) * chosen + epsilon * uniform + 1e-12
        responsibilities = ((1 - epsilon) * chosen / likelihoods).astype(np.float32)
        softmax[rows, actions] -= 1
        gradient = whitened.T @ (softmax * responsibilities[:, None]) + ridge * weights
        epsilon_gradient = np.sum((chosen - uniform) / likelihoods)
        epsilon_gradient *= logit_scale * epsilon * (1 - epsilon)
        loss = np.sum(ridge * weights**2) / 2 - np.log(likelihoods).sum()
        return loss, np.append(gradient, epsilon_gradient)

    initial = np.append(np.zeros(inputs.shape[1] * action_count), -2 / logit_scale)
    options = {"maxiter": _MAX_ITERATIONS, "ftol": 1e-5}
    solution = scipy.optimize.minimize(
        compute_loss, initial, jac=True, method="L-BFGS-B", options=options
    ).x
    weights = whitening @ solution[:-1].reshape(-1, action_count)
    return weights.astype(np.float32), float(scipy.special.expit(logit_scale * solution[-1]))


def _compute_softmax(logits: np.ndarray, masks: np.ndarray) -> np.ndarray:
    return scipy.special.softmax(np.where(masks, logits, -np.inf), axis=1)
