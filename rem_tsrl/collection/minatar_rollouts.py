"""Runs MinAtar episodes with the games and the policy in one compiled program."""

import functools
import itertools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from rem_tsrl.collection.exploration import Explorer
from rem_tsrl.data import Episode
from rem_tsrl.deployment.memory import replace_last_actions
from rem_tsrl.deployment.step import compute_step
from rem_tsrl.envs import minatar, recording

_PARALLEL_GAMES, _STEPS_PER_CALL = 4, 128


def run_episodes(
    explorer: Explorer, game_name: str, seed: int, step_count: int
) -> Iterator[Episode]:
    """Yields episodes with exactly `step_count` steps in total, in the order in which they end.

    Args:
        explorer: The behavior policy. Its attributes are read before each compiled call.
        game_name: The game, without the `minatar/` prefix.
        seed: The seed of the games and of the exploration.
        step_count: The total number of steps. The last episode is truncated to fit.
    """
    game = minatar.get_game(game_name)
    reset_keys, step_keys = jax.random.split(jax.random.key(seed), (2, _PARALLEL_GAMES))
    states, memory, remaining = jax.vmap(game.reset)(reset_keys), None, step_count
    trajectories: list[list[tuple[Any, ...]]] = [[] for _ in range(_PARALLEL_GAMES)]
    for first_step in itertools.count(0, _STEPS_PER_CALL):
        agent = weights = None
        if policy := explorer.policy:
            agent, weights = policy.agent, policy.weights
            memory = policy.start(_PARALLEL_GAMES) if memory is None else memory
        (states, memory), outputs = _run_steps(
            game, agent, weights, (states, memory), step_keys, first_step, explorer.epsilon
        )
        observations, actions, outcomes = jax.device_get(outputs)
        for index in np.ndindex(actions.shape):  # (step, game)
            trajectory = trajectories[index[1]]
            trajectory.append((observations[index], actions[index], outcomes.reward[index]))
            if (
                outcomes.terminated[index]
                or outcomes.truncated[index]
                or len(trajectory) >= remaining
            ):
                frames, episode_actions, rewards = zip(*trajectory[:remaining], strict=True)
                is_whole = len(trajectory) <= remaining
                last_frame = outcomes.observation[index] if is_whole else trajectory[remaining][0]
                terminated = is_whole and bool(outcomes.terminated[index])
                yield recording.complete_episode(
                    np.stack([*frames, last_frame]), episode_actions, rewards, terminated=terminated
                )
                trajectory.clear()
                if not (remaining := remaining - len(rewards)):
                    return


@functools.partial(jax.jit, static_argnums=(0, 1))
def _run_steps(
    game: minatar.Game,
    agent: Any,
    weights: Any,
    carry: tuple[minatar.State, Any],
    keys: jax.Array,
    first_step: int,
    epsilon: float,
) -> Any:
    """Returns the next (states, memory), and (observations, actions, outcomes) by step and game."""

    def run_step(carry: Any, inputs: Any) -> Any:
        (states, memory), (step, is_random, actions) = carry, inputs
        if agent is not None:
            greedy, memory, _ = compute_step(agent, *weights, [states.observation], memory, None)
            actions = jnp.where(is_random, actions, greedy)
            memory = replace_last_actions(agent.task, memory, actions, jnp)
        next_states, outcome = game.step_batch(states, actions, keys, step)
        if agent is not None:
            memory = jnp.where((outcome.terminated | outcome.truncated)[:, None], 0, memory)
        return (next_states, memory), (states.observation, actions, outcome)

    shape, key = (_STEPS_PER_CALL, len(keys)), jax.random.split(keys[0])[1]
    epsilon_key, action_key = jax.random.split(jax.random.fold_in(key, first_step))
    is_random = jax.random.uniform(epsilon_key, shape) < epsilon
    actions = jax.random.randint(action_key, shape, 0, game.task.action_size)
    steps = first_step + jnp.arange(_STEPS_PER_CALL)
    return jax.lax.scan(run_step, carry, (steps, is_random, actions))
