"""System structure: which columns the actions affect, which matter, and how much history does."""

from collections.abc import Callable, Collection
from typing import NamedTuple

import numpy as np

from rem_tsrl import specs
from rem_tsrl.data.normalizer import Normalizer
from rem_tsrl.dynamics import behavior_regression, kernel_regression, set_points
from rem_tsrl.dynamics.feature_regressions import MAX_ROWS, NEGLIGIBLE_ERROR, FeatureRegressions
from rem_tsrl.dynamics.ridge import solve_ridge, standardize_columns
from rem_tsrl.dynamics.transitions import Transitions, list_input_lags

_HISTORIES, _MAX_INPUTS = (2, 4, 8, 16, 32), 1500
_MIN_ROWS_PER_INPUT = 10
_CURVATURE_ERROR = 1e-3  # An error this small may be curvature, which the networks will fit.
# The following are ratios of held-out errors.
_LINEAR_TOLERANCE, _NONLINEAR_TOLERANCE = 1.1, 2.0  # Of a history's error to the best history's.
_RELEVANCE_RATIO = 1.03  # A column is relevant if some error grows this much without it.
_DIRECT_EFFECT_RATIO = 1.5  # Below this, a set point is only a proxy for a noisy sensor.
_CLOSED_LOOP_TOLERANCE = 1.01  # Under feedback, a poor noise model biases the actions' effects.
_MEMORY_RATIO = 4.0  # The behavior policy has a memory if its error is this large without one.


class ColumnHints(NamedTuple):
    """What the user states about the stored observation columns, by index.

    Attributes:
        exogenous: Columns that the actions cannot affect.
        endogenous: Columns that the actions affect.
        in_formulas: Columns that the reward formula or the constraint names.
        has_reward_formula: Whether the reward is a formula of those columns and the actions.
        loops: All feedback loops, or None to detect them.
        is_randomized: Whether the unexplained variation of every action is known to be random.
        in_constraint: Columns that the constraint names.
    """

    exogenous: Collection[int] = ()
    endogenous: Collection[int] = ()
    in_formulas: Collection[int] = ()
    has_reward_formula: bool = False
    loops: Collection[set_points.Loop] | None = None
    is_randomized: bool = True
    in_constraint: Collection[int] = ()


class SystemStructure(NamedTuple):
    """The structure that regressions find in a dataset. Masks are (state_size,).

    Attributes:
        plant_history: The number of steps that predicting the plant and the reward needs.
        state_history: How many of them need the state too. Dead time needs only past actions.
        behavior_history: The number of steps that predicting the logged actions needs.
        behavior_has_memory: Whether the logged actions are predicted far worse without a history.
        endogenous: The entries that the actions are shown to affect.
        possibly_endogenous: Those, and the entries whose feedback could hide such an effect.
        distinct: The entries that are neither constant nor a copy of an earlier one.
        relevant: The entries that the reward, the behavior policy or an endogenous entry needs.
        exogenous_share: The fraction of the returns' variance that the actions cannot affect.
        set_points: The set points that the reward does not track, so a policy may choose them.
        memory_ratio: The held-out error of the actions without a history, over that with one.
        loops: The entries of each set point and of its measurement.
    """

    plant_history: int
    state_history: int
    behavior_history: int
    behavior_has_memory: bool
    endogenous: np.ndarray
    possibly_endogenous: np.ndarray
    distinct: np.ndarray
    relevant: np.ndarray
    exogenous_share: float
    set_points: np.ndarray
    memory_ratio: float = 1.0
    loops: tuple[tuple[int, int], ...] = ()

    @property
    def instruments(self) -> np.ndarray:
        """A mask of all set points. They affect the plant only through the behavior policy."""
        return self.set_points | _mask_loops(self.loops, len(self.set_points))[0]

    @property
    def tracked_set_points(self) -> np.ndarray:
        """A mask of the set points that the reward may depend on."""
        return self.instruments & ~self.set_points

    @property
    def history(self) -> int:
        """The history that suffices for both the plant and the behavior policy."""
        return max(self.plant_history, self.behavior_history)

    def find_unused_columns(self, task: specs.Task) -> set[int]:
        """Returns the stored columns without a relevant entry, or none if that is all of them.

        Args:
            task: The task that the masks refer to.
        """
        used = set(np.array(task.state_columns)[self.relevant].tolist())
        return set(task.state_columns) - used if used else set()


def identify_structure(
    transitions: Transitions, task: specs.Task, normalizer: Normalizer, hints: ColumnHints
) -> SystemStructure:
    """Identifies the system's structure by cross-validated ridge regressions.

    Args:
        transitions: The dataset.
        task: Its task. The history is ignored.
        normalizer: The units of `transitions`.
        hints: What the user states, which overrides the tests.

    Returns:
        The structure.
    """
    exogenous, endogenous, in_formulas = (
        np.isin(task.state_columns, list(columns)) for columns in hints[:3]
    )
    stated_loops = [
        set_points.Loop(*map(task.state_columns.index, loop))
        for loop in hints.loops or ()
        if {*loop} <= {*task.state_columns}
    ]
    distinct = _find_distinct_entries(transitions) | in_formulas
    distinct |= _mask_loops(stated_loops, task.state_size).any(axis=0)
    transitions = transitions._replace(state=transitions.state * distinct[None])
    histories = _list_histories(transitions, task)
    lagged_task = task.replace_history(histories[-1])
    is_excited = behavior_regression.measure_excitation(transitions, lagged_task).is_complete
    # A long history excludes each episode's first steps, which may be all that shows an effect.
    memoryless = FeatureRegressions(transitions, task.replace_history(1))
    lagged = FeatureRegressions(transitions, lagged_task)

    def has_direct_effect(loop: set_points.Loop) -> bool:
        others = distinct & (np.arange(task.state_size) != loop.set_point)
        errors = [lagged.compute_errors(lagged.select_features(x)) for x in (others, distinct)]
        return bool(np.divide(*errors)[loop.measurement] > _DIRECT_EFFECT_RATIO)

    loops, operator_inputs = set_points.find_loops(transitions, lagged_task, normalizer)
    loops = [
        loop
        for loop in (loops if hints.loops is None else [])
        if not (
            endogenous[loop.set_point] or exogenous[loop.measurement] or has_direct_effect(loop)
        )
    ] + stated_loops
    instruments, measurements = _mask_loops(loops, task.state_size)
    exogenous = exogenous | instruments

    # Actions of unknown origin may follow a schedule, which predicts a little of the weather.
    is_plausible = in_formulas | hints.is_randomized

    def propagate_effects(mask: np.ndarray) -> np.ndarray:
        for regressions in (memoryless, lagged):
            mask = regressions.find_endogenous(
                mask, exogenous, instruments, is_plausible, is_excited=is_excited
            )
        return mask

    fed_back = memoryless.find_behavior_inputs() & ~exogenous
    # Good control hides a slow effect on what it controls, such as a room's temperature.
    is_constrained = np.isin(task.state_columns, list(hints.in_constraint))
    is_controlled = (fed_back & in_formulas | is_constrained & ~exogenous) & (
        not hints.is_randomized
    )
    is_controlled &= ~set_points.find_held_entries(transitions)
    endogenous = propagate_effects(endogenous | measurements | is_controlled)
    relevant = endogenous & distinct | in_formulas | instruments
    tolerances = np.r_[
        np.where(endogenous & distinct, _RELEVANCE_RATIO, np.inf),
        np.inf if hints.has_reward_formula else _RELEVANCE_RATIO,
        [_RELEVANCE_RATIO] * task.action_size,
    ]
    for regressions in (memoryless, lagged):
        relevant = regressions.eliminate_entries(distinct, relevant, tolerances)
    errors = lagged.compute_errors(lagged.select_features(relevant)) * np.isfinite(tolerances)
    relevant = kernel_regression.restore_relevant_entries(transitions, distinct, relevant, errors)
    relevant |= operator_inputs  # Their moves are too rare to change a mean error.
    # Only a formula proves that the reward does not track a set point. A regression may miss that.
    adjustable = instruments & ~in_formulas & hints.has_reward_formula
    # Set points show which measurements are under feedback. The others are only fed forward.
    possibly_endogenous = endogenous if loops else propagate_effects(endogenous | fed_back)

    def compare_histories(select: Callable[[int], np.ndarray]) -> tuple[int, np.ndarray]:
        """Returns the plant's shortest history, and the actions' errors with each history."""

        def compute_errors(features: np.ndarray) -> np.ndarray:
            return np.array([lagged.compute_errors(features & select(h)) for h in histories])

        errors, size = compute_errors(lagged.select_features(relevant)), task.state_size
        tolerance, features = _LINEAR_TOLERANCE, lagged.select_features(relevant & ~instruments)
        if loops and not is_excited:  # A few moves cannot support polynomials.
            tolerance, features = _CLOSED_LOOP_TOLERANCE, features & lagged.is_linear
        if loops:
            errors[:, :size] = compute_errors(features)[:, :size]
        errors[:, : size + 1] += _CURVATURE_ERROR
        ratios = errors / errors.min(axis=0, keepdims=True)
        state_ratios = ratios[:, np.flatnonzero(relevant & possibly_endogenous)]
        # Rewards and discrete actions are far from linear, so any further input helps a little.
        reward_index = _find_first_within(ratios[:, [size]], _NONLINEAR_TOLERANCE)
        index = max(_find_first_within(state_ratios, tolerance), reward_index)
        return histories[index], errors[:, lagged.action_targets]

    plant_history, action_errors = compare_histories(lambda history: lagged.lag < history)
    state_history, _ = compare_histories(
        lambda history: (lagged.lag < plant_history) & (lagged.state_lag < history)
    )
    action_ratios = action_errors / action_errors.min(axis=0, keepdims=True)
    memory_ratios = action_ratios[0]
    if memory_ratios.max() > _MEMORY_RATIO:  # Past actions also help with a nonlinear policy.
        nonlinear_ratios = lagged.compute_memoryless_errors(relevant) / action_errors.min(axis=0)
        memory_ratios = np.minimum(memory_ratios, nonlinear_ratios)
    tolerance = _NONLINEAR_TOLERANCE if task.discrete else _LINEAR_TOLERANCE
    # A loop's controller may have an integrator, which noise can hide.
    behavior_index = max(_find_first_within(action_ratios, tolerance), bool(loops))
    exogenous_share = memoryless.explain_returns(relevant & ~endogenous)
    return SystemStructure(
        plant_history=plant_history,
        state_history=state_history,
        behavior_history=histories[min(behavior_index, len(histories) - 1)],
        behavior_has_memory=bool(memory_ratios.max() > _MEMORY_RATIO),
        endogenous=endogenous,
        possibly_endogenous=possibly_endogenous,
        distinct=distinct,
        relevant=relevant,
        exogenous_share=max(exogenous_share, _explain_returns_by_starts(transitions)),
        set_points=adjustable,
        memory_ratio=float(memory_ratios.max()),
        loops=tuple(loops),
    )


def _mask_loops(loops: Collection[tuple[int, int]], state_size: int) -> np.ndarray:
    """Returns the masks of the set points and of their measurements, (2, state_size)."""
    entries = np.reshape(list(loops), (len(loops), 2))
    return np.stack([np.isin(np.arange(state_size), column) for column in entries.T])


def _list_histories(transitions: Transitions, task: specs.Task) -> list[int]:
    """Lists the histories of at most half the episode that contains a typical step."""
    lengths = transitions.age[~transitions.continues] + 1
    max_history = np.sum(lengths**2) / lengths.sum() / 2
    histories = [history for history in _HISTORIES if history <= max_history]
    input_counts = {h: len(list_input_lags(task.replace_history(h))) for h in histories}
    max_inputs = min(_MAX_INPUTS, transitions.row_count / _MIN_ROWS_PER_INPUT)
    return [1, *(history for history in histories if input_counts[history] <= max_inputs)]


def _find_first_within(ratios: np.ndarray, tolerance: float) -> int:
    """Returns the first row whose ratios are all within `tolerance`, or else the best row."""
    worst = ratios.max(axis=1, initial=0)
    return int(np.argmax(worst <= max(tolerance, worst.min())))


def _find_distinct_entries(transitions: Transitions) -> np.ndarray:
    """Excludes constants, and entries whose levels and changes both correlate with another's."""
    state = transitions.state
    levels, changes = (
        (columns.T @ columns / len(columns)) ** 2
        for columns in map(standardize_columns, (state, transitions.next_state - state))
    )
    is_copy = (levels > 1 - NEGLIGIBLE_ERROR) & ((changes > 0.99) | (np.diag(changes) == 0)[None])
    return (np.ptp(state, axis=0) > 0) & ~np.triu(is_copy, 1).any(axis=0)


def _explain_returns_by_starts(transitions: Transitions) -> float:
    """Returns the leave-one-out fraction of the returns' variance that initial states explain."""
    rows = np.flatnonzero(transitions.age == 0)[:MAX_ROWS]
    starts = standardize_columns(transitions.state[rows])
    returns = standardize_columns(transitions.quality[rows, None])
    design = np.hstack([starts, standardize_columns(np.abs(starts)), np.ones_like(returns)])
    projection = solve_ridge(design.T @ design, design.T, 1.0)
    leverage = np.sum(design * projection.T, axis=1)
    residuals = (returns - design @ (projection @ returns))[:, 0] / (1 - leverage)
    return float(1 - np.mean(residuals**2))
