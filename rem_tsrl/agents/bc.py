"""Behavior cloning, for continuous, discrete and mixed actions."""

import dataclasses
from typing import Any, NamedTuple, override

import jax

from rem_tsrl import specs
from rem_tsrl.agents import masking
from rem_tsrl.agents.actor import ActorAgent
from rem_tsrl.agents.base import ImageAgent
from rem_tsrl.agents.train_state import Metrics, TrainState
from rem_tsrl.checkpoint_keys import declare_keys


@declare_keys(actor="actor")
class State(NamedTuple):
    """The state of `BC`.

    Attributes:
        actor: The policy networks.
    """

    actor: TrainState


@dataclasses.dataclass(frozen=True, kw_only=True)
class BC(ImageAgent, ActorAgent):
    """Supervised learning of the logged actions."""

    is_imitation = True

    @override
    def init(self, key: jax.Array) -> State:
        return State(self.init_actor(key))

    @override
    def update(
        self, state: State, batch: specs.Batch, key: jax.Array, step: jax.Array
    ) -> tuple[State, Metrics]:
        batch_key, dropout_key = jax.random.split(key)
        _, batch = self.split_batch(batch, batch_key)

        def compute_loss(params: Any) -> tuple[jax.Array, Metrics]:
            output = self.apply_actor(params, batch.observation, dropout_key)
            output = masking.mask_disallowed_actions(self.task, output, batch.action_mask)
            loss = self.compute_cloning_loss(output, batch.action).mean()
            return loss, {"loss": loss}

        actor, metrics = state.actor.minimize(compute_loss, self.create_actor_optimizer(step))
        return State(actor), metrics
