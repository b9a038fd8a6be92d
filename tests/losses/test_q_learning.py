import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.test_util import check_grads

from rem_tsrl import losses, specs

# Two members and two actions. The members prefer different next actions.
Q = jnp.array([[1.0, 2.0], [3.0, 6.0]])
Q_NEXT = jnp.array([[4.0, 0.0], [0.0, 2.0]])
WEIGHTS = jnp.array([0.25, 0.75])
ENSEMBLES = [
    losses.ensemble_dqn,
    losses.averaged_ensemble_dqn,
    functools.partial(losses.rem, weights=WEIGHTS),
    losses.qr_dqn,
]


@pytest.fixture(params=[lambda f: f, jax.jit], ids=["plain", "jit"])
def variant(request):
    return request.param


def test_huber(variant):
    assert variant(losses.huber)(jnp.array([-3, -0.5, 0, 1, 2])).tolist() == [
        2.5,
        0.125,
        0,
        0.5,
        1.5,
    ]
    assert variant(losses.huber)(3.0, 2.0) == 2 * (3 - 1)


def test_hubers_custom_derivatives_match_finite_differences():
    check_grads(losses.huber, (jnp.array([-3, -0.5, 0.2, 2.5]), 1.5), order=2, eps=1e-2)


def test_conservative_is_the_gap_to_the_soft_maximum_of_the_mean(variant):
    # The means are 2 and 4.
    assert variant(losses.conservative)(Q, 0) == pytest.approx(np.log(np.exp(2) + np.exp(4)) - 2)


@pytest.mark.parametrize(("discount", "expected"), [(0.5, 1.5), (0.0, 0.0)])
def test_dqn(variant, discount, expected):
    # Q = 1, against 1 + discount * 4.
    assert variant(losses.dqn)(Q[0], 0, 1.0, discount, Q_NEXT[0]) == expected


def test_ensemble_dqn_gives_each_member_its_own_target(variant):
    # Targets 3 and 2, errors -1 and 4.
    assert variant(losses.ensemble_dqn)(Q, 1, 1.0, 0.5, Q_NEXT) == (0.5 + 3.5) / 2


def test_averaged_ensemble_dqn_shares_one_target(variant):
    # The mean next values are (2, 1), so the target is 2, and the errors 0 and 4.
    assert variant(losses.averaged_ensemble_dqn)(Q, 1, 1.0, 0.5, Q_NEXT) == (0 + 3.5) / 2


def test_rem_mixes_before_taking_the_maximum(variant):
    # Mixed Q = 5, mixed next values (1, 1.5), target 1.75. Mixing the maxima would give 2.25.
    assert variant(losses.rem)(Q, 1, 1.0, 0.5, Q_NEXT, WEIGHTS) == 5 - 1.75 - 0.5
    assert variant(losses.rem)(Q, 1, 1.0, 0.5, Q_NEXT, 8 * WEIGHTS) == 5 - 1.75 - 0.5


def test_rem_with_one_member_is_dqn():
    single = losses.dqn(Q[1], 1, 0.3, 0.9, Q_NEXT[1])
    assert losses.rem(Q[1:], 1, 0.3, 0.9, Q_NEXT[1:], jnp.array([0.4])) == single


def test_qr_dqn(variant):
    # Action 0 has the best next mean: targets (3, 1). The quantiles (2, 6) are at 1/4 and 3/4.
    first = 0.25 * 0.5 + 0.75 * 0.5  # Errors +1 and -1.
    second = 0.25 * 2.5 + 0.25 * 4.5  # Errors -3 and -5.
    assert variant(losses.qr_dqn)(Q, 1, 1.0, 0.5, Q_NEXT) == (first + second) / 2


@pytest.mark.parametrize(
    ("loss", "spread", "expected"),
    [
        # The next values' standard deviations are (2, 1), and their variances (4, 1).
        (losses.ensemble_dqn, "std", (0 + 4) / 2),  # Targets 2 and 1.5.
        (losses.ensemble_dqn, "variance", (0.5 + 4) / 2),  # Targets 1 and 1.5.
        (losses.averaged_ensemble_dqn, "std", (0.5 + 4.5) / 2),  # Target 1.
        (ENSEMBLES[2], "std", 5 - 1.25 - 0.5),  # Next values (-1, 0.5).
    ],
)
def test_the_penalty_comes_before_the_maximum(loss, spread, expected):
    assert loss(Q, 1, 1.0, 0.5, Q_NEXT, beta=1.0, spread=spread) == expected


@pytest.mark.parametrize("loss", ENSEMBLES)
def test_no_gradient_reaches_the_target(loss):
    q_gradient, reward_gradient, q_next_gradient = jax.grad(loss, argnums=(0, 2, 4))(
        Q, 1, 1.0, 0.5, Q_NEXT
    )
    assert q_gradient[:, 1].any()
    assert not np.any([q_gradient[:, 0].any(), reward_gradient, q_next_gradient.any()])


@pytest.mark.parametrize("loss", ENSEMBLES)
def test_a_batch_passed_by_mistake_fails(loss):
    with pytest.raises(AssertionError):
        loss(Q, jnp.array([0, 1]), jnp.ones(2), jnp.ones(2), Q_NEXT)


def test_uncertainty_and_the_minimum_of_two_members():
    assert losses.uncertainty(Q).tolist() == [1, 2]
    assert losses.uncertainty(Q, "variance").tolist() == [1, 4]
    np.testing.assert_array_equal(losses.penalized(Q_NEXT, 1.0), Q_NEXT.min(axis=0))


@pytest.mark.parametrize("spread", ["std", "variance"])
def test_the_penalty_has_a_finite_gradient_where_members_agree(spread):
    gradient = jax.grad(losses.penalized)(jnp.full(4, 3.0), 2.0, spread)
    assert gradient.tolist() == [0.25] * 4


# The first transition is the one above. The second is terminal, and has a reward of 1.
BATCH = specs.Transitions(None, jnp.array([1, 0]), jnp.ones(2), jnp.array([0.5, 0.0]), None)
BATCH_Q, BATCH_Q_NEXT = jnp.stack([Q, Q]), jnp.stack([Q_NEXT, Q_NEXT])


@pytest.mark.parametrize(
    ("loss", "keywords", "first", "second"),
    [
        (losses.ensemble_dqn_loss, {}, 2, 0.75),  # The second's errors are 0 and 2.
        (losses.ensemble_dqn_loss, {"beta": 1.0, "spread": "variance"}, 2.25, 0.75),
        (losses.averaged_ensemble_dqn_loss, {}, 1.75, 0.75),
        (losses.averaged_ensemble_dqn_loss, {"beta": 1.0, "delta": 10.0}, (1 + 25) / 4, 1),
        (losses.qr_dqn_loss, {}, 1.125, 0.25 * 1.5),
    ],
)
def test_batch_losses_average_the_transitions(loss, keywords, first, second):
    assert loss(BATCH_Q, BATCH_Q_NEXT, BATCH, **keywords) == (first + second) / 2


def test_dqn_loss():
    # Member 1 has the errors 6 - 2 and 3 - 1.
    assert losses.dqn_loss(BATCH_Q[:, 1], BATCH_Q_NEXT[:, 1], BATCH) == (3.5 + 1.5) / 2


def test_q_learning_loss_passes_each_field_to_the_given_loss():
    def compute_loss(q, action, reward, discount, q_next):
        return q[1, action] + 10 * reward + 100 * discount * q_next[0, 0]

    assert losses.q_learning_loss(compute_loss, BATCH_Q, BATCH_Q_NEXT, BATCH) == (216 + 13) / 2


def test_rem_loss_shares_one_mixture_over_the_batch(monkeypatch):
    monkeypatch.setattr(jax.random, "uniform", lambda key, shape: 1 - WEIGHTS.reshape(shape))
    # The second transition's mixed Q is 2.5.
    assert losses.rem_loss(BATCH_Q, BATCH_Q_NEXT, BATCH, None) == (2.75 + 1) / 2
    assert losses.rem_loss(BATCH_Q, BATCH_Q_NEXT, BATCH, None, beta=1.0) == (3.25 + 1) / 2
