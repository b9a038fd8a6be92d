import numpy as np
import pandas as pd
import pytest

import rem_tsrl
from experiments import plants
from experiments.plants import process
from rem_tsrl.dynamics import ridge, transitions
from tests import helpers
from tests.dynamics.support import analyze_data


def test_history_unused_sensors_and_disturbances_are_identified():
    tank = plants.PaddedPlant(process.Tank(3, delay=5), 6)
    dataset = analyze_data(plants.record_dataset(tank))
    structure = dataset.structure
    assert (dataset.task.history, structure.state_history, structure.behavior_history) == (8, 1, 1)
    assert dataset.task.ignored == tuple(range(5, 14))
    # The draw and the feed temperature are exogenous.
    assert structure.endogenous.tolist() == [True, True, False, False, True]


@pytest.mark.parametrize(("noise", "expected"), [(10, 0.2), (1, 0.04), (0, 0)])
def test_excitation_is_what_the_history_leaves_unexplained(noise, expected):
    dataset = analyze_data(plants.record_dataset(process.Tank(noise=noise)))
    assert dataset.excitation.residual_std.min() == pytest.approx(expected, rel=0.35)


def test_the_clone_of_a_pi_loop_is_exact_and_the_loop_has_no_action_noise():
    dataset = analyze_data(plants.record_dataset(process.PiLoop()))
    model, rows = dataset.linear_behavior, np.flatnonzero(dataset.transitions.age > 0)
    inputs = transitions.gather_inputs(dataset.task, dataset.transitions, rows)
    cloned = ridge.apply_regression(model.coefficients, model.standardizer(inputs))
    assert (dataset.structure.behavior_has_memory, dataset.structure.behavior_history) == (True, 2)
    np.testing.assert_allclose(cloned, dataset.transitions.action[rows], atol=1e-3)
    assert not dataset.action_noise.residual_std.any()


def test_returns_that_depend_on_the_weather_are_exogenous():
    assert analyze_data(plants.record_dataset(process.MildDays())).structure.exogenous_share > 0.9


def test_stated_columns_override_the_tests():
    arrays = plants.record_dataset(process.Tank())
    structure = analyze_data(arrays, exogenous=("4",), endogenous=("2",)).structure
    assert structure.possibly_endogenous[[2, 4]].tolist() == [True, False]


def test_unused_columns_of_a_wide_table_are_found():
    arrays = helpers.create_arrays(rows=3000, observation=(70,))
    dataset = analyze_data(arrays | {"rewards": arrays["observations"][:, [5, 41]].sum(axis=1)})
    assert dataset.task.state_columns == (5, 41)


def test_a_set_point_is_adjustable_only_if_a_formula_shows_that_the_reward_ignores_it():
    arrays = plants.record_dataset(process.PiLoop())
    level, target = arrays["observations"].T
    frame = pd.DataFrame({"level": level, "target": target, "action": arrays["actions"][:, 0]})
    frame["timeout"] = arrays["timeouts"]
    for reward, is_adjustable in [("-action", True), ("-ABS(level - target)", False)]:
        dataset = analyze_data(rem_tsrl.load_dataset(frame, reward=reward))
        assert dataset.structure.set_points.tolist() == [False, is_adjustable]
    on_target = frame.assign(reward=np.abs(level - target) < 0.05)  # No regression sees this.
    assert not analyze_data(on_target.astype(float)).structure.set_points.any()


def test_a_nonlinear_policy_on_a_smooth_plant_has_no_memory():
    """Its past actions predict the next one far better than a polynomial of the state does."""
    rng = np.random.default_rng(0)
    angles = np.cumsum(0.05 + rng.normal(0, 0.002, 6000))
    states = np.column_stack([np.sin(angles), np.cos(angles)])
    arrays = {"observations": states, "actions": np.sin(5 * angles) + rng.normal(0, 0.03, 6000)}
    structure = analyze_data(
        arrays | {"rewards": states.sum(axis=1), "terminals": 0 * angles}
    ).structure
    assert structure.behavior_history > 1
    assert not structure.behavior_has_memory


def test_an_expert_hopper_has_no_memory(real_data):
    structure = analyze_data(real_data / "d4rl_10k/hopper-expert-v2-ratio-100.npy").structure
    assert not structure.behavior_has_memory


def test_only_a_table_has_actions_whose_variation_is_of_unknown_origin():
    rng = np.random.default_rng(0)
    level, load = rng.normal(size=(2, 1000))
    actions = {
        "valve": load - 0.1 * level,
        "fan": 2 * level,
        "pump": rng.choice(["on", "off"], 1000),
    }
    table = rem_tsrl.load_dataset(
        pd.DataFrame({"level": level, **actions}), action_keys=list(actions), reward="level"
    )
    assert set(analyze_data(table).confounded_actions) == {"valve", "pump"}
    assert analyze_data(table, randomized="VALVE").confounded_actions == ["pump"]
    assert analyze_data(table, randomized="all").confounded_actions == []
    arrays = {"observations": level, "actions": load, "rewards": level, "terminals": 0 * level}
    assert analyze_data(arrays).confounded_actions == []
