"""D4RL's Adroit and AntMaze simulators."""

import h5py
import numpy as np
import pytest

from rem_tsrl import envs
from rem_tsrl.data.readers import antmaze


def measure_step_error(simulator, rows, indices, set_object_pose=lambda index: None):
    """Returns each step's largest observation error, in standard deviations, and its reward."""
    steps = []
    for index in indices:
        simulator.reset()
        set_object_pose(index)
        simulator.gymnasium.unwrapped.set_state(rows["qpos"][index], rows["qvel"][index])
        steps.append(simulator.step(rows["actions"][index]))
    residuals = np.abs([step.observation for step in steps] - rows["observations"][indices + 1])
    errors = residuals / rows["observations"].std(axis=0).clip(1e-3)
    return errors.max(axis=1), np.array([step.reward for step in steps])


def read_rows(path):
    with h5py.File(path) as file:
        arrays = {key: file[key][:] for key in ("observations", "actions", "rewards", "timeouts")}
        return arrays | {key: values[:] for key, values in file["infos"].items()}


def run_episode(simulator, choose_action):
    steps = [simulator.reset()]
    while not steps[-1].last():
        steps.append(simulator.step(choose_action(steps[-1].observation)))
    return steps[1:]


@pytest.mark.parametrize("quality", ["human", "expert"])
@pytest.mark.parametrize("task", ["pen", "door"])
def test_an_adroit_step_reproduces_the_logged_one(real_data, task, quality):
    rows = read_rows(real_data / f"d4rl_hdf5/{task}-{quality}-v1.hdf5")
    simulator = envs.create_environment(f"d4rl/{task}")
    model = simulator.gymnasium.unwrapped.model

    def set_object_pose(index):
        if task == "pen":
            model.body("target").quat = rows["desired_orien"][index]
        else:
            model.body("frame").pos = rows["door_body_pos"][index]

    indices = np.flatnonzero(rows["timeouts"] == 0)
    errors, rewards = measure_step_error(simulator, rows, indices, set_object_pose)
    assert np.median(errors) < 1e-6
    assert np.mean(errors < 1e-3) > 0.97
    assert np.quantile(np.abs(rewards - rows["rewards"][indices]), 0.99) < 1e-3


@pytest.mark.parametrize("task", ["antmaze-umaze", "antmaze-umaze-diverse"])
def test_an_antmaze_step_reproduces_the_logged_one(real_data, task):
    rows = read_rows(real_data / f"d4rl_hdf5/{task}-v0.hdf5")
    rows["qpos"], rows["qvel"] = np.hsplit(rows["observations"], [15])
    indices = np.flatnonzero(~antmaze.is_reset(rows["observations"][:-1], rows["observations"][1:]))
    errors, _ = measure_step_error(envs.create_environment(f"d4rl/{task}"), rows, indices[::3])
    assert np.median(errors) < 1e-4
    assert np.mean(errors < 1e-3) > 0.95


def test_the_door_expert_succeeds_and_scores_about_100(real_data):
    with h5py.File(real_data / "d4rl_hdf5/door-expert-v1.hdf5") as file:
        layers = [file[f"metadata/policy/{name}"] for name in ("fc0", "fc1", "last_fc")]
        *hidden_layers, (weight, bias) = [(row["weight"][:], row["bias"][:]) for row in layers]

    def compute_action(features):
        for hidden_weight, hidden_bias in hidden_layers:
            features = np.tanh(hidden_weight @ features + hidden_bias)
        return weight @ features + bias

    simulator = envs.create_environment("d4rl/door")
    total_reward = sum(step.reward for step in run_episode(simulator, compute_action))
    assert total_reward == pytest.approx(
        envs.get_reference_returns("d4rl/door")["d4rl"][1], rel=0.1
    )
    assert simulator.is_successful
    simulator.reset()
    assert not simulator.is_successful


@pytest.mark.parametrize(
    ("task", "sizes", "tolerance"),
    [("door", (39, 28), 3), ("hammer", (46, 26), 20), ("relocate", (39, 30), 5)],
)
def test_random_adroit_actions_return_about_the_random_reference(task, sizes, tolerance):
    simulator, rng = envs.create_environment(f"d4rl/{task}"), np.random.default_rng(0)
    episodes = [run_episode(simulator, lambda _: rng.uniform(-1, 1, sizes[1])) for _ in range(3)]
    returns, steps = [sum(step.reward for step in steps) for steps in episodes], episodes[0]
    expected, _ = envs.get_reference_returns(f"d4rl/{task}")["d4rl"]
    assert np.median(returns) == pytest.approx(expected, abs=tolerance)
    assert (len(steps[0].observation), len(steps), steps[-1].discount) == (sizes[0], 200, 1)
    assert simulator.is_successful is False


def test_dropping_the_pen_terminates_the_episode():
    simulator = envs.create_environment("d4rl/pen")
    simulator.reset()
    simulator.gymnasium.unwrapped.data.qpos[-6] = 0.2  # This slide joint points down.
    step = simulator.step(np.zeros(24))
    assert (step.last(), step.discount) == (True, 0)
    assert step.reward < -4


@pytest.mark.parametrize(
    ("task", "goal_cell_center", "wall_center"),
    [("umaze", (0, 8), (0, 4)), ("medium", (20, 20), (8, 0)), ("large", (32, 24), (16, 0))],
)
def test_reaching_the_antmaze_goal_pays_1_and_terminates(task, goal_cell_center, wall_center):
    batch = envs.start_episode_batch(f"d4rl/antmaze-{task}", [0, 1])
    first, second = batch._simulators
    offsets = np.array([first.goal, second.goal]) - goal_cell_center
    assert 0 < offsets.min() < offsets.max() < 1.5
    assert not np.array_equal(*offsets)
    env = first.gymnasium.unwrapped
    assert [*wall_center, 1] in env.model.geom_pos.tolist()
    env.data.qpos[:2] = first.goal
    rewards, ended = batch.step(np.zeros((2, 8)), np.ones(2, bool))
    assert (rewards.tolist(), ended.tolist()) == ([1, 0], [True, False])
    assert batch.get_successes() == [True, False]
