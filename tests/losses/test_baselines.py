"""Compares the losses of C51, CQL, EDAC and the mixture head with independent calculations."""

import itertools

import jax
import numpy as np
import pytest
import scipy.special
import scipy.stats

from rem_tsrl import losses

SUPPORT = np.linspace(-2, 2, 5, dtype=np.float32)
compute_c51 = jax.jit(jax.value_and_grad(losses.c51, argnums=4))


@pytest.mark.parametrize(("reward", "discount"), [(0.3, 0.9), (1, 1), (-5, 0.5), (0.25, 0)])
def test_c51_equals_the_papers_algorithm(reward, discount):
    logits, next_logits = np.float32(np.random.default_rng(0).normal(size=(2, 5, 3)))
    probabilities = scipy.special.softmax(next_logits, axis=0)
    target = np.zeros(6)
    for atom, probability in zip(
        SUPPORT, probabilities.T[np.argmax(SUPPORT @ probabilities)], strict=True
    ):
        lower, fraction = divmod(np.clip(reward + discount * atom, -2, 2) + 2, 1)
        target[int(lower) : int(lower) + 2] += probability * np.array([1 - fraction, fraction])
    loss, gradient = compute_c51(logits, 1, float(reward), float(discount), next_logits, SUPPORT)
    assert loss == pytest.approx(-target[:5] @ scipy.special.log_softmax(logits[:, 1]), rel=1e-5)
    assert not np.any(gradient)


def test_cql_estimates_the_integral_from_nonuniform_samples():
    """For Q = c·a on [-1, 1], the integral of exp Q is 2·sinh(c) / c."""
    proposal, slopes = scipy.stats.beta(1, 0.7, loc=-1, scale=2), np.array([1.0, 3.0])
    actions = proposal.ppf((np.arange(2000) + 0.5) / 2000)
    loss = jax.jit(losses.cql)(np.outer(actions, slopes), proposal.logpdf(actions), 0.5 * slopes)
    expected = np.mean(np.log(2 * np.sinh(slopes) / slopes) - 0.5 * slopes)
    assert loss == pytest.approx(expected, abs=1e-3)


def test_edac_is_the_mean_cosine_of_pairs_and_is_smooth_at_zero():
    gradients = np.random.default_rng(0).normal(size=(4, 3)) * [[1], [10], [0.1], [1]]
    cosines = [
        a @ b / np.linalg.norm(a) / np.linalg.norm(b)
        for a, b in itertools.combinations(gradients, 2)
    ]
    compute_edac = jax.jit(jax.value_and_grad(losses.edac))
    assert compute_edac(gradients)[0] == pytest.approx(np.mean(cosines), rel=1e-4)
    assert np.isfinite(compute_edac(0 * gradients)[1]).all()


def test_the_mixture_loss_is_the_negative_log_density():
    weights, means = np.array([0.25, 0.75]), np.array([[-0.5, 0], [0.5, 0.25]])
    stds, action = np.array([[0.5, 1], [0.25, 0.5]]), np.array([0.1, 0.2])
    density = weights @ scipy.stats.norm(means, stds).pdf(action).prod(axis=1)
    loss = jax.jit(losses.gaussian_mixture)(np.log(weights) + 3, means, np.log(stds), action)
    assert loss + np.log(2 * np.pi) == pytest.approx(-np.log(density), rel=1e-5)
