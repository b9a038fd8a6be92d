"""Resizes the images of a dataset, for `--image_size`."""

import dataclasses

from rem_tsrl import errors, specs
from rem_tsrl.data import images, parts
from rem_tsrl.data.dataset import Dataset
from rem_tsrl.data.episode import Episode


def resize_task(task: specs.Task, size: tuple[int, ...] | None) -> specs.Task:
    """Returns the task with resized images. Only square ones may keep their channels first.

    Args:
        task: The task as the source states it.
        size: The new height and width, or None to keep the task.
    """
    if size is None:
        return task
    if not task.images:
        raise errors.InputError(f"--image_size is given, but it has {task}")

    def resize_part(part: specs.Part) -> specs.Part:
        channels = part.frame_shape[2:] if len(part.shape) == 3 else ()
        resized = part._replace(shape=(*channels, *size))
        if part.channels_first and resized.channels_first:
            return resized
        return part._replace(shape=(*size, *channels))

    observations = tuple(resize_part(p) if p in task.images else p for p in task.observations)
    return dataclasses.replace(task, observations=observations, resized=True)


def resize_dataset(dataset: Dataset, size: tuple[int, int]) -> Dataset:
    """Returns a dataset that resizes each episode's images when it is read.

    Args:
        dataset: A dataset with images.
        size: The new height and width.
    """
    task = resize_task(dataset.infer_task(), size)
    if task == dataset.task:  # Its reader resizes while it decodes.
        return dataset

    def resize_episode(episode: Episode) -> Episode:
        fields = parts.split_fields(episode.observations)
        first_image = 1 if task.vectors else 0
        fields[first_image:] = [images.resize_images(field, size) for field in fields[first_image:]]
        return dataclasses.replace(episode, observations=parts.pack_fields(task, fields))

    return dataset.map_episodes(resize_episode, task)
