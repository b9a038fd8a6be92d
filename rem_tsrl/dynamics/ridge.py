"""Ridge regression, also of targets that saturate, as a valve or a full tank does."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy.fft
import scipy.linalg

from rem_tsrl.checkpoint_keys import declare_keys

MAX_ROWS = 30_000
_SATURATED_FRACTION = 0.005  # An extreme that this fraction of the rows attains is a limit.
_MAX_CENSORED_FRACTION = 0.8  # A column that is at its limits more often is binary.
_MIN_STD = 1e-6
_MAX_NETWORK_INPUT = 6.0


@declare_keys(mean="mean", scale="scale")
class Standardizer(NamedTuple):
    """Maps inputs to zero mean and unit variance.

    Attributes:
        mean: The mean of each input, (inputs,).
        scale: The reciprocal of its standard deviation, or 0 to mask the input, (inputs,).
    """

    mean: Any
    scale: Any

    @classmethod
    def fit(cls, inputs: np.ndarray, mask: Any = True) -> "Standardizer":
        """Returns the standardizer of a sample. It masks constant inputs.

        Args:
            inputs: The sample, (rows, inputs).
            mask: False for each input to mask, (inputs,).
        """
        std = inputs.std(axis=0, dtype=np.float64)
        scale = mask / np.where(std > _MIN_STD, std, np.inf)
        return cls(inputs.mean(axis=0, dtype=np.float64), scale)

    def __call__(self, inputs: Any) -> Any:
        """Standardizes the last axis of `inputs`, which may lack the trailing inputs."""
        index = (None,) * (inputs.ndim - 1) + (slice(inputs.shape[-1]),)
        return (inputs - self.mean[index]) * self.scale[index]


def clip_inputs(inputs: Any) -> Any:
    """Returns a network's inputs within ±6, so that only the regression beside it extrapolates.

    Args:
        inputs: Standardized inputs of any shape.
    """
    return jnp.clip(inputs, -_MAX_NETWORK_INPUT, _MAX_NETWORK_INPUT)


def find_limits(values: np.ndarray) -> np.ndarray:
    """Returns each column's lower and upper saturation limit, or ±inf, (2, columns).

    Args:
        values: A sample, (rows, columns).
    """
    extremes = np.stack([values.min(axis=0), values.max(axis=0)])
    fractions = (values[None] == extremes[:, None]).mean(axis=1)
    saturates = fractions > _SATURATED_FRACTION + 2 / len(values)
    return np.where(saturates, extremes, np.array([[-np.inf], [np.inf]]))


def find_censored(values: np.ndarray, limits: np.ndarray) -> np.ndarray:
    """Returns a mask, (rows, columns), of the values whose unsaturated size is unknown.

    Args:
        values: A sample, (rows, columns).
        limits: The result of `find_limits`, (2, columns).
    """
    saturated = (values <= limits[:1]) | (values >= limits[1:])
    return saturated & (saturated.mean(axis=0, keepdims=True) < _MAX_CENSORED_FRACTION)


def compute_censored_error(predicted: Any, actual: Any, limits: Any) -> Any:
    """Returns `actual - predicted`, or 0 where both are at or beyond the same limit.

    Args:
        predicted: One unsaturated prediction, (columns,).
        actual: The recorded values, (columns,).
        limits: The lower and upper limits, (2, columns).
    """
    below = (actual <= limits[0]) & (predicted < actual)
    above = (actual >= limits[1]) & (predicted > actual)
    return jnp.where(below | above, 0, actual - predicted)


def solve_ridge(gram: np.ndarray, cross: np.ndarray, penalty: Any) -> np.ndarray:
    """Solves the regularized normal equations in float64.

    Args:
        gram: XᵀX, (features, features).
        cross: XᵀY, (features, ...).
        penalty: The term to add to the diagonal: a scalar, or one for each feature.

    Returns:
        The coefficients, with the shape of `cross`.
    """
    regularized = gram + np.diag(penalty * np.ones(len(gram)))
    factors = scipy.linalg.lu_factor(regularized, check_finite=False)
    return scipy.linalg.lu_solve(factors, cross, check_finite=False)


def fit_regression(
    inputs: np.ndarray,
    targets: np.ndarray,
    weights: np.ndarray,
    censored: np.ndarray,
    penalty: Any,
    prior: Any = 0.0,
) -> np.ndarray:
    """Fits a weighted ridge regression with an intercept to the uncensored targets.

    Args:
        inputs: Standardized inputs, (rows, inputs).
        targets: The targets, (rows, targets).
        weights: The weight of each row, (rows,).
        censored: True for each target to leave out, (rows, targets).
        penalty: The ridge penalty per unit of weight: a scalar, or one for each input.
        prior: The coefficients that the penalty shrinks toward.

    Returns:
        The coefficients with the intercept last, (inputs + 1, targets).
    """
    root_weights = np.sqrt(weights, dtype=np.float64)[:, None]  # So the product is symmetric.
    design = root_weights * np.column_stack([inputs, np.ones(len(inputs))])
    penalties = (weights.sum() + 1) * np.append(penalty * np.ones(inputs.shape[1]), 1e-12)
    gram = design.T @ design
    cross = design.T @ np.where(censored, 0, root_weights * targets) + penalties[:, None] * prior
    coefficients = solve_ridge(gram, cross, penalties)
    for column in np.flatnonzero(censored.any(axis=0)):
        censored_rows = design[censored[:, column]]
        uncensored_gram = gram - censored_rows.T @ censored_rows
        coefficients[:, column] = solve_ridge(uncensored_gram, cross[:, column], penalties)
    return coefficients


def project_columns(targets: np.ndarray, inputs: np.ndarray) -> np.ndarray:
    """Returns the part of the targets, with their shape and zero mean, that the inputs explain.

    Args:
        targets: The targets, (rows,) or (rows, targets).
        inputs: The regressors, (rows, inputs). There may be none.
    """
    inputs = standardize_columns(inputs)
    return inputs @ solve_ridge(inputs.T @ inputs, inputs.T @ targets, 1e-8 * len(inputs))


def apply_regression(coefficients: Any, inputs: Any) -> Any:
    """Returns the predictions, (..., targets), at full precision: large coefficients cancel.

    Args:
        coefficients: The result of `fit_regression`.
        inputs: Standardized inputs as a NumPy or JAX array, (..., inputs).
    """
    precise_matmul = functools.partial(jnp.matmul, precision="highest")
    matmul = np.matmul if isinstance(inputs, np.ndarray) else precise_matmul
    return matmul(inputs, coefficients[:-1]) + coefficients[-1][(None,) * (inputs.ndim - 1)]


def standardize_columns(values: np.ndarray) -> np.ndarray:
    """Returns float64 columns with zero mean and unit variance, or zeros, with the same shape.

    Args:
        values: A sample, (rows, columns).
    """
    values = values.astype(np.float64)
    std = np.where(np.ptp(values, axis=0) > 0, values.std(axis=0), np.inf)
    return (values - values.mean(axis=0)[None]) / std[None]


def filter_signal(signal: np.ndarray, time_constants: np.ndarray) -> np.ndarray:
    """Returns first-order lags of a signal, which summarize its past, (rows, time constants).

    Args:
        signal: A signal with a mean near zero, (rows,).
        time_constants: The time constants in steps, each at least 1, (time constants,).
    """
    length, decays = scipy.fft.next_fast_len(2 * len(signal)), 1 - 1 / time_constants[None]
    kernels = scipy.fft.rfft(
        (1 - decays) * decays ** np.arange(len(signal))[:, None], length, axis=0
    )
    spectrum = scipy.fft.rfft(signal, length)[:, None]
    return scipy.fft.irfft(kernels * spectrum, length, axis=0)[: len(signal)]


def cast_float32(tree: Any) -> Any:
    """Returns a pytree of finite float32 NumPy arrays, as a checkpoint needs them.

    Args:
        tree: A pytree of numbers, in which limits may be infinite.
    """
    return jax.tree.map(
        lambda array: np.asarray(np.clip(1.0 * array, -1e30, 1e30), np.float32), tree
    )
