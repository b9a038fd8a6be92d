"""TSRL's losses, on a frozen TDM. Those named `*_loss` take a batch."""

import functools
from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from rem_tsrl.losses.batches import Terms, Transitions
from rem_tsrl.losses.ensemble import penalized
from rem_tsrl.losses.tdm import LatentDynamics, t_symmetry


def tsrl_critic(
    q: jax.Array,
    reward: ArrayLike,
    discount: ArrayLike,
    q_next: jax.Array,
    *,
    beta: float = 1.0,
    spread: str = "std",
) -> jax.Array:
    """Computes the critics' mean squared error against one penalized target, for one transition.

    Args:
        q: The critics' values of the logged action, shape (K,).
        reward: A scalar.
        discount: A scalar that includes γ, and is 0 at a terminal step.
        q_next: The target critics' values of the next action, shape (K,). It takes no gradient.
        beta: β, the weight of the uncertainty penalty on `q_next`.
        spread: The measure of uncertainty. See `uncertainty`.

    Returns:
        The scalar loss.
    """
    chex.assert_rank([q, reward, discount, q_next], [1, 0, 0, 1])
    target = reward + discount * penalized(q_next, beta, spread)
    return jnp.mean(jnp.square(q - jax.lax.stop_gradient(target)))


class ActorTerms(NamedTuple):
    """The weighted terms of TSRL's actor loss, which is their sum.

    Attributes:
        value: -α·Q.
        latent_action: λ₁ times the distance between the policy's and the logged latent action.
        t_sym: λ₂ times the T-symmetry loss of the policy's action.
    """

    value: jax.Array
    latent_action: jax.Array
    t_sym: jax.Array


def tsrl_actor(
    model: LatentDynamics,
    q: ArrayLike,
    z_policy: tuple[jax.Array, jax.Array],
    z_a: jax.Array,
    alpha: ArrayLike,
    *,
    lambda_action: float = 100.0,
    lambda_t_sym: float = 100.0,
) -> ActorTerms:
    """Computes the terms of TSRL's actor loss for one observation.

    Each of the two constraints is a mean over its latent's dimensions.

    Args:
        model: The TDM.
        q: The scalar value of the policy's action.
        z_policy: φ(s, π(s)), the latent state and action of the policy's action.
        z_a: The logged action's latent, shape (latent action size,).
        alpha: The scalar α = α₀ / mean|Q|, which takes no gradient.
        lambda_action: λ₁, the weight of the latent action constraint.
        lambda_t_sym: λ₂, the weight of the T-symmetry constraint.

    Returns:
        The scalar terms.
    """
    z_s_policy, z_a_policy = z_policy
    chex.assert_rank([q, alpha], 0)
    chex.assert_equal_shape([z_a_policy, z_a])
    return ActorTerms(
        value=-jax.lax.stop_gradient(jnp.asarray(alpha)) * q,
        latent_action=lambda_action * jnp.mean(jnp.square(z_a_policy - z_a)),
        t_sym=lambda_t_sym * t_symmetry(model, z_s_policy, z_a_policy) / len(z_s_policy),
    )


class Augmented(NamedTuple):
    """A synthetic transition in latent space.

    Attributes:
        z_s: The perturbed latent state.
        z_s_next: Its successor under the forward dynamics.
        keep: Whether the transition passes the T-symmetry filter.
    """

    z_s: jax.Array
    z_s_next: jax.Array
    keep: jax.Array


def tsrl_augment(
    model: LatentDynamics, z_s: jax.Array, z_a: jax.Array, noise: jax.Array, threshold: ArrayLike
) -> Augmented:
    """Creates one synthetic transition that starts at `z_s + noise`.

    Args:
        model: The TDM.
        z_s: A logged latent state, shape (latent state size,).
        z_a: The logged latent action, shape (latent action size,).
        noise: The perturbation, with the shape of `z_s`.
        threshold: The scalar T-symmetry loss below which the transition is accepted.

    Returns:
        The transition, and whether it is accepted.
    """
    chex.assert_equal_shape([z_s, noise])
    start = z_s + noise
    step = model.forward(start, z_a)
    return Augmented(start, start + step, t_symmetry(model, start, z_a, step) < threshold)


def critic_loss(
    q: jax.Array,
    q_next: jax.Array,
    batch: Transitions,
    weights: jax.Array | None = None,
    *,
    beta: float = 1.0,
    spread: str = "std",
) -> jax.Array:
    """Computes the critics' objective in TSRL, TD3+BC and IQL: the batch mean of `tsrl_critic`.

    With two critics and the defaults, the target is that of TD3's clipped double Q-learning.

    Args:
        q: The critics' values of the logged actions, shape (batch, K).
        q_next: The target critics' values of the next actions, shape (batch, K). For IQL, the
            value network's output, shape (batch, 1).
        batch: The rewards and discounts, which include γ.
        weights: Each row's weight, shape (batch,). None weights all rows equally.
        beta: β, the weight of the uncertainty penalty on `q_next`.
        spread: The measure of uncertainty. See `uncertainty`.

    Returns:
        The scalar loss.
    """
    loss_fn = jax.vmap(functools.partial(tsrl_critic, beta=beta, spread=spread))
    return jnp.average(loss_fn(q, batch.reward, batch.discount, q_next), weights=weights)


def tsrl_actor_loss(
    model: LatentDynamics,
    q: jax.Array,
    z_policy: tuple[jax.Array, jax.Array],
    z_a: jax.Array,
    weights: jax.Array | None = None,
    *,
    alpha: float = 2.5,
    lambda_action: float = 100.0,
    lambda_t_sym: float = 100.0,
) -> tuple[jax.Array, Terms]:
    """Computes TSRL's actor objective: the batch mean of the sum of `tsrl_actor`'s terms.

    Args:
        model: The TDM.
        q: The values of the policy's actions, shape (batch,).
        z_policy: φ(s, π(s)), a batch of latent states and one of latent actions.
        z_a: The logged actions' latents, shape (batch, latent action size).
        weights: Each row's weight, shape (batch,). None weights all rows equally.
        alpha: α₀, which is divided by mean|Q|.
        lambda_action: λ₁, the weight of the latent action constraint.
        lambda_t_sym: λ₂, the weight of the T-symmetry constraint.

    Returns:
        The scalar loss, and its weighted terms "value", "latent_action" and "t_sym".
    """
    average = functools.partial(jnp.average, weights=weights)
    scale = alpha / (average(jnp.abs(q)) + 1e-8)
    loss_fn = functools.partial(
        tsrl_actor, model, alpha=scale, lambda_action=lambda_action, lambda_t_sym=lambda_t_sym
    )
    terms = jax.tree.map(average, jax.vmap(loss_fn)(q, z_policy, z_a))
    return terms.value + terms.latent_action + terms.t_sym, terms._asdict()
