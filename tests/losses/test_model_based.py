import jax
import jax.numpy as jnp
import numpy as np
import pytest

from rem_tsrl import losses


def test_noisy_regression_uses_the_predicted_scale_as_its_threshold():
    # Column 0: 2 * huber(0.5) + 0.2 * huber(1). Column 1: 1 * huber(-3) + 0.2 * huber(-2).
    error, noise = jnp.array([1.0, -3.0]), jnp.array([2.0, 1.0])
    assert losses.noisy_regression(error, noise) == pytest.approx(0.25 + 0.1 + 2.5 + 0.3)
    gradients = jax.grad(losses.noisy_regression, argnums=(0, 1))(error, noise)
    np.testing.assert_allclose(gradients, [[0.5, -1], [0.2, -0.2]], rtol=1e-6)


def test_absolute_regression_fits_the_scale_without_affecting_the_mean():
    error, noise = jnp.array([-4.0]), jnp.array([2.0])
    assert losses.absolute_regression(error, noise) == pytest.approx(4 + 0.01 * (2 + np.log(2)))
    gradients = jax.grad(losses.absolute_regression, argnums=(0, 1))(error, noise)
    np.testing.assert_allclose(gradients, [[-1], [0.01 * (-1 + 0.5)]], rtol=1e-6)


def test_pinball():
    assert losses.pinball(jnp.array([[4.0, -8.0]]), np.array([0.25, 0.75])) == 1 + 2


def test_pinball_is_minimal_at_the_quantile():
    def compute_loss(prediction):
        return losses.pinball((jnp.arange(101.0) - prediction)[:, None], np.array([0.2]))

    assert jax.vmap(compute_loss)(jnp.arange(101.0)).argmin() == 20


def test_rollout_actor():
    # The gains have a mean of 4 and a standard deviation of 2.
    assert losses.rollout_actor(jnp.array([2.0, 6.0]), 3.0, beta=0.5, weight=2) == 6 - (4 - 1)
