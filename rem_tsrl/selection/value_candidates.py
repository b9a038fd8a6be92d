"""The candidates of `auto` that learn values, and so can stitch parts of different episodes."""

from typing import Any, NamedTuple

import numpy as np

from rem_tsrl import specs

_SHORT_EPISODE_LENGTH = 20
_DISCOUNT_BOUNDS = 0.99, 0.995
_LONG_EPISODE_STEPS, _SHORT_EPISODE_STEPS = 12_000, 6000
_Q_LEARNING: dict[str, Any] = {"ensemble_size": 4, "batch_size": 128, "learning_rate": 2e-3}
_SMALL_ACTOR_CRITIC: dict[str, Any] = {
    "steps": 3000,
    "actors": 1,
    "actor_hidden": (128, 128),
    "critic_hidden": (64, 64),
}
# SOAP fits the sharp edges of a sparse reward's values, which Adam blurs in as many updates.
_STITCHING: dict[str, Any] = {
    "alpha": 50.0,
    "n_step": 3,
    "optimizer": "soap",
    "actors": 1,
    "actor_hidden": (64, 64, 64),
    "critic_hidden": (64, 64, 64),
    "activation": "relu",
    "dropout": 0.0,
    "weight_decay": 0.0,
    "learn_noise": False,
    "batch_size": 256,
    "critic_learning_rate": 4e-3,
    "critic_schedule": True,
    "policy_delay": 2,
    "tau": 0.1,
}
_STITCHING_STEPS_PER_EPISODE_STEP, _MIN_STITCHING_STEPS = 40, 4000
_IN_SAMPLE: dict[str, Any] = {"n_step": 3, "expectile": 0.9, "advantage_weight": 3.0, "tau": 0.05}


class ValueCandidate(NamedTuple):
    """The arguments of `Auto.create_candidate` that describe one such candidate.

    Attributes:
        name: Its name.
        description: A phrase that describes it.
        algo: The name of its agent.
        overrides: The settings that differ from the agent's default preset.
    """

    name: str
    description: str
    algo: str
    overrides: dict[str, Any]


def list_q_learners(task: specs.Task, episode_length: float) -> list[ValueCandidate]:
    """Returns the candidates for a discrete action, from the least conservative to the most.

    Args:
        task: The task. With images, the preset's sizes stay.
        episode_length: The length of the episode that contains a typical step.
    """
    settings: dict[str, Any] = {}
    if not task.images:
        is_long = episode_length > _SHORT_EPISODE_LENGTH
        settings = _Q_LEARNING | {
            "steps": _LONG_EPISODE_STEPS if is_long else _SHORT_EPISODE_STEPS,
            "n_step": 3 if is_long else 1,
            "gamma": _choose_discount(episode_length),
        }
    return [
        ValueCandidate(name, f"rem with conservatism={weight:g}", "rem", settings | overrides)
        for name, weight, overrides in [
            # Longer returns follow the behavior policy, which is a conservatism of its own.
            ("bold_critic", 0.0, {"conservatism": 0.0, "n_step": 1}),
            ("mild_critic", 0.1, {"conservatism": 0.1}),
            ("critic", 1.0, {"conservatism": 1.0}),
        ]
    ]


def list_actor_critics(
    episode_length: float, beta: float, *, has_sparse_rewards: bool
) -> list[ValueCandidate]:
    """Returns the candidates for continuous or mixed actions.

    Args:
        episode_length: The length of the episode that contains a typical step.
        beta: The weight of the uncertainty penalty.
        has_sparse_rewards: Whether values must travel far, and gradients of the reward say little.
    """
    settings = _SMALL_ACTOR_CRITIC | {"beta": beta}
    if not has_sparse_rewards or episode_length <= _SHORT_EPISODE_LENGTH:
        return [ValueCandidate("critic", "td3_bc, which follows its critics", "td3_bc", settings)]
    steps = round(_STITCHING_STEPS_PER_EPISODE_STEP * episode_length, -2)
    settings["steps"] = int(np.clip(steps, _MIN_STITCHING_STEPS, _LONG_EPISODE_STEPS))
    settings["gamma"] = _choose_discount(episode_length)
    in_sample = settings | _IN_SAMPLE | {"steps": settings["steps"] // 2}
    return [
        ValueCandidate("stitching", "td3_bc with little cloning", "td3_bc", settings | _STITCHING),
        ValueCandidate("in_sample", "iql, which keeps to logged actions", "iql", in_sample),
    ]


def _choose_discount(episode_length: float) -> float:
    """Returns a discount whose effective horizon is half an episode, within bounds."""
    return float(np.clip(1 - 2 / episode_length, *_DISCOUNT_BOUNDS))
