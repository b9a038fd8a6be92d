"""Imports a user's own code, named as `module:attribute`. Only names that a user gives get here."""

import importlib
import operator
import os
import sys
from collections.abc import Mapping
from typing import Any

from rem_tsrl import errors


def import_module(name: str) -> Any:
    """Returns a module that is installed or lies in the working directory.

    Args:
        name: The module's full name.
    """
    if os.getcwd() not in sys.path:  # A console script, unlike `python -m`, leaves it out.
        sys.path.append(os.getcwd())
    try:
        return importlib.import_module(name)
    except (ImportError, ValueError) as error:
        raise errors.InputError(f"Cannot import {name!r}: {error}.") from error


def import_object(name: str) -> Any:
    """Returns an attribute of a module, which it imports.

    Args:
        name: `module:attribute`. The attribute may be a dotted path.
    """
    module_name, _, attribute = name.partition(":")
    try:
        return operator.attrgetter(attribute)(import_module(module_name))
    except AttributeError:
        raise errors.InputError(f"The module {module_name} has no {attribute!r}.") from None


def find_class[T](
    name: str, registry: Mapping[str, type[T]], base: type[T], description: str
) -> type[T]:
    """Returns a built-in class by its name, or imports a user's own.

    Args:
        name: A key of `registry`, or `module:Class`.
        registry: The built-in classes, by name.
        base: The class that an imported class must derive from.
        description: What the class is, such as "algorithm", for error messages.
    """
    if ":" not in name:
        if name not in registry:
            raise errors.create_unknown_name_error(description, name, registry)
        return registry[name]
    value = import_object(name)
    if not (isinstance(value, type) and issubclass(value, base)):
        raise errors.InputError(f"The {description} {name} is not a subclass of {base.__name__}.")
    return value


def get_qualified_name(value: Any) -> str:
    """Returns the `module:attribute` name of a class or function.

    Args:
        value: A class, a function, a `functools.partial` of one, or a callable instance.
    """
    value = getattr(value, "func", value)
    return f"{value.__module__}:{getattr(value, '__qualname__', type(value).__name__)}"
