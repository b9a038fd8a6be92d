"""The monitor, in Python and in the ONNX file."""

import dataclasses
import json
import shutil

import numpy as np
import onnxruntime
import pytest

import rem_tsrl
from rem_tsrl import cli, dynamics, errors
from rem_tsrl.deployment import calibration, monitor
from rem_tsrl.storage.workdir import Workdir
from tests import helpers
from tests.deployment import support
from tests.dynamics.support import simulate_lag

pytestmark = pytest.mark.filterwarnings("ignore::rem_tsrl.errors.OutsideLogWarning")
EPISODE_COUNT, FAULT_STEP = 32, 20


@pytest.fixture(scope="module")
def policy(monitored_run):
    return rem_tsrl.load_policy(monitored_run)


@pytest.fixture(scope="module")
def session(monitored_run, tmp_path_factory):
    path = rem_tsrl.export(monitored_run, tmp_path_factory.mktemp("onnx") / "policy.onnx")
    return onnxruntime.InferenceSession(path)


def run_plant(policy, step_count, inject_fault=None, session=None):
    """Applies the tight controller's commands. Returns each step's `in_data`, and the memory."""
    plant, memory, flags = support.Lag(EPISODE_COUNT, seed=1), policy.start(EPISODE_COUNT), []
    for step in range(step_count):
        observations = np.float32(plant.get_observations())
        valve = support.compute_tight_actions(observations)
        if inject_fault and step >= FAULT_STEP:
            inject_fault(plant, observations, valve, step - FAULT_STEP)
        if session:
            _, memory, in_data = session.run(None, {"observations": observations, "memory": memory})
        else:
            in_data = policy.in_data(observations, memory)
            _, memory = policy.step(observations, memory)
        flags.append(in_data)
        memory[:, -1] = valve
        plant.step(valve)
    return np.array(flags), memory


def change_gain(plant, observations, valve, step):
    plant.gain = 0.4


def test_a_healthy_plant_raises_no_alarm_under_another_controller(policy):
    assert policy.monitor.task.history > 1
    assert run_plant(policy, 500)[0].all()


@pytest.mark.parametrize("runs_onnx", [False, True])
def test_a_doubled_gain_raises_an_alarm_that_holds(policy, session, runs_onnx):
    def change_gain_briefly(plant, observations, valve, step):
        plant.gain = 0.4 if step < 50 else 0.2

    flags, memory = run_plant(policy, 150, change_gain_briefly, session if runs_onnx else None)
    assert flags[:FAULT_STEP].all()
    assert not flags[FAULT_STEP + 50 :].any()
    for alarms in policy.list_alarms(memory):
        assert alarms in ({"level": "gain_high"}, {"level": "prediction_error"})


@pytest.mark.parametrize(("index", "value"), [(0, 50.3), (1, 0.2)], ids=["output", "disturbance"])
def test_a_stuck_sensor_raises_an_alarm(policy, index, value):
    def hold_reading(plant, observations, valve, step):
        observations[:, index] = value

    flags, memory = run_plant(policy, FAULT_STEP + 15, hold_reading)
    assert not flags[-1].any()
    assert {support.COLUMNS[index]: "stuck"} in policy.list_alarms(memory)


def test_a_constant_set_point_and_one_jump_of_the_output_raise_no_alarm(policy):
    def perturb_level(plant, observations, valve, step):
        plant.target[:] = observations[:, 2] = 50
        plant.level += 3 * (step == 10)  # 20 standard deviations of the noise.

    assert run_plant(policy, 300, perturb_level)[0].all()


def test_missing_readings_restart_the_history_without_an_alarm(policy):
    def drop_readings(plant, observations, valve, step):
        if step % 30 < 14 or step % 30 == 17:
            observations[:, 0] = np.nan

    flags, memory = run_plant(policy, FAULT_STEP + 120, drop_readings)
    assert flags[FAULT_STEP:].sum(axis=0).tolist() == [60] * EPISODE_COUNT
    assert not any(policy.list_alarms(memory))


def test_commands_beyond_their_range_are_no_evidence(policy):
    def open_saturating_valve(plant, observations, valve, step):
        plant.pending = plant.pending.clip(40, 53)
        valve[:] = 100

    def ignore_command(plant, observations, valve, step):
        plant.pending = plant.pending.clip(40, 53)
        valve[:] = 60

    for inject_fault, has_alarm in (open_saturating_valve, False), (ignore_command, True):
        _, memory = run_plant(policy, FAULT_STEP + 15, inject_fault)
        assert list(map(bool, policy.list_alarms(memory))) == [has_alarm] * EPISODE_COUNT


def test_an_alarm_warns_and_lasts_until_it_is_reset(policy):
    _, memory = run_plant(policy, FAULT_STEP + 50, change_gain)
    observations = np.tile(np.float32([50, 0, 50]), (EPISODE_COUNT, 1))
    with pytest.warns(errors.OutsideLogWarning, match="no longer behaves as modelled"):
        actions, _ = policy.step(observations, memory)
    np.testing.assert_allclose(actions, policy.act(observations), rtol=1e-6)
    reset = policy.reset_monitor(memory, [1])
    assert np.flatnonzero(policy.in_data(observations, reset)).tolist() == [1]
    assert policy.in_data(observations, policy.reset_monitor(memory)).all()
    np.testing.assert_array_equal(reset[:, -1], memory[:, -1])


@pytest.mark.parametrize("value", [np.nan, -np.inf, 3e38, -9999])
def test_an_invalid_memory_entry_lasts_one_step_and_clears_no_alarm(policy, session, value):
    def step_twice(memory):
        memories = np.where(np.eye(len(memory), dtype=bool), np.float32(value), memory[None])
        inputs = {"observations": np.tile(np.float32([50, 0, 50]), (len(memory), 1))}
        _, memories, first = session.run(None, inputs | {"memory": memories})
        assert np.isfinite(memories).all()
        assert not first.any()
        return session.run(None, inputs | {"memory": memories})[2]

    assert step_twice(run_plant(policy, 5)[1][0]).all()
    memory = run_plant(policy, FAULT_STEP + 50, change_gain)[1][0]
    np.testing.assert_array_equal(step_twice(memory), (memory == 1) & (np.cumsum(memory == 1) == 1))


def test_the_metadata_describes_the_monitor_and_export_can_omit_it(
    monitored_run, policy, session, tmp_path
):
    assert json.loads(session.get_modelmeta().custom_metadata_map["monitor"]) == {
        "size": policy.start(1).shape[1] - 1,
        "tests": list(monitor.TESTS),
        "columns": support.COLUMNS,
    }
    cli.main(["export", f"--workdir={monitored_run}", f"--out={tmp_path}/a.onnx", "--nomonitor"])
    inputs = onnxruntime.InferenceSession(tmp_path / "a.onnx").get_inputs()
    assert [port.name for port in inputs] == ["observations"]


@dataclasses.dataclass(frozen=True)
class CustomModel(dynamics.ResidualEnsemble):
    name = "custom"


def test_a_custom_model_is_monitored_without_its_code_beside_a_history(tmp_path, fitted_ensemble):
    dataset, ensemble = fitted_ensemble
    helpers.train("bc", tmp_path, support.record_table(), history=3)
    ensemble = ensemble._replace(model=CustomModel(dataset.task, steps=1))
    calibration.store_monitor(Workdir(tmp_path), [0], dataset, ensemble)
    policy = rem_tsrl.load_policy(tmp_path)
    assert policy.monitor.ensemble.model.name == "linear_surrogate"
    assert run_plant(policy, 200)[0].all()
    assert not run_plant(policy, FAULT_STEP + 50, change_gain)[0][-1].any()


@pytest.mark.long
def test_auto_stores_a_monitor_and_the_model_of_a_custom_class(tmp_path):
    name = "linear_model:LinearModel"  # From the manual.
    settings = {"steps": 4, "model_steps": 300, "dynamics_models": name, "progress": False}
    rem_tsrl.train(data=simulate_lag(), workdir=tmp_path, **settings)
    assert rem_tsrl.load_policy(tmp_path).monitor
    with pytest.raises(errors.InputError, match=f"Give dynamics_model='{name}'"):
        rem_tsrl.load_model(tmp_path)
    response = rem_tsrl.load_model(tmp_path, dynamics_model=name).simulate([50], np.full(50, 0.2))
    assert response[-1, 0] == pytest.approx(70, abs=2)


@pytest.mark.long
def test_evaluation_in_a_validated_model_adds_a_monitor(tmp_path):
    helpers.train("bc", tmp_path, simulate_lag(), model_steps=300)
    assert not rem_tsrl.load_policy(tmp_path).monitor
    rem_tsrl.evaluate(tmp_path, data=simulate_lag())
    assert rem_tsrl.load_policy(tmp_path).monitor
    response = rem_tsrl.load_model(tmp_path).simulate([50], np.full(50, 0.2))
    assert response[-1, 0] == pytest.approx(70, abs=2)


def test_a_damaged_monitor_is_named_and_that_of_a_deleted_run_is_ignored(monitored_run, tmp_path):
    helpers.train("bc", tmp_path, support.record_table(2999), history=1)
    path = shutil.copy(monitored_run / "monitor-0.npz", tmp_path)
    assert rem_tsrl.load_policy(tmp_path).monitor is None
    with open(path, "r+b") as file:
        file.seek(5000)
        file.write(b"damage")
    with pytest.raises(errors.InputError, match="monitor-0.npz is damaged"):
        rem_tsrl.load_policy(tmp_path)


def test_thresholds_extrapolate_an_exponential_tail():
    sums = np.random.default_rng(0).exponential([1, 3], (10_000, 50, 2))
    expected = np.log(1e7) * np.array([1, 3])
    np.testing.assert_allclose(calibration.estimate_thresholds(sums).mean(axis=0), expected, 0.05)
