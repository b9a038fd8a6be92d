"""A reward as a sum of linear splines, each of one column or of the difference between two.

Most engineered rewards have this form: a tracking error, a control effort, a limit. A network fits
them less sharply and compensates with correlated columns, such as a speed, which a policy would
then learn to exploit.
"""

import itertools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from rem_tsrl.checkpoint_keys import declare_keys
from rem_tsrl.dynamics.ridge import solve_ridge
from rem_tsrl.dynamics.transitions import space_rows_evenly

_MAX_TERMS, _KNOT_COUNT = 6, 32
_MAX_ROWS, _MAX_PAIRS, _SHORTLIST_LENGTH = 5000, 3000, 8
_MAX_ERROR_RATIO = 0.9  # A term must reduce the squared error to this fraction.
_NEGLIGIBLE_ERROR = 1e-5  # As a fraction of the reward's variance.


@declare_keys(directions="directions", knots="knots", slopes="slopes", offset="offset")
class RewardSplines(NamedTuple):
    """A sum of piecewise linear functions of projections of the inputs.

    Attributes:
        directions: The projection of each term, (inputs, terms).
        knots: Each term's knots from its minimum to its maximum, (terms, knots + 1).
        slopes: The change of slope at each knot, (terms, knots).
        offset: The constant term.
    """

    directions: Any
    knots: Any
    slopes: Any
    offset: Any

    def __call__(self, inputs: jax.Array) -> jax.Array:
        """Evaluates one example. Beyond its knots, a spline extrapolates only downward."""
        terms = jnp.matmul(inputs, self.directions, precision="highest")
        extrapolated, clamped = (
            jnp.sum(self.slopes * jnp.maximum(values[:, None] - self.knots[:, :-1], 0), axis=1)
            for values in (terms, jnp.minimum(terms, self.knots[:, -1]))
        )
        below = jnp.maximum(self.slopes[:, 0], 0) * jnp.minimum(terms - self.knots[:, 0], 0)
        return self.offset + jnp.sum(jnp.minimum(extrapolated, clamped) + below)


def init_splines(input_count: int) -> RewardSplines:
    """Returns all-zero splines with the shapes that `fit_splines` gives.

    Args:
        input_count: The number of inputs.
    """
    shapes = (input_count, _MAX_TERMS), (_MAX_TERMS, _KNOT_COUNT + 1), (_MAX_TERMS, _KNOT_COUNT), ()
    return RewardSplines(*map(jnp.zeros, shapes))


def select_directions(
    inputs: np.ndarray, rewards: np.ndarray, groups: list[np.ndarray], units: np.ndarray
) -> np.ndarray:
    """Selects the splines' terms by forward selection with backward elimination.

    Args:
        inputs: Normalized inputs, (rows, inputs).
        rewards: The rewards, (rows,).
        groups: Groups of input indices. The difference of any two in a group is a candidate.
        units: The size of a normalized unit of each input in the data's units, (inputs,).

    Returns:
        The directions, (inputs, terms). Unused terms are zero.
    """
    rows, identity = space_rows_evenly(len(inputs), _MAX_ROWS), np.eye(inputs.shape[1])
    inputs, rewards = inputs[rows], rewards[rows] - rewards[rows].mean()
    pairs = [pair for group in groups for pair in itertools.combinations(group, 2)]
    pairs.sort(key=lambda pair: abs(np.log(units[pair[0]] / units[pair[1]])))
    differences = [
        (units[i] * identity[i] - units[j] * identity[j]) / max(units[i], units[j])
        for i, j in pairs[:_MAX_PAIRS]
    ]
    candidates = np.column_stack([identity, *differences])
    values, stride = candidates.T @ inputs.T, len(rows) // _KNOT_COUNT + 1
    bins = np.stack([np.searchsorted(np.sort(term)[::stride], term) for term in values])
    bins += np.arange(len(bins))[:, None] * (_KNOT_COUNT + 1)
    counts = np.bincount(bins.ravel(), minlength=len(bins) * (_KNOT_COUNT + 1)).clip(1)

    def compute_residuals(terms: list[int]) -> np.ndarray:
        return rewards - _fit_hinges(values[terms].T, rewards, np.ones(len(rows)))[-1]

    def compute_error(terms: list[int]) -> float:
        return float(np.mean(compute_residuals(terms) ** 2) + _NEGLIGIBLE_ERROR * rewards.var())

    selected: list[int] = []
    for _ in range(2 * _MAX_TERMS):
        residuals = np.tile(compute_residuals(selected), len(bins))
        explained = np.bincount(bins.ravel(), residuals, len(counts)) ** 2 / counts
        shortlist = np.argsort(-explained.reshape(len(bins), -1).sum(axis=1))[:_SHORTLIST_LENGTH]
        extended = min(([*selected, term] for term in shortlist.tolist()), key=compute_error)
        max_error = _MAX_ERROR_RATIO * compute_error(selected)
        if len(selected) == _MAX_TERMS or compute_error(extended) >= max_error:
            break
        selected = extended
        for term in extended[:-1]:  # An earlier term may have been a proxy for the new one.
            reduced = [other for other in selected if other != term]
            if _MAX_ERROR_RATIO * compute_error(reduced) < compute_error(selected):
                selected = reduced
    return np.pad(candidates[:, selected], [(0, 0), (0, _MAX_TERMS - len(selected))])


def fit_splines(
    inputs: np.ndarray, rewards: np.ndarray, weights: np.ndarray, directions: np.ndarray
) -> tuple[RewardSplines, np.ndarray]:
    """Fits the splines by weighted least squares.

    Args:
        inputs: Normalized inputs, (rows, inputs).
        rewards: The rewards, (rows,).
        weights: The weight of each row, (rows,).
        directions: The result of `select_directions`, (inputs, terms).

    Returns:
        The splines, and their residuals, (rows,).
    """
    knots, coefficients, predicted = _fit_hinges(inputs @ directions, rewards, weights)
    slopes = coefficients[:-1].reshape(_MAX_TERMS, _KNOT_COUNT)
    return RewardSplines(directions, knots, slopes, coefficients[-1]), rewards - predicted


def _fit_hinges(
    terms: np.ndarray, rewards: np.ndarray, weights: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Returns the knots, the coefficients with the intercept last, and the predictions."""
    # The quantiles are denser toward the ends, so that sharp peaks and long tails both get knots.
    uniform = np.linspace(0, 1, _KNOT_COUNT + 1)
    levels = (uniform + (1 - np.cos(np.pi * uniform)) / 2) / 2
    quantiles = [np.quantile(term, levels) for term in terms.T]
    knots: np.ndarray = np.reshape(quantiles, (-1, _KNOT_COUNT + 1))
    offsets: np.ndarray = terms[:, :, None] - knots[None, :, :-1]
    hinges = np.maximum(offsets, 0).reshape(len(terms), -1)
    design = np.column_stack([hinges, np.ones(len(terms))])
    weighted = design * weights[:, None]
    coefficients = solve_ridge(weighted.T @ design, weighted.T @ rewards, 1e-5)
    return knots, coefficients, design @ coefficients
