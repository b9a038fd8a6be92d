"""Combines what the reader, the environment and the user state about a task, and describes it."""

import dataclasses
import textwrap

from rem_tsrl import envs, errors, specs
from rem_tsrl.data import alignment
from rem_tsrl.data.dataset import Dataset
from rem_tsrl.data.statistics import DatasetStatistics
from rem_tsrl.dynamics import AnalyzedDataset, column_roles
from rem_tsrl.storage.options import RunOptions
from rem_tsrl.storage.records import RunConfig

_LINE_WIDTH = 100


def resolve_task(
    dataset: Dataset, options: RunOptions, env: envs.Env, stored: RunConfig | None
) -> Dataset:
    """Returns the dataset with everything that is known about its task before it is read.

    Args:
        dataset: The training dataset.
        options: The run's options, with any `num_actions`.
        env: The evaluation environment, or "". Its spaces must match the dataset.
        stored: The stored config, if the run is resumed.
    """
    if stored and stored.task_from_shapes:
        return alignment.align_with_task(
            dataset, _add_image_types(stored.task, dataset.infer_task())
        )
    if not (options.num_actions or env):
        return dataset
    task = dataset.infer_task()
    if count := options.num_actions:
        if not (task.discrete and task.actions[0].has_index_labels and task.action_size <= count):
            raise errors.InputError(f"num_actions is {count}, but {dataset.name} has {task}.")
        action = task.actions[0]._replace(labels=tuple(range(count)))
        task = dataclasses.replace(task, actions=(action,))
    if env:
        task = envs.match_task(env, task, dataset.name)
    return dataclasses.replace(dataset, task=task)


def describe_run(
    config: RunConfig, statistics: DatasetStatistics, analyzed: AnalyzedDataset | None, note: str
) -> str:
    """Returns the lines that a run prints at its start: its dataset, task and settings.

    Args:
        config: The run's config.
        statistics: The statistics of its dataset.
        analyzed: The analyzed dataset, if the run fits dynamics models.
        note: A further line, or "".
    """
    task = config.task
    size = (
        "an unknown number of" if statistics.transitions is None else f"{statistics.transitions:,}"
    )
    if (
        statistics.size > statistics.rewards.count
    ):  # The size is extrapolated from the first shards.
        size = f"about {float(f'{statistics.size:.2g}'):,.0f}"
    lines = [
        f"Dataset: {size} transitions, {'streamed' if config.data.streamed else 'in memory'}.",
        f"Observations: {specs.format_list(task.observations)}.",
    ]
    if analyzed:
        lines += column_roles.describe_column_roles(analyzed).splitlines()
    elif task.ignored:
        names = specs.get_column_names(task.vectors)
        lines.append(
            f"Ignored as irrelevant: {specs.format_list([names[i] for i in task.ignored])}."
        )
    if task.history > 1:
        unit = "frames" if task.stacked else "observations and the actions between them"
        lines.append(f"History: the last {task.history} {unit}.")
    lines.append(f"Actions: {specs.format_list(task.actions)}.")
    if task.never_taken:
        unlogged = specs.format_list(task.never_taken) if task.discrete else len(task.never_taken)
        lines[-1] += f" Never logged, and so never chosen: {unlogged}."
    if task.game_scores:
        lines.append("Rewards are game scores.")

    candidates = [
        record for record in config.candidates if record.requires_valid_model is not False
    ]
    searched = {name for record in candidates for name in record.settings if config.algo != "auto"}
    settings = [
        f"{name}={','.join(map(str, value)) if isinstance(value, list) else value}"
        for name, value in config.agent.items()
        if name not in searched
    ]
    lines.append(f"Settings of {config.algo}: {' '.join(settings)}")
    if candidates:
        lines.append(f"Candidates, as needed: {', '.join(record.name for record in candidates)}.")
    if any(record.dynamics_model for record in config.candidates):
        lines.append("If the first dynamics model fails validation, further candidates are tried.")
    lines.append(note)
    return "\n".join(
        textwrap.fill(line, _LINE_WIDTH, subsequent_indent="  ") for line in lines if line
    )


def _add_image_types(task: specs.Task, dataset_task: specs.Task) -> specs.Task:
    """Completes a task that was derived from shapes with the way that the dataset stores images."""
    if task.stacked and dataset_task.field_shapes == ((*task.field_shapes[0][:2], task.history),):
        return specs.Task(dataset_task.observations, task.actions)  # It stores whole frame stacks.
    if task.images and dataset_task.field_shapes == task.field_shapes:
        return dataclasses.replace(task, observations=dataset_task.observations)
    return task
