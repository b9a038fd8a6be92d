"""Self-normalized importance sampling and its doubly robust form, for short episodes.

Both weight each decision separately (Thomas and Brunskill, 2016).
"""

import functools
from typing import ClassVar, override

import numpy as np

from rem_tsrl.deployment.policy import Policy
from rem_tsrl.dynamics import ValidationReport
from rem_tsrl.ope.controllers import Controller
from rem_tsrl.ope.discrete import base, behavior, linear_q
from rem_tsrl.ope.discrete.dataset import DiscreteDataset, TrainingRows

_LENGTH_QUANTILE = 0.9
_MIN_RANDOM_MATCHES = 10  # Episodes in which a random policy would take every logged action.
_MIN_EFFECTIVE_EPISODES = 30
_MAX_PROPENSITY_ERROR = 0.25
_SIGNIFICANCE = 3.0  # In standard errors.


@functools.lru_cache(maxsize=1)
def _fit_control_variates(dataset: DiscreteDataset) -> dict[int, linear_q.LinearQ]:
    """Returns, for each evaluated fold, the regressions of the other folds."""
    basis = linear_q.create_basis(dataset, seed=0)
    return {
        fold: linear_q.LinearQ(dataset, basis, dataset.fold != fold)
        for fold in dataset.evaluation_folds
    }


class ImportanceSamplingEstimator(base.DiscreteEstimator):
    """Weights logged rewards by the inverse probability that the policy's actions were taken."""

    name = "importance_sampling"
    margin_scale = 0.25
    has_control_variate: ClassVar[bool] = False

    @functools.cached_property
    def propensities(self) -> np.ndarray:
        """The logged or cross-fitted probability of each logged action, (rows,)."""
        dataset, steps = self.dataset, self.dataset.transitions
        if dataset.has_propensities:
            return steps.propensity.astype(float)
        predicted = behavior.predict_behavior(dataset)[np.arange(dataset.row_count), steps.action]
        return predicted.astype(float).clip(dataset.thresholds.min_action_probability)

    @override
    def _check_dataset(self) -> ValidationReport:
        dataset, actions = self.dataset, self.dataset.transitions.action
        length = np.quantile(dataset.windows.length, _LENGTH_QUANTILE, method="higher")
        matches = len(dataset.evaluation_windows) * float(len(np.unique(actions))) ** -int(length)
        if matches < _MIN_RANDOM_MATCHES:
            return ValidationReport(
                False, f"too few episodes of {length} steps would match another policy throughout"
            )
        if dataset.training_rows == TrainingRows.ALL:
            return ValidationReport(
                False, "the policy was trained on every row, and may have memorized their rewards"
            )
        if dataset.has_propensities:
            # In expectation, the inverse propensities of one action sum to at most the row count.
            sums, squares = (np.bincount(actions, self.propensities**-power) for power in (1, 2))
            error = float(np.max(sums - _SIGNIFICANCE * squares**0.5) / dataset.row_count - 1)
            subject = "logged propensities"
        else:
            error = behavior.measure_miscalibration(behavior.predict_behavior(dataset), actions)
            subject = "cross-fitted propensities"
        reason = f"the {subject} miss the actions' frequencies by {max(error, 0):.0%} beyond chance"
        return ValidationReport(
            error <= _MAX_PROPENSITY_ERROR,
            f"{reason}, and the limit is {_MAX_PROPENSITY_ERROR:.0%}",
        )

    @override
    def _evaluate_policy(self, policy: Policy | Controller) -> base.Evaluation:
        choices = base.compute_choices(policy, self.dataset)
        dataset, steps, windows = self.dataset, self.dataset.transitions, self.dataset.windows
        indices = dataset.evaluation_windows
        offsets = np.arange(windows.length[indices].max())
        is_step = offsets < windows.length[indices, None]
        rows = np.where(is_step, windows.first_row[indices, None] + offsets, 0)
        ratios = np.where(is_step, ((choices.action == steps.action) / self.propensities)[rows], 1)
        with np.errstate(divide="ignore"):
            weights = np.exp(np.log(ratios).cumsum(axis=1).clip(max=50))
        weights = np.hstack([np.ones((len(indices), 1)), weights])  # Before and after each step.
        resample_weights = dataset.resample_weights[:, indices].astype(float)
        totals = (resample_weights @ weights).clip(1e-12)
        final = weights[:, -1]
        effective_count = final.sum() ** 2 / max(final @ final, 1e-12)
        standard_error = final.std() / len(final) ** 0.5
        missing_mass = max(1 - final.mean() - standard_error, 0.0)

        def sum_weighted(before: np.ndarray, after: np.ndarray, discount: float) -> np.ndarray:
            """Sums two terms of each step, weighted as before and after its action."""
            means = resample_weights @ (weights[:, :-1] * is_step * before) / totals[:, :-1]
            means += resample_weights @ (weights[:, 1:] * is_step * after) / totals[:, 1:]
            return means @ discount**offsets

        needs_model = self.has_control_variate or not dataset.has_propensities
        models = _fit_control_variates(dataset) if needs_model else {}
        operators = {
            key: model.create_operator(choices.next_action) for key, model in models.items()
        }

        def sample_return(signal: np.ndarray, discount: float) -> base.ReturnSamples:
            values, q_values = np.zeros((2, dataset.row_count))
            returns = dataset.compute_returns(signal, discount)
            for fold, model in models.items():
                q_weights = model.solve_q(operators[fold], signal, discount).weights[:1]
                mask = dataset.fold == fold
                for array, actions in (values, choices.action), (q_values, steps.action):
                    predicted = model.predict(q_weights, steps.state[mask], actions[mask])[:, 0]
                    array[mask] = np.nan_to_num(predicted).clip(returns.min(), returns.max())
            plain = sum_weighted(np.zeros(()), signal[rows], discount)
            robust = sum_weighted(values[rows], (signal - q_values)[rows], discount)
            samples = robust if self.has_control_variate else plain
            # The two differ if fitted propensities fail to balance the states' values.
            bias = 0.0 if dataset.has_propensities else abs(samples[0] - robust[0])
            # No episode shows the missing mass, or an outcome rarer than one effective episode.
            initial_returns = returns[windows.first_row[windows.is_complete]]
            half_range = np.ptp(np.quantile(initial_returns, [0.01, 0.99])) / 2
            bias += missing_mass * half_range + np.ptp(initial_returns) / 2 / max(
                effective_count, 1
            )
            return base.ReturnSamples(samples[None], bias)

        objection = ""
        if abs(final.mean() - 1) - _SIGNIFICANCE * standard_error > _MAX_PROPENSITY_ERROR:
            objection = f"its importance weights average {final.mean():.2g}, and not 1"
        elif effective_count < _MIN_EFFECTIVE_EPISODES:
            objection = f"its effective sample size is only {effective_count:.0f} episodes"
        unlogged_fraction = max(1 - final.mean() - _SIGNIFICANCE * standard_error, 0.0)
        return base.Evaluation(sample_return, unlogged_fraction * bool(objection), objection)


class DoublyRobustEstimator(ImportanceSamplingEstimator):
    """Predicts returns with a cross-fitted Q-function, and importance-weights its errors.

    It is consistent if either the propensities or the Q-function are right (Dudík et al., 2011).
    """

    name = "doubly_robust"
    has_control_variate = True
