"""Jitted functions of a trainable, which trainables and threads share."""

import contextlib
import dataclasses
import functools
import operator
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from rem_tsrl import agents
from rem_tsrl.training.mesh import Mesh

_CACHE_SIZE = 64  # `auto` uses about two dozen programs.
_CACHE_LOCK = threading.Lock()


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Static:
    """A pytree without leaves, which passes through JAX transformations.

    Attributes:
        value: Any hashable value.
    """

    value: Any


class SeedSettings(NamedTuple):
    """An agent whose traced settings differ between seeds. It cannot become a constant.

    Attributes:
        agent: An agent whose leaves have shape (seeds,).
    """

    agent: Any


class Program:
    """A jitted function of a trainable, shared by all trainables of the same pytree structure.

    An agent's traced settings are arguments. If its code needs their concrete values, for example
    to branch on one, tracing raises a TypeError and the agent becomes a constant instead, like any
    other trainable. A TypeError with another cause is raised again by that second trace.

    Args:
        factory: Creates the jitted function from `mesh` and `options`. That function's first
            argument is the input of `unwrap_trainable`.
        trainable: An agent, a dynamics model or `SeedSettings`.
        mesh: The devices.
        *options: Further hashable arguments of `factory`.

    Attributes:
        is_traced: False once the trainable is known to be a constant.
    """

    def __init__(
        self, factory: Callable[..., Any], trainable: Any, mesh: Mesh, *options: Any
    ) -> None:
        self._trainable, self._mesh = trainable, mesh
        self._cache_key = factory, mesh, *options
        self.is_traced = isinstance(trainable, agents.Agent)
        self._is_first_call = True

    def __call__(self, *arguments: Any) -> Any:
        """Returns the function's result.

        Args:
            *arguments: The arguments after the trainable.
        """
        return self.call_with(operator.call, *arguments)

    def call_with(self, caller: Callable[..., Any], *arguments: Any) -> Any:
        """Returns `caller(jitted_function, trainable, *arguments)`.

        Args:
            caller: A function such as `jax.eval_shape`.
            *arguments: The arguments after the trainable.
        """
        if isinstance(self._trainable, SeedSettings):
            return self._call_jitted(caller, self._traced, *arguments)
        if self.is_traced:
            with contextlib.suppress(TypeError):
                return self._call_jitted(caller, self._traced, *arguments)
            self.is_traced = False
        return self._call_jitted(caller, Static(self._trainable), *arguments)

    def compile(self, *arguments: Any) -> None:
        """Compiles the function, so that a later call from any thread finds it in JAX's cache.

        Args:
            *arguments: The arguments after the trainable, or their shapes and shardings.
        """
        self.call_with(lambda function, *values: function.lower(*values).compile(), *arguments)

    @functools.cached_property
    def _traced(self) -> Any:
        return self._mesh.put_on_devices(
            jax.tree.map(np.array, self._trainable), self._mesh.replicated
        )

    def _call_jitted(self, caller: Callable[..., Any], trainable: Any, *arguments: Any) -> Any:
        with _CACHE_LOCK:
            function, lock = get_jitted(jax.tree.structure(trainable), *self._cache_key)
        # A first call waits for any thread that is compiling the same function.
        with lock if self._is_first_call else contextlib.nullcontext():
            result = caller(function, trainable, *arguments)
        self._is_first_call = False
        return result


@functools.lru_cache(maxsize=_CACHE_SIZE)
def get_jitted(structure: Any, factory: Callable[..., Any], *arguments: Any) -> tuple[Any, Any]:
    """Returns a cached jitted function, and the lock that a thread holds to compile it.

    Args:
        structure: The trainable's pytree structure. Each has a function of its own, so that
            eviction frees its executables.
        factory: Creates the function.
        *arguments: The arguments of `factory`.
    """
    return factory(*arguments), threading.Lock()


def unwrap_trainable(trainable: Any) -> agents.Trainable:
    """Returns the trainable, inside a program's function.

    Args:
        trainable: The function's first argument.
    """
    return trainable.value if isinstance(trainable, Static) else trainable
