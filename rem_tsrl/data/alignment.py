"""Converts a dataset to another task's columns, order and labels, and concatenates datasets."""

import dataclasses
import functools
import operator
import os
from collections.abc import Collection
from typing import Any

import numpy as np

from rem_tsrl import errors, specs
from rem_tsrl.data import parts
from rem_tsrl.data.dataset import Dataset, TableReport
from rem_tsrl.data.episode import Episode


def align_with_run(dataset: Dataset, task: specs.Task, unused: Collection[str]) -> Dataset:
    """Returns a later dataset of a run's system, aligned with the run's task.

    Args:
        dataset: The later dataset.
        task: The run's task.
        unused: The columns that the run does not use, which may be empty or have missing cells.
    """
    unused = set(unused)
    required = {part.name.casefold() for part in task.observations if part.name not in unused}
    if empty := [
        name for name in dataset.table_report.empty_columns if name.casefold() in required
    ]:
        raise errors.InputError(f"{dataset.name} has no value in {empty}, which the run needs.")
    imputed = dataset.filled([name for name in dataset.gappy if name.casefold() not in required])
    return align_with_task(imputed, task)


def align_with_task(dataset: Dataset, task: specs.Task) -> Dataset:
    """Returns the dataset with its episodes converted to the stored form of `task`.

    Args:
        dataset: The dataset. Named columns that `task` ignores are not read, and may be absent.
        task: The target. Parts are matched by name if both sides have names, or else by position.
    """
    source = dataset.infer_task()
    ignored = _get_ignored_parts(task) if source.observations[0].name else []
    for expected, actual in [
        (task.observations, source.observations),
        (task.actions, source.actions),
    ]:
        names = {part.name.casefold() for part in (*actual, *ignored)}
        missing = [
            part.name for part in expected if part.name and part.name.casefold() not in names
        ]
        if missing and actual[0].name:
            raise errors.InputError(
                f"{dataset.name} lacks {missing}. It has {specs.format_list(actual)}."
            )

    empty = set(map(str.casefold, dataset.table_report.empty_columns))
    unread = ignored + [p for p in task.observations if p.labels and p.name.casefold() in empty]
    unread_names = {part.name.casefold() for part in unread}
    converts_observations = unread or not _has_same_storage(source.observations, task.observations)
    converts_actions = not _has_same_storage(source.actions, task.actions)

    def convert_observations(stored: Any) -> Any:
        unpacked = parts.unpack_observations(source, stored).items()
        arrays = {name: values for name, values in unpacked if name.casefold() not in unread_names}
        for part in unread:
            arrays[part.name] = np.full(len(stored), part.labels[0] if part.labels else 0.0)
        if task.observations[0].name and source.observations[0].name:
            return parts.pack_observations(task, arrays)
        if task.images:
            return parts.pack_observations(task, next(iter(arrays.values())))
        return parts.pack_observations(task, np.hstack([*map(parts.flatten_rows, arrays.values())]))

    def convert_actions(stored: np.ndarray) -> np.ndarray:
        if task.actions[0].name and source.actions[0].name:
            return parts.pack_actions(task, dict(parts.unpack_actions(source, stored)))
        return parts.pack_actions(task, parts.decode_stored_actions(source, stored))

    def convert_masks(episode: Episode) -> np.ndarray | None:
        if not task.has_action_masks:
            return None
        labels = task.actions[0].labels
        if episode.action_masks is None:
            return np.ones((len(episode) + 1, len(labels)), bool)
        columns = {label: column for column, label in enumerate(source.actions[0].labels)}
        padded = np.pad(episode.action_masks, [(0, 0), (0, 1)])  # An absent label is disallowed.
        return padded[:, [columns.get(label, -1) for label in labels]]

    def convert_episode(episode: Episode) -> Episode:
        observations, actions = episode.observations, episode.actions
        try:
            observations = (
                convert_observations(observations) if converts_observations else observations
            )
            actions = convert_actions(actions) if converts_actions else actions
        except errors.InputError as error:
            raise errors.InputError(f"it does not fit the policy, whose {error}") from None
        return dataclasses.replace(
            episode, observations=observations, actions=actions, action_masks=convert_masks(episode)
        )

    return dataset.map_episodes(convert_episode, task)


def concatenate_datasets(datasets: list[Dataset]) -> Dataset:
    """Returns one dataset with the episodes of all, and the union of their labels.

    Args:
        datasets: Datasets with the same parts, in any order of columns.
    """
    first, tasks = datasets[0], [dataset.infer_task() for dataset in datasets]
    names = [dataset.name for dataset in datasets]
    for index, (name, task) in enumerate(zip(names, tasks, strict=True)):
        if name in names[:index] and os.path.exists(name):
            raise errors.InputError(f"{name} is given twice.")
        if _get_signature(task) != _get_signature(tasks[0]):
            raise errors.InputError(f"{name} has {task}, but {first.name} has {tasks[0]}.")
        if task.has_action_masks != tasks[0].has_action_masks:
            raise errors.InputError(f"Only one of {first.name} and {name} has action masks.")
        if datasets[index].reward_offset != first.reward_offset:
            raise errors.InputError(f"{first.name} and {name} differ in their --reward_offset.")
    observations = _merge_parts([task.observations for task in tasks])
    actions = _merge_parts([task.actions for task in tasks])
    task = dataclasses.replace(tasks[0], observations=observations, actions=actions)
    times = [time for dataset in datasets for time in dataset.period or ()]
    reports = (dataset.table_report for dataset in datasets)
    report = TableReport._make(
        functools.reduce(operator.add, x) for x in zip(*reports, strict=True)
    )
    problems = tuple(f"{d.name}: {text}" for d in datasets for text in d.table_report.problems)
    return dataclasses.replace(
        first,
        name=" + ".join(names),
        shards=[shard for dataset in datasets for shard in align_with_task(dataset, task).shards],
        task=task,
        env=first.env if all(dataset.env == first.env for dataset in datasets) else "",
        has_rewards=all(dataset.has_rewards for dataset in datasets),
        checkpoints=False,
        ordered=all(dataset.ordered for dataset in datasets),
        notes=tuple(f"{dataset.name}: {note}" for dataset in datasets for note in dataset.notes),
        locations=None,
        table_report=report._replace(problems=problems),
        period=(min(times), max(times)) if times else None,
        gappy=tuple(dict.fromkeys(name for dataset in datasets for name in dataset.gappy)),
        refill=lambda columns: concatenate_datasets([d.filled(columns) for d in datasets]),
    )


def _get_ignored_parts(task: specs.Task) -> list[specs.Part]:
    """Returns the named single-column parts that are excluded from an agent's input."""
    names = specs.get_column_names(task.vectors)
    ignored_names = {names[index] for index in task.ignored}
    return [part for part in task.vectors if part.name in ignored_names]


def _get_signature(task: specs.Task) -> list[Any]:
    """Returns a value that is equal for tasks whose datasets can be concatenated."""
    signature: list[Any] = [task.stacked]
    for group in (task.observations, task.actions):
        sizes = sorted((part.name.casefold(), part.size) for part in group)
        signature.append(sizes if group[0].name else sum(part.size for part in group))
    return signature


def _merge_parts(groups: list[parts.Parts]) -> parts.Parts:
    """Merges each part of the first group with its match, by name or position, in every group."""
    by_name = [{p.name.casefold(): p for p in reversed(group) if p.name} for group in groups]
    merged = []
    for index, part in enumerate(groups[0]):
        matches = [
            named.get(part.name.casefold(), group[min(index, len(group) - 1)])
            for named, group in zip(by_name, groups, strict=True)
        ]
        labels = {label for match in matches for label in match.labels}
        is_text = {isinstance(label, str) for label in labels}
        if all(match.labels for match in matches) and len(is_text) == 1:
            kind = part.kind if part.kind == "category" or len(labels) <= 2 else "label"
            merged.append(part._replace(kind=kind, labels=tuple(sorted(labels))))
        elif True in is_text:
            raise errors.InputError(
                f"{part.name!r} holds text in one source, and numbers in another."
            )
        else:
            kind = next(match.kind for match in matches if not match.labels)
            merged.append(part._replace(kind=kind, labels=()))
    return tuple(merged)


def _has_same_storage(source: parts.Parts, target: parts.Parts) -> bool:
    return len(source) == len(target) and all(
        (a.name == b.name or not (a.name and b.name))
        and (a.kind, a.size) == (b.kind, b.size)
        and (a.kind != "picture" or (a.frame_shape, a.dtype) == (b.frame_shape, b.dtype))
        and (a.labels == b.labels or (a.has_index_labels and b.has_index_labels))
        for a, b in zip(source, target, strict=True)
    )
