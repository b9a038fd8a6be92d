"""The guards on readings and commands, in Python and in the ONNX file."""

import json

import numpy as np
import onnxruntime
import pandas as pd
import pytest

import rem_tsrl
from rem_tsrl import errors
from tests import helpers

pytestmark = pytest.mark.filterwarnings("ignore::rem_tsrl.errors.OutsideLogWarning")


def create_table():
    """Returns a table whose valve tracks the level, by at most 2 a step. `volts` is constant."""
    level = np.abs(np.arange(400.0) % 100 - 50)
    columns = {"level": level, "volts": 480.0, "mode": np.where(level > 25, "day", "night")}
    actions = {"action_valve": 2 * level, "action_pump": np.where(level > 25, "ON", "OFF")}
    return pd.DataFrame(columns | actions | {"reward": -level})


def train_and_export(workdir, **settings):
    helpers.train("bc", workdir, create_table(), steps=300, learning_rate=0.02, **settings)
    path = rem_tsrl.export(workdir, workdir / "policy.onnx")
    return rem_tsrl.load_policy(workdir), onnxruntime.InferenceSession(path)


@pytest.fixture(scope="module")
def history_run(tmp_path_factory):
    return train_and_export(tmp_path_factory.mktemp("run"), history=2)


def run_steps(policy, session, rows):
    """Returns the valve's commands and `in_data`, and asserts that ONNX matches the policy."""
    memory, commands, flags = policy.start(1), [], []
    for level, volts, mode in rows:
        index = {"day": 0, "night": 1}.get(mode, np.nan)
        inputs = {"observations": np.float32([[level, volts, index]]), "memory": memory}
        onnx_actions, next_memory, (in_data,) = session.run(None, inputs)
        frame = pd.DataFrame({"level": [level], "volts": [volts], "mode": [mode]})
        actions, memory = policy.step(frame, memory)
        python_actions = [actions["action_valve"][0], actions["action_pump"][0] == "ON"]
        np.testing.assert_allclose(onnx_actions[0], python_actions, atol=1e-3, equal_nan=False)
        np.testing.assert_allclose(next_memory, memory, atol=1e-3, equal_nan=False)
        assert policy.in_data(frame).tolist() == [in_data]
        commands.append(python_actions[0])
        flags.append(bool(in_data))
    return np.array(commands), flags


def test_a_policy_with_a_history_has_the_datasets_rate_limit(history_run):
    commands, flags = run_steps(*history_run, [(0, 480, "night")] + [(50, 480, "day")] * 3)
    np.testing.assert_allclose(np.diff(commands), 2, atol=1e-4)
    assert all(flags)


def test_action_rate_limits_a_policy_without_a_history(tmp_path):
    policy, session = train_and_export(tmp_path, action_rate="ACTION_valve=7")
    commands, _ = run_steps(policy, session, [(50, 480, "day")] + [(0, 480, "night")] * 3)
    np.testing.assert_allclose(np.diff(commands), -7, atol=1e-4)
    assert json.loads(session.get_modelmeta().custom_metadata_map["action_rate"]) == [7]


@pytest.mark.parametrize(
    "fault",
    [(np.nan, 480, "day"), (np.inf, 480, "day"), (-9999, 480, "day"), (30, 480, "holiday")],
)
def test_a_failed_sensor_repeats_the_last_command_until_it_recovers(history_run, fault):
    commands, flags = run_steps(*history_run, [(30, 480, "day"), fault, fault, (45, 480, "day")])
    assert flags == [True, False, False, True]
    assert commands[0] == commands[1] == commands[2] < commands[3]


def test_an_invalid_first_reading_gives_a_command_within_bounds(history_run):
    policy, _ = history_run
    with pytest.warns(errors.OutsideLogWarning):
        actions, _ = policy.step(create_table()[:1].assign(level="Bad"), policy.start(1))
    assert 0 <= actions["action_valve"][0] <= 100


@pytest.mark.parametrize("volts", [0, np.nan, 1e30])
def test_an_unused_sensor_has_no_effect(history_run, volts):
    expected = run_steps(*history_run, [(30, 480, "day"), (31, 480, "day")])
    actual = run_steps(*history_run, [(30, volts, "day"), (31, volts, "day")])
    np.testing.assert_equal(actual, expected)
    assert history_run[0].unused == ["volts"]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"action_rate": "action_valve"}, "COLUMN=STEP"),
        ({"action_rate": "action_valve=0"}, "above 0"),
        ({"action_rate": "action_pump=1"}, "is discrete"),
        ({"action_rate": "valve=1"}, "Unknown column 'valve'"),
        ({"exogenous": "levl"}, "Unknown column 'levl'"),
        ({"exogenous": "level", "endogenous": "level"}, "cannot be both"),
        ({"report": "page.txt"}, "must end in .html"),
        ({"onnx": "policy.txt"}, "must end in .onnx"),
    ],
)
def test_an_invalid_flag_is_rejected_before_training(tmp_path, settings, message):
    with pytest.raises(errors.InputError, match=message):
        helpers.train("bc", tmp_path, create_table(), **settings)
    assert not (tmp_path / "config.json").exists()


@pytest.fixture(scope="module")
def narrow_run(tmp_path_factory):
    """Returns a policy with a history of 3, whose valve was logged from 35 to 65."""
    workdir, table = tmp_path_factory.mktemp("run"), create_table()
    table["action_valve"] = 35 + 0.3 * table["action_valve"]
    helpers.train("bc", workdir, table, history=3)
    path = rem_tsrl.export(workdir, workdir / "policy.onnx")
    return rem_tsrl.load_policy(workdir), onnxruntime.InferenceSession(path)


def step_both(policy, session, memory, level=30.0):
    """Returns the ONNX outputs for one step from each memory, and asserts that Python agrees."""
    rows = np.tile(np.float32([level, 480, 0]), (len(memory), 1))
    actions, next_memory, in_data = session.run(None, {"observations": rows, "memory": memory})
    expected = policy.step_unchecked(rows, memory)
    np.testing.assert_allclose(actions, expected[0], atol=1e-3, equal_nan=False)
    np.testing.assert_allclose(next_memory, expected[1], atol=1e-3, equal_nan=False)
    np.testing.assert_array_equal(in_data, policy.in_data(rows, memory))
    return actions, next_memory, in_data


def create_full_memory(policy, session):
    memory = policy.start(1)
    for _ in range(2):
        _, memory, _ = step_both(policy, session, memory)
    return memory


@pytest.mark.parametrize("level", [30.0, np.nan])
@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf, 3e38, -9999])
def test_an_invalid_memory_entry_is_reported_and_lasts_one_step(narrow_run, value, level):
    memory = create_full_memory(*narrow_run)  # 2 steps of 3 readings, 2 flags, 2 of 2 actions.
    memories = np.where(np.eye(12, dtype=bool), np.float32(value), memory)
    actions, next_memories, in_data = step_both(*narrow_run, memories, level)
    assert ((actions >= [35, 0]) & (actions <= [65, 1])).all()
    unused_entries = [1, 4] if np.isfinite([value, level]).all() else []
    assert np.flatnonzero(in_data).tolist() == unused_entries
    assert (np.abs(next_memories) <= 480).all()
    assert step_both(*narrow_run, next_memories)[2].all()


@pytest.mark.parametrize("index", [2, 6, 7, 11], ids=["category", "flag", "last flag", "switch"])
@pytest.mark.parametrize("value", [0.5, 2, -1])
def test_a_memory_entry_that_is_no_label_index_is_reported(narrow_run, index, value):
    memory = create_full_memory(*narrow_run)
    memory[0, index] = value
    assert not step_both(*narrow_run, memory)[2][0]
    assert step_both(*narrow_run, memory, level=np.nan)[0][0, 1] in (0, 1)


def test_the_rate_limit_survives_an_invalid_reading_in_the_memory(narrow_run):
    memories = np.tile(create_full_memory(*narrow_run), (2, 1))
    memories[:, 3], memories[:, 10] = np.nan, [36, 64]
    actions, _, _ = step_both(*narrow_run, memories)
    np.testing.assert_allclose(actions[:, 0], [36, 64], atol=0.601)


@pytest.mark.parametrize("level", [30.0, np.nan])
@pytest.mark.parametrize(("applied", "expected"), [(0, 35), (100, 65)])
def test_the_range_has_priority_over_the_rate_limit(narrow_run, applied, expected, level):
    policy, session = narrow_run
    memory = create_full_memory(policy, session)
    memory[0, 10] = applied
    actions, _, in_data = step_both(policy, session, memory, level)
    assert (actions[0, 0], in_data[0]) == (expected, level == 30)
    assert session.get_modelmeta().custom_metadata_map["action_limit_priority"] == '"range"'


@pytest.mark.parametrize("container", [dict, pd.DataFrame])
@pytest.mark.parametrize(("valve", "pump"), [(np.nan, "ON"), (1e300, "ON"), (50.0, "TRIPPED")])
def test_invalid_last_actions_warn_and_do_not_stop_the_loop(narrow_run, container, valve, pump):
    policy, row = narrow_run[0], create_table()[:1]
    memory = create_full_memory(*narrow_run)
    last_actions = container({"action_valve": [valve], "action_pump": [pump]})
    with pytest.warns(errors.OutsideLogWarning):
        actions, _ = policy.step(row, memory, last_actions)
    assert 35 <= actions["action_valve"][0] <= 65
    assert policy.in_data(row, memory)[0]
    assert not policy.in_data(row, memory, last_actions)[0]


def test_an_invalid_pixel_gives_a_finite_command(tmp_path):
    arrays = helpers.create_arrays(rows=50, observation=(5, 5, 1))
    images = np.float32(arrays["observations"] / 255)
    helpers.train("bc", tmp_path, arrays | {"observations": images}, history=2)
    session = onnxruntime.InferenceSession(rem_tsrl.export(tmp_path, tmp_path / "policy.onnx"))
    memory = rem_tsrl.load_policy(tmp_path).start(3)
    _, memory, _ = session.run(None, {"observations": images[:3], "memory": memory})
    for value in (np.nan, np.inf, -3e38):
        images[0, 0, 0] = memory[1, 0] = value
        actions, memory, in_data = session.run(None, {"observations": images[:3], "memory": memory})
        assert np.isfinite(np.hstack([actions, memory])).all()
        assert in_data.tolist() == [False, False, True]
