"""`train`: from a data source and settings to a finished work directory."""

import contextlib
import dataclasses
import functools
import os
import sys
from collections.abc import Callable, Iterable
from typing import Any

import jax

from rem_tsrl import agents, cache, dynamics, envs, errors, imports, specs
from rem_tsrl.data import alignment, load_dataset
from rem_tsrl.data import statistics as dataset_statistics
from rem_tsrl.data.dataset import Dataset
from rem_tsrl.data.episode import Episode
from rem_tsrl.data.options import DataOptions
from rem_tsrl.data.replay_buffer import ReplayBuffer
from rem_tsrl.data.statistics import DatasetStatistics
from rem_tsrl.deployment import guards, loading, simulation
from rem_tsrl.selection import imputation, planning, search
from rem_tsrl.selection.candidates import AUTO
from rem_tsrl.settings import reject_unknown
from rem_tsrl.storage import checkpoints
from rem_tsrl.storage.options import RunOptions
from rem_tsrl.storage.records import CodeRecord, RunConfig, Summary
from rem_tsrl.storage.workdir import CONFIG, ESTIMATE, EVIDENCE, METRICS, SUMMARY, Workdir
from rem_tsrl.training import code_checksums, configs, stopping, task_resolution, warm_start
from rem_tsrl.training.loop import Loop
from rem_tsrl.training.mesh import Mesh, get_mesh
from rem_tsrl.training.metrics import Callback
from rem_tsrl.workflows import artifacts


def train(
    algo: agents.Algo | None = None,
    data: Any = None,
    workdir: str | os.PathLike[str] | None = None,
    *,
    env: envs.Env | None = None,
    callback: Callback | str | None = None,
    report: artifacts.OutputPath = None,
    onnx: artifacts.OutputPath = None,
    allow_unverified: bool = False,
    **settings: Any,
) -> dict[str, Any]:
    """Trains a policy, or resumes the run in `workdir`.

    Args:
        algo: An algorithm's name, an `Agent` subclass or its `module:Class` name. The default,
            `auto`, trains several candidates and selects one.
        data: Any source that `load_dataset` accepts.
        workdir: The work directory, local or on gs://.
        env: The evaluation environment. The default is the dataset's own, and `none` disables it.
        callback: A function, or its `module:name`, that receives each row of metrics.
        report: An HTML file to write the evidence page to.
        onnx: A file to export the policy to.
        allow_unverified: Whether to export a policy that was evaluated and not found to be better.
            Otherwise `onnx` raises `UnverifiedPolicyError`, after all other outputs are written.
        **settings: Fields of `RunOptions`, of `DataOptions` and of the agent. None is ignored.

    Returns:
        The entries of summary.json, which `Summary` documents.
    """
    settings = {name: value for name, value in settings.items() if value is not None}
    if data is None or workdir is None:
        raise errors.InputError("train needs `data` and `workdir`.")
    algo = algo or AUTO
    options = validate_settings(algo, settings)
    on_row = imports.import_object(callback) if isinstance(callback, str) else callback
    directory = Workdir(workdir)
    artifacts.validate_outputs(report, onnx)
    dataset = _load_training_dataset(algo, data, settings)
    if len(agents.resolve_variants(algo)) > 1:
        (algo,) = agents.resolve_variants(algo, task := dataset.infer_task())
        validate_settings(algo, settings, task)
    cache.evict_compiled_programs()
    env = _select_env(env, dataset, directory)
    options = dataclasses.replace(options, env=envs.get_name(env))
    summary = _train_or_resume(algo, dataset, directory, env, on_row, options, settings)
    if jax.process_index() == 0:
        artifacts.write_artifacts(directory, algo, dataset, report, onnx, allow_unverified)
    return summary.to_dict()


def validate_settings(
    algo: agents.Algo, settings: dict[str, Any], task: specs.Task | None = None
) -> RunOptions:
    """Raises `InputError` for settings that are invalid for any dataset, before one is read.

    Args:
        algo: The algorithm.
        settings: The further keywords of `train`.
        task: The dataset's task. Without it, the settings of any variant of `algo` are accepted.

    Returns:
        The run's options.
    """
    agent_class = planning.find_settings_class(algo)
    names = [*RunOptions.get_fields(), *DataOptions.get_fields()]
    for variant in agents.resolve_variants(algo, task):
        names += planning.find_settings_class(variant).get_fields()
    reject_unknown(settings, names, f"{agents.get_algorithm_name(algo)} setting")
    agent_class(task=specs.Task(), **agent_class.select_values(settings))
    DataOptions(**DataOptions.select_values(settings))
    options = RunOptions(**RunOptions.select_values(settings))
    if algo == AUTO and (options.preset != "default" or options.tdm_from):
        raise errors.InputError(
            "auto takes no preset and no tdm_from. Name an algorithm with --algo."
        )
    if options.init_from and options.tdm_from:
        raise errors.InputError("Give init_from or tdm_from, not both.")
    return options


def compute_code_record(algo: agents.Algo, options: RunOptions) -> CodeRecord:
    """Returns the checksums of a run's user-defined agent and dynamics models.

    Args:
        algo: The algorithm.
        options: The run's options.
    """
    model_classes = map(dynamics.find_model_class, options.dynamics_models)
    return code_checksums.compute_code_record([planning.find_settings_class(algo), *model_classes])


def _load_training_dataset(algo: agents.Algo, data: Any, settings: dict[str, Any]) -> Dataset:
    """Loads the dataset, which must have rewards unless the run only clones behavior."""
    is_cloning = issubclass(planning.find_settings_class(algo), agents.AGENTS["bc"])
    needs_rewards = not is_cloning or bool(settings.get("favour_best"))
    data_settings = DataOptions.select_values(settings)
    dataset = load_dataset(data, require_table_reward=needs_rewards, **data_settings)
    if needs_rewards and not dataset.has_rewards:
        requirer = "favour_best" if is_cloning else agents.get_algorithm_name(algo)
        raise errors.InputError(
            f"{dataset.name} has no rewards, which {requirer} needs. Add them to the data, or "
            "clone its behavior policy with --algo bc."
        )
    return dataset


def _select_env(env: envs.Env | None, dataset: Dataset, workdir: Workdir) -> envs.Env:
    """Returns the user's environment or else the dataset's, or "" for none."""
    if not env and dataset.env:
        stored = _read_resumable_config(workdir)
        if not stored or stored.run.env:  # A run that began without one continues without it.
            env = envs.select_dataset_env(dataset.env, dataset.infer_task(), dataset.name)
    env = env if env and env != "none" else ""
    return envs.match_recording_protocol(env, dqn_replay=dataset.clipped_rewards)


def _train_or_resume(
    algo: agents.Algo,
    dataset: Dataset,
    workdir: Workdir,
    env: envs.Env,
    callback: Callback | None,
    options: RunOptions,
    settings: dict[str, Any],
) -> Summary:
    algo_name, stored, source = (
        agents.get_algorithm_name(algo),
        _read_resumable_config(workdir),
        None,
    )
    if options.init_from and not stored:
        source = warm_start.read_source_config(options.init_from, algo_name)
    dataset = _prepare_columns(dataset, algo, settings, options, stored or source)
    dataset = task_resolution.resolve_task(dataset, options, env, stored)
    if options.history.isdecimal():  # This fails before a large dataset is read.
        task = dataset.infer_task().replace_history(int(options.history))
        dataset_statistics.check_size_limits(task, dataset.name)
    statistics = dataset_statistics.compute_statistics(dataset, options.data_memory_gb * 1e9)
    dataset.print_notes(statistics.notes)
    mesh = get_mesh(len(options.seeds), streamed=not statistics.fits_in_memory)

    with workdir.acquire_lock() if mesh.host_index == 0 else contextlib.nullcontext():
        if stored := _read_resumable_config(workdir):  # It may have changed before the lock.
            configs.check_same_inputs(workdir, stored, algo_name, statistics.fingerprint)
        plan = planning.plan_run(algo, settings, options, dataset, statistics, stored, source)
        config = plan.config.model_copy(update={"code": compute_code_record(algo, options)})
        normalizer, arrays, tdm_arrays = loading.restore_normalizer(config), {}, {}
        if env:
            envs.match_task(env, config.task, dataset.name, normalizer)
        if stored:
            configs.check_same_settings(workdir, stored, config)
            arrays = checkpoints.load_checkpoint(workdir)  # This verifies a finished run's too.
            is_same = (config.steps, options.randomized) == (stored.steps, stored.run.randomized)
            if is_same and (summary := workdir.read_run_summary()):
                return summary
            config = config.model_copy(update={"task_from_shapes": stored.task_from_shapes})
        elif source:
            arrays = warm_start.load_parameters(config, _list_stages(config, algo))
        elif options.tdm_from:
            tdm_arrays = warm_start.load_tdm(config)
            arrays = {} if config.candidates else tdm_arrays
        mesh.reduce_max(0)  # A barrier: every host reads the directory before one writes to it.
        if mesh.host_index == 0:
            analyzed = None if isinstance(plan.dataset, str) else plan.dataset
            description = task_resolution.describe_run(config, statistics, analyzed, plan.note)
            print(description, file=sys.stderr)
            if stored and options.randomized != stored.run.randomized:
                for name in (ESTIMATE, EVIDENCE, SUMMARY):  # Their verdicts depend on it.
                    (workdir.path / name).unlink(missing_ok=True)
            workdir.write_run_config(config)
            workdir.write_sample(max(statistics.leading_episodes, key=len).observations)

        open_buffer = functools.partial(_open_replay_buffer, dataset, statistics, options, mesh)
        entries: dict[str, Any] = {}
        with stopping.catch_stop_signals() as stop_event:
            loop = Loop(
                options.seeds, mesh, options, workdir, normalizer, arrays, stop_event, env, callback
            )
            try:
                with contextlib.closing(loop):
                    if config.candidates:
                        entries = search.select_policies(
                            loop,
                            config,
                            algo,
                            open_buffer,
                            plan.dataset,
                            tdm_arrays,
                            plan.model_free,
                        )
                    else:
                        agent = loading.restore_agent(config, algo)
                        loop.train("", agent, lambda: open_buffer(agent), evaluated=True)
            except errors.DivergedError as error:
                raise _explain_divergence(error, workdir) from None
        if env:
            returns = [row["return"] for row in loop.log.rows[-len(options.seeds) :]]
            entries |= _summarize_returns(env, returns, dataset, statistics)
        policies = loading.restore_selected_policies(config, loop.arrays, algo).values()
        summary = Summary(
            algo=config.algo,
            steps=config.steps,
            seeds=list(options.seeds),
            data=dataset.name,
            policy_checksums=[checkpoints.compute_checksum(policy.state) for policy in policies],
            **entries,
        )
        if mesh.host_index == 0:
            workdir.write_json(SUMMARY, summary.to_dict())
        return summary


def _list_stages(config: RunConfig, algo: agents.Algo) -> dict[str, agents.Trainable]:
    stages: dict[str, agents.Trainable] = {
        record.name: loading.restore_agent(config, algo, index)
        for index, record in enumerate(config.candidates)
    }
    stages |= search.list_model_stages(config)
    return stages or {"": loading.restore_agent(config, algo)}


def _read_resumable_config(workdir: Workdir) -> RunConfig | None:
    """Returns the stored config, or None if there is no checkpoint and no result to overwrite."""
    protected_files = [SUMMARY, METRICS, "checkpoints"]
    if workdir.has_file(CONFIG):
        config, protected_files = workdir.read_run_config(), [SUMMARY]
        if checkpoints.find_latest_update(workdir) is not None:
            return config
    if existing := list(filter(workdir.has_file, protected_files)):
        raise errors.InputError(
            f"{workdir} holds {', '.join(existing)} but no run to resume. Name a new directory."
        )
    return None


def _prepare_columns(
    dataset: Dataset,
    algo: agents.Algo,
    settings: dict[str, Any],
    options: RunOptions,
    earlier: RunConfig | None,
) -> Dataset:
    """Orders and imputes columns as the `earlier` run did, which is resumed or is `init_from`."""
    if earlier and options.init_from:
        task = dataclasses.replace(earlier.task, never_taken=())
        unused_columns = guards.list_unused_columns(task, loading.restore_normalizer(earlier))
        return alignment.align_with_run(dataset, task, unused_columns)
    if earlier:
        return dataset.filled(earlier.data.imputed_columns)
    if dataset.gappy and planning.needs_selection(algo, options, settings):
        return imputation.impute_unused_columns(dataset, options)
    return dataset


def _open_replay_buffer(
    dataset: Dataset,
    statistics: DatasetStatistics,
    options: RunOptions,
    mesh: Mesh,
    agent: agents.Agent,
    select_episodes: Callable[[Iterable[Episode]], Iterable[Episode]] = iter,
) -> ReplayBuffer:
    """Replicates a dataset that fits on every device. Otherwise each host streams its shards."""
    if not statistics.fits_in_memory:
        dataset = dataset.select_host_shards(mesh.host_index, mesh.host_count)
        for phase in agent.phases():
            if phase.batch_size % mesh.host_count:
                raise errors.InputError(
                    f"A batch of {phase.batch_size} does not divide among {mesh.host_count} hosts."
                )
    dataset = dataclasses.replace(dataset, task=statistics.task)
    return ReplayBuffer(
        lambda: iter(select_episodes(dataset_statistics.iterate_episodes(dataset, statistics))),
        statistics,
        agent.task,
        options.data_memory_gb * 1e9,
        options.samples_per_frame,
        mesh.replicated if statistics.fits_in_memory else mesh.by_host,
    )


def _explain_divergence(error: errors.DivergedError, workdir: Workdir) -> errors.DivergedError:
    count = checkpoints.find_latest_update(workdir)
    status = "Nothing was saved" if count is None else f"The checkpoint at update {count} is kept"
    return errors.DivergedError(f"{error} {status}. A lower learning rate may help.")


def _summarize_returns(
    env: envs.Env, returns: list[float], dataset: Dataset, statistics: DatasetStatistics
) -> dict[str, Any]:
    """Returns the summary's scores for each seed and, if comparable, for the behavior policy."""
    entries = simulation.summarize_returns(env, returns)
    is_comparable = envs.has_comparable_dataset_returns(env) and not dataset.clipped_rewards
    if dataset.has_rewards and statistics.ordered and is_comparable:
        entries["logger_return"] = dataset_statistics.compute_mean_return(dataset, statistics)
        behavior = simulation.summarize_returns(env, [entries["logger_return"]])
        if "normalized_scores" in behavior:
            (entries["logger_normalized_score"],) = behavior["normalized_scores"]
    return entries
