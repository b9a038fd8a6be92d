"""Collection from parallel Atari games."""

import contextlib
import itertools
import os
import signal

import numpy as np
import pytest

import rem_tsrl
from rem_tsrl import envs, errors, load_dataset
from rem_tsrl.collection import atari_rollouts, exploration, online
from rem_tsrl.data import chunks, writer
from rem_tsrl.envs import recording
from tests import helpers

GAME, SEED, GAME_COUNT, STEP_COUNT, HISTORY = "Asterix", 7, 3, 1802, 4


@pytest.fixture(scope="module")
def random_games():
    """Returns each game's episodes under random actions, and the fragments of all games."""
    rng, episodes = np.random.default_rng(0), [[] for _ in range(GAME_COUNT)]
    with contextlib.closing(atari_rollouts.GameBatch(GAME, SEED, GAME_COUNT, HISTORY)) as games:
        while games.step_count < STEP_COUNT:
            games.send_actions(rng.integers(9, size=GAME_COUNT))
            for index, episode in games.receive_steps(STEP_COUNT).items():
                episodes[index].append(episode)
        return episodes, games.pop_fragments()


def list_transitions(episodes):
    """Returns the frame stack, action, reward, flag and successor of each usable row."""
    transitions = []
    for chunk in chunks.iterate_chunks(episodes, chunks.Layout(256, HISTORY - 1, stacked=True)):
        for row in chunk.usable_rows[: chunk.count]:
            frames = chunk.frames[0][row - chunk.history[row] : row + 2].tobytes()
            transitions.append(
                (hash(frames), chunk.action[row], chunk.reward[row], chunk.terminal[row])
            )
    return sorted(transitions)


def test_parallel_episodes_equal_those_of_one_game_under_the_same_actions(random_games):
    episodes_by_game, _ = random_games
    for index, episodes in enumerate(episodes_by_game):
        assert episodes[0].terminated
        assert episodes[1].total_reward > 0
        actions = iter(np.concatenate([episode.actions for episode in episodes]))
        with envs.create_environment(f"atari/{GAME}", SEED + index) as simulator:
            expected = recording.record_episodes(
                simulator, lambda _, actions=actions: next(actions), sum(map(len, episodes))
            )
            helpers.assert_same_episodes(episodes, list(expected))
    assert sum(map(len, itertools.chain(*episodes_by_game))) == STEP_COUNT


def test_fragments_give_the_replay_buffer_each_transition_once(random_games):
    episodes_by_game, fragments = random_games
    episodes = list(itertools.chain(*episodes_by_game))
    assert max(map(len, fragments)) < max(map(len, episodes))
    assert len(transitions := list_transitions(fragments)) == STEP_COUNT
    assert transitions == list_transitions(episodes)


def test_a_policys_memory_restarts_with_each_episode():
    class StepCountingPolicy:
        task, normalizer = envs.get_task(f"atari/{GAME}"), None

        def start(self, game_count):
            return np.zeros((game_count, 1), np.int32)

        def step_unchecked(self, observations, memory):
            return memory[:, 0] // 5 % 9, memory + 1

        def replace_last_actions(self, memory, actions):
            return memory

    explorer, step_counts = exploration.Explorer(StepCountingPolicy(), epsilon=0), []
    episodes = list(
        atari_rollouts.run_episodes(
            explorer,
            f"atari/{GAME}",
            SEED,
            1000,
            2,
            HISTORY,
            lambda _, count: step_counts.append(count),
        )
    )
    assert len(episodes) > 2
    assert sum(step_counts) == 1000
    for episode in episodes:
        np.testing.assert_array_equal(episode.actions, np.arange(len(episode)) // 5 % 9)


def test_mean_returns_omit_the_games_that_the_recording_truncates(tmp_path):
    result = rem_tsrl.collect(f"atari/{GAME}", 900, tmp_path, policy="random", games=2)
    episodes = list(load_dataset(tmp_path))
    returns = [episode.total_reward for episode in episodes if episode.terminated]
    assert (result["episodes"], len(returns)) == (len(episodes), len(episodes) - 2)
    assert result["mean_return"] == pytest.approx(np.mean(returns))
    assert result["last_checkpoint_mean_return"] == returns[-1]


def test_a_write_error_stops_the_games(tmp_path, monkeypatch):
    def raise_disk_full(*_):
        raise OSError("No space left on device")

    monkeypatch.setattr(writer.Writer, "write", raise_disk_full)
    with pytest.raises(OSError, match="No space"):
        rem_tsrl.collect(f"atari/{GAME}", 10**8, tmp_path, policy="random", games=2)


@pytest.mark.long
def test_a_learning_dqn_resumes_after_a_stop_signal(tmp_path, monkeypatch):
    settings = {
        "conv_width": 0.05,
        "hidden": (8,),
        "batch_size": 4,
        "checkpoints": 8,
        "epsilon": 0.9,
    }
    run_due_updates, update_counts = online.OnlineDqn.run_due_updates, []

    def update_and_stop_once(dqn, step_count):
        run_due_updates(dqn, step_count)
        update_counts.append(dqn.policy and dqn._update_count)
        if len(update_counts) == 600:
            os.kill(os.getpid(), signal.SIGTERM)

    monkeypatch.setattr(online.OnlineDqn, "run_due_updates", update_and_stop_once)
    with pytest.raises(errors.StoppedError):
        rem_tsrl.collect(f"atari/{GAME}", 2000, tmp_path, games=2, **settings)
    earlier_episodes = list(load_dataset(tmp_path))
    rem_tsrl.collect(f"atari/{GAME}", 2000, tmp_path, games=4, **settings)

    episodes = list(load_dataset(tmp_path))
    helpers.assert_same_episodes(episodes[: len(earlier_episodes)], earlier_episodes)
    assert 0 < sum(map(len, earlier_episodes)) < sum(map(len, episodes)) == 2000
    assert 2000 // 4 - 16 < update_counts[-1] <= 2000 // 4
    assert rem_tsrl.load_policy(tmp_path / "agent").task.history == HISTORY
