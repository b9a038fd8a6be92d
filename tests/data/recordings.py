"""Generates episodes, and records them in the ways in which people record a Gymnasium loop."""

import numpy as np

from rem_tsrl.data import Episode
from tests import helpers

FIELDS = ("obs", "action", "reward", "terminated", "truncated", "next_obs", "final_obs")


def generate_episodes(seed, episode_count=12):
    """Returns random walks from random starts, each of which terminates or is truncated."""
    rng, episodes = np.random.default_rng(seed), []
    for index in range(episode_count):
        length = rng.integers(4, 20)
        observations = rng.normal(size=3) + 0.05 * rng.normal(size=(length + 1, 3)).cumsum(axis=0)
        episodes.append(
            Episode(
                observations.astype(np.float32),
                rng.uniform(-1, 1, (length, 2)).astype(np.float32),
                rng.uniform(1, 2, length).astype(np.float32),
                (np.arange(length) == length - 1) & (index % 2 == 0),
                np.ones(length, bool),
            )
        )
    return episodes


def record_loop(episodes, autoreset_mode="disabled"):
    """Returns the arguments and results of each call to `step`, as arrays by name."""
    rows = []
    for episode, following in zip(episodes, [*episodes[1:], episodes[0]], strict=True):
        reset_observation = following.observations[0]
        for step, terminated in enumerate(episode.terminal):
            done = step == len(episode) - 1
            observation, next_observation = episode.observations[step : step + 2]
            final_observation = next_observation if done else np.full_like(observation, np.nan)
            if done and autoreset_mode == "same_step":
                next_observation = reset_observation
            action, reward = episode.actions[step], episode.rewards[step]
            flags = terminated, done and not terminated
            rows.append((observation, action, reward, *flags, next_observation, final_observation))
        if autoreset_mode == "next_step":
            rows.append((final_observation, action, 0, False, False, *[reset_observation] * 2))
    return dict(zip(FIELDS, map(np.array, zip(*rows, strict=True)), strict=True))


def record_vector_loop(episodes, autoreset_mode, env_count):
    """Returns (time, env, ...) arrays. Every environment plays all episodes, in its own order."""
    loops = [
        record_loop(episodes[index:] + episodes[:index], autoreset_mode)
        for index in range(0, 2 * env_count, 2)
    ]
    return {key: np.stack([loop[key] for loop in loops], axis=1) for key in FIELDS}


def interleave_rows(arrays):
    return {key: values.reshape(-1, *values.shape[2:]) for key, values in arrays.items()}


def drop_keys(arrays, *keys):
    return {key: values for key, values in arrays.items() if key not in keys}


def sort_transitions(episodes):
    """Returns the sorted transitions, without the next observations of terminal steps."""
    return sorted(
        (observation, action, reward, terminal, [] if terminal else next_observation)
        for observation, action, reward, terminal, next_observation in helpers.list_transitions(
            episodes
        )
    )


def drop_final_observations(episodes):
    """Returns the episodes as a format without final observations holds them."""
    return [
        Episode(e.observations, e.actions, e.rewards, e.terminal, np.arange(len(e)) < len(e) - 1)
        for e in episodes
    ]
