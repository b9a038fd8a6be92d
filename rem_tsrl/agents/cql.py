"""Conservative Q-learning (Kumar et al., https://arxiv.org/abs/2006.04779)."""

import dataclasses
import functools
import math
from typing import Any, override

import jax
import jax.numpy as jnp

from rem_tsrl import losses, specs
from rem_tsrl.agents import q_learning
from rem_tsrl.agents.base import Preset, Regularization
from rem_tsrl.agents.sac_n import SACN, State
from rem_tsrl.agents.train_state import Metrics
from rem_tsrl.data import features
from rem_tsrl.settings import setting


@dataclasses.dataclass(frozen=True, kw_only=True)
class CQL(SACN):
    """A soft actor-critic whose critics lower the values of actions that were not logged."""

    conservatism: float = setting(1.0, "Weight of the CQL penalty on actions that were not logged.")
    action_samples: int = setting(
        3, "Actions that the penalty samples from each of its three distributions.", low=1
    )
    ensemble_size: int = setting(2, "The number of members or quantiles.", low=1, symbol="K")

    has_soft_target = False
    paper_preset = SACN.paper_preset | {
        "ensemble_size": 2,
        "beta": 1.0,
        "learning_rate": 1e-4,
        "conservatism": 5.0,
        "action_samples": 10,
    }

    @override
    def compute_critic_penalties(
        self, state: State, batch: specs.Batch, key: jax.Array, params: Any, q: jax.Array
    ) -> Metrics:
        """Samples uniformly, and from the policy at the observation and at its successor."""
        task, (uniform_key, *policy_keys) = self.task, jax.random.split(key, 3)
        shape = self.action_samples, len(q)
        scores = jax.random.uniform(uniform_key, (*shape, task.action_size), minval=-1)
        uniform_entropy = jnp.full(shape, task.continuous_size * math.log(2))
        samples = [(features.discretize_scores(task, scores), uniform_entropy)]
        for observations, policy_key in zip(
            (batch.observation, batch.next_observation), policy_keys, strict=True
        ):
            # The density of several actors' mean is unknown, so only the first one proposes.
            output = self.apply_actor(state.actor.params, observations)[:, :1]
            sample_actions = jax.vmap(functools.partial(self._sample_actions, output))
            samples.append(sample_actions(jax.random.split(policy_key, self.action_samples)))
        actions, entropies = map(jnp.concatenate, zip(*samples, strict=True))
        q_sampled = jax.vmap(lambda a: self.apply_critics(params, (batch.observation, a)))(actions)
        penalties = jax.vmap(losses.cql, in_axes=(1, 1, 0))(q_sampled, -entropies, q)
        return {"conservatism_loss": self.conservatism * penalties.mean()}


@dataclasses.dataclass(frozen=True, kw_only=True)
class DiscreteCQL(q_learning.QRDQN):
    """QR-DQN with the CQL penalty always on. The paper's α is `conservatism` × K / 2."""

    conservatism: float = setting(1.0, "Weight of the CQL penalty on actions that were not logged.")

    regularization = Regularization("conservatism", (0.1, 1.0, 100.0))

    @classmethod
    @override
    def get_preset(cls, preset: str, task: specs.Task, transition_count: int) -> Preset:
        values = super().get_preset(preset, task, transition_count)
        if values is not q_learning.PAPER_PRESET:
            return values
        return values | {"conservatism": 2 / values["ensemble_size"]}  # α = 1, for 10% of a replay.
