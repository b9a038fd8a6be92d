"""The policies that a run trains and selects from."""

import dataclasses
import functools
import math
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from rem_tsrl import agents, model_based, specs
from rem_tsrl.agents import actor, presets, schedules
from rem_tsrl.dynamics import AnalyzedDataset
from rem_tsrl.dynamics.neighbors import has_discontinuous_rewards, has_few_reward_levels
from rem_tsrl.model_based.controller_terms import list_controller_candidates
from rem_tsrl.ope.model_free import ModelFreeEvaluator
from rem_tsrl.selection import value_candidates
from rem_tsrl.selection.value_candidates import ValueCandidate
from rem_tsrl.settings import Settings, setting
from rem_tsrl.storage.records import CandidateRecord

AUTO = "auto"
MIN_TRANSITIONS = 500
# The name, radius and skip rules of each trust region. A smaller one is for less certain models.
_TRUST_REGIONS = (
    ("far", 32, ()),
    ("further", 8, ("precise_trust_region_gain",)),
    ("near", 2, ("trust_region_gain",)),
)
_FULL_BUDGET_TRANSITIONS = 4000  # A smaller dataset gets fewer updates.
_MAX_NARROW_STATE_SIZE = 8
_MAX_FAVOUR_BEST, _MIN_EFFECTIVE_TRANSITIONS = 25, 1000
_MAX_EXOGENOUS_SHARE = 0.5
_CLONE, _BEST_EPISODES = "a clone of the behavior policy", "a clone of the best episodes"
# Where small models explain a plant, a small actor is enough.
_SMALL_ACTOR: dict[str, Any] = {"actors": 1, "actor_hidden": (128, 128)}
_SMALL_CLONE: dict[str, Any] = _SMALL_ACTOR | {"steps": 3000}
_DISCRETE_CLONE: dict[str, Any] = {"steps": 4000, "batch_size": 128, "learning_rate": 3e-3}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Auto(Settings):
    """The settings of `auto`.

    Attributes:
        task: The observations and actions.
    """

    task: specs.Task
    steps: int = setting(0, "The most updates for any one candidate. 0 sets no limit.")
    beta: float = setting(1.0, "Weight of the uncertainty penalty.")

    def resolve_settings(self, algo: str, transition_count: int, overrides: Any) -> dict[str, Any]:
        """Returns every setting of one candidate.

        Args:
            algo: The name of its agent or model-based policy.
            transition_count: The dataset's size.
            overrides: The settings that differ from its default preset.
        """
        agent_class = model_based.find_policy_class(algo)
        values = presets.get_preset(agent_class, "default", self.task, transition_count) | overrides
        steps = values.get("steps", agent_class.steps)
        if not self.task.images:
            steps = math.ceil(steps * _compute_budget_fraction(transition_count))
        values["steps"] = min(steps, self.steps or steps)
        return agents.create_agent(agent_class, self.task, values).values()

    def create_candidate(
        self,
        name: str,
        description: str,
        algo: str,
        overrides: Any,
        *,
        transition_count: int,
        history: int = 1,
        **fields: Any,
    ) -> CandidateRecord:
        """Returns the record of one candidate.

        Args:
            name: Its name.
            description: A phrase that describes it.
            algo: The name of its agent or model-based policy.
            overrides: The settings that differ from its default preset.
            transition_count: The dataset's size.
            history: The number of observations that it receives.
            **fields: Further fields of the record.
        """
        fields |= {"settings": self.resolve_settings(algo, transition_count, overrides)}
        return CandidateRecord(
            name=name, description=description, algo=algo, history=history, **fields
        )


def create_fallback(auto: Auto, transition_count: int) -> CandidateRecord:
    """Returns the only candidate of `auto` on a dataset that no estimator supports.

    Args:
        auto: The run's settings.
        transition_count: The dataset's size.
    """
    name, description, algo = "clone", _CLONE, "bc"
    if auto.task.images and auto.task.discrete:
        name, description, algo = "critic", "conservative REM", "rem"
    return auto.create_candidate(
        name, description, algo, {}, transition_count=transition_count, history=auto.task.history
    )


def list_auto_candidates(
    auto: Auto,
    dataset: AnalyzedDataset,
    stages: Sequence[CandidateRecord] = (),
    *,
    has_model_free_estimator: bool = False,
) -> list[CandidateRecord]:
    """Returns the candidates of `auto`, in the order in which they are considered.

    Args:
        auto: The run's settings.
        dataset: The dataset.
        stages: The candidates of a deep ensemble, if one applies.
        has_model_free_estimator: Whether an estimator for a discrete action may evaluate the
            candidates. It supports no history.
    """
    create = functools.partial(auto.create_candidate, transition_count=dataset.total_count)
    task, structure, noise = auto.task, dataset.structure, dataset.action_noise
    has_memory = structure.behavior_has_memory and task.history > 1
    has_noise = noise.residual_std.any() or bool(task.one_hot_ranges)
    # Without action noise, no estimator could validate any other way of acting.
    is_explored = noise.is_complete or (has_noise and not structure.set_points.any())
    model_free: dict[str, Any] = {"requires_estimator": True, "skip_rule": "large_gain"}

    # Only this clone is exact for a controller with an integrator, so there it is always tried.
    fields: dict[str, Any] = {"requires_valid_model": None if has_memory else True}
    algo = "controller_clone" if has_memory and not task.one_hot_ranges else "trust_region"
    clone = create("clone", _CLONE, algo, {"beta": auto.beta}, history=task.history, **fields)
    in_model = _list_model_based(auto, dataset, is_explored)
    # To a regression, walls look like a need of history. A real one shows in the behavior too.
    is_markov = has_discontinuous_rewards(dataset.transitions) and not (
        has_memory and structure.plant_history > 1
    )
    history = 1 if has_model_free_estimator or is_markov else task.history
    learners = _list_value_learners(auto, dataset) if is_explored else []
    critics = [create(*learner, history=history, **model_free) for learner in learners]
    # Gradients through a model find little of a reward that is piecewise constant.
    is_sparse = has_few_reward_levels(dataset.transitions)
    candidates = [clone, *critics, *in_model] if is_sparse else [clone, *in_model, *critics]
    # One noiseless controller has no better episodes, and a network lacks its exact integrator.
    if has_noise or not (structure.loops or has_memory):
        settings = _SMALL_CLONE | {"favour_best": _choose_favour_best(dataset)}
        history = min(structure.behavior_history, task.history) if has_memory else 1
        candidates.append(
            create("best_episodes", _BEST_EPISODES, "bc", settings, history=history, **model_free)
        )
    settings = _get_large_clone_settings(dataset)
    description = _BEST_EPISODES if settings["favour_best"] else _CLONE
    large_clone = create("large_clone", description, "bc", settings, skip_rule="adequate_policy")
    return [*candidates, *stages, large_clone]


def _list_value_learners(auto: Auto, dataset: AnalyzedDataset) -> list[ValueCandidate]:
    transitions = dataset.transitions
    lengths = transitions.age[~transitions.continues] + 1.0
    length = float(lengths @ lengths / lengths.sum())  # Of the episode that has a typical step.
    if auto.task.discrete:
        return value_candidates.list_q_learners(auto.task, length)[1:]
    is_sparse = has_discontinuous_rewards(transitions)
    return value_candidates.list_actor_critics(length, auto.beta, has_sparse_rewards=is_sparse)


def _list_model_based(
    auto: Auto, dataset: AnalyzedDataset, is_explored: bool
) -> list[CandidateRecord]:
    """Returns the candidates that are optimized in the dynamics model."""
    candidates, shared_rules = [], []
    if has_few_reward_levels(dataset.transitions):
        shared_rules.append("large_gain")
    if has_discontinuous_rewards(dataset.transitions):
        shared_rules.append("unsupported_clone")  # Each would begin where the clone is.

    def add_candidate(
        name: str, description: str, algo: str, settings: Any, *rules: str, radius: float = 0.0
    ) -> None:
        record = auto.create_candidate(
            *(name, description, algo, settings | {"beta": auto.beta}),
            transition_count=dataset.total_count,
            history=auto.task.history,
            requires_valid_model=True,
            trust_region_radius=radius,
            skip_rule=" ".join([*rules, *shared_rules]),
        )
        candidates.append(record)

    if set_points := np.flatnonzero(dataset.structure.set_points).tolist():
        description = "the behavior policy with constant set points"
        add_candidate("set_points", description, "set_point", {"set_point_indices": set_points})
    for name, description, settings in list_controller_candidates(dataset, auto.task):
        add_candidate(name, description, "linear_controller", settings)
    for name, radius, rules in _TRUST_REGIONS * is_explored:
        description = f"trained in the models, within {radius} times the logged action noise"
        add_candidate(name, description, "trust_region", {}, *rules, radius=radius)
    return candidates


def list_model_free_candidates(
    auto: Auto, estimators: ModelFreeEvaluator, transition_count: int
) -> list[CandidateRecord]:
    """Returns the candidates of `auto` where the estimators for a discrete action suffice.

    Args:
        auto: The run's settings.
        estimators: Those estimators.
        transition_count: The dataset's size.
    """
    create = functools.partial(auto.create_candidate, transition_count=transition_count)
    learners = value_candidates.list_q_learners(auto.task, estimators.horizon)
    if settings := estimators.lookup_settings:
        description = "dynamic programming on the counts of the logged transitions"
        learners.insert(0, ValueCandidate("lookup", description, "lookup", settings))
    return [
        *(create(*row, requires_estimator=True, skip_rule="near_optimal") for row in learners),
        # Without its noise, the behavior policy itself may be better than all of those.
        create("clone", _CLONE, "bc", {} if auto.task.images else _DISCRETE_CLONE),
    ]


def list_agent_candidates(
    algo: str,
    agent: agents.Agent,
    explicit_settings: Collection[str],
    dataset: AnalyzedDataset | None,
) -> list[CandidateRecord]:
    """Returns a named agent with each of its regularization weights, the least regularized first.

    The last candidate is for a dataset on which no estimator is valid.

    Args:
        algo: The agent's name.
        agent: The agent, which has a `regularization`.
        explicit_settings: The names of the settings that the user set, which stay as they are.
        dataset: The dataset, or None if the estimators for a discrete action suffice.
    """
    assert agent.regularization
    setting_name, (weak, moderate, strong), strong_settings = agent.regularization
    small_actor = agent.select_values(_SMALL_ACTOR)
    weighting = _choose_unvalidated_favour_best(dataset) if dataset else 0.0
    favour_best = agent.select_values({"favour_best": weighting})
    candidates = []
    for name, weight, overrides in [
        ("bold", weak, small_actor),
        ("mild", moderate, small_actor),
        ("conservative", strong, strong_settings),  # With its usual actor, this is close to `bc`.
        ("cautious", strong, {**strong_settings, **favour_best}),
    ]:
        settings = {setting_name: weight, **overrides}
        settings = {key: value for key, value in settings.items() if key not in explicit_settings}
        description = f"{algo} with {setting_name}={weight}"
        if settings.get("favour_best"):
            description += ", favoring the best episodes"
        is_last = name == "cautious"
        candidates.append(
            CandidateRecord(
                name=name,
                description=description,
                algo=algo,
                history=agent.task.history,
                settings=settings,
                requires_valid_model=False if is_last else None,
                requires_estimator=not is_last,
                skip_rule="fallback" * is_last,
            )
        )
    return candidates


def _get_large_clone_settings(dataset: AnalyzedDataset) -> dict[str, Any]:
    """A larger dataset needs more updates, and fewer actors to average its noise away."""
    count, fraction = dataset.total_count, _compute_budget_fraction(dataset.total_count)
    # Few columns need no wide network, and where the history clone is expected to win, none does.
    is_narrow = (
        dataset.task.state_size <= _MAX_NARROW_STATE_SIZE or dataset.structure.behavior_has_memory
    )
    actor_count, width = (4.0, 128) if is_narrow else (8.0, 256)
    actor_count *= fraction / schedules.compute_step_multiplier(count)
    return actor.VECTOR_PRESET | {
        # With the factor that every candidate gets, this keeps the number of epochs constant.
        "steps": schedules.scale_steps(actor.VECTOR_PRESET["steps"] * fraction, count),
        "actors": max(round(actor_count), 1),
        "actor_hidden": (width,) * 3,
        "favour_best": _choose_unvalidated_favour_best(dataset),
    }


def _compute_budget_fraction(transition_count: int) -> float:
    """Returns the fraction of the usual updates that a dataset of this size can use."""
    return min(math.sqrt(transition_count / _FULL_BUDGET_TRANSITIONS), 1.0)


def _choose_favour_best(dataset: AnalyzedDataset) -> float:
    """Returns the strongest weighting of good episodes that leaves enough effective transitions."""
    quality = dataset.transitions.quality
    for favour_best in range(_MAX_FAVOUR_BEST, 0, -1):
        weights = np.exp(favour_best * (quality - quality.max()))
        if weights.sum() ** 2 / np.sum(weights**2) >= _MIN_EFFECTIVE_TRANSITIONS:
            return float(favour_best)
    return 0.0


def _choose_unvalidated_favour_best(dataset: AnalyzedDataset) -> float:
    """Without an estimator, episodes are weighted only if their actions explain their returns."""
    is_exogenous = dataset.structure.exogenous_share >= _MAX_EXOGENOUS_SHARE
    return 0.0 if is_exogenous else _choose_favour_best(dataset)
