"""A user's reward formula and constraint, evaluated on the steps of model rollouts.

A step is a state, an encoded action and the next state side by side. Rollouts record only the
`entries` of it that the formulas use.
"""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from rem_tsrl import errors, specs
from rem_tsrl.data import columns, formulas, parts
from rem_tsrl.data.dataset import Dataset
from rem_tsrl.data.normalizer import Normalizer
from rem_tsrl.dynamics.set_points import Loop
from rem_tsrl.dynamics.structure import ColumnHints
from rem_tsrl.dynamics.transitions import Transitions

_ONE_HOT_STEP = 1.5
_SIGNIFICANT_DIGITS = 6  # Normalization blurs further digits, and a formula may test equality.
# The step of the central differences, in standard deviations. A limit acts from that far away.
_REWARD_STEP, _CONSTRAINT_STEP = 0.1, 0.25


class Specification(NamedTuple):
    """What a user states about a plant, beyond its data.

    Attributes:
        reward: The SQL formula of the reward, if any.
        constraint: The SQL condition that should hold at every step (`--keep`), if any.
        exogenous: The names of columns that the actions cannot affect.
        endogenous: The names of columns that the actions affect.
        randomized: The names of the action columns whose unexplained variation was random, or
            ("all",). In an RL format that is so by definition, as the observations are all that the
            behavior policy saw. A table promises nothing.
        set_points: Entries "SETPOINT=MEASUREMENT", or ("none",). If empty, they are detected.
    """

    reward: str = ""
    constraint: str = ""
    exogenous: tuple[str, ...] = ()
    endogenous: tuple[str, ...] = ()
    randomized: tuple[str, ...] = ("all",)
    set_points: tuple[str, ...] = ()

    @classmethod
    def create(cls, dataset: Dataset, options: Any) -> "Specification":
        """Returns what a dataset's formulas and a run's options state.

        Args:
            dataset: The dataset.
            options: The `RunOptions`.
        """
        randomized = options.randomized if dataset.is_table else ("all",)
        columns = options.exogenous, options.endogenous, randomized, options.setpoints
        return cls(dataset.reward, dataset.keep, *columns)

    def find_randomized_actions(self, task: specs.Task) -> set[int]:
        """Returns the indices of the `randomized` action columns.

        Args:
            task: The task.
        """
        names = specs.get_column_names(task.actions)
        if self.randomized == ("all",):
            return set(range(len(names)))
        return {specs.find_column_index(name, names) for name in self.randomized}

    def get_reward_formula(self, task: specs.Task) -> str:
        """Returns the reward formula, or "" unless it uses only observations and actions.

        Args:
            task: The task.
        """
        try:
            return self.reward if _find_used_names(self.reward, task) else ""
        except errors.InputError:
            return ""

    def resolve_columns(self, task: specs.Task) -> ColumnHints:
        """Returns the indices of the columns that the specification names.

        Args:
            task: The task.
        """
        reward, names = self.get_reward_formula(task), specs.get_column_names(task.vectors)
        used = _find_used_names(reward, task) + _find_used_names(self.constraint, task)
        exogenous = {specs.find_column_index(name, names) for name in self.exogenous}
        endogenous = {specs.find_column_index(name, names) for name in self.endogenous}
        if conflicts := exogenous & endogenous:
            name = names[min(conflicts)]
            raise errors.InputError(f"{name} cannot be both exogenous and endogenous.")
        in_formulas = {index for index, name in enumerate(names) if name in used}
        loops = self._resolve_loops(task) if self.set_points else None
        for set_point, measurement in loops or ():
            if set_point in endogenous or measurement in exogenous:
                raise errors.InputError(
                    f"setpoints makes {names[set_point]} exogenous and {names[measurement]} "
                    "endogenous, which contradicts --exogenous or --endogenous."
                )
        is_randomized = len(self.find_randomized_actions(task)) == len(task.action_levels)
        constrained = _find_used_names(self.constraint, task)
        in_constraint = {index for index in in_formulas if names[index] in constrained}
        return ColumnHints(
            exogenous, endogenous, in_formulas, bool(reward), loops, is_randomized, in_constraint
        )

    def _resolve_loops(self, task: specs.Task) -> list[Loop]:
        names, loops = specs.get_column_names(task.vectors), []
        for entry in () if self.set_points == ("none",) else self.set_points:
            if len(pair := entry.split("=")) != 2:
                raise errors.InputError(
                    f"setpoints takes SETPOINT=MEASUREMENT or none, not {entry!r}."
                )
            loops.append(Loop(*(specs.find_column_index(name.strip(), names) for name in pair)))
        set_points = [loop.set_point for loop in loops]
        for loop in loops:
            if set_points.count(loop.set_point) > 1 or loop.measurement in set_points:
                name = names[loop.measurement if loop.measurement in set_points else loop.set_point]
                raise errors.InputError(f"setpoints names the set point {name} twice.")
            if labeled := [names[index] for index in loop if task.observation_levels[index]]:
                raise errors.InputError(f"setpoints names {labeled[0]}, which is not numeric.")
        return loops


class _Variable(NamedTuple):
    name: str
    is_next: bool  # Whether it belongs to the next state.
    entries: list[int]  # Its indices in a whole step. A one-hot variable has several.
    decode: Callable[[np.ndarray], np.ndarray]
    min_step: float  # The smallest change of an entry that changes its value.


class StepFormulas:
    """The reward and the constraint as functions of normalized steps.

    Attributes:
        entries: The indices of the step's entries that the formulas use. Empty if there are none.
        logged_violations: 1 at each logged transition that violates the constraint, (rows,).
    """

    def __init__(
        self,
        specification: Specification,
        transitions: Transitions,
        task: specs.Task,
        normalizer: Normalizer,
    ) -> None:
        self._reward = specification.get_reward_formula(task)
        self._constraint = specification.constraint
        names = _list_folded_names(self._reward) | _list_folded_names(self._constraint)
        steps = np.hstack([transitions.state, transitions.action, transitions.next_state])
        self._variables = list(_find_variables(steps, task, normalizer, names))
        self.entries = tuple(entry for variable in self._variables for entry in variable.entries)
        steps = steps[:, list(self.entries)]
        self._stds = steps.std(axis=0)
        self.logged_violations = self.compute_violations(steps).astype(np.float32)

    def compute_rewards(self, steps: np.ndarray, fallback: Any) -> np.ndarray:
        """Returns the reward of each step, (...,).

        Args:
            steps: The `entries` of each step, (..., entries).
            fallback: The rewards to use where there is no formula or it gives no value, (...,).
        """
        missing = np.full(steps.shape[:-1], np.nan)
        rewards = self._evaluate(self._reward, steps) if self._reward else missing
        return np.where(np.isnan(rewards), fallback, rewards)

    def compute_violations(self, steps: np.ndarray) -> np.ndarray:
        """Returns 1 where the constraint does not hold and 0 elsewhere, (...,).

        Args:
            steps: The `entries` of each step, (..., entries).
        """
        if not self._constraint:
            return np.zeros(steps.shape[:-1])
        return 1.0 * (self._evaluate(self._constraint, steps) != 1)

    def evaluate_with_gradients(self, steps: jax.Array, fallback: jax.Array) -> tuple[Any, Any]:
        """Evaluates both formulas inside a compiled program.

        SQL has no gradients, so the host computes central differences. Those also sense a limit
        before it is reached.

        Args:
            steps: The `entries` of each step, (..., entries).
            fallback: The model's rewards, (...,).

        Returns:
            The differentiable rewards and violations, each with the shape of `fallback`.
        """
        constant = jax.lax.stop_gradient(steps)
        shapes = [
            jax.ShapeDtypeStruct((2, *array.shape), jnp.float32) for array in (fallback, steps)
        ]
        values, gradients = jax.pure_callback(
            self._linearize, shapes, constant, vmap_method="sequential"
        )
        rewards, violations = values + jnp.sum(gradients * (steps - constant)[None], axis=-1)
        return jnp.where(jnp.isnan(values[0]), fallback, rewards), violations

    def _linearize(self, steps: Any) -> list[np.ndarray]:
        """Returns the values and the gradients, each stacked for the reward and the constraint."""
        min_steps = [variable.min_step for variable in self._variables for _ in variable.entries]
        leading_axes, values, gradients = (None,) * (steps.ndim - 1), [], []
        for function, relative_step in [
            (lambda points: self.compute_rewards(points, np.nan), _REWARD_STEP),
            (self.compute_violations, _CONSTRAINT_STEP),
        ]:
            sizes = np.maximum(relative_step * self._stds, min_steps) + 1e-6
            offsets = np.vstack([0 * sizes, np.diag(sizes), -np.diag(sizes)]).astype(np.float32)
            outputs = function(np.asarray(steps)[..., None, :] + offsets[leading_axes])
            forward, backward = np.split(outputs[..., 1:], 2, axis=-1)
            values.append(outputs[..., 0])
            gradients.append(np.nan_to_num(forward - backward) / (2 * sizes)[leading_axes])
        return [np.stack(values, dtype=np.float32), np.stack(gradients, dtype=np.float32)]

    def _evaluate(self, sql: str, steps: np.ndarray) -> np.ndarray:
        boundaries = np.cumsum([len(variable.entries) for variable in self._variables])[:-1]
        blocks = np.split(steps.reshape(-1, len(self.entries)), boundaries, axis=1)
        names, current, following = _list_folded_names(sql), dict[str, Any](), dict[str, Any]()
        for variable, block in zip(self._variables, blocks, strict=True):
            if _fold_name(variable.name, variable.is_next) in names:
                (following if variable.is_next else current)[variable.name] = variable.decode(block)
        return formulas.evaluate_formula(sql, current, following).reshape(steps.shape[:-1])


def _find_used_names(sql: str, task: specs.Task) -> list[str]:
    names = [part.name for part in (*task.vectors, *task.actions)]
    return formulas.find_used_columns(sql, names) if sql else []


def _list_folded_names(sql: str) -> set[str]:
    return {name.casefold() for name in formulas.list_identifiers(sql)} if sql else set()


def _fold_name(name: str, is_next: bool) -> str:
    return (formulas.NEXT + name if is_next else name).casefold()


def _find_variables(
    steps: np.ndarray, task: specs.Task, normalizer: Normalizer, names: set[str]
) -> Iterator[_Variable]:
    """Yields the current and next columns whose case-folded names are among `names`."""
    observed = columns.list_observation_columns(task, normalizer)
    for column in observed + columns.list_action_columns(task, normalizer):
        for is_next in (False, True) if column.entries[0] < task.state_size else (False,):
            if _fold_name(column.name, is_next) in names:
                offset = is_next * (task.state_size + task.action_size)
                entries = [entry + offset for entry in column.entries]
                decode, min_step = _create_decoder(column, steps[:, entries[0]])
                yield _Variable(column.name, is_next, entries, decode, min_step)


def _create_decoder(column: columns.Column, logged: np.ndarray) -> tuple[Any, float]:
    """Returns a function from entries to values in the data's units, and its `min_step`."""
    if column.part.labels:
        return lambda block: np.asarray(column.part.labels)[block.argmax(axis=1)], _ONE_HOT_STEP
    magnitude, levels = abs(column.mean) + column.unit * np.abs(logged).max(), np.unique(logged)
    decimals = _SIGNIFICANT_DIGITS - int(np.ceil(np.log10(magnitude or 1)))

    def denormalize(values: np.ndarray) -> np.ndarray:
        return (column.mean + column.unit * values.astype(float)).round(decimals)

    if len(levels) > parts.MAX_DISCRETE_LEVELS or column.part.kind == "continuous":
        return lambda block: denormalize(block[:, 0]), 0
    # A status or a mode takes one of its levels, whatever a regression predicts.
    values, midpoints = denormalize(levels), (levels[1:] + levels[:-1]) / 2
    min_step = np.diff(levels).min(initial=1)
    return lambda block: values[np.searchsorted(midpoints, block[:, 0])], min_step
