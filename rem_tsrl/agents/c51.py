"""C51, or categorical DQN (Bellemare et al., https://arxiv.org/abs/1707.06887)."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, override

import jax
import jax.numpy as jnp

from rem_tsrl import losses, specs
from rem_tsrl.agents.base import Preset
from rem_tsrl.agents.q_learning import DQN, PAPER_PRESET
from rem_tsrl.settings import setting

_CLIPPED_VALUE_LIMIT = 10.0  # The paper's, for Atari's clipped rewards.


@dataclasses.dataclass(frozen=True, kw_only=True)
class C51(DQN):
    """Q-learning of each action's distribution over a fixed, evenly spaced support of returns."""

    atoms: int = setting(51, "The number of returns in the support.", low=2)
    value_limit: float = setting(
        100.0, "The support spans ± this return, in normalized reward units.", low=1e-6
    )

    @classmethod
    @override
    def get_preset(cls, preset: str, task: specs.Task, transition_count: int) -> Preset:
        values = super().get_preset(preset, task, transition_count)
        if values is PAPER_PRESET:
            values = values | {"learning_rate": 2.5e-4}
        is_clipped = preset == "paper" or task.game_scores
        return values | {"value_limit": _CLIPPED_VALUE_LIMIT} if is_clipped else values

    @override
    def loss(self, key: jax.Array) -> Callable[..., jax.Array]:
        return functools.partial(losses.c51, support=self._support)

    @override
    def q_values(self, state: Any, observations: Any) -> jax.Array:
        """Computes the expected return of every action, shape (batch, 1, actions)."""
        return self._compute_means(super().q_values(state, observations))

    @property
    def _support(self) -> jax.Array:
        return self.value_limit * (2 * jnp.arange(self.atoms) / (self.atoms - 1) - 1)

    @property
    def _loss_scale(self) -> Any:
        # The cross-entropy's gradient in the mean falls with the square of the atoms' spacing.
        return 1 / jnp.maximum(2 * self.value_limit / (self.atoms - 1), 1) ** 2

    def _compute_means(self, logits: jax.Array) -> jax.Array:
        returns = self._support.reshape(1, -1, 1)
        return jnp.sum(returns * jax.nn.softmax(logits, axis=1), axis=1, keepdims=True)

    @override
    def _compute_td_loss(
        self, key: jax.Array, output: jax.Array, next_output: jax.Array, batch: specs.Batch
    ) -> tuple[jax.Array, jax.Array]:
        # Masking every atom but the first gives an excluded action the lowest possible return.
        next_logits = self._mask_next_values(next_output, batch).at[:, 0].set(next_output[:, 0])
        loss = losses.q_learning_loss(self.loss(key), output, next_logits, batch)
        return loss, self._compute_means(output)

    @override
    def _create_q_network(self, use_bfloat16: bool = False, head_count: int = 1) -> Any:
        return super()._create_q_network(use_bfloat16, self.atoms)
