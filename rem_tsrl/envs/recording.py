"""Records episodes from a simulator and a function that chooses the actions."""

from collections.abc import Callable, Iterator
from typing import Any

import dm_env
import numpy as np

from rem_tsrl.data import episode
from rem_tsrl.data.episode import Episode


def record_episodes(
    simulator: dm_env.Environment,
    choose_action: Callable[[np.ndarray], Any],
    step_count: int,
    on_reset: Callable[[], None] = lambda: None,
) -> Iterator[Episode]:
    """Yields episodes with exactly `step_count` steps in total, by truncating the last one.

    Args:
        simulator: The environment.
        choose_action: A function from one observation to one action.
        step_count: The total number of steps.
        on_reset: A function that is called before each episode.
    """
    while step_count:
        on_reset()
        step = simulator.reset()
        frames, rewards = [step.observation], []
        actions: list[Any] = []
        while len(actions) < step_count and not step.last():
            actions.append(choose_action(step.observation))
            step = simulator.step(actions[-1])
            frames.append(step.observation)
            rewards.append(step.reward)
        step_count -= len(actions)
        yield complete_episode(np.stack(frames), actions, rewards, terminated=step.discount == 0)


def complete_episode(
    observations: np.ndarray, actions: Any, rewards: Any, *, terminated: bool
) -> Episode:
    """Returns an episode in which every step has its next observation.

    Args:
        observations: The stored observations, (steps + 1, ...).
        actions: The actions, (steps,) or (steps, action_columns).
        rewards: The rewards, (steps,).
        terminated: Whether the last step is terminal, as opposed to truncated.
    """
    is_last = np.arange(len(rewards)) == len(rewards) - 1
    actions, rewards = episode.convert_actions(actions), episode.convert_rewards(rewards)
    return Episode(observations, actions, rewards, is_last & terminated, np.ones_like(is_last))
