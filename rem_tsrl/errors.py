"""The errors that a user can act on. The command line prints them without a traceback."""

import difflib
import importlib
from collections.abc import Iterable
from typing import Any


class Error(Exception):
    """The base class of every error that this package raises deliberately."""


class InputError(Error, ValueError):
    """A file, name or setting is invalid."""


class BusyError(InputError):
    """Another process is writing to the directory."""


class BucketError(InputError):
    """Cloud Storage rejected a request, or did not respond before the timeout."""


class NoEstimatorError(InputError):
    """No off-policy estimator applies to a dataset of this type or size."""


class MissingExtraError(Error, ImportError):
    """An optional dependency is not installed."""


class DivergedError(Error, FloatingPointError):
    """A training loss is no longer finite."""


class StoppedError(Error):
    """A run saved a checkpoint and stopped early, on SIGTERM or Ctrl-C."""


class UnverifiedPolicyError(Error):
    """A policy's evaluation did not show it to be better, so it is not exported."""


class OutsideLogWarning(UserWarning):
    """`policy.step` got an input that is missing, or far outside the dataset's range."""


def import_optional(module_name: str, *, extra: str) -> Any:
    """Imports an optional dependency, or raises a `MissingExtraError` with the install command.

    Args:
        module_name: The module's full name.
        extra: The extra of this package that installs it.

    Returns:
        The module.
    """
    try:
        return importlib.import_module(module_name)
    except ModuleNotFoundError as error:
        raise MissingExtraError(
            f"This needs {error.name}. In the rem_tsrl checkout, run: pip install '.[{extra}]'"
        ) from error


def create_unknown_name_error(category: str, name: str, choices: Iterable[str]) -> InputError:
    """Returns the error for an unknown name, which suggests the closest choices or lists all.

    Args:
        category: What the name should identify, such as "column".
        name: The unknown name.
        choices: The valid names.
    """
    choices = list(choices)
    if matches := difflib.get_close_matches(name, choices):
        return InputError(f"Unknown {category} {name!r}. Did you mean {' or '.join(matches)}?")
    return InputError(f"Unknown {category} {name!r}. Choose from: {', '.join(choices)}.")
