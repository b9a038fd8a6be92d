"""Off-policy evaluation in a count-based model."""

import functools
from typing import Any, NamedTuple, override

import numpy as np
import scipy.sparse

from rem_tsrl.deployment.policy import Policy
from rem_tsrl.dynamics import ValidationReport
from rem_tsrl.ope.controllers import Controller
from rem_tsrl.ope.discrete import base
from rem_tsrl.ope.discrete.count_model import CountModel, compute_value_bounds
from rem_tsrl.ope.discrete.dataset import FOLD_COUNT, TrainingRows

_MAX_UNSEEN_FRACTION = 0.05  # Of the rows, whose state occurs in no other fold.
_MAX_HISTORY_SHARE = 0.05  # Of the variance of an outcome, that the previous step explains.
_SIGNIFICANCE = 3.0  # In standard errors.
_MAX_MEMORY_EFFECT = 0.01  # The fraction of a policy's actions that its state does not determine.


class _Solution(NamedTuple):
    """A policy's visits and values in the model. The first two arrays are (blocks, states)."""

    occupancy: np.ndarray  # The discounted number of visits of each state.
    next_values: np.ndarray  # Each state's value one step after the block's start.
    initial_values: np.ndarray  # Each state's value at the first step, (states,).
    unlogged_error: float  # The largest effect of the pairs without a row.


class TabularEstimator(base.DiscreteEstimator):
    """Solves the count-based model exactly, and corrects it with the held-out rows.

    A policy that was trained on some rows looks too good in their model. So a rare pair's outcomes
    are shrunk toward its state's, and its first-order effect is taken from held-out rows alone.
    """

    name = "tabular"
    margin_scale = 0.25  # The counts assume no functional form.

    @functools.cached_property
    def model(self) -> CountModel:
        """The model of all rows."""
        return CountModel(self.dataset, np.ones(self.dataset.row_count, bool))

    @override
    def _check_dataset(self) -> ValidationReport:
        dataset, states = self.dataset, self.dataset.transitions.state
        is_visited = np.zeros((len(dataset.observations), FOLD_COUNT), bool)
        is_visited[states, dataset.fold] = True
        unseen_fraction = np.mean(is_visited.sum(axis=1)[states] == 1)
        reason = f"{unseen_fraction:.1%} of held-out steps are in states that no other episode has"
        if unseen_fraction > _MAX_UNSEEN_FRACTION or not dataset.is_markov.any():
            return ValidationReport(False, f"{reason}, and the limit is {_MAX_UNSEEN_FRACTION:.0%}")
        if (share := self._measure_history_share()) > _MAX_HISTORY_SHARE:
            return ValidationReport(
                False, f"the previous step explains {share:.0%} of what the state leaves to chance"
            )
        steps = dataset.transitions
        choices = base.Choices(steps.action, steps.action, has_memory=False)
        estimate = self._evaluate_choices(choices).sample_return(steps.reward, self.gamma)
        if objection := self._check_behavior_value(estimate):
            return ValidationReport(False, objection)
        return ValidationReport(True, f"{reason}, and the previous step adds nothing to the state")

    def _measure_history_share(self) -> float:
        """Returns a lower bound on the correlation of residuals that share the previous pair."""
        dataset, model, steps = self.dataset, self.model, self.dataset.transitions
        is_later = dataset.age[model.rows] > 0
        previous = model.rows[is_later] - 1
        contexts = np.c_[model.pairs[is_later], steps.state[previous], steps.action[previous]]
        groups = np.unique(contexts, axis=0, return_inverse=True)[1].ravel()
        sizes, share = np.bincount(groups), 0.0
        random_values = np.random.default_rng(0).normal(size=model.shape[0])
        for targets in (
            steps.reward[model.rows].astype(float),
            model.compute_targets(np.zeros(dataset.row_count), random_values),
        ):
            residuals = (targets - model.average_rows(targets)[model.pairs])[is_later]
            sums, squares = (np.bincount(groups, x)[sizes > 1] for x in (residuals, residuals**2))
            counts = sizes[sizes > 1]
            if squares.sum() > 1e-9 * np.sum(targets**2):
                covariance = np.sum((sums**2 - squares) / (counts - 1))
                error = np.sqrt(np.sum(2 * squares**2 / (counts * (counts - 1))))
                share = max(share, (covariance - _SIGNIFICANCE * error) / squares.sum())
        return share

    @override
    def _evaluate_policy(self, policy: Policy | Controller) -> base.Evaluation:
        return self._evaluate_choices(base.compute_choices(policy, self.dataset))

    def _evaluate_choices(self, choices: base.Choices) -> base.Evaluation:
        dataset, model, steps = self.dataset, self.model, self.dataset.transitions
        frequencies = np.zeros(model.shape)
        np.add.at(frequencies, (steps.state, choices.action), 1)
        memory_effect = 1 - frequencies.max(axis=1).sum() / dataset.row_count
        policy = frequencies / frequencies.sum(axis=1, keepdims=True).clip(1)
        policy[model.counts.reshape(model.shape) == 0] = 0  # What is missing from 1 is unlogged.

        def sample_return(signal: np.ndarray, discount: float) -> base.ReturnSamples:
            solution = self._solve_model(policy, signal, discount)
            return self._apply_held_out_rows(solution, policy, signal, discount)

        visits = self._solve_model(policy, steps.reward, self.gamma).occupancy.sum(axis=0)
        unlogged_fraction = float(visits @ (1 - policy.sum(axis=1)) / visits.sum())
        objection = ""
        if unlogged_fraction > dataset.thresholds.max_out_of_range_fraction:
            objection = f"{unlogged_fraction:.0%} of its actions were never logged in their state"
        if choices.has_memory and memory_effect > _MAX_MEMORY_EFFECT:
            objection = f"its memory changes {memory_effect:.0%} of its actions"
        return base.Evaluation(sample_return, unlogged_fraction, objection)

    def _solve_model(self, policy: np.ndarray, signal: np.ndarray, discount: float) -> _Solution:
        """Solves the model. An unlogged pair ends the episode midway between its value bounds."""
        dataset, model, horizon = self.dataset, self.model, self.dataset.windows.horizon
        shrinkage = np.vecdot(policy, 1 - model.reliability)[:, None]
        mixture = (policy * model.reliability + shrinkage * model.frequencies).ravel()
        pairs = np.flatnonzero(model.counts)
        entries = mixture[pairs], (pairs // model.shape[1], np.arange(len(pairs)))
        selector = scipy.sparse.csr_array(entries, (model.shape[0], len(pairs)))
        matrix, rewards = (
            discount * model.matrix[pairs],
            model.average_rows(signal[model.rows])[pairs],
        )
        unlogged = (1 - policy.sum(axis=1)).clip(0)
        # Only a deterministic system can trap a policy in a loop that the data does not show.
        bounds = (
            model.deterministic_fraction * np.c_[compute_value_bounds(dataset, signal, discount)]
        )
        block_starts, values = base.list_block_starts(horizon), 0 * unlogged
        next_values: list[np.ndarray] = []
        blocks = block_starts.searchsorted(np.arange(horizon), "right") - 1
        for step in reversed(range(horizon)):
            if step == block_starts[blocks[step]]:
                next_values.insert(0, values)
            q_values = rewards + matrix @ values
            bounds[step] += (1 - model.deterministic_fraction) * np.r_[
                q_values.min(), q_values.max()
            ]
            values = selector @ q_values + unlogged * bounds[step].mean()
        starts = dataset.transitions.state[dataset.windows.first_row[dataset.evaluation_windows]]
        visits = np.bincount(starts, minlength=len(values)) / len(starts)
        occupancy, error = np.zeros((len(block_starts), len(values))), 0.0
        propagator = (selector @ matrix).T
        for step, (low, high) in enumerate(bounds):
            occupancy[blocks[step]] += visits
            error += visits @ unlogged * (high - low) / 2
            visits = propagator @ visits
        return _Solution(occupancy, np.array(next_values), values, error)

    def _apply_held_out_rows(
        self, solution: _Solution, policy: np.ndarray, signal: np.ndarray, discount: float
    ) -> base.ReturnSamples:
        dataset, model = self.dataset, self.model
        states, visits = dataset.transitions.state, solution.occupancy.sum(axis=0)
        shares = solution.occupancy / np.where(visits > 0, visits, 1)
        targets: Any = sum(
            share[states[model.rows]] * model.compute_targets(signal, discount * values)
            for share, values in zip(shares, solution.next_values, strict=True)
        )
        means, weights = model.average_rows(targets), (visits[:, None] * policy).ravel()
        variances = model.estimate_variances(targets - means[model.pairs], weights > 0)
        state_means = np.vecdot(model.frequencies, means.reshape(model.shape))
        shrinkage = (1 - model.reliability.ravel()) * (means - state_means.repeat(model.shape[1]))
        is_held_out = dataset.is_evaluated[model.rows] & (dataset.training_rows != TrainingRows.ALL)
        counts = model.sum_rows(is_held_out)
        residuals = targets - (means - shrinkage)[model.pairs]
        correction = weights @ (model.sum_rows(residuals * is_held_out) / counts.clip(1))
        variance = weights**2 @ (variances / np.where(counts > 0, counts, model.counts.clip(1)))
        # Nothing checks the shrinkage of a pair without held-out rows.
        bias = solution.unlogged_error + abs((weights * (counts == 0)) @ shrinkage)
        windows = dataset.evaluation_windows
        values = solution.initial_values[states[dataset.windows.first_row[windows]]]
        samples = base.add_noise(dataset.resample_mean(values, windows) + correction, variance)
        return base.ReturnSamples(samples[None], bias)
