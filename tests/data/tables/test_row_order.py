import numpy as np
import pandas as pd
import pytest

from rem_tsrl import errors, load_dataset
from tests import helpers

STEP_COUNT = 60


def create_run(seed=0):
    rng = np.random.default_rng(seed)
    observations = rng.normal(size=(STEP_COUNT, 2)).cumsum(axis=0) + 20 * rng.normal(size=2)
    frame = pd.DataFrame(observations.round(3), columns=["obs_a", "obs_b"])
    return frame.assign(action=rng.uniform(size=STEP_COUNT).round(3), reward=frame.obs_a)


def create_runs(id_column):
    """Returns four runs, one after the other, with each row's step as the index."""
    return pd.concat([create_run(seed).assign(**{id_column: seed}) for seed in range(4)])


@pytest.fixture
def load_csv(tmp_path):
    def load_frame(frame, index=False, **options):
        frame.to_csv(tmp_path / "rows.csv", index=index)
        return load_dataset(tmp_path / "rows.csv", **options)

    return load_frame


@pytest.mark.parametrize("name", ["Time [s]", "time_ms", "Elapsed Time (min)", "Zeit"])
def test_newest_first_rows_are_sorted_by_a_numeric_time(load_csv, name):
    frame = create_run().assign(**{name: 0.5 * np.arange(STEP_COUNT)})
    helpers.assert_same_episodes(load_csv(frame[::-1]), load_csv(create_run()))


@pytest.mark.parametrize("name", ["DateTime", "Date", "t_stamp", "recorded at", ""])
def test_newest_first_rows_are_sorted_by_dates(load_csv, name):
    frame = create_run().assign(**{name: pd.date_range("2026-01-01", periods=STEP_COUNT, freq="h")})
    dataset = load_csv(frame[::-1])
    helpers.assert_same_episodes(dataset, load_csv(create_run()))
    assert dataset.sample_period == 3600


@pytest.mark.parametrize("is_shuffled", [False, True])
@pytest.mark.parametrize("name", [None, "step", "t", "Sample No"])
def test_an_index_out_of_order_is_named_with_the_flag_that_sorts(load_csv, name, is_shuffled):
    frame = create_run().rename_axis(name)
    frame = frame.sample(frac=1, random_state=0) if is_shuffled else frame[::-1]
    key = name or "column 1"
    with pytest.raises(errors.InputError, match=rf"line \d, column '{key}'.*--time_key '{key}'"):
        load_csv(frame, index=True)
    dataset = load_csv(frame, index=True, time_key=key)
    helpers.assert_same_episodes(dataset, load_csv(create_run()))


@pytest.mark.parametrize(
    "index",
    [
        pd.period_range("2026-01-01", periods=STEP_COUNT, freq="h"),
        pd.timedelta_range(0, periods=STEP_COUNT, freq="s"),
        pd.date_range("2026-01-01", periods=STEP_COUNT, freq="h").astype(str),
    ],
)
def test_a_reversed_dataframe_is_sorted_by_its_unnamed_times(index):
    dataset = load_dataset(create_run().set_index(index)[::-1])
    helpers.assert_same_episodes(dataset, load_dataset(create_run()))


def test_a_first_column_that_counts_down_is_named(load_csv):
    with pytest.raises(errors.InputError, match="line 3, column 'Messpunkt'.*--time_key"):
        load_csv(create_run().rename_axis("Messpunkt")[::-1], index=True)


def test_a_reversed_dataframe_is_named():
    frame = create_run()[::-1]
    with pytest.raises(errors.InputError, match="row 1, .*--time_key 'Unnamed: 0'"):
        load_dataset(frame)
    expected = load_dataset(frame.reset_index(drop=True))
    helpers.assert_same_episodes(load_dataset(frame, time_key="none"), expected)


def test_ordinary_columns_are_not_taken_for_evidence_of_disorder(load_csv):
    rng = np.random.default_rng(0)
    runs = create_runs("episode")
    modes = rng.integers(3, size=len(runs))
    frame = runs.assign(
        step=runs.index,
        obs_left=STEP_COUNT - runs.index,
        mode=modes,
        obs_c=10.0 * modes + rng.uniform(size=len(runs)),
        date="2026-01-01",
    )
    assert [len(episode) for episode in load_csv(frame, index=True)] == [STEP_COUNT] * 4
    assert len(list(load_dataset(frame))) == 4


@pytest.mark.parametrize("name", ["env_id", "Unit", "Kessel"])
@pytest.mark.parametrize("time_offset", [None, 0, 0.25])
def test_interleaved_units_are_named_with_the_flag_that_separates(load_csv, name, time_offset):
    runs = create_runs(name)
    if time_offset is not None:
        runs["time"] = runs.index + time_offset * runs[name]
    frame = runs.sort_index(kind="stable")
    with pytest.raises(errors.InputError, match=f"line 3, column '{name}'.*--episode_key '{name}'"):
        load_csv(frame)
    expected = load_csv(create_runs("episode"))
    helpers.assert_same_episodes(load_csv(frame, episode_key=name), expected)


def test_interleaved_episodes_are_separated(load_csv):
    runs = create_runs("episode")
    dataset = load_csv(runs.sort_index(kind="stable"))
    helpers.assert_same_episodes(dataset, load_csv(runs))
    assert dataset.notes[-1].startswith("rows that were separated by 'episode': 236")


def test_environments_may_each_number_their_own_episodes(load_csv):
    frame = (
        create_runs("env").assign(episode=lambda rows: rows.index // 30).sort_index(kind="stable")
    )
    with pytest.raises(errors.InputError, match="--episode_key 'env,episode'"):
        load_csv(frame)
    dataset = load_csv(frame, episode_key="env,episode")
    assert [len(episode) for episode in dataset] == [30] * 8
    np.testing.assert_allclose(next(iter(dataset)).rewards, create_run().reward[:30], rtol=1e-6)


def test_files_of_units_with_staggered_times_are_rejected(tmp_path):
    for seed in range(2):
        times = pd.date_range(f"2026-01-01 00:0{5 * seed}", periods=STEP_COUNT, freq="10min")
        create_run(seed).assign(time=times).to_csv(tmp_path / f"{seed}.csv", index=False)
    with pytest.raises(errors.InputError, match="0.csv line 2 on.*alternate.*--time_key none"):
        load_dataset(tmp_path)
    assert len(list(load_dataset(tmp_path, time_key="none"))) == 2


def test_interleaved_rows_without_ids_need_num_envs(load_csv):
    runs = create_runs("episode")
    frame = runs.sort_index(kind="stable").drop(columns="episode")
    with pytest.raises(errors.InputError, match="line 2 seems to continue in line 6.*--num_envs 4"):
        load_csv(frame)
    expected = load_csv(runs, reward="next_obs_a")
    helpers.assert_same_episodes(load_csv(frame, num_envs=4, reward="next_obs_a"), expected)
    timed = frame.assign(time=frame.index)
    helpers.assert_same_episodes(load_csv(timed, num_envs=4, reward="next_obs_a"), expected)


def test_autoreset_rows_supply_the_final_observation(load_csv):
    frame = create_run().assign(timeout=np.arange(STEP_COUNT) == 29, time=range(STEP_COUNT))
    first, second = load_csv(frame, autoreset_mode="next_step")
    np.testing.assert_allclose(first.observations[:, 0], frame.obs_a[:31], rtol=1e-6)
    assert first.usable.all()
    np.testing.assert_allclose(second.rewards, frame.reward[31:], rtol=1e-6)


@pytest.mark.parametrize(("last_reward", "expected_sum"), [("", 12), ("ignore", 0)])
def test_rewards_on_unflagged_last_rows_are_trained_on(load_csv, last_reward, expected_sum):
    steps = np.arange(STEP_COUNT)
    frame = create_run().assign(episode=steps // 5, reward=1.0 * (steps % 5 == 4))
    dataset = load_csv(frame, last_reward=last_reward)
    assert sum(episode.rewards[episode.usable].sum() for episode in dataset) == expected_sum
    assert any(": 12 (line 6, 11, " in note for note in dataset.notes)
