"""`load_model` and `simulate`."""

import numpy as np
import pytest

import rem_tsrl
from rem_tsrl import errors
from tests import helpers
from tests.deployment import support

STEP = np.r_[50, np.full(59, 55.0)]


@pytest.fixture(scope="module")
def model(monitored_run):
    return rem_tsrl.load_model(monitored_run)


def test_a_step_response_has_the_plants_gain_lag_and_dead_time(model):
    response = model.simulate([[50, 0, 47]], STEP)
    expected = np.r_[50, 55 - 5 * 0.8 ** np.arange(59)]
    np.testing.assert_allclose(response[:, 0], expected, atol=0.1)
    np.testing.assert_array_equal(response[:, 1:], [[0, 47]] * 60)
    members = [model.simulate([[50, 0, 47]], STEP, member=index) for index in range(8)]
    np.testing.assert_allclose(np.mean(members, axis=0), response, atol=1e-4)
    assert np.ptp(members, axis=0)[-1, 0] > 0


def test_a_table_supplies_the_disturbances_and_only_the_first_outputs(model):
    table = support.record_table()[100:161].reset_index(drop=True)
    inputs = table.assign(level=table["level"][:3])
    response = model.simulate(inputs, table[:60], warm_up=3)
    assert (model.outputs, list(response)) == (["level"], support.COLUMNS)
    np.testing.assert_allclose(response[:2], table[support.COLUMNS][1:3], rtol=1e-6)
    np.testing.assert_allclose(response["load"], table["load"][1:], rtol=1e-6)
    assert np.std(response["level"] - table["level"][1:].to_numpy()) < 0.3 < table["level"].std()


@pytest.mark.parametrize(
    ("observations", "actions", "options", "message"),
    [
        ([50, 0, 50], STEP, {}, r"shape \(batch, 3\)"),
        ([[50, 0, 50]], [[1, 2]], {}, "action_valve must be numbers"),
        ([[50, 0, 50]] * 4, [50, 50], {}, "4 observations for 2 actions"),
        ([[50, 0, 50]], STEP, {"warm_up": 2}, "warm_up must be from 1"),
        ([[50, 0, 50]], STEP, {"member": 8}, "member must be from 0 to 7"),
        ([[np.nan, 0, 50]], STEP, {}, "observations, row 0, column level"),
        ([[50, 0, 50], [50, np.nan, 50]], STEP, {}, "observations, row 1, column load"),
        ([[50, 0, 50]], [50, np.inf], {}, "actions, row 1, column action_valve"),
    ],
)
def test_invalid_inputs_are_named(model, observations, actions, options, message):
    with pytest.raises(errors.InputError, match=message):
        model.simulate(observations, actions, **options)


def test_a_run_without_a_model_or_the_seed_is_rejected(tmp_path):
    helpers.train("bc", tmp_path)
    with pytest.raises(errors.InputError, match="holds no dynamics model"):
        rem_tsrl.load_model(tmp_path)
    with pytest.raises(errors.InputError, match="no seed 3"):
        rem_tsrl.load_model(tmp_path, seed=3)
