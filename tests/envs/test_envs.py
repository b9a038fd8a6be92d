import hashlib

import h5py
import numpy as np
import pytest

import rem_tsrl
from rem_tsrl import envs, errors
from rem_tsrl.data import catalogue
from rem_tsrl.deployment import simulation
from rem_tsrl.envs import atari, atari_roms, d4rl, recording
from rem_tsrl.envs.base import EpisodeBatch
from tests import helpers
from tests.data import formats


@pytest.mark.parametrize("task", d4rl.LOCOMOTION_IDS)
def test_one_d4rl_step_reproduces_the_logged_one(real_data, task):
    with h5py.File(real_data / f"d4rl_hdf5/{task}_medium-v2.hdf5") as file:
        keys = "infos/qpos", "infos/qvel", "actions", "rewards", "next_observations"
        positions, velocities, actions, rewards, next_observations = (
            file[key][:400] for key in keys
        )
    env, steps = envs.create_environment(f"d4rl/{task}"), []
    for position, velocity, action in zip(positions, velocities, actions, strict=True):
        env.reset()
        env.gymnasium.unwrapped.set_state(position, velocity)
        steps.append(env.step(action))
    residuals, std = (
        np.abs([step.observation for step in steps] - next_observations),
        next_observations.std(axis=0),
    )
    assert not residuals[:, std == 0].any()
    residuals = residuals[:, std > 0] / std[std > 0]
    assert np.median(residuals) < 1e-6
    assert np.median(residuals.max(axis=1)) < (1e-4 if task == "ant" else 1e-5)
    assert np.median(np.abs([step.reward for step in steps] - rewards)) < (
        1e-3 if task == "ant" else 1e-5
    )


@pytest.mark.parametrize(
    ("task", "mass_kg"), [("hopper", 15.265), ("walker2d", 22.698), ("halfcheetah", 14)]
)
def test_d4rl_masses_match_mujoco_2(task, mass_kg):
    model = envs.create_environment(f"d4rl/{task}").gymnasium.unwrapped.model
    assert model.body_mass.sum() == pytest.approx(mass_kg, abs=1e-3)


@pytest.mark.parametrize(
    ("name", "field_shape", "action_levels"),
    [
        ("Pendulum-v1", (3,), (0,)),
        ("Blackjack-v1", (3,), (2,)),
        ("FrozenLake-v1", (1,), (4,)),
        ("d4rl/ant", (111,), (0,) * 8),
        ("atari/MsPacman", (84, 84, 1), (9,)),
        pytest.param("minatar/space_invaders", (10, 10, 6), (4,), marks=pytest.mark.minatar),
    ],
)
def test_an_environment_describes_its_task(name, field_shape, action_levels):
    task = envs.get_task(name)
    assert (task.field_shapes, task.action_levels) == ((field_shape,), action_levels)
    assert (task.history, task.game_scores) == ((4, True) if "atari/" in name[:6] else (1, False))
    with envs.create_environment(name) as env:
        spec = env.observation_spec()
        assert env.reset().first()
        spec.validate(env.step(env.action_spec().generate_value()).observation)


def test_only_termination_zeroes_the_discount():
    failed, *_ = recording.record_episodes(envs.create_environment("CartPole-v1"), lambda _: 0, 50)
    timed_out, _ = recording.record_episodes(
        envs.create_environment("Pendulum-v1"), lambda _: [0.0], 201
    )
    assert (failed.terminated, timed_out.terminated, len(timed_out)) == (True, False, 200)


def test_atari_has_unclipped_rewards_and_sticky_actions():
    def run_steps(seed):
        with envs.create_environment("atari/Asterix", seed) as env:
            return [env.reset()] + [env.step(1 + i % 4) for i in range(200)]

    steps = run_steps(0)
    assert max(step.reward for step in steps[1:]) == 50
    same_seed, other_seed = (
        np.array_equal([s.observation for s in run_steps(seed)], [s.observation for s in steps])
        for seed in (0, 1)
    )
    assert (same_seed, other_seed) == (True, False)


def test_atari_starts_on_the_logged_screen(real_data):
    episode = next(iter(rem_tsrl.load_dataset(real_data / "rl_unplugged/atari_episodes_ordered")))
    np.testing.assert_array_equal(
        envs.create_environment("atari/Asterix").reset().observation, episode.observations[0]
    )


@pytest.mark.parametrize(
    ("name", "suggestion"),
    [
        ("d4rl/hoper", "hopper"),
        ("atari/pong", "Pong"),
        ("minatar/brekout", "breakout"),
        ("Pendlum-v1", "Pendulum"),
    ],
)
def test_a_misspelt_name_gets_a_suggestion(name, suggestion):
    with pytest.raises(errors.InputError, match=f"Did you mean.*{suggestion}"):
        envs.create_environment(name)


def test_a_threaded_atari_batch_matches_sequential_simulators():
    threaded = envs.start_episode_batch("atari/Asterix", [5, 9])
    sequential = EpisodeBatch([envs.create_environment("atari/Asterix", seed) for seed in (5, 9)])
    active, total_reward = np.ones(2, bool), 0
    for actions in np.random.default_rng(0).integers(9, size=(1000, 2), dtype=np.int32):
        np.testing.assert_array_equal(threaded.observations, sequential.observations)
        actual, expected = (
            np.array(batch.step(actions, active)) for batch in (threaded, sequential)
        )
        np.testing.assert_array_equal(actual[:, active], expected[:, active])
        total_reward += expected[0].sum()
        active &= ~expected[1].astype(bool)
    assert total_reward > 0
    assert not active.any()


@pytest.mark.minatar
def test_a_minatar_batch_counts_each_games_first_episode_only():
    class ConstantPolicy:
        task, normalizer = envs.get_task("minatar/freeway"), None

        def start(self, episode_count):
            return np.zeros((episode_count, 0))

        def step_unchecked(self, observations, memory):
            batch_sizes.append(len(observations))
            return np.ones(len(observations), np.int32), memory

    batch_sizes = []
    returns = simulation.compute_returns(
        ConstantPolicy(), "minatar/freeway", episode_count=4, seed=0
    )
    assert batch_sizes == [4] * 2500
    assert 0 < min(returns) < max(returns) < 60


def test_single_frames_are_the_newest_of_ales_frame_stacks(monkeypatch):
    def record_frames():
        env = atari.AtariSimulator("Pong", 0).emulator
        env.reset(seed=0)
        return [env.step(np.array([i % 6]))[0][0, -1].copy() for i in range(100)]

    single_frames = record_frames()
    monkeypatch.setitem(atari._PROTOCOL, "stack_num", 4)
    np.testing.assert_array_equal(single_frames, record_frames())


def test_a_run_on_the_dqn_replay_requires_that_datasets_rom(tmp_path, monkeypatch):
    """ale-py's Breakout is the test double for a second ROM of Pong."""
    from ale_py import roms

    other_rom = roms.get_rom_path("breakout").read_bytes()
    formats.write_shard(
        shard := tmp_path / "run_1-00000-of-00001", [formats.serialize_atari_episode(range(9))]
    )
    helpers.train("dqn", tmp_path / "run", shard, steps=1, conv_width=0.05)
    assert (
        envs.get_task(envs.match_recording_protocol("atari/Pong", dqn_replay=True)).action_size == 6
    )
    monkeypatch.setattr(
        atari_roms, "read_checksums", lambda: {"pong": hashlib.md5(other_rom).hexdigest()}
    )
    with pytest.raises(errors.InputError, match="another ROM of pong.*REM_TSRL_ROMS"):
        helpers.train("dqn", tmp_path / "new", shard, env="atari/Pong")
    with pytest.raises(errors.InputError, match="another ROM of pong"):
        rem_tsrl.evaluate(tmp_path / "run", env="atari/Pong")
    (tmp_path / "any name.bin").write_bytes(other_rom)
    monkeypatch.setenv("REM_TSRL_ROMS", str(tmp_path))
    assert (
        envs.get_task(envs.match_recording_protocol("atari/Pong", dqn_replay=True)).action_size == 4
    )
    assert (
        envs.get_task(envs.match_recording_protocol("atari/Pong", dqn_replay=False)).action_size
        == 6
    )


def test_every_game_of_the_papers_sweep_has_a_rom_and_a_normalized_score():
    rom_names = {rom.title().replace("_", "") for rom in atari_roms.read_checksums()}
    for game in catalogue.ATARI_GAMES:
        assert game in rom_names
        assert next(iter(envs.get_reference_returns(f"atari/{game}"))) == "online_dqn"
