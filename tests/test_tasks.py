"""Every type of task, from a dataset through a policy to its ONNX file."""

import dataclasses
import json

import gymnasium
import numpy as np
import onnxruntime
import pandas as pd
import polars as pl
import pytest

import rem_tsrl
from rem_tsrl import errors, load_dataset, specs
from rem_tsrl.data import statistics
from rem_tsrl.storage.workdir import Workdir
from tests import helpers
from tests.data import formats

RNG = np.random.default_rng(0)
TRAINING_SETTINGS = {"steps": 600, "batch_size": 64, "learning_rate": 1e-2}


def create_bandit_arrays(observations, actions, rewards):
    data = {"observations": observations, "actions": actions, "rewards": rewards}
    return data | {"terminals": np.ones(len(rewards))}


def train_policy(algo, workdir, data, **settings):
    helpers.train(algo, workdir, data, **settings)
    return rem_tsrl.load_policy(workdir)


def load_onnx_session(workdir):
    return onnxruntime.InferenceSession(rem_tsrl.export(workdir, workdir / "policy.onnx"))


def create_uniform_images(bright, shape=(8, 8, 1)):
    return (200 * bright.reshape(-1, *[1] * len(shape)) * np.ones(shape)).astype(np.uint8)


def test_an_image_and_a_vector_are_learned_together(tmp_path):
    bright, sign, action = RNG.integers(2, size=(3, 400))
    observations = {"camera": create_uniform_images(bright), "arm": {"sign": sign * 1.0}}
    data = create_bandit_arrays(observations, action, action == bright ^ sign)
    policy = train_policy(
        "dqn", tmp_path / "run", data, **TRAINING_SETTINGS, hidden=(32,), conservatism=0
    )
    np.testing.assert_array_equal(policy.act(observations), bright ^ sign)
    row = np.float32(np.column_stack([sign, create_uniform_images(bright).reshape(400, -1)]))
    actions, _ = load_onnx_session(tmp_path / "run").run(None, {"observations": row})
    np.testing.assert_array_equal(actions, bright ^ sign)
    stored = load_dataset(rem_tsrl.convert(data, tmp_path / "rlds", data_transitions=20))
    assert stored.task.observations == policy.task.observations
    helpers.assert_same_episodes(stored, load_dataset(data, data_transitions=20))
    with pytest.raises(errors.InputError, match=r"a dict with \['camera'\]"):
        policy.act({"arm": observations["arm"]})


@pytest.mark.long
@pytest.mark.parametrize("algo", ["td3_bc", "iql"])
def test_continuous_actions_are_learned_from_images(tmp_path, xla_optimizations, algo):
    rng = np.random.default_rng(0)
    side, action = rng.integers(2, size=1000), rng.uniform(-1, 1, 1000)
    images = np.zeros((2, 8, 8, 1), np.uint8)
    images[0, 2:6, 1:3] = images[1, 2:6, 5:7] = 255
    data = create_bandit_arrays(images[side], action, -((action - side + 0.5) ** 2))
    rem_tsrl.train(algo, data, tmp_path, progress=False)
    actions = rem_tsrl.load_policy(tmp_path).act(images)
    np.testing.assert_allclose(actions.ravel(), [-0.5, 0.5], atol=0.15)


class DelayedRecallEnv(gymnasium.Env):
    """Rewards the action that equals the sign observed three steps earlier."""

    observation_space = gymnasium.spaces.Box(-1, 1, (1,))
    action_space = gymnasium.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.signs, self.t = self.np_random.choice([-1.0, 1.0], (14, 1)), 0
        return self.signs[0], {}

    def step(self, action):
        reward = self.t >= 3 and action == (self.signs[self.t - 3, 0] > 0)
        self.t += 1
        return self.signs[self.t], reward, self.t == 13, False, {}


def test_a_three_step_delay_is_learned_and_onnx_matches_the_memory(tmp_path):
    rem_tsrl.collect(DelayedRecallEnv, 1300, tmp_path / "data", policy="random", checkpoints=1)
    settings = TRAINING_SETTINGS | {
        "gamma": 0,
        "conservatism": 0,
        "hidden": (32,),
        "env": DelayedRecallEnv,
    }
    run = tmp_path / "run"
    assert helpers.train("dqn", run, tmp_path / "data", history=4, **settings)["returns"] == [10]
    result = rem_tsrl.collect(DelayedRecallEnv, 26, tmp_path / "again", policy=run, epsilon=0)
    assert result["mean_return"] == 10

    policy, session = rem_tsrl.load_policy(run), load_onnx_session(run)
    memory = onnx_state = policy.start(5)
    for observations in np.float32(RNG.choice([-1, 1], (9, 5, 1))):
        actions, memory = policy.step(observations, memory)
        onnx_actions, onnx_state, _ = session.run(
            None, {"observations": observations, "memory": onnx_state}
        )
        np.testing.assert_array_equal(onnx_actions, actions, strict=True)
        np.testing.assert_array_equal(onnx_state, memory, strict=True)
    with pytest.raises(errors.InputError, match=r"remembers 4 steps.*policy\.step"):
        policy.act(observations)


def test_last_actions_replace_the_actions_in_memory(tmp_path):
    data = helpers.create_arrays(rows=400)
    data["actions"] = np.float32(np.arange(400) % 2 ^ (np.arange(400) // 25 % 3 > 0))[:, None] * 7
    policy = train_policy("bc", tmp_path, data, history=2, **TRAINING_SETTINGS, favour_best=0)
    _, memory = policy.step(np.zeros((2, 3)), policy.start(2))
    actions, _ = policy.step(np.zeros((2, 3)), memory, last_actions=[[0], [7]])
    np.testing.assert_allclose(actions, [[7], [0]], atol=0.5)


def test_an_atari_frame_stack_is_a_history(tmp_path):
    data = helpers.create_arrays(rows=50, observation=(84, 84), actions=3, discrete=True)
    policy, frames = (
        train_policy("rem", tmp_path, helpers.create_atari_dataset(data)),
        data["observations"][:6, None],
    )
    session, memory = load_onnx_session(tmp_path), policy.start(1)
    for frame in frames:
        values = policy.q_values(frame, memory)
        onnx_state = session.run(None, {"observations": frame, "memory": memory})
        action, memory = policy.step(frame, memory)
        np.testing.assert_equal(onnx_state, [action, memory, [True]])
    np.testing.assert_array_equal(policy.q_values(np.stack(frames[-4:], axis=-1)), values)
    assert (policy.agent.rewards, policy.task.history) == ("clip", 4)
    assert load_dataset(data).task.history == 1  # An image size of 84 x 84 does not imply Atari.


@pytest.mark.parametrize(
    "algo",
    ["bc", "td3_bc", *(pytest.param(name, marks=pytest.mark.long) for name in ("iql", "tsrl"))],
)
def test_mixed_continuous_and_binary_actions(tmp_path, xla_optimizations, algo):
    level = RNG.uniform(-1, 1, 300)
    frame = pd.DataFrame({"obs_level": level, "obs_mode": np.where(level > 0.5, "day", "night")})
    frame = frame.assign(action_a=50 * level, action_pump=np.where(level > 0, "ON", "OFF"))
    frame = frame.assign(action_b=-level, reward=0.0)
    regularization = {"iql": {"advantage_weight": 0}, "bc": {}}.get(algo, {"alpha": 0})
    policy = train_policy(algo, tmp_path, frame, **TRAINING_SETTINGS, **regularization)
    query = pd.DataFrame({"obs_mode": ["night", "day"], "obs_level": [-0.6, 0.6]}, index=[7, 9])
    predicted = policy.act(query)
    assert (list(predicted), list(predicted.index)) == (
        ["action_a", "action_pump", "action_b"],
        [7, 9],
    )
    assert (
        list(predicted["action_pump"])
        == list(policy.act(pl.from_pandas(query))[:, 1])
        == ["OFF", "ON"]
    )
    np.testing.assert_allclose(predicted["action_a"], [-30, 30], atol=6)
    session = load_onnx_session(tmp_path)
    actions, _ = session.run(None, {"observations": np.float32([[-0.6, 1], [0.6, 0]])})
    np.testing.assert_allclose(actions, predicted.assign(action_pump=[0, 1]), atol=1e-4)
    action_parts = json.loads(session.get_modelmeta().custom_metadata_map["action_parts"])
    assert action_parts[1]["labels"] == ["OFF", "ON"]


def test_a_critic_improves_a_binary_action(tmp_path):
    state, valve = RNG.uniform(-1, 1, (2, 1000))
    pump = RNG.random(1000) < 0.5
    data = create_bandit_arrays(
        state, {"valve": valve, "pump": pump}, np.where(pump, state, -state)
    )
    settings = TRAINING_SETTINGS | {"alpha": 2.5, "favour_best": 0, "critic_hidden": (32,)}
    predicted = train_policy("td3_bc", tmp_path, data, **settings).act([-0.8, -0.4, 0.4, 0.8])
    np.testing.assert_array_equal(predicted["pump"], np.array([0, 0, 1, 1], bool), strict=True)


class NestedSpacesEnv(gymnasium.Env):
    observation_space = gymnasium.spaces.Dict(
        camera=gymnasium.spaces.Box(0, 255, (9, 9), np.uint8), room=gymnasium.spaces.Discrete(3)
    )
    action_space = gymnasium.spaces.Dict(
        gears=gymnasium.spaces.MultiDiscrete([2, 3]), valve=gymnasium.spaces.Box(0, 5, (1,))
    )

    def reset(self, *, seed=None, options=None):
        return self.observation_space.sample(), {}

    def step(self, action):
        assert action in self.action_space
        return self.observation_space.sample(), 1.0, True, False, {}


@pytest.mark.long
def test_nested_spaces_are_recorded_trained_on_and_evaluated(tmp_path):
    rem_tsrl.collect(NestedSpacesEnv, 60, tmp_path / "data", policy="random", checkpoints=1)
    assert helpers.train("iql", tmp_path / "run", tmp_path / "data", env=NestedSpacesEnv)[
        "returns"
    ] == [1]
    task = rem_tsrl.load_policy(tmp_path / "run").task
    assert (task.action_levels, task.observation_levels, task.never_taken) == (
        (3, 3, 0),
        (3,),
        (3,),
    )


def test_minari_observations_combine_an_image_and_a_vector(tmp_path):
    box = {"type": "Box", "shape": [9, 9, 3], "dtype": "uint8"}
    spaces = {
        "observation_space": {
            "type": "Dict",
            "subspaces": {"eye": box, "x": {"type": "Box", "shape": [2]}},
        },
        "action_space": {"type": "MultiBinary", "n": 2},
    }
    images = RNG.integers(256, size=(3, 9, 9, 3), dtype=np.uint8)
    steps = {"actions": [[0, 1], [1, 0]], "rewards": [0.0, 1.0], "terminations": [False, True]}
    steps |= {"observations/eye": images, "observations/x": np.eye(3)[:, :2]}
    formats.write_minari(tmp_path / "data", spaces, [steps])
    (episode,) = load_dataset(tmp_path / "data")
    np.testing.assert_array_equal(episode.observations["eye"], images)
    policy = train_policy("bc", tmp_path / "run", tmp_path / "data", **TRAINING_SETTINGS)
    assert policy.act({"eye": images[:2], "x": np.eye(2)}).tolist() == steps["actions"]


@pytest.mark.parametrize("algo", ["dqn", "qr_dqn", "rem", "bc"])
def test_an_action_absent_from_the_dataset_is_never_selected_or_bootstrapped(tmp_path, algo):
    data = helpers.create_arrays(discrete=True) | {"actions": RNG.choice([0, 2, 3], 200)}
    data |= {"rewards": -np.ones(200), "terminals": np.zeros(200)}
    settings = {} if algo == "bc" else {"gamma": 0.5, "conservatism": 0} | TRAINING_SETTINGS
    policy = train_policy(algo, tmp_path, data, num_actions=5, **settings)
    assert set(policy.act(RNG.normal(0, 30, (500, 3)))) <= {0, 2, 3}
    if settings:
        values = policy.q_values(data["observations"]).mean(axis=0)
        np.testing.assert_allclose(values, [-2, -np.inf, -2, -2, -np.inf], atol=0.1)


@pytest.mark.parametrize(
    "observations",
    [
        RNG.normal(size=50),
        RNG.normal(size=(50, 2, 3)),
        RNG.integers(256, size=(50, 3, 10, 10), dtype=np.uint8),
        RNG.integers(256, size=(50, 10, 12), dtype=np.uint8),
        RNG.integers(256, size=(50, 84, 84, 1), dtype=np.uint8),
        RNG.random((50, 1, 6, 6)) < 0.5,
        RNG.normal(size=(50, 2, 2, 2)),
    ],
    ids=lambda array: f"{array.dtype}{array.shape}",
)
def test_act_accepts_the_shape_and_dtype_of_the_source(tmp_path, observations):
    data = create_bandit_arrays(observations, RNG.normal(size=(50, 2)), np.zeros(50))
    actions, session = (
        train_policy("bc", tmp_path, data).act(observations),
        load_onnx_session(tmp_path),
    )
    inputs = observations if observations.dtype == np.uint8 else np.float32(observations)
    inputs = inputs.reshape(50, *inputs.shape[1:] or [1])
    np.testing.assert_allclose(session.run(None, {"observations": inputs})[0], actions, atol=1e-5)
    assert actions.shape == (50, 2)


@pytest.mark.parametrize(
    ("stored_dtype", "factor"),
    [(np.uint8, 1 / 255), (np.uint8, -1 / 255), (np.uint8, 1 / 200), (np.float32, 1), (bool, 1)],
)
def test_images_on_another_scale_are_refused(tmp_path, stored_dtype, factor):
    images = create_uniform_images(np.arange(50) % 2)
    stored = images if stored_dtype == np.uint8 else (images / 255).astype(stored_dtype)
    policy = train_policy(
        "bc", tmp_path, create_bandit_arrays(stored, np.arange(50) % 2, np.zeros(50))
    )
    np.testing.assert_array_equal(policy.act(stored.astype(float)), policy.act(stored))
    with pytest.raises(errors.InputError, match="held its images as|images reached"):
        policy.act(images * factor)


@pytest.mark.parametrize("dtype", [bool, int, np.float32])
def test_binary_actions_are_returned_in_the_source_dtype(tmp_path, dtype):
    state = RNG.normal(size=(200, 2))
    policy = train_policy(
        "bc",
        tmp_path,
        create_bandit_arrays(state, (state > 0).astype(dtype), np.zeros(200)),
        **TRAINING_SETTINGS,
    )
    predicted = policy.act([[-1, 1], [1, -1]])
    assert (predicted.tolist(), predicted.dtype.kind) == ([[0, 1], [1, 0]], np.dtype(dtype).kind)


def test_only_game_scores_are_clipped(tmp_path):
    action = np.arange(100) % 2
    data = create_bandit_arrays(np.zeros((100, 32, 32, 1), np.uint8), action, 2 + 8.0 * action)
    policy = train_policy(
        "rem",
        tmp_path,
        data,
        steps=400,
        learning_rate=0.05,
        conv_width=0.1,
        imitation=0,
        conservatism=0,
    )
    np.testing.assert_allclose(policy.q_values(data["observations"][:1]), [[2, 10]], atol=0.5)


def test_streaming_does_not_change_the_normalizer(tmp_path):
    data = helpers.create_arrays(rows=4000, length=2000)
    data["actions"] = np.float32(
        RNG.random((4000, 1)) + 4 * (np.arange(4000) % 2000 > 1000)[:, None]
    )
    episodes = list(load_dataset(data))
    episodes[1] = dataclasses.replace(episodes[1], actions=episodes[1].actions + 5)
    for name, memory in [("whole", 3), ("streamed", 2e-5)]:
        helpers.train("bc", tmp_path / name, episodes, data_memory_gb=memory)
    whole, streamed = (
        Workdir(tmp_path / name).read_run_config().model_dump() for name in ("whole", "streamed")
    )
    assert (streamed["data"]["streamed"], streamed["normalizer"]) == (True, whole["normalizer"])
    assert whole["normalizer"]["action_high"] == pytest.approx([10], abs=0.01)


@pytest.mark.parametrize(("summarized_bytes", "size"), [(1e9, None), (1e5, 500_000)])
def test_the_memory_limit_does_not_change_the_transition_count(
    tmp_path, monkeypatch, summarized_bytes, size
):
    monkeypatch.setattr(statistics, "_MAX_SUMMARIZED_IMAGE_BYTES", summarized_bytes)
    formats.write_shard(
        tmp_path / "run_1-00000-of-00001", [formats.serialize_atari_episode(range(10))] * 40
    )
    subset = load_dataset(tmp_path, data_fraction=0.5)
    sizes = {
        statistics.compute_statistics(subset, memory).transitions for memory in (2e5, 1e6, 1e9)
    }
    assert sizes == {size or rem_tsrl.inspect(subset)["transitions"]}


def test_a_stream_of_unknown_length_gets_the_small_dataset_preset(tmp_path, monkeypatch):
    monkeypatch.setattr(statistics, "_MAX_SUMMARIZED_IMAGE_BYTES", 1e5)
    data = helpers.create_atari_dataset(
        helpers.create_arrays(rows=100, observation=(84, 84), actions=2, discrete=True)
    )
    data = dataclasses.replace(
        data, shards=[shard._replace(episodes=None) for shard in data.shards]
    )
    assert statistics.compute_statistics(data, 1e9).transitions is None
    assert train_policy("rem", tmp_path, data).agent.n_step == 5


@pytest.mark.parametrize(("summarized_bytes", "expected_text"), [(1e5, "about 96"), (1e9, "98")])
def test_an_estimated_size_is_printed_as_approximate(
    tmp_path, monkeypatch, capsys, summarized_bytes, expected_text
):
    monkeypatch.setattr(statistics, "_MAX_SUMMARIZED_IMAGE_BYTES", summarized_bytes)
    data = helpers.create_atari_dataset(
        helpers.create_arrays(rows=100, observation=(84, 84), actions=2, discrete=True)
    )
    train_policy("rem", tmp_path, data)
    assert f"Dataset: {expected_text} transitions" in capsys.readouterr().err


@pytest.mark.minatar
@pytest.mark.parametrize("memory", [1, 2e-4])
def test_the_behavior_return_covers_the_whole_dataset(tmp_path, monkeypatch, memory):
    monkeypatch.setattr(statistics, "_MAX_SUMMARIZED_IMAGE_BYTES", 1e4)
    data = helpers.create_arrays(rows=1000, observation=(10, 10, 4), actions=3, discrete=True)
    data |= {"observations": data["observations"] > 127, "rewards": np.arange(1000.0) // 25}
    settings = {"env": "minatar/breakout", "eval_episodes": 1, "data_memory_gb": memory}
    assert helpers.train("bc", tmp_path, data, **settings)["logger_return"] == 25 * 19.5


def test_one_rare_penalty_does_not_change_episode_quality(tmp_path):
    rewards = np.repeat([1.0, 2.0, 3.0], 1000)
    data = helpers.create_arrays(rows=3000, length=1000) | {
        "terminals": np.arange(3000) % 1000 == 999
    }
    qualities = []
    for first in (1, -100):
        rewards[0] = first
        normalizer = train_policy(
            "bc", tmp_path / str(first), data | {"rewards": rewards}
        ).normalizer
        qualities.append(normalizer.compute_episode_quality(2000, 1000, True))
    assert qualities == pytest.approx([2 / 3] * 2)


def test_a_run_prints_the_inferred_task(tmp_path, capsys):
    data = create_bandit_arrays(
        {"mode": ["a", "b"], "x": [0, 1]}, {"on": [True, False], "u": [0.5, 1]}, [0, 1]
    )
    assert train_policy("bc", tmp_path, data).task.actions[0] == specs.Part(
        "on", "switch", (), (False, True)
    )
    stderr = capsys.readouterr().err
    assert (
        "Observations: mode (category of 2), x (vector).\nActions: on (switch), u (continuous)."
        in stderr
    )
    assert "Settings of bc: steps=6" in stderr


def test_a_continuous_policy_on_large_images_is_evaluated(tmp_path):
    def create_camera_env():
        space = gymnasium.spaces.Box(0, 255, (32, 32, 3), np.uint8)
        pendulum = gymnasium.make("Pendulum-v1", max_episode_steps=3)
        return gymnasium.wrappers.TransformObservation(pendulum, lambda _: space.sample(), space)

    data = helpers.create_arrays(rows=20, observation=(32, 32, 3))
    assert (
        helpers.train("bc", tmp_path, data, env=create_camera_env, conv_width=0.1)["returns"][0] < 0
    )
