"""Builds the trials of a sweep file. `rem_tsrl.sweep` runs them."""

import itertools
from typing import Any

from rem_tsrl.storage.sweep_plan import Trial


def grid(**settings: Any) -> list[Trial]:
    """Returns one trial for each combination of settings.

    Args:
        **settings: Keywords of `train`. A list is an axis of the grid. Any other value, including
            a tuple such as `seeds`, is shared by all trials.
    """
    axes = [value if isinstance(value, list) else [value] for value in settings.values()]
    return [dict(zip(settings, values, strict=True)) for values in itertools.product(*axes)]
