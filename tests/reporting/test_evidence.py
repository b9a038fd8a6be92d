import csv
import re
import shlex

import numpy as np
import polars
import pytest

import rem_tsrl
from rem_tsrl import errors
from rem_tsrl.data import statistics
from rem_tsrl.ope import excitation_design
from rem_tsrl.storage.workdir import ESTIMATE, EVIDENCE, SUMMARY, Workdir
from tests import helpers

BETTER = "The new policy is better"


def write_evaluated_run(path, seed=0, checksum="a", name="level", outcome="better", **details):
    """Writes a run whose seeds 0 and 1 have the checksums "a" and "b", and one verdict."""
    workdir = Workdir(path)
    workdir.write_run_config(helpers.create_run_config())
    summary = {"algo": "rem", "steps": 5, "data": "plant.csv", "seeds": [0, 1]}
    workdir.write_json(SUMMARY, summary | {"policy_checksums": ["a", "b"], "reasons": ["R0", "R1"]})
    interval = {"value": 2.0, "low": 1.0, "high": 3.0}
    estimate = interval | {"logger": interval, "difference": interval, "outside_data": None}
    estimate |= {"seed": seed, "policy_checksum": checksum, "outcome": outcome, "verdict": "Good."}
    estimate["gain"] = interval | {"per": "day", "steps": 96, "logger": -10.0}
    estimate["broken"] = {"keep": name, "logger": 0, "value": 0, "high": 0}
    result = {"data": name, "steps": 5, "unseen": None, "drifted": None, "by_seed": [estimate]}
    trace = {"name": name, "logged": [0, 1], "policy": [[0, 1]] * 3, "labels": [], "action": True}
    evidence = {
        **{"transitions": 100, "seconds": 900, "period": None, "believed": True, "reward": name},
        **{"forecast": {"steps": [1], "columns": {}}, "run_forecast": None, "by_start": [[0, 1]]},
        **{"set_points": {}, "sensors": {name: 1}, "ignored": [], "exogenous": [], "actuators": []},
        "stretches": dict.fromkeys(["typical", "worst"], {"start": 0, "traces": [trace] * 2}),
    }
    workdir.write_json(ESTIMATE, result)
    workdir.write_json(EVIDENCE, result | evidence | details)


@pytest.mark.parametrize(("checksum", "is_shown"), [("a", True), ("b", False), (None, False)])
def test_a_verdict_is_shown_only_for_the_policy_with_its_checksum(tmp_path, checksum, is_shown):
    write_evaluated_run(tmp_path, checksum=checksum)
    text = rem_tsrl.report(tmp_path, out=tmp_path / "page.html")
    assert (BETTER in text, "Good." in text) == (is_shown, is_shown)
    assert ("no off-policy evaluation" in text) != is_shown


def test_the_page_is_only_about_the_seed_that_is_exported(tmp_path):
    write_evaluated_run(tmp_path, seed=1, checksum="b")
    assert BETTER not in rem_tsrl.report(tmp_path, out=tmp_path / "page.html")
    write_evaluated_run(tmp_path)
    text = rem_tsrl.report(tmp_path, out=tmp_path / "page.html")
    assert "the policy of seed 0. Its checksum" in text
    assert "begins with a." in text


def test_the_page_accounts_for_unused_rows_and_their_violations(tmp_path):
    table = polars.DataFrame({"hour": range(240)}).select(
        time=polars.datetime(2023, 1, 1) + polars.duration(hours="hour"),
        obs_level=polars.col("hour") + 0.5,
        obs_outdoor=polars.when(polars.col("hour") >= 192).then(polars.col("hour") % 7 + 0.5),
        action=polars.col("hour") % 5 + 0.5,
        reward=1.0,
    )
    dataset = rem_tsrl.load_dataset(table, keep="obs_level > 47")
    write_evaluated_run(tmp_path, **statistics.compute_statistics(dataset, 1e9).describe_rows())
    text = rem_tsrl.report(tmp_path, out=tmp_path / "page.html")
    verdict = text.partition("What the policy is")[0]
    assert "47 of the table's 240 rows were used (20%)" in verdict
    assert "47 steps, from 2023-01-09 to 2023-01-10)" in verdict
    assert "47 of 240 rows violate the constraint" in verdict
    assert "| obs_outdoor | 192 |" in text


def test_names_stay_text(tmp_path):
    write_evaluated_run(tmp_path, name="<i>$\\x$\n# heading\n- item\n[a]: b\n[c](d)")
    text = rem_tsrl.report(tmp_path, out=tmp_path / "page.html")
    assert "<i>" not in text + (tmp_path / "page.html").read_text()
    assert "\n\\# heading\n\n\\- item\n\n[a\\]: b\n\n[c\\](d)" in text


def test_damaged_evidence_is_an_error_that_names_the_run(tmp_path):
    write_evaluated_run(tmp_path, stretches={})
    with pytest.raises(errors.InputError, match=f"{tmp_path.name}: an entry is missing: 'typical'"):
        rem_tsrl.report(tmp_path, out=tmp_path / "page.html")


def test_a_model_that_failed_validation_predicts_nothing_on_the_page(tmp_path):
    write_evaluated_run(tmp_path, outcome="worse", believed=False, stretches={})
    text = rem_tsrl.report(tmp_path, out=tmp_path / "page.html")
    assert "the data cannot show that the new policy is better" in text
    assert "No response is identified" in text
    assert not re.search("saves|at most|predicted|predictions", text.partition("Off-policy est")[0])
    assert "<img" not in (tmp_path / "page.html").read_text()


def test_responses_limits_and_dates_are_in_the_plants_units_and_zone(tmp_path):
    pair = {"actuator": "valve", "labels": [], "output": "level", "curves": [[0, 1, 2]] * 3}
    pair |= {"horizon": 600, "gain": 2.0, "relative_error": 0.1, "dead_time": 3}
    pairs = [
        pair | {"shape": "first_order", "time_constant": 20},
        pair | {"shape": "integrating", "time_constant": None},
    ]
    variable = {"name": "level", "lower": [1.5], "upper": [], "is_conditional": False}
    constraint = {"violations": 1, "is_dated": True, "is_exogenous": True, "positions": [0, 900]}
    write_evaluated_run(
        tmp_path,
        responses={"pairs": pairs, "unidentified": ["pump"], "is_truncated": False},
        constraint=constraint | {"variables": [variable | {"logged": [[1, 2], [1, 3]]}]},
        **{"sampled_transitions": 100, "period": [0, 900], "time_zones": ["-0600"]},
        units={"level": "m"},
    )
    text = rem_tsrl.report(tmp_path, out=tmp_path / "page.html", units="VALVE=%, reward=EUR")
    assert "The policy saves 2.00 EUR" in text
    assert "from 1969-12-31 to 1969-12-31 UTC-06:00" in text
    assert "the models cannot check the constraint" in text.partition("What the policy is")[0]
    assert "| level | lower limit 1.5 m | 1 to 3 m |" in text
    assert "| valve | level | 2.00 m per % (1.80 to 2.20) | 5 hours | 45 minutes | first" in text
    assert "| 8.00 m per % per hour (7.20 to 8.80) | – | 45 minutes | integrating" in text
    assert "| pump | all | – | – | – | not identified" in text
    with pytest.raises(errors.InputError, match="units takes TAG=UNIT"):
        rem_tsrl.report(tmp_path, out=tmp_path / "page.html", units="m")


def test_a_retuned_controllers_gains_are_a_table(tmp_path):
    write_evaluated_run(tmp_path, units={"valve": "%", "level": "m"})
    gain = {"action": "valve", "input": "level", "term": "integral", "old": 0.5, "new": 1.25}
    controller = {"form": "incremental", "gains": [gain], "fit": 0.99, "peak_sensitivity": 1.5}
    controllers = [controller | {"gain_margin": 3, "phase_margin": 39}, None]
    workdir = Workdir(tmp_path)
    workdir.write_json(SUMMARY, workdir.read_json(SUMMARY) | {"controllers": controllers})
    text = rem_tsrl.report(tmp_path, out=tmp_path / "page.html")
    assert "| valve | level | integral | 0.5 | 1.25 | % per m |" in text
    assert "gain margin of at least 3.0" in text


def test_the_test_plan_stays_within_the_logged_limits_and_keeps_names_as_text(tmp_path):
    steps, continues = np.arange(1000), np.ones(1000, bool)
    commands, set_points = 50 + 10 * np.sin(steps / 10), 20.0 + steps // 200
    signals = {
        "=A1": excitation_design.create_offset_signal(commands, continues, 40, 60, 1.0),
        "1-2": excitation_design.create_override_signal(
            steps // 8 % 2, continues, ["-", "ON", "TRIP"]
        ),
        "SP °C": excitation_design.create_set_point_signal(set_points, continues, 50),
    }
    actuator = {"moves": 9, "labels": [], "low": 40, "high": 60, "varied": 0, "thin": True}
    write_evaluated_run(
        tmp_path / "run",
        outcome="unknown",
        actuators=[actuator | {"name": name} for name in ("=A1", "1-2", "constant")],
        test_signals=[{"name": name, **signal} for name, signal in signals.items()],
        rows={"count": 100, "missing": [], "checked": 0},
    )
    text = rem_tsrl.report(tmp_path / "run", out=tmp_path / "page.html")
    assert "It takes 31.2 days" in text
    assert shlex.split(text.partition("NEW_PAGE.html \\\n")[2])[0] == "--randomized==A1,1-2"
    rows = list(
        csv.DictReader((tmp_path / "page.test_plan.csv").read_text("utf-8-sig").splitlines())
    )
    assert [(row["tag"], row["operation"], row["elapsed_seconds"]) for row in rows[-3:]] == [
        (tag, "release", "2700000") for tag in ("'=A1", "'1-2", "SP °C")
    ]

    def get_values(operation):
        return [row["value"] for row in rows if row["operation"] == operation]

    offsets, levels = np.float64([0, *get_values("offset")]), np.float64(get_values("set_point"))
    assert (np.abs(np.diff(offsets)).max(), offsets[-1]) == (pytest.approx(0.5), 0)
    assert offsets.max() == -offsets.min() > 0
    assert set(get_values("override")) == {"'-", "ON"}
    assert 20 <= levels.min() < levels.max() <= 24
    assert np.abs(np.diff(levels)).max() <= 1
    assert excitation_design.create_offset_signal(0 * commands, continues, 0, 0, 0) is None


def test_well_excited_data_gets_no_test_plan(tmp_path):
    write_evaluated_run(tmp_path, test_signals=[])
    assert "test plan" not in rem_tsrl.report(tmp_path, out=tmp_path / "page.html")
    assert not (tmp_path / "page.test_plan.csv").exists()


def test_a_verdict_without_a_dynamics_model_has_a_headline_and_each_estimators_result(tmp_path):
    write_evaluated_run(tmp_path)
    (tmp_path / EVIDENCE).unlink()
    result = Workdir(tmp_path).read_json(ESTIMATE)
    entry = {"outcome": "better", "objection": "", "value": 2.0, "low": 1.0, "high": 3.0}
    by_estimator = {"tabular": entry, "fitted_q": entry | {"objection": "it is biased"}}
    result["by_seed"][0] |= {"method": "tabular", "by_estimator": by_estimator}
    Workdir(tmp_path).write_json(ESTIMATE, result)
    text = rem_tsrl.report(tmp_path, out=tmp_path / "page.html")
    assert f"## {BETTER}" in text
    assert "| tabular | 2.0 [1.0, 3.0] | better |" in text
    assert "| fitted_q | – | does not count, as it is biased |" in text
