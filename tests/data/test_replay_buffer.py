import collections
import dataclasses

import jax
import numpy as np
import polars
import pytest

import rem_tsrl
from rem_tsrl import errors, load_dataset, specs
from rem_tsrl.data import Dataset, episode, images, replay_buffer, statistics
from rem_tsrl.data.dataset import Shard
from rem_tsrl.data.normalizer import Normalizer
from tests import helpers
from tests.data import formats


class RawBuffer:
    """A replay buffer whose observations and rewards are not normalized."""

    def __init__(self, dataset, memory_bytes=1e9, samples_per_frame=8):
        self.statistics = statistics.compute_statistics(dataset, memory_bytes)
        self.normalizer = Normalizer.fit(self.statistics, "raw")._replace(
            observation_mean=(np.float32(0),), observation_scale=(np.float32(1),)
        )
        self.buffer = replay_buffer.ReplayBuffer(
            dataset.interleave_episodes,
            self.statistics,
            self.statistics.task,
            memory_bytes,
            samples_per_frame,
        )

    def gather_all(self, sample_count=0):
        self.buffer.advance(sample_count)
        return jax.device_get(
            replay_buffer.take_evenly_spaced(
                self.buffer.arrays, self.normalizer, self.statistics.task, 10**6
            )
        )


def create_numbered_dataset(shards=50, episodes=6, length=8):
    """Each step's observation and reward are its index: 1000 * shard + step."""

    def read_shard(shard):
        for e in range(episodes):
            indices = 1000.0 * shard + length * e + np.arange(length, dtype=np.float32)
            yield episode.create_padded_episode(
                indices[:, None], np.zeros(length, int), indices, terminated=e % 2
            )

    return Dataset("numbered", [Shard(str(s), lambda s=s: read_shard(s)) for s in range(shards)])


@pytest.mark.parametrize("chunk_frames", [3, 100])
def test_stacks_are_zero_padded_oldest_first_and_within_one_episode(monkeypatch, chunk_frames):
    monkeypatch.setattr(replay_buffer, "_CHUNK_BYTES", chunk_frames * 7100)
    episodes = [
        episode.create_padded_episode(
            formats.create_frames(values), [0] * len(values), values, terminated=terminated
        )
        for values, terminated in [([1, 2, 3, 4, 5, 6], True), ([7, 8, 9], False)]
    ]
    batch = RawBuffer(
        Dataset("frames", [Shard("", lambda: episodes)], task=specs.create_atari_task())
    ).gather_all()
    stacks = [
        [0, 0, 0, 1],
        [0, 0, 1, 2],
        [0, 1, 2, 3],
        [1, 2, 3, 4],
        [2, 3, 4, 5],
        [3, 4, 5, 6],
        [0, 0, 0, 7],
        [0, 0, 7, 8],
    ]
    assert batch.observation.shape == (8, 84, 84, 4)
    assert batch.observation[:, 5, 9].tolist() == stacks
    assert batch.next_observation[:, 5, 9].tolist() == [
        *stacks[1:6],
        [4, 5, 6, 6],
        stacks[7],
        [0, 7, 8, 9],
    ]
    assert batch.discount.tolist() == batch.has_successor.tolist() == [1, 1, 1, 1, 1, 0, 1, 1]


def test_sampling_is_uniform_over_usable_transitions(monkeypatch):
    monkeypatch.setattr(replay_buffer, "_CHUNK_BYTES", 400)
    raw = RawBuffer(create_numbered_dataset(shards=2, episodes=2))
    usable = raw.gather_all().reward
    batch = replay_buffer.sample_batch(
        raw.buffer.arrays, raw.normalizer, raw.statistics.task, jax.random.key(0), 30_000
    )
    values, counts = np.unique(batch.reward, return_counts=True)
    assert (
        values.tolist()
        == sorted(usable)
        == [t[2] for t in helpers.list_transitions(create_numbered_dataset(2, 2))]
    )
    np.testing.assert_allclose(counts, 1000, rtol=0.12)


def test_a_stream_mixes_all_shards_and_buffers_every_transition_equally_long():
    raw, residence_counts = (
        RawBuffer(create_numbered_dataset(), memory_bytes=22_000, samples_per_frame=2),
        collections.Counter(),
    )
    buffer = raw.buffer
    assert not raw.statistics.fits_in_memory
    buffer.advance(0)
    assert sum(field.nbytes for field in jax.tree.leaves(buffer.arrays)) <= 22_000
    chunk_count = np.lcm(50 * 6 * 9, buffer.layout.size) // buffer.layout.size  # Whole epochs.
    for chunk_index in range(chunk_count):
        assert buffer.advance(chunk_index * 2 * buffer.layout.size) == 2 * buffer.layout.size
        arrays = jax.device_get(buffer.arrays)
        buffered_rewards = [
            arrays.reward[0, s, arrays.usable_rows[0, s, :n]] for s, n in enumerate(arrays.count[0])
        ]
        assert len(set(np.concatenate(buffered_rewards) // 1000)) == 50
        residence_counts.update(np.concatenate(buffered_rewards).tolist())
    assert set(residence_counts) == {
        t[2] for t in helpers.list_transitions(create_numbered_dataset())
    }
    assert len(set(residence_counts.values())) == 1


@pytest.mark.parametrize("sample_count", [700, 30_000, 100_001])
def test_seeking_matches_sequential_reading(sample_count):
    sequential = RawBuffer(create_numbered_dataset(), memory_bytes=22_000)
    for earlier_count in range(0, sample_count, 300):
        sequential.buffer.advance(earlier_count)
    np.testing.assert_equal(
        RawBuffer(create_numbered_dataset(), memory_bytes=22_000).gather_all(sample_count),
        sequential.gather_all(sample_count),
    )


def test_statistics_decode_nothing_and_seeking_decodes_only_the_buffer(tmp_path, monkeypatch):
    formats.write_shard(
        tmp_path / "run_1-00000-of-00001", [formats.serialize_atari_episode(range(50))] * 100
    )
    decoded, decode = [], images.EncodedImages.__getitem__

    def count_and_decode(self, index):
        decoded.append(len(self.files[index]) if isinstance(index, slice) else 0)
        return decode(self, index)

    monkeypatch.setattr(images.EncodedImages, "__getitem__", count_and_decode)
    monkeypatch.setattr(replay_buffer.chunks, "_DECODER_THREADS", 2)
    monkeypatch.setattr(statistics, "_MAX_SUMMARIZED_IMAGE_BYTES", 100 * 7100)
    raw = RawBuffer(load_dataset(tmp_path), memory_bytes=320 * 7100)
    assert (raw.statistics.rows, sum(decoded)) == (7 * 51, 0)
    raw.gather_all(sample_count=8 * 4500)
    assert 250 < sum(decoded) < 450


def test_hosts_read_disjoint_partitions():
    partitions = [
        {
            t[2]
            for t in helpers.list_transitions(create_numbered_dataset().select_host_shards(host, 3))
        }
        for host in range(3)
    ]
    assert (
        sum(map(len, partitions))
        == len(set.union(*partitions))
        == len(helpers.list_transitions(create_numbered_dataset()))
    )


def test_more_shards_than_can_be_open_are_all_read():
    dataset = create_numbered_dataset(shards=150, episodes=2)
    assert sorted(e.rewards[0] for e in dataset.interleave_episodes()) == [
        e.rewards[0] for e in dataset
    ]


def test_subsets_are_random_whole_episodes():
    source = helpers.create_arrays(rows=2500)

    def list_returns(source=source, **options):
        return [episode.total_reward for episode in load_dataset(source, **options)]

    subset = list_returns(data_fraction=0.1)
    assert len(subset) == 10
    assert set(subset) < set(list_returns())
    assert (
        list_returns()[:10]
        != subset
        == list_returns(data_fraction=0.1)
        != list_returns(data_fraction=0.1, data_seed=1)
    )
    assert rem_tsrl.inspect(source, data_transitions=1000)["transitions"] == pytest.approx(
        1000, abs=13
    )
    assert len(list_returns(create_numbered_dataset(), data_fraction=0.2)) == pytest.approx(
        60, abs=15
    )


def test_episode_quality_does_not_penalize_truncation():
    episodes = [
        episode.create_padded_episode(
            np.zeros((n, 1), np.float32), [0] * n, [1] * n, terminated=terminated
        )
        for n, terminated in [(10, False), (2, False), (2, True)]
    ]
    quality = RawBuffer(Dataset.from_episodes(episodes)).gather_all().episode_quality
    assert quality.tolist() == pytest.approx([1] * 10 + [0.2] * 2)


def test_an_unknown_action_late_in_a_stream_is_refused():
    early, *_ = create_numbered_dataset()
    late = dataclasses.replace(early, actions=early.actions + 3)
    with pytest.raises(errors.InputError, match="action 3 occurs"):
        list(
            statistics.validate_episodes(
                Dataset("stream", [], task=specs.Task(actions=specs.create_discrete_action(2))),
                [early, late],
            )
        )


def gather_n_step(dataset, steps):
    raw = RawBuffer(dataset)
    index = np.arange(len(raw.gather_all().reward))[None]
    batch = replay_buffer.gather_batch(
        raw.buffer.arrays, raw.normalizer, raw.statistics.task, index, specs.NStep(steps, 0.5)
    )
    return jax.device_get(batch)


def test_n_step_rewards_stop_at_a_terminal_or_the_last_successor():
    episodes = [
        episode.create_padded_episode(
            formats.create_frames(v), [0] * len(v), v, terminated=terminated
        )
        for v, terminated in [([4, 8, 12, 16], True), ([20, 24, 28], False)]
    ]
    batch = gather_n_step(
        Dataset("frames", [Shard("", lambda: episodes)], task=specs.create_atari_task()), 3
    )
    assert batch.reward.tolist() == [4 + 4 + 3, 8 + 6 + 4, 12 + 8, 16, 20 + 12, 24]
    assert batch.discount.tolist() == [0.25, 0, 0, 0, 0.5, 1]
    assert batch.next_observation[[0, 4, 5], 5, 9].tolist() == [
        [4, 8, 12, 16],
        [0, 20, 24, 28],
        [0, 20, 24, 28],
    ]


def test_an_n_step_transition_is_shortened_at_the_end_of_a_chunk(monkeypatch):
    monkeypatch.setattr(replay_buffer, "_CHUNK_BYTES", 250)
    batch = gather_n_step(create_numbered_dataset(shards=1, episodes=1, length=40), 4)
    start, end = batch.observation[:, 0], batch.next_observation[:, 0]
    assert set(end - start) == {1, 2, 3, 4}
    assert batch.discount.tolist() == (0.5 ** (end - start - 1)).tolist()
    assert batch.reward.tolist() == [
        sum(0.5 ** (t - a) * t for t in np.arange(a, b)) for a, b in zip(start, end, strict=True)
    ]


def test_a_small_dataset_is_read_once(tmp_path):
    reads, source = [], load_dataset(helpers.create_arrays())
    helpers.train("bc", tmp_path, Dataset("", [Shard("", lambda: reads.append(1) or source)]))
    assert len(reads) == 1


@pytest.mark.parametrize("history", [2, 4])
def test_history_crosses_no_episode_start_and_no_gap(monkeypatch, history):
    monkeypatch.setattr(replay_buffer, "_CHUNK_BYTES", 130)
    step = np.arange(1.0, 13)
    table = {"obs": np.where(step == 9, np.nan, step), "action": step / 20, "reward": 0.0}
    summary = statistics.compute_statistics(
        load_dataset(polars.DataFrame(table | {"episode": step > 5})), 1e9
    )
    task = summary.task.replace_history(history)
    normalizer = Normalizer.fit(summary, "raw", (-1,), (1,))._replace(
        observation_mean=(np.zeros(1),), observation_scale=(np.ones(1),)
    )
    buffer = replay_buffer.ReplayBuffer(lambda: summary.episodes, summary, task, 1e9)
    buffer.advance(0)
    batch = replay_buffer.take_evenly_spaced(buffer.arrays, normalizer, task, 100)
    assert batch.observation[:, 0].tolist() == [1, 2, 3, 4, 6, 7, 10, 11]
    for inputs in np.concatenate([batch.observation, batch.next_observation]):
        current, lags = inputs[0], np.arange(1, history)
        mask = current - lags >= max(start for start in (1, 6, 10) if start <= current)
        expected = np.concatenate([-lags * mask, (current - lags) / 20 * mask, mask])
        np.testing.assert_allclose(inputs[1:], expected, atol=1e-6)


def test_centered_images_have_zero_mean_and_unit_variance():
    source = helpers.create_arrays(rows=400, observation=(84, 84), discrete=True)
    background = np.random.default_rng(0).integers(200, size=(1, 84, 84), dtype=np.uint8)
    source["observations"] = background + source["observations"] // 16
    raw = RawBuffer(load_dataset(source))
    raw.normalizer = Normalizer.fit(raw.statistics, "raw", centre=True)
    newest = raw.gather_all().observation[..., -1]
    assert np.abs(newest.mean(axis=0)).max() < 0.2
    assert newest.std() == pytest.approx(1, abs=0.02)


@pytest.mark.parametrize("chunk_bytes", [100, 10**6])
def test_the_next_action_comes_from_the_same_episode(monkeypatch, chunk_bytes):
    monkeypatch.setattr(replay_buffer, "_CHUNK_BYTES", chunk_bytes)
    step = np.arange(12)
    source = {"observations": step[:, None] + 0.5, "actions": step, "rewards": step}
    batch = RawBuffer(load_dataset(source | {"terminals": step % 6 == 5})).gather_all()
    mask = batch.has_next_action > 0
    assert batch.action[mask].tolist() == [0, 1, 2, 3, 4, 6, 7, 8, 9, 10]
    np.testing.assert_array_equal(batch.next_action[mask], batch.action[mask] + 1)
