"""A TSRL run's T-symmetric dynamics model (TDM), with inputs and outputs in the dataset's units."""

import dataclasses
import functools
from typing import Any

import jax
import numpy as np

from rem_tsrl import errors, losses
from rem_tsrl.data import columns, features


@dataclasses.dataclass(frozen=True)
class PolicyTdm:
    """The value of `policy.tdm`.

    Observations, actions and memories are batches as `Policy` takes them. Returned observations
    are float32 matrices of the dataset's columns, in which a category is its label's index. The
    latent `z_s` has `task.input_size` entries, and the latent `z_a` has `task.action_size`.

    Attributes:
        policy: The policy that converts the inputs and outputs.
        model: The model in normalized units.
    """

    policy: Any = dataclasses.field(repr=False)
    model: Any = dataclasses.field(repr=False)

    def encode(self, observations: Any, actions: Any, memory: Any = None) -> tuple[Any, Any]:
        """Applies the encoder φ.

        Args:
            observations: A batch of observations.
            actions: One action for each observation.
            memory: The memory that `policy.step` would get, if the policy has one.

        Returns:
            The latents `z_s`, (batch, input_size), and `z_a`, (batch, action_size).
        """
        inputs = self.policy.encode_inputs(observations, actions, memory)
        return _call_model(self.model.encode, *inputs)

    def decode(self, z_s: np.ndarray, z_a: np.ndarray) -> tuple[np.ndarray, Any]:
        """Applies the decoders ψ_s and ψ_a.

        Args:
            z_s: State latents, (batch, input_size).
            z_a: Action latents, (batch, action_size).

        Returns:
            The observations, (batch, columns), and the actions as `policy.act` returns them.
        """
        policy, (z_s, z_a) = self.policy, self._validate_latents(z_s, z_a)
        decode_action = functools.partial(features.decode_action, policy.task, policy.normalizer)
        actions = np.asarray(jax.vmap(decode_action)(_call_model(self.model.decode_action, z_a)))
        states = _call_model(self.model.decode_state, z_s, 0.0)
        return self._denormalize_states(states), policy.format_actions(actions)

    def forward(self, z_s: np.ndarray, z_a: np.ndarray) -> np.ndarray:
        """Returns f(z_s, z_a), the latent change to the next step, (batch, input_size).

        Args:
            z_s: State latents of the current step, (batch, input_size).
            z_a: Action latents, (batch, action_size).
        """
        return _call_model(self.model.forward, *self._validate_latents(z_s, z_a))

    def reverse(self, z_s: np.ndarray, z_a: np.ndarray) -> np.ndarray:
        """Returns g(z_s, z_a), the latent change to the previous step, (batch, input_size).

        Args:
            z_s: Latents of the state that the action led to, (batch, input_size).
            z_a: Action latents, (batch, action_size).
        """
        return _call_model(self.model.reverse, *self._validate_latents(z_s, z_a))

    def predict_next_observation(
        self, observations: Any, actions: Any, memory: Any = None
    ) -> np.ndarray:
        """Adds the decoded latent change to each observation.

        Args:
            observations: A batch of observations.
            actions: One action for each observation.
            memory: The memory that `policy.step` would get, if the policy has one.

        Returns:
            The next observations, (batch, columns). An unused column holds its dataset mean.
        """
        states, actions = self.policy.encode_inputs(observations, actions, memory)
        latent_change = self.forward(*_call_model(self.model.encode, states, actions))
        change = _call_model(self.model.decode_state, latent_change, 1.0)
        return self._denormalize_states(states + change)

    def compute_t_symmetry(self, observations: Any, actions: Any, memory: Any = None) -> np.ndarray:
        """Returns the T-symmetry loss ‖f(z_s, z_a) + g(z_s + f(z_s, z_a), z_a)‖², (batch,).

        Args:
            observations: A batch of observations.
            actions: One action for each observation.
            memory: The memory that `policy.step` would get, if the policy has one.
        """
        compute_losses = jax.vmap(functools.partial(losses.t_symmetry, self.model))
        return _call_model(compute_losses, *self.encode(observations, actions, memory))

    def _validate_latents(self, z_s: Any, z_a: Any) -> tuple[np.ndarray, np.ndarray]:
        task, z_s, z_a = self.policy.task, np.asarray(z_s, np.float32), np.asarray(z_a, np.float32)
        batch_shape = z_s.shape[:1]
        if (z_s.shape, z_a.shape) != (
            (*batch_shape, task.input_size),
            (*batch_shape, task.action_size),
        ):
            raise errors.InputError(
                f"z_s and z_a must have shapes (batch, {task.input_size}) and "
                f"(batch, {task.action_size}), not {z_s.shape} and {z_a.shape}."
            )
        return z_s, z_a

    def _denormalize_states(self, states: np.ndarray) -> np.ndarray:
        task, normalizer = self.policy.task, self.policy.normalizer
        observations = np.tile(normalizer.observation_mean[0], (len(states), 1))
        for column in columns.list_observation_columns(task, normalizer):
            observations[:, task.state_columns[column.entries[0]]] = column.denormalize(states)
        return observations


def _call_model(method: Any, *inputs: Any) -> Any:
    """Calls `method` in full float32 precision, and returns its results as NumPy arrays."""
    with jax.default_matmul_precision("highest"):
        return jax.tree.map(np.array, method(*inputs))
