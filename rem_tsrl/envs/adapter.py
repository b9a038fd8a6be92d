"""Matches a policy's task to an environment's, and converts observations and actions between them.

Parts are matched by name where both sides have names, and otherwise by position. Labels are matched
by value, because each side stores a label as an index into its own labels.
"""

import re
from typing import Any

import numpy as np

from rem_tsrl import errors, specs
from rem_tsrl.data import images, parts
from rem_tsrl.data.normalizer import Normalizer
from rem_tsrl.envs.base import Simulator

# A table's column prefix, and Minari's prefix for a tuple's members, are not part of a name.
_NAME_PREFIX_PATTERN = re.compile(r"^(obs|observation|action)s?[_/.]|_index_(?=\d)")
_BINARY_LABELS = {"off": 0, "on": 1, "false": 0, "true": 1, "no": 0, "yes": 1}
# Recorded actions often overshoot their bounds slightly. Up to this fraction of the narrower of
# the two ranges, they are clipped. Beyond it, they are taken to be in other units.
_BOUND_TOLERANCE = 0.1


class TaskAdapter:
    """Converts batches between the stored forms of a policy's task and of a simulator's.

    The constructor raises `InputError` with the first mismatch. Without a normalizer, it does not
    check the values of the actions.
    """

    def __init__(
        self, simulator: Simulator, task: specs.Task, normalizer: Normalizer | None
    ) -> None:
        self._task, self._env_task = task, simulator.task
        env_task, spec = simulator.task, simulator.action_spec()
        self._action_bounds = np.atleast_1d(spec.minimum), np.atleast_1d(spec.maximum)
        if task.discrete != env_task.discrete:
            raise errors.InputError("Only one of them has a single discrete action.")
        has_names = task.observations[0].name and env_task.observations[0].name
        # Parts with names may be a subset of the environment's, which can omit a whole field.
        env_vectors = env_task.vectors if task.vectors or not has_names else ()
        env_images = env_task.images if task.images or not has_names else ()
        self._vector = _ColumnMap(task.vectors, env_vectors)
        self._action = _ColumnMap(task.actions, env_task.actions)
        if sorted(self._action.env_indices) != list(range(len(env_task.action_levels))):
            raise errors.InputError("The environment needs a value for each part of its action.")
        self._env_images = _match_names(task.images, env_images) or env_images
        if len(self._env_images) != len(task.images):
            raise errors.InputError("Their numbers of images differ.")
        self._check_images(normalizer)
        self._check_labels()
        if normalizer is not None:
            self._check_action_values(normalizer)

    def convert_observations(self, observations: np.ndarray) -> Any:
        """Returns a simulator's observations in the policy's stored form, (batch, ...).

        Args:
            observations: Observations in the simulator's stored form, (batch, ...).
        """
        task, env_images = self._task, self._env_task.images
        env_fields = parts.split_fields(observations)
        fields = [self._vector.convert_to_policy(env_fields[0])] if task.vectors else []
        for part, env_part in zip(task.images, self._env_images, strict=True):
            frames = env_fields[env_images.index(env_part) - len(env_images)]
            if part.frame_shape != env_part.frame_shape:
                frames = images.resize_images(frames, part.frame_shape[:2])
            fields.append(frames)
        return parts.pack_fields(task, fields)

    def convert_actions(self, actions: np.ndarray) -> np.ndarray:
        """Returns a policy's actions as the simulator takes them, (batch,) or (batch, columns).

        Args:
            actions: Actions in the policy's stored form, (batch,) or (batch, columns).
        """
        actions = np.clip(self._action.convert_to_env(actions), *self._action_bounds)
        return actions[:, 0].astype(np.int32) if self._task.discrete else actions

    def convert_action_masks(self, masks: np.ndarray) -> np.ndarray:
        """Returns the masks of a policy's discrete actions, (batch, policy_actions).

        Args:
            masks: The masks of the simulator's actions, (batch, simulator_actions).
        """
        return masks[:, self.convert_actions(np.arange(self._task.action_size))]

    def restore_actions(self, actions: np.ndarray) -> np.ndarray:
        """Returns applied actions for the policy's memory, (batch, columns), NaN if unknown to it.

        Args:
            actions: Actions as the simulator takes them, (batch,) or (batch, columns).
        """
        return self._action.convert_to_policy(actions)

    def _check_images(self, normalizer: Normalizer | None) -> None:
        task = self._task
        for i, part in enumerate(task.images):
            env_part, name = self._env_images[i], part.name or "image"
            first_axis = 2 if task.resized else 0
            if part.frame_shape[first_axis:] != env_part.frame_shape[first_axis:]:
                raise errors.InputError(f"The shapes of {name} differ. --image_size resizes both.")
            is_compatible = env_part.dtype in (part.dtype, "bool")
            if (part.dtype, env_part.dtype) == ("float32", "uint8"):  # Unless it was scaled to 1.
                scales = normalizer.observation_scale if normalizer else None
                is_compatible = scales is None or scales[i - len(task.images)] < 0.1
            if not is_compatible:
                raise errors.InputError(
                    f"The pixels of {name} are {part.dtype} in the dataset, and {env_part.dtype} "
                    "on another scale in the environment."
                )

    def _check_labels(self) -> None:
        for name, labels, env_labels in self._vector.columns:
            if labels and (unknown := sorted(set(env_labels) - set(labels))):
                raise errors.InputError(
                    f"Observation {name} can be {specs.format_list(unknown)} in the environment, "
                    f"but its labels are {specs.format_list(labels)}."
                )
        for name, labels, env_labels in self._action.columns:
            if env_labels and not labels:
                raise errors.InputError(
                    f"Action {name} is continuous in the dataset, and discrete in the environment. "
                    "Store it as integers."
                )

    def _check_action_values(self, normalizer: Normalizer) -> None:
        task, action = self._task, self._action
        env_lows, env_highs = (
            bound[action.env_indices] + action.offsets for bound in self._action_bounds
        )
        ranges = zip(normalizer.action_low, normalizer.action_high, strict=True)
        one_hot_ranges = iter(task.one_hot_ranges)
        for i, (name, labels, env_labels) in enumerate(action.columns):
            env_low, env_high = env_lows[i], env_highs[i]
            if labels:
                start, _ = next(one_hot_ranges)
                taken = [
                    label for j, label in enumerate(labels, start) if j not in task.never_taken
                ]
                if env_labels and any(label % 1 for label in taken):
                    raise errors.InputError(f"Action {name} has labels that are not integers.")
                low, high, tolerance, advice = min(taken), max(taken), 0, ""
            else:
                low, high = next(ranges)
                tolerance = _BOUND_TOLERANCE * min(high - low, env_high - env_low)
                advice = (
                    " If the units agree, train with --action_low and --action_high. Otherwise, "
                    "give a factory that wraps the environment in `RescaleAction`."
                )
            if low < env_low - tolerance or high > env_high + tolerance:
                raise errors.InputError(
                    f"Action {name} ranges from {low:g} to {high:g}, but the environment takes "
                    f"{env_low:g} to {env_high:g}.{advice}"
                )


class _ColumnMap:
    """The correspondence between a policy's stored columns and a simulator's.

    Attributes:
        env_indices: The simulator's column for each of the policy's.
        columns: For each of the policy's columns, its name, its numeric labels and the simulator's.
        offsets: The value of each column's index 0 in the simulator, whose labels are consecutive.
    """

    def __init__(self, policy_parts: parts.Parts, env_parts: parts.Parts) -> None:
        env_columns = [part for part in env_parts for _ in range(part.size)]
        matches = _match_names(policy_parts, env_parts)
        by_name = [env_columns.index(part) + i for part in matches for i in range(part.size)]
        self.env_indices = by_name if matches else list(range(len(env_columns)))
        labels = [_get_numeric_labels(part) for part in policy_parts for _ in range(part.size)]
        if len(labels) != len(self.env_indices):
            raise errors.InputError(f"They have {len(labels)} and {len(env_columns)} columns.")
        env_labels = [env_columns[i].labels for i in self.env_indices]
        self.columns = list(
            zip(specs.get_column_names(policy_parts), labels, env_labels, strict=True)
        )
        self.offsets = np.array([values[0] if values else 0 for values in env_labels], np.float32)
        self._labels = {
            i: np.array(values, np.float32) for i, values in enumerate(labels) if values
        }

    def convert_to_policy(self, rows: np.ndarray) -> np.ndarray:
        """Returns the policy's columns, (batch, columns), in which an unknown label is NaN.

        Args:
            rows: The simulator's columns, (batch, ...).
        """
        rows = (parts.flatten_rows(rows)[:, self.env_indices] + self.offsets).astype(np.float32)
        for i, labels in self._labels.items():
            is_label = rows[:, i, None] == labels
            rows[:, i] = np.where(is_label.any(axis=1), is_label.argmax(axis=1), np.nan)
        return rows

    def convert_to_env(self, rows: np.ndarray) -> np.ndarray:
        """Returns the simulator's columns, (batch, columns).

        Args:
            rows: The policy's columns, (batch, ...), which must cover the simulator's.
        """
        rows = parts.flatten_rows(rows).astype(np.float32)
        for i, labels in self._labels.items():
            rows[:, i] = labels[rows[:, i].astype(int)]
        return (rows - self.offsets)[:, np.argsort(self.env_indices)]


def _normalize_name(part: specs.Part) -> str:
    return _NAME_PREFIX_PATTERN.sub("", part.name.casefold())


def _match_names(policy_parts: parts.Parts, env_parts: parts.Parts) -> parts.Parts:
    """Returns the simulator's part for each of the policy's, or () to match them by position."""
    sides = policy_parts, env_parts
    if not all(side and side[0].name for side in sides):
        return ()
    if len({_normalize_name(side[0]).isdigit() for side in sides}) > 1:  # Only one is a tuple.
        return ()
    by_name = {_normalize_name(part): part for part in env_parts} | {p.name: p for p in env_parts}
    matches = []
    for part in policy_parts:
        match = by_name.get(part.name) or by_name.get(_normalize_name(part))
        if match is None:
            raise errors.InputError(f"The environment has no part named {part.name!r}.")
        is_transposed = min(len(part.shape), len(match.shape)) > 1 and part.shape != match.shape
        if part.kind != "picture" and (part.size != match.size or is_transposed):
            raise errors.InputError(f"The shapes of {part.name} differ.")
        matches.append(match)
    return tuple(matches)


def _get_numeric_labels(part: specs.Part) -> tuple[Any, ...]:
    labels = tuple(_BINARY_LABELS.get(str(label).casefold(), label) for label in part.labels)
    if any(isinstance(label, str) for label in labels):
        raise errors.InputError(
            f"{part.name or 'A column'} has the labels {specs.format_list(part.labels)}, but an "
            "environment has only numbers. Store the numbers that they represent."
        )
    return labels
