"""The registry of algorithms. To add one, write one file and list its class in `AGENTS`."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from rem_tsrl import errors, imports, specs
from rem_tsrl.agents import bc, c51, cql, edac, iql, q_learning, rebrac, sac_n, td3_bc, tsrl
from rem_tsrl.agents.base import SKIPPED, Agent, Phase, State, Trainable, select_tree
from rem_tsrl.agents.masking import act_with_mask
from rem_tsrl.agents.train_state import TrainState

AGENTS: dict[str, type[Agent]] = {
    "tsrl": tsrl.TSRL,
    "rem": q_learning.REM,
    "ensemble_dqn": q_learning.EnsembleDQN,
    "averaged_ensemble_dqn": q_learning.AveragedEnsembleDQN,
    "qr_dqn": q_learning.QRDQN,
    "dqn": q_learning.DQN,
    "c51": c51.C51,
    "discrete_cql": cql.DiscreteCQL,
    "bc": bc.BC,
    "td3_bc": td3_bc.TD3BC,
    "iql": iql.IQL,
    "rebrac": rebrac.ReBRAC,
    "sac_n": sac_n.SACN,
    "cql": cql.CQL,
    "edac": edac.EDAC,
}
_DISCRETE_VARIANTS: dict[Any, str] = {"cql": "discrete_cql"}

Algo = str | type[Agent]  # A name in `AGENTS`, "module:Class", or the class itself.

__all__ = [
    "AGENTS",
    "SKIPPED",
    "Agent",
    "Algo",
    "Phase",
    "State",
    "TrainState",
    "Trainable",
    "act_with_mask",
    "check_task_supported",
    "create_agent",
    "find_agent_class",
    "get_algorithm_name",
    "resolve_variants",
    "select_tree",
]


def find_agent_class(algo: Algo) -> type[Agent]:
    """Returns the class of an algorithm, or raises `InputError` if there is none.

    Args:
        algo: A name in `AGENTS`, "module:Class", or the class itself.
    """
    if isinstance(algo, str):
        return imports.find_class(algo, AGENTS, Agent, "algorithm")  # type: ignore[type-abstract]
    if not (isinstance(algo, type) and issubclass(algo, Agent)):
        raise errors.InputError(f"{algo} is not a subclass of rem_tsrl.agents.Agent.")
    return algo


def resolve_variants(algo: Algo, task: specs.Task | None = None) -> list[Algo]:
    """Returns the algorithms that a name stands for: "cql" is "discrete_cql" on a discrete task.

    Args:
        algo: The requested algorithm.
        task: The task, which leaves exactly one. Without it, `algo` is the first.
    """
    if algo not in _DISCRETE_VARIANTS:
        return [algo]
    if task is None:
        return [algo, _DISCRETE_VARIANTS[algo]]
    return [_DISCRETE_VARIANTS[algo] if task.discrete else algo]


def get_algorithm_name(algo: Algo) -> str:
    """Returns the name under which a run records its algorithm.

    Args:
        algo: A name, which is returned unchanged, or a class, which becomes "module:Class".
    """
    return algo if isinstance(algo, str) else imports.get_qualified_name(algo)


def check_task_supported(
    agent_class: type[Agent], task: specs.Task, name: str, source: str
) -> None:
    """Raises `InputError` if an algorithm does not support a task's actions or observations.

    Args:
        agent_class: The algorithm.
        task: The observations and actions.
        name: The algorithm's name, for the message.
        source: The dataset's name, for the message.
    """
    if ("discrete" if task.discrete else "continuous") not in agent_class.action_types:
        requirement = (
            "continuous or mixed actions" if task.discrete else "one discrete action a step"
        )
    elif task.images and not agent_class.supports_images:
        requirement = "observations without images"
    else:
        return
    raise errors.InputError(f"{source} has {task}, but {name} needs {requirement}.")


def create_agent(agent_class: type[Agent], task: specs.Task, settings: Mapping[str, Any]) -> Agent:
    """Returns an agent whose `schedule_steps` is fixed, so that extending the run preserves it.

    Args:
        agent_class: The algorithm.
        task: The observations and actions.
        settings: Values by name. Those that are not settings of `agent_class` are ignored.
    """
    agent = agent_class(task=task, **agent_class.select_values(settings))
    return dataclasses.replace(agent, schedule_steps=agent.schedule_steps or agent.steps)
