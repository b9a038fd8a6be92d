import numpy as np
import pandas as pd
import pytest

import rem_tsrl
from experiments import plants
from experiments.plants import process
from rem_tsrl import errors, load_dataset
from rem_tsrl.data import Dataset, statistics
from rem_tsrl.data.dataset import Shard
from tests import helpers


def compute_statistics(source, **options):
    return statistics.compute_statistics(load_dataset(source, **options), np.inf)


def record_thermostat():
    arrays = plants.record_dataset(process.Thermostat())
    del arrays["next_observations"]
    return arrays


@pytest.mark.parametrize("field", ["observations", "actions", "rewards"])
@pytest.mark.parametrize(
    ("sentinel", "rows"), [(-9999, [4321]), (32767, range(4321, 4900)), (1e30, [4321, 4322])]
)
def test_a_sentinel_is_reported_and_can_be_dropped(field, sentinel, rows):
    arrays = record_thermostat()
    arrays[field].reshape(5000, -1)[list(rows), 0] = sentinel
    with pytest.raises(errors.InputError, match=rf"row 4321, {field}.* far outside.*--missing="):
        compute_statistics(arrays)
    assert [w for w in rem_tsrl.inspect(arrays)["warnings"] if "row 4321" in w]
    masked, clean = (
        compute_statistics(arrays, missing=sentinel),
        compute_statistics(record_thermostat()),
    )
    assert masked.rewards.mean == pytest.approx(clean.rewards.mean, rel=0.05)
    np.testing.assert_allclose(masked.observations[0].std, clean.observations[0].std, rtol=0.05)
    assert masked.actions.high <= 100
    assert clean.rewards.count - masked.rewards.count <= len(rows) + 1
    assert "episode 86 step 2" in load_dataset(arrays, missing=sentinel).notes[-1]
    assert compute_statistics(arrays, outliers="keep").rewards.count == clean.rewards.count


def test_a_table_reports_the_line_and_accepts_text_sentinels(tmp_path):
    arrays, path = record_thermostat(), tmp_path / "table.csv"
    frame = pd.DataFrame(
        {
            "obs_t": arrays["observations"][:, 0],
            "action": arrays["actions"][:, 0],
            "reward": arrays["rewards"],
        }
    )
    frame.loc[70, "obs_t"] = -999.25
    frame.to_csv(path, index=False)
    with pytest.raises(errors.InputError, match="line 72, observations, column 'obs_t': -999.25"):
        compute_statistics(path)
    path.write_text(path.read_text().replace(str(frame.reward[9]), "Bad"))
    dataset = load_dataset(path, missing="-999.25,Bad")
    assert dataset.notes[-1] == (
        "missing values: 2 (line 11 'reward', line 72 'obs_t'). Transitions dropped for them: 3"
    )


def test_an_extreme_reward_is_refused_but_a_rare_large_one_is_accepted():
    arrays = helpers.create_arrays(rows=2000) | {"rewards": np.arange(2000.0) % 2}
    arrays["rewards"][7] = 1e6
    with pytest.raises(errors.InputError, match="row 7, rewards: 1000000 is far outside"):
        compute_statistics(arrays)
    arrays["rewards"][7] = -100
    assert "row 7, rewards: -100" in compute_statistics(arrays).notes[0]
    assert compute_statistics(arrays | {"rewards": 500.0 * (np.arange(2000) == 7)}).notes == []


def test_every_real_dataset_passes_with_default_options(real_data):
    paths = [
        *real_data.glob("d4rl_*/*.npy"),
        *real_data.glob("d4rl_*/*.hdf5"),
        *real_data.glob("neorl2/*.npz"),
    ]
    assert len(paths) > 30
    for path in [*paths, *real_data.glob("rl_unplugged/*/Asterix"), real_data / "rlds_bridge"]:
        assert compute_statistics(path).rewards.count, path.name


@pytest.mark.parametrize(("offset", "value_range"), [(1.8e9, 300), (5.4e6, 1), (1.8e9, 20)])
@pytest.mark.parametrize("as_table", [False, True])
def test_a_column_that_float32_cannot_resolve_is_refused(offset, value_range, as_table):
    column = offset + value_range * np.random.default_rng(0).random(100)
    arrays = {
        "obs": column,
        "action": column - offset,
        "reward": np.zeros(100),
        "terminal": np.zeros(100),
    }
    with pytest.raises(errors.InputError, match="float32 cannot resolve. Subtract"):
        load_dataset(pd.DataFrame(arrays) if as_table else arrays)
    assert (
        compute_statistics(
            arrays | {"obs": offset + offset / 1000 * (column - offset) / value_range}
        ).rewards.count
        == 99
    )


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"actions": np.where(np.arange(200) == 5, 10**6, 1)}, "at most 999, but one is 1000000"),
        ({"actions": np.where(np.arange(200) == 5, 2**32, 1)}, "at most 999"),
        ({"observations": np.zeros((200, 20_001))}, "20,001 observed numbers.*limit is 20,000"),
        ({"actions": np.full((200, 1001), 0.5)}, "1,001 action columns"),
    ],
)
def test_an_exceeded_limit_is_named_in_the_error(overrides, message):
    with pytest.raises(errors.InputError, match=message):
        compute_statistics(helpers.create_arrays() | overrides)


def test_outliers_in_many_columns_are_located_in_one_pass():
    arrays = helpers.create_arrays(2000, (20,))
    arrays["observations"][1500 + np.arange(20), np.arange(20)] = 200
    episodes, reads = list(load_dataset(arrays)), []
    dataset = Dataset("arrays", [Shard("arrays", lambda: reads.append(1) or episodes)])
    notes = statistics.compute_statistics(dataset, np.inf).notes
    expected = [f"episode 60 step {index}, observations, column '{index}'" for index in range(20)]
    assert [note.partition(":")[0] for note in notes] == expected
    assert len(reads) == 2
