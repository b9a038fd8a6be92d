"""`evaluate` on a controller that no run trained."""

import dataclasses
import functools
import json
import pathlib
import shutil

import numpy as np
import onnx
import pytest

import rem_tsrl
from rem_tsrl import errors, ope, specs
from rem_tsrl.ope import controllers
from tests.dynamics import support

TASK = specs.Task(
    (specs.Part("level", "vector"), specs.Part("mode", "category", labels=("day", "night"))),
    (specs.Part("valve", "continuous"), specs.Part("pump", "switch", labels=("off", "on"))),
)
UNLIMITED = np.array([[-np.inf], [np.inf]])


class Recorder:
    """Returns the sum of the observations and the applied actions that it has received."""

    def start(self, episodes):
        return {"total": np.zeros((episodes, 1))}

    def step(self, observations, memory, last_actions=None):
        total = memory["total"] + observations + (0 if last_actions is None else last_actions)
        return total, {"total": total}


@functools.cache
def analyze_lag():
    return support.analyze_data(support.simulate_lag(rows=600, length=200))


def save_linear_model(path, weights, batch_size="batch", **metadata):
    ports = [
        [onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, [batch_size, size])]
        for name, size in zip(("x", "y"), np.shape(weights), strict=True)
    ]
    graph = onnx.helper.make_graph(
        [onnx.helper.make_node("MatMul", ["x", "w"], ["y"])],
        "linear",
        *ports,
        [onnx.numpy_helper.from_array(np.float32(weights), "w")],
    )
    model = onnx.helper.make_model(
        graph, opset_imports=[onnx.helper.make_opsetid("", 17)], ir_version=8
    )
    onnx.helper.set_model_props(model, {key: json.dumps(item) for key, item in metadata.items()})
    onnx.save(model, path)
    return path


def test_the_memory_is_warmed_up_on_its_own_episode_with_the_logged_actions():
    data, dataset = support.simulate_lag(rows=600, length=200), analyze_lag()
    controller = controllers.load_controller(Recorder, dataset.task, UNLIMITED)
    rows = np.array([204, 0, 3, 199, 3])  # Each episode has 199 transitions.
    encoded = ope.compute_actions(controller, dataset, rows)[:, 0]
    low, high = dataset.normalizer.action_low, dataset.normalizer.action_high
    steps = [(200, 205), (0, 0), (0, 3), (200, 200), (0, 3)]
    expected = [sum(data["observations"][a : b + 1]) + sum(data["actions"][a:b]) for a, b in steps]
    np.testing.assert_allclose(low + (encoded + 1) / 2 * (high - low), expected, rtol=1e-4)


@pytest.mark.long
def test_evaluate_finds_the_value_of_a_function_an_object_and_a_file(tmp_path):
    class Constant:
        def start(self, episodes):
            return np.zeros(episodes)

        def step(self, observations, memory):
            return np.full(len(observations), 0.2), memory + 1

    data = support.simulate_lag()
    data["rewards"] -= 5
    evaluate = functools.partial(rem_tsrl.evaluate, data=data, gamma=0.9, model_steps=300)
    result = evaluate(policy=Constant())
    # The level approaches 0.2 with the pole 0.9, from a mean of 0.
    assert result["difference"]["value"] == pytest.approx(0.2 * (10 - 1 / 0.19), rel=0.15)
    assert (result["outcome"], result["seed"], result["method"]) == ("better", None, "model_based")
    assert evaluate(policy=lambda x: 0 * x + 0.2)["value"] == pytest.approx(result["value"])
    assert evaluate(policy=lambda x: 0 * x + 1.5)["outcome"] == "leaves_log"
    assert evaluate(policy=save_linear_model(tmp_path / "a.onnx", [[-0.005]]))["outcome"] == "worse"


@pytest.mark.parametrize(
    ("policy", "message"),
    [
        (lambda x: np.zeros((len(x), 2)), r"shape \(batch\), not float64 \(37, 2\)"),
        (lambda x: np.zeros(1), "returned 1 actions for 37 observations"),
        (lambda x: x * np.nan, r"returned nan for the action column 0 at the observation \[50.0\]"),
        (lambda x: x[:, 3], r"raised IndexError at .*test_controllers.py:\d+"),
        (3, "is not a function"),
        ("runs/tank", "FILE.onnx or module:name"),
        ("absent.onnx", "absent.onnx does not exist"),
        ("math:absent", "has no 'absent'"),
    ],
)
def test_an_invalid_controller_is_named_before_any_model_is_fitted(policy, message, monkeypatch):
    monkeypatch.delattr("rem_tsrl.dynamics.analysis.analyze_dataset")
    with pytest.raises(errors.InputError, match=message):
        rem_tsrl.evaluate(policy=policy, data=support.simulate_lag(rows=300))


def test_an_object_must_return_actions_and_a_memory_with_a_row_for_each_episode():
    recorder, task = Recorder(), analyze_lag().task
    recorder.step = lambda observations, memory: observations
    controller = controllers.load_controller(recorder, task, UNLIMITED)
    with pytest.raises(errors.InputError, match=r"the tuple \(actions, memory\)"):
        controller.step(np.zeros((2, 1)), controller.start(2))
    with pytest.raises(errors.InputError, match=r"each of the 2 episodes, but one has the shape"):
        dataclasses.replace(controller, start_function=lambda _: 0.0).start(2)


@pytest.mark.parametrize("arguments", [{}, {"workdir": "run", "policy": abs}, {"policy": abs}])
def test_evaluate_needs_a_run_or_a_controller_with_a_dataset(arguments):
    with pytest.raises(errors.InputError, match="--policy"):
        rem_tsrl.evaluate(**arguments)


@pytest.mark.parametrize("batch_size", ["batch", 1])
def test_a_plain_file_gets_all_columns_in_order_and_is_clipped(tmp_path, batch_size):
    task = dataclasses.replace(TASK, actions=TASK.actions[:1])
    path = save_linear_model(tmp_path / "a.onnx", [[1], [10]], batch_size)
    controller = controllers.load_controller(path, task, np.array([[0], [12]]))
    actions, _ = controller.step(np.float32([[1, 1], [2, 0], [5, 1]]), controller.start(3))
    assert actions.tolist() == [[11], [2], [12]]
    with pytest.raises(errors.InputError, match="takes 3 numbers .* the dataset has 2"):
        controllers.load_controller(save_linear_model(path, np.ones((3, 1))), task, UNLIMITED)


def test_an_exported_file_gets_its_columns_and_labels_by_name(tmp_path):
    level, mode = TASK.observations
    observations = [mode._replace(labels=("night", "day")), specs.Part("spare", "vector"), level]
    metadata = {
        "observation_parts": [part._asdict() for part in observations],
        "action_parts": [part._asdict() for part in reversed(TASK.actions)],
        "policy_checksum": "0",
    }
    weights = [[1, 0], [0, 0], [0, 2]]  # The pump is on by day, and the valve is twice the level.
    path = save_linear_model(
        tmp_path / "a.onnx", weights, unused_observations=["spare"], **metadata
    )
    controller = controllers.load_controller(path, TASK, UNLIMITED)
    assert controller.step(np.float32([[3, 0], [4, 1]]), None)[0].tolist() == [[6, 1], [8, 0]]
    with pytest.raises(errors.InputError, match=r"needs \['spare'\]"):
        controllers.load_controller(save_linear_model(path, weights, **metadata), TASK, UNLIMITED)


def test_an_exported_policy_with_a_history_acts_as_the_policy_does(tmp_path):
    run = shutil.copytree(
        pathlib.Path(__file__).parents[1] / "fixtures/format_3/held", tmp_path / "a"
    )
    policy = rem_tsrl.load_policy(run)
    assert policy.task.history > 1
    path = rem_tsrl.export(run, tmp_path / "a.onnx", allow_unverified=True)
    controller = controllers.load_controller(path, policy.task, UNLIMITED)
    low, high = policy.normalizer.lowest, policy.normalizer.highest
    observations = np.float32(np.random.default_rng(0).uniform(low, high, (3, 2, len(low))))
    applied, memories = None, [policy.start(2), controller.start(2)]
    for batch in observations:
        expected, memories[0] = policy.step(batch, memories[0], applied)
        actions, memories[1] = controller.step(batch, memories[1], applied)
        np.testing.assert_allclose(actions, expected, atol=1e-3)
        applied = np.tile(policy.normalizer.action_low, (2, 1))
