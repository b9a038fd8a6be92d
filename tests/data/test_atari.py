import gzip
import zlib

import numpy as np
import pytest

import rem_tsrl
from rem_tsrl import errors, load_dataset
from tests import helpers
from tests.data import formats


def list_steps(dataset):
    """Returns the (frame value, reward, terminal, successor's value) of each transition."""
    return [
        (frame[0][0], reward, terminal, next_frame and next_frame[0][0])
        for frame, _, reward, terminal, next_frame in helpers.list_transitions(dataset)
    ]


@pytest.mark.parametrize("schema", [("checkpoint_idx", "episode_idx"), ("episode_id",)])
def test_rewards_move_one_step_later_and_the_last_action_is_terminal(tmp_path, schema):
    record = formats.serialize_atari_episode([5, 6, 7, 8], [1, 0, -1, 0.5], schema=schema)
    path = formats.write_shard(tmp_path / "run_1-00000-of-00001", [record])
    assert list_steps(load_dataset(path)) == [
        (5, 0, False, 6),
        (6, 1, False, 7),
        (7, 0, False, 8),
        (8, -0.5, True, None),
    ]
    assert [step[1] for step in list_steps(load_dataset(path, shift_rewards=False))] == [
        1,
        0,
        -1,
        0.5,
    ]


def test_shard_that_tensorflow_wrote_gives_the_same_episodes(tmp_path, tfds):
    import tensorflow as tf

    record = formats.serialize_atari_episode([5, 6, 7], [1, 0, -1])
    example = tf.train.Example.FromString(record)
    assert list(example.features.feature["clipped_rewards"].float_list.value) == [1, 0, -1]
    with tf.io.TFRecordWriter(str(tmp_path / "run_1-00000-of-00001"), "GZIP") as file:
        file.write(example.SerializeToString())
    expected = load_dataset(formats.write_shard(tmp_path / "run_2-00000-of-00001", [record]))
    helpers.assert_same_episodes(load_dataset(tmp_path / "run_1"), expected)


def test_a_truncated_episode_has_no_last_transition(tmp_path):
    formats.write_shard(
        tmp_path / "run_1-00000-of-00001",
        [formats.serialize_atari_episode([5, 6], terminated=False)],
    )
    assert list_steps(load_dataset(tmp_path)) == [(5, 0, False, 6)]


def test_a_run_is_found_by_listing_and_an_absent_one_lists_those_present(tmp_path):
    for i in set(range(49)) - {7}:
        formats.write_shard(
            tmp_path / f"Gravitar/run_2-{i:05d}-of-00049", [formats.serialize_atari_episode([i])]
        )
    formats.write_shard(tmp_path / "Gravitar/run_4-00000-of-00049", [])
    dataset = load_dataset("atari/Gravitar/2", data_root=tmp_path)
    assert (dataset.env, dataset.notes[-1]) == ("atari/Gravitar", "shards [7] of 49 are absent")
    assert [step[0] for step in list_steps(dataset)] == [*range(7), *range(8, 49)]
    assert len(list(load_dataset(tmp_path / "Gravitar/run_2", data_checkpoints=3))) == 3
    with pytest.raises(errors.InputError, match=r"no run 1. Present: \[2, 4\]"):
        load_dataset("atari/Gravitar/1", data_root=tmp_path)
    with pytest.raises(errors.InputError, match="48 checkpoints, not 49: run_2-00000-of-00049, "):
        load_dataset(tmp_path / "Gravitar/run_2", data_checkpoints=49)
    with pytest.raises(errors.InputError, match=r"holds runs \[2, 4\]"):
        load_dataset(tmp_path / "Gravitar")


def flip_byte(content):
    decompressed = bytearray(gzip.decompress(content))
    decompressed[-50] ^= 1
    return gzip.compress(decompressed)


def truncate_between_records(content):
    """Returns a gzip stream that ends early, exactly after the first record."""
    decompressed, compressor = gzip.decompress(content), zlib.compressobj(wbits=31)
    return compressor.compress(decompressed[: len(decompressed) // 2]) + compressor.flush(
        zlib.Z_SYNC_FLUSH
    )


@pytest.mark.parametrize(
    ("corrupt_file", "cause"),
    [
        (lambda content: content[: len(content) // 2], "truncated"),
        (flip_byte, "corrupt"),
        (truncate_between_records, "truncated"),
        (lambda _: b"", "truncated"),
    ],
)
def test_corrupt_shard_raises_input_error_and_a_retry_succeeds(tmp_path, corrupt_file, cause):
    path = formats.write_shard(
        tmp_path / "run_1-00000-of-00001", [formats.serialize_atari_episode(range(40))] * 2
    )
    original = path.read_bytes()
    path.write_bytes(corrupt_file(original))
    with pytest.raises(errors.InputError, match=f"{path.name}.*{cause}"):
        rem_tsrl.inspect(path)
    path.write_bytes(original)
    assert rem_tsrl.inspect(path)["transitions"] == 80


@pytest.mark.parametrize("directory", ["atari_episodes_ordered", "atari_episodes_2021"])
def test_real_shards_give_the_counts_of_their_records(real_data, tfds, directory):
    import tensorflow as tf

    path = real_data / "rl_unplugged" / directory / "Asterix/run_1-00000-of-00001"
    records = [
        tf.train.Example.FromString(r.numpy()).features.feature
        for r in tf.data.TFRecordDataset(path, "GZIP")
    ]
    summary = rem_tsrl.inspect(path.parent)
    assert summary["episodes"] == summary["terminals"] == len(records)
    assert summary["transitions"] == sum(len(r["actions"].int64_list.value) for r in records)
    assert summary["reward_sum"] == sum(r["episode_return"].float_list.value[0] for r in records)
    assert "not a game score" in summary["return_is"]
    expected = tf.io.decode_png(records[0]["observations"].bytes_list.value[9])[..., 0]
    np.testing.assert_array_equal(next(iter(load_dataset(path))).observations[9], expected)


def test_dqn_replay_drops_padding_stale_rows_and_unknown_stacks(tmp_path):
    directory = tmp_path / "1/replay_logs"
    # Not full: the rows from the cursor on are stale. The second episode timed out.
    formats.write_dopamine(
        directory, 0, [0, 0, 0, 1, 2, 0, 0, 0, 3, 4, 0, 0, 0, 5, 6, 99, 99], [2], 15
    )
    # Full, and starting mid-episode. Its last row is the oldest, and leads to its first.
    formats.write_dopamine(directory, 10, [7, 8, 9, 10, 11, 0, 0, 0, 12, 13, 6], [11], 21)
    assert list_steps(load_dataset(directory.parent)) == [
        (1, 1, False, 2),
        (2, 2, True, None),
        (3, 3, False, 4),
        (5, 5, False, 6),
        (12, 12, False, 13),
        (9, 9, False, 10),
        (10, 10, False, 11),
        (11, 11, True, None),
    ]
    (directory / "$store$_reward_ckpt.10.gz").unlink()
    with pytest.raises(errors.InputError, match=r"checkpoint 10 lacks \$store\$_reward"):
        load_dataset(directory)


def test_truncated_dqn_replay_file_is_rejected(tmp_path):
    formats.write_dopamine(tmp_path, 0, range(1, 200), [], 199)
    path = tmp_path / "$store$_observation_ckpt.0.gz"
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    with pytest.raises(errors.InputError, match="observation_ckpt.0.gz.*truncated"):
        rem_tsrl.inspect(tmp_path)
