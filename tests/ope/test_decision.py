import numpy as np
import pytest

from rem_tsrl import ope

THRESHOLDS = ope.SafetyThresholds()
ONE = np.ones(1)


def create_estimate(gain, std=0.0, value=100.0, **fields):
    """Its two bootstrap resamples have the standard deviation `std`."""
    difference = np.array([[gain, gain - std, gain + std]])
    return ope.ValueEstimate(np.full((1, 3), value), difference, **fields)


def test_the_interval_combines_sampling_error_margins_and_bias():
    # The margin is 2% of 100 and 15% of 20, so 5. With a sampling error of 12, that makes 13.
    verdict = ope.create_verdict([create_estimate(20, 12 / 1.959964, bias=1)], THRESHOLDS)
    assert verdict.difference == pytest.approx((20, 6, 34))
    assert (verdict.outcome, verdict.thresholds) == ("better", THRESHOLDS)
    stricter = ope.SafetyThresholds(gain_margin=1.0)
    assert ope.decide_outcome([verdict.estimate], stricter) == "unknown"


@pytest.mark.parametrize(
    ("estimate", "outcome", "has_lower_bound"),
    [
        (create_estimate(-20), "worse", True),
        (create_estimate(1), "same", True),
        (create_estimate(20, confounded_actions=("valve",)), "better_if_randomized", True),
        (create_estimate(1, std=10), "unknown", True),
        (create_estimate(20, is_valid=False), "unknown", False),
        (create_estimate(20, behavior_violation_rate=0.1), "unknown", True),
        (
            create_estimate(20, violation_rates=0.2 * ONE, behavior_violation_rate=0.1),
            "unknown",
            True,
        ),
        (
            create_estimate(20, violation_rates=0.1 * ONE, behavior_violation_rate=0.1),
            "better",
            True,
        ),
        (create_estimate(np.nan), "unknown", True),
    ],
)
def test_one_estimate_gives_each_outcome(estimate, outcome, has_lower_bound):
    verdict = ope.create_verdict([estimate], THRESHOLDS)
    assert (verdict.outcome, verdict.difference.low is not None) == (outcome, has_lower_bound)


@pytest.mark.parametrize(
    ("diagnostics", "outcome"),
    [
        ({"out_of_range_fraction": 0.06}, "leaves_log"),
        ({"divergence_fraction": 0.003}, "leaves_log"),
        ({"unlogged_action_fraction": 0.06}, "leaves_log"),
        ({"uncertainty_ratio": 2.1}, "leaves_log"),
        (
            {"action_deviation": 0.4 * ONE, "action_std": ONE, "excitation": 0.01 * ONE},
            "leaves_log",
        ),
        ({"action_deviation": 0.01 * ONE, "action_std": ONE, "excitation": 0 * ONE}, "unknown"),
    ],
)
def test_a_policy_outside_the_data_gets_no_credit_for_its_gain(diagnostics, outcome):
    estimate = create_estimate(20, diagnostics=ope.Diagnostics(**diagnostics))
    verdict = ope.create_verdict([estimate], THRESHOLDS)
    assert (verdict.outcome, verdict.difference[:2], verdict.policy.value) == (
        outcome,
        (0, None),
        100,
    )


@pytest.mark.parametrize(
    ("other", "outcome"),
    [
        (create_estimate(1, std=10), "better"),
        (create_estimate(-20, is_valid=False), "better"),
        (create_estimate(-20), "unknown"),
        (create_estimate(20, diagnostics=ope.Diagnostics(out_of_range_fraction=1)), "leaves_log"),
        (create_estimate(20, violation_rates=0.2 * ONE, behavior_violation_rate=0.1), "unknown"),
    ],
)
def test_a_policy_is_better_only_if_no_valid_estimator_objects(other, outcome):
    assert ope.decide_outcome([create_estimate(20), other], THRESHOLDS) == outcome
    assert ope.decide_outcome([other, create_estimate(20)], THRESHOLDS) == outcome


def test_a_reward_that_is_never_positive_has_no_positive_upper_bound():
    estimate = create_estimate(90, std=20, value=-100, max_reward=0, horizon=10)
    verdict = ope.create_verdict([estimate], THRESHOLDS)
    assert (verdict.policy.high, verdict.difference.high, verdict.step_difference.high) == (
        0,
        100,
        10,
    )
