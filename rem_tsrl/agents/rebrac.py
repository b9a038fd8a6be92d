"""ReBRAC (Tarasov et al., https://arxiv.org/abs/2305.09836)."""

import dataclasses
from typing import override

import jax

from rem_tsrl import losses, specs
from rem_tsrl.agents.actor_critic import TD3_PRESET
from rem_tsrl.agents.td3_bc import TD3BC
from rem_tsrl.settings import setting


@dataclasses.dataclass(frozen=True, kw_only=True)
class ReBRAC(TD3BC):
    """TD3+BC with a cloning penalty in the critics' target too.

    The paper's β₁ is 1 / (`alpha` × the number of action columns).
    """

    target_cloning: float = setting(
        0.01, "The target's penalty on the squared distance to the logged next action.", symbol="β₂"
    )

    paper_preset = TD3_PRESET | {
        "actor_hidden": (256, 256, 256),
        "critic_hidden": (256, 256, 256),
        "batch_size": 1024,
        "learning_rate": 1e-3,
        "critic_learning_rate": 1e-3,
        "layer_norm": True,
        "alpha": 20.0,  # The paper tunes it for each dataset.
    }

    @override
    def compute_target_bonus(self, batch: specs.Batch, next_actions: jax.Array) -> jax.Array:
        squared_distance = jax.vmap(losses.squared_error)(next_actions, batch.next_action)
        return -self.target_cloning * squared_distance * batch.has_next_action
