"""`evaluate`: a run's policies in a simulator, or any controller on a dataset."""

import dataclasses
import json
import os
import sys
from typing import Any

import numpy as np

from rem_tsrl import envs, errors
from rem_tsrl.data import load_dataset
from rem_tsrl.data.dataset import Dataset
from rem_tsrl.data.options import DataOptions
from rem_tsrl.deployment import calibration, simulation
from rem_tsrl.deployment.loading import load_policies
from rem_tsrl.deployment.policy import Policy
from rem_tsrl.ope import controllers, drift, evidence
from rem_tsrl.settings import Settings, reject_unknown, setting
from rem_tsrl.storage.options import RunOptions
from rem_tsrl.storage.workdir import ESTIMATE, EVIDENCE, Workdir
from rem_tsrl.workflows import estimation

_ACTION_BOUNDS = ("action_low", "action_high")
# The settings of `train` that describe the plant and its models. By default they are the run's.
PLANT_SETTINGS = (
    "exogenous",
    "endogenous",
    "setpoints",
    "randomized",
    "model_steps",
    *_ACTION_BOUNDS,
)


@dataclasses.dataclass(frozen=True, kw_only=True)
class EvaluateOptions(Settings):
    """The settings of `evaluate`."""

    seeds: tuple[int, ...] = setting((), "The seeds whose policies are evaluated. By default all.")
    eval_episodes: int = setting(10, "Episodes for each seed.", low=1)
    eval_steps: int = setting(0, "Play further rounds of episodes until this many steps are done.")
    video: str = setting("", "A .gif file for one episode of the first seed.")
    gamma: float = setting(0.99, "With `data`, the discount for each step.", high=0.9999)
    estimator: str = setting(
        "", "With `data`, one estimator, by name or as module:Class. By default all valid ones."
    )
    dynamics_models: tuple[str, ...] = setting(
        RunOptions.dynamics_models,
        "With `data`, the dynamics models to try in order, by name or as module:Class.",
    )


def evaluate(
    workdir: str | os.PathLike[str] | None = None,
    *,
    data: Any = None,
    env: envs.Env | None = None,
    policy: Any = None,
    algo: Any = None,
    **settings: Any,
) -> dict[str, Any]:
    """Evaluates a run's last checkpoint in a simulator, or any controller off-policy on a dataset.

    Args:
        workdir: The run's work directory.
        data: Anything that `load_dataset` takes. With `workdir`, a table is read as it was for
            training.
        env: The simulator. Without this or `data`, it is the run's own.
        policy: A controller to evaluate on `data`, instead of a run: a function of a batch of
            observations, an object with `start` and `step`, the `module:name` of either, or the
            path of an .onnx file.
        algo: The run's algorithm, if it is one of your own.
        **settings: The fields of `EvaluateOptions` and, for `data`, of `DataOptions` and the
            `PLANT_SETTINGS` of `RunOptions`.

    Returns:
        Each seed's mean return in the simulator, or the estimates as `by_seed`. The first seed's
        estimate is also at the top level, as that is the one which `load_policy` and `export` take.
    """
    settings = {name: value for name, value in settings.items() if value is not None}
    names = [*EvaluateOptions.get_fields(), *PLANT_SETTINGS, *DataOptions.get_fields()]
    reject_unknown(settings, names)
    options = EvaluateOptions(**EvaluateOptions.select_values(settings))
    plant_settings = {name: settings[name] for name in PLANT_SETTINGS if name in settings}
    if data is not None and (env or options.video):
        raise errors.InputError(
            "Give a dataset with --data, or a simulator with --env and --video, not both."
        )
    if (workdir is None) == (policy is None):
        raise errors.InputError("Give either a run with --workdir, or a controller with --policy.")
    dataset_flags = [name for name in ("estimator", *PLANT_SETTINGS) if settings.get(name)]
    if data is None and (flags := dataset_flags + ["policy"] * (policy is not None)):
        raise errors.InputError(f"--{flags[0]} needs a dataset. Give one with --data.")
    if workdir is None:
        run_options = RunOptions(dynamics_models=options.dynamics_models, **plant_settings)
        dataset = load_dataset(data, **DataOptions.select_values(settings))
        return _evaluate_controller(policy, dataset, options, run_options)

    if plant_settings.keys() & _ACTION_BOUNDS:
        raise errors.InputError(
            "--action_low and --action_high need --policy. A run keeps the bounds that it had."
        )
    directory = Workdir(workdir)
    policies, config = load_policies(workdir, options.seeds, algo), directory.read_run_config()
    if data is None:
        env = env or _check_stored_env(config.run.env)
        env = envs.match_recording_protocol(env, dqn_replay=config.data.clipped_rewards)
        return _evaluate_in_simulator(policies, env, options, f"The policy in {directory}")

    # The subset that the run trained on does not apply to another dataset.
    stored = {
        key: value for key, value in config.data.options.items() if not key.startswith("data_")
    }
    if config.task.actions[0].name and not any(config.task.action_levels):
        stored["action_type"] = "continuous"  # However few values this table has.
    dataset = load_dataset(data, **(stored | DataOptions.select_values(settings)))
    return evaluate_on_dataset(
        directory, policies, dataset, options, plant_settings, print_notes=True
    )


def evaluate_on_dataset(
    workdir: Workdir,
    policies: dict[int, Policy],
    dataset: Dataset,
    options: EvaluateOptions,
    plant_settings: dict[str, Any] | None = None,
    *,
    print_notes: bool = False,
) -> dict[str, Any]:
    """Fits new estimators, and stores their verdicts in the work directory for `report`.

    Args:
        workdir: The run.
        policies: Its policies, by seed. Verdicts are stored only if all seeds are given, in order.
        dataset: The dataset.
        options: The settings of the evaluation.
        plant_settings: Values of `PLANT_SETTINGS` that replace the run's.
        print_notes: Whether to print the reader's notes on the dataset.

    Returns:
        What `evaluate` returns.
    """
    config, first_policy = workdir.read_run_config(), next(iter(policies.values()))
    run_options = dataclasses.replace(
        config.run, dynamics_models=options.dynamics_models, **(plant_settings or {})
    )
    data = estimation.prepare_for_policy(first_policy, dataset, run_options)
    statistics = data.statistics
    if print_notes:
        dataset.print_notes(statistics.notes)
    training_rows, names = drift.find_training_rows(workdir, dataset, statistics)
    fitted = estimation.fit_estimators(data, options.gamma, options.estimator, training_rows, names)
    estimates = list(map(fitted.estimate_values, policies.values()))
    result, model_based = fitted.describe_results(policies, estimates), fitted.model_based
    result["unseen"] = drift.is_unseen(config, statistics, dataset.period)
    if model_based:
        result |= drift.measure_drift(workdir, model_based, statistics)
    if tuple(policies) != config.run.seeds:  # The page is about the policy that `export` takes.
        print("The estimates are not stored for `report`, because of --seeds.", file=sys.stderr)
    elif workdir.read_run_summary() and (not workdir.local or os.access(workdir.path, os.W_OK)):
        record = result | {"steps": config.steps}
        if model_based:
            is_first = estimates[0][0].estimator == model_based.name
            gains = (estimates[0][0] if is_first else model_based.estimate(first_policy)).details
            details = evidence.collect_details(first_policy, model_based, gains)
            details |= statistics.describe_rows() | {"seconds": dataset.sample_period}
            workdir.write_text(EVIDENCE, json.dumps(record | details))
        else:  # The page would otherwise show an earlier verdict.
            (workdir.path / EVIDENCE).unlink(missing_ok=True)
        if model_based and model_based.validate().is_valid:
            unmonitored = [seed for seed, policy in policies.items() if not policy.monitor]
            calibration.store_monitor(workdir, unmonitored, *model_based.models[:2])
        workdir.write_json(ESTIMATE, record)
    return result["by_seed"][0] | result


def _evaluate_controller(
    source: Any, dataset: Dataset, options: EvaluateOptions, run_options: RunOptions
) -> dict[str, Any]:
    """Evaluates a controller without a work directory, and stores nothing."""
    policy: Any = source
    if isinstance(source, Policy):
        data = estimation.prepare_for_policy(source, dataset, run_options)
    else:
        data = estimation.prepare_for_controller(dataset, run_options)
        has_bounds = bool(run_options.action_low), bool(run_options.action_high)
        limits = controllers.find_action_limits(data.statistics, data.normalizer, *has_bounds)
        policy = controllers.load_controller(source, data.task, limits)
        policy.check_first_steps(max(data.statistics.leading_episodes, key=len))
    dataset.print_notes(data.statistics.notes)
    fitted = estimation.fit_estimators(data, options.gamma, options.estimator)
    result = fitted.describe_results({None: policy}, [fitted.estimate_values(policy)])
    return result["by_seed"][0] | result


def _check_stored_env(name: str) -> str:
    """Returns the run's environment, unless creating it would import code."""
    if not name:
        raise errors.InputError("The run has no environment. Give --env or --data.")
    module, separator, attribute = name.partition(":")
    if separator and (module not in sys.modules or "<" in attribute):
        raise errors.InputError(
            f"The run's environment is {name}, and opening a run imports no code by itself. "
            "Give it with --env."
        )
    return name


def _evaluate_in_simulator(
    policies: dict[int, Policy], env: envs.Env, options: EvaluateOptions, subject: str
) -> dict[str, Any]:
    first_policy = next(iter(policies.values()))
    envs.match_task(env, first_policy.task, subject)
    if options.video:
        simulation.record_video(first_policy, env, options.video)
    episode_count, min_steps = options.eval_episodes, options.eval_steps
    episodes = [
        simulation.compute_episode_results(policy, env, episode_count, seed, min_steps)
        for seed, policy in policies.items()
    ]
    mean_returns = [float(np.mean(returns)) for returns, _ in episodes]
    result = {"seeds": list(policies), **simulation.summarize_returns(env, mean_returns)}
    if episodes[0][1]:
        result["success_rates"] = [float(np.mean(successes)) for _, successes in episodes]
    return result
