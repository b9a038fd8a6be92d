"""The one rule that turns estimates into an outcome."""

import enum
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import scipy.special

from rem_tsrl.ope.estimator import ValueEstimate
from rem_tsrl.reporting.statistics import Estimate
from rem_tsrl.thresholds import SafetyThresholds


class Outcome(enum.StrEnum):
    """How a policy compares with the behavior policy. Earlier members take precedence."""

    WORSE = "worse"
    LEAVES_DATA = "leaves_log"
    BETTER = "better"
    BETTER_IF_RANDOMIZED = "better_if_randomized"
    SAME = "same"
    UNKNOWN = "unknown"


GAINS = (Outcome.BETTER, Outcome.BETTER_IF_RANDOMIZED)
DESCRIPTIONS = {
    Outcome.BETTER: "The policy is better than the one that wrote this dataset.",
    Outcome.BETTER_IF_RANDOMIZED: (
        "The policy is better only if the unexplained variation of the logged actions was random. "
        "If it answered something that this table omits, the policy may be far worse. If it was "
        "random or a test signal, state that with --randomized."
    ),
    Outcome.SAME: "The policy is about as good as the one that wrote this dataset.",
    Outcome.WORSE: "The policy is worse than the one that wrote this dataset.",
    Outcome.LEAVES_DATA: "The policy goes where this dataset has never been, so it is unvalidated.",
    Outcome.UNKNOWN: "This dataset cannot tell whether the policy is better or worse.",
}


class Verdict(NamedTuple):
    """An outcome, with the intervals that it rests on. A `low` of None is no lower bound.

    Attributes:
        outcome: The outcome.
        policy: The policy's discounted return from a logged state.
        behavior: The behavior policy's.
        difference: Their difference. Without a lower bound, no gain is credited.
        step_difference: The difference in the mean reward of a step.
        violation_rate: The fraction of steps that violate the constraint, and the members' range.
        estimate: The samples and diagnostics behind these.
        thresholds: The thresholds that were applied.
    """

    outcome: Outcome
    policy: Estimate
    behavior: Estimate
    difference: Estimate
    step_difference: Estimate
    violation_rate: Estimate | None
    estimate: ValueEstimate
    thresholds: SafetyThresholds

    @property
    def raw_difference(self) -> float:
        """The estimated difference, whether or not the estimator is valid for this policy."""
        return float(self.estimate.difference[:, 0].mean())

    def violates_constraint(self, *, in_any_member: bool = False) -> bool:
        """Returns whether the policy violates the constraint more often than the behavior policy.

        Args:
            in_any_member: Whether to compare the worst member's rate, and not the mean rate.
        """
        rate, limit = self.violation_rate, self.estimate.behavior_violation_rate
        if rate is None or limit is None:
            return False
        return (rate.high if in_any_member else rate.value) > limit


def decide_outcome(estimates: Sequence[ValueEstimate], thresholds: SafetyThresholds) -> Outcome:
    """Returns how a policy compares with the behavior policy. See `create_verdict`.

    Args:
        estimates: One or more estimates of the same policy.
        thresholds: The thresholds to apply.
    """
    return create_verdict(estimates, thresholds).outcome


def create_verdict(estimates: Sequence[ValueEstimate], thresholds: SafetyThresholds) -> Verdict:
    """Applies the decision rule to each valid estimate, and combines the results.

    A policy is `better` only if one estimate shows it and none objects: by finding it worse,
    outside the data, or in violation of the constraint. If one shows it better and another worse,
    the outcome is `unknown`. If no estimate is valid, the first is reported without a lower bound.

    Args:
        estimates: One or more estimates of the same policy.
        thresholds: The thresholds to apply.

    Returns:
        The outcome, with the narrowest intervals among the estimates that decided it.
    """
    valid = [estimate for estimate in estimates if estimate.is_valid] or estimates[:1]
    verdicts = [_decide_estimate(estimate, thresholds) for estimate in valid]
    verdict = min(verdicts, key=_rank_verdict)
    if verdict.outcome == Outcome.WORSE and any(other.outcome in GAINS for other in verdicts):
        return verdict._replace(outcome=Outcome.UNKNOWN)
    if verdict.outcome in (*GAINS, Outcome.SAME):
        return next(filter(Verdict.violates_constraint, verdicts), verdict)
    return verdict


def _rank_verdict(verdict: Verdict) -> tuple[int, float]:
    """Orders verdicts by the precedence of their outcomes, and then by their intervals' widths."""
    _, low, high = verdict.difference
    return list(Outcome).index(verdict.outcome), np.inf if low is None else high - low


def _decide_estimate(estimate: ValueEstimate, thresholds: SafetyThresholds) -> Verdict:
    behavior, horizon = compute_interval(estimate.behavior, thresholds.confidence), estimate.horizon
    value_scale = compute_value_scale(behavior.value, horizon, estimate.reward_std)
    value_margin = thresholds.value_margin * value_scale

    def widen_interval(
        samples: np.ndarray, gain: float, bias: float, unit: float = 1.0
    ) -> Estimate:
        value, _, high = compute_interval(samples, thresholds.confidence)
        margin = value_margin * unit + thresholds.gain_margin * abs(gain)
        width = float(np.hypot(high - value, estimate.margin_scale * margin)) + bias
        return Estimate(value, value - width, value + width)

    step_samples = estimate.difference / horizon
    if estimate.step_difference is not None:
        step_samples = estimate.step_difference
    step_bias = estimate.bias / horizon if estimate.step_bias is None else estimate.step_bias
    gain, rates = float(estimate.difference[:, 0].mean()), estimate.violation_rates
    verdict = Verdict(
        outcome=Outcome.UNKNOWN,
        policy=widen_interval(estimate.behavior + estimate.difference, gain, estimate.bias),
        behavior=behavior,
        difference=widen_interval(estimate.difference, gain, estimate.bias),
        step_difference=widen_interval(
            step_samples, float(step_samples[:, 0].mean()), step_bias, 1 / horizon
        ),
        violation_rate=None if rates is None else _summarize_members(rates),
        estimate=estimate,
        thresholds=thresholds,
    )
    diagnostics, (_, low, high) = estimate.diagnostics, verdict.difference
    leaves_data = _check_leaves_data(estimate, thresholds)
    # Even a small step in a direction without excitation has an effect that the data cannot show.
    tolerance = thresholds.max_unexcited_deviation * diagnostics.action_std + 1e-4
    is_unidentified = (diagnostics.action_deviation > tolerance)[diagnostics.excitation == 0].any()
    is_bounded = estimate.is_valid and not (leaves_data or is_unidentified)
    is_unchecked = estimate.behavior_violation_rate is not None and rates is None
    # The bound on systematic errors is already in `low`, so this excludes only chance.
    has_total_gain = not estimate.is_episodic or verdict.step_difference.low + step_bias > 0
    if high < 0 and not estimate.objection:
        outcome = Outcome.WORSE
    elif leaves_data:
        outcome = Outcome.LEAVES_DATA
    elif not is_bounded or is_unchecked or verdict.violates_constraint():
        outcome = Outcome.UNKNOWN
    elif low > 0 and has_total_gain:
        outcome = Outcome.BETTER_IF_RANDOMIZED if estimate.confounded_actions else Outcome.BETTER
    elif max(-low, high) < thresholds.equivalence_margin * abs(behavior.value):
        outcome = Outcome.SAME
    else:
        outcome = Outcome.UNKNOWN
    verdict = verdict._replace(outcome=outcome)
    return _limit_to_reward_sign(verdict if is_bounded else _remove_lower_bounds(verdict))


def _check_leaves_data(estimate: ValueEstimate, thresholds: SafetyThresholds) -> bool:
    diagnostics = estimate.diagnostics
    allowed_deviation = 1e-3 + np.maximum(
        thresholds.max_action_deviation * diagnostics.excitation,
        thresholds.min_action_tolerance * diagnostics.action_std,
    )
    return bool(
        diagnostics.out_of_range_fraction > thresholds.max_out_of_range_fraction
        or diagnostics.unlogged_action_fraction > thresholds.max_out_of_range_fraction
        or diagnostics.divergence_fraction > thresholds.max_divergence_fraction
        or diagnostics.uncertainty_ratio > thresholds.max_uncertainty_ratio
        or (diagnostics.action_deviation > allowed_deviation).any()
    )


def _remove_lower_bounds(verdict: Verdict) -> Verdict:
    """Also removes any credit for a gain."""
    policy, difference, step = verdict.policy, verdict.difference, verdict.step_difference
    return verdict._replace(
        policy=Estimate(policy.value - max(difference.value, 0), None, policy.high),
        difference=Estimate(min(difference.value, 0.0), None, difference.high),
        step_difference=Estimate(min(step.value, 0.0), None, step.high),
    )


def _limit_to_reward_sign(verdict: Verdict) -> Verdict:
    """If no reward is positive, no return is, and no gain exceeds the behavior policy's cost."""
    if verdict.estimate.max_reward > 0 or verdict.policy.value > 0:
        return verdict

    def limit_high(interval: Estimate, bound: float) -> Estimate:
        return interval._replace(high=min(interval.high, max(bound, interval.value)))

    cost = -verdict.behavior.low
    return verdict._replace(
        policy=limit_high(verdict.policy, 0.0),
        behavior=limit_high(verdict.behavior, 0.0),
        difference=limit_high(verdict.difference, cost),
        step_difference=limit_high(verdict.step_difference, cost / verdict.estimate.horizon),
    )


def _summarize_members(values: np.ndarray) -> Estimate:
    return Estimate(float(values.mean()), float(values.min()), float(values.max()))


def compute_value_scale(behavior_value: float, horizon: float, reward_std: float) -> float:
    """Returns the size of the returns, which stays positive where the value is near zero.

    Args:
        behavior_value: The behavior policy's return.
        horizon: The expected discounted number of steps until termination.
        reward_std: The standard deviation of the logged rewards.
    """
    return max(abs(behavior_value), horizon * reward_std) or 1.0


def compute_interval(samples: np.ndarray, confidence: float) -> Estimate:
    """Returns the interval from the bootstrap's spread and the members', as independent errors.

    Args:
        samples: Samples as `ValueEstimate` describes them, (members, 1 + resamples).
        confidence: The confidence level.
    """
    members, count, quantile = samples[:, 0], len(samples), (1 + confidence) / 2
    widths = [scipy.special.ndtri(quantile) * samples.mean(axis=0)[1:].std()]
    if count > 1:
        prediction_std = members.std(ddof=1) * (1 + 1 / count) ** 0.5
        widths.append(scipy.special.stdtrit(count - 1, quantile) * prediction_std)
    value, width = float(members.mean()), float(np.linalg.norm(widths))
    return Estimate(value, value - width, value + width)
