"""Cross-validated regressions of state changes, rewards and actions on any subset of features."""

import itertools
from typing import Any, NamedTuple

import numpy as np
import scipy.special

from rem_tsrl import specs
from rem_tsrl.dynamics import transitions as sequences
from rem_tsrl.dynamics.ridge import filter_signal, solve_ridge, standardize_columns
from rem_tsrl.dynamics.transitions import Transitions

NEGLIGIBLE_ERROR = 1e-4  # As a fraction of a target's variance.
MAX_ROWS = 20_000
_MAX_FACTORS = 800  # In all products of one type.
_FOLD_COUNT, _BLOCKS_PER_FOLD = 3, 5
_PENALTY = 1e-6
_RANDOM_FEATURE_COUNT, _RANDOM_FEATURE_PENALTY = 512, 1e-4
_ELIMINATION_GROUP_SIZE = 8
_SMALL_EFFECT_RATIO, _LARGE_EFFECT_RATIO = 1.03, 1.1  # Of held-out errors without and with a cause.
_SIGNIFICANCE_LEVEL = 1e-4
_TREND_TIME_CONSTANTS, _MAX_TREND_ENTRIES = 3.0 ** np.arange(6), 64


class _FoldFit(NamedTuple):
    """A ridge regression that holds one fold out. Removing features needs no new factorization."""

    features: np.ndarray  # The indices of the features that it began with.
    held_out_gram: np.ndarray
    inverse: np.ndarray  # Of the regularized training Gram matrix. Removed features have zeros.
    coefficients: np.ndarray
    gradient: np.ndarray  # Half the gradient of the held-out squared errors in the coefficients.
    squared_errors: np.ndarray

    def remove_features(self, mask: np.ndarray, *, is_trial: bool = False) -> "_FoldFit":
        """Returns the fit without some features. A trial skips the costly update of `inverse`."""
        is_removed = mask[self.features]
        columns, removed = self.inverse[:, is_removed], self.coefficients[is_removed]
        projection = solve_ridge(columns[is_removed], columns.T, 0).T
        change, gradient_change = -projection @ removed, self.held_out_gram @ -projection @ removed
        error_change = np.sum(change * (2 * self.gradient + gradient_change), axis=0)
        return self._replace(
            inverse=self.inverse if is_trial else self.inverse - projection @ columns.T,
            coefficients=self.coefficients + change,
            gradient=self.gradient + gradient_change,
            squared_errors=self.squared_errors + error_change,
        )


class FeatureRegressions:
    """Gram matrices of lagged states and actions, and of their absolute values and products.

    The targets are the change of each state entry, the reward, and each entry of the action.

    Attributes:
        sources: Which state entries each feature is computed from, and in the last column whether
            from an action, (features, state_size + 1).
        lag: The largest lag among each feature's factors, (features,).
        state_lag: The same among its state factors, (features,).
        uses_current_action: Whether a factor is the current action, (features,).
        is_linear: Whether a feature is a plain input, (features,).
        action_targets: The indices of the action among the targets.
    """

    def __init__(self, transitions: Transitions, task: specs.Task) -> None:
        rows = np.flatnonzero(transitions.age >= task.history - 1)
        rows = rows[sequences.space_rows_evenly(len(rows), MAX_ROWS)]
        self._episode_indices = np.cumsum(transitions.age == 0)[rows]
        self._state_size, self._features = task.state_size, self._expand(transitions, task, rows)
        change = transitions.next_state - transitions.state
        self._append_trends(change * transitions.continues[:, None], rows)
        targets = np.column_stack([change, transitions.reward, transitions.action])
        self._targets = standardize_columns(targets)[rows]
        self._targets -= self._targets.mean(axis=0)[None]
        self.action_targets = np.arange(task.state_size + 1, targets.shape[1])
        blocks = np.arange(len(rows)) * _FOLD_COUNT * _BLOCKS_PER_FOLD // len(rows)
        self._folds = [blocks % _FOLD_COUNT == fold for fold in range(_FOLD_COUNT)]
        columns = np.hstack([self._features, self._targets])
        self._fold_grams = [(part := columns[fold]).T @ part for fold in self._folds]
        self._gram, self._penalty = np.sum(self._fold_grams, axis=0), _PENALTY * len(rows)

    def _expand(self, transitions: Transitions, task: specs.Task, rows: np.ndarray) -> np.ndarray:
        """Returns the features of `rows`, and sets the attributes that describe them."""
        size, inputs = task.state_size, np.asarray(sequences.gather_inputs(task, transitions, rows))
        state_count = size * len(sequences.list_state_lags(task))
        past_count = inputs.shape[1] - (task.history - 1)  # Without the history's mask.
        linear = standardize_columns(np.hstack([inputs[:, :past_count], transitions.action[rows]]))
        indices = np.arange(linear.shape[1])
        source = np.where(indices < state_count, indices % size, size)
        lag = np.pad(sequences.list_input_lags(task)[:past_count], (0, task.action_size))
        varying = np.flatnonzero(linear.any(axis=0))
        current = varying[lag[varying] == 0]
        past_states = varying[(lag[varying] > 0) & (varying < state_count)]
        terms: list[Any] = [[i] for i in [*varying, *current]] + [[i, i] for i in current]
        for products, factor_count in [
            (itertools.combinations(current, 2), 2),
            (itertools.product(indices[past_count:], past_states), 2),
            (itertools.combinations_with_replacement(current, 3), 3),
        ]:
            first_products = list(map(list, itertools.islice(products, _MAX_FACTORS)))
            if len(first_products) * factor_count <= _MAX_FACTORS:
                terms += first_products
        self.sources = np.zeros((len(terms), size + 1), bool)
        for row, term in zip(self.sources, terms, strict=True):
            row[source[term]] = True
        self.lag = np.array([lag[term].max() for term in terms], int)
        self.state_lag = np.array(
            [(lag[term] * (source[term] < size)).max() for term in terms], int
        )
        self.uses_current_action = np.array([max(term) >= past_count for term in terms], bool)
        self.is_linear = np.arange(len(terms)) < len(varying)
        nonlinear = [linear[:, term].prod(axis=1) for term in terms[len(varying) + len(current) :]]
        nonlinear_columns = np.column_stack([np.abs(linear[:, current]), *nonlinear])
        return np.hstack([linear[:, varying], standardize_columns(nonlinear_columns)])

    def _append_trends(self, change: np.ndarray, rows: np.ndarray) -> None:
        """Appends the filtered past changes of each entry, which only `find_endogenous` uses."""
        size = self._state_size if self._state_size <= _MAX_TREND_ENTRIES else 0
        past = np.roll(change, 1, axis=0)
        trends = [
            filter_signal(past[:, entry], _TREND_TIME_CONSTANTS)[rows] for entry in range(size)
        ]
        self._features = np.hstack([self._features, *map(standardize_columns, trends)])
        sources = np.eye(size, self._state_size + 1, dtype=bool).repeat(
            len(_TREND_TIME_CONSTANTS), 0
        )
        self._is_trend = np.arange(self._features.shape[1]) >= len(self.sources)
        self.sources = np.vstack([self.sources, sources])
        self.lag, self.state_lag, self.uses_current_action, self.is_linear = (
            np.pad(values, (0, len(sources)))
            for values in (self.lag, self.state_lag, self.uses_current_action, self.is_linear)
        )

    def select_features(self, entries: np.ndarray) -> np.ndarray:
        """Returns a mask, (features,), of those that use only some state entries and actions.

        Args:
            entries: A mask of the allowed state entries, (state_size,).
        """
        return (self.sources[:, :-1] @ ~entries == 0) & ~self._is_trend

    def compute_errors(self, features: np.ndarray) -> np.ndarray:
        """Returns each target's held-out error as a fraction of its variance, (targets,).

        Args:
            features: A mask of the features to regress on, (features,).
        """
        return self._sum_errors(self._fit_folds(features))

    def _fit_folds(self, features: np.ndarray, *, is_reducible: bool = False) -> list[_FoldFit]:
        """Fits the state and reward targets in each fold, and then the action targets."""
        fits = []
        for mask, targets in [
            (features, len(features) + np.arange(self._state_size + 1)),
            (features & ~self.uses_current_action, len(features) + self.action_targets),
        ]:
            used = np.flatnonzero(mask)
            square, cross = np.ix_(used, used), np.ix_(used, targets)
            gram, moments = self._gram[square], self._gram[cross]
            identity = np.eye(len(used), len(used) if is_reducible else 0)
            for held_out in self._fold_grams:
                held_out_gram, held_out_moments = held_out[square], held_out[cross]
                right_side = np.hstack([moments - held_out_moments, identity])
                solution = solve_ridge(gram - held_out_gram, right_side, self._penalty)
                coefficients, inverse = np.split(solution, [len(targets)], axis=1)
                gradient = held_out_gram @ coefficients - held_out_moments
                errors = held_out[targets, targets] + np.sum(
                    coefficients * (gradient - held_out_moments), axis=0
                )
                fits.append(_FoldFit(used, held_out_gram, inverse, coefficients, gradient, errors))
        return fits

    def _sum_errors(self, fits: list[_FoldFit]) -> np.ndarray:
        errors = [fit.squared_errors for fit in fits]
        totals = np.concatenate([sum(errors[:_FOLD_COUNT]), sum(errors[_FOLD_COUNT:])])
        return totals / len(self._targets) + NEGLIGIBLE_ERROR

    def find_endogenous(
        self,
        endogenous: np.ndarray,
        exogenous: np.ndarray,
        set_points: np.ndarray,
        is_plausible: np.ndarray,
        *,
        is_excited: bool,
    ) -> np.ndarray:
        """Follows the effects of the actions from one state entry to the next.

        Args:
            endogenous: The entries that are already known to depend on actions, (state_size,).
            exogenous: The entries that are stated not to, (state_size,).
            set_points: The entries to leave out, as they are proxies for actions, (state_size,).
            is_plausible: The entries for which a small effect counts, (state_size,). A plant's
                state also predicts a little of the weather.
            is_excited: Whether the actions are excited in every direction. Then any significant
                direct effect on those entries counts.

        Returns:
            `endogenous`, and every entry whose change depends on those or on actions.
            Its shape is (state_size,).
        """
        uses_action, size = self.sources[:, -1], self._state_size
        min_ratio = np.where(
            is_plausible & self.lag.any(), _SMALL_EFFECT_RATIO, _LARGE_EFFECT_RATIO
        )

        def find_dependent(features: np.ndarray, causes: np.ndarray, any_size: Any) -> np.ndarray:
            # Weather and a schedule share a daily cycle, which an entry's own trends explain.
            trends = self._is_trend & ~self.sources[:, :-1][:, endogenous | set_points].any(axis=1)
            features = features & self.select_features(~set_points) | trends
            dependent = self._test_significance(features, features & causes)[:size] & ~exogenous
            if (dependent & ~endogenous & np.logical_not(any_size)).any():
                ratios = self.compute_errors(features & ~causes) / self.compute_errors(features)
                dependent &= (ratios[:size] > min_ratio) | any_size
            return dependent

        for causes in (self.uses_current_action, uses_action):
            any_size = is_plausible & is_excited
            endogenous = endogenous | find_dependent(self.is_linear, causes, any_size)
        while True:
            causes = uses_action | self.sources[:, :-1][:, endogenous].any(axis=1)
            dependent = find_dependent(np.ones_like(causes), causes, any_size=False)
            dependent |= find_dependent(self.is_linear, causes, any_size=False)
            if not (dependent & ~endogenous).any():
                return endogenous
            endogenous = endogenous | dependent

    def find_behavior_inputs(self) -> np.ndarray:
        """Returns a mask, (state_size,), of the entries on which the logged actions depend."""
        # Past actions are left out, as they are proxies for the states that caused them.
        used = self.is_linear & ~self.sources[:, -1] & (self.lag == 0)
        tests = (self._test_significance(used, used & entry) for entry in self.sources.T[:-1])
        return np.array([significant[self.action_targets].any() for significant in tests])

    def eliminate_entries(
        self, entries: np.ndarray, required: np.ndarray, tolerances: np.ndarray
    ) -> np.ndarray:
        """Removes state entries by backward elimination.

        Args:
            entries: A mask of the entries to start from, (state_size,).
            required: A mask of the entries that must stay, (state_size,).
            tolerances: The factor by which a removal may raise each target's error, (targets,).

        Returns:
            A mask of the remaining entries, (state_size,).
        """
        removable = np.flatnonzero(entries & ~required)[::-1]
        if not len(removable):
            return entries
        features = self.select_features(entries)
        fits = self._fit_folds(features, is_reducible=True)
        # Most columns of a wide table are irrelevant, so those are tried in groups.
        size = _ELIMINATION_GROUP_SIZE if len(removable) > _ELIMINATION_GROUP_SIZE**2 else 1
        groups = [removable[start : start + size] for start in range(0, len(removable), size)]
        while groups:
            reduced = entries & ~np.isin(np.arange(len(entries)), group := groups.pop(0))
            removed = features & ~self.select_features(reduced)
            trials = [fit.remove_features(removed, is_trial=True) for fit in fits]
            if (self._sum_errors(trials) <= tolerances * self._sum_errors(fits)).all():
                entries, features = reduced, features & ~removed
                fits = [fit.remove_features(removed) for fit in fits]
            elif len(group) > 1:
                groups[:0] = list(group[:, None])
        return entries

    def explain_returns(self, entries: np.ndarray) -> float:
        """Returns the held-out fraction of the returns' variance that some entries explain.

        Args:
            entries: A mask of state entries, (state_size,).
        """
        used = self.select_features(entries) & (self.lag == 0) & ~self.sources[:, -1]
        rewards = self._targets[:, self._state_size]
        residuals = self._cross_validate(self._features[:, used], rewards, self._penalty)
        unexplained, total = (
            np.sum(np.bincount(self._episode_indices, values) ** 2)
            for values in (residuals, rewards)
        )
        return float(1 - unexplained / total) if total else 0.0

    def compute_memoryless_errors(self, entries: np.ndarray) -> np.ndarray:
        """Regresses the actions on random ReLU features of the current state.

        Unlike polynomials, those approximate a neural network's actions without large outliers.

        Args:
            entries: A mask of the state entries to use, (state_size,).

        Returns:
            The held-out errors as fractions of the actions' variance, (action_size,).
        """
        is_current = self.is_linear & (self.lag == 0) & ~self.uses_current_action
        states, rng = (
            self._features[:, is_current & self.select_features(entries)],
            np.random.default_rng(0),
        )
        projections = states @ rng.normal(size=(states.shape[1], _RANDOM_FEATURE_COUNT))
        knots = np.diag(projections[rng.integers(len(states), size=_RANDOM_FEATURE_COUNT)])
        features = standardize_columns(
            np.hstack([states, np.maximum(projections - knots[None], 0)])
        )
        actions, penalty = (
            self._targets[:, self.action_targets],
            _RANDOM_FEATURE_PENALTY * len(states),
        )
        return (
            np.mean(self._cross_validate(features, actions, penalty) ** 2, axis=0)
            + NEGLIGIBLE_ERROR
        )

    def _cross_validate(self, features: np.ndarray, targets: np.ndarray, penalty: float) -> Any:
        """Returns each row's residual under the regression that held its fold out."""
        residuals = targets.copy()
        for fold in self._folds:
            train = features[~fold]
            coefficients = solve_ridge(train.T @ train, train.T @ targets[~fold], penalty)
            residuals[fold] -= features[fold] @ coefficients
        return residuals

    def _test_significance(self, features: np.ndarray, group: np.ndarray) -> np.ndarray:
        """Returns, for each target, whether an F test finds that `group` adds to `features`."""
        row_count, width = len(self._targets), len(features)

        def sum_squared_residuals(mask: np.ndarray) -> np.ndarray:
            cross = self._gram[:width][mask, width:]
            gram = self._gram[:width, :width][np.ix_(mask, mask)]
            explained = np.sum(solve_ridge(gram, cross, self._penalty) * cross, axis=0)
            return np.diag(self._gram)[width:] + row_count * NEGLIGIBLE_ERROR - explained

        group_dof, residual_dof = max(group.sum(), 1), max(row_count - features.sum(), 1)
        gain = sum_squared_residuals(features & ~group) / sum_squared_residuals(features) - 1
        critical_value = scipy.special.fdtri(group_dof, residual_dof, 1 - _SIGNIFICANCE_LEVEL)
        return gain * residual_dof / group_dof > critical_value
