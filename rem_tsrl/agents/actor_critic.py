"""The base classes of the actor-critic agents, each of which adds to the one before it."""

import dataclasses
from collections.abc import Callable
from typing import Any, ClassVar, override

import jax
import jax.numpy as jnp
import optax

from rem_tsrl import losses, networks, optimizers, specs
from rem_tsrl.agents import base
from rem_tsrl.agents.actor import MULTIMODAL_SETTINGS, ActorAgent
from rem_tsrl.agents.base import Phase, Preset, Regularization, State, ValueAgent
from rem_tsrl.agents.train_state import LossFunction, Metrics, TrainState
from rem_tsrl.losses.ensemble import SPREADS
from rem_tsrl.settings import setting

NO_CLONING = 1e4  # A value of `alpha` that makes the cloning term negligible.
ALPHA_CANDIDATES = (2.5, 0.25, 0.01)
# The sizes and rates that the papers of TD3+BC and IQL share, and that the other papers start from.
TD3_PRESET: Preset = {
    "steps": 1_000_000,
    "learning_rate": 3e-4,
    "critic_learning_rate": 3e-4,
    "final_learning_rate": 1.0,
    "critic_hidden": (256, 256),
    "layer_norm": False,
    "value_scale": 1.0,
    "dropout": 0.0,
    "tau": 0.005,
    "rewards": "raw",
    "policy_delay": 2,
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class ActorCritic(ValueAgent, ActorAgent):
    """An agent whose state also has `critic`, the `TrainState` of an ensemble of Q-functions.

    Attributes:
        paper_preset: The settings of the algorithm's paper.
    """

    critic_hidden: tuple[int, ...] = setting((128, 128), "Widths of each critic's layers.", low=1)
    critic_learning_rate: float = setting(1e-3, "The critics' learning rate.")
    value_scale: float = setting(
        10.0, "Multiplies the critics' outputs, to reach large values early."
    )
    ensemble_size: int = setting(2, "The number of members or quantiles.", low=1, symbol="K")
    beta: float = setting(1.0, "Weight of the uncertainty penalty.", symbol="β")
    spread: str = setting("std", "The measure of uncertainty in the penalty.", choices=SPREADS)
    bfloat16: bool = setting(False, "On a CPU, train wide dense layers in bfloat16, as a TPU does.")
    tau: float = setting(0.02, "The target networks' Polyak averaging rate.", high=1)
    n_step: int = setting(1, "Logged steps whose rewards a target adds up.", low=1, high=20)

    action_types = ("continuous",)
    paper_preset: ClassVar[Preset] = TD3_PRESET

    @classmethod
    @override
    def get_preset(cls, preset: str, task: specs.Task, transition_count: int) -> Preset:
        if preset == "paper":
            return cls.paper_preset
        values = super().get_preset(preset, task, transition_count)
        if task.images:  # A faster actor saturates its tanh before the critics are informative.
            values["learning_rate"] = min(values["learning_rate"], TD3_PRESET["learning_rate"])
        return values

    @override
    def phases(self) -> list[Phase]:
        (phase,) = super().phases()
        return [phase._replace(n_step=specs.NStep(self.n_step, self.gamma))]

    def q_values(self, state: State, observations: Any, actions: jax.Array) -> jax.Array:
        """Computes each critic's value of the given actions, in float32.

        Args:
            state: The agent's state.
            observations: A batch of observations.
            actions: Encoded actions, shape (batch, `task.action_size`).

        Returns:
            Values in normalized reward units, shape (batch, members).
        """
        agent = dataclasses.replace(self, bfloat16=False)
        inputs = agent.encode_critic_inputs(state, observations, actions)
        return agent.apply_critics(state.critic.params, inputs)

    def ood_score(self, state: State, observations: Any, actions: jax.Array) -> jax.Array:
        """Computes an out-of-distribution score: the critics' standard deviation.

        Args:
            state: The agent's state.
            observations: A batch of observations.
            actions: Encoded actions, shape (batch, `task.action_size`).

        Returns:
            The scores, shape (batch,).
        """
        inputs = self.encode_critic_inputs(state, observations, actions)
        return losses.uncertainty(self.apply_critics(state.critic.params, inputs).T)

    def encode_critic_inputs(self, state: State, observations: Any, actions: Any) -> Any:
        """Returns the tuple that the critics take, which is by default (observations, actions).

        Args:
            state: The agent's state.
            observations: A batch of observations.
            actions: A batch of encoded actions.
        """
        return observations, actions

    def create_critics(self, member_count: int) -> networks.EnsembleModule:
        """Returns an ensemble of networks with one output each.

        Args:
            member_count: The number of networks.
        """
        head = networks.MLP(
            self.critic_hidden, 1, layer_norm=self.layer_norm, use_bfloat16=self.bfloat16
        )
        return networks.EnsembleModule(self.create_network(head), member_count)

    def init_critics(self, key: jax.Array) -> TrainState:
        """Returns the critics' initial state, with target networks.

        Args:
            key: A PRNG key.
        """
        inputs = self.create_example_observations(), jnp.zeros((1, self.task.action_size))
        params = self.create_critics(self.ensemble_size).init(key, inputs)
        return TrainState.create(params, self.create_critic_optimizer(), with_target=True)

    def create_critic_optimizer(self, step: Any = 0) -> optax.GradientTransformation:
        """Returns the critics' optimizer.

        Args:
            step: The number of earlier updates in this phase.
        """
        return self.create_optimizer(self.critic_learning_rate)

    def apply_critics(self, params: Any, inputs: Any) -> jax.Array:
        """Runs the critics.

        Args:
            params: The critics' parameters or target parameters.
            inputs: A result of `encode_critic_inputs`.

        Returns:
            The values, shape (batch, members).
        """
        network = self.create_critics(self.ensemble_size)
        return self.value_scale * network.apply(params, inputs)[..., 0]

    def compute_penalized_values(self, params: Any, inputs: Any) -> jax.Array:
        """Computes mean(Q) - β·U over the critics.

        Args:
            params: The critics' parameters or target parameters.
            inputs: A result of `encode_critic_inputs`.

        Returns:
            The values, shape (batch,).
        """
        return losses.penalized(self.apply_critics(params, inputs).T, self.beta, self.spread)

    def update_critics(
        self,
        state: State,
        batch: specs.Batch,
        q_next: jax.Array,
        step: jax.Array,
        inputs: Any = None,
        weights: jax.Array | None = None,
        penalty_fn: Callable[[Any, jax.Array], Metrics] | None = None,
    ) -> tuple[State, Metrics]:
        """Takes one gradient step on `losses.critic_loss`.

        Args:
            state: The agent's state.
            batch: The transitions. Only the first `batch_size` rows count in the Q statistics.
            q_next: The values of the next observations, shape (batch, members).
            step: The scalar number of earlier updates in this phase.
            inputs: The critics' inputs, or None for the batch's observations and actions.
            weights: Each row's weight, shape (batch,), or None for equal weights.
            penalty_fn: A function from the critics' parameters and their (batch, members) values
                to named scalar terms that are added to the loss.

        Returns:
            The state with new critics, and the metrics.
        """
        batch = self.apply_discount(batch)

        def compute_loss(params: Any) -> tuple[jax.Array, Metrics]:
            q = self.apply_critics(params, inputs or (batch.observation, batch.action))
            loss = losses.critic_loss(q, q_next, batch, weights, beta=self.beta, spread=self.spread)
            penalties = penalty_fn(params, q) if penalty_fn else {}
            metrics = {"critic_loss": loss, **base.compute_q_statistics(q[: self.batch_size])}
            return sum(penalties.values(), loss), metrics | penalties

        optimizer = self.create_critic_optimizer(step)
        critic, metrics = state.critic.minimize(compute_loss, optimizer, step=step)
        return state._replace(critic=critic), metrics


@dataclasses.dataclass(frozen=True, kw_only=True)
class DelayedActorCritic(ActorCritic):
    """An agent whose actor ascends the critics' gradient, once in `policy_delay` updates."""

    alpha: float = setting(2.5, "The policy maximizes this × Q / mean|Q|.", symbol="α₀")
    policy_delay: int = setting(
        1, "Critic updates for each update of the policy and targets.", low=1
    )
    critic_schedule: bool = setting(False, "Decay the critics' learning rate like the policy's.")
    optimizer: str = setting(
        "adam",
        "`soap` costs twice as much for each update, and needs fewer updates.",
        choices=optimizers.OPTIMIZERS,
    )

    regularization = Regularization("alpha", ALPHA_CANDIDATES)

    @override
    def create_optimizer(
        self, learning_rate: float, weight_decay: float = 0.0
    ) -> optax.GradientTransformation:
        return optimizers.create_optimizer(
            self.optimizer, learning_rate, weight_decay=weight_decay, use_bfloat16=self.bfloat16
        )

    @override
    def create_critic_optimizer(self, step: Any = 0) -> optax.GradientTransformation:
        if not self.critic_schedule:
            return super().create_critic_optimizer(step)
        return self.create_optimizer(self.compute_learning_rate(step, self.critic_learning_rate))

    def evaluate_actions(
        self, state: State, observations: Any, output: jax.Array, inputs: Any
    ) -> jax.Array:
        """Computes the penalized value of the policy's actions, for the actor to maximize.

        Args:
            state: The agent's state.
            observations: A batch of observations.
            output: The actor's output, shape (batch, actors, outputs).
            inputs: The critics' inputs for the policy's actions.

        Returns:
            The values, shape (batch,). They are differentiable in the discrete columns too.
        """

        def compute_values(actions: jax.Array) -> jax.Array:
            alternative_inputs = self.encode_critic_inputs(state, observations, actions)
            return self.compute_penalized_values(state.critic.params, alternative_inputs)

        q = self.compute_penalized_values(state.critic.params, inputs)
        return q + self.compute_choice_surrogate(output, compute_values)

    def update_actor_and_targets(
        self, state: State, loss_fn: LossFunction, step: jax.Array
    ) -> tuple[State, Metrics]:
        """Updates the actor and both target networks, on every `policy_delay`-th step.

        Args:
            state: The agent's state.
            loss_fn: A function from the actor's parameters to its loss and the loss's terms.
            step: The scalar number of earlier updates in this phase.

        Returns:
            The new state, and the loss and its terms, which are `SKIPPED` on the other steps.
        """

        def compute_loss(params: Any) -> tuple[jax.Array, Metrics]:
            loss, terms = loss_fn(params)
            return loss, {f"actor_{name}": term for name, term in (terms | {"loss": loss}).items()}

        @jax.jit  # It is traced only once, for the metrics' names and for the update.
        def update_networks(actor: TrainState, target_params: Any) -> tuple[Any, Any, Metrics]:
            optimizer = self.create_actor_optimizer(step)
            actor, metrics = actor.minimize(compute_loss, optimizer, step=step // self.policy_delay)
            critic = state.critic._replace(target_params=target_params).update_target(self.tau)
            return actor.update_target(self.tau), critic.target_params, metrics

        arguments = state.actor, state.critic.target_params
        metric_names = jax.eval_shape(update_networks, *arguments)[-1]
        initial = *arguments, dict.fromkeys(metric_names, jnp.float32(base.SKIPPED))
        actor, target_params, metrics = base.apply_periodically(
            self.policy_delay, step, lambda carry: update_networks(*carry[:-1]), initial
        )
        critic = state.critic._replace(target_params=target_params)
        return state._replace(actor=actor, critic=critic), metrics


@dataclasses.dataclass(frozen=True, kw_only=True)
class TD3(DelayedActorCritic):
    """An agent with TD3's target policy smoothing."""

    target_noise: float = setting(0.2, "Standard deviation of the noise on the target's action.")
    target_noise_clip: float = setting(0.5, "The largest magnitude of that noise.")

    regularization = Regularization("alpha", ALPHA_CANDIDATES, MULTIMODAL_SETTINGS)

    def sample_target_actions(self, state: State, observations: Any, key: jax.Array) -> jax.Array:
        """Computes the target policy's actions, and adds clipped Gaussian noise.

        Args:
            state: The agent's state.
            observations: A batch of next observations.
            key: A PRNG key.

        Returns:
            Encoded actions, shape (batch, `task.action_size`).
        """
        actions = self.compute_actions(self.apply_actor(state.actor.target_params, observations))
        noise = self.target_noise * jax.random.normal(key, actions.shape)
        limit = self.target_noise_clip
        return self.perturb_actions(actions, jnp.clip(noise, -limit, limit))

    def perturb_actions(self, actions: jax.Array, noise: jax.Array) -> jax.Array:
        """Adds noise to the continuous columns, and clips them to [-1, 1].

        Args:
            actions: Encoded actions, shape (batch, `task.action_size`).
            noise: An array of the same shape.

        Returns:
            Encoded actions of the same shape.
        """
        is_continuous = jnp.arange(self.task.action_size) < self.task.continuous_size
        return jnp.clip(actions + noise * is_continuous[None], -1, 1)
