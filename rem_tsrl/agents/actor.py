"""The base class of agents with a policy network, for continuous, discrete and mixed actions."""

import dataclasses
from collections.abc import Callable
from typing import Any, ClassVar, override

import jax
import jax.numpy as jnp
import numpy as np
import optax

from rem_tsrl import losses, networks, optimizers, specs
from rem_tsrl.agents import schedules
from rem_tsrl.agents.base import MASKED_SCORE, Agent, Phase, Preset, State, mask_unlogged_actions
from rem_tsrl.agents.train_state import TrainState
from rem_tsrl.data import features
from rem_tsrl.networks.mixture import EnsembleWithMixture, GaussianMixture
from rem_tsrl.settings import setting

VECTOR_PRESET: Preset = {
    "steps": 6000,
    "batch_size": 128,
    "learning_rate": 3e-3,
    "weight_decay": 0.1,
    "activation": "silu",
    "dropout": 0.05,
    "learn_noise": True,
    "actors": 4,
}
MULTIMODAL_SETTINGS: Preset = {"mixture_components": 4}
_LARGE_IMAGE_PRESET = {"actor_hidden": (512,), "batch_size": 32, "learning_rate": 2e-4}
_SMALL_IMAGE_PRESET = {"actor_hidden": (128,), "batch_size": 64, "learning_rate": 2e-3}
_MAX_MIXTURE_WIDTH = 128
_OVERSAMPLING = 8  # With `favour_best`, the sampled transitions for each one in the actor's batch.


@dataclasses.dataclass(frozen=True, kw_only=True)
class ActorAgent(Agent):
    """An agent whose state has a `TrainState` named `actor`.

    The actor's `output` has shape (batch, actors, outputs). Its columns are the continuous actions
    before tanh, each discrete column's logits and, with `learn_noise`, the log standard deviations.
    With several `mixture_components`, the mixture network's output follows, equal for all actors.

    Attributes:
        squashes_noise: Whether the policy's Gaussian is before tanh, as in SAC, instead of after.
        is_imitation: Whether the actor only maximizes the likelihood of logged actions. Its
            default preset for vectors then has a mixture.
    """

    actor_hidden: tuple[int, ...] = setting((256, 256), "Widths of the policy's layers.", low=1)
    actors: int = setting(1, "Policy networks, whose actions are averaged.", low=1)
    activation: str = setting(
        "relu", "The policy's activation.", choices=tuple(networks.ACTIVATIONS)
    )
    dropout: float = setting(0.1, "The policy's dropout in training.", high=0.9, traced="nonzero")
    weight_decay: float = setting(0.0, "AdamW's decay of the policy's weights.")
    learn_noise: bool = setting(
        False, "Clone by Gaussian likelihood, which allows larger deviations where the data varies."
    )
    mixture_components: int = setting(
        1,
        "With more than 1, a mixture of that many Gaussians is cloned too. Where a gap separates "
        "the mean action from its most probable mode, the policy takes that mode.",
        low=1,
        high=64,
    )
    favour_best: float = setting(
        0.0,
        "The policy samples an episode in proportion to exp(this × its return, scaled to [0, 1]).",
        traced="nonzero",
    )

    squashes_noise: ClassVar[bool] = False
    is_imitation: ClassVar[bool] = False

    @classmethod
    @override
    def get_preset(cls, preset: str, task: specs.Task, transition_count: int) -> Preset:
        if task.images:
            steps = schedules.compute_image_steps(task, transition_count)
            if networks.has_large_images(task.field_shapes):
                return _LARGE_IMAGE_PRESET | {"steps": steps, "centre_pictures": True}
            return _SMALL_IMAGE_PRESET | {"steps": steps, "dropout": 0}
        values: Preset = {"steps": 25_000}
        if preset != "paper" and not task.discrete:
            values = VECTOR_PRESET | (MULTIMODAL_SETTINGS if cls.is_imitation else {})
        return values | {"steps": schedules.scale_steps(values["steps"], transition_count)}

    @override
    def phases(self) -> list[Phase]:
        oversampling = _OVERSAMPLING if self.is_enabled("favour_best") else 1
        return [Phase("policy", self.steps, self.batch_size * oversampling, self.update)]

    @override
    def act(self, state: State, observations: Any, key: jax.Array | None = None) -> jax.Array:
        scores = self.score_actions(state, observations, key)
        return scores.argmax(axis=1) if self.task.discrete else scores

    def score_actions(
        self, state: State, observations: Any, key: jax.Array | None = None
    ) -> jax.Array:
        """Computes the continuous actions, followed by the scores that discrete choices maximize.

        Args:
            state: The agent's state.
            observations: A batch of observations.
            key: A PRNG key to sample actions, or None for greedy actions.

        Returns:
            An array of shape (batch, `task.action_size`).
        """
        task = self.task
        output = self._create_actor().apply(state.actor.params, observations)
        output = mask_unlogged_actions(task, output)
        if key is None:
            return self._replace_with_modes(output, self._compute_scores(output).mean(axis=1))
        member_key, noise_key, gumbel_key = jax.random.split(key, 3)
        members = jax.random.randint(member_key, (len(output), 1, 1), 0, self.actors)
        output = jnp.take_along_axis(output, members, axis=1)
        boundaries = [task.continuous_size, task.action_size, self._member_output_size]
        means, logits, log_std, _ = jnp.split(output[:, 0], boundaries, axis=1)
        noise = jnp.zeros_like(means)
        if self.learn_noise:
            std = jnp.exp(losses.bound_log_std(log_std))
            noise = std * jax.random.normal(noise_key, means.shape)
        values = jnp.tanh(means + noise) if self.squashes_noise else jnp.tanh(means) + noise
        scores = jnp.hstack([values, logits + jax.random.gumbel(gumbel_key, logits.shape)])
        return self._replace_with_modes(output, scores, noise_key)

    def init_actor(self, key: jax.Array, *, with_target: bool = False) -> TrainState:
        """Returns the actor's initial state.

        Args:
            key: A PRNG key.
            with_target: Whether to keep a target network.
        """
        params = self._create_actor().init(key, self.create_example_observations())
        return TrainState.create(params, self.create_actor_optimizer(), with_target=with_target)

    def create_actor_optimizer(self, step: Any = 0) -> optax.GradientTransformation:
        """Returns the actor's optimizer, with its scheduled learning rate.

        Args:
            step: The number of earlier updates in this phase.
        """
        return self.create_optimizer(self.compute_learning_rate(step), self.weight_decay)

    def create_optimizer(
        self, learning_rate: float, weight_decay: float = 0.0
    ) -> optax.GradientTransformation:
        """Returns the optimizer for the networks of the policy phase.

        Args:
            learning_rate: The learning rate at the current step.
            weight_decay: The decoupled weight decay.
        """
        return optimizers.create_optimizer("adam", learning_rate, weight_decay=weight_decay)

    def apply_actor(
        self, params: Any, observations: Any, key: jax.Array | None = None
    ) -> jax.Array:
        """Runs the policy networks in the precision that is used for training.

        Args:
            params: The actor's parameters or target parameters.
            observations: A batch of observations.
            key: A PRNG key for dropout, or None for no dropout.

        Returns:
            The actor's output, shape (batch, actors, outputs).
        """
        network = self._create_actor(use_bfloat16=getattr(self, "bfloat16", False))
        output = network.apply(params, observations, key if self.is_enabled("dropout") else None)
        return mask_unlogged_actions(self.task, output)

    def compute_actions(self, output: jax.Array) -> jax.Array:
        """Averages the actors, and makes the best choice of each discrete column one-hot.

        Args:
            output: The actor's output, shape (batch, actors, outputs).

        Returns:
            Encoded actions, shape (batch, `task.action_size`).
        """
        scores = self._replace_with_modes(output, self._compute_scores(output).mean(axis=1))
        return features.discretize_scores(self.task, scores)

    def compute_choice_surrogate(
        self, output: jax.Array, value_fn: Callable[[jax.Array], jax.Array]
    ) -> jax.Array:
        """Computes a zero whose gradient is that of the expected value over the discrete choices.

        A critic is trained only on one-hot choices, so its gradient between them is meaningless.

        Args:
            output: The actor's output, shape (batch, actors, outputs).
            value_fn: A function from a batch of encoded actions to values of shape (batch,).

        Returns:
            Zeros of shape (batch,), or a scalar zero if the action has no discrete column.
        """
        task, size = self.task, self.task.continuous_size
        if not task.one_hot_ranges:
            return jnp.zeros(())
        # Alternative i is the policy's action with choice i in place of that column's own choice.
        counts = [stop - start for start, stop in task.one_hot_ranges]
        columns = np.repeat(np.arange(len(counts)), counts)
        is_replaced = np.pad(columns[:, None] == columns[None], [(0, 0), (size, 0)])
        choices = jnp.eye(len(columns), task.action_size, size)
        actions = jax.lax.stop_gradient(self.compute_actions(output))
        alternatives = jnp.where(is_replaced[:, None], choices[:, None], actions[None])
        values = jax.vmap(value_fn)(alternatives).T

        scores = self._compute_scores(output).mean(axis=1)
        normalizers = jax.nn.logsumexp(features.group_label_scores(task, scores), axis=2)
        probabilities = jnp.exp(scores[:, size:] - normalizers[:, columns])
        return ((probabilities - jax.lax.stop_gradient(probabilities)) * values).sum(axis=1)

    def compute_cloning_loss(self, output: jax.Array, actions: jax.Array) -> jax.Array:
        """Computes the behavior cloning loss, averaged over the actors and the action's columns.

        Args:
            output: The actor's output, shape (batch, actors, outputs).
            actions: The logged actions, shape (batch,) or (batch, `task.action_size`).

        Returns:
            Each row's loss, shape (batch,).
        """
        task, size = self.task, self.task.continuous_size
        is_gaussian = self.learn_noise and size > 0

        def compute_loss(scores: jax.Array, log_std: jax.Array, action: jax.Array) -> jax.Array:
            if is_gaussian:
                loss = losses.gaussian(scores[:size], losses.bound_log_std(log_std), action[:size])
            else:
                loss = losses.squared_error(scores[:size], action[:size])
            if task.one_hot_ranges:  # The padding is -inf, and must be finite to multiply by 0.
                logits = jnp.maximum(features.group_label_scores(task, scores), MASKED_SCORE)
                labels = jnp.maximum(features.group_label_scores(task, action), 0)
                loss += jax.vmap(losses.cross_entropy)(logits, labels).sum()
            return loss * (losses.LIKELIHOOD_SCALE if is_gaussian else 1) / len(task.action_levels)

        actions = jax.nn.one_hot(actions, task.action_size) if task.discrete else actions
        loss_fn = jax.vmap(jax.vmap(compute_loss, in_axes=(0, 0, None)))
        log_std = output[..., task.action_size : self._member_output_size]
        loss = loss_fn(self._compute_scores(output), log_std, actions).mean(axis=1)
        if not self._has_mixture:
            return loss
        mixture_loss = jax.vmap(losses.gaussian_mixture)(
            *self._get_mixture(output), actions[:, :size]
        )
        return loss + losses.LIKELIHOOD_SCALE * mixture_loss / len(task.action_levels)

    def split_batch(self, batch: specs.Batch, key: jax.Array) -> tuple[specs.Batch, specs.Batch]:
        """Derives the critics' uniform batch and the actor's batch, which `favour_best` weights.

        Args:
            batch: The transitions sampled for the policy phase.
            key: A PRNG key.

        Returns:
            The two batches, each of `batch_size` rows.
        """
        if not self.is_enabled("favour_best"):
            return batch, batch
        # Systematic resampling, which repeats a transition no more often than its weight requires.
        cumulative = jnp.cumsum(jax.nn.softmax(self.favour_best * batch.episode_quality))
        quantiles = (jnp.arange(self.batch_size) + jax.random.uniform(key)) / self.batch_size
        indices = jnp.sum(cumulative[None, :-1] < quantiles[:, None], axis=1)
        # Each host's rows are contiguous, so a stride takes rows from every host.
        uniform_batch = jax.tree.map(lambda x: x[::_OVERSAMPLING], batch)
        return uniform_batch, jax.tree.map(lambda x: x[indices], batch)

    @property
    def _has_mixture(self) -> bool:
        return self.mixture_components > 1 and self.task.continuous_size > 0

    @property
    def _member_output_size(self) -> int:
        return self.task.action_size + (self.task.continuous_size if self.learn_noise else 0)

    def _create_actor(
        self, use_bfloat16: bool = False
    ) -> networks.EnsembleModule | EnsembleWithMixture:
        def create_network(hidden: tuple[int, ...], output_size: int) -> networks.Network:
            options: dict[str, Any] = {"dropout": self.dropout, "use_bfloat16": use_bfloat16}
            return self.create_network(
                networks.MLP(hidden, output_size, self.activation, **options)
            )

        member = create_network(self.actor_hidden, self._member_output_size)
        ensemble = networks.EnsembleModule(member, self.actors)
        if not self._has_mixture:
            return ensemble
        hidden = tuple(min(width, _MAX_MIXTURE_WIDTH) for width in self.actor_hidden)
        size = GaussianMixture.count_outputs(self.mixture_components, self.task.continuous_size)
        return EnsembleWithMixture(ensemble, create_network(hidden, size))

    def _get_mixture(self, output: jax.Array) -> GaussianMixture:
        output = jax.lax.index_in_dim(output, 0, axis=1, keepdims=False)
        output = jax.lax.slice_in_dim(output, self._member_output_size, None, axis=1)
        return GaussianMixture.from_output(output, self.mixture_components)

    def _replace_with_modes(
        self, output: jax.Array, scores: jax.Array, key: jax.Array | None = None
    ) -> jax.Array:
        """Takes the mixture's mode, or its sample, in the rows of `scores` that are multimodal."""
        if not self._has_mixture:
            return scores
        mixture = self._get_mixture(output)
        modes = mixture.select_mode() if key is None else mixture.sample_actions(key)
        means, logits = jnp.split(scores, [self.task.continuous_size], axis=1)
        values = jnp.where(jnp.expand_dims(mixture.is_multimodal(), 1), modes, means)
        return jnp.concatenate([values, logits], axis=1) if self.task.mixed else values

    def _compute_scores(self, output: jax.Array) -> jax.Array:
        """Returns each actor's continuous actions after tanh, followed by its logits."""
        size = self.task.continuous_size
        means = jnp.tanh(jax.lax.slice_in_dim(output, 0, size, axis=2))
        logits = jax.lax.slice_in_dim(output, size, self.task.action_size, axis=2)
        return jnp.concatenate([part for part in (means, logits) if part.shape[2]], axis=2)
