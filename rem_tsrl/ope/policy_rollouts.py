"""Rollouts of any policy, and of the behavior model, in one fitted ensemble.

The host takes the steps, so the ensemble compiles once for all policies. Compiling takes longer
than a rollout does.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from rem_tsrl import specs
from rem_tsrl.data import features
from rem_tsrl.deployment.policy import Policy
from rem_tsrl.dynamics import AnalyzedDataset, Ensemble, History, behavior, rollouts
from rem_tsrl.dynamics import transitions as sequences
from rem_tsrl.dynamics.behavior import BehaviorModel
from rem_tsrl.ope.controller_rollouts import ControllerDriver
from rem_tsrl.ope.controllers import Controller


class RolloutRunner:
    """Runs rollouts along fixed rows of a dataset.

    Args:
        dataset: The dataset.
        ensemble: The members to roll out in.
        behavior_model: The behavior model.
        rows: The logged row of each step, (steps, starts).
        entries: The entries of each step to record.
    """

    def __init__(
        self,
        dataset: AnalyzedDataset,
        ensemble: Ensemble,
        behavior_model: BehaviorModel,
        rows: np.ndarray,
        entries: tuple[int, ...],
    ) -> None:
        self._dataset, self._rows, self._entries = dataset, rows, entries
        arrays = dataset.transitions, ensemble, behavior_model, dataset.excitation.directions
        self._transitions, self._ensemble, self._behavior, self._directions = jax.device_put(arrays)
        self._residuals = rollouts.tabulate_residuals(self._ensemble, self._transitions, rows)

    def run_behavior(self, noise_scale: float) -> rollouts.Trajectory:
        """Returns the trajectory of the behavior model.

        Args:
            noise_scale: 1 adds the behavior policy's noise from other rows, and 0 adds none.
        """
        task = self._dataset.task
        sample = functools.partial(_sample_behavior, task, self._behavior, self._transitions)
        return self._run(lambda *inputs: (sample(noise_scale, *inputs), ()), task.history)

    def run_policy(self, policy: Policy | Controller) -> rollouts.Trajectory:
        """Returns a policy's trajectory.

        Its `extras` are the squared deviation from the behavior model along each direction of the
        excitation, and the smallest probability of its discrete actions under that model.

        Args:
            policy: The policy.
        """
        if isinstance(policy, Controller):
            return self._run_controller(policy)
        task, agent = self._dataset.task, policy.agent
        rates = np.array(self._dataset.normalizer.normalize_action_rates(), np.float32)
        state, rates = jax.device_put((policy.state, rates))

        def act(histories: History, _: Any) -> Any:
            actions = compute_limited_actions(task, agent, state, rates, histories)
            return actions, self._compare_with_behavior(histories, actions)

        return self._run(act, max(task.history, agent.task.memory_length + 1))

    def _run_controller(self, controller: Controller) -> rollouts.Trajectory:
        """Also counts a step as out of range if its action is, as no guard bounds a controller."""
        task, driver = self._dataset.task, ControllerDriver(controller, self._dataset)

        def act(histories: History, rows: Any) -> Any:
            actions = driver.act(histories, rows)
            excess = np.abs(actions).max(axis=-1) - 1
            return actions, (self._compare_with_behavior(histories, actions), excess)

        trajectory = self._run(act, task.history)
        comparison, excess = trajectory.extras
        # Only a clamped state means that a rollout has diverged.
        excess = excess.clip(max=np.nextafter(np.float32(rollouts.MAX_DISTANCE), np.float32(0)))
        distance = np.maximum(trajectory.distance, excess)
        return trajectory._replace(distance=distance, extras=comparison)

    def _compare_with_behavior(self, histories: History, actions: Any) -> Any:
        task = self._dataset.task
        return _compare_actions(task, self._behavior, self._directions, histories, actions)

    def _run(self, act: rollouts.Act, history_length: int) -> rollouts.Trajectory:
        ensemble, transitions, rows = self._ensemble, self._transitions, self._rows
        state = rollouts.start_rollouts(transitions, rows[0], ensemble.member_count, history_length)
        arguments = rows, state, self._residuals, self._entries, rollouts.scan_on_host
        return rollouts.roll_out(ensemble, transitions, act, *arguments)[1]


def compute_actions(
    policy: Policy | Controller, dataset: AnalyzedDataset, rows: Any = None
) -> np.ndarray:
    """Returns a policy's encoded actions at logged states, (rows, action_size).

    Args:
        policy: The policy.
        dataset: The dataset.
        rows: Row indices. By default all rows.
    """
    rows = np.arange(dataset.transitions.row_count) if rows is None else rows
    if isinstance(policy, Controller):
        return ControllerDriver(policy, dataset).compute_logged_actions(rows)
    histories = sequences.gather_histories(dataset.transitions, rows, policy.task.history)
    return np.asarray(choose_actions(dataset.task, policy.agent, policy.state, histories))


def encode_observations(task: specs.Task, agent: Any, histories: History) -> jax.Array:
    """Returns the vectors that an agent sees, (batch, input_size), without the columns it ignores.

    Args:
        task: The dataset's task.
        agent: The agent.
        histories: A batch of histories.
    """
    entries = np.flatnonzero(np.isin(task.state_columns, agent.task.state_columns))
    histories = histories._replace(states=histories.states[..., entries])
    return jax.vmap(lambda history: history.encode(agent.task.history))(histories)


@functools.partial(jax.jit, static_argnums=(0, 1))
def choose_actions(task: specs.Task, agent: Any, state: Any, histories: History) -> jax.Array:
    """Returns an agent's encoded actions, (batch, action_size).

    Args:
        task: The dataset's task.
        agent: The agent.
        state: Its state.
        histories: A batch of histories.
    """
    actions = agent.act(state, encode_observations(task, agent, histories))
    if task.discrete:
        return jax.nn.one_hot(actions, task.action_size)
    return jnp.clip(features.discretize_scores(task, actions), -1, 1)


# From here on, histories and actions have (members, starts) in front.


@functools.partial(jax.jit, static_argnums=(0, 1))
def compute_limited_actions(
    task: specs.Task, agent: Any, state: Any, rates: jax.Array, histories: History
) -> jax.Array:
    """Returns encoded actions after rate limits and dwell times, (members, starts, action_size).

    Args:
        task: The dataset's task.
        agent: The agent.
        state: Its state.
        rates: The largest change of each continuous entry in one step, (continuous_size,).
        histories: At least `agent.task.memory_length` + 1 states of each rollout.
    """
    actions = jax.vmap(functools.partial(choose_actions, task, agent, state))(histories)
    limit_rates = functools.partial(rollouts.limit_rates, agent.task, rates=rates)
    return jax.vmap(jax.vmap(limit_rates))(histories, actions)


@functools.partial(jax.jit, static_argnums=0)
def _compare_actions(
    task: specs.Task, model: BehaviorModel, directions: Any, histories: History, actions: jax.Array
) -> Any:
    def compare_action(history: History, action: jax.Array) -> Any:
        scores = behavior.predict_scores(task, model, sequences.encode_inputs(task, history))
        probabilities = jnp.exp(features.compute_label_log_probabilities(task, scores))
        is_taken = action[task.continuous_size :] > 0
        deviations = (action - scores)[: task.continuous_size] @ directions
        return jnp.square(deviations), probabilities.min(where=is_taken, initial=1.0)

    return jax.vmap(jax.vmap(compare_action))(histories, actions)


@functools.partial(jax.jit, static_argnums=0)
def _sample_behavior(
    task: specs.Task,
    model: BehaviorModel,
    transitions: sequences.Transitions,
    noise_scale: float,
    histories: History,
    rows: jax.Array,
) -> jax.Array:
    size, key = task.continuous_size, jax.random.fold_in(jax.random.key(0), rows[0])
    source_rows = (rows + transitions.row_count // 2) % transitions.row_count
    sources = sequences.gather_inputs(task, transitions, source_rows)
    gumbel = jax.random.gumbel(key, (len(rows), task.action_size - size))

    def sample_action(history: History, source: Any, source_action: Any, gumbel: Any) -> jax.Array:
        inputs = sequences.encode_inputs(task, history)
        means, logits = jnp.split(behavior.predict_scores(task, model, inputs), [size])
        noisy = behavior.transfer_noise(task, model, inputs, source, source_action[:size])
        continuous = jnp.clip(means + noise_scale * (noisy - means), -1, 1)
        return features.discretize_scores(task, jnp.r_[continuous, logits + noise_scale * gumbel])

    sample_all = jax.vmap(jax.vmap(sample_action), in_axes=(0, None, None, None))
    return sample_all(histories, sources, transitions.action[source_rows], gumbel)
