"""A controller that no run trained: a function, an object with a memory, or an ONNX file."""

import dataclasses
import inspect
import os
import traceback
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from rem_tsrl import errors, imports, specs
from rem_tsrl.data import parts
from rem_tsrl.data.episode import Episode
from rem_tsrl.data.normalizer import Normalizer
from rem_tsrl.data.statistics import DatasetStatistics
from rem_tsrl.dynamics import ridge
from rem_tsrl.ope.onnx_controller import OnnxController

_CHECK_BATCH_SIZE = 37


@dataclasses.dataclass(frozen=True)
class Controller:
    """Calls a user's controller on stored observations, and validates what it returns.

    Attributes:
        name: The controller's name in errors.
        task: The dataset's task.
        start_function: Maps a batch size to the initial memory.
        step_function: Maps observations, the memory, `last_actions` and `action_mask` to actions
            and a memory.
        action_limits: The bounds to which each stored action column is clipped, (2, columns).
    """

    name: str
    task: specs.Task
    start_function: Callable[[int], Any]
    step_function: Callable[[Any, Any, Any, Any], Any]
    action_limits: np.ndarray

    @property
    def set_points(self) -> dict[str, float]:
        """No set points, since nothing is known of how the controller computes its actions."""
        return {}

    def start(self, episodes: int) -> Any:
        """Returns the initial memory: a pytree of arrays with `episodes` rows, or None.

        Args:
            episodes: The number of episodes that run in parallel.
        """
        return self._check_memory(self._call(self.start_function, episodes), episodes)

    def step(
        self, stored: Any, memory: Any, last_actions: Any = None, action_mask: Any = None
    ) -> tuple[np.ndarray, Any]:
        """Advances each episode by one step.

        Args:
            stored: One observation for each episode, in stored form.
            memory: The result of `start` or of the previous step.
            last_actions: The stored actions that were applied, or None at an episode's first step.
            action_mask: The allowed actions, (batch, actions), or None if all are.

        Returns:
            The clipped actions in stored form, and the next memory.
        """
        if last_actions is not None:
            last_actions = parts.decode_stored_actions(self.task, np.array(last_actions))
        if action_mask is None and self.task.has_action_masks:
            action_mask = np.ones((len(stored), self.task.action_size), bool)
        observations = format_observations(self.task, stored)
        result = self._call(self.step_function, observations, memory, last_actions, action_mask)
        if not (isinstance(result, tuple) and len(result) == 2):
            raise errors.InputError(
                f"The `step` of {self.name} must return the tuple (actions, memory), "
                f"not {type(result).__name__}."
            )
        return self._pack_actions(result[0], stored), self._check_memory(result[1], len(stored))

    def check_first_steps(self, episode: Episode) -> None:
        """Raises the errors of two logged steps, so that they come before any model is fitted.

        Args:
            episode: An episode of the dataset.
        """
        # No dimension of an observation or an action is likely to equal this batch size.
        rows = np.zeros(_CHECK_BATCH_SIZE, int)
        memory, last_actions = self.start(len(rows)), None
        first = int(episode.usable.argmax())
        for step in (first, first + int(episode.has_successor[first])):
            mask = None if episode.action_masks is None else episode.action_masks[rows + step]
            observations = np.asarray(episode.observations[step : step + 1])[rows]
            _, memory = self.step(observations, memory, last_actions, mask)
            last_actions = episode.actions[rows + first]

    def _call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        try:
            return function(*arguments)
        except Exception as error:  # A user's code may raise anything.
            frame = traceback.extract_tb(error.__traceback__)[-1]
            raise errors.InputError(
                f"{self.name} raised {type(error).__name__} at {frame.filename}:{frame.lineno}: "
                f"{error}. It is called on batches, and the dataset has {self.task}."
            ) from error

    def _pack_actions(self, values: Any, stored: Any) -> np.ndarray:
        task, row_count = self.task, len(stored)
        try:
            actions = parts.pack_actions(task, values)
        except ValueError as error:
            raise errors.InputError(f"{self.name} returned invalid actions: {error}.") from None
        if len(actions) != row_count:
            raise errors.InputError(
                f"{self.name} returned {len(actions)} actions for {row_count} observations."
            )
        if task.discrete:
            return actions
        if not np.isfinite(actions).all():
            row, column = np.argwhere(~np.isfinite(actions))[0]
            reading = "" if task.images else f" at the observation {stored[row].tolist()}"
            raise errors.InputError(
                f"{self.name} returned {actions[row, column]} for the action column "
                f"{specs.get_column_names(task.actions)[column]}{reading}."
            )
        return actions.clip(*self.action_limits)

    def _check_memory(self, memory: Any, row_count: int) -> Any:
        memory = jax.tree.map(np.asarray, memory)
        for array in jax.tree.leaves(memory):
            if array.shape[:1] != (row_count,):
                raise errors.InputError(
                    f"Each array in the memory of {self.name} must have one row for each of the "
                    f"{row_count} episodes, but one has the shape {array.shape}."
                )
        return memory


def load_controller(source: Any, task: specs.Task, action_limits: np.ndarray) -> Controller:
    """Returns the controller that `evaluate` was given as `policy`.

    Args:
        source: The path of an .onnx file, a function of a batch of observations, an object or a
            class with `start` and `step`, or the `module:name` of one of these.
        task: The dataset's task.
        action_limits: The actuators' bounds, or ±inf, (2, stored action columns).
    """
    if isinstance(source, str | os.PathLike):
        name = os.fspath(source)
        if name.lower().endswith(".onnx"):
            source = OnnxController(name, task)
        elif ":" in name:
            source = imports.import_object(name)
        else:
            raise errors.InputError(
                f"policy must be FILE.onnx or module:name, not {name!r}. Give a run with --workdir."
            )
    else:
        name = imports.get_qualified_name(source) if callable(source) else type(source).__name__
    name = f"The controller {name}"
    if hasattr(source, "start") and hasattr(source, "step"):
        instance = _create_instance(source, name) if isinstance(source, type) else source
        return Controller(
            name, task, instance.start, _wrap_function(instance.step, 2), action_limits
        )
    if not callable(source):
        raise errors.InputError(f"{name} is not a function, and has no `start` and `step`.")
    function = _wrap_function(source, 1)
    return Controller(
        name,
        task,
        lambda _: None,
        lambda values, _, *others: (function(values, *others), None),
        action_limits,
    )


def find_action_limits(
    statistics: DatasetStatistics, normalizer: Normalizer, has_low: bool, has_high: bool
) -> np.ndarray:
    """Returns the bounds at which each stored action column saturates, or ±inf, (2, columns).

    The mere extreme of the logged actions is no bound: clipping to it would hide what a more
    aggressive controller does to the plant.

    Args:
        statistics: The dataset's statistics.
        normalizer: A normalizer with any action bounds that the user states.
        has_low: Whether the user states the lower bounds, which then replace the detected ones.
        has_high: The same for the upper bounds.
    """
    actions = np.concatenate([e.actions[e.usable] for e in statistics.leading_episodes])
    limits = ridge.find_limits(parts.flatten_rows(actions)).astype(np.float32)
    is_continuous = np.equal(statistics.task.action_levels, 0)
    limits[:, ~is_continuous] = [[-np.inf], [np.inf]]
    for index, bounds in enumerate([normalizer.action_low, normalizer.action_high]):
        if (has_low, has_high)[index]:
            limits[index, is_continuous] = bounds
    return limits


def format_observations(task: specs.Task, stored: Any) -> Any:
    """Returns a copy of stored observations in the layout that a user's controller gets.

    That is one array in the data's units and order, in which a text label is its index. Only an
    observation that has an image and further parts is a dict.

    Args:
        task: The dataset's task.
        stored: A batch of observations in stored form.
    """
    numeric_parts = tuple(
        part._replace(labels=()) if str in map(type, part.labels) else part
        for part in task.observations
    )
    arrays = parts.unpack_observations(
        dataclasses.replace(task, observations=numeric_parts), stored
    )
    first, *others = task.observations
    if not others and first.shape:
        return np.array(arrays[first.name])
    if task.images:
        return jax.tree.map(np.array, arrays)
    # Columns of a plain array may all be unnamed, so they are decoded by position.
    columns = [
        np.asarray(part.labels)[values.astype(int)] if part.labels else values
        for part, values in zip(specs.list_column_parts(numeric_parts), stored.T, strict=True)
    ]
    return np.stack(columns, axis=1, dtype=np.float32, casting="unsafe")


def _create_instance(controller_class: type, name: str) -> Any:
    try:
        return controller_class()
    except TypeError as error:
        raise errors.InputError(f"{name} needs arguments, so name an instance: {error}") from error


def _wrap_function(function: Callable[..., Any], positional_count: int) -> Callable[..., Any]:
    """Takes `last_actions` and `action_mask` last, and passes on those that `function` names."""
    try:
        parameters = list(inspect.signature(function).parameters)
    except ValueError:  # Some built-in functions have no signature.
        parameters = []

    def call_function(*arguments: Any) -> Any:
        optional = zip(("last_actions", "action_mask"), arguments[positional_count:], strict=True)
        keywords = {name: value for name, value in optional if name in parameters}
        return function(*arguments[:positional_count], **keywords)

    return call_function
