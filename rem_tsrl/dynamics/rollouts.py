"""Model rollouts from logged states.

Each prediction gets the residual that the same member had at that logged step. The logged actions
therefore reproduce the dataset exactly, and disturbances and set points recur as they happened.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from rem_tsrl import specs
from rem_tsrl.checkpoint_keys import declare_keys
from rem_tsrl.data import dwell_times
from rem_tsrl.dynamics import transitions as sequences
from rem_tsrl.dynamics.ensemble import Ensemble, Residual
from rem_tsrl.dynamics.transitions import History, Transitions

MAX_DISTANCE = 1.0  # States are clamped this many half-ranges past the logged range.
_RESIDUAL_SCALE_BOUNDS = 1 / 9, 3.0
_MAX_STATE_GRADIENT = 0.1

# Maps histories, (members, starts, ...), and their rows to encoded actions and any extra outputs.
Act = Callable[[History, jax.Array], tuple[jax.Array, Any]]


@declare_keys(history="past", survival="running")
class RolloutState(NamedTuple):
    """The state of a batch of rollouts, with (members, starts) in front.

    Attributes:
        history: The latest steps.
        survival: The probability that the episode has not terminated.
    """

    history: History
    survival: Any


class Trajectory(NamedTuple):
    """The outputs of rollouts, with (members, steps, starts) in front.

    Attributes:
        reward: The reward, in the data's units.
        survival: The probability that the episode has not terminated before this step.
        distance: How far the next state is past the logged range, in half-ranges.
        uncertainty: `Prediction.uncertainty`.
        steps: The recorded entries of the state, the action and the next state.
        extras: The extra outputs of the policy.
    """

    reward: Any
    survival: Any
    distance: Any
    uncertainty: Any
    steps: Any
    extras: Any


def list_rollout_rows(transitions: Transitions, starts: Any, step_count: int) -> Any:
    """Returns the logged row of each step, (steps, *starts.shape), continuing past episode ends.

    Args:
        transitions: The dataset.
        starts: The first rows.
        step_count: The length of the rollouts.
    """
    steps = np.arange(step_count).reshape(-1, *[1] * starts.ndim)
    return (starts[None] + steps) % transitions.row_count


def find_logged_survival(transitions: Transitions, rows: Any) -> tuple[Any, Any]:
    """Returns whether the logged episode is still running, and whether that is uncensored.

    Args:
        transitions: The dataset.
        rows: The result of `list_rollout_rows`, whose shape both results have.
    """

    def precedes_first(flags: Any) -> Any:
        return flags.cumsum(axis=0) - flags == 0

    terminal = transitions.terminal[rows]
    survival = precedes_first(terminal)
    return survival, precedes_first(survival & ~transitions.continues[rows] & ~terminal)


@functools.partial(jax.jit, static_argnums=(2, 3))
def start_rollouts(
    transitions: Transitions, starts: Any, member_count: int, history_length: int
) -> RolloutState:
    """Returns the state of rollouts that begin at logged rows.

    Args:
        transitions: The dataset.
        starts: The first rows, (starts,) or (members, starts).
        member_count: The number of ensemble members.
        history_length: The number of states that the model and the policy need.
    """
    starts = jnp.broadcast_to(starts, (member_count, starts.shape[-1]))
    history = sequences.gather_histories(transitions, starts, history_length)
    return RolloutState(history, jnp.ones(starts.shape))


@jax.jit
def tabulate_residuals(
    ensemble: Ensemble, transitions: Transitions, rows: Any
) -> tuple[Residual, Any]:
    """Returns a table of each member's residuals, and the index of each of `rows` in it.

    Args:
        ensemble: The fitted ensemble.
        transitions: The dataset.
        rows: The rows that rollouts visit, (steps, starts).
    """
    if rows.size > transitions.row_count:  # The rollouts overlap, so this is less work.
        return ensemble.compute_residuals(transitions, jnp.arange(transitions.row_count)), rows
    indices = jnp.arange(rows.size).reshape(rows.shape)
    return ensemble.compute_residuals(transitions, rows.ravel()), indices


def roll_out(
    ensemble: Ensemble,
    transitions: Transitions,
    act: Act,
    rows: Any,
    state: RolloutState,
    residuals: tuple[Residual, Any] | None,
    entries: tuple[int, ...] = (),
    scan: Callable[..., Any] = jax.lax.scan,
) -> tuple[RolloutState, Trajectory]:
    """Rolls a policy out in every member of an ensemble.

    Args:
        ensemble: The fitted ensemble.
        transitions: The dataset, which supplies the exogenous entries.
        act: The policy.
        rows: The logged row of each step, (steps, starts) or (steps, members, starts).
        state: The state to start from.
        residuals: The result of `tabulate_residuals`, or None for uncorrected predictions.
        entries: The entries to record of the concatenated state, action and next state.
        scan: `jax.lax.scan`, which is differentiable, or `scan_on_host`.

    Returns:
        The final state, and the trajectory.
    """
    table, indices = residuals or (None, rows)

    def take_step(state: RolloutState, inputs: Any) -> tuple[RolloutState, Trajectory]:
        actions, extras = act(state.history, inputs[0])
        state, outputs = _advance_rollouts(
            ensemble, transitions, table, state, actions, *inputs, entries
        )
        return state, outputs._replace(extras=extras)

    state, trajectory = scan(take_step, state, (rows, indices))
    return state, jax.tree.map(lambda array: array.swapaxes(0, 1), trajectory)


def scan_on_host(function: Callable[..., Any], carry: Any, inputs: tuple[Any, ...]) -> Any:
    """Runs `jax.lax.scan` as a Python loop, so that a model compiles once for all policies.

    Args:
        function: Maps the carry and one step's inputs to the next carry and that step's outputs.
        carry: The initial carry.
        inputs: Arrays with the steps on their first axis.

    Returns:
        The final carry, and the stacked outputs as NumPy arrays.
    """
    outputs = []
    for step_inputs in zip(*map(np.asarray, inputs), strict=True):
        carry, step_outputs = function(carry, step_inputs)
        outputs.append(step_outputs)
    return carry, jax.tree.map(lambda *arrays: np.stack(arrays), *outputs)


@functools.partial(jax.jit, static_argnums=7)
def _advance_rollouts(
    ensemble: Ensemble,
    transitions: Transitions,
    table: Residual | None,
    state: RolloutState,
    actions: jax.Array,
    rows: jax.Array,
    indices: jax.Array,
    entries: tuple[int, ...],
) -> tuple[RolloutState, Trajectory]:
    """Takes one step of every rollout in every member."""
    model, (low, high) = ensemble.model, ensemble.scope.state_range
    margin = MAX_DISTANCE * _compute_half_range(ensemble.scope.state_range)

    def advance_one(
        member: Any, endogenous: Any, state: RolloutState, action: Any, row: Any, residual: Any
    ) -> tuple[RolloutState, Trajectory]:
        history, survival = state
        prediction = model.predict(member, history, action)
        predicted, reward = prediction.next_state, jnp.zeros(())
        if residual is not None:
            scale = jnp.clip(prediction.error_scale / residual.error_scale, *_RESIDUAL_SCALE_BOUNDS)
            predicted += jax.lax.stop_gradient(scale) * residual.state
            reward = residual.reward
        predicted = jnp.clip(predicted, *ensemble.scope.limits)
        next_state = jnp.where(endogenous, predicted, transitions.next_state[row])
        distances = jnp.append(measure_distances(ensemble.scope.state_range, next_state), 0)
        # The gradient of `max` is 0 / 0 if XLA recomputes its operand with other rounding.
        distance = jnp.sum(distances, where=jnp.arange(len(distances)) == distances.argmax())
        next_state = jnp.clip(next_state, low - margin, high + margin)
        reward += model.predict_reward(member, history, action, next_state)
        next_state = _clip_gradient(next_state)
        step = jnp.concatenate([history.states[-1], action, next_state])[np.array(entries, int)]
        outputs = Trajectory(reward, survival, distance, prediction.uncertainty, step, ())
        # A time limit is exogenous, and no model of the state could predict it.
        continues = jax.nn.sigmoid(-prediction.termination_logit)
        survival *= jnp.where(
            transitions.has_time_limit[row], ~transitions.terminal[row], continues
        )
        return RolloutState(history.append_step(action, next_state), survival), outputs

    rows = jnp.broadcast_to(rows, state.survival.shape)
    residuals = jax.tree.map(lambda array: array[:, indices], table)
    advance_all = jax.vmap(jax.vmap(advance_one, in_axes=(None, None, 0, 0, 0, 0)))
    return advance_all(ensemble.members, ensemble.scope.endogenous, state, actions, rows, residuals)


def measure_distances(state_range: Any, state: jax.Array) -> jax.Array:
    """Returns how far each entry is past the logged range in half-ranges, (state_size,).

    Args:
        state_range: `Scope.state_range`.
        state: A normalized state, (state_size,). An entry within the range gives a negative number.
    """
    low, high = state_range
    return jnp.maximum(low - state, state - high) / _compute_half_range(state_range)


def _compute_half_range(state_range: Any) -> jax.Array:
    return (state_range[1] - state_range[0]) / 2 + 1e-6


def limit_rates(task: specs.Task, history: History, action: jax.Array, rates: Any) -> jax.Array:
    """Returns an encoded action, (action_size,), after the rate limits and minimum dwell times.

    Args:
        task: The policy's task.
        history: The rollout's history.
        action: The requested action, (action_size,).
        rates: The largest change of each continuous entry in one step.
    """
    if not task.memory_length:
        return action
    rates = jnp.pad(jnp.asarray(rates), (0, task.action_size - len(rates)), constant_values=2)
    limited = jnp.clip(action, history.actions[-1] - rates, history.actions[-1] + rates)
    limited = dwell_times.enforce_dwell_times(task, history.actions, history.mask, limited)
    return jnp.where(history.mask[-1] > 0, limited, action)


@jax.custom_vjp
def _clip_gradient(state: jax.Array) -> jax.Array:
    """Returns the state and clips its gradient, which an unstable plant amplifies at each step."""
    return state


_clip_gradient.defvjp(
    lambda state: (state, None),
    lambda _, grad: (grad / jnp.maximum(jnp.linalg.norm(grad) / _MAX_STATE_GRADIENT, 1),),
)
