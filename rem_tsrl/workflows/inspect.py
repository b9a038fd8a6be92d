"""`inspect`: a dataset's summary, and the roles that training would give its columns."""

import dataclasses
from typing import Any

import numpy as np

from rem_tsrl import errors
from rem_tsrl.data import inspection, sources, statistics
from rem_tsrl.data.dataset import Dataset
from rem_tsrl.data.episode import Episode
from rem_tsrl.data.options import DataOptions
from rem_tsrl.storage.options import RunOptions

ROLE_SETTINGS = ("setpoints", "exogenous", "endogenous")
_MIN_ROWS, _MAX_ROWS = 500, 20_000  # Of the regressions, which then take seconds.
_MAX_DEFAULT_COLUMNS, _MAX_DEFAULT_ARRAY_ROWS = 64, 100_000  # Beyond these, roles need a request.


def inspect(
    data: Any, *, plot: str = "", roles: bool | None = None, **options: Any
) -> dict[str, Any]:
    """Returns a dataset's counts, shapes, returns and warnings, and the roles of its columns.

    A table needs no reward and no actions. If cells cannot be read, the error lists every fault.

    Args:
        data: Any source that `load_dataset` accepts.
        plot: The name of an image file in which to plot the episodes' returns.
        roles: Whether to identify the outputs, disturbances and set points, as `column_roles`. That
            needs actions, 500 ordered transitions and no images. By default it is skipped, with a
            `column_roles_note`, for over 64 columns, or over 100,000 transitions outside a table.
        **options: The fields of `DataOptions`, and `setpoints`, `exogenous` and `endogenous` as
            for `train`.
    """
    stated_roles = {name: options.pop(name, None) for name in ROLE_SETTINGS}
    run_options = RunOptions(**{name: value for name, value in stated_roles.items() if value})
    plot_path = inspection.validate_plot_path(plot)
    dataset = sources.open_unchecked(data, DataOptions.parse(options))
    summary = inspection.summarize_dataset(dataset, plot_path)
    count, task = summary["transitions"], dataset.infer_task()
    has_actions = "action" not in dict(dataset.table_report.missing_roles)
    if (
        roles is not False
        and has_actions
        and dataset.ordered
        and count >= _MIN_ROWS
        and not task.images
    ):
        is_large = count > _MAX_DEFAULT_ARRAY_ROWS and not dataset.is_table
        is_wide = len(task.observation_levels) + len(task.action_levels) > _MAX_DEFAULT_COLUMNS
        if (is_large or is_wide) and not (roles or any(stated_roles.values())):
            summary["column_roles_note"] = "not identified for a dataset of this size. Give --roles"
        else:
            dataset = dataclasses.replace(dataset, task=task, outliers="keep")
            summary |= _identify_roles(dataset, run_options, count)
    warnings = summary.pop("warnings")
    return summary | {"warnings": warnings}


def _identify_roles(dataset: Dataset, options: RunOptions, transition_count: int) -> dict[str, Any]:
    from rem_tsrl.data.normalizer import Normalizer  # These import JAX, which takes seconds.
    from rem_tsrl.dynamics import analysis, column_roles
    from rem_tsrl.selection import imputation

    entries = {}
    try:
        if transition_count > _MAX_ROWS:
            dataset = _sample_episodes(dataset)
            entries["column_roles_note"] = f"from {_MAX_ROWS:,} transitions, and `train` uses more"
        sample = statistics.compute_statistics(dataset, np.inf)
        reason = analysis.explain_unsupported(sample, _MIN_ROWS)
    except errors.InputError as error:
        return {"column_roles_note": f"not identified: {error}"}
    if reason:
        return {"column_roles_note": f"not identified, as {reason}"}
    if dataset.gappy:
        dataset = imputation.impute_unused_columns(dataset, options)
        sample = statistics.compute_statistics(dataset, np.inf)
    normalizer = Normalizer.fit(sample, "raw")
    analyzed = analysis.analyze_dataset(
        dataset, sample, sample.task, normalizer, options, drop_unused=not sample.task.ignored
    )
    return {"column_roles": column_roles.list_column_roles(analyzed), **entries}


def _sample_episodes(dataset: Dataset) -> Dataset:
    """Returns the first `_MAX_ROWS` transitions of the interleaved shards."""
    episodes, remaining_count = [], _MAX_ROWS
    for episode in dataset.interleave_episodes():
        length = int(episode.usable.cumsum().searchsorted(remaining_count)) + 1
        fields = episode.actions, episode.rewards, episode.terminal, episode.has_successor
        episodes.append(Episode(episode.observations[: length + 1], *(x[:length] for x in fields)))
        if not (remaining_count := remaining_count - episodes[-1].usable.sum()):
            break
    shards = Dataset.from_episodes(episodes).shards
    return dataclasses.replace(dataset, shards=shards, locations=None, gappy=())
