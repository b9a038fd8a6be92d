"""TD3+BC (Fujimoto and Gu, https://arxiv.org/abs/2106.06860)."""

import dataclasses
from typing import Any, NamedTuple, override

import jax
import jax.numpy as jnp

from rem_tsrl import losses, specs
from rem_tsrl.agents.actor_critic import TD3
from rem_tsrl.agents.base import ImageAgent
from rem_tsrl.agents.train_state import Metrics, TrainState
from rem_tsrl.checkpoint_keys import declare_keys


@declare_keys(actor="actor", critic="critic")
class State(NamedTuple):
    """The state of `TD3BC`.

    Attributes:
        actor: The policy networks and their targets.
        critic: The critics and their targets.
    """

    actor: TrainState
    critic: TrainState


@dataclasses.dataclass(frozen=True, kw_only=True)
class TD3BC(ImageAgent, TD3):
    """TD3 with a behavior cloning term in the actor's loss."""

    @override
    def init(self, key: jax.Array) -> State:
        critic_key = jax.random.fold_in(key, 1)
        return State(self.init_actor(key, with_target=True), self.init_critics(critic_key))

    @override
    def update(
        self, state: State, batch: specs.Batch, key: jax.Array, step: jax.Array
    ) -> tuple[State, Metrics]:
        batch_key, dropout_key, noise_key = jax.random.split(key, 3)
        batch, actor_batch = self.split_batch(batch, batch_key)

        next_actions = self.sample_target_actions(state, batch.next_observation, noise_key)
        next_inputs = batch.next_observation, next_actions
        q_next = self.apply_critics(state.critic.target_params, next_inputs)
        q_next += self.compute_target_bonus(batch, next_actions)[:, None]
        state, critic_metrics = self.update_critics(state, batch, q_next, step)

        def compute_actor_loss(params: Any) -> tuple[jax.Array, Metrics]:
            observations = actor_batch.observation
            output = self.apply_actor(params, observations, dropout_key)
            inputs = observations, self.compute_actions(output)
            q = self.evaluate_actions(state, observations, output, inputs)
            clone = self.compute_cloning_loss(output, actor_batch.action)
            return losses.td3_bc_actor_loss(q, clone, alpha=self.alpha)

        new_state, actor_metrics = self.update_actor_and_targets(state, compute_actor_loss, step)
        return new_state, critic_metrics | actor_metrics

    def compute_target_bonus(self, batch: specs.Batch, next_actions: jax.Array) -> jax.Array:
        """Computes a term to add to the value of each next action. Subclasses override it.

        Args:
            batch: The critics' transitions.
            next_actions: The target policy's actions, shape (batch, `task.action_size`).

        Returns:
            The bonus in normalized reward units, shape (batch,). It is zero for TD3+BC.
        """
        return jnp.zeros_like(batch.reward)
