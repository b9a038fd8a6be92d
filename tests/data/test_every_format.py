"""One dataset gives the same transitions in every format and layout. A refusal fails the test."""

import json

import h5py
import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet
import pytest

import rem_tsrl
from tests.data import formats, recordings
from tests.data.recordings import drop_keys, interleave_rows, record_loop, record_vector_loop

ENV_COUNT = 4
SPACES = {
    "observation_space": {"type": "Box", "shape": [3]},
    "action_space": {"type": "Box", "shape": [2]},
}


def create_d4rl_arrays(episodes, has_final=True):
    loop = record_loop(episodes)
    names = ["observations", "actions", "rewards", "terminals", "timeouts", "next_observations"]
    return dict(zip(names if has_final else names[:-1], loop.values(), strict=False))


def write_hdf5(directory, arrays):
    with h5py.File(directory / "data.hdf5", "w") as file:
        file.update(arrays)
    return directory / "data.hdf5"


def write_parquet(path, columns):
    path.parent.mkdir(parents=True, exist_ok=True)
    pa.parquet.write_table(pa.table(columns), path)


def write_npz(directory, episodes, has_final):
    np.savez(directory / "data.npz", **create_d4rl_arrays(episodes, has_final))
    return directory / "data.npz"


def write_pickled_npy(directory, episodes, has_final):
    np.save(directory / "data.npy", create_d4rl_arrays(episodes, has_final))
    return directory / "data.npy"


def write_d4rl(directory, episodes, has_final):
    return write_hdf5(directory, create_d4rl_arrays(episodes, has_final))


def write_converted(directory, episodes, has_final):
    return rem_tsrl.convert(create_d4rl_arrays(episodes, has_final), directory)


def create_neorl_arrays(_, episodes, has_final):
    loop = drop_keys(record_loop(episodes), "final_obs", *([] if has_final else ["next_obs"]))
    return drop_keys(loop, "terminated") | {"done": loop["terminated"] | loop["truncated"]}


def create_masked_arrays(_, episodes, has_final):
    arrays = create_d4rl_arrays(episodes, has_final)
    ends = arrays["terminals"] | arrays.pop("timeouts")
    return arrays | {"terminals": ends, "masks": 1.0 - arrays["terminals"]}


def create_table(episodes, has_final):
    loop = record_loop(episodes)
    vectors = {key: loop[key] for key in ["obs", "action", *(["next_obs"] if has_final else [])]}
    columns = {f"{k}_{i}": column for k, v in vectors.items() for i, column in enumerate(v.T)}
    flags = {"terminal": loop["terminated"], "timeout": loop["truncated"]}
    return pl.DataFrame(columns | flags | {"reward": loop["reward"]})


def create_polars_frame(_, episodes, has_final):
    return create_table(episodes, has_final)


def create_pandas_frame(_, episodes, has_final):
    return create_table(episodes, has_final).to_pandas()


def write_csv(directory, episodes, has_final):
    create_table(episodes, has_final).write_csv(directory / "data.csv")
    return directory / "data.csv"


def write_tsv(directory, episodes, has_final):
    create_table(episodes, has_final).write_csv(directory / "data.tsv", separator="\t")
    return directory / "data.tsv"


def write_workbook(directory, episodes, has_final):
    create_table(episodes, has_final).write_excel(directory / "data.xlsx")
    return directory / "data.xlsx"


def write_parquet_table(directory, episodes, has_final):
    create_table(episodes, has_final).write_parquet(directory / "data.parquet")
    return directory / "data.parquet"


def write_robomimic(directory, episodes, has_final):
    arrays = {}
    for index, episode in enumerate(episodes):
        demo = {"obs/state": episode.observations[:-1], "actions": episode.actions}
        demo |= {"rewards": episode.rewards, "dones": episode.terminal}
        demo |= {"next_obs/state": episode.observations[1:]} if has_final else {}
        arrays |= {f"data/demo_{index}/{key}": values for key, values in demo.items()}
    return write_hdf5(directory, arrays)


def list_minari_episodes(episodes, has_final):
    return [
        {
            "observations": episode.observations[: len(episode) + has_final],
            "actions": episode.actions,
            "rewards": episode.rewards,
            "terminations": episode.terminal,
        }
        for episode in episodes
    ]


def write_minari_hdf5(directory, episodes, has_final):
    formats.write_minari(directory / "data", SPACES, list_minari_episodes(episodes, has_final))
    return directory


def write_minari_arrow(directory, episodes, has_final, data_format="arrow"):
    write_table = pa.feather.write_feather if data_format == "arrow" else pa.parquet.write_table
    for index, arrays in enumerate(list_minari_episodes(episodes, has_final)):
        row_count, columns = len(arrays["observations"]), {}
        for key, values in arrays.items():
            values = np.concatenate([values, np.zeros_like(values[:1])])[:row_count]
            columns[key] = values
            if values.ndim == 2:
                columns[key] = pa.FixedSizeListArray.from_arrays(values.ravel(), values.shape[1])
        (directory / str(index)).mkdir()
        write_table(pa.table(columns), directory / f"{index}/part-0.{data_format}")
        episode_metadata = json.dumps({"total_steps": len(episodes[index])})
        (directory / f"{index}/metadata.json").write_text(episode_metadata)
    metadata = {key: json.dumps(space) for key, space in SPACES.items()}
    metadata |= {"total_episodes": len(episodes), "total_steps": sum(map(len, episodes))}
    (directory / "metadata.json").write_text(json.dumps(metadata | {"data_format": data_format}))
    return directory


def write_minari_parquet(directory, episodes, has_final):
    return write_minari_arrow(directory, episodes, has_final, "parquet")


def write_d3rlpy(directory, episodes, _):
    arrays = {"columns": ["observations"], "num_episodes": len(episodes)}
    for index, episode in enumerate(episodes):
        arrays[f"observations_{index}"] = episode.observations[:-1]
        arrays[f"actions_{index}"] = episode.actions
        arrays[f"rewards_{index}"] = episode.rewards[:, None]
        arrays[f"terminated_{index}"] = episode.terminated
    return write_hdf5(directory, arrays)


def write_d3rlpy_1(directory, episodes, _):
    arrays = create_d4rl_arrays(episodes, has_final=False)
    ends = arrays["terminals"] | arrays.pop("timeouts")
    return write_hdf5(directory, arrays | {"episode_terminals": ends})


def write_lerobot_3(directory, episodes, _, version="v3.0"):
    loop, lengths = record_loop(episodes), list(map(len, episodes))
    frame_indices = np.concatenate(list(map(np.arange, lengths)))
    columns = {
        "observation.state": loop["obs"],
        "action": loop["action"],
        "next.reward": loop["reward"],
        "next.done": loop["terminated"] | loop["truncated"],
        "next.truncated": loop["truncated"],
        "timestamp": frame_indices / 30,
        "frame_index": frame_indices,
        "episode_index": np.repeat(range(len(episodes)), lengths),
    }
    features = {k: {"dtype": v.dtype.name, "shape": v.shape[1:] or [1]} for k, v in columns.items()}
    records = [{"episode_index": index, "length": length} for index, length in enumerate(lengths)]
    (directory / "meta").mkdir()
    if version == "v3.0":
        data_path, file_indices = "data/{file_index}.parquet", columns["episode_index"] // 5
        for record in records:
            record |= {"data/chunk_index": 0, "data/file_index": record["episode_index"] // 5}
        write_parquet(
            directory / "meta/episodes/chunk-000/0.parquet", pa.Table.from_pylist(records)
        )
    else:
        data_path, file_indices = "data/{episode_index}.parquet", columns["episode_index"]
        (directory / "meta/episodes.jsonl").write_text("\n".join(map(json.dumps, records)))
    for index in set(file_indices):
        file_columns = {key: list(values[file_indices == index]) for key, values in columns.items()}
        write_parquet(directory / f"data/{index}.parquet", file_columns)
    info = {"codebase_version": version, "features": features, "data_path": data_path}
    info |= {"total_episodes": len(episodes), "total_frames": sum(lengths), "chunks_size": 1000}
    (directory / "meta/info.json").write_text(json.dumps(info))
    return directory


def write_lerobot_2(directory, episodes, has_final):
    return write_lerobot_3(directory, episodes, has_final, "v2.1")


def create_shuffled_arrays(_, episodes, has_final):
    arrays = create_d4rl_arrays(episodes, has_final)
    order = np.random.default_rng(0).permutation(len(arrays["rewards"]))
    return {key: values[order] for key, values in arrays.items()}


def create_arrays_with_final_rows(_, episodes, has_final):
    observations = np.concatenate([episode.observations for episode in episodes])
    return create_d4rl_arrays(episodes, has_final=False) | {"observations": observations}


def create_episode_list(_, episodes, has_final):
    return episodes


WRITERS_OF_BOTH_LAYOUTS = [
    *(write_npz, write_pickled_npy, write_d4rl, create_neorl_arrays, create_masked_arrays),
    *(create_polars_frame, create_pandas_frame, write_csv, write_tsv, write_workbook),
    *(write_parquet_table, write_robomimic, write_converted),
    *(write_minari_hdf5, write_minari_arrow, write_minari_parquet),
]
WRITERS = [
    *((write, has_final) for write in WRITERS_OF_BOTH_LAYOUTS for has_final in (True, False)),
    *((write, False) for write in (write_d3rlpy, write_d3rlpy_1, write_lerobot_2, write_lerobot_3)),
    (create_shuffled_arrays, True),
    (create_arrays_with_final_rows, True),
    (create_episode_list, True),
]


@pytest.fixture(params=range(2))
def episodes(request):
    return recordings.generate_episodes(seed=request.param)


def assert_transitions_equal(dataset, episodes, has_final):
    """Returns the number of dropped steps: without final observations, the truncated ones."""
    expected = episodes if has_final else recordings.drop_final_observations(episodes)
    assert recordings.sort_transitions(dataset) == recordings.sort_transitions(expected)
    returns = [sorted(episode.total_reward for episode in source) for source in (dataset, episodes)]
    assert returns[0] == pytest.approx(returns[1])
    return sum(int((~episode.usable).sum()) for episode in expected)


@pytest.mark.parametrize(("write", "has_final"), WRITERS)
def test_every_format_gives_the_same_transitions(tmp_path, episodes, write, has_final):
    dataset = rem_tsrl.load_dataset(write(tmp_path, episodes, has_final))
    dropped_count = assert_transitions_equal(dataset, episodes, has_final)
    if write is not write_converted:  # `convert` has printed the note.
        reports = [note for note in dataset.notes if note.startswith("steps that are not trained")]
        assert [f": {dropped_count} (" in note for note in reports] == ([] if has_final else [True])


@pytest.mark.parametrize("terminal_field", ["is_terminal", "discount"])
@pytest.mark.parametrize("source", ["tfrecord", "array_record", "pipeline"])
def test_rlds_gives_the_same_transitions(tmp_path, tfds, source, terminal_field):
    episodes = recordings.generate_episodes(seed=0)
    features = {
        "observation": tfds.features.Tensor(shape=(3,), dtype=np.float32),
        "action": tfds.features.Tensor(shape=(2,), dtype=np.float32),
        "reward": np.float32,
        terminal_field: np.bool_ if terminal_field == "is_terminal" else np.float32,
    }

    def list_steps(episode):
        flags = np.append(False, episode.terminal)
        if terminal_field == "discount":
            flags = np.append(~episode.terminal, 0).astype(np.float32)
        actions = [*episode.actions, np.zeros(2, np.float32)]
        columns = episode.observations, actions, [*episode.rewards, 0.0], flags
        return [dict(zip(features, step, strict=True)) for step in zip(*columns, strict=True)]

    splits = {"train": list(map(list_steps, episodes))}
    file_format = "tfrecord" if source == "pipeline" else source
    data = formats.write_tfds(tfds, tmp_path, "walk", features, splits, file_format=file_format)
    if source == "pipeline":
        data = tfds.builder_from_directory(data).as_dataset(split="train")
    assert_transitions_equal(rem_tsrl.load_dataset(data), episodes, has_final=True)


@pytest.mark.parametrize("layout", ["single", "time_major", "env_major", "interleaved", "env_id"])
@pytest.mark.parametrize("extra_keys", [[], ["next_obs"], ["final_obs"], ["next_obs", "final_obs"]])
@pytest.mark.parametrize("autoreset_mode", ["next_step", "same_step", "disabled"])
def test_every_gymnasium_loop_gives_the_same_episodes(episodes, autoreset_mode, extra_keys, layout):
    arrays = record_vector_loop(episodes, autoreset_mode, ENV_COUNT)
    arrays = drop_keys(arrays, *{"next_obs", "final_obs"}.difference(extra_keys))
    options = {}
    if layout == "single":
        arrays = {key: values[:, 0] for key, values in arrays.items()}
    elif layout == "env_major":
        arrays = {key: values.swapaxes(0, 1) for key, values in arrays.items()}
    elif layout == "env_id":
        arrays = interleave_rows(arrays | {"env_id": np.indices(arrays["reward"].shape)[1]})
    elif layout == "interleaved":
        arrays = interleave_rows(arrays)
        options = {} if "next_obs" in extra_keys else {"num_envs": ENV_COUNT}
    has_final = (
        autoreset_mode == "next_step"
        or "final_obs" in extra_keys
        or (autoreset_mode == "disabled" and "next_obs" in extra_keys)
    )
    expected = episodes if layout == "single" else episodes * ENV_COUNT
    assert_transitions_equal(rem_tsrl.load_dataset(arrays, **options), expected, has_final)
