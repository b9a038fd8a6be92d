"""A fitted dynamics ensemble as a simulator in the dataset's own units."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from rem_tsrl import errors, specs
from rem_tsrl.data import columns, features, parts
from rem_tsrl.data.normalizer import Normalizer
from rem_tsrl.deployment import guards, packing
from rem_tsrl.dynamics import Ensemble, History, Transitions, rollouts


@dataclasses.dataclass(frozen=True)
class PlantModel:
    """The dynamics model of a run.

    Attributes:
        ensemble: The fitted ensemble.
        normalizer: The mapping between the dataset's units and the ensemble's.
    """

    ensemble: Ensemble = dataclasses.field(repr=False)
    normalizer: Normalizer = dataclasses.field(repr=False)

    @property
    def task(self) -> specs.Task:
        """The description of the model's observations and actions, with its history."""
        return self.ensemble.model.task

    @property
    def outputs(self) -> list[str]:
        """The names of the observation columns that the model predicts."""
        return [column.name for column in self._output_columns.values()]

    @property
    def unused(self) -> list[str]:
        """The names of the observation columns that have no effect. A DataFrame may lack them."""
        return guards.list_unused_columns(self.task, self.normalizer)

    def simulate(
        self, observations: Any, actions: Any, *, warm_up: int = 1, member: int | None = None
    ) -> Any:
        """Predicts the plant's response to a sequence of actions, without noise.

        Row t of both inputs is step t. Before step 0, the plant is taken to have been at rest with
        the first observation and the first action.

        Args:
            observations: The observations from step 0, (rows, columns), as an array, a dict or a
                DataFrame. Later rows than `warm_up` supply only the columns that are not among the
                `outputs`, such as disturbances. Those keep their values after the last row.
            actions: The action of each step, (steps, action_columns), in the dataset's layout.
            warm_up: The number of leading observations that are taken as measured.
            member: The index of one member of the ensemble. The default is the mean of all.

        Returns:
            The observation that follows each action, (steps, columns), in the layout of
            `observations`. The first `warm_up` - 1 rows are the measured ones.
        """
        stored, stored_actions = self._pack_inputs(observations, actions, warm_up)
        if member is not None and member not in range(count := self.ensemble.member_count):
            raise errors.InputError(f"member must be from 0 to {count - 1}, not {member!r}.")
        is_output = np.isin(np.arange(stored.shape[1]), list(self._output_columns))
        is_needed = ~np.isin(specs.get_column_names(self.task.vectors), self.unused)
        is_needed = is_needed[None] & ~((np.arange(len(stored)) >= warm_up)[:, None] & is_output)
        _check_finite(np.where(is_needed, stored, 0), "observations", self.task.vectors)
        _check_finite(stored_actions, "actions", self.task.actions)
        inputs = np.where(is_needed, stored, self.normalizer.observation_mean[0][None])
        states = np.asarray(
            _simulate_states(self.ensemble, self.normalizer, inputs, stored_actions, warm_up)
        )
        states = states.mean(axis=0) if member is None else states[member]
        for index, column in self._output_columns.items():
            stored[warm_up:, index] = column.denormalize(states)
        return self._format_observations(stored[1:], observations)

    @functools.cached_property
    def _output_columns(self) -> dict[int, columns.Column]:
        """The columns that all members predict, by their index in a stored observation."""
        is_predicted = np.min(self.ensemble.scope.endogenous, axis=0) > 0
        return {
            self.task.state_columns[column.entries[0]]: column
            for column in columns.list_observation_columns(self.task, self.normalizer)
            if is_predicted[column.entries].any()
        }

    def _pack_inputs(self, observations: Any, actions: Any, warm_up: int) -> tuple[Any, Any]:
        """Returns stored observations, (steps + 1, columns), and actions, (steps, columns)."""
        stored = packing.pack_observations(self.task, observations, self.unused, lenient=True)
        actions = packing.pack_actions(self.task, actions, lenient=True)
        if not 1 <= len(stored) <= len(actions) + 1:
            raise errors.InputError(
                f"Got {len(stored)} observations for {len(actions)} actions. Give from 1 to "
                f"{len(actions) + 1}: the first is the one at which the first action is applied."
            )
        if warm_up not in range(1, (limit := min(len(stored), len(actions))) + 1):
            raise errors.InputError(
                f"warm_up must be from 1 to the number of observations and of actions, which is "
                f"{limit}, not {warm_up!r}."
            )
        return stored[np.minimum(np.arange(len(actions) + 1), len(stored) - 1)], actions

    def _format_observations(self, stored: np.ndarray, example: Any) -> Any:
        is_frame = hasattr(example, "columns") and self.task.observations[0].name
        if not (is_frame or isinstance(example, Mapping)):
            return stored
        arrays = parts.unpack_observations(self.task, stored)
        if not is_frame:
            return arrays
        return type(example)({name: arrays[name] for name in arrays if name not in self.unused})


def _check_finite(values: np.ndarray, name: str, value_parts: tuple[specs.Part, ...]) -> None:
    for row, index in np.argwhere(~np.isfinite(values))[:1]:
        column = specs.get_column_names(value_parts)[index]
        raise errors.InputError(
            f"{name}, row {row}, column {column}: the value is missing, is not finite, or is an "
            "unknown label."
        )


@functools.partial(jax.jit, static_argnums=4)
@jax.default_matmul_precision("highest")
def _simulate_states(
    ensemble: Ensemble, normalizer: Normalizer, stored: Any, actions: Any, warm_up: int
) -> jax.Array:
    """Returns the normalized states after the warm-up, (members, steps, state_size)."""
    task, scope = ensemble.model.task, ensemble.scope
    states = jax.vmap(functools.partial(features.encode_state, task, normalizer))(stored)
    encode_action = functools.partial(features.encode_action, task, normalizer, clip=False)
    actions, zeros = jax.vmap(encode_action)(actions), jnp.zeros(len(actions), bool)
    transitions = Transitions(*[zeros] * len(Transitions._fields))._replace(
        state=states[:-1], action=actions, next_state=states[1:]
    )
    past_rows = np.arange(warm_up - task.history, warm_up).clip(0)
    history = History(states[past_rows], actions[past_rows[:-1]], jnp.ones(task.history - 1))
    initial = jax.tree.map(
        lambda array: jnp.broadcast_to(array, (ensemble.member_count, 1, *array.shape)),
        rollouts.RolloutState(history, jnp.ones(())),
    )
    endogenous = jnp.broadcast_to(scope.endogenous.min(axis=0), scope.endogenous.shape)
    _, trajectory = rollouts.roll_out(
        ensemble._replace(scope=scope._replace(endogenous=endogenous)),
        transitions,
        lambda _, rows: (actions[rows][None].repeat(ensemble.member_count, 0), ()),
        np.arange(warm_up - 1, len(actions))[:, None],
        initial,
        None,
        tuple(range(-task.state_size, 0)),
    )
    return trajectory.steps[:, :, 0]
