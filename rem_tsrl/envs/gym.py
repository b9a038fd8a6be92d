"""Any Gymnasium environment as a dm_env one, with observations as the readers store them."""

import contextlib
import importlib.util
import io
import json
import re
import urllib.parse
import warnings
from collections.abc import Callable, Iterator
from typing import Any, override

import dm_env.specs
import jax
import numpy as np

from rem_tsrl import errors, imports, specs
from rem_tsrl.data import parts
from rem_tsrl.envs.base import Simulator

_DEFAULT_STEP_LIMIT = 100_000  # For an environment without a limit, so that evaluation ends.
# Importing one of these registers its ids. The list is fixed, so that no file chooses an import.
_REGISTERING_PACKAGES = ("gymnasium_robotics", "minigrid", "ale_py")
_REFERENCE_KEY = "reference_returns"


def get_reference_returns(name: str) -> dict[str, tuple[float, float]]:
    """Returns the pair that `?reference_returns=[LOW,HIGH]` states, under the key `dataset`.

    Args:
        name: A Gymnasium id, with optional arguments.
    """
    match _parse_name(name)[1].get(_REFERENCE_KEY):
        case None:
            return {}
        case [int() | float() as low, int() | float() as high] if low < high:
            return {"dataset": (low, high)}
    raise errors.InputError(f"{name}: {_REFERENCE_KEY} must be [LOW,HIGH], with LOW below HIGH.")


def create_gymnasium_env(
    source: str | Callable[[], Any], step_limit: int = _DEFAULT_STEP_LIMIT
) -> Any:
    """Returns a new Gymnasium environment that has a step limit.

    Args:
        source: A factory, or a name: `ID`, `module:ID` or `module:function`. A name may end in
            keyword arguments, as a URL query with JSON values.
        step_limit: The limit for an environment that has none.
    """
    gymnasium = errors.import_optional("gymnasium", extra="gym")
    arguments: dict[str, Any] = {}
    if isinstance(source, str):
        get_reference_returns(source)  # Validates them before any training.
        source, arguments = _parse_name(source)
        arguments.pop(_REFERENCE_KEY, None)
        if ":" in source:
            module_name, _, attribute = source.partition(":")
            source = getattr(imports.import_module(module_name), attribute, attribute)
    env = source(**arguments) if callable(source) else _make_env(gymnasium, source, arguments)
    if not isinstance(env, gymnasium.Env):
        name = imports.get_qualified_name(source)
        raise errors.InputError(f"{name} must return a Gymnasium environment.")
    has_limit = env.spec and env.spec.max_episode_steps
    return env if has_limit else gymnasium.wrappers.TimeLimit(env, step_limit)


def import_robotics_module(name: str) -> Any:
    """Returns a module of Gymnasium-Robotics, without its notice about rewards that we replace.

    Args:
        name: The module's name under `gymnasium_robotics.envs`.
    """
    with contextlib.redirect_stderr(io.StringIO()):
        errors.import_optional("gymnasium_robotics", extra="robotics")
    return importlib.import_module(f"gymnasium_robotics.envs.{name}")


@contextlib.contextmanager
def suppress_mujoco_warnings() -> Iterator[None]:
    """Yields with MuJoCo's warnings off, since it prints and logs those about old XML files."""
    mujoco = errors.import_optional("mujoco", extra="mujoco")
    handler = mujoco.get_mju_user_warning()
    mujoco.set_mju_user_warning(lambda message: None)
    try:
        yield
    finally:
        mujoco.set_mju_user_warning(handler)


def _parse_name(name: str) -> tuple[str, dict[str, Any]]:
    """Splits `ID?KEY=JSON&...` into the id and its arguments."""
    env_id, _, query = name.partition("?")
    try:
        pairs = urllib.parse.parse_qsl(query, strict_parsing=True)
        arguments = {key: json.loads(value) for key, value in pairs}
    except ValueError as error:
        raise errors.InputError(f"{name}: arguments must be KEY=JSON&... ({error}).") from None
    # Datasets and work directories store names, and opening them must read no other file.
    texts = [leaf for leaf in jax.tree.leaves(arguments) if isinstance(leaf, str)]
    if any(re.search(r"[/\\:~.]", text) for text in texts):
        raise errors.InputError(f"{env_id}: an argument that names a file or code needs a factory.")
    return env_id, arguments


def _make_env(gymnasium: Any, env_id: str, arguments: dict[str, Any]) -> Any:
    """Calls `gymnasium.make` without the deprecation warnings of Gymnasium and MuJoCo."""
    with warnings.catch_warnings(record=True), contextlib.ExitStack() as stack:
        for package in _REGISTERING_PACKAGES:
            if env_id not in gymnasium.registry and importlib.util.find_spec(package):
                imports.import_module(package)
        if ".mujoco." in str(getattr(gymnasium.registry.get(env_id), "entry_point", "")):
            stack.enter_context(suppress_mujoco_warnings())
        try:
            return gymnasium.make(env_id, **arguments | {"disable_env_checker": True})
        except Exception as error:  # An environment rejects an argument in its own way.
            raise errors.InputError(f"Cannot make the environment {env_id!r}: {error}") from error


class GymSimulator(Simulator):
    """A Gymnasium environment. The parts of a nested space are sorted by their paths.

    Attributes:
        gymnasium: The wrapped environment.
    """

    def __init__(
        self, source: str | Callable[[], Any], seed: int, step_limit: int = _DEFAULT_STEP_LIMIT
    ) -> None:
        env = self.gymnasium = create_gymnasium_env(source, step_limit)
        self._action_spaces = _flatten_tree(env.action_space)
        observation_parts = _convert_space(env.observation_space, action=False)
        action_parts = _convert_space(env.action_space, action=True)
        super().__init__(specs.Task(observation_parts, action_parts), seed)
        # A discrete column holds a label's index, and its labels are consecutive integers.
        first_labels = [part.labels[0] if part.labels else 0 for part in action_parts]
        sizes = [part.size for part in action_parts]
        self._label_offsets = np.repeat(first_labels, sizes).astype(np.float32)
        self._is_plain_vector = (
            not observation_parts[0].name and observation_parts[0].kind == "vector"
        )

    def _reset(self, seed: int | None) -> np.ndarray:
        observation, info = self.gymnasium.reset(seed=seed)
        self.action_mask = info.get("action_mask")
        return self._pack_observation(observation)

    def _step(self, action: Any) -> tuple[np.ndarray, Any, Any, Any]:
        action = np.ravel(action) + self._label_offsets
        values = {"": action}
        if "" not in self._action_spaces:
            offsets = np.cumsum([part.size for part in self.task.actions])[:-1]
            values = dict(zip(self._action_spaces, np.split(action, offsets), strict=True))
        action = _build_action(self.gymnasium.action_space, values)
        observation, reward, terminated, truncated, info = self.gymnasium.step(action)
        if not (terminated or truncated):  # A final state may have no mask, or no allowed action.
            self.action_mask = info.get("action_mask")
        return self._pack_observation(observation), reward, terminated, truncated

    @override
    def render(self) -> np.ndarray:
        # The mode is set late, because some environments render at every step once they have one.
        self.gymnasium.unwrapped.render_mode = "rgb_array"
        try:
            return self.gymnasium.unwrapped.render()
        except Exception as error:  # Each library has its own error for a missing display.
            raise errors.InputError(f"Cannot render {self.gymnasium.unwrapped}: {error}") from error

    @override
    def action_spec(self) -> dm_env.specs.Array:
        if self.task.discrete:
            return super().action_spec()
        low, high = (
            np.hstack(list(map(_get_bounds, self._action_spaces.values()))) - self._label_offsets
        )
        return dm_env.specs.BoundedArray(low.shape, np.float32, low, high)

    @override
    def close(self) -> None:
        self.gymnasium.close()

    def _pack_observation(self, observation: Any) -> np.ndarray:
        if self._is_plain_vector:  # The common fast path.
            return np.array(observation, np.float32).ravel()
        batch = {path: np.asarray(leaf)[None] for path, leaf in _flatten_tree(observation).items()}
        return parts.pack_observations(self.task, batch)[0, ...]


create_simulator = GymSimulator


def _flatten_tree(tree: Any) -> dict[str, Any]:
    """Returns the leaves of a nested space, or of a value in one, by path."""

    def convert_to_dict(node: Any) -> Any:
        node = getattr(node, "spaces", node)
        node = dict(enumerate(node)) if isinstance(node, tuple) else node
        return {k: convert_to_dict(v) for k, v in node.items()} if isinstance(node, dict) else node

    return parts.flatten_mapping(convert_to_dict(tree))


def _convert_space(space: Any, *, action: bool) -> tuple[specs.Part, ...]:
    """Returns a part for each leaf of `space`, by way of the form in which Minari stores it."""
    result = []
    for path, leaf in _flatten_tree(space).items():
        keys = [key for key in ("shape", "dtype", "n", "nvec", "start") if hasattr(leaf, key)]
        description = {"type": type(leaf).__name__} | {key: getattr(leaf, key) for key in keys}
        part = parts.convert_space(path, description, action=action)
        if part.kind == "label":  # Every index of a single discrete action must be valid.
            low, high = _get_bounds(leaf)
            labels = range(int(low.min()), int(high.max()) + 1)
            part = parts.create_labelled_part(path, labels, part.shape)._replace(kind="label")
        result.append(part)
    return tuple(result)


def _get_bounds(space: Any) -> tuple[np.ndarray, np.ndarray]:
    """Returns the lowest and the highest value of each column of a leaf space."""
    if hasattr(space, "low"):
        return space.low.ravel(), space.high.ravel()
    # MultiDiscrete has `nvec`, Discrete has `n` and no shape, and MultiBinary has a shape.
    counts = getattr(space, "nvec", np.full(space.shape, 2)) if space.shape else space.n
    low = np.ravel(getattr(space, "start", np.zeros_like(counts)))
    return low, low + np.ravel(counts) - 1


def _build_action(space: Any, values: dict[str, Any], prefix: str = "") -> Any:
    """Builds a member of `space` from the values of its leaves, by path."""
    children = getattr(space, "spaces", None)
    if isinstance(children, tuple):
        return tuple(_build_action(c, values, f"{prefix}{i}/") for i, c in enumerate(children))
    if children:
        return {key: _build_action(c, values, f"{prefix}{key}/") for key, c in children.items()}
    value = values[prefix.rstrip("/")]
    if space.dtype.kind != "f":
        if not space.shape:
            return round(value.item())
        value = np.rint(value)
    return np.reshape(value, space.shape).astype(space.dtype, copy=False)
