"""Whole episodes in a simulator, run in parallel so that the policy gets batches."""

import contextlib
import io
import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np

from rem_tsrl import envs, files, networks
from rem_tsrl.deployment.policy import Policy
from rem_tsrl.envs.base import EpisodeBatch

_MAX_PARALLEL_EPISODES = 32
_MAX_VIDEO_FRAMES = 1000
_GIF_OPTIONS = {"comment": files.SIGNATURE, "save_all": True, "duration": 50, "loop": 0}


def compute_returns(
    policy: Policy, env: envs.Env, episode_count: int, seed: int, min_steps: int = 0
) -> list[float]:
    """Returns the undiscounted return of each episode of `compute_episode_results`.

    Args:
        policy: The policy.
        env: The environment.
        episode_count: The number of episodes.
        seed: The seed of the simulators and of any random actions.
        min_steps: As for `compute_episode_results`.
    """
    return compute_episode_results(policy, env, episode_count, seed, min_steps)[0]


def compute_episode_results(
    policy: Policy, env: envs.Env, episode_count: int, seed: int, min_steps: int = 0
) -> tuple[list[float], list[bool]]:
    """Runs a policy in an environment.

    Each episode runs to its end in its own simulator, so short episodes are not over-represented.

    Args:
        policy: The policy.
        env: The environment.
        episode_count: The number of episodes.
        seed: The seed of the simulators and of any random actions.
        min_steps: `episode_count` further episodes run while the total has fewer steps than this.

    Returns:
        Each episode's undiscounted return, and whether it succeeded. The second list is empty for
        a task without a success criterion.
    """
    rng = np.random.default_rng(seed)
    adapter = envs.create_adapter(env, policy.task, policy.normalizer)
    returns: list[float] = []
    successes: list[bool] = []
    step_count = 0
    while not returns or step_count < min_steps:
        for start in range(0, episode_count, _MAX_PARALLEL_EPISODES):
            totals = np.zeros(min(_MAX_PARALLEL_EPISODES, episode_count - start))
            seeds = rng.integers(2**30, size=len(totals)).tolist()
            with contextlib.closing(envs.start_episode_batch(env, seeds)) as batch:
                for active, rewards in _run_episodes(policy, env, adapter, batch, rng):
                    totals[active] += rewards[active]
                    step_count += active.sum()
                successes += batch.get_successes()
            returns += totals.tolist()
    return returns, successes


def _run_episodes(
    policy: Policy,
    env: envs.Env,
    adapter: envs.TaskAdapter,
    batch: EpisodeBatch,
    rng: np.random.Generator,
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yields, after each step, the mask of the episodes that took it and their rewards."""
    task, epsilon = policy.task, envs.get_evaluation_epsilon(env)
    active = np.ones(len(batch.observations), bool)
    memory = policy.start(len(active))
    actions: np.ndarray = np.zeros((len(active), len(task.action_levels)), np.float32)
    actions = actions[:, 0].astype(np.int32) if task.discrete else actions
    while active.any():
        # Skipping finished episodes compiles more batch shapes, which pays only for large images.
        rows: Any = active if networks.has_large_images(task.field_shapes) else slice(None)
        observations = adapter.convert_observations(batch.observations[rows])
        if task.has_action_masks and (masks := batch.get_action_masks()) is not None:
            masks = adapter.convert_action_masks(masks[rows])
            actions[rows], memory[rows], _ = policy.run_step(
                observations, memory[rows], None, masks
            )
        else:
            actions[rows], memory[rows] = policy.step_unchecked(observations, memory[rows])
        if epsilon:
            explores = rng.random(len(active)) < epsilon
            actions[explores] = rng.integers(task.action_size, size=explores.sum())
            memory = policy.replace_last_actions(memory, actions)
        rewards, ended = batch.step(adapter.convert_actions(actions), active)
        yield active, rewards
        active = active & ~ended


def summarize_returns(env: envs.Env, mean_returns: list[float]) -> dict[str, Any]:
    """Builds the entries of a run's summary that describe its returns.

    Args:
        env: The environment.
        mean_returns: The mean return of each seed.

    Returns:
        `env` without its arguments, `returns` and, for each pair of reference returns, normalized
        scores in per cent.
    """
    summary: dict[str, Any] = {"env": envs.get_name(env).partition("?")[0], "returns": mean_returns}
    for i, (reference, (low, high)) in enumerate(envs.get_reference_returns(env).items()):
        key = f"{reference}_normalized_scores" if i else "normalized_scores"
        summary[key] = [100 * (value - low) / (high - low) for value in mean_returns]
    return summary


def record_video(policy: Policy, env: envs.Env, output_path: str) -> None:
    """Saves up to 1,000 frames of one episode as a GIF.

    Args:
        policy: The policy.
        env: The environment.
        output_path: The .gif file to write.
    """
    from PIL import Image

    path, buffer = files.validate_output_path(output_path, (".gif",)), io.BytesIO()
    adapter = envs.create_adapter(env, policy.task, policy.normalizer)
    with envs.create_environment(env) as simulator:
        batch, rng = EpisodeBatch([simulator]), np.random.default_rng(0)
        steps = _run_episodes(policy, env, adapter, batch, rng)
        steps = itertools.islice(steps, _MAX_VIDEO_FRAMES)
        frames = [Image.fromarray(simulator.render()) for _ in steps]
    frames[0].save(buffer, "GIF", append_images=frames[1:], **_GIF_OPTIONS)
    files.write_atomically(path, buffer.getvalue())
