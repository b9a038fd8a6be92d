"""A warm-started search on a large dataset. Each stage continues the last while that improves."""

from collections.abc import Collection, Mapping
from typing import Any

from rem_tsrl import agents
from rem_tsrl.agents import presets, sac_n
from rem_tsrl.agents.actor_critic import DelayedActorCritic
from rem_tsrl.dynamics import DeepEnsemble
from rem_tsrl.ope import Verdict
from rem_tsrl.selection.candidates import AUTO
from rem_tsrl.selection.ranking import compute_score
from rem_tsrl.storage.records import CandidateRecord

_ALPHAS = (5.0, 10.0, 20.0, 40.0, 80.0, 320.0)
_MAX_STAGES_WITHOUT_IMPROVEMENT = 2
_LEADER_STEP_MULTIPLIER = 4
STAGE_SETTINGS: dict[str, Any] = {
    "actors": 1,
    "actor_hidden": (128, 128, 128),
    "critic_hidden": (128, 128, 128),
    "activation": "relu",
    "dropout": 0.0,
    "weight_decay": 0.0,
    "batch_size": 256,
    "learning_rate": 2e-3,
    "critic_learning_rate": 2e-3,
    "final_learning_rate": 0.05,
    "critic_schedule": True,
    "optimizer": "soap",
    "policy_delay": 2,
    "tau": 0.05,
    "bfloat16": True,
}
PENALIZED_SETTINGS = {"alpha": presets.NO_CLONING, "learn_noise": True, "ensemble_size": 4}
_LEADER_SETTINGS = {"learning_rate": 1e-3, "critic_learning_rate": 1e-3}


def list_stages(
    algo: str, agent: Any, explicit_settings: Collection[str], transition_count: int
) -> list[CandidateRecord]:
    """Returns stages with ever less cloning, and a longer continuation of each.

    Args:
        algo: `auto`, or the name of an agent.
        agent: The `Auto` settings, or the agent.
        explicit_settings: The names of the settings that the user set, which stay as they are.
        transition_count: The dataset's size.
    """
    stage_algo = "rebrac" if algo == AUTO else algo
    if not issubclass(agent_class := agents.find_agent_class(stage_algo), DelayedActorCritic):
        return []
    steps = DeepEnsemble.choose_step_count(transition_count)
    base = STAGE_SETTINGS | {"steps": steps, "learn_noise": issubclass(agent_class, sac_n.SACN)}
    names = [f"alpha_{alpha:g}" for alpha in _ALPHAS]
    stages = [
        (name, f"{stage_algo} with alpha={alpha:g}", stage_algo, base | {"alpha": alpha}, previous)
        for name, alpha, previous in zip(names, _ALPHAS, ["", *names], strict=False)
    ]
    if algo == AUTO and not agent.task.one_hot_ranges:
        settings = base | PENALIZED_SETTINGS | {"steps": 2 * steps}  # It has no warm start.
        stages.append(("penalised", "sac_n, without cloning", "sac_n", settings, ""))

    def create_record(
        name: str, description: str, stage_algo: str, values: Any, previous: str
    ) -> Any:
        if algo == AUTO:
            values = agent.resolve_settings(
                stage_algo, transition_count, values | {"beta": agent.beta}
            )
        else:
            if "steps" not in explicit_settings:
                values = values | {"schedule_steps": values["steps"]}
            values = agent.select_values(
                {k: v for k, v in values.items() if k not in explicit_settings}
            )
        return CandidateRecord(
            name=name,
            description=description,
            algo=stage_algo,
            history=1 if algo == AUTO else agent.task.history,
            settings=values,
            requires_valid_model=False,
            dynamics_model=DeepEnsemble.name,
            warm_start=previous,
            leader_only=name == f"{previous}_longer",
        )

    records = [create_record(*stage) for stage in stages]
    for name, description, stage_algo, values, _ in stages:
        values = values | _LEADER_SETTINGS | {"steps": _LEADER_STEP_MULTIPLIER * values["steps"]}
        records.append(
            create_record(f"{name}_longer", f"{description}, for longer", stage_algo, values, name)
        )
    return records


def should_train(
    index: int, candidates: list[CandidateRecord], verdicts: Mapping[int, Verdict]
) -> bool:
    """Returns whether one seed's results so far make a stage worth training.

    Args:
        index: The stage's index in `candidates`.
        candidates: All of the run's candidates.
        verdicts: The verdicts of those that were trained, by index.
    """
    indices = {candidate.name: index for index, candidate in enumerate(candidates)}
    ancestors, candidate = [], candidates[index]
    while candidate.warm_start:
        ancestors.append(indices[candidate.warm_start])
        candidate = candidates[ancestors[-1]]
    if not ancestors or ancestors[0] not in verdicts:
        return not ancestors
    competitors, recent = ancestors, ancestors[:_MAX_STAGES_WITHOUT_IMPROVEMENT]
    if candidates[index].leader_only:
        competitors = [
            i for i in verdicts if candidates[i].dynamics_model and not candidates[i].leader_only
        ]
        recent = ancestors[:1]
    return (
        max(competitors, key=lambda i: (compute_score(verdicts[i]), verdicts[i].raw_difference))
        in recent
    )
