"""The keys under which a checkpoint stores the arrays of a state pytree.

Every state class of this package declares its keys, so renaming a field changes no stored format.
A class that declares none, such as a user's own, is stored under its field names.
"""

from collections.abc import Callable
from typing import Any

import jax
import optax

_DECLARED_KEYS: dict[type, dict[str, str]] = {}


def declare_keys[T: type](**keys: str) -> Callable[[T], T]:
    """Creates a class decorator that declares the checkpoint key of each field of a NamedTuple.

    Args:
        **keys: The key of every field, by field name. An empty key adds no path component.

    Returns:
        A decorator that registers `keys` and returns the class unchanged.
    """

    def register(state_class: Any) -> Any:
        if set(keys) != set(state_class._fields):
            raise TypeError(f"{state_class.__name__} must declare keys for {state_class._fields}.")
        _DECLARED_KEYS[state_class] = keys
        return state_class

    return register


def list_keys(tree: Any, prefix: str = "") -> list[str]:
    """Lists the dotted checkpoint key of each leaf of a pytree.

    Args:
        tree: Any pytree.
        prefix: The key of `tree` itself.

    Returns:
        One key for each leaf, in the order of `jax.tree.leaves(tree)`.
    """
    if jax.tree_util.all_leaves([tree]):
        return [prefix]
    children = jax.tree.leaves_with_path(tree, is_leaf=lambda child: child is not tree)
    # Stateless transformations may be added to an `optax.chain` without changing any key.
    stateless = [isinstance(child, optax.EmptyState) for _, child in children]
    is_chain = type(tree) is tuple and any(stateless) and stateless.count(False) == 1
    keys = []
    for path, child in children:
        name = "" if is_chain else jax.tree_util.keystr(path, simple=True)
        key = _DECLARED_KEYS.get(type(tree), {}).get(name, name)
        keys += list_keys(child, ".".join(filter(None, (prefix, key))))
    if len(set(keys)) < len(keys):
        duplicate = next(key for key in keys if keys.count(key) > 1)
        raise TypeError(f"Two arrays of the state have the checkpoint key {duplicate!r}.")
    return keys
