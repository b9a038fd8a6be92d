"""Simulators as dm_env environments, by name. Each imports its library only when it is created."""

import dataclasses
import importlib
import sys
from collections.abc import Callable
from typing import Any

from rem_tsrl import errors, imports, specs
from rem_tsrl.data.normalizer import Normalizer
from rem_tsrl.envs import atari, gym
from rem_tsrl.envs.adapter import TaskAdapter
from rem_tsrl.envs.base import EpisodeBatch, Simulator

# Each is a module of this package with `create_simulator(name, seed)`. It may also define
# `get_reference_returns(name)`, and an `EpisodeBatch` subclass named `VectorEpisodeBatch`.
_FAMILIES = ("atari", "d4rl", "minatar")

Env = str | Callable[[], Any]  # A name, or a function that creates a Gymnasium environment.


def get_name(env: Env) -> str:
    """Returns the name under which a run records an environment.

    Args:
        env: A name or a factory.
    """
    name = env if isinstance(env, str) else imports.get_qualified_name(env)
    return name.removesuffix(atari.REPLAY_ROM_SUFFIX)


def match_recording_protocol(env: Env, *, dqn_replay: bool) -> Env:
    """Returns `env`, with the ROM of the DQN Replay dataset if the policy was trained on that.

    Args:
        env: A name or a factory.
        dqn_replay: Whether the training data is from the DQN Replay dataset.
    """
    name = get_name(env)
    return name + atari.REPLAY_ROM_SUFFIX if dqn_replay and name.startswith("atari/") else env


def create_environment(env: Env, seed: int = 0) -> Simulator:
    """Returns a new simulator, which the caller must close.

    Args:
        env: `atari/GAME`, `d4rl/TASK`, `minatar/GAME`, a factory, or a Gymnasium id with
            optional arguments, such as `Pendulum-v1?g=3.7&max_episode_steps=100`.
        seed: The seed of the first episode.
    """
    family, name = _resolve_family(env)
    return family.create_simulator(name, seed)


def start_episode_batch(env: Env, seeds: list[int]) -> EpisodeBatch:
    """Returns a batch of new episodes, which the caller must close.

    Args:
        env: A name or a factory.
        seeds: The seed of each episode.
    """
    family, name = _resolve_family(env)
    if hasattr(family, "VectorEpisodeBatch"):
        return family.VectorEpisodeBatch(name, seeds)
    return EpisodeBatch([family.create_simulator(name, seed) for seed in seeds])


def get_reference_returns(env: Env) -> dict[str, tuple[float, float]]:
    """Returns the episode returns that score 0 and 100, by reference, the standard one first.

    Args:
        env: A name or a factory.
    """
    family, name = _resolve_family(get_name(env))
    return family.get_reference_returns(name) if hasattr(family, "get_reference_returns") else {}


def has_comparable_dataset_returns(env: Env) -> bool:
    """Returns whether a dataset's episode returns are on the scale of the environment's.

    D4RL's Adroit demonstrations exceed the step limit, and AntMaze's continue at the goal.

    Args:
        env: A name or a factory.
    """
    family, _, name = get_name(env).partition("/")
    return family != "d4rl" or name in _resolve_family(env)[0].LOCOMOTION_IDS


def get_evaluation_epsilon(env: Env) -> float:
    """Returns the probability of a random action in the environment's evaluation protocol.

    Args:
        env: A name or a factory.
    """
    return atari.EVALUATION_EPSILON if get_name(env).startswith("atari/") else 0.0


def get_task(env: Env) -> specs.Task:
    """Returns the description of an environment's observations and actions.

    Args:
        env: A name or a factory.
    """
    with create_environment(env) as simulator:
        return simulator.task


def match_task(
    env: Env, task: specs.Task, subject: str, normalizer: Normalizer | None = None
) -> specs.Task:
    """Checks that a dataset's or a policy's task fits an environment, as `create_adapter` does.

    Args:
        env: A name or a factory.
        task: The task to check.
        subject: What `task` belongs to, for error messages.
        normalizer: If given, the actions' labels and range are checked against the environment's.

    Returns:
        `task` with what the environment adds: further discrete actions, or a frame stack.
    """
    with create_environment(env) as simulator:
        env_task, action = simulator.task, task.actions[0]
        if task.discrete and env_task.discrete and action.has_index_labels and not normalizer:
            action_count = max(env_task.actions[0].labels) + 1
            if task.action_size < action_count:
                action = action._replace(labels=tuple(range(action_count)))
                task = dataclasses.replace(task, actions=(action,))
        _build_adapter(simulator, env, task, normalizer, subject)
    return specs.create_atari_task(task.actions) if env_task.stacked else task


def create_adapter(env: Env, task: specs.Task, normalizer: Normalizer) -> TaskAdapter:
    """Returns the conversion between a policy and an environment, or raises if they do not fit.

    Args:
        env: A name or a factory.
        task: The policy's task.
        normalizer: The policy's normalizer, which holds its action range.
    """
    with create_environment(env) as simulator:
        return _build_adapter(simulator, env, task, normalizer, "The policy")


def select_dataset_env(name: str, task: specs.Task, subject: str) -> str:
    """Decides whether a run is scored in the environment that its dataset names.

    Args:
        name: The dataset's environment. As it comes from a file, it may not name a module.
        task: The dataset's task.
        subject: The dataset's name, for messages.

    Returns:
        `name`, or "" after printing why, if it is a Gymnasium id that is unavailable or unfit.
    """
    try:
        if ":" in name:
            raise errors.InputError("A dataset cannot name code to import.")
        if _resolve_family(name)[0] is gym:
            match_task(name, task, subject)
    except errors.Error as error:
        print(f"Training without scores in {name}. {error}", file=sys.stderr)
        return ""
    return name


def _build_adapter(
    simulator: Simulator, env: Env, task: specs.Task, normalizer: Normalizer | None, subject: str
) -> TaskAdapter:
    try:
        return TaskAdapter(simulator, task, normalizer)
    except errors.InputError as error:
        mismatch = f"{subject} has {task}, but {get_name(env)} has {simulator.task}."
        raise errors.InputError(f"{mismatch} {error}") from None


def _resolve_family(env: Env) -> tuple[Any, Any]:
    """Returns the module that creates `env`, and the name or factory to pass to that module."""
    family, _, name = str(env).partition("/")
    if family in _FAMILIES:
        return importlib.import_module(f"{__name__}.{family}"), name
    return gym, env
