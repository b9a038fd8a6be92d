import jax
import jax.numpy as jnp
import numpy as np
import pytest

from rem_tsrl import losses


def test_the_squashed_gaussian_density_integrates_to_one():
    actions = np.linspace(-0.9999, 0.9999, 20_001, dtype=np.float32)
    loss_fn = jax.vmap(losses.squashed_gaussian, (None, None, 0))
    negative_log_density = loss_fn(
        jnp.array([0.5]), jnp.array([-0.3]), np.arctanh(actions)[:, None]
    )
    assert np.trapezoid(np.exp(-negative_log_density), actions) == pytest.approx(1, abs=1e-3)


def test_squared_error_sums_over_columns():
    assert losses.squared_error(jnp.array([1.0, 2.0]), jnp.array([3.0, -1.0])) == 4 + 9


def test_bound_log_std_is_a_soft_maximum_with_minus_three():
    log_std = losses.bound_log_std(jnp.array([-100.0, -3.0, 100.0]))
    np.testing.assert_allclose(log_std, [-3, -3 + np.log(2), 100], rtol=1e-6)


def test_gaussian():
    # Errors of 1 and 4 at standard deviations of 1 and 2.
    loss = losses.gaussian(jnp.zeros(2), jnp.log(jnp.array([1.0, 2.0])), jnp.array([1.0, 4.0]))
    assert loss == pytest.approx(1 / 2 + 4 / 2 + np.log(2))


def test_squashed_gaussian():
    # At its mean, with tanh = 0.6 and so a Jacobian of 1 - 0.36.
    sample = jnp.arctanh(jnp.array([0.6]))
    loss = losses.squashed_gaussian(sample, jnp.zeros(1), sample)
    assert loss == pytest.approx(np.log(np.sqrt(2 * np.pi) * 0.64), abs=1e-6)


def test_cross_entropy():
    logits = jnp.log(jnp.array([1.0, 3.0]))
    assert losses.cross_entropy(logits, jnp.array([1.0, 0.0])) == pytest.approx(np.log(4))


def test_td3_bc_actor_has_no_gradient_in_alpha():
    assert losses.td3_bc_actor(4.0, 3.0, 0.5) == {"value": -2, "clone": 3}
    assert jax.grad(lambda alpha: losses.td3_bc_actor(4.0, 3.0, alpha)["value"])(0.5) == 0


def test_td3_bc_actor_loss_normalizes_by_the_mean_magnitude_of_q():
    # mean|Q| = 5 and mean Q = 3, so α = 2.5 / 5.
    q, clone = jnp.array([8.0, -2.0]), jnp.array([1.0, 3.0])
    assert losses.td3_bc_actor_loss(q, clone) == (0.5, {"value": -1.5, "clone": 2})
    gradient, _ = jax.grad(losses.td3_bc_actor_loss, has_aux=True)(q, clone)
    assert gradient.tolist() == [-0.25, -0.25]


def test_expectile():
    assert losses.expectile(jnp.array([2.0, -2.0]), 0.75).tolist() == [3, 1]


def test_iql_value_loss():
    assert losses.iql_value_loss(jnp.array([1.0, -2.0])) == pytest.approx((0.7 + 0.3 * 4) / 2)


@pytest.mark.parametrize(("advantage", "expected"), [(0.0, 5), (np.log(3), 45), (10.0, 500)])
def test_iql_actor_limits_its_weight_to_100(advantage, expected):
    assert losses.iql_actor(advantage, 5.0, weight=2) == pytest.approx(expected)


def test_iql_actor_loss():
    loss = losses.iql_actor_loss(jnp.log(jnp.array([1.0, 2.0])), jnp.array([4.0, 1.0]))
    assert loss == pytest.approx((4 + 2**3) / 2)
