"""Summarizes a dataset and lists its likely faults, in one streaming pass."""

import collections
import io
import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np

from rem_tsrl import errors, files, progress, specs
from rem_tsrl.data import outliers, sources, statistics
from rem_tsrl.data.dataset import Dataset
from rem_tsrl.data.episode import Episode
from rem_tsrl.data.moments import Moments

_MAX_LISTED_LOCATIONS = 5
_JUMP_FACTOR = 4.0  # An unflagged reset exceeds the 90th percentile of changes by this factor.
_SIGNATURE_ARGUMENTS: dict[str, Any] = {
    **dict.fromkeys((".png", ".svg", ".pdf"), {"metadata": {"Creator": files.SIGNATURE}}),
    **dict.fromkeys((".jpg", ".jpeg"), {"pil_kwargs": {"comment": files.SIGNATURE}}),
}
# The prefixes of the result keys that are omitted if a table lacks that role.
_KEY_PREFIXES = {"reward": ("reward_", "return"), "action": ("action", "observation")}
_PERCENTILES = {"min": 0, "p25": 25, "median": 50, "p75": 75, "max": 100}


def validate_plot_path(name: str) -> files.Path | None:
    """Returns the path of a plot if it may be written, or None if `name` is empty.

    Args:
        name: The name of an image file.
    """
    return files.validate_output_path(name, tuple(_SIGNATURE_ARGUMENTS)) if name else None


def summarize_dataset(dataset: Dataset, plot_path: files.Path | None) -> dict[str, Any]:
    """Returns a dataset's counts, shapes, returns and warnings, or raises all its tables' faults.

    Args:
        dataset: A result of `sources.open_unchecked`.
        plot_path: The image file in which to plot the episodes' returns, if any.
    """
    report, missing_roles = dataset.table_report, dict(dataset.table_report.missing_roles)
    if not dataset.has_rewards:
        missing_roles.setdefault("reward", "it has no rewards, so only --algo bc can train on it")
    summary, returns = _summarize_episodes(dataset)
    warnings = summary.pop("warnings")
    warnings += [message.split(" Found: ")[0] for message in missing_roles.values()]
    if report.checked_row_count:
        violation_rate = report.violation_count / report.checked_row_count
        summary["keep"] = {
            "broken": report.violation_count,
            "rows": report.checked_row_count,
            "share": violation_rate,
        }
    for name, content in dict.fromkeys(report.columns):  # Each unmerged table has an entry.
        columns = summary.setdefault("columns", {})
        columns[name] = f"{columns[name]}; {content}" if name in columns else content
    descriptions = [f"column {name!r} holds {content}" for name, content in report.columns]
    sources.raise_problems(dataset, list(report.problems), [*warnings, *descriptions])
    if plot_path:
        if "reward" in missing_roles:
            sources.raise_problems(dataset, [missing_roles["reward"]])
        _plot_returns(plot_path, returns, summary["return_is"])
    omitted = tuple(prefix for role in missing_roles for prefix in _KEY_PREFIXES[role])
    summary = {key: value for key, value in summary.items() if not key.startswith(omitted)}
    return summary | {"warnings": warnings}


def _summarize_episodes(dataset: Dataset) -> tuple[dict[str, Any], list[float]]:
    """Returns the summary, and each episode's return."""
    progress_bar = progress.create_progress_bar(dataset, unit=" episodes", delay=2, leave=False)
    episodes = ((index, episode) for index, episode in enumerate(progress_bar) if len(episode))
    if (first := next(episodes, None)) is None:
        raise errors.InputError(f"{dataset.name}: there is no episode with a step in it")
    task = dataset.infer_task(first[1])
    detector, observations, actions = outliers.OutlierDetector(dataset, task), Moments(), Moments()
    locations: dict[str, list[str]] = collections.defaultdict(list)
    returns, counts, trained_reward_sum = [], collections.Counter[str](), 0.0
    for index, episode in itertools.chain([first], episodes):
        returns.append(episode.total_reward)
        trained_reward_sum += float(np.nansum(episode.rewards[episode.usable], dtype=np.float64))
        usable_count = int(episode.usable.sum())
        counts.update(
            steps=len(episode), transitions=usable_count, terminals=int(episode.terminated)
        )
        for field, step in (non_finite := statistics.find_non_finite(episode)).items():
            locations[f"non-finite {field}"].append(f"episode {index} step {step}")
        if non_finite:
            continue
        detector.add(episode)
        if "action" not in dict(dataset.table_report.missing_roles):
            actions.add(episode.actions[episode.usable])
        faults = {}
        if isinstance(episode.observations, np.ndarray) and episode.observations.ndim == 2:
            observations.add(episode.observations[:-1][episode.usable])
            faults["jumps that no flag marks"] = _find_jumps(episode)
        if episode.actions.ndim == 1 and episode.actions.dtype.kind == "i":
            is_invalid = (episode.actions < 0) | (episode.actions >= specs.MAX_LABELS)
            faults["action ids out of range"] = np.flatnonzero(episode.usable & is_invalid)
        for fault, steps in faults.items():
            locations[fault] += [f"episode {index} step {step}" for step in steps]
    warnings = [*dataset.notes, *detector.list_warnings()]
    warnings += _report_constant_columns("observations", task.vectors, observations)
    warnings += _report_constant_columns("actions", task.actions, actions)
    percentiles = {name: float(np.percentile(returns, q)) for name, q in _PERCENTILES.items()}
    summed = "clipped rewards (not a game score)" if dataset.clipped_rewards else "rewards"
    return {
        "name": dataset.name,
        "episodes": len(returns),
        **counts,
        "reward_sum": float(np.sum(returns)),
        "reward_sum_trained": trained_reward_sum,
        **_describe_task(task, actions),
        "return_is": f"sum of {summed}",
        "returns": {"mean": float(np.mean(returns)), **percentiles},
        "warnings": [*warnings, *_format_locations(locations)],
    }, returns


def _find_jumps(episode: Episode) -> np.ndarray:
    """Finds the steps at which many columns change far more than usual and than adjacent steps."""
    steps = np.flatnonzero(episode.has_successor)
    if len(steps) < 20:
        return steps[:0]
    changes = np.abs(np.diff(np.asarray(episode.observations), axis=0)[steps])
    quantiles = np.sort(changes, axis=0)[int(0.9 * (len(steps) - 1))]  # np.quantile is far slower.
    is_jump = (changes > _JUMP_FACTOR * quantiles) & (quantiles > 0)
    if is_jump.any():
        padded = np.pad(changes, [(1, 1), (0, 0)])
        is_jump &= changes > _JUMP_FACTOR / 2 * np.maximum(padded[:-2], padded[2:])
    return steps[is_jump.sum(axis=1) >= max(1, np.count_nonzero(quantiles) / 2)]


def _describe_task(task: specs.Task, actions: Moments) -> dict[str, Any]:
    shape = (*task.field_shapes[0][:2], task.history) if task.stacked else task.field_shapes[0]
    summary: dict[str, Any] = {"observation_shape": list(shape)}
    if actions.count and task.discrete:
        summary["num_actions"] = max(task.action_size, int(actions.high) + 1)
    elif actions.count:
        summary["action_shape"] = [len(task.action_levels)]
        summary |= {"action_low": actions.low.tolist(), "action_high": actions.high.tolist()}
    for field, parts in [("observations", task.observations), ("actions", task.actions)]:
        if parts[0].name:
            summary[f"{field}_names"] = tuple(part.name for part in parts)
        if len({part.kind for part in parts}) > 1:
            summary[f"{field}_kinds"] = tuple(part.kind for part in parts)
    if task.discrete and not task.actions[0].has_index_labels:
        summary["labels_names"] = task.actions[0].labels
    return summary


def _report_constant_columns(
    field: str, parts: tuple[specs.Part, ...], moments: Moments
) -> list[str]:
    names = specs.get_column_names(parts)
    constant = [names[index] for index in np.flatnonzero(moments.low == moments.high)]
    return [f"constant columns in {field}: {', '.join(constant)}"] if constant else []


def _format_locations(locations_by_fault: dict[str, list[str]]) -> Iterator[str]:
    for fault, locations in locations_by_fault.items():
        if locations:
            ellipsis = ", ..." if len(locations) > _MAX_LISTED_LOCATIONS else ""
            listed = ", ".join(locations[:_MAX_LISTED_LOCATIONS])
            yield f"{fault} ({len(locations)}): {listed}{ellipsis}"


def _plot_returns(path: files.Path, returns: list[float], label: str) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 3.5), layout="constrained")
    scatter, histogram = figure.subplots(1, 2, sharey=True, width_ratios=[3, 1])
    scatter.plot(returns, ".")
    scatter.set(xlabel="episode, as stored", ylabel=label)
    histogram.hist(returns, bins=30, orientation="horizontal")
    histogram.set(xlabel="episodes")
    content, suffix = io.BytesIO(), path.suffix.lower()
    figure.savefig(content, format=suffix[1:], **_SIGNATURE_ARGUMENTS[suffix])
    files.write_atomically(path, content.getvalue())
