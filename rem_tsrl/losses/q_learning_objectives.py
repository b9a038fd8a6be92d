"""The objectives of the five Q-learning methods, each for a batch of transitions."""

import functools
from collections.abc import Callable

import jax

from rem_tsrl.losses.batches import Transitions
from rem_tsrl.losses.q_learning import averaged_ensemble_dqn, dqn, ensemble_dqn, qr_dqn, rem


def q_learning_loss(
    loss_fn: Callable[..., jax.Array], q: jax.Array, q_next: jax.Array, batch: Transitions
) -> jax.Array:
    """Averages a loss of one transition over a batch.

    Args:
        loss_fn: A function of (q, action, reward, discount, q_next), such as `dqn`.
        q: The online network's values of the observations, shape (batch, ...).
        q_next: The target network's values of the next observations, shape (batch, ...).
        batch: The actions, rewards and discounts, which include γ.

    Returns:
        The scalar loss.
    """
    return jax.vmap(loss_fn)(q, batch.action, batch.reward, batch.discount, q_next).mean()


def sample_mixture_weights(key: jax.Array, ensemble_size: int) -> jax.Array:
    """Samples the unnormalized weights of `rem`, uniformly from (0, 1] so that their sum is not 0.

    Args:
        key: A PRNG key.
        ensemble_size: K, the number of members.

    Returns:
        The weights, shape (K,).
    """
    return 1 - jax.random.uniform(key, (ensemble_size,))


def dqn_loss(
    q: jax.Array, q_next: jax.Array, batch: Transitions, *, delta: float = 1.0
) -> jax.Array:
    """Computes DQN's objective: the batch mean of `dqn`.

    Args:
        q: The online network's values of the observations, shape (batch, actions).
        q_next: The target network's values of the next observations, shape (batch, actions).
        batch: The actions, rewards and discounts, which include γ.
        delta: The Huber threshold.

    Returns:
        The scalar loss.
    """
    loss_fn = functools.partial(dqn, delta=delta)
    return q_learning_loss(loss_fn, q, q_next, batch)


def ensemble_dqn_loss(
    q: jax.Array,
    q_next: jax.Array,
    batch: Transitions,
    *,
    delta: float = 1.0,
    beta: float = 0.0,
    spread: str = "std",
) -> jax.Array:
    """Computes Ensemble-DQN's objective: the batch mean of `ensemble_dqn`.

    Args:
        q: The online network's values of the observations, shape (batch, K, actions).
        q_next: The target network's values of the next observations, shape (batch, K, actions).
        batch: The actions, rewards and discounts, which include γ.
        delta: The Huber threshold.
        beta: β, the weight of the uncertainty penalty on `q_next`, applied before the maximum.
        spread: The measure of uncertainty. See `uncertainty`.

    Returns:
        The scalar loss.
    """
    loss_fn = functools.partial(ensemble_dqn, delta=delta, beta=beta, spread=spread)
    return q_learning_loss(loss_fn, q, q_next, batch)


def averaged_ensemble_dqn_loss(
    q: jax.Array,
    q_next: jax.Array,
    batch: Transitions,
    *,
    delta: float = 1.0,
    beta: float = 0.0,
    spread: str = "std",
) -> jax.Array:
    """Computes Averaged Ensemble-DQN's objective: the batch mean of `averaged_ensemble_dqn`.

    Args:
        q: The online network's values of the observations, shape (batch, K, actions).
        q_next: The target network's values of the next observations, shape (batch, K, actions).
        batch: The actions, rewards and discounts, which include γ.
        delta: The Huber threshold.
        beta: β, the weight of the uncertainty penalty on `q_next`, applied before the maximum.
        spread: The measure of uncertainty. See `uncertainty`.

    Returns:
        The scalar loss.
    """
    loss_fn = functools.partial(averaged_ensemble_dqn, delta=delta, beta=beta, spread=spread)
    return q_learning_loss(loss_fn, q, q_next, batch)


def rem_loss(
    q: jax.Array,
    q_next: jax.Array,
    batch: Transitions,
    key: jax.Array,
    *,
    delta: float = 1.0,
    beta: float = 0.0,
    spread: str = "std",
) -> jax.Array:
    """Computes REM's objective: the batch mean of `rem`.

    Args:
        q: The online network's values of the observations, shape (batch, K, actions).
        q_next: The target network's values of the next observations, shape (batch, K, actions).
        batch: The actions, rewards and discounts, which include γ.
        key: A PRNG key for the mixture weights, which the whole batch shares.
        delta: The Huber threshold.
        beta: β, the weight of the uncertainty penalty on `q_next`, applied before the maximum.
        spread: The measure of uncertainty. See `uncertainty`.

    Returns:
        The scalar loss.
    """
    weights = sample_mixture_weights(key, q.shape[1])
    loss_fn = functools.partial(rem, weights=weights, delta=delta, beta=beta, spread=spread)
    return q_learning_loss(loss_fn, q, q_next, batch)


def qr_dqn_loss(
    q: jax.Array, q_next: jax.Array, batch: Transitions, *, delta: float = 1.0
) -> jax.Array:
    """Computes QR-DQN's objective: the batch mean of `qr_dqn`.

    Args:
        q: The online network's values of the observations, shape (batch, K, actions).
        q_next: The target network's values of the next observations, shape (batch, K, actions).
        batch: The actions, rewards and discounts, which include γ.
        delta: The Huber threshold.

    Returns:
        The scalar loss.
    """
    loss_fn = functools.partial(qr_dqn, delta=delta)
    return q_learning_loss(loss_fn, q, q_next, batch)
