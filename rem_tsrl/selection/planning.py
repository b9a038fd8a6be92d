"""From a user's settings and the dataset's statistics to a run's config and its candidates."""

import dataclasses
from typing import Any, NamedTuple

import numpy as np

from rem_tsrl import agents, dynamics, errors, model_based, specs
from rem_tsrl.agents import presets
from rem_tsrl.data import dwell_times
from rem_tsrl.data.dataset import Dataset
from rem_tsrl.data.normalizer import Normalizer
from rem_tsrl.data.statistics import DatasetStatistics, check_size_limits
from rem_tsrl.deployment import loading
from rem_tsrl.dynamics import analysis
from rem_tsrl.dynamics.formulas import Specification
from rem_tsrl.dynamics.structure import SystemStructure
from rem_tsrl.ope.model_based import list_applicable_models
from rem_tsrl.ope.model_free import ModelFreeEvaluator, fit_evaluator
from rem_tsrl.selection import candidates, staged_search
from rem_tsrl.selection.candidates import AUTO, Auto
from rem_tsrl.storage.options import RunOptions
from rem_tsrl.storage.records import RunConfig
from rem_tsrl.training import configs

_CLEAR_MEMORY_RATIO = 10.0


class Plan(NamedTuple):
    """A run that is ready to start or resume.

    Attributes:
        config: Its config.
        dataset: The analyzed dataset if the run fits dynamics models, or else why it does not.
        note: A remark for the user, if any.
        model_free: The estimators for a discrete action, if the run may use them.
    """

    config: RunConfig
    dataset: dynamics.AnalyzedDataset | str
    note: str
    model_free: ModelFreeEvaluator | None = None


def find_settings_class(algo: agents.Algo) -> Any:
    """Returns `Auto` or an agent's class.

    Args:
        algo: The algorithm.
    """
    return Auto if algo == AUTO else agents.find_agent_class(algo)


def needs_selection(algo: agents.Algo, options: RunOptions, settings: dict[str, Any]) -> bool:
    """Returns whether a run is `auto`, or an agent whose regularization weight is left open.

    Args:
        algo: The algorithm.
        options: The run's options.
        settings: The settings that the user set.
    """
    if algo == AUTO:
        return True
    regularization = agents.find_agent_class(algo).regularization
    return bool(
        options.preset == "default" and regularization and regularization.setting not in settings
    )


def plan_run(
    algo: agents.Algo,
    settings: dict[str, Any],
    options: RunOptions,
    dataset: Dataset,
    statistics: DatasetStatistics,
    stored: RunConfig | None,
    source: RunConfig | None,
) -> Plan:
    """Resolves a run's task, settings and candidates.

    Args:
        algo: The algorithm.
        settings: The settings that the user set.
        options: The run's options.
        dataset: The dataset.
        statistics: Its statistics.
        stored: The config of the run to resume, whose task, defaults and candidates are kept.
        source: The config of the run that `init_from` names, whose columns, history and units
            are kept.

    Returns:
        The plan.
    """
    name, settings_class, is_auto = (
        agents.get_algorithm_name(algo),
        find_settings_class(algo),
        algo == AUTO,
    )
    history = options.history or (AUTO if is_auto else "0")
    if options.init_from and not options.history.isdecimal() and (earlier := stored or source):
        history = str(earlier.task.history)
    task = statistics.task.replace_history(0 if history == AUTO else int(history))
    task = dataclasses.replace(task, rate_limited=bool(options.action_rate))
    task = dwell_times.resolve_dwell_times(
        task, options.min_on_time, options.min_off_time, dataset.sample_period
    )
    _check_task(algo, settings, options, dataset, statistics, task)
    is_open = needs_selection(algo, options, settings) and (is_auto or not task.images)
    unsupported_reason = analysis.explain_unsupported(statistics, candidates.MIN_TRANSITIONS)
    estimators = None
    if is_open and task.history == 1:
        estimators = _fit_model_free(dataset, statistics, options, stored)
    # Where these estimators suffice, no structure is identified and no dynamics model is fitted.
    is_model_free = bool(estimators and _is_sufficient(estimators, dataset, stored, source))
    if is_model_free:
        unsupported_reason, history = "it needs no dynamics model", "0"
    selects = bool(is_open and not unsupported_reason and (not stored or stored.structure))

    if dataset.keep and not (is_open or stored):
        raise errors.InputError(
            f"Only policy selection enforces --keep, and this run of {name} selects nothing. "
            "Use auto, or a default preset without its regularization weight. To only measure the "
            "violations, train without --keep and give it to `evaluate --data`."
        )

    def fit_normalizer(agent: Any) -> Normalizer:
        if stored:
            return loading.restore_normalizer(stored)
        normalizer = configs.fit_normalizer(statistics, options, agent)
        return (
            normalizer.inherit_units(loading.restore_normalizer(source)) if source else normalizer
        )

    analyzed, note = None, ""
    # A named agent gets a history only if the behavior policy clearly had one.
    detects_memory = (
        not (options.history or is_auto or options.init_from or task.stacked)
        and options.preset == "default"
    )
    if stored:
        task = _restore_task(task, stored, keep_history=history == AUTO or detects_memory)
    identifies_history = history == AUTO or (detects_memory and statistics.fits_in_memory)
    if selects or (identifies_history and not unsupported_reason and not stored):
        analyzed = analysis.analyze_dataset(
            *(dataset, statistics, task, fit_normalizer(None), options),
            structure=SystemStructure(**dict(stored.structure))
            if stored and stored.structure
            else None,
            drop_unused=selects and not (source or task.ignored),
        )
        structure, task = (
            analyzed.structure,
            dataclasses.replace(task, ignored=analyzed.task.ignored),
        )
        task = task.replace_history(structure.history) if history == AUTO else task
        if detects_memory and structure.memory_ratio > _CLEAR_MEMORY_RATIO:
            task = task.replace_history(structure.behavior_history)
            note = (
                "The behavior policy has a memory, so this policy has a history. Act with `step`."
            )
        if is_auto:  # Its policies share the models' inputs.
            analyzed = dataclasses.replace(analyzed, task=task)
            analyzed = analyzed if stored else analyzed.lift_rate_limits(options.action_rate)
        if structure.behavior_has_memory and task.history < structure.behavior_history:
            note = "The behavior policy used a longer history than this one. Try --history auto."

    values = (
        {} if is_auto else presets.get_preset(settings_class, options.preset, task, statistics.size)
    )
    is_unevaluated = is_open and unsupported_reason and not is_model_free
    if is_unevaluated and not is_auto and not _covers_all_actions(statistics):
        setting_name, weights, cloning_settings = settings_class.regularization
        values |= {setting_name: weights[-1], **cloning_settings}
        note = f"No estimator applies, as {unsupported_reason}. "
        note += (
            f"So without --{setting_name}, it takes its most conservative value, {weights[-1]:g}."
        )
    values |= configs.get_inherited_settings(stored, name, settings_class, options) | settings
    agent: Any = (
        Auto(task=task, **Auto.select_values(values))
        if is_auto
        else agents.create_agent(settings_class, task, values)
    )

    is_fallback = selects and analyzed and not analyzed.structure.behavior_has_memory
    if not (is_model_free or (is_fallback and estimators and estimators.data)):
        estimators = None
    fields: dict[str, Any] = {}
    if stored and stored.candidates and (is_auto or selects or is_model_free):
        fields = {key: getattr(stored, key) for key in ("candidates", "structure", "model_steps")}
    elif selects and analyzed:
        fields = _plan_selection(name, agent, settings, options, analyzed, bool(estimators))
    elif estimators and is_auto:
        fields = {
            "candidates": candidates.list_model_free_candidates(agent, estimators, statistics.size)
        }
    elif estimators:
        fields = {"candidates": candidates.list_agent_candidates(name, agent, settings, None)}
    elif is_auto:
        fields = {"candidates": [candidates.create_fallback(agent, statistics.size)]}
    first_agent = agent
    if is_auto:  # The first candidate determines how rewards and images are normalized.
        first = fields["candidates"][0]
        first_agent = agents.create_agent(
            model_based.find_policy_class(first.algo), task, first.settings
        )
    normalizer = fit_normalizer(first_agent)
    if analyzed:
        normalizer = normalizer._replace(action_rate=analyzed.normalizer.action_rate)
    config = configs.create_config(name, agent, settings, options, dataset, statistics, normalizer)
    return Plan(
        RunConfig(**dict(config) | fields),
        analyzed if selects and analyzed else unsupported_reason,
        note,
        estimators,
    )


def _fit_model_free(
    dataset: Dataset, statistics: DatasetStatistics, options: RunOptions, stored: RunConfig | None
) -> ModelFreeEvaluator | None:
    """Returns the estimators for a discrete action, unless the run cannot use them."""
    if statistics.size < candidates.MIN_TRANSITIONS:
        return None
    if stored and not any(candidate.requires_estimator for candidate in stored.candidates):
        return None
    return fit_evaluator(dataset, statistics, options)


def _is_sufficient(
    estimators: ModelFreeEvaluator,
    dataset: Dataset,
    stored: RunConfig | None,
    source: RunConfig | None,
) -> bool:
    """An earlier run's dynamics models stay, and only dynamics models can enforce a constraint."""
    if stored:
        return not stored.structure
    return not (dataset.keep or (source and source.structure)) and estimators.is_sufficient


def _check_task(
    algo: agents.Algo,
    settings: dict[str, Any],
    options: RunOptions,
    dataset: Dataset,
    statistics: DatasetStatistics,
    task: specs.Task,
) -> None:
    if set(Specification.create(dataset, options).resolve_columns(task).in_formulas) & set(
        task.ignored
    ):
        raise errors.InputError(
            f"A formula names a column that {options.init_from} ignores. Leave out init_from."
        )
    Specification.create(dataset, options).find_randomized_actions(task)  # Checks the names.
    check_size_limits(task, dataset.name)
    if algo != AUTO:
        name = agents.get_algorithm_name(algo)
        agents.check_task_supported(agents.find_agent_class(algo), task, name, dataset.name)
    if not statistics.ordered and (task.history > 1 or settings.get("favour_best")):
        raise errors.InputError(
            f"{dataset.name}: its rows are out of order, but history and favour_best need episodes."
        )


def _plan_selection(
    algo: str,
    agent: Any,
    settings: dict[str, Any],
    options: RunOptions,
    dataset: dynamics.AnalyzedDataset,
    has_model_free_estimator: bool,
) -> dict[str, Any]:
    """Returns the fields of the config that describe the candidates and their models."""
    models = list_applicable_models(
        list(map(dynamics.find_model_class, options.dynamics_models)), dataset
    )
    stages = []
    if dynamics.DeepEnsemble.name in [model.name for model in models]:
        stages = staged_search.list_stages(algo, agent, settings, dataset.total_count)
    records = (
        candidates.list_auto_candidates(
            agent, dataset, stages, has_model_free_estimator=has_model_free_estimator
        )
        if algo == AUTO
        else candidates.list_agent_candidates(algo, agent, settings, dataset) + stages
    )
    steps = options.model_steps or models[0].choose_step_count(dataset.total_count)
    return {"candidates": records, "structure": dataset.structure, "model_steps": steps}


def _restore_task(task: specs.Task, stored: RunConfig, *, keep_history: bool) -> specs.Task:
    """Returns the task with what the run identified when it began."""
    history = stored.task.history if keep_history else task.history
    task = dataclasses.replace(task, ignored=stored.task.ignored, history=history)
    return dataclasses.replace(task, never_taken=()) if stored.task_from_shapes else task


def _covers_all_actions(statistics: DatasetStatistics) -> bool:
    """Returns whether every action was logged in every state, so that nothing is extrapolated."""
    if not (statistics.task.discrete and statistics.episodes):
        return False
    pairs = {
        (episode.observations[step].tobytes(), episode.actions[step])
        for episode in statistics.episodes
        for step in np.flatnonzero(episode.usable).tolist()
    }
    return len(pairs) == len({state for state, _ in pairs}) * len({action for _, action in pairs})
