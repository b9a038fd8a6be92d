"""What an evaluation found, in the data's own columns and units, for the evidence page."""

import functools
from typing import Any

import jax
import numpy as np

from rem_tsrl.data import columns, formulas
from rem_tsrl.data.statistics import DatasetStatistics
from rem_tsrl.deployment.policy import Policy
from rem_tsrl.dynamics import AnalyzedDataset, behavior, rollouts
from rem_tsrl.dynamics import transitions as sequences
from rem_tsrl.ope import constraint_limits, excitation_design, policy_rollouts, step_responses
from rem_tsrl.ope.decision import Verdict
from rem_tsrl.ope.model_based import FittedModels, ModelBasedEstimator

_SECONDS_PER_DAY = 86_400
_MAX_PLOTTED_ACTIONS, _MAX_PLOTTED_OUTPUTS = 6, 3
_MAX_STEPPED_ACTUATORS, _MAX_RESPONSE_OUTPUTS = 12, 12
_MIN_RESPONSE_EPISODE_LENGTH = 10
_MAX_LISTED_SPANS, _MAX_PLOTTED_POINTS = 8, 600
_SAMPLE_ROWS = 2048
_MIN_MOVES = 20  # The effect of an action that moved less often may be a coincidence.
_MAX_UNEXCITED_FRACTION = 0.25  # Of an actuator's projection on directions without excitation.
_OOD_QUANTILE = 0.95
_UNNAMED_OBSERVATION, _UNNAMED_ACTION = "observation ", "action "  # Prefixes of column indices.


def describe_gain(
    verdict: Verdict, statistics: DatasetStatistics, sample_period: float
) -> dict[str, Any]:
    """Returns the undiscounted gain for a day, or for an episode if those are shorter or undated.

    Args:
        verdict: The verdict.
        statistics: The dataset's statistics.
        sample_period: The seconds between steps, or 0 if unknown.
    """
    is_daily = 0 < sample_period <= _SECONDS_PER_DAY <= sample_period * statistics.lengths.max()
    steps = _SECONDS_PER_DAY / sample_period if is_daily else float(statistics.lengths.mean())
    interval = verdict.step_difference._asdict()
    return {
        "per": "day" if is_daily else "episode",
        "steps": steps,
        "logger": steps * float(statistics.rewards.mean),
        **{name: None if value is None else steps * value for name, value in interval.items()},
    }


def measure_ood_fraction(policy: Policy, dataset: AnalyzedDataset) -> float | None:
    """Returns the fraction of a policy's actions with a higher `ood_score` than 95% of logged ones.

    Args:
        policy: The policy. The result is None if its agent has no such score.
        dataset: The dataset.
    """
    agent, task, transitions = policy.agent, dataset.task, dataset.transitions
    if not hasattr(agent, "ood_score"):
        return None
    rows = sequences.space_rows_evenly(transitions.row_count, 2 * _SAMPLE_ROWS)

    @jax.jit
    def compute_scores(state: Any, histories: sequences.History, actions: jax.Array) -> jax.Array:
        observations = policy_rollouts.encode_observations(task, agent, histories)
        actions = actions.argmax(axis=1) if task.discrete else actions
        return agent.ood_score(state, observations, actions)

    histories = sequences.gather_histories(transitions, rows, agent.task.history)
    scores, logged_scores = (
        np.asarray(compute_scores(policy.state, histories, actions))
        for actions in (
            policy_rollouts.compute_actions(policy, dataset, rows),
            transitions.action[rows],
        )
    )
    return float(np.mean(scores > np.quantile(logged_scores, _OOD_QUANTILE)))


def collect_details(
    policy: Policy, estimator: ModelBasedEstimator, gains: np.ndarray
) -> dict[str, Any]:
    """Returns the entries of evidence.json that the figures and tables show.

    Args:
        policy: The policy.
        estimator: The fitted estimator.
        gains: The `details` of its estimate of the policy, (starts,).
    """
    models, rows = estimator.models, estimator.sampler.rows
    dataset, is_valid = models.dataset, estimator.validate().is_valid
    observed, endogenous = _list_observed_columns(dataset), dataset.structure.possibly_endogenous
    actuators, is_measured = _describe_actuators(models), np.isfinite(gains)
    is_uncertain = endogenous & ~estimator.forecast_errors.endogenous
    periods, times = _describe_periods(dataset)
    prefix = "" if dataset.task.observations[0].name else _UNNAMED_OBSERVATION
    details = {
        "believed": is_valid,
        "reward": dataset.specification.reward,
        "forecast": estimator.forecast_errors.describe_columns(observed),
        "exogenous": [column.name for column in observed if not endogenous[column.entries].any()],
        "uncertain": [column.name for column in observed if is_uncertain[column.entries].any()],
        "ignored": [prefix + name for name in policy.unused],
        "set_points": {prefix + name: value for name, value in policy.set_points.items()},
        "sensors": _measure_sensitivities(policy, dataset, observed),
        "actuators": actuators,
        "sampled_transitions": dataset.transitions.row_count,
        "periods": periods,
        "constraint": _describe_constraint(dataset, times),
        "test_signals": _create_test_signals(dataset, actuators),
    }
    if not is_valid:  # The page shows no prediction of a model that failed validation.
        return details
    starts, gains = rows[0, is_measured], gains[is_measured]
    selected = np.argsort(gains)[[len(gains) // 2, 0]]
    typical, worst = _trace_rollouts(policy, models, rows[:, is_measured][:, selected])
    if times is not None:
        details["start_times"] = times[starts].tolist()
        typical["time"], worst["time"] = times[starts[selected]].tolist()
    return details | {
        "by_start": list(zip(starts.tolist(), gains.tolist(), strict=True)),
        "stretches": {"typical": typical, "worst": worst},
        "responses": _describe_responses(estimator, actuators),
        "noiseless_gain": estimator.noiseless_gain,
    }


def _list_observed_columns(dataset: AnalyzedDataset) -> list[columns.Column]:
    observed = columns.list_observation_columns(dataset.task, dataset.normalizer)
    return [c if c.part.name else c._replace(name=_UNNAMED_OBSERVATION + c.name) for c in observed]


def _list_action_columns(dataset: AnalyzedDataset) -> list[columns.Column]:
    actions = columns.list_action_columns(dataset.task, dataset.normalizer)
    return [c if c.part.name else c._replace(name=_UNNAMED_ACTION + c.name) for c in actions]


def _list_constraint_columns(dataset: AnalyzedDataset) -> list[columns.Column]:
    if not (constraint := dataset.specification.constraint):
        return []
    candidates = _list_observed_columns(dataset) + _list_action_columns(dataset)
    names = formulas.find_used_columns(constraint, [column.name for column in candidates])
    return [column for column in candidates if column.name in names]


def _get_logged_values(dataset: AnalyzedDataset, column: columns.Column) -> np.ndarray:
    """Returns a column's values in the data's units, or the indices of its labels, (rows,)."""
    transitions, state_size = dataset.transitions, dataset.task.state_size
    if column.entries[0] < state_size:
        return column.denormalize(transitions.state)
    entries = [entry - state_size for entry in column.entries]
    return column._replace(entries=entries).denormalize(transitions.action)


def _describe_periods(dataset: AnalyzedDataset) -> tuple[dict[str, Any] | None, np.ndarray | None]:
    """Returns the unbroken periods that were used, and each transition's time, where known."""
    spans, used_times, all_times = [], [], []
    for episode in dataset.read_episodes():
        if (times := episode.times) is None:
            return None, None
        edges = np.flatnonzero(np.diff(episode.usable, prepend=False, append=False)).reshape(-1, 2)
        spans += [(times[a], times[min(b, len(times) - 1)], int(b - a)) for a, b in edges]
        used_times.append(times[episode.usable])
        all_times += [times[0], times[-1]]
    periods = {
        "read": [min(all_times), max(all_times)],
        "used": [min(span[0] for span in spans), max(span[1] for span in spans)],
        "count": len(spans),
        "longest": sorted(sorted(spans, key=lambda span: -span[2])[:_MAX_LISTED_SPANS]),
    }
    is_whole = sum(map(len, used_times)) == dataset.transitions.row_count
    return periods, np.concatenate(used_times) if is_whole else None


def _describe_constraint(dataset: AnalyzedDataset, times: np.ndarray | None) -> Any:
    """Returns the limits and the logged course of each numeric variable of the constraint."""
    if not (variables := _list_constraint_columns(dataset)):
        return None
    values = {}
    for column in variables:
        logged, labels = _get_logged_values(dataset, column), column.part.labels
        values[column.name] = np.asarray(labels)[logged] if labels else logged
    positions = np.arange(dataset.transitions.row_count) if times is None else times
    order = np.argsort(positions, kind="stable")
    bucket_starts = np.arange(0, len(order), -(-len(order) // _MAX_PLOTTED_POINTS))

    def describe_variable(name: str) -> dict[str, Any]:
        limits = constraint_limits.find_limits(dataset.specification.constraint, values, name)
        bands = [f.reduceat(values[name][order], bucket_starts) for f in (np.minimum, np.maximum)]
        return {"name": name, **limits, "logged": _round_values(np.array(bands))}

    return {
        "violations": int(dataset.formulas.logged_violations.sum()),
        "is_dated": times is not None,
        "is_exogenous": all(
            c.entries[0] < dataset.task.state_size and not dataset.endogenous[c.entries].any()
            for c in variables
        ),
        "positions": positions[order][bucket_starts].tolist(),
        "variables": [describe_variable(c.name) for c in variables if not c.part.labels],
    }


def _describe_responses(
    estimator: ModelBasedEstimator, actuators: list[dict[str, Any]]
) -> dict[str, Any] | None:
    """Returns the step responses of the actuators whose effect the data can show."""
    dataset, ensemble, _ = estimator.models
    if dataset.transitions.age.max() + 1 < _MIN_RESPONSE_EPISODE_LENGTH:
        return None
    in_formulas, is_predicted = dataset.formulas.entries, estimator.forecast_errors.endogenous
    next_offset = dataset.task.state_size + dataset.task.action_size
    outputs = [
        column
        for column in _list_observed_columns(dataset)
        if is_predicted[column.entries[0]] and column.unit and not column.part.labels
    ]
    outputs.sort(key=lambda c: {c.entries[0], c.entries[0] + next_offset}.isdisjoint(in_formulas))
    steps, unidentified = [], []
    for column, actuator in zip(_list_action_columns(dataset), actuators, strict=True):
        if actuator["thin"] and not actuator.get("by_set_points"):
            unidentified.append(column.name)
        elif column.part.labels:
            steps += [step_responses.Step(column, i) for i in range(1, len(column.part.labels))]
        else:
            steps.append(step_responses.Step(column))
    is_truncated = len(steps) > _MAX_STEPPED_ACTUATORS or len(outputs) > _MAX_RESPONSE_OUTPUTS
    steps, outputs = steps[:_MAX_STEPPED_ACTUATORS], outputs[:_MAX_RESPONSE_OUTPUTS]
    pairs = []
    if steps and outputs:
        pairs = step_responses.describe_responses(ensemble, dataset, steps, outputs)
    return {
        "pairs": [pair | {"curves": _round_values(pair["curves"])} for pair in pairs],
        "unidentified": unidentified,
        "is_truncated": is_truncated,
    }


def _create_test_signals(
    dataset: AnalyzedDataset, actuators: list[dict[str, Any]]
) -> list[dict[str, Any]]:
    """Returns a test signal for each actuator that needs one, and then for each set point."""
    continues, normalizer = dataset.transitions.continues, dataset.normalizer
    limits = zip(normalizer.action_low, normalizer.action_high, normalizer.action_rate, strict=True)
    signals = {}
    for column, actuator in zip(_list_action_columns(dataset), actuators, strict=True):
        values = _get_logged_values(dataset, column)
        if column.part.labels:
            signal = excitation_design.create_override_signal(values, continues, actuator["labels"])
        else:
            low, high, rate_limit = next(limits)
            logged_rate = np.abs(np.diff(values))[continues[:-1]].max(initial=0) or np.inf
            bounds = _round_values(np.array([low, high, min(rate_limit, logged_rate)]))
            signal = excitation_design.create_offset_signal(values, continues, *bounds)
        if actuator["thin"] or column.name in dataset.confounded_actions:
            signals[column.name] = signal
    if any(signals.values()):
        commands = dataset.transitions.action
        settling_steps = excitation_design.estimate_settling_steps(commands, continues)
        for column in _list_observed_columns(dataset):
            if dataset.structure.instruments[column.entries[0]] and not column.part.labels:
                signals[column.name] = excitation_design.create_set_point_signal(
                    _get_logged_values(dataset, column), continues, settling_steps
                )
    return [{"name": name, **signal} for name, signal in signals.items() if signal]


def _trace_rollouts(policy: Policy, models: FittedModels, rows: np.ndarray) -> list[dict[str, Any]]:
    """Returns the logged and the predicted course of the main columns in a few rollouts."""
    dataset, task, transitions = models.dataset, models.dataset.task, models.dataset.transitions
    width = task.state_size + task.action_size
    runner = policy_rollouts.RolloutRunner(*models, rows, tuple(range(width + task.state_size)))
    trajectory = runner.run_policy(policy)
    formula_steps = trajectory.steps[..., list(dataset.formulas.entries)]
    rewards = dataset.formulas.compute_rewards(formula_steps, trajectory.reward)
    logged = np.hstack([transitions.state, transitions.action])[rows]
    predicted = trajectory.steps[..., :width]
    in_formulas = dataset.specification.resolve_columns(task).in_formulas

    def rank_column(column: columns.Column) -> tuple[bool, float]:
        """Puts first what the user's formulas name, and then what the policy changes most."""
        change = np.abs(predicted.mean(axis=0) - logged)[..., column.entries].mean()
        return task.state_columns[column.entries[0]] not in in_formulas, -change

    observed, endogenous = _list_observed_columns(dataset), dataset.structure.possibly_endogenous
    outputs = sorted((c for c in observed if endogenous[c.entries].any()), key=rank_column)
    actions = _list_action_columns(dataset)
    plotted = actions[:_MAX_PLOTTED_ACTIONS] + outputs[:_MAX_PLOTTED_OUTPUTS]
    plotted += [column for column in _list_constraint_columns(dataset) if column not in plotted]
    series = [
        (c.name, c.denormalize(logged), c.denormalize(predicted), c.part.labels, c in actions)
        for c in plotted
    ] + [("reward", transitions.reward[rows], rewards, (), False)]
    lengths = np.all(rollouts.find_logged_survival(transitions, rows), axis=0).sum(axis=0).clip(1)

    def create_trace(index: int, name: str, logged: Any, predicted: Any, *flags: Any) -> Any:
        steps, (labels, is_action) = slice(lengths[index]), flags
        bands = np.quantile(predicted[:, steps, index], [0, 0.5, 1], axis=0, method="nearest")
        values = {"logged": _round_values(logged[steps, index]), "policy": _round_values(bands)}
        return {"name": name, **values, "labels": list(map(str, labels)), "action": is_action}

    return [
        {"start": start, "traces": [create_trace(index, *entry) for entry in series]}
        for index, start in enumerate(rows[0].tolist())
    ]


def _measure_sensitivities(
    policy: Policy, dataset: AnalyzedDataset, observed: list[columns.Column]
) -> dict[str, float]:
    """Returns each column's permutation importance, as a fraction of the actions' ranges."""
    task, transitions = dataset.task, dataset.transitions
    rows = np.linspace(0, transitions.row_count - 1, _SAMPLE_ROWS).astype(int)
    histories = sequences.gather_histories(transitions, rows, policy.task.history)
    permuted = histories.states[np.random.default_rng(0).permutation(_SAMPLE_ROWS)]
    choose = functools.partial(policy_rollouts.choose_actions, task, policy.agent, policy.state)
    actions, sensitivities = np.asarray(choose(histories)), {}
    for column in observed:
        mask = np.isin(np.arange(task.state_size), column.entries)[None, None]
        changed = choose(histories._replace(states=np.where(mask, permuted, histories.states)))
        # A range is 2 wide, and so is the step from one discrete action to another.
        change = np.abs(np.asarray(changed) - actions).sum(axis=1).mean()
        sensitivities[column.name] = float(change) / (2 * len(task.action_levels))
    return dict(sorted(sensitivities.items(), key=lambda item: -item[1]))


def _describe_actuators(models: FittedModels) -> list[dict[str, Any]]:
    """Returns the excitation of each action column, which is what reveals its effect."""
    dataset, task, transitions = models.dataset, models.dataset.task, models.dataset.transitions
    noise = dataset.action_noise
    noise_std = np.sqrt(np.square(noise.directions) @ np.square(noise.residual_std))
    lacks_noise, lacks_excitation = (
        np.square(excitation.directions) @ (excitation.residual_std == 0) > _MAX_UNEXCITED_FRACTION
        for excitation in (noise, dataset.excitation)
    )
    rows = sequences.space_rows_evenly(transitions.row_count, 10 * _SAMPLE_ROWS)
    predict_scores = jax.jit(behavior.predict_scores, static_argnums=0)
    scores = predict_scores(task, models.behavior, sequences.gather_inputs(task, transitions, rows))
    actuators = []
    for column in _list_action_columns(dataset):
        column = column._replace(entries=[entry - task.state_size for entry in column.entries])
        values, index = column.denormalize(transitions.action), column.entries[0]
        moves = int(np.sum((np.diff(values) != 0) & transitions.continues[:-1]))
        entry = {"name": column.name, "moves": moves, "labels": list(map(str, column.part.labels))}
        if column.part.labels:
            error_rate = float(np.mean(column.denormalize(np.asarray(scores)) != values[rows]))
            entry |= {"varied": error_rate, "thin": error_rate * len(values) < _MIN_MOVES}
        else:
            entry |= {
                "low": float(values.min()),
                "high": float(values.max()),
                "varied": float(noise_std[index] * column.unit),
                "thin": bool(lacks_noise[index]) or moves < _MIN_MOVES,
                "by_set_points": bool(lacks_noise[index] and not lacks_excitation[index]),
            }
        actuators.append(entry)
    return actuators


def _round_values(values: np.ndarray) -> Any:
    return np.vectorize(lambda value: float(f"{value:.6g}"))(values).tolist()
