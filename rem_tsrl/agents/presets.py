"""An agent's initial settings, which depend only on the task and the dataset's size."""

from rem_tsrl import networks, specs
from rem_tsrl.agents import q_learning
from rem_tsrl.agents.actor_critic import NO_CLONING
from rem_tsrl.agents.base import Agent, Preset

__all__ = ["NO_CLONING", "get_online_dqn_preset", "get_preset"]


def get_preset(
    agent_class: type[Agent], preset: str, task: specs.Task, transition_count: int
) -> Preset:
    """Returns the settings in which a preset differs from the defaults of `agent_class`.

    Args:
        agent_class: The algorithm. A subclass inherits the presets of its base class.
        preset: "default" or "paper".
        task: The observations and actions.
        transition_count: The dataset's size.
    """
    values = agent_class.get_preset(preset, task, transition_count)
    if preset == "default":
        values = values | _get_reward_preset(task)
    return agent_class.select_values(values)


def get_online_dqn_preset(task: specs.Task) -> Preset:
    """Returns the settings of the online DQN that collects datasets.

    Args:
        task: The environment's observations and actions.
    """
    if networks.has_large_images(task.field_shapes):
        return q_learning.PAPER_PRESET | _get_reward_preset(task)
    values = {"learning_rate": 5e-4, "final_learning_rate": 1.0, "batch_size": 64}
    return values | ({"hidden": (128,), "target_period": 500} if task.images else {})


def _get_reward_preset(task: specs.Task) -> Preset:
    return {"rewards": "clip" if task.game_scores else "scale"}
