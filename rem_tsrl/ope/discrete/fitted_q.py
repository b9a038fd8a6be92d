"""Fitted Q evaluation (Le et al., 2019) on random features, corrected with held-out rows."""

import functools
from typing import NamedTuple, override

import numpy as np

from rem_tsrl.deployment.policy import Policy
from rem_tsrl.dynamics import ValidationReport
from rem_tsrl.ope.controllers import Controller
from rem_tsrl.ope.discrete import base, linear_q
from rem_tsrl.ope.discrete.dataset import TrainingRows

_MEMBER_COUNT = 4
_MAX_ACTIONS, _MAX_HORIZON = 64, 4000
_MIN_EXPLAINED_VARIANCE = 0.05
_MIN_EFFECTIVE_FRACTION = 0.01
# Negative weights extrapolate. Their errors compound over the steps, so a one-step episode can
# afford more of them.
_MAX_NEGATIVE_MASS, _MAX_ONE_STEP_NEGATIVE_MASS = 0.15, 0.5


class _MemberResult(NamedTuple):
    samples: np.ndarray  # Of the return, (1 + resamples,).
    weights: np.ndarray  # Of each row's reward in it, (rows,).
    bias: float  # A bound on what the features miss, and on what a policy gains by fitting noise.


class FittedQEstimator(base.DiscreteEstimator):
    """Evaluates a policy by iterated regressions, in members with different random features.

    The estimate is a weighted sum of the logged rewards. Those weights show whether the data
    covers the policy, and carry the held-out rows' temporal-difference errors into the estimate.
    """

    name = "fitted_q"

    @functools.cached_property
    def members(self) -> list[linear_q.LinearQ]:
        """The regressions of all rows."""
        dataset, mask = self.dataset, np.ones(self.dataset.row_count, bool)
        bases = (linear_q.create_basis(dataset, seed) for seed in range(_MEMBER_COUNT))
        return [linear_q.LinearQ(dataset, basis, mask) for basis in bases]

    @override
    def _explain_inapplicable(self) -> str:
        dataset = self.dataset
        is_large = dataset.task.action_size > _MAX_ACTIONS or dataset.windows.horizon > _MAX_HORIZON
        if is_large and dataset.continues.any():
            return f"it needs at most {_MAX_ACTIONS} actions and {_MAX_HORIZON} steps in an episode"
        return super()._explain_inapplicable()

    @override
    def _check_dataset(self) -> ValidationReport:
        """Evaluates the behavior policy, whose held-out returns are known."""
        dataset, steps, windows = self.dataset, self.dataset.transitions, self.dataset.windows
        is_held_out = dataset.fold == 1
        model = linear_q.LinearQ(dataset, linear_q.create_basis(dataset, seed=0), ~is_held_out)
        next_actions = np.where(dataset.continues, np.roll(steps.action, -1), steps.action)
        operator = model.create_operator(next_actions)
        q_weights = model.solve_q(operator, steps.reward, self.gamma).weights
        rows = np.flatnonzero(is_held_out & np.repeat(windows.is_complete, windows.length))
        offsets = rows - np.repeat(windows.first_row, windows.length)[rows]
        blocks = base.list_block_starts(windows.horizon).searchsorted(offsets, "right") - 1
        predicted = model.predict(q_weights, steps.state[rows], steps.action[rows])
        returns = dataset.compute_returns(steps.reward, self.gamma)[rows]
        errors = predicted[np.arange(len(rows)), blocks] - returns
        # The steps that remain until the time limit explain some variance without any state.
        block_means = np.bincount(blocks, returns) / np.bincount(blocks).clip(1)
        variance = np.mean((returns - block_means[blocks]) ** 2)
        explained = 1 - np.mean(errors**2) / max(variance, 1e-12)
        reason = f"it explains {max(0, explained):.0%} of the variance of held-out returns"
        if not explained >= _MIN_EXPLAINED_VARIANCE:
            return ValidationReport(False, f"{reason}, and needs {_MIN_EXPLAINED_VARIANCE:.0%}")
        choices = base.Choices(steps.action, next_actions, has_memory=False)
        samples = self._run_member(model, operator, choices, steps.reward, self.gamma).samples
        objection = self._check_behavior_value(base.ReturnSamples(samples[None], 0.0))
        return ValidationReport(not objection, objection or reason)

    @override
    def _evaluate_policy(self, policy: Policy | Controller) -> base.Evaluation:
        choices = base.compute_choices(policy, self.dataset)
        dataset, rewards = self.dataset, self.dataset.transitions.reward
        operators = [member.create_operator(choices.next_action) for member in self.members]

        def run_members(signal: np.ndarray, discount: float) -> list[_MemberResult]:
            return [
                self._run_member(member, operator, choices, signal, discount)
                for member, operator in zip(self.members, operators, strict=True)
            ]

        results = run_members(rewards, self.gamma)
        objection = _check_weights(np.mean([r.weights for r in results], axis=0), operators[0])
        if choices.has_memory:
            objection = "the policy has a memory"

        def sample_return(signal: np.ndarray, discount: float) -> base.ReturnSamples:
            is_known = signal is rewards and (discount == self.gamma or operators[0] is None)
            members = results if is_known else run_members(signal, discount)
            returns = dataset.compute_returns(signal, discount)
            limit = np.abs(returns).max() + dataset.windows.horizon * np.abs(signal).max()
            samples = np.nan_to_num([r.samples for r in members], nan=limit).clip(-limit, limit)
            bias = np.nan_to_num(np.mean([r.bias for r in members]), nan=limit)
            return base.ReturnSamples(samples, min(bias, limit))

        return base.Evaluation(sample_return, objection=objection)

    @np.errstate(over="ignore", invalid="ignore")  # Off-policy iteration can diverge.
    def _run_member(
        self,
        member: linear_q.LinearQ,
        operator: np.ndarray | None,
        choices: base.Choices,
        signal: np.ndarray,
        discount: float,
    ) -> _MemberResult:
        dataset, steps, windows = self.dataset, self.dataset.transitions, self.dataset.windows
        q_function, indices = member.solve_q(operator, signal, discount), dataset.evaluation_windows
        starts = windows.first_row[indices]
        start_pairs = steps.state[starts], choices.action[starts]
        coefficients = member.solve_occupancy(operator, *start_pairs, discount)
        weights = member.predict(coefficients, steps.state, steps.action)
        weights *= dataset.is_markov[:, None]
        next_values = member.predict(q_function.next_weights, steps.next_state, choices.next_action)
        errors = signal[:, None] + discount * ~steps.terminal[:, None] * next_values
        errors -= member.predict(q_function.weights, steps.state, steps.action)
        influence = np.vecdot(weights, errors)
        corrections = np.add.reduceat(influence, windows.first_row)[indices]
        corrections *= dataset.row_count / windows.length[indices].mean()
        values = member.predict(q_function.weights[:1], *start_pairs)[:, 0]
        samples = dataset.resample_mean(values + corrections, indices)
        # The errors have no trend along any feature, but may have one on the policy's actions.
        is_matched = (choices.action == steps.action) & dataset.is_evaluated & dataset.is_markov
        row_weights = weights.sum(axis=1)
        is_matched &= row_weights > 0
        bias = abs(influence[is_matched].sum() * row_weights.sum())
        bias /= row_weights[is_matched].sum() + 1e-12
        if dataset.training_rows == TrainingRows.ALL:
            bias += np.sqrt(member.degrees_of_freedom * (influence @ influence)) / 2
        return _MemberResult(samples, row_weights, bias)


@np.errstate(over="ignore", invalid="ignore")
def _check_weights(weights: np.ndarray, operator: np.ndarray | None) -> str:
    """Returns why the rewards' weights show that the data does not cover a policy, if they do."""
    limit = _MAX_ONE_STEP_NEGATIVE_MASS if operator is None else _MAX_NEGATIVE_MASS
    total = weights.sum()
    if not -weights[weights < 0].sum() < limit * total:
        return "its value would be extrapolated from the logged steps"
    if not total**2 > _MIN_EFFECTIVE_FRACTION * len(weights) * (weights @ weights):
        return f"its value would rest on under {_MIN_EFFECTIVE_FRACTION:.0%} of the logged steps"
    return ""
