"""The sections of a report that compare runs: scores, curves, settings and estimates."""

import collections
from collections.abc import Iterator
from typing import Any

import numpy as np

from rem_tsrl.data.dataset import wrap_read_errors
from rem_tsrl.reporting import figures, formatting, statistics
from rem_tsrl.reporting.results import Curve, Run
from rem_tsrl.reporting.section import Section
from rem_tsrl.storage.workdir import ESTIMATE

_AGGREGATES = {
    "mean": statistics.compute_mean,
    "median": statistics.compute_median,
    "IQM": statistics.compute_interquartile_mean,
}
_NORMALIZED, _SCALED = "normalised score", "% of the way from each task's worst run to its best"
_MAX_CURVE_POINTS = 25


def list_unscored_runs(runs: list[Run]) -> Iterator[Section]:
    """Yields a section on the runs that have neither a score nor an estimate, if there are any.

    Args:
        runs: The runs.
    """
    rows = []
    for run in runs:
        if not (run.is_scored or run.read_estimates()):
            status = "not evaluated" if run.status == "done" else run.status
            rows.append([run.method, run.task, status, run.cause, run.workdir.path.name])
    if rows:
        header = ["method", "task", "status", "cause", "directory"]
        yield Section("Runs without a score", f"{len(rows)} of {len(runs)}.", [header, *rows])


def compare_scores(runs: list[Run], *, uses_best: bool, shows_std: bool) -> Iterator[Section]:
    """Yields the sections on the runs that were scored in an environment.

    Args:
        runs: The runs.
        uses_best: Whether a run's score is its best evaluation, and not its last.
        shows_std: Whether each task shows standard deviations, and not bootstrap intervals.
    """
    if not (scored := [(run, run.summary) for run in runs if run.summary and run.is_scored]):
        return
    has_references = all(run.reference_returns for run, _ in scored)
    is_normalized = has_references if uses_best else all(s.normalized_scores for _, s in scored)
    unit, curve_unit = (_NORMALIZED if x else "return" for x in (is_normalized, has_references))
    scores: dict[tuple[str, str], list[float]] = collections.defaultdict(list)
    curves: dict[tuple[str, str], list[Curve]] = collections.defaultdict(list)
    behavior_scores, baselines = {}, {}
    for run, summary in scored:
        run_curves = run.read_curves(normalized=has_references)
        curves[run.method, run.task] += run_curves
        last_scores = summary.normalized_scores if is_normalized else summary.returns
        best_scores = [max(curve.values()) for curve in run_curves]
        scores[run.method, run.task] += best_scores if uses_best else last_scores
        if summary.logger_return is not None:
            score = summary.logger_normalized_score if is_normalized else summary.logger_return
            behavior_scores[run.task] = "–" if score is None else f"{score:.1f}"
            level = summary.logger_normalized_score if has_references else summary.logger_return
            baselines[run.task] = {} if level is None else {"behavior policy": level}
    methods, tasks = (list(dict.fromkeys(labels)) for labels in zip(*scores, strict=True))
    incomplete = {(run.method, run.task) for run in runs if run.status != "done"}

    def format_cell(method: str, task: str) -> str:
        if not (values := scores.get((method, task))):
            return "–"
        text = _format_mean(np.array(values), shows_std)
        return f"{text} n={len(values)}{', incomplete' if (method, task) in incomplete else ''}"

    sections, complete = list[Section](), scores.keys() - incomplete
    if common := [task for task in tasks if all((m, task) in complete for m in methods)]:
        excluded = list(dict.fromkeys(run.task for run in runs if run.task not in common))
        is_scaled = not is_normalized and len(common) > 1
        pooled = {task: np.concatenate([scores[m, task] for m in methods]) for task in common}

        def scale_scores(values: Any, task: str) -> np.ndarray:
            low, width = pooled[task].min(), np.ptp(pooled[task]) or 1
            return 100 * (np.array(values) - low) / width if is_scaled else np.array(values)

        by_method = {m: [scale_scores(scores[m, task], task) for task in common] for m in methods}
        overall_unit = _SCALED if is_scaled else unit
        label = f"{overall_unit}, at the best evaluation" if uses_best else overall_unit
        sections += _aggregate_scores(by_method, label, excluded)
        estimates = {}
        for method in methods if curve_unit == unit else ():
            steps, values = _align_curves([curves[method, task] for task in common])
            if len(steps) > 1:
                estimates[method] = steps, _compute_iqm_curve([*map(scale_scores, values, common)])
        if estimates:
            text = "The interquartile mean over all tasks and runs, with pointwise 95% bands."
            figure = figures.plot_aggregate_curves(estimates, f"IQM ({overall_unit})")
            sections.append(Section("IQM over updates", text, figure=figure))
    rows = [[t, *(format_cell(m, t) for m in methods), behavior_scores.get(t, "–")] for t in tasks]
    text = (
        f"The {'best evaluation' if uses_best else 'last checkpoint'}'s {unit}, as the mean of n "
        f"runs{' ± their standard deviation' if shows_std else ''}, and the dataset's mean {unit}."
    )
    sections.append(Section("Each task", text, [["task", *methods, "behavior policy"], *rows]))
    if uses_best:
        yield Section(
            "Best-evaluation scores",
            "Each run is scored by the best of its evaluations during training, as in the REM "
            "paper. That selects a checkpoint by its test return, so these scores are optimistic, "
            "and are not comparable with those of the last checkpoint.",
            style="bad",
        )
    suffix = " (best evaluation)" if uses_best else ""
    yield from (s._replace(title=s.title + suffix) if s.rows else s for s in sections)
    figure = figures.plot_learning_curves(
        [run for run, _ in scored], methods, tasks, baselines, normalized=has_references
    )
    text = f"The mean {curve_unit} over runs, and their range."
    yield Section("Learning curves", text, figure=figure)


def list_settings(runs: list[Run]) -> Iterator[Section]:
    """Yields a section with the agent settings of the scored runs, after any policy selection.

    Args:
        runs: The runs.
    """
    by_method: dict[str, list[tuple[str, dict[str, Any]]]] = collections.defaultdict(list)
    for run in filter(lambda run: run.is_scored, runs):
        by_method[run.method] += [(run.task, settings) for settings in run.read_settings()]
    rows = []
    for method, entries in by_method.items():
        shared = {k: v for k, v in entries[0][1].items() if all(s.get(k) == v for _, s in entries)}
        rows.append([method, "all", _format_settings(shared)])
        counts = collections.Counter(
            (task, _format_settings({k: v for k, v in settings.items() if k not in shared}))
            for task, settings in entries
        )
        rows += [[method, f"{n} on {task}", text] for (task, text), n in counts.items() if text]
    if rows:
        text = "The settings that all of a method's runs share, and then those that differ."
        yield Section("The settings that ran", text, [["method", "runs", "settings"], *rows])


def list_estimates(runs: list[Run]) -> Iterator[Section]:
    """Yields a section with the off-policy estimates, if there are any.

    Args:
        runs: The runs.
    """
    rows: list[list[str]] = []
    estimator_rows: list[list[str]] = []
    for run in runs:
        with wrap_read_errors(str(run.workdir)):
            result = run.workdir.read_current_result(ESTIMATE)
            rows += (
                [run.method, run.task, *_format_estimate(result, estimate)]
                for estimate in result.get("by_seed", [])
            )
            estimator_rows += (
                [run.method, run.task, str(estimate["seed"]), name, *_format_entry(entry)]
                for estimate in result.get("by_seed", [])
                if len(estimate.get("by_estimator", ())) > 1
                for name, entry in estimate["by_estimator"].items()
            )
    if rows:
        header = ["method", "task", "seed", "policy", "behavior policy", "difference"]
        rows.insert(0, [*header, "outside the data", "verdict"])
        yield Section("Off-policy estimates", "Discounted returns with 95% intervals.", rows)
    if estimator_rows:
        header = ["method", "task", "seed", "estimator", "difference", "outcome"]
        text = "The difference in discounted return, by each estimator that was tried."
        yield Section("Each estimator", text, [header, *estimator_rows])


def _aggregate_scores(
    scores: dict[str, Any], unit: str, excluded_tasks: list[str]
) -> Iterator[Section]:
    """Yields the sections over all tasks, from each method's `statistics.Scores`."""

    def format_probability(method: str, baseline: str) -> str:
        if method == baseline:
            return "–"
        statistic = statistics.compute_improvement_probability
        return _format_interval(
            statistics.bootstrap_estimate(statistic, scores[method], scores[baseline]), 2
        )

    text = (
        f"Tasks: {len(next(iter(scores.values())))}. Unit: {unit}. In brackets: 95% stratified "
        "bootstrap intervals, too narrow where runs are few."
    )
    if excluded_tasks:
        text += f" Left out, as some method lacks runs there: {', '.join(excluded_tasks)}."
    rows = [
        [
            method,
            *(
                _format_interval(statistics.bootstrap_estimate(f, runs))
                for f in _AGGREGATES.values()
            ),
        ]
        for method, runs in scores.items()
    ]
    yield Section("Over all tasks", text, [["method", *_AGGREGATES], *rows])
    if len(scores) > 1:
        rows = [[m, *(format_probability(m, baseline) for baseline in scores)] for m in scores]
        text = "That a run of the row's method beats one of the column's, on a random task."
        yield Section("Probability of improvement", text, [["method", *scores], *rows])
    figure = figures.plot_performance_profiles(scores, unit)
    yield Section("Performance profiles", "With pointwise 95% bands.", figure=figure)


def _align_curves(curves_by_task: list[list[Curve]]) -> tuple[np.ndarray, list[np.ndarray]]:
    """Interpolates each task's curves, as (steps, runs), over the updates that all runs cover."""
    curves = [curve for curves in curves_by_task for curve in curves]
    steps = np.unique([step for curve in curves for step in curve])
    steps = steps[(max(map(min, curves)) <= steps) & (steps <= min(map(max, curves)))]
    steps = steps[::-1][:: len(steps) // _MAX_CURVE_POINTS + 1][::-1]
    return steps, [
        np.stack([np.interp(steps, list(curve), list(curve.values())) for curve in curves], axis=1)
        for curves in curves_by_task
    ]


def _compute_iqm_curve(values_by_task: list[np.ndarray]) -> np.ndarray:
    """Returns the IQM and its interval, (3, steps), from each task's (steps, runs) scores."""
    statistic = statistics.compute_interquartile_mean
    by_step = zip(*values_by_task, strict=True)
    return np.transpose([statistics.bootstrap_estimate(statistic, scores) for scores in by_step])


def _format_settings(settings: dict[str, Any]) -> str:
    return " ".join(
        f"{name}={','.join(map(str, value)) if isinstance(value, list) else value}"
        for name, value in settings.items()
    )


def _format_mean(values: np.ndarray, shows_std: bool) -> str:
    if not shows_std or len(values) < 2:
        return _format_interval(statistics.bootstrap_estimate(statistics.compute_mean, [values]))
    number_format = ".2g" if 0 < abs(values.mean()) < 1 else ".1f"
    return f"{values.mean():{number_format}} ± {values.std(ddof=1):{number_format}}"


def _format_estimate(result: dict[str, Any], estimate: dict[str, Any]) -> list[str]:
    if not formatting.is_validated(result, estimate):
        return [str(estimate["seed"]), *"––––", "No estimator is valid for this dataset."]
    intervals = [
        _format_interval(statistics.Estimate(entry["value"], entry["low"], entry["high"]))
        for entry in (estimate, estimate["logger"], estimate["difference"])
    ]
    outside = "–" if estimate["outside_data"] is None else f"{estimate['outside_data']:.0%}"
    return [str(estimate["seed"]), *intervals, outside, estimate["verdict"]]


def _format_entry(entry: dict[str, Any]) -> list[str]:
    if entry["objection"]:
        return ["–", f"does not count, as {entry['objection']}"]
    interval = statistics.Estimate(entry["value"], entry["low"], entry["high"])
    return [_format_interval(interval), entry["outcome"]]


def _format_interval(estimate: statistics.Estimate, decimals: int = 1) -> str:
    if estimate.low is None:
        return f"at most {estimate.high:.3g}"
    is_small = decimals == 1 and 0 < abs(estimate.value) < 1
    value, low, high = (f"{x:.2g}" if is_small else f"{x:.{decimals}f}" for x in estimate)
    return value if np.isnan(estimate.low) else f"{value} [{low}, {high}]"
