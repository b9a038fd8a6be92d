"""How the learning rate depends on the step, and the number of updates on the dataset's size."""

from typing import Any

import numpy as np
import optax

from rem_tsrl import networks, specs

_LARGE_DATASET_SIZE = 100_000
_MAX_STEP_MULTIPLIER = 8


def compute_cosine_decay(step: Any, step_count: Any, final_fraction: Any) -> Any:
    """Computes a cosine decay from 1. Unlike in Optax, its length may be traced.

    Args:
        step: The current step.
        step_count: The length of the decay.
        final_fraction: The value from `step_count` onward.

    Returns:
        The scalar factor of the initial learning rate.
    """
    return optax.cosine_decay_schedule(1.0, 1, final_fraction)(step / step_count)


def compute_step_multiplier(transition_count: int) -> float:
    """Returns √(`transition_count` / 100,000), limited to the range from 1 to 8.

    Args:
        transition_count: The dataset's size.
    """
    return float(np.clip(np.sqrt(transition_count / _LARGE_DATASET_SIZE), 1, _MAX_STEP_MULTIPLIER))


def scale_steps(steps: float, transition_count: int) -> int:
    """Returns the number of updates for vector observations, rounded to hundreds.

    Args:
        steps: The number of updates for a dataset of up to 100,000 transitions.
        transition_count: The dataset's size.
    """
    return int(round(steps * compute_step_multiplier(transition_count), -2))


def compute_image_steps(task: specs.Task, transition_count: int) -> int:
    """Returns the number of updates for image observations, proportional to the dataset's size.

    Args:
        task: A task with images.
        transition_count: The dataset's size.
    """
    ratio, max_steps = (
        (0.25, 1_000_000) if networks.has_large_images(task.field_shapes) else (0.1, 50_000)
    )
    return int(np.clip(round(ratio * transition_count, -3), 5000, max_steps))
