import gymnasium
import numpy as np
import pytest

import rem_tsrl
from rem_tsrl import errors, load_dataset, specs
from rem_tsrl.collection import exploration
from rem_tsrl.data import writer
from tests import helpers


def test_online_dqn_learns_and_records_every_step_across_an_interruption(tmp_path, monkeypatch):
    settings = {"checkpoints": 4, "hidden": (32,), "learning_rate": 3e-3, "progress": False}
    publish = writer.Writer.publish

    def publish_or_interrupt(self, lengths):
        if len(lengths) == 3:
            raise KeyboardInterrupt
        publish(self, lengths)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):  # noqa: PT012
        patch.setattr(writer.Writer, "publish", publish_or_interrupt)
        rem_tsrl.collect("CartPole-v1", 12_000, tmp_path, **settings)
    earlier_episodes = list(load_dataset(tmp_path))
    result = rem_tsrl.collect("CartPole-v1", 12_000, tmp_path, **settings)

    dataset = load_dataset(tmp_path)
    helpers.assert_same_episodes(list(dataset)[: len(earlier_episodes)], earlier_episodes)
    assert (rem_tsrl.inspect(dataset)["transitions"], len(dataset.shards), dataset.env) == (
        12_000,
        4,
        "CartPole-v1",
    )
    assert result["last_checkpoint_mean_return"] > 60  # A random policy scores 22.
    assert rem_tsrl.evaluate(tmp_path / "agent")["returns"][0] > 60
    with pytest.raises(errors.InputError, match="seed was 0, and is now 1"):
        rem_tsrl.collect("CartPole-v1", 12_000, tmp_path, seed=1, **settings)


@pytest.mark.minatar
def test_minatar_rewards_align_with_frames_and_support_training_and_video(tmp_path):
    rem_tsrl.collect(
        "minatar/breakout", 1500, tmp_path / "dataset", checkpoints=2, hidden=(8,), batch_size=8
    )
    episodes = list(load_dataset(tmp_path / "dataset"))
    assert sum(map(len, episodes)) == 1500
    for episode in episodes[:-1]:
        bricks = episode.observations[..., 3].sum(axis=(1, 2))
        assert (bricks[0], episode.terminated) == (30, True)
        np.testing.assert_array_equal(-np.diff(bricks), episode.rewards)
    assert helpers.train("rem", tmp_path / "run", tmp_path / "dataset")["env"] == "minatar/breakout"
    rem_tsrl.evaluate(tmp_path / "run", video=tmp_path / "game.gif")
    assert (tmp_path / "game.gif").read_bytes().startswith(b"GIF")


def test_atari_stores_single_frames(tmp_path):
    rem_tsrl.collect("atari/Pong", 30, tmp_path, policy="random")
    dataset = load_dataset(tmp_path)
    assert ([e.observations.shape for e in dataset], dataset.task) == (
        [(31, 84, 84)],
        specs.create_atari_task(specs.create_discrete_action(6)),
    )


def test_saved_policy_is_recorded_with_noise(tmp_path):
    helpers.train("bc", tmp_path / "run")
    rem_tsrl.collect(
        "Pendulum-v1", 200, tmp_path / "dataset", policy=tmp_path / "run", noise=0.05, epsilon=0
    )
    (episode,) = load_dataset(tmp_path / "dataset")
    noise = episode.actions - rem_tsrl.load_policy(tmp_path / "run").act(episode.observations[:-1])
    assert noise.std() == pytest.approx(0.05 * 2, rel=0.2)
    with pytest.raises(errors.InputError, match="not empty"):
        rem_tsrl.collect("Pendulum-v1", 200, tmp_path, policy="random")


def test_unbounded_actions_are_rejected():
    def create_unbounded_env():
        env = gymnasium.make("Pendulum-v1").unwrapped
        env.action_space = gymnasium.spaces.Box(-np.inf, np.inf, (1,))
        return env

    gymnasium.register("Unbounded-v0", create_unbounded_env)
    with pytest.raises(rem_tsrl.errors.InputError, match="unbounded actions"):
        next(exploration.Explorer().run_episodes("Unbounded-v0", seed=0, step_count=5))
