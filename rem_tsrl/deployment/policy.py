"""A trained agent as a function of observations in the dataset's own units."""

import dataclasses
import functools
import math
import warnings
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from rem_tsrl import agents, errors, losses, specs
from rem_tsrl.data import columns, features, parts
from rem_tsrl.data.normalizer import Normalizer
from rem_tsrl.deployment import guards, packing
from rem_tsrl.deployment import memory as memories
from rem_tsrl.deployment.monitor import TESTS, Monitor
from rem_tsrl.deployment.step import (
    compile_function,
    compute_step,
    encode_observations,
    get_guarded_task,
)
from rem_tsrl.deployment.tdm import PolicyTdm
from rem_tsrl.model_based import controller_report

# Larger batches are split into chunks, which bounds the device memory that a call needs.
_MAX_CHUNK_ELEMENTS = 1 << 21
_MAX_CHUNK_ROWS = 4096
_OUTSIDE_DATA_MESSAGE = (
    "A reading that the policy needs is missing or far outside the dataset's range, or `memory`, "
    "`last_actions` or `action_mask` is invalid. `policy.in_data` says in which rows. Fall back to "
    "another controller there."
)
_ALARM_MESSAGE = (
    "The plant no longer behaves as modelled, or a sensor is stuck. `policy.list_alarms` says in "
    "which rows and columns. Fall back to another controller there, until `policy.reset_monitor`."
)


@dataclasses.dataclass(frozen=True)
class Policy:
    """A trained agent with its normalization, guards and monitor.

    Methods take a batch in the layout and units of the training dataset: an array, a dict of
    arrays or a DataFrame. A policy with a history also needs the `memory` of `start` and `step`.

    Attributes:
        agent: The agent.
        state: The agent's trained state for one seed.
        normalizer: The mapping between the dataset's units and the agent's.
        monitor: The tests of the readings against the model that evaluated the policy, if any.
            They run in `step` and `in_data`, and never change an action.
    """

    agent: agents.Agent
    state: agents.State = dataclasses.field(repr=False)
    normalizer: Normalizer = dataclasses.field(repr=False)
    monitor: Monitor | None = dataclasses.field(default=None, repr=False)

    @property
    def task(self) -> specs.Task:
        """The description of the policy's observations and actions."""
        return self.agent.task

    @functools.cached_property
    def weights(self) -> tuple[agents.State, Normalizer]:
        """The state and the normalizer on the default device, as `compute_step` takes them."""
        return jax.device_put((self.state, self.normalizer))

    @functools.cached_property
    def unused(self) -> list[str]:
        """The names of the observation columns that have no effect. A DataFrame may lack them."""
        return guards.list_unused_columns(get_guarded_task(self.agent), self.normalizer)

    @property
    def set_points(self) -> dict[str, float]:
        """The values that the policy substitutes for set-point readings, by column name."""
        agent: Any = self.agent
        if not (indices := getattr(agent, "set_point_indices", ())):
            return {}
        values = np.asarray(agent.compute_set_points(self.state))
        return {
            column.name: float(column.denormalize(values))
            for column in columns.list_observation_columns(self.task, self.normalizer)
            if column.entries[0] in indices
        }

    @property
    def controller(self) -> dict[str, Any] | None:
        """A retuned linear controller's old and new gains and its margins, or else None."""
        return controller_report.describe_controller(self)

    @property
    def tdm(self) -> PolicyTdm:
        """A TSRL run's T-symmetric dynamics model, in the dataset's units."""
        bind_tdm = self._get_agent_attribute("bind_tdm", "a T-symmetric dynamics model")
        return PolicyTdm(self, bind_tdm(self.weights[0]))

    def act(
        self, observations: Any, key: jax.Array | None = None, *, action_mask: Any = None
    ) -> Any:
        """Computes the actions of a policy that has no history. No monitor runs.

        Args:
            observations: A batch of observations. Every used reading must be finite.
            key: A PRNG key with which to sample around the greedy actions.
            action_mask: True for each label that may be chosen, (batch, labels), with the labels of
                all discrete action columns side by side. Each column needs an allowed label.

        Returns:
            A batch of actions in the dataset's layout, labels and bounds.
        """
        stored, memory = self._pack_inputs(observations, None)
        mask = packing.pack_action_mask(self.task, action_mask, len(stored), lenient=False)
        actions, *_ = self._map_chunks(compute_step, stored, memory, key=key, action_mask=mask)
        return self.format_actions(actions, observations)

    def start(self, episodes: int) -> np.ndarray:
        """Returns the initial memory, a float32 array of zeros, (episodes, memory_size).

        Args:
            episodes: The number of episodes that run in parallel.
        """
        size = memories.get_memory_size(self.task)
        if self.monitor:
            size = self.monitor.state_size + (size or len(self.task.action_levels))
        return np.zeros((episodes, size), np.float32)

    def step(
        self,
        observations: Any,
        memory: Any,
        last_actions: Any = None,
        key: jax.Array | None = None,
        *,
        action_mask: Any = None,
    ) -> tuple[Any, np.ndarray]:
        """Advances each episode by one step.

        An invalid reading, memory, mask or applied action must not stop a control loop, so it
        causes an `OutsideLogWarning` and a guarded command, not an error. So does an alarm.

        Args:
            observations: One observation for each episode.
            memory: The result of `start` or of the previous step, (batch, memory_size).
            last_actions: The actions applied at the previous step, if not the policy's own.
            key: A PRNG key with which to sample around the greedy actions.
            action_mask: As for `act`. One that allows no label of a column is invalid.

        Returns:
            The actions as `act` returns them, and the next memory, (batch, memory_size).
        """
        if memory is None:
            observations, memory = self._split_frame_stacks(observations)
        stored = self._pack_observations(observations, lenient=True)
        memory = self._pack_memory(memory, len(stored), last_actions)
        mask = packing.pack_action_mask(self.task, action_mask, len(stored), lenient=True)
        actions, memory, in_data = self.run_step(stored, memory, key, mask)
        if not in_data.all():
            message = _ALARM_MESSAGE if self._find_alarms(memory).any() else _OUTSIDE_DATA_MESSAGE
            warnings.warn(message, errors.OutsideLogWarning, stacklevel=2)
        return self.format_actions(actions, observations), memory

    def in_data(
        self,
        observations: Any,
        memory: Any = None,
        last_actions: Any = None,
        *,
        action_mask: Any = None,
    ) -> np.ndarray:
        """Checks that a step's inputs are valid and near the dataset, and that no alarm holds.

        Args:
            observations: A batch of observations.
            memory: The memory that `step` is about to get, (batch, memory_size). Without it, only
                the readings' ranges are checked.
            last_actions: The `last_actions` that `step` is about to get.
            action_mask: The `action_mask` that `step` is about to get.

        Returns:
            A bool array, (batch,). Where it is false, fall back to another controller.
        """
        stored = self._pack_observations(observations, lenient=True)
        memory = self._pack_memory(memory, len(stored), last_actions)
        mask = packing.pack_action_mask(self.task, action_mask, len(stored), lenient=True)
        if self.monitor or mask is not None:  # This shares its compiled program with `step`.
            return self.run_step(stored, memory, None, mask)[2]
        return self._map_chunks(_compute_in_data, stored, memory)

    def list_alarms(self, memory: Any) -> list[dict[str, str]]:
        """Lists why the monitor keeps `in_data` false.

        Args:
            memory: The memory that `step` returned, (batch, memory_size).

        Returns:
            For each episode, the test that raised an alarm by column name: `prediction_error`,
            `gain_high`, `gain_low` or `stuck`. The dict is empty if no alarm holds.
        """
        names = specs.get_column_names(self.task.vectors)
        return [
            {names[self.task.state_columns[entry]]: TESTS[test] for test, entry in np.argwhere(row)}
            for row in self._find_alarms(self._pack_memory(memory, len(memory), None))
        ]

    def reset_monitor(self, memory: Any, episodes: Any = slice(None)) -> np.ndarray:
        """Returns the memory, (batch, memory_size), without alarms but with the policy's history.

        Args:
            memory: The memory, (batch, memory_size).
            episodes: The rows to reset, as indices or a mask. The default is all of them.
        """
        memory = self._pack_memory(memory, len(memory), None).copy()
        memory[episodes, : self.monitor.state_size if self.monitor else 0] = 0
        return memory

    def q_values(self, observations: Any, memory: Any = None, *, actions: Any = None) -> np.ndarray:
        """Computes Q-values in the dataset's reward units, as the mean over the ensemble.

        Args:
            observations: A batch of observations.
            memory: The memory that `step` would get, (batch, memory_size), if the policy has one.
            actions: One action for each observation. For continuous actions, the default is the
                policy's own.

        Returns:
            The values, (batch,). For discrete actions without `actions`, those of every action,
            (batch, action_count). A discrete action that the dataset lacks has the value -inf.
        """
        return self._compute_q_statistic(_compute_q_mean, observations, memory, actions)

    def uncertainty(
        self, observations: Any, memory: Any = None, *, actions: Any = None
    ) -> np.ndarray:
        """Computes the standard deviation of the ensemble's Q-values, in the reward's units.

        Args:
            observations: A batch of observations.
            memory: As for `q_values`.
            actions: As for `q_values`.

        Returns:
            An array with the shape of the result of `q_values`.
        """
        self._get_agent_attribute("beta", "an ensemble")
        return self._compute_q_statistic(_compute_q_std, observations, memory, actions)

    def ood_score(self, observations: Any, actions: Any, memory: Any = None) -> np.ndarray:
        """Scores how far each observation and action is out of the dataset's distribution.

        Args:
            observations: A batch of observations.
            actions: One action for each observation.
            memory: As for `q_values`.

        Returns:
            The T-symmetry loss or the ensemble's standard deviation, (batch,).
        """
        self._get_agent_attribute("ood_score", "a dynamics model or an ensemble")
        stored, memory = self._pack_inputs(observations, memory)
        actions = self._pack_actions(actions, len(stored))
        return self._map_chunks(_compute_ood_score, stored, memory, actions)

    def encode_inputs(self, observations: Any, actions: Any = None, memory: Any = None) -> Any:
        """Converts observations and actions to the normalized form that the agent takes.

        Args:
            observations: A batch of observations.
            actions: One action for each observation, or None.
            memory: As for `q_values`.

        Returns:
            The guarded observations with their history, and the actions or None. Both are as
            `specs.Batch` describes them.
        """
        stored, memory = self._pack_inputs(observations, memory)
        actions = None if actions is None else self._pack_actions(actions, len(stored))
        return self._map_chunks(_encode_inputs, stored, memory, actions)

    def step_unchecked(self, stored: Any, memory: Any, key: jax.Array | None = None) -> Any:
        """Runs `step` with its guards, but without validating or converting the inputs.

        Args:
            stored: A batch of observations in the form that episodes store.
            memory: The memory, (batch, memory_size).
            key: A PRNG key with which to sample around the greedy actions.

        Returns:
            The actions in stored form, and the next memory, (batch, memory_size).
        """
        return self.run_step(stored, memory, key)[:2]

    def run_step(
        self, stored: Any, memory: Any, key: jax.Array | None = None, action_mask: Any = None
    ) -> Any:
        """Returns the results of `step_unchecked`, followed by `in_data`, (batch,).

        Args:
            stored: A batch of observations in the form that episodes store.
            memory: The memory, (batch, memory_size).
            key: A PRNG key with which to sample around the greedy actions.
            action_mask: A bool array as `act` takes it, or None.
        """
        function = functools.partial(compute_step, monitor=self._device_monitor)
        return self._map_chunks(function, stored, memory, key=key, action_mask=action_mask)

    def replace_last_actions(self, memory: np.ndarray, stored_actions: np.ndarray) -> np.ndarray:
        """Returns `memory` with other actions as its most recent ones, in the same shape.

        Args:
            memory: The memory, (batch, memory_size).
            stored_actions: The applied actions in stored form, (batch,) or (batch, columns).
        """
        return memories.replace_last_actions(self.task, memory, stored_actions)

    def format_actions(self, stored_actions: np.ndarray, observations: Any = None) -> Any:
        """Returns actions in the dataset's layout and labels: an array, a dict or a DataFrame.

        Args:
            stored_actions: Actions in stored form, (batch,) or (batch, action_columns).
            observations: The caller's input. If it is a DataFrame, mixed actions become one too.
        """
        task = self.task
        if task.dict_actions:
            return dict(parts.unpack_actions(task, stored_actions))
        if hasattr(observations, "columns") and task.actions[0].name and task.mixed:
            index = {"index": observations.index} if hasattr(observations, "index") else {}
            return type(observations)(dict(parts.unpack_actions(task, stored_actions)), **index)
        return parts.decode_stored_actions(task, stored_actions)

    @functools.cached_property
    def _unused_mask(self) -> np.ndarray:
        return np.isin(specs.get_column_names(self.task.vectors), self.unused)

    @functools.cached_property
    def _device_monitor(self) -> Monitor | None:
        return jax.device_put(self.monitor)

    def _find_alarms(self, memory: np.ndarray) -> np.ndarray:
        """Returns a mask, (batch, tests, state_size), which has no tests without a monitor."""
        shape = self.monitor.state_shapes[0] if self.monitor else (0, 0)
        return memory[:, : math.prod(shape)].reshape(len(memory), *shape) == 1

    def _get_agent_attribute(self, name: str, description: str) -> Any:
        if not hasattr(self.agent, name):
            agent_name = type(self.agent).__name__
            raise errors.InputError(f"This needs {description}, and {agent_name} has none.")
        return getattr(self.agent, name)

    def _compute_q_statistic(
        self, statistic: Callable[..., Any], observations: Any, memory: Any, actions: Any
    ) -> np.ndarray:
        self._get_agent_attribute("q_values", "a Q-function")
        stored, memory = self._pack_inputs(observations, memory)
        if actions is not None:
            actions = self._pack_actions(actions, len(stored))
        elif not self.task.discrete:
            actions, *_ = self._map_chunks(compute_step, stored, memory)
        values = self._map_chunks(statistic, stored, memory, actions)
        if self.task.discrete and actions is not None:
            return values[np.arange(len(values)), actions]
        return values

    def _pack_inputs(self, observations: Any, memory: Any) -> Any:
        """Returns finite observations in stored form, and a float32 memory for them."""
        if memory is None:
            observations, memory = self._split_frame_stacks(observations)
        stored = self._pack_observations(observations, lenient=False)
        return stored, self._pack_memory(memory, len(stored), None)

    def _split_frame_stacks(self, observations: Any) -> Any:
        """Returns the observations and memory of a call without one, if the policy allows that."""
        task = self.task
        if not task.memory_length:
            return observations, None
        stack_shape = (*task.field_shapes[0][:2], task.history)
        if not task.stacked or np.shape(observations)[1:] != stack_shape:
            raise errors.InputError(
                f"This policy remembers {task.memory_length + 1} steps. Begin with `memory = "
                "policy.start(n)`, and call `actions, memory = policy.step(observations, memory)`."
            )
        stacks = np.asarray(observations)
        return stacks[..., -1], memories.convert_frame_stacks(task, stacks)

    def _pack_memory(self, memory: Any, row_count: int, last_actions: Any) -> np.ndarray:
        """Checks the shape of `memory` and writes `last_actions` to it. Guards check its values."""
        shape = row_count, self.start(0).shape[1]
        with np.errstate(over="ignore"):
            memory = self.start(row_count) if memory is None else np.asarray(memory, np.float32)
        if memory.shape != shape:
            raise errors.InputError(
                f"memory must have shape {shape}, as `policy.start` gives, not {memory.shape}."
            )
        if last_actions is None:
            return memory
        actions = self._pack_actions(last_actions, row_count, lenient=True)
        return self.replace_last_actions(memory, actions)

    def _pack_observations(self, values: Any, *, lenient: bool) -> np.ndarray:
        """Converts observations to stored form. With `lenient`, invalid readings become NaN."""
        stored = packing.pack_observations(self.task, values, self.unused, lenient=lenient)
        scales = self.normalizer.observation_scale
        for field, scale in zip(parts.split_fields(stored), scales, strict=True):
            is_image = field.ndim > 2
            if not lenient:
                used = field if is_image else np.where(self._unused_mask, 0, field)
                _check_finite(used, "observations")
            if is_image and field.dtype.kind == "f":
                peak = field.max(initial=0, where=np.isfinite(field))
                if peak * scale > guards.MAX_PIXEL_RATIO:
                    raise errors.InputError(
                        f"The dataset's images reached {1 / scale:g}, but these reach {peak:g}."
                    )
        return stored

    def _pack_actions(self, values: Any, row_count: int, *, lenient: bool = False) -> np.ndarray:
        """Converts actions to stored form. With `lenient`, invalid ones become NaN."""
        stored = packing.pack_actions(self.task, values, lenient=lenient)
        if len(stored) != row_count:
            raise errors.InputError(f"Got {row_count} observations and {len(stored)} actions.")
        if lenient:
            return stored
        _check_finite(stored, "actions")
        return stored.reshape(-1).astype(np.int32) if self.task.discrete else stored

    def _map_chunks(
        self, function: Any, stored: Any, *arrays: Any, key: Any = None, **named_arrays: Any
    ) -> Any:
        """Calls `function(agent, state, normalizer, fields, *arrays)` on chunks of the batch.

        Each array is None or has a row for each observation. Any `key` follows `arrays`.
        """
        row_elements = self.task.history * sum(map(math.prod, self.task.field_shapes))
        max_rows = min(_MAX_CHUNK_ROWS, max(_MAX_CHUNK_ELEMENTS // row_elements, 1))
        # Padding to a power of two keeps the number of compilations small.
        size = min(max_rows, 1 << max(len(stored) - 1, 0).bit_length())
        results = []
        for start in range(0, max(len(stored), 1), size):
            rows, *inputs = (_take_chunk(array, start, size) for array in (stored, *arrays))
            inputs += [] if key is None else [jax.random.fold_in(key, start)]
            keywords = {name: _take_chunk(a, start, size) for name, a in named_arrays.items()}
            fields = parts.split_fields(rows)
            results.append(function(self.agent, *self.weights, fields, *inputs, **keywords))
        return jax.tree.map(
            lambda *chunks: np.concatenate(list(map(np.asarray, chunks)))[: len(stored)], *results
        )


def _check_finite(values: np.ndarray, name: str) -> None:
    if values.dtype.kind == "f" and not np.isfinite(values).all():
        index = np.argwhere(~np.isfinite(values))[0].tolist()
        raise errors.InputError(f"{name} are not finite at {index}, or are too large for float32.")


def _take_chunk(array: Any, start: int, size: int) -> Any:
    """Returns `size` rows of `array` from `start`, padded with zeros, or None for None."""
    chunk = None if array is None else array[start : start + size]
    if chunk is None or len(chunk) == size:
        return chunk
    return np.concatenate([chunk, np.zeros((size - len(chunk), *chunk.shape[1:]), chunk.dtype)])


@compile_function
def _compute_in_data(agent: Any, state: Any, normalizer: Normalizer, *inputs: Any) -> Any:
    return encode_observations(agent, normalizer, *inputs)[0].in_data


@compile_function
def _encode_inputs(
    agent: Any, state: Any, normalizer: Normalizer, fields: Any, memory: Any, actions: Any
) -> Any:
    if actions is not None and not agent.task.discrete:
        encode_action = functools.partial(
            features.encode_action, agent.task, normalizer, clip=False
        )
        actions = jax.vmap(encode_action)(actions)
    return encode_observations(agent, normalizer, fields, memory)[1], actions


@compile_function
def _compute_ood_score(agent: Any, state: Any, *inputs: Any) -> Any:
    return agent.ood_score(state, *_encode_inputs(agent, state, *inputs))


def _compute_member_q_values(agent: Any, state: Any, *inputs: Any) -> Any:
    """Returns normalized values: (batch, members), or (batch, members, actions) if discrete."""
    observations, actions = _encode_inputs(agent, state, *inputs)
    return agent.q_values(state, observations, *([] if agent.task.discrete else [actions]))


@compile_function
def _compute_q_mean(agent: Any, state: Any, normalizer: Normalizer, *inputs: Any) -> Any:
    values = _compute_member_q_values(agent, state, normalizer, *inputs).mean(axis=1)
    if agent.task.discrete:
        values = values.at[:, np.array(agent.task.never_taken, int)].set(-np.inf)
    return values / normalizer.reward_scale


@compile_function
def _compute_q_std(agent: Any, state: Any, normalizer: Normalizer, *inputs: Any) -> Any:
    values = _compute_member_q_values(agent, state, normalizer, *inputs)
    return losses.uncertainty(values.swapaxes(0, 1)) / normalizer.reward_scale
