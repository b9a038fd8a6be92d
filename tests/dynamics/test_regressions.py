import numpy as np
import pytest

from rem_tsrl.dynamics import reward_splines, ridge


def test_a_tracking_error_is_selected_among_its_proxies():
    rng = np.random.default_rng(0)
    target, error = rng.normal(size=(2, 4000)) * [[3], [0.3]]
    speed = error + rng.normal(0, 0.05, 4000)
    inputs = np.column_stack([speed, (target + error) / 2, target / 4])  # In units of 1, 2 and 4.
    rewards, units = -np.log(np.abs(error) + 0.05), np.array([1.0, 2, 4])
    directions = reward_splines.select_directions(inputs, rewards, [np.arange(3)], units)
    assert directions.T[directions.any(axis=0)].tolist() == [[0, 0.5, -1]]
    splines, _ = reward_splines.fit_splines(inputs, rewards, np.ones(4000), directions)
    assert splines(np.array([0.0, 0.25, 0])) == pytest.approx(-np.log(0.55), abs=0.02)


def test_saturation_does_not_bias_a_regression():
    inputs = np.linspace(-3, 3, 600)[:, None]
    targets = (2 * inputs).clip(-1, 4)
    censored = ridge.find_censored(targets, ridge.find_limits(targets))
    coefficients = ridge.fit_regression(inputs, targets, np.ones(600), censored, 1e-9)
    np.testing.assert_allclose(coefficients.ravel(), [2, 0], atol=1e-5)


def test_the_ridge_penalty_is_added_to_the_diagonal():
    solution = ridge.solve_ridge(np.diag([1.0, 2]), np.array([6.0, 6]), np.array([2, 4]))
    np.testing.assert_allclose(solution, [2, 1])
