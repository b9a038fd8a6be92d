"""A table of states and actions, which dynamic programming fills and no update changes."""

import dataclasses
from typing import Any, NamedTuple, override

import jax
import jax.numpy as jnp

from rem_tsrl import specs
from rem_tsrl.agents.base import Agent, Metrics
from rem_tsrl.checkpoint_keys import declare_keys
from rem_tsrl.settings import setting


@declare_keys(states="states", actions="actions", scale="scale")
class LookupState(NamedTuple):
    """The state of a `LookupPolicy`.

    Attributes:
        states: The logged states, normalized and multiplied by `scale`, (state_count, state_size).
        actions: The one-hot action of each, (state_count, action_size).
        scale: The weight of each entry in the distance between states, (state_size,).
    """

    states: Any
    actions: Any
    scale: Any


@dataclasses.dataclass(frozen=True, kw_only=True)
class LookupPolicy(Agent):
    """Takes the action of the nearest state in its table."""

    state_count: int = setting(1, "States in the table.", low=1)

    action_types = ("discrete",)
    supports_images = False

    @override
    def init(self, key: jax.Array) -> LookupState:
        count, size = self.state_count, self.task.state_size
        return LookupState(
            jnp.zeros((count, size)), jnp.zeros((count, self.task.action_size)), jnp.ones(size)
        )

    @override
    def update(
        self, state: LookupState, batch: specs.Batch, key: jax.Array, step: jax.Array
    ) -> tuple[LookupState, Metrics]:
        return state, {}

    @override
    def act(self, state: LookupState, observations: Any, key: jax.Array | None = None) -> jax.Array:
        queries = observations[:, : self.task.state_size] * state.scale[None]
        # The negative squared distance, without the query's own squared norm.
        similarities = 2 * queries @ state.states.T - jnp.square(state.states).sum(axis=1)[None]
        nearest = jax.nn.one_hot(similarities.argmax(axis=1), self.state_count)
        return (nearest @ state.actions).argmax(axis=1)
