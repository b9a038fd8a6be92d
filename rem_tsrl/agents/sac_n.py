"""SAC-N (An et al., https://arxiv.org/abs/2110.01548), with a penalty in place of its minimum."""

import dataclasses
import functools
from typing import Any, ClassVar, NamedTuple, override

import jax
import jax.numpy as jnp

from rem_tsrl import errors, losses, optimizers, specs
from rem_tsrl.agents.actor_critic import NO_CLONING, TD3_PRESET, DelayedActorCritic
from rem_tsrl.agents.base import ImageAgent
from rem_tsrl.agents.train_state import Metrics, TrainState
from rem_tsrl.checkpoint_keys import declare_keys
from rem_tsrl.settings import setting

_INITIAL_TEMPERATURE = 0.1


@declare_keys(actor="actor", critic="critic", log_temperature="log_temperature")
class State(NamedTuple):
    """The state of `SACN`.

    Attributes:
        actor: The policy networks.
        critic: The critics and their targets.
        log_temperature: The logarithm of the entropy bonus's weight.
    """

    actor: TrainState
    critic: TrainState
    log_temperature: TrainState


@dataclasses.dataclass(frozen=True, kw_only=True)
class SACN(DelayedActorCritic, ImageAgent):
    """A soft actor-critic that maximizes mean(Q) - β·U over an ensemble of critics.

    The paper takes the minimum of K critics, which for K = 10 is about β = 1.6. With a large
    `alpha`, the cloning term is negligible. The critics have no LayerNorm, because it would limit
    their extrapolation, and with it their disagreement outside the data.

    Attributes:
        has_soft_target: Whether the critics' target includes the entropy bonus.
    """

    learn_noise: bool = setting(True, "It must be true, because the policy samples its actions.")
    layer_norm: bool = setting(False, "Normalize each dense layer of a value network.")
    ensemble_size: int = setting(5, "The number of members or quantiles.", low=1, symbol="K")
    entropy: float = setting(-1.0, "The target entropy for each continuous column.", low=-10)

    has_soft_target: ClassVar[bool] = True
    squashes_noise = True
    paper_preset = TD3_PRESET | {
        "actor_hidden": (256, 256, 256),
        "critic_hidden": (256, 256, 256),
        "ensemble_size": 10,
        "beta": 1.6,
        "alpha": NO_CLONING,
        "policy_delay": 1,
    }

    @override
    def init(self, key: jax.Array) -> State:
        if not self.learn_noise:
            raise errors.InputError("This agent samples its actions, so it needs learn_noise.")
        if self.mixture_components > 1:
            raise errors.InputError(
                "This agent maximizes the entropy of one Gaussian, so it needs "
                f"mixture_components=1, not {self.mixture_components}."
            )
        log_temperature = jnp.log(jnp.float32(_INITIAL_TEMPERATURE))
        return State(
            self.init_actor(key, with_target=True),
            self.init_critics(jax.random.fold_in(key, 1)),
            TrainState.create(log_temperature, optimizers.create_optimizer()),
        )

    @override
    def update(
        self, state: State, batch: specs.Batch, key: jax.Array, step: jax.Array
    ) -> tuple[State, Metrics]:
        batch_key, dropout_key, noise_key = jax.random.split(key, 3)
        next_action_key, action_key = jax.random.split(noise_key)
        batch, actor_batch = self.split_batch(batch, batch_key)
        temperature = jnp.exp(state.log_temperature.params)

        next_output = self.apply_actor(state.actor.params, batch.next_observation)
        next_actions, next_entropy = self._sample_actions(next_output, next_action_key)
        next_inputs = batch.next_observation, next_actions
        q_next = self.apply_critics(state.critic.target_params, next_inputs)
        if self.has_soft_target:
            q_next += temperature * next_entropy[:, None]
        penalty_key = jax.random.fold_in(noise_key, 2)
        penalty_fn = functools.partial(self.compute_critic_penalties, state, batch, penalty_key)
        state, metrics = self.update_critics(state, batch, q_next, step, penalty_fn=penalty_fn)

        # This is the gradient of the temperature's loss, log(temperature) × excess entropy.
        excess_entropy = next_entropy.mean() - self.entropy * self.task.continuous_size
        optimizer = optimizers.create_optimizer("adam", self.critic_learning_rate)
        log_temperature = state.log_temperature.apply_gradients(excess_entropy, optimizer)
        state = state._replace(log_temperature=log_temperature)

        def compute_actor_loss(params: Any) -> tuple[jax.Array, Metrics]:
            observations = actor_batch.observation
            output = self.apply_actor(params, observations, dropout_key)
            actions, entropy = self._sample_actions(output, action_key)
            q = self.evaluate_actions(state, observations, output, (observations, actions))
            clone = self.compute_cloning_loss(output, actor_batch.action)
            return losses.td3_bc_actor_loss(q + temperature * entropy, clone, alpha=self.alpha)

        new_state, actor_metrics = self.update_actor_and_targets(state, compute_actor_loss, step)
        return new_state, metrics | actor_metrics | {"temperature": temperature}

    def compute_critic_penalties(
        self, state: State, batch: specs.Batch, key: jax.Array, params: Any, q: jax.Array
    ) -> Metrics:
        """Computes terms to add to the critics' loss. Subclasses override it.

        Args:
            state: The agent's state.
            batch: The critics' transitions.
            key: A PRNG key.
            params: The critics' parameters, which are differentiated.
            q: Their values of the logged actions, shape (batch, members).

        Returns:
            The weighted scalar terms, by their names as metrics. SAC-N has none.
        """
        return {}

    def _sample_actions(self, output: jax.Array, key: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Returns encoded actions, and each row's one-sample estimate of the entropy."""
        size = self.task.continuous_size
        means = output[..., :size]
        log_std = losses.bound_log_std(output[..., self.task.action_size :])
        samples = means + jnp.exp(log_std) * jax.random.normal(key, means.shape)
        entropy = jax.vmap(jax.vmap(losses.squashed_gaussian))(means, log_std, samples)
        return self.compute_actions(output.at[..., :size].set(samples)), entropy.mean(axis=1)
