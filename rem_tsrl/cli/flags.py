"""Declares flags that are not settings, including those that several commands share."""

import copy
from typing import Any

from rem_tsrl.cli.command import Field
from rem_tsrl.settings import setting


def define_flag(doc: str, value_type: type = str, **limits: Any) -> Field:
    """Returns a flag for a plain argument of a command's Python function.

    Args:
        doc: The help text.
        value_type: The type of its value.
        **limits: `low`, `high` or `choices`, as for `settings.setting`.
    """
    field = setting(value_type(), doc, **limits)
    field.type = value_type
    return field


def replace_default(field: Field, default: Any) -> Field:
    """Returns a copy of a flag whose help shows another default. Commands never receive defaults.

    Args:
        field: The flag.
        default: The value or text to show.
    """
    field = copy.copy(field)
    field.default = default
    return field


DATA = define_flag(
    "A file, a directory, a gs:// URL, or d4rl/NAME, d4rl-10k/NAME, atari/GAME/RUN, minari/ID, "
    "tfds:NAME. Repeat the flag for several sources."
)
WORKDIR = define_flag("The run's work directory, local or on gs://.")
JSON = define_flag("Print the result as one JSON object.", bool)
CUSTOM_ALGO = define_flag("module:Class, if the run trained a custom algorithm.")
ALLOW_UNVERIFIED = define_flag(
    "Write the ONNX file even if the policy was not shown to be better. Otherwise, exit with "
    "status 3.",
    bool,
)
