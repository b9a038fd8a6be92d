"""DQN, QR-DQN, the two Ensemble-DQNs and REM, which share one update and differ in their loss.

They follow Agarwal et al. (https://arxiv.org/abs/1907.04543).
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple, override

import jax
import jax.numpy as jnp

from rem_tsrl import losses, networks, optimizers, specs
from rem_tsrl.agents import base, masking, schedules
from rem_tsrl.agents.base import ImageAgent, Phase, Preset, Regularization, ValueAgent
from rem_tsrl.agents.train_state import Metrics, TrainState
from rem_tsrl.checkpoint_keys import declare_keys
from rem_tsrl.losses.ensemble import SPREADS
from rem_tsrl.settings import setting

PAPER_PRESET: Preset = {
    "steps": 12_500_000,  # 200 iterations, as many updates as the online DQN made.
    "batch_size": 32,
    "learning_rate": 5e-5,
    "final_learning_rate": 1.0,
    "adam_eps": 3.125e-4,
    "rewards": "clip",
    "hidden": (512,),
    "layer_norm": False,
    "target_period": 2000,
    "ensemble_size": 200,
    "beta": 0.0,
    "bfloat16": True,
}
# On a smaller dataset, the paper's losses overestimate the actions that the data does not cover.
_MIN_PAPER_DATASET_SIZE = 10_000_000
_LARGE_IMAGE_PRESET = {
    "batch_size": 32,
    "learning_rate": 5e-4,
    "adam_eps": 1e-6,
    "centre_pictures": True,
    "conv_width": 0.5,
    "bfloat16": True,
    "hidden": (256,),
    "target_period": 500,
    "n_step": 5,
    "conservatism": 0.03,
    "imitation": 0.05,
}
_SMALL_IMAGE_PRESET = {
    "batch_size": 64,
    "learning_rate": 2e-3,
    "adam_eps": 1e-5,
    "hidden": (128,),
    "target_period": 500,
    "n_step": 3,
    "conservatism": 0.7,
}


@declare_keys(q="q")
class State(NamedTuple):
    """The state of `DQN` and its subclasses.

    Attributes:
        q: The Q-network and its target.
    """

    q: TrainState


@dataclasses.dataclass(frozen=True, kw_only=True)
class DQN(ImageAgent, ValueAgent):
    """Q-learning with a target network, for one discrete action."""

    n_step: int = setting(1, "Logged steps whose rewards a target adds up.", low=1, high=20)
    conservatism: float = setting(0.0, "Weight of the CQL penalty on actions that were not logged.")
    imitation: float = setting(
        0.0, "Weight of an auxiliary head that predicts the logged action.", traced="nonzero"
    )
    hidden: tuple[int, ...] = setting((128, 128), "Widths of the dense layers.", low=1)
    bfloat16: bool = setting(False, "On a CPU, train the convolutions in bfloat16, as a TPU does.")
    conv_padding: bool = setting(
        True, "Pad large images, as Dopamine does and the first DQN did not."
    )
    target_period: int = setting(
        100, "Updates between target network copies.", low=1, high=base.MAX_STEPS, traced=True
    )
    adam_eps: float = setting(3.125e-4, "Adam's epsilon.")
    huber_delta: float = setting(1.0, "The threshold of the Huber loss.", low=1e-9)

    action_types = ("discrete",)
    regularization = Regularization("conservatism", (0.0, 1.0, 100.0))

    @classmethod
    @override
    def get_preset(cls, preset: str, task: specs.Task, transition_count: int) -> Preset:
        is_paper_scale = (
            networks.has_large_images(task.field_shapes)
            and transition_count >= _MIN_PAPER_DATASET_SIZE
        )
        if preset == "paper" or is_paper_scale:
            return PAPER_PRESET
        if not task.images:
            return {"steps": schedules.scale_steps(DQN.steps, transition_count)}
        values = (
            _LARGE_IMAGE_PRESET
            if networks.has_large_images(task.field_shapes)
            else _SMALL_IMAGE_PRESET
        )
        return values | {"steps": schedules.compute_image_steps(task, transition_count)}

    def loss(self, key: jax.Array) -> Callable[..., jax.Array]:
        """Creates this update's loss of one transition, which `losses.q_learning_loss` averages.

        Args:
            key: A PRNG key, which the whole batch shares.

        Returns:
            A function of (q, action, reward, discount, q_next), like `losses.ensemble_dqn`. Here
            the ensemble has one member, which makes it DQN's loss.
        """
        return functools.partial(losses.ensemble_dqn, delta=self.huber_delta)

    @override
    def phases(self) -> list[Phase]:
        (phase,) = super().phases()
        return [phase._replace(n_step=specs.NStep(self.n_step, self.gamma))]

    @override
    def init(self, key: jax.Array) -> State:
        params = self._create_q_network().init(key, self.create_example_observations())
        return State(TrainState.create(params, optimizers.create_optimizer(), with_target=True))

    @override
    def update(
        self, state: State, batch: specs.Batch, key: jax.Array, step: jax.Array
    ) -> tuple[State, Metrics]:
        apply_network = functools.partial(self._apply_network, use_bfloat16=self.bfloat16)
        q_next, _ = apply_network(state.q.target_params, batch.next_observation)

        def compute_loss(params: Any) -> tuple[jax.Array, Metrics]:
            q, logits = apply_network(params, batch.observation)
            loss, q = self._compute_td_loss(key, q, q_next, self.apply_discount(batch))
            for name, scores in [("conservatism", q), ("imitation", logits)]:
                if self.is_enabled(name):
                    scores = masking.mask_disallowed_actions(self.task, scores, batch.action_mask)
                    penalty = jax.vmap(losses.conservative)(scores, batch.action).mean()
                    loss += getattr(self, name) * self._loss_scale * penalty
            return loss, {
                "loss": loss,
                **base.compute_q_statistics(_gather_values(q, batch.action)),
            }

        learning_rate = self.compute_learning_rate(step)
        optimizer = optimizers.create_optimizer("adam", learning_rate, eps=self.adam_eps)
        online, metrics = state.q.minimize(compute_loss, optimizer)
        target_params = base.apply_periodically(
            self.target_period, step, lambda _: online.params, online.target_params
        )
        return State(online._replace(target_params=target_params)), metrics

    def q_values(self, state: State, observations: Any) -> jax.Array:
        """Computes each member's or quantile's value of every action, in float32.

        Args:
            state: The agent's state.
            observations: A batch of observations.

        Returns:
            Values in normalized reward units, shape (batch, members, actions).
        """
        return self._apply_network(state.q.params, observations)[0]

    @override
    def act(self, state: State, observations: Any, key: jax.Array | None = None) -> jax.Array:
        """Acts greedily or, given a key, follows one random member or quantile in each row."""
        return self.score_actions(state, observations, key).argmax(axis=1)

    def score_actions(
        self, state: State, observations: Any, key: jax.Array | None = None
    ) -> jax.Array:
        """Computes the values that `act` maximizes.

        Args:
            state: The agent's state.
            observations: A batch of observations.
            key: A PRNG key to follow one random member in each row, or None to use all.

        Returns:
            Values in normalized reward units, shape (batch, actions).
        """
        q = self.q_values(state, observations)
        if key is not None:
            members = jax.random.randint(key, (len(q), 1, 1), 0, q.shape[1])
            q = jnp.take_along_axis(q, members, axis=1)
        return base.mask_unlogged_actions(self.task, self._aggregate_members(q))

    @property
    def _loss_scale(self) -> float:
        """The loss's gradient relative to DQN's, by which the auxiliary terms are scaled."""
        return 1.0

    def _compute_td_loss(
        self, key: jax.Array, output: jax.Array, next_output: jax.Array, batch: specs.Batch
    ) -> tuple[jax.Array, jax.Array]:
        """Returns the scalar loss, and the (batch, members, actions) values of `output`."""
        q_next = self._mask_next_values(next_output, batch)
        return losses.q_learning_loss(self.loss(key), output, q_next, batch), output

    def _mask_next_values(self, q_next: jax.Array, batch: specs.Batch) -> jax.Array:
        """Rules out the next actions that the dataset never takes, or that are not allowed."""
        q_next = masking.mask_disallowed_actions(self.task, q_next, batch.next_action_mask)
        return base.mask_unlogged_actions(self.task, q_next)

    def _aggregate_members(self, q: jax.Array) -> jax.Array:
        """Reduces (batch, members, actions) to the values that acting maximizes."""
        return q.mean(axis=1)

    def _create_q_network(self, use_bfloat16: bool = False, head_count: int = 1) -> Any:
        head_count += self.is_enabled("imitation")
        output_size = head_count * self.task.action_size
        head = networks.MLP(self.hidden, output_size, layer_norm=self.layer_norm)
        network = self.create_network(head)
        return dataclasses.replace(
            network, use_bfloat16=use_bfloat16, use_padding=self.conv_padding
        )

    def _apply_network(self, params: Any, observations: Any, use_bfloat16: bool = False) -> Any:
        """Returns the values, and the auxiliary logits or None, as (batch, members, actions)."""
        output = self._create_q_network(use_bfloat16).apply(params, observations)
        action_count = self.task.action_size
        shape = output.shape[0], -1, action_count
        if not self.is_enabled("imitation"):
            return output.reshape(shape), None
        q = jax.lax.slice_in_dim(output, 0, -action_count, axis=-1)
        logits = jax.lax.slice_in_dim(output, -action_count, None, axis=-1)
        return q.reshape(shape), logits.reshape(shape)


@dataclasses.dataclass(frozen=True, kw_only=True)
class _MultiHeadDQN(DQN):
    ensemble_size: int = setting(16, "The number of members or quantiles.", low=1, symbol="K")
    separate_networks: bool = setting(False, "Use K whole networks instead of K heads on one.")

    @override
    def _create_q_network(self, use_bfloat16: bool = False, head_count: int = 1) -> Any:
        if self.separate_networks:
            return networks.EnsembleModule(
                super()._create_q_network(use_bfloat16), self.ensemble_size
            )
        return super()._create_q_network(use_bfloat16, self.ensemble_size)


@dataclasses.dataclass(frozen=True, kw_only=True)
class QRDQN(_MultiHeadDQN):
    """Quantile regression DQN, whose K heads estimate quantiles of the return."""

    @override
    def loss(self, key: jax.Array) -> Callable[..., jax.Array]:
        return functools.partial(losses.qr_dqn, delta=self.huber_delta)

    @property
    def _loss_scale(self) -> float:
        return self.ensemble_size / 2  # The loss sums over quantiles, whose weights average 0.5.


@dataclasses.dataclass(frozen=True, kw_only=True)
class EnsembleDQN(_MultiHeadDQN):
    """K Q-functions, each trained against its own target."""

    beta: float = setting(0.0, "Weight of the uncertainty penalty.", symbol="β", traced="nonzero")
    spread: str = setting("std", "The measure of uncertainty in the penalty.", choices=SPREADS)

    @override
    def loss(self, key: jax.Array) -> Callable[..., jax.Array]:
        return self._bind_settings(losses.ensemble_dqn)

    def ood_score(self, state: State, observations: Any, actions: jax.Array) -> jax.Array:
        """Computes an out-of-distribution score: the members' standard deviation.

        Args:
            state: The agent's state.
            observations: A batch of observations.
            actions: Action indices, shape (batch,).

        Returns:
            The scores, shape (batch,).
        """
        return _gather_values(self.q_values(state, observations), actions).std(axis=1)

    def _aggregate_members(self, q: jax.Array) -> jax.Array:
        return losses.penalized(q.swapaxes(0, 1), self.beta, self.spread)

    def _bind_settings(self, loss_fn: Callable[..., jax.Array]) -> Callable[..., jax.Array]:
        return functools.partial(
            loss_fn, delta=self.huber_delta, beta=self.beta, spread=self.spread
        )


@dataclasses.dataclass(frozen=True, kw_only=True)
class AveragedEnsembleDQN(EnsembleDQN):
    """K Q-functions, all trained against the target of their mean."""

    @override
    def loss(self, key: jax.Array) -> Callable[..., jax.Array]:
        return self._bind_settings(losses.averaged_ensemble_dqn)


@dataclasses.dataclass(frozen=True, kw_only=True)
class REM(EnsembleDQN):
    """Random Ensemble Mixture, which trains a new convex mixture of K Q-functions on each batch."""

    @override
    def loss(self, key: jax.Array) -> Callable[..., jax.Array]:
        weights = losses.sample_mixture_weights(key, self.ensemble_size)
        return self._bind_settings(functools.partial(losses.rem, weights=weights))


def _gather_values(q: jax.Array, actions: jax.Array) -> jax.Array:
    """Selects each row's action from (batch, members, actions), giving (batch, members)."""
    return jnp.take_along_axis(q, actions[:, None, None], axis=2)[..., 0]
