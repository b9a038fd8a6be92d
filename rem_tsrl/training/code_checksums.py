"""Checksums of the user-defined code that a run trains, so that an edit cannot go unnoticed.

They cover the loaded bytecode rather than the source files. Comments, formatting and the rest of a
script therefore do not count, and a class that a notebook defines is covered too.
"""

import dis
import functools
import hashlib
import inspect
import itertools
import re
import sys
import types
from collections.abc import Iterable, Iterator
from typing import Any

import jax
import numpy as np

from rem_tsrl import imports
from rem_tsrl.storage.records import CodeRecord

_INSTALLED_PATH = re.compile(r"[\\/](site|dist)-packages[\\/]")
_SCALAR_TYPES = (bool, int, float, complex, str, bytes, types.NoneType, np.generic)


def compute_code_record(classes: Iterable[type]) -> CodeRecord:
    """Computes the checksums of some classes and of the user's code that they refer to.

    Args:
        classes: The agent and dynamics model classes of a run. Built-in ones add no checksum.

    Returns:
        A checksum for each user-defined function and class that is reachable from `classes` through
        base classes, attributes, globals and closures. It includes the constants that they use.
    """
    classes = list(classes)
    hasher = _CodeHasher({_get_package(value.__module__) for value in classes})
    for value in classes:
        hasher.describe_value(value)
    return CodeRecord(python_version="{}.{}".format(*sys.version_info), checksums=hasher.checksums)


def _get_package(module_name: str | None) -> str:
    return str(module_name).partition(".")[0]


def _list_instructions(code: types.CodeType) -> Iterator[tuple[str, Any]]:
    """Yields each operation and its argument, with those of nested functions and classes."""
    instructions = [*dis.get_instructions(code)]
    for current, following in itertools.zip_longest(instructions, instructions[1:]):
        if isinstance(current.argval, types.CodeType):
            yield from _list_instructions(current.argval)
        elif not (following and following.argval == "__firstlineno__"):
            yield current.opname, current.argval


def _list_state_variables(instructions: list[tuple[str, Any]]) -> list[Any]:
    """Returns the variables that a function assigns or appends to, which are not constants."""
    return [
        name
        for (operation, name), following in itertools.pairwise(instructions)
        if operation in ("STORE_GLOBAL", "STORE_DEREF") or following == ("LOAD_ATTR", "append")
    ]


class _CodeHasher:
    """Traverses objects, and collects a checksum for each user-defined function and class."""

    def __init__(self, user_packages: set[str]) -> None:
        self.checksums: dict[str, str] = {}
        self._user_packages, self._visited_ids = user_packages, set[int]()
        self._enclosing_ids: list[int] = []

    def describe_value(self, value: Any) -> Any:
        """Returns a value whose `repr` is the same in every process, or None for opaque objects."""
        if id(value) in self._enclosing_ids:  # A reference cycle.
            return None
        self._enclosing_ids.append(id(value))
        description = self._describe_by_type(value)
        self._enclosing_ids.pop()
        return description

    def _describe_by_type(self, value: Any) -> Any:
        if isinstance(value, _SCALAR_TYPES):
            return str(value)
        if isinstance(value, np.ndarray | jax.Array) and not isinstance(value, jax.core.Tracer):
            is_numeric = jax.numpy.issubdtype(value.dtype, np.number)
            return hashlib.sha256(value.tobytes()).hexdigest() if is_numeric else None
        if isinstance(value, set | frozenset):
            return sorted(repr(self.describe_value(item)) for item in sorted(value, key=repr))
        if isinstance(value, dict | list | tuple):
            items = value.items() if isinstance(value, dict) else value
            return [self.describe_value(item) for item in items]
        if isinstance(value, functools.partial):
            return self.describe_value((value.func, value.args, value.keywords))
        if isinstance(value, property | functools.cached_property):
            return self.describe_value(value.fget if isinstance(value, property) else value.func)
        if isinstance(value, type):
            return self._hash_definition(value)
        if callable(value) or isinstance(value, classmethod):
            function = inspect.unwrap(value)
            if isinstance(function, types.FunctionType):
                return self._hash_definition(function)
        if self._is_user_module(type(value).__module__):
            return self.describe_value((type(value), getattr(value, "__dict__", {})))
        return None

    def _hash_definition(self, definition: Any) -> str | None:
        """Adds the checksum of a user-defined function or class, and returns its name."""
        if not self._is_user_module(definition.__module__):
            return None
        name = imports.get_qualified_name(definition)
        if id(definition) not in self._visited_ids:
            self._visited_ids.add(id(definition))
            is_class = isinstance(definition, type)
            content = (self._describe_class if is_class else self._describe_function)(definition)
            text = repr((self.checksums.get(name), content))  # Lambdas may share a name.
            self.checksums[name] = hashlib.sha256(text.encode()).hexdigest()[:16]
        return name

    def _describe_class(self, definition: type) -> Any:
        for base in definition.__bases__:
            self._hash_definition(base)
        members = {
            name: self.describe_value(member)
            for name, member in sorted(vars(definition).items())
            if name in ("__call__", "__post_init__") or not name.startswith("__")
        }
        return [base.__name__ for base in definition.__bases__], members

    def _describe_function(self, function: types.FunctionType) -> Any:
        instructions = list(_list_instructions(function.__code__))
        names = sorted({argument for _, argument in instructions if isinstance(argument, str)})
        variables = {
            name: function.__globals__.get(name)
            for operation, name in instructions
            if operation == "LOAD_GLOBAL"
        } | dict(inspect.getclosurevars(function).nonlocals)
        state_names = _list_state_variables(instructions)
        references = [value for name, value in variables.items() if name not in state_names]
        for reference in references:  # This also visits what it appends, such as submodules.
            if isinstance(reference, types.ModuleType) and self._is_user_module(reference.__name__):
                attributes = [vars(reference).get(name) for name in names]
                known_ids = set(map(id, references))
                references += [value for value in attributes if id(value) not in known_ids]
        defaults = function.__defaults__, function.__kwdefaults__
        return self.describe_value((instructions, references, defaults))

    def _is_user_module(self, module_name: str | None) -> bool:
        """Returns whether a module is in a package of the run's classes, or is not installed."""
        package = _get_package(module_name)
        if package == "rem_tsrl" or package in self._user_packages:
            return package != "rem_tsrl"
        path = getattr(sys.modules.get(str(module_name)), "__file__", None)
        return bool(
            path and package not in sys.stdlib_module_names and not _INSTALLED_PATH.search(path)
        )
