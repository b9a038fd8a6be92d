"""The thresholds that decide whether a model is validated and whether a policy is better."""

import dataclasses


@dataclasses.dataclass(frozen=True, kw_only=True)
class SafetyThresholds:
    """Every threshold of model validation and of the decision rule. Each verdict stores them.

    Attributes:
        confidence: The confidence level of the intervals.
        gain_margin: The error margin for errors that all ensemble members share, as a fraction of
            the estimated gain.
        value_margin: A further margin, as a fraction of the scale of the behavior policy's value.
        equivalence_margin: A difference within this fraction of that value is `same`.
        min_excitation: Unexplained action variation below this fraction of the action's standard
            deviation counts as none, since it may be rounding or start-up transients.
        max_action_deviation: The largest root-mean-square deviation from the behavior policy's
            actions, as a multiple of the excitation.
        min_action_tolerance: The deviation that is always allowed, as a fraction of the action's
            standard deviation. It covers a clone's own error.
        max_unexcited_deviation: Beyond this fraction, a deviation in a direction without
            excitation leaves the estimate without a lower bound.
        min_action_probability: A discrete action with a lower probability under the behavior
            policy counts as never logged.
        out_of_range_distance: The distance past the logged range, in half-ranges, at which a state
            is out of range.
        max_out_of_range_fraction: The largest fraction of steps that may be out of range, or may
            take an action that was never logged.
        max_divergence_fraction: The largest fraction of steps at which rollouts may be clamped
            to keep them finite, which hides how bad they get.
        max_tail_concentration: How many times as often as the dataset a policy may be in a
            column's tail before its interval widens.
        max_uncertainty_ratio: The largest ratio of a model's predicted error scale on the
            policy's steps to that on the behavior policy's.
        max_behavior_value_error: The largest error with which a validated model reproduces the
            behavior policy's value, as a fraction of that value's scale.
        max_persistence_ratio: The largest held-out one-step error of a built-in model, as a
            multiple of the error of predicting no change.
        max_disagreement_ratio: Below this, a model's residuals are noise and not unlearned
            dynamics.
        max_forecast_error: The largest held-out error of a 60-step forecast, in standard
            deviations of a column.
        max_one_step_error: The largest mean held-out error of a deep model, as a fraction of the
            standard deviation of one step's change.
    """

    confidence: float = 0.95
    gain_margin: float = 0.15
    value_margin: float = 0.02
    equivalence_margin: float = 0.05
    min_excitation: float = 0.05
    max_action_deviation: float = 32.0
    min_action_tolerance: float = 0.02
    max_unexcited_deviation: float = 0.003
    min_action_probability: float = 1e-3
    out_of_range_distance: float = 0.2
    max_out_of_range_fraction: float = 0.05
    max_divergence_fraction: float = 0.002
    max_tail_concentration: float = 20.0
    max_uncertainty_ratio: float = 2.0
    max_behavior_value_error: float = 0.15
    max_persistence_ratio: float = 1.25
    max_disagreement_ratio: float = 0.045
    max_forecast_error: float = 0.5
    max_one_step_error: float = 0.1
