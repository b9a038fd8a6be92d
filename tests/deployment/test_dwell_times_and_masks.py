"""Minimum on and off times and action masks, in Python, in the ONNX file and in rollouts."""

import dataclasses
import functools
import json

import jax
import numpy as np
import onnxruntime
import pandas as pd
import pytest

import rem_tsrl
from rem_tsrl import errors, specs
from rem_tsrl.data import dwell_times, features
from rem_tsrl.deployment import guards
from rem_tsrl.dynamics import History, rollouts
from tests import helpers

pytestmark = pytest.mark.filterwarnings("ignore::rem_tsrl.errors.OutsideLogWarning")
ALLOW_ALL = [True] * 5


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """Returns a policy that follows `demand`: its valve, pump and mode are off at a demand of 0."""
    workdir, demand = tmp_path_factory.mktemp("run"), np.tile([0, 1, 2, 0, 2, 1.0], 20)
    table = pd.DataFrame({"demand": demand, "action_valve": 100 * (demand > 0), "reward": 0})
    table["action_valve"] = table["action_valve"] + np.where(demand > 0, -demand / 2, 0)
    table["action_pump"] = np.where(demand > 0, "ON", "OFF")
    table["action_mode"] = np.array(["off", "cool", "heat"])[demand.astype(int)]
    table["timestamp"] = pd.date_range("2025-01-01", periods=len(table), freq="10min")
    settings = {"min_on_time": "action_pump=25m,action_mode=2,action_valve=2", "history": 1}
    settings |= {"min_off_time": "action_pump=2,action_mode=4", "action_low": 10}
    helpers.train("bc", workdir, table, steps=400, learning_rate=0.03, **settings)
    path = rem_tsrl.export(workdir, workdir / "policy.onnx", action_mask=True)
    return rem_tsrl.load_policy(workdir), onnxruntime.InferenceSession(path)


def run_steps(policy, session, demands, masks=None):
    """Returns the pump's and the mode's labels, and asserts that ONNX matches the policy."""
    memory, commands = policy.start(1), []
    for demand, mask in zip(demands, masks or [ALLOW_ALL] * len(demands), strict=True):
        inputs = {"observations": np.float32([[demand]]), "action_mask": np.array([mask])}
        _, next_memory, _ = session.run(None, inputs | {"memory": memory})
        actions, memory = policy.step([[demand]], memory, action_mask=[mask])
        np.testing.assert_allclose(next_memory, memory, atol=1e-3)
        commands.append(actions[0, 1:])
    return [" ".join(column) for column in np.transpose(commands)]


def test_each_label_lasts_its_minimum_time(run):
    pump, mode = run_steps(*run, [1, 0, 0, 0, 2, 2, 1, 1, 1])
    assert pump == "ON ON ON OFF OFF ON ON ON ON"
    assert mode == "cool cool off off off off cool cool cool"
    assert run_steps(*run, [1, 2, 2, 1, 1])[1] == "cool cool heat heat cool"
    metadata = run[1].get_modelmeta().custom_metadata_map
    assert json.loads(metadata["min_on_steps"]) == [2, 3, 2]


def test_a_mask_has_priority_over_minimum_times_and_a_failed_sensor(run):
    masks = [ALLOW_ALL, [True, False, False, True, False], [False, True, True, False, False]]
    assert run_steps(*run, [1, 1, np.nan], masks) == ["ON OFF ON", "cool heat cool"]


def test_a_mask_that_allows_no_label_is_reported(run):
    policy, session = run
    masks, observations = (
        np.array([ALLOW_ALL, [False, False, True, True, True]]),
        np.ones((2, 1), "f"),
    )
    inputs = {"observations": observations, "memory": policy.start(2), "action_mask": masks}
    actions, _, in_data = session.run(None, inputs)
    np.testing.assert_array_equal(*actions)
    assert in_data.tolist() == [True, False]
    with pytest.raises(errors.InputError, match=r"must have shape \(2, 5\)"):
        policy.step(observations, policy.start(2), action_mask=ALLOW_ALL)


def test_act_takes_the_best_allowed_action(tmp_path):
    helpers.train("rem", tmp_path)
    policy, observations = rem_tsrl.load_policy(tmp_path), np.zeros((2, 4))
    assert policy.act(observations, action_mask=np.eye(2)).tolist() == [0, 1]
    with pytest.raises(errors.InputError, match="allows no action in row 1"):
        policy.act(observations, action_mask=[[1, 0], [0, 0]])


def test_rollouts_limit_actions_as_the_guards_do(run):
    task, normalizer = run[0].task, run[0].normalizer
    rng, length = np.random.default_rng(0), task.memory_length
    choices = [10.0, 10.5, 60, 99], [0, 1], [0, 1, 2]
    actions = np.stack([rng.choice(values, (500, length + 1)) for values in choices], axis=-1)
    flags = np.arange(length)[None] >= rng.integers(length + 1, size=(500, 1))
    encode = functools.partial(features.encode_action, task, normalizer)

    def limit_both(actions, flags):
        memory = jax.numpy.concatenate([np.ones(length), flags, actions[:-1].ravel()])
        inputs = guards.guard_inputs(task, normalizer, [np.ones(1, "f")], memory)
        command = guards.guard_command(task, normalizer, actions[-1], inputs, None)
        history = History(None, jax.vmap(encode)(actions[:-1]), flags)
        rates = np.float32(normalizer.normalize_action_rates())
        limited = rollouts.limit_rates(task, history, encode(actions[-1]), rates)
        return command, encode(command), limited

    commands, expected, actual = jax.jit(jax.vmap(limit_both))(*map(np.float32, (actions, flags)))
    np.testing.assert_allclose(actual, expected, atol=1e-5)
    is_on = actions[..., 0] > 11
    has_just_opened = flags[:, -1] & is_on[:, -2] & ~(is_on[:, -3] & flags[:, -2])
    np.testing.assert_array_equal(commands[:, 0] > 11, is_on[:, -1] | has_just_opened)


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ("pump", "takes COLUMN=TIME"),
        ("pump=0", "above 0"),
        ("pump=soon", "takes COLUMN=TIME"),
        ("pump=10m", "has no dates"),
        ("pump=257", "the limit is 256"),
        ("pmp=2", "Unknown column 'pmp'"),
    ],
)
def test_an_invalid_time_is_named(entry, message):
    task = dataclasses.replace(
        helpers.create_vector_task(1), actions=(specs.Part("pump", "switch"),)
    )
    with pytest.raises(errors.InputError, match=message):
        dwell_times.resolve_dwell_times(task, (), (entry,), sample_period=0)
