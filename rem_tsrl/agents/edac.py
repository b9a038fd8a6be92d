"""The ensemble-diversified actor-critic, EDAC (An et al., https://arxiv.org/abs/2110.01548)."""

import dataclasses
from typing import Any, override

import jax

from rem_tsrl import losses, specs
from rem_tsrl.agents.sac_n import SACN, State
from rem_tsrl.agents.train_state import Metrics
from rem_tsrl.settings import setting


@dataclasses.dataclass(frozen=True, kw_only=True)
class EDAC(SACN):
    """SAC-N with critics whose action gradients differ, so that fewer critics are enough."""

    diversity: float = setting(
        1.0, "Weight of the similarity of the critics' action gradients.", symbol="η"
    )
    ensemble_size: int = setting(5, "The number of members or quantiles.", low=2, symbol="K")

    @override
    def compute_critic_penalties(
        self, state: State, batch: specs.Batch, key: jax.Array, params: Any, q: jax.Array
    ) -> Metrics:
        # The bfloat16 layers have a custom gradient, which cannot be differentiated again.
        critic = dataclasses.replace(self, bfloat16=False).create_critics(1).module

        def sum_values(member_params: Any, actions: jax.Array) -> jax.Array:
            return (
                self.value_scale * critic.apply(member_params, (batch.observation, actions)).sum()
            )

        compute_gradients = jax.vmap(jax.grad(sum_values, argnums=1), (0, None), out_axes=1)
        gradients = compute_gradients(params, batch.action)[..., : self.task.continuous_size]
        return {"diversity_loss": self.diversity * jax.vmap(losses.edac)(gradients).mean()}
