import dataclasses

import numpy as np
import pandas as pd
import pytest

import rem_tsrl
from experiments import plants
from experiments.plants import loops
from rem_tsrl import errors
from rem_tsrl.dynamics import column_roles
from tests.dynamics.support import analyze_data

TRACKING = "-POWER(next_level - target, 2)"


def simulate_loop(targets, hidden_gain=0.0, noise=0.0, rate_limit=np.inf, inflow_gain=0.0):
    """A PI loop on a lag. The operator may also compensate a load that the table omits."""
    rng, level, integral, valve, rows = np.random.default_rng(0), 0.0, 0.0, 0.0, []
    for target in targets:
        load = hidden_gain * rng.normal()
        integral += 0.05 * (target - level)
        command = 0.5 * (target - level) + integral + load + noise * rng.normal()
        valve = np.clip(command, valve - rate_limit, valve + rate_limit)
        rows.append((level, target, valve))
        level += 0.3 * (valve - 1.3 * load + inflow_gain * target - level) + rng.normal(0, 0.02)
    return pd.DataFrame(rows, columns=["level", "target", "valve"])


def analyze_loop(frame, **options):
    table = rem_tsrl.load_dataset(frame, action_keys=["valve"], reward=TRACKING)
    return analyze_data(table, **options)


STEPS = np.random.default_rng(1).normal(size=40).repeat(60)
RAMPS = np.convolve(STEPS, np.ones(20) / 20, "same")


@pytest.mark.parametrize("targets", [STEPS, RAMPS], ids=["steps", "ramps"])
def test_a_tracked_set_point_excites_a_noiseless_loop(targets):
    dataset = analyze_loop(simulate_loop(targets))
    assert column_roles.list_column_roles(dataset)["set_points"] == ["target=level"]
    assert dataset.plant_inputs.tolist() == [True, False]
    assert dataset.reward_inputs.tolist() == [True, True]
    assert dataset.excitation.is_complete
    assert not dataset.action_noise.is_complete
    assert dataset.confounded_actions == []


def test_setpoints_overrides_the_detection():
    frame = simulate_loop(STEPS)
    assert not analyze_loop(frame, setpoints="none").excitation.is_complete
    frame = simulate_loop(np.convolve(STEPS, np.hanning(150) / 75, "same"))
    assert analyze_loop(frame).structure.loops == ()
    assert analyze_loop(frame, setpoints="TARGET=level").structure.loops == ((1, 0),)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"setpoints": "target"}, "SETPOINT=MEASUREMENT"),
        ({"setpoints": "target=lever"}, "lever"),
        ({"setpoints": "target=target"}, "target twice"),
        ({"setpoints": "target=level", "exogenous": "level"}, "contradicts"),
    ],
)
def test_invalid_setpoints_are_named(options, message):
    with pytest.raises(errors.InputError, match=message):
        analyze_loop(simulate_loop(STEPS), **options)


def test_a_column_with_a_direct_effect_on_the_plant_is_no_set_point():
    assert analyze_loop(simulate_loop(STEPS, noise=0.2, inflow_gain=0.5)).structure.loops == ()


@pytest.mark.parametrize("hidden_gain", [0.1, 1.0])
def test_set_point_moves_do_not_hide_an_unrecorded_load(hidden_gain):
    dataset = analyze_loop(simulate_loop(STEPS, hidden_gain), setpoints="target=level")
    assert dataset.confounded_actions == ["valve"]


def test_set_point_moves_confirm_the_effect_of_a_noisy_action():
    assert analyze_loop(simulate_loop(STEPS, noise=0.2)).confounded_actions == []


def test_only_the_loop_whose_set_point_moves_is_excited():
    class OneMovingZone(loops.CoupledZones):
        set_point_range = (190.0, 205.0), (210.0, 205.0)
        dataset_episodes = 8

    excitation = analyze_data(plants.record_dataset(OneMovingZone())).excitation
    (direction,) = excitation.directions.T[excitation.residual_std > 0]
    np.testing.assert_allclose(np.abs(direction), [1, 0], atol=0.01)


def test_a_rate_limit_is_lifted_unless_the_data_or_the_user_shows_it():
    def is_lifted(frame, stated_rates=()):
        dataset = analyze_loop(frame)
        lifted = dataset.lift_rate_limits(stated_rates)
        return (lifted.normalizer.action_rate > dataset.normalizer.action_rate).item()

    assert is_lifted(simulate_loop(STEPS))
    assert not is_lifted(simulate_loop(STEPS), ["Valve=0.1"])
    assert not is_lifted(simulate_loop(STEPS, rate_limit=0.3))


def test_the_history_is_no_longer_than_the_rows_support():
    plant = dataclasses.replace(loops.Dryer(), move_probability=0.05)
    arrays = {key: values[:600] for key, values in plants.record_dataset(plant).items()}
    assert 1 < analyze_data(arrays).task.input_size <= 60


def test_valves_on_a_schedule_move_the_room_and_not_the_weather():
    rng, hours, rows = np.random.default_rng(1), np.arange(96 * 40) / 4 % 24, []
    sun = np.sin(np.pi * (hours - 6) / 13).clip(0) * rng.uniform(0.3, 1, 40).repeat(96)
    room, outdoor, front, integral = 21.0, 10.0, 0.0, 0.0
    for is_occupied, sunshine in zip((hours > 7) & (hours < 18), sun, strict=True):
        error = 19.5 + 2 * is_occupied - round(room, 1)
        integral = np.clip(integral + 3 * error, 0, 100)
        valve = np.clip(30 * error + integral + rng.normal(0, 2), 0, 100)
        rows.append((valve, round(room, 1), round(outdoor, 1)))
        front = rng.normal(0.998 * front, 0.15)
        outdoor += 0.1 * (4 + front + 10 * sunshine - outdoor) + rng.normal(0, 0.05)
        room += 0.005 * (outdoor - room) + 0.0015 * valve + 0.03 * sunshine + rng.normal(0, 0.02)
    frame = pd.DataFrame(rows, columns=["valve", "room", "outdoor"])
    table = rem_tsrl.load_dataset(frame, action_keys=["valve"], reward="-valve - ABS(room - 21)")
    roles = column_roles.list_column_roles(analyze_data(table))
    assert (roles["outputs"], roles["uncertain"]) == (["room"], [])


@pytest.mark.parametrize("run", ["AugmentedPCA", "AugmentedARX", "ConstrainedML2"])
def test_the_set_points_of_a_real_predictive_controller_are_found(real_data, run):
    path = real_data / f"tclab_closed_loop/{run}.csv"
    reward = "-POWER(next_T1 - SP1, 2) - POWER(next_T2 - SP2, 2)"
    dataset = analyze_data(rem_tsrl.load_dataset(path, action_keys=["Q1", "Q2"], reward=reward))
    roles = column_roles.list_column_roles(dataset)
    assert (roles["outputs"], roles["set_points"]) == (["T1", "T2"], ["SP1=T1", "SP2=T2"])
    assert dataset.confounded_actions == []
