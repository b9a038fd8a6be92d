"""The step responses, limits and times that an evaluation stores for the evidence page."""

import numpy as np
import polars
import pytest
import scipy.signal

import rem_tsrl
from rem_tsrl.ope import constraint_limits, evidence, step_responses
from tests.dynamics import support

TIMES = np.arange(601.0)
MEMBER_SCALES = np.array([[0.98], [1.0], [1.02], [1.0]])


def compute_lag(time_constant, dead_time=0):
    return -np.expm1(-(TIMES - dead_time).clip(0) / time_constant)


@pytest.mark.parametrize(
    ("curve", "expected"),
    [
        (-3 * compute_lag(12, 5), ("first_order", -3, 12, 5)),
        (compute_lag(150), ("first_order", 1, 150, 0)),
        (0.2 * (TIMES - 3).clip(0), ("integrating", 0.2, None, 3)),
        (2 * compute_lag(20) - compute_lag(2), ("higher_order", 1, 34, 0)),  # An inverse response.
        (np.expm1(TIMES / 100), ("unsettled", None, None, None)),
        (np.sin(TIMES / 9), ("unsettled", None, None, None)),
        (0 * TIMES, ("none", None, None, None)),
    ],
)
def test_a_response_is_classified_and_measured(curve, expected):
    fit = step_responses.fit_response(MEMBER_SCALES * curve[None], 0.95)
    assert fit.shape == expected[0]
    figures = np.float64([[fit.gain, fit.time_constant, fit.dead_time], expected[1:]])
    np.testing.assert_allclose(*figures, rtol=0.01, atol=0.01)


def test_a_response_on_which_the_members_disagree_has_no_figures():
    curves = np.array([[1.0], [2.0], [-0.5], [0.3]]) * compute_lag(10)[None]
    assert step_responses.fit_response(curves, 0.95) == step_responses.ResponseFit("none")


@pytest.mark.parametrize(
    ("constraint", "lower", "upper", "is_conditional"),
    [
        ("130 <= T", [130], [], False),
        ("ABS(next_T - 20) < 2.5", [17.5], [22.5], False),
        ("MODE <> 'OCC' OR T <= 25", [], [25], True),
        ("T > CASE WHEN MODE = 'OCC' THEN 0 ELSE -3 END", [-3, 0], [], False),
        ("ABS(next_T - T) < 1", [], [], True),
    ],
)
def test_limits_are_found_in_any_formula(constraint, lower, upper, is_conditional):
    values = {"T": np.linspace(18, 27, 50), "MODE": np.repeat(["OCC", "OFF"], 25)}
    limits = constraint_limits.find_limits(constraint, values, "T")
    assert limits == {"lower": lower, "upper": upper, "is_conditional": is_conditional}


@pytest.mark.parametrize(("header", "seconds"), [("Time [min]", 120), ("time", 0)])
def test_a_time_columns_unit_gives_the_sample_period(header, seconds):
    values = np.arange(9.0)
    table = polars.DataFrame({header: 2 * values, "obs": values, "action": values / 7, "reward": 1})
    assert rem_tsrl.load_dataset(table).sample_period == seconds


def test_the_details_of_a_known_plant_are_in_its_units(xla_optimizations):
    rng, steps = np.random.default_rng(0), np.arange(1500)
    valve, pump = rng.uniform(20, 60, 1500), rng.random(1500) < 0.5
    inputs = 0.5 * valve + 4 * pump + rng.normal(0, 0.05, 1500)
    level = 22 + scipy.signal.lfilter([0, 0.1], [1, -0.9], inputs - 22)
    table = polars.DataFrame({"level": level, "valve": valve, "step": steps + 100 * (steps >= 500)})
    table = table.with_columns(
        time=(polars.datetime(2026, 1, 1) + polars.duration(minutes="step")).dt.strftime(
            "%F %R +0530"
        ),
        pump=polars.Series(np.where(pump, "ON", "OFF")),
    ).drop("step")
    source = rem_tsrl.load_dataset(table, action_keys="valve,pump", reward="level", keep="level<23")
    assert source.table_report.time_zones == ("+0530",)
    dataset = support.analyze_data(source)
    estimator = support.fit_estimator(dataset, support.ShortRolloutEnsemble, steps=100)

    responses = evidence._describe_responses(estimator, [{"thin": False}] * 2)["pairs"]
    assert [pair["labels"] for pair in responses] == [[], ["OFF", "ON"]]
    for pair, gain in zip(responses, [0.5, 4], strict=True):
        assert pair["gain"] == pytest.approx(gain, rel=0.05)
        assert (pair["time_constant"], pair["dead_time"]) == pytest.approx((9.5, 0), abs=0.5)
    periods, times = evidence._describe_periods(dataset)
    assert [span[2] for span in periods["longest"]] == [499, 999]
    assert times[499] - times[0] == 600 * 60
    constraint = evidence._describe_constraint(dataset, times)
    assert (constraint["variables"][0]["upper"], constraint["is_exogenous"]) == ([23], False)
