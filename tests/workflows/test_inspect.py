import numpy as np
import pytest

from experiments import plants
from experiments.plants import loops
from rem_tsrl import cli, errors
from rem_tsrl.workflows import inspect


@pytest.fixture(scope="module")
def arrays():
    plant = loops.Dryer()
    plant.dataset_episodes = 8
    return plants.record_dataset(plant)


def test_the_command_prints_the_roles_of_the_columns(arrays, tmp_path, capsys):
    np.savez(tmp_path / "dryer.npz", **arrays)
    cli.main(["inspect", f"--data={tmp_path}/dryer.npz", "--exogenous=2"])
    lines = [line.split() for line in capsys.readouterr().out.splitlines()]
    assert all(
        x in lines for x in (["outputs", "0"], ["disturbances", "2"], ["set", "points", "1=0"])
    )
    with pytest.raises(errors.InputError, match="column"):
        inspect.inspect(arrays, setpoints="7=0")


def test_large_datasets_get_roles_only_on_request_and_from_a_sample(arrays, monkeypatch):
    monkeypatch.setattr(inspect, "_MAX_DEFAULT_ARRAY_ROWS", 3000)
    monkeypatch.setattr(inspect, "_MAX_ROWS", 2500)
    assert "Give --roles" in inspect.inspect(arrays)["column_roles_note"]
    assert "column_roles_note" not in inspect.inspect(arrays, roles=False)
    summary = inspect.inspect(arrays, roles=True)
    assert summary["column_roles"]["set_points"] == ["1=0"]
    assert summary["column_roles_note"].startswith("from 2,500 transitions")


def test_a_dataset_that_cannot_be_trained_on_is_still_inspected(arrays):
    rewards = np.where(np.arange(3200) == 7, np.nan, arrays["rewards"])
    summary = inspect.inspect(arrays | {"rewards": rewards})
    assert summary["column_roles_note"].startswith("not identified")
    assert "non-finite rewards (1): episode 0 step 7" in summary["warnings"]
