"""An environment is matched to a run by its parts' names, order, labels and bounds."""

import dataclasses
import functools
import json
import sys
import urllib.parse

import gymnasium
import numpy as np
import pandas as pd
import pytest
from gymnasium import spaces
from gymnasium.envs.toy_text import TaxiEnv

import rem_tsrl
from rem_tsrl import envs, errors
from tests import helpers
from tests.data import formats

LEARNING = {"steps": 300, "batch_size": 64, "learning_rate": 0.03, "favour_best": 0}
SIGNS = np.arange(300) % 3 - 1
UNIT_BOX = spaces.Box(-1, 1, (1,))


class ImitationEnv(gymnasium.Env):
    """Pays 1 in each of 20 steps for an action that `is_correct(observation, action)` accepts."""

    def __init__(self, observation_space, action_space, is_correct=lambda *_: True):
        self.observation_space, self.action_space = observation_space, action_space
        self.is_correct = is_correct

    def reset(self, *, seed=None, options=None):
        self.observation_space.seed(seed)
        self.observation, self.step_count = self.observation_space.sample(), 0
        return self.observation, {}

    def step(self, action):
        assert action in self.action_space
        reward = float(self.is_correct(self.observation, action))
        self.observation, self.step_count = self.observation_space.sample(), self.step_count + 1
        return self.observation, reward, self.step_count == 20, False, {}


def create_factory(*arguments):
    return functools.partial(ImitationEnv, *arguments)


def create_arrays(observations, actions):
    flags = {"rewards": np.zeros(300), "terminals": np.ones(300)}
    return {"observations": observations, "actions": actions} | flags


def compute_return(workdir, data, env, **settings):
    helpers.train("bc", workdir, data, **settings)
    return rem_tsrl.evaluate(workdir, env=env, eval_episodes=2)["returns"][0]


@pytest.mark.parametrize("source", ["minari", "arrays"])
def test_labels_that_do_not_start_at_zero_are_matched_by_value(tmp_path, source):
    env = create_factory(
        spaces.MultiDiscrete([3], start=[-1]),
        spaces.Discrete(3, start=4),
        lambda observation, action: action == observation[0] + 5,
    )
    data = create_arrays(SIGNS, SIGNS + 5)
    if source == "minari":
        observation_space = {"type": "MultiDiscrete", "nvec": [3], "start": [-1]}
        action_space = {"type": "Discrete", "n": 3, "start": 4}
        episode = {"observations": SIGNS[:, None], "actions": SIGNS[:-1] + 5}
        episode |= {"rewards": np.zeros(299), "terminations": np.zeros(299, bool)}
        metadata = {"observation_space": observation_space, "action_space": action_space}
        formats.write_minari(data := tmp_path / "data", metadata, [episode])
    assert compute_return(tmp_path / "run", data, env, **LEARNING) == 20


def test_parts_are_matched_by_name_in_any_order_and_text_switches_by_meaning(tmp_path):
    def is_correct(observation, action):
        sign = observation["b"]
        return (action["pump"], action["valve"].round()) == (sign > 0, -sign)

    env = create_factory(
        spaces.Dict(a=UNIT_BOX, b=spaces.Discrete(3, start=-1), c=UNIT_BOX),
        spaces.Dict(pump=spaces.Discrete(2), valve=UNIT_BOX),
        is_correct,
    )
    table = pd.DataFrame({"obs_b": SIGNS, "obs_a": 0.0, "action_valve": -0.9 * SIGNS})
    table = table.assign(action_pump=np.where(SIGNS > 0, "ON", "off"), reward=0)
    assert compute_return(tmp_path, table, env, **LEARNING) == 20


@pytest.mark.parametrize(
    ("observations", "actions", "observation_space", "action_space", "message"),
    [
        (
            SIGNS,
            50.0 + 50 * SIGNS,
            UNIT_BOX,
            UNIT_BOX,
            "0 to 100, but .* takes -1 to 1.*action_low",
        ),
        (SIGNS, 1.0 * SIGNS, UNIT_BOX, spaces.Box(0, 100, (1,)), "-1 to 1, but .* takes 0 to 100"),
        (SIGNS, SIGNS + 1, UNIT_BOX, spaces.Discrete(3, start=1), "0 to 2, but .* takes 1 to 3"),
        (
            SIGNS,
            np.column_stack([SIGNS + 1, SIGNS % 2]),
            UNIT_BOX,
            spaces.MultiDiscrete([2, 3]),
            "Action 0 ranges from 0 to 2, but .* takes 0 to 1",
        ),
        (SIGNS, np.outer(SIGNS, [1.0, 1.0]), UNIT_BOX, spaces.MultiBinary(2), "0 is continuous"),
        ({"x": SIGNS}, 1.0 * SIGNS, spaces.Dict(y=UNIT_BOX), UNIT_BOX, "no part named 'x'"),
        (
            {"x": SIGNS, "y": np.outer(SIGNS, [1, 1])},
            1.0 * SIGNS,
            spaces.Dict(x=spaces.Box(-1, 1, (2,)), y=UNIT_BOX),
            UNIT_BOX,
            "shapes of x differ",
        ),
        (SIGNS, {"u": 0.5 * SIGNS}, UNIT_BOX, spaces.Dict(u=UNIT_BOX, v=UNIT_BOX), "for each part"),
        (np.where(SIGNS, "low", "high"), 1.0 * SIGNS, spaces.Discrete(2), UNIT_BOX, "only numbers"),
        (np.where(SIGNS, "on", "off"), 1.0 * SIGNS, spaces.Discrete(3), UNIT_BOX, "can be 2 in"),
        (
            np.ones((300, 4, 4, 1)),
            1.0 * SIGNS,
            spaces.Box(0, 255, (4, 4, 1), np.uint8),
            UNIT_BOX,
            "on another scale",
        ),
    ],
)
def test_a_mismatch_is_named_before_training(
    tmp_path, observations, actions, observation_space, action_space, message
):
    env = create_factory(observation_space, action_space)
    with pytest.raises(errors.InputError, match=message):
        helpers.train("bc", tmp_path, create_arrays(observations, actions), env=env)
    assert not (tmp_path / "config.json").exists()


def test_evaluate_clips_a_small_overshoot_and_rejects_a_large_one(tmp_path):
    data = create_arrays(SIGNS, 1.1 * SIGNS)
    assert compute_return(tmp_path, data, create_factory(UNIT_BOX, UNIT_BOX), **LEARNING) == 20
    with pytest.raises(errors.InputError, match="-1.1 to 1.1, but the environment takes 0 to 1"):
        rem_tsrl.evaluate(tmp_path, env=create_factory(UNIT_BOX, spaces.Box(0, 1, (1,))))


def test_collect_records_and_replays_labels_that_do_not_start_at_zero(tmp_path):
    action_space = spaces.MultiDiscrete([2, 3], start=[-1, 5])
    env = create_factory(spaces.Discrete(3, start=-1), action_space)
    rem_tsrl.collect(env, 100, tmp_path / "data", policy="random", checkpoints=1)
    helpers.train("bc", tmp_path / "run", tmp_path / "data", history=2)
    settings = {"policy": tmp_path / "run", "epsilon": 0.5, "checkpoints": 1}
    assert rem_tsrl.collect(env, 40, tmp_path / "again", **settings)["mean_return"] == 20


def test_a_name_carries_arguments_and_reference_returns(tmp_path):
    env = "Pendulum-v1?g=0.5&max_episode_steps=3&reference_returns=[-50,0]"
    assert envs.create_environment(env).gymnasium.unwrapped.g == 0.5
    summary = helpers.train("bc", tmp_path, env=env)
    for result in (summary, rem_tsrl.evaluate(tmp_path)):
        assert result["env"] == "Pendulum-v1"
        assert -50 < result["returns"][0] < 0
        assert result["normalized_scores"] == pytest.approx([2 * result["returns"][0] + 100])


def format_name(**arguments):
    query = urllib.parse.urlencode({key: json.dumps(value) for key, value in arguments.items()})
    return f"Pendulum-v1?{query}"


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("this:Pendulum-v1", "cannot name code"),
        (format_name(g={"file": ["data/model.xml"]}), "needs a factory"),
        (format_name(g="this:main"), "needs a factory"),
        (format_name(gravity=1), "unexpected keyword argument 'gravity'"),
        (format_name(reference_returns=[1, 1]), "LOW below HIGH"),
        ("Pendulum-v1?g=low", "KEY=JSON"),
        ("Unregistered-v0", "Cannot make"),
        ("CartPole-v1", "CartPole-v1 has"),
    ],
)
def test_an_unusable_environment_of_a_dataset_is_skipped_with_a_note(capsys, name, message):
    task = envs.get_task("Pendulum-v1")
    assert envs.select_dataset_env("Pendulum-v1", task, "data") == "Pendulum-v1"
    assert envs.select_dataset_env(name, task, "data") == ""
    assert message in capsys.readouterr().err
    assert "this" not in sys.modules


@pytest.mark.parametrize("shape", [(12, 12, 3), (3, 12, 12)])
def test_a_policy_trained_on_resized_images_takes_the_original_size(tmp_path, shape):
    images = np.uint8(np.multiply.outer(100 + 100 * SIGNS, np.ones(shape)))

    def create_env():
        env = ImitationEnv(
            spaces.Discrete(3), spaces.Discrete(3), lambda sign, action: sign == action
        )
        space = spaces.Box(0, 255, shape, np.uint8)
        return gymnasium.wrappers.TransformObservation(env, lambda index: images[index], space)

    data = create_arrays(images, SIGNS + 1)
    assert compute_return(tmp_path, data, create_env, image_size=6, **LEARNING) == 20
    policy = rem_tsrl.load_policy(tmp_path)
    assert policy.task.field_shapes == ((6, 6, 3),)
    assert policy.act(images[:3]).tolist() == [0, 1, 2]


def test_action_masks_follow_the_state_and_the_policys_labels():
    batch = envs.start_episode_batch(TaxiEnv, [0, 1])
    batch.step(np.array([1, 2]), np.ones(2, bool))
    expected = np.array(
        [TaxiEnv().action_mask(int(state)) for (state,) in batch.observations], bool
    )
    np.testing.assert_array_equal(batch.get_action_masks(), expected)

    task = envs.get_task(TaxiEnv)
    task = dataclasses.replace(task, actions=(task.actions[0]._replace(labels=(1, 3, 4)),))
    masks = envs.create_adapter(TaxiEnv, task, None).convert_action_masks(expected)
    np.testing.assert_array_equal(masks, expected[:, [1, 3, 4]])
    assert envs.start_episode_batch("CartPole-v1", [0]).get_action_masks() is None
