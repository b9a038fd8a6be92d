"""Trains the candidates of a run, and selects the best validated one for each seed."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from rem_tsrl import agents, dynamics, model_based, ope
from rem_tsrl.deployment import calibration, loading
from rem_tsrl.deployment.policy import Policy
from rem_tsrl.dynamics.fitting import ModelFitting
from rem_tsrl.dynamics.transitions import select_rows
from rem_tsrl.model_based import controller_report
from rem_tsrl.model_based.base import RolloutData
from rem_tsrl.model_based.lookup_policy import LookupPolicy
from rem_tsrl.ope.model_based import get_model_task, stack_seeds
from rem_tsrl.ope.model_free import ModelFreeEvaluator
from rem_tsrl.selection import ranking
from rem_tsrl.selection.candidates import AUTO
from rem_tsrl.selection.evaluators import (
    RolloutEvaluator,
    fit_evaluators,
)
from rem_tsrl.selection.seed_search import SeedSearch, Selection
from rem_tsrl.storage import checkpoints
from rem_tsrl.storage.records import CandidateRecord, RunConfig
from rem_tsrl.storage.workdir import Row
from rem_tsrl.training.loop import Loop, TrainingData

# It takes an agent and, optionally, a function that maps all episodes to those to train on.
OpenReplayBuffer = Callable[..., TrainingData]


def select_policies(
    loop: Loop,
    config: RunConfig,
    algo: agents.Algo,
    open_replay_buffer: OpenReplayBuffer,
    dataset: dynamics.AnalyzedDataset | str,
    shared_arrays: checkpoints.Arrays,
    model_free: ModelFreeEvaluator | None = None,
) -> dict[str, Any]:
    """Trains and evaluates the candidates, and stores each seed's selection in the checkpoint.

    Args:
        loop: The run's loop.
        config: The run.
        algo: Its algorithm.
        open_replay_buffer: Opens the data for an agent.
        dataset: The analyzed dataset, or the reason why it has no dynamics model.
        shared_arrays: Arrays from which every candidate of a named agent starts.
        model_free: The estimators for a discrete action, if the run may use them.

    Returns:
        The entries of summary.json that describe the selection.
    """
    candidates, entries = config.candidates, dict[str, Any]()
    trainables = [loading.restore_agent(config, algo, index) for index in range(len(candidates))]
    if isinstance(dataset, str) and not model_free:
        open_data = functools.partial(open_replay_buffer, trainables[0])
        loop.train(candidates[0].name, trainables[0], open_data, evaluated=True)
        reason = f"No estimator supports this dataset, as {dataset}."
        selections = [Selection(0, {0: None}, reason)] * len(config.run.seeds)
    else:
        models: list[RolloutEvaluator] = []
        if isinstance(dataset, str):
            assert model_free
            searches = [SeedSearch(config, model_free) for _ in config.run.seeds]
        else:
            searches, models = _start_searches(loop, config, dataset, model_free)
        _train_candidates(
            loop, config, trainables, open_replay_buffer, searches, models, shared_arrays
        )
        selections = [search.select_policy() for search in searches]
        for seed, search in zip(config.run.seeds, searches, strict=True):
            if loop.workdir and (search.has_valid_model or search.reserved_model):
                assert isinstance(search.evaluator, RolloutEvaluator)
                analyzed, ensemble, _ = search.evaluator.models
                calibration.store_monitor(loop.workdir, [seed], analyzed, ensemble)
        verdict = selections[0].verdicts[selections[0].selected]
        names = (name for search in searches for name in search.evaluator.estimator_names)
        entries["thresholds"] = dataclasses.asdict(verdict.thresholds)
        entries["gamma"] = [search.evaluator.gamma for search in searches]
        entries["estimators"] = list(dict.fromkeys(names))

    def create_rows() -> list[Row]:
        rows: list[Row] = [
            {"step": trainables[selection.selected].steps} for selection in selections
        ]
        if not config.run.env:
            return rows
        returns = loop.compute_returns(loading.restore_selected_policies(config, loop.arrays, algo))
        return [row | {"return": value} for row, value in zip(rows, returns, strict=True)]

    selected = [candidates[selection.selected] for selection in selections]
    indices = np.array([selection.selected for selection in selections])
    loop.record_result("chosen", {"chosen": indices}, create_rows)
    policies = loading.restore_selected_policies(config, loop.arrays, algo).values()
    if any(controllers := list(map(controller_report.describe_controller, policies))):
        entries["controllers"] = controllers
    return entries | {
        "candidates": [
            [
                _describe_candidate(candidates[i], verdict)
                for i, verdict in selection.verdicts.items()
            ]
            for selection in selections
        ],
        "settings": [
            (config.agent if config.algo != AUTO else {}) | candidate.settings
            for candidate in selected
        ],
        "chosen": [candidate.name for candidate in selected],
        "reasons": [
            f"Chose {candidate.name}: {candidate.description}. {selection.reason}"
            for candidate, selection in zip(selected, selections, strict=True)
        ],
    }


def list_model_stages(config: RunConfig) -> dict[str, agents.Trainable]:
    """Returns the first dynamics model's trainable by its stage name, if the run has one.

    Args:
        config: The run.
    """
    if config.structure is None:
        return {}
    model_class = dynamics.find_model_class(config.run.dynamics_models[0])
    task = get_model_task(config, model_class)
    return {model_class.stage: ModelFitting(model_class(task, config.model_steps))}


def _start_searches(
    loop: Loop,
    config: RunConfig,
    dataset: dynamics.AnalyzedDataset,
    model_free: ModelFreeEvaluator | None,
) -> tuple[list[SeedSearch], list[RolloutEvaluator]]:
    """Fits the models. Returns each seed's search, and the models to optimize policies in."""
    stages, searches = fit_evaluators(loop, config, dataset), []
    # A model with candidates of its own leaves the other candidates without a valid model.
    reserved = {candidate.dynamics_model for candidate in config.candidates}
    general = next(
        (row for row in stages if any(e.model_name not in reserved for e in row)), stages[0]
    )
    for general_evaluator, *row in zip(general, *stages, strict=True):
        evaluator = next((e for e in row if e.model_name), row[0])
        # Validating the model-free estimators is costly, so that waits until they are needed.
        is_model_free = not evaluator.estimator_names and model_free and model_free.is_valid
        search = SeedSearch(
            config,
            model_free if model_free and is_model_free else evaluator,
            has_valid_model=general_evaluator.model_name not in reserved,
            reserved_model=evaluator.model_name * (evaluator.model_name in reserved),
        )
        searches.append(search)
    return searches, general


def _train_candidates(
    loop: Loop,
    config: RunConfig,
    trainables: list[agents.Agent],
    open_replay_buffer: OpenReplayBuffer,
    searches: list[SeedSearch],
    models: list[RolloutEvaluator],
    shared_arrays: checkpoints.Arrays,
) -> None:
    """Trains each candidate that some seed's search needs, and adds it to those searches."""
    open_rollout_data = functools.cache(
        lambda: loop.put_resident(RolloutData.create(models[0].models.dataset))
    )
    normalizer, earlier_phases = loading.restore_normalizer(config), {config.algo: shared_arrays}
    held_out = [s.evaluator for s in searches if isinstance(s.evaluator, ModelFreeEvaluator)]
    masks = [evaluator.mask_held_out for evaluator in held_out[:1]]

    def bind_data(index: int) -> tuple[agents.Agent, Any]:
        """Returns a candidate's trainable and what opens its data, or None if it has no updates."""
        agent = trainables[index]
        if isinstance(agent, LookupPolicy):
            return agent, None
        if not isinstance(agent, model_based.ModelBasedPolicy):
            return agent, functools.partial(open_replay_buffer, agent, *masks)
        if config.candidates[index].name in ranking.CLONES:
            return agent, None
        dataset, ensemble, _ = models[0].models
        return agent.bind_model(ensemble.model, dataset), open_rollout_data

    def compile_candidate(index: int) -> None:
        """Compiles a candidate on a spare core, if no verdict can make it unnecessary."""
        candidate = config.candidates[index]
        is_certain = config.algo == AUTO and not (candidate.skip_rule or candidate.warm_start)
        is_new = not checkpoints.select_stage(candidate.name, loop.arrays)
        if is_certain and is_new and candidate.enabled and searches[0].needs_candidate(index):
            trainable, open_data = bind_data(index)
            if open_data:
                loop.compile_ahead(trainable, open_data())

    for index, (candidate, agent) in enumerate(zip(config.candidates, trainables, strict=True)):
        seed_indices = [i for i, search in enumerate(searches) if search.needs_candidate(index)]
        if not (seed_indices and candidate.enabled):
            continue
        (trainable, open_data), arrays = bind_data(index), earlier_phases.get(candidate.algo, {})
        if isinstance(agent, LookupPolicy):
            state = held_out[0].create_lookup_state(agent, normalizer)
            arrays = stack_seeds([state] * len(searches))
        elif isinstance(agent, model_based.ModelBasedPolicy):
            fixed_states = [_create_fixed_state(agent, candidate, row) for row in models]
            arrays = arrays | stack_seeds(fixed_states)
        if candidate.warm_start:
            arrays = checkpoints.select_stage(candidate.warm_start, loop.arrays)
            arrays |= _skip_to_last_phase(agent)
        if index + 1 < len(trainables):
            compile_candidate(index + 1)
        is_evaluated = config.algo != AUTO
        states = loop.train(candidate.name, trainable, open_data, arrays, evaluated=is_evaluated)
        if open_data:
            earlier_phases[candidate.algo] = _extract_earlier_phases(agent, states)
        for seed_index in seed_indices:
            policy = Policy(agent, select_rows(states, seed_index), normalizer)
            searches[seed_index].add_policy(index, policy)


def _create_fixed_state(
    policy: model_based.ModelBasedPolicy, candidate: CandidateRecord, evaluator: RolloutEvaluator
) -> Any:
    dataset, ensemble, behavior = evaluator.models
    members = ensemble.select_members(ensemble.model.training_members)
    return policy.create_fixed_state(dataset, members, behavior, candidate.trust_region_radius)


def _describe_candidate(candidate: CandidateRecord, verdict: ope.Verdict | None) -> dict[str, Any]:
    row: dict[str, Any] = {"name": candidate.name, "about": candidate.description}
    if verdict:
        row |= {"outcome": verdict.outcome.value, **verdict.difference._asdict()}
        row |= {"broken": verdict.violation_rate.value} if verdict.violation_rate else {}
    return row


def _extract_earlier_phases(agent: agents.Agent, states: Any) -> checkpoints.Arrays:
    """Returns the arrays of all phases but the last, which the candidates of an agent share."""
    names = [phase.name for phase in agent.phases()[:-1]]
    arrays = checkpoints.flatten_state(states)
    arrays = {key: array for key, array in arrays.items() if key.partition(".")[0] in names}
    return arrays | _skip_to_last_phase(agent) if arrays else {}


def _skip_to_last_phase(agent: agents.Agent) -> checkpoints.Arrays:
    return {"updates": np.array(sum(phase.steps for phase in agent.phases()[:-1]))}
