"""Settings as a pytree, so that compiled programs take the numeric ones as arguments."""

import dataclasses
import functools
from typing import Any, Self

import jax

from rem_tsrl.settings import Settings


class Hyperparameters(Settings):
    """Settings whose traced values are pytree leaves. All other attributes are static.

    Instances that differ only in their leaves share one compiled program when they are passed to a
    jitted function. A setting may also be given as a tracer, so
    `jax.vmap(lambda beta: dataclasses.replace(agent, beta=beta).update(...))` runs many values at
    once. The argument `traced` of `setting` decides which settings are leaves.
    """

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        jax.tree_util.register_pytree_node(cls, cls._flatten, cls._unflatten)

    def is_enabled(self, name: str) -> bool:
        """Returns whether a setting is nonzero or traced, as a Python bool even under `jax.jit`.

        Args:
            name: A setting that was declared with `traced="nonzero"`.
        """
        return name in self._leaf_names or getattr(self, name) != 0

    @functools.cached_property
    def _leaf_names(self) -> tuple[str, ...]:
        return tuple(filter(self._is_leaf, self.get_fields()))

    def _is_leaf(self, name: str) -> bool:
        value = getattr(self, name)
        if isinstance(value, jax.core.Tracer):
            return True
        # A subclass that redeclares a setting for its default inherits `traced`.
        for base in type(self).__mro__:
            field = getattr(base, "__dataclass_fields__", {}).get(name)
            if field and (traced := field.metadata.get("traced")) is not None:
                return value != 0 if traced == "nonzero" else traced
        return isinstance(value, float)

    def _validate(self, name: str, field: dataclasses.Field[Any], value: Any) -> Any:
        is_tracer = isinstance(value, jax.core.Tracer)
        return value if is_tracer else super()._validate(name, field, value)

    def _flatten(self) -> tuple[list[Any], frozenset[tuple[str, Any]]]:
        leaves = [getattr(self, name) for name in self._leaf_names]
        return leaves, frozenset(
            (name, value) for name, value in vars(self).items() if name not in self._leaf_names
        )

    @classmethod
    def _unflatten(cls, static_attributes: frozenset[tuple[str, Any]], leaves: Any) -> Self:
        instance = object.__new__(cls)  # JAX passes placeholders, which must not be validated.
        vars(instance).update(static_attributes)  # They include `_leaf_names`.
        vars(instance).update(zip(instance._leaf_names, leaves, strict=True))
        return instance
