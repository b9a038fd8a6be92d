"""The steps after training: the evidence page, evaluation on later data, and `init_from`."""

import shutil

import numpy as np
import pandas as pd
import pytest

import rem_tsrl
from rem_tsrl import dynamics, errors, ope
from rem_tsrl.selection.seed_search import SeedSearch
from rem_tsrl.storage import checkpoints
from rem_tsrl.storage.workdir import ESTIMATE, EVIDENCE, Workdir
from tests import helpers

LEVEL = "<b>$level$"  # The page must escape it.
DATA_SETTINGS = {"action_keys": "valve,spare", "reward": f'-ABS("next_{LEVEL}" - 6)'}
FAST_SETTINGS = {"steps": 4, "model_steps": 100, "progress": False}


def create_month(number, gain=0.05):
    """Returns a first-order plant. `wind` is irrelevant and often missing; `spare` is constant."""
    rng, levels = np.random.default_rng(number), [5.0]
    for valve in (valves := rng.uniform(0, 100, 700)):
        levels.append(0.5 * levels[-1] + gain * valve + rng.normal(0, 0.05))
    times = pd.date_range(f"2026-{number:02}-01", periods=700, freq="10min")
    wind = np.where(np.arange(700) % 3, rng.normal(size=700), np.nan)
    return pd.DataFrame(
        {"time": times, LEVEL: levels[:-1], "wind": wind, "valve": valves, "spare": 0.5}
    )


@pytest.fixture(scope="module")
def trained_run(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ope.model_based, "_START_COUNT", 32)
        patch.setattr(dynamics.ResidualEnsemble, "rollout_length", 10)
        workdir = tmp_path_factory.mktemp("run")
        settings = helpers.get_tiny_settings("td3_bc", **DATA_SETTINGS, **FAST_SETTINGS, alpha=None)
        rem_tsrl.train("td3_bc", create_month(1), workdir, report=workdir / "page.html", **settings)
        yield workdir, settings


def test_missing_values_of_an_irrelevant_sensor_drop_no_rows(trained_run):
    workdir, settings = trained_run
    assert (
        len(helpers.list_transitions(rem_tsrl.load_dataset(create_month(1), **DATA_SETTINGS))) < 300
    )
    assert "(699 steps, from 2026-01-01 to 2026-01-05" in (workdir / "page.md").read_text()
    assert rem_tsrl.load_policy(workdir).unused == ["wind"]
    assert (
        rem_tsrl.train("td3_bc", create_month(1), workdir, **settings)
        == Workdir(workdir).read_run_summary().to_dict()
    )


def test_page_names_the_unexcited_action_and_escapes_column_names(trained_run):
    page = (trained_run[0] / "page.html").read_text()
    assert "Nothing here is fit to deploy" in page
    assert "To find out more, vary spare as far" in page
    assert "<b>" not in page
    assert "<td>&lt;b&gt;$level$</td>" in page


@pytest.mark.parametrize(("gain", "drifted"), [(0.05, []), (0.04, [LEVEL])])
def test_later_dataset_is_held_out_and_reveals_drift(trained_run, gain, drifted):
    later = create_month(2, gain).drop(columns="wind").assign(new_tag=[np.nan, 1] * 350)
    result = rem_tsrl.evaluate(trained_run[0], data=later)
    assert (result["unseen"], result["drifted"]) == (True, drifted)
    assert result["gain"]["per"] == "day"
    assert result["gain"]["logger"] == pytest.approx(-144 * abs(later[LEVEL][1:] - 6).mean(), 1e-4)
    page = rem_tsrl.report(trained_run[0], out=trained_run[0] / "later.html")
    assert ("has drifted" in page, "test on unseen data" in page) == (bool(drifted), True)


def test_page_is_about_the_new_policy_after_a_different_selection(
    trained_run, tmp_path, monkeypatch
):
    workdir = Workdir(shutil.copytree(trained_run[0], tmp_path / "run"))
    old_checksum = workdir.read_current_result(EVIDENCE)["by_seed"][0]["policy_checksum"]
    select_best = SeedSearch.select_policy

    def select_another(*arguments):
        selection = select_best(*arguments)
        return selection._replace(selected=min(selection.verdicts.keys() - {selection.selected}))

    monkeypatch.setattr(SeedSearch, "select_policy", select_another)
    (workdir.path / "summary.json").unlink()
    rem_tsrl.train("td3_bc", create_month(1), workdir.path, **trained_run[1])
    assert workdir.read_current_result(EVIDENCE) == workdir.read_current_result(ESTIMATE) == {}
    rem_tsrl.train(
        "td3_bc", create_month(1), workdir.path, report=tmp_path / "a.html", **trained_run[1]
    )
    new_checksum = workdir.read_current_result(EVIDENCE)["by_seed"][0]["policy_checksum"]
    assert old_checksum != new_checksum
    assert new_checksum == checkpoints.compute_checksum(rem_tsrl.load_policy(workdir.path).state)


@pytest.mark.usefixtures("trained_run")  # For its short rollouts.
def test_evaluating_some_seeds_does_not_replace_the_stored_verdicts(tmp_path):
    data = create_month(1).drop(columns="wind")
    helpers.train("bc", tmp_path, data, seeds=(0, 1), **DATA_SETTINGS, **FAST_SETTINGS)
    rem_tsrl.evaluate(tmp_path, data=data)
    stored = Workdir(tmp_path).read_current_result(EVIDENCE)
    assert rem_tsrl.evaluate(tmp_path, data=data, seeds=(1,))["seed"] == 1
    assert Workdir(tmp_path).read_current_result(EVIDENCE) == stored
    assert [entry["seed"] for entry in stored["by_seed"]] == [0, 1]


def test_later_dataset_must_have_the_required_sensors(trained_run):
    with pytest.raises(errors.InputError, match="has no value in.*level"):
        rem_tsrl.evaluate(
            trained_run[0], data=create_month(2).assign(**{LEVEL: "Bad"}), reward='"valve"'
        )


def test_formula_cannot_use_a_sensor_that_the_source_run_ignores(trained_run, tmp_path):
    with pytest.raises(errors.InputError, match="Leave out init_from"):
        rem_tsrl.train(
            "td3_bc",
            create_month(2),
            tmp_path,
            init_from=trained_run[0],
            keep="wind < 9",
            **trained_run[1],
        )


@pytest.mark.long
def test_init_from_copies_parameters_and_resumes_without_the_source_run(
    trained_run, tmp_path, monkeypatch
):
    workdir, settings = trained_run
    overrides = {
        "data": [create_month(1), create_month(2)],
        "init_from": workdir,
        "learning_rate": 0,
    }
    rem_tsrl.train("td3_bc", workdir=tmp_path / "uninterrupted", **settings | overrides)
    old, new = map(rem_tsrl.load_policy, (workdir, tmp_path / "uninterrupted"))
    np.testing.assert_equal(
        *(checkpoints.flatten_state(policy.state.actor.params) for policy in (old, new))
    )
    np.testing.assert_allclose(new.act(create_month(3)), old.act(create_month(3)), atol=0.5)

    helpers.stop_at_next_update(monkeypatch)
    with pytest.raises(errors.StoppedError):
        rem_tsrl.train("td3_bc", workdir=tmp_path / "resumed", **settings | overrides)
    workdir.rename(tmp_path / "moved")
    try:
        rem_tsrl.train("td3_bc", workdir=tmp_path / "resumed", **settings | overrides)
    finally:
        (tmp_path / "moved").rename(workdir)
    helpers.assert_same_run(tmp_path / "resumed", tmp_path / "uninterrupted")


def test_incompatible_source_run_is_rejected(tmp_path):
    helpers.train("bc", tmp_path / "old")
    for algo, settings, cause in [
        ("iql", {}, "needs a run of iql"),
        ("bc", {"actor_hidden": (9,)}, r"do not fit this run: actor_hidden was \[8\]"),
        ("bc", {"data": helpers.create_arrays(observation=(4,))}, "does not fit"),
    ]:
        with pytest.raises(errors.InputError, match=cause):
            helpers.train(algo, tmp_path / "new", init_from=tmp_path / "old", **settings)


def test_sensor_without_values_in_training_may_remain_empty(tmp_path):
    table = create_month(1).assign(wind="Bad")
    helpers.train("bc", tmp_path / "old", table, **DATA_SETTINGS)
    helpers.train("bc", tmp_path / "new", table, init_from=tmp_path / "old", **DATA_SETTINGS)
    assert rem_tsrl.load_policy(tmp_path / "new").unused == ["wind"]
