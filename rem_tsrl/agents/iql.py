"""Implicit Q-learning (Kostrikov et al., https://arxiv.org/abs/2110.06169)."""

import dataclasses
from typing import Any, NamedTuple, override

import jax

from rem_tsrl import losses, specs
from rem_tsrl.agents.actor_critic import TD3_PRESET, ActorCritic
from rem_tsrl.agents.base import ImageAgent, Regularization
from rem_tsrl.agents.train_state import Metrics, TrainState
from rem_tsrl.checkpoint_keys import declare_keys
from rem_tsrl.settings import setting


@declare_keys(actor="actor", critic="critic", value="value")
class State(NamedTuple):
    """The state of `IQL`.

    Attributes:
        actor: The policy networks.
        critic: The critics and their targets.
        value: The state-value network.
    """

    actor: TrainState
    critic: TrainState
    value: TrainState


@dataclasses.dataclass(frozen=True, kw_only=True)
class IQL(ImageAgent, ActorCritic):
    """Expectile regression of the value on logged actions, and advantage-weighted cloning."""

    expectile: float = setting(
        0.7, "The expectile of Q that the value network estimates.", high=1, symbol="τ"
    )
    advantage_weight: float = setting(3.0, "Logged actions are weighted by exp(this × advantage).")

    is_imitation = True
    regularization = Regularization("advantage_weight", (10.0, 1.0, 0.1))
    paper_preset = TD3_PRESET | {"rewards": "scale", "final_learning_rate": 0, "learn_noise": True}

    @override
    def init(self, key: jax.Array) -> State:
        critic_key, value_key = jax.random.split(jax.random.fold_in(key, 1))
        params = self.create_critics(1).init(value_key, self.create_example_observations())
        value = TrainState.create(params, self.create_critic_optimizer())
        return State(self.init_actor(key), self.init_critics(critic_key), value)

    @override
    def update(
        self, state: State, batch: specs.Batch, key: jax.Array, step: jax.Array
    ) -> tuple[State, Metrics]:
        batch_key, dropout_key = jax.random.split(key)
        batch, actor_batch = self.split_batch(batch, batch_key)

        def compute_advantages(value_params: Any, transitions: specs.Batch) -> jax.Array:
            inputs = transitions.observation, transitions.action
            q = self.compute_penalized_values(state.critic.target_params, inputs)
            return q - self._apply_value_network(value_params, transitions.observation)[:, 0]

        def compute_value_loss(params: Any) -> tuple[jax.Array, Metrics]:
            loss = losses.iql_value_loss(compute_advantages(params, batch), tau=self.expectile)
            return loss, {"value_loss": loss}

        value, metrics = state.value.minimize(compute_value_loss, self.create_critic_optimizer())
        next_values = self._apply_value_network(value.params, batch.next_observation)
        state, critic_metrics = self.update_critics(state, batch, next_values, step)

        def compute_actor_loss(params: Any) -> tuple[jax.Array, Metrics]:
            output = self.apply_actor(params, actor_batch.observation, dropout_key)
            clone = self.compute_cloning_loss(output, actor_batch.action)
            advantages = compute_advantages(value.params, actor_batch)
            loss = losses.iql_actor_loss(advantages, clone, weight=self.advantage_weight)
            return loss, {"actor_loss": loss}

        optimizer = self.create_actor_optimizer(step)
        actor, actor_metrics = state.actor.minimize(compute_actor_loss, optimizer)
        critic = state.critic.update_target(self.tau)
        return State(actor, critic, value), metrics | critic_metrics | actor_metrics

    def _apply_value_network(self, params: Any, observations: Any) -> jax.Array:
        """Returns V(s), shape (batch, 1)."""
        return self.value_scale * self.create_critics(1).apply(params, observations)[..., 0]
