"""The traced control step, which `Policy.step` runs and which `export` translates to ONNX."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from rem_tsrl import agents, specs
from rem_tsrl.data import features
from rem_tsrl.data.normalizer import Normalizer
from rem_tsrl.deployment import guards
from rem_tsrl.deployment import memory as memories
from rem_tsrl.deployment.monitor import Monitor, step_monitor


def compile_function(function: Callable[..., Any]) -> Any:
    """Returns a function that is compiled with full float32 precision on every device.

    Args:
        function: A function whose first argument is an agent, which becomes static.
    """
    return jax.jit(jax.default_matmul_precision("highest")(function), static_argnums=0)


def get_guarded_task(agent: agents.Agent) -> specs.Task:
    """Returns an agent's task, with the set points that it replaces marked as ignored.

    Args:
        agent: The agent.
    """
    task = agent.task
    set_point_columns = (task.state_columns[i] for i in getattr(agent, "set_point_indices", ()))
    return dataclasses.replace(task, ignored=(*task.ignored, *set_point_columns))


def encode_observations(agent: Any, normalizer: Normalizer, fields: Any, memory: Any) -> Any:
    """Returns a batch of `GuardedInputs`, and the agent's normalized observations for them.

    Args:
        agent: The agent.
        normalizer: The run's normalizer.
        fields: A batch of stored observations, as one array for each of `task.field_shapes`.
        memory: The memory, (batch, memory_size). A monitor's state in it is skipped.
    """
    history = memory[:, memory.shape[1] - memories.get_memory_size(agent.task) :]
    inputs = _map_rows(guards.guard_inputs, get_guarded_task(agent), normalizer)(fields, history)
    encode = _map_rows(memories.encode_observation, agent.task, normalizer)
    return inputs, encode(inputs.fields, inputs.memory)


@compile_function
def compute_step(
    agent: Any,
    state: Any,
    normalizer: Normalizer,
    fields: Any,
    memory: Any,
    key: Any = None,
    *,
    action_mask: Any = None,
    monitor: Monitor | None = None,
) -> Any:
    """Computes one guarded and monitored step.

    Args:
        agent: The agent, which is a static argument.
        state: The agent's state.
        normalizer: The run's normalizer.
        fields: A batch of stored observations, as one array for each of `task.field_shapes`.
        memory: The memory, (batch, memory_size).
        key: A PRNG key with which to sample actions, or None.
        action_mask: Which labels are allowed, (batch, labels of all discrete columns), or None.
        monitor: The monitor, or None. Without it, the next memory lacks a monitor's state.

    Returns:
        The actions in stored form, the next memory, (batch, memory_size), and `in_data`, (batch,).
    """
    task = agent.task
    inputs, observations = encode_observations(agent, normalizer, fields, memory)
    in_data = inputs.in_data
    if action_mask is None:
        actions = agent.act(state, observations, *([] if key is None else [key]))
    else:
        action_mask, is_mask_valid = _map_rows(guards.guard_action_mask, task)(action_mask)
        actions = agents.act_with_mask(agent, state, observations, action_mask, key)
        in_data &= is_mask_valid
    actions = _map_rows(features.decode_action, task, normalizer)(actions)
    actions = _map_rows(guards.guard_command, task, normalizer)(actions, inputs, action_mask)
    history = _map_rows(memories.append_step, task)(inputs.fields, inputs.memory, actions)
    if monitor is None:
        return actions, history, in_data
    check_plant = _map_rows(_check_plant, task, normalizer, monitor)
    monitor_state, is_normal = check_plant(memory, inputs)
    if not task.memory_length:  # The monitor still needs the applied command.
        history = actions.reshape(-1, len(task.action_levels)).astype(jnp.float32)
    return actions, jnp.hstack([monitor_state, history]), in_data & is_normal


def _check_plant(
    task: specs.Task,
    normalizer: Normalizer,
    monitor: Monitor,
    memory: Any,
    inputs: guards.GuardedInputs,
) -> tuple[Any, Any]:
    """Returns one episode's next monitor state, and whether the monitor accepts the step."""
    command = memory[-len(task.action_levels) :]
    is_command = guards.is_plausible_command(task, normalizer, command)
    monitor_state, is_normal = step_monitor(
        monitor,
        memory[: monitor.state_size],
        features.encode_action(task, normalizer, jnp.where(is_command, command, 0), clip=False),
        features.encode_state(task, normalizer, inputs.fields[0]),
        inputs.in_data & is_command,
    )
    return monitor_state, is_command & is_normal


def _map_rows(function: Callable[..., Any], *constants: Any) -> Any:
    return jax.vmap(functools.partial(function, *constants))
