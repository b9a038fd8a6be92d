import numpy as np
import pytest

import rem_tsrl
from experiments import plants, tasks
from rem_tsrl.storage.workdir import Workdir
from tests import helpers
from tests.ope.test_discrete import CORRIDOR_LENGTH, simulate_corridor


def test_auto_plans_on_a_tabular_task_without_a_dynamics_model_and_resumes(tmp_path):
    settings = {"data": simulate_corridor(), "workdir": tmp_path, "steps": 2, "progress": False}
    summary = rem_tsrl.train(**settings)
    assert (summary["chosen"], summary["estimators"][0]) == (["lookup"], "tabular")
    assert summary["candidates"][0][0]["outcome"] == "better"
    assert summary["candidates"][0][-1]["name"] == "clone"
    assert Workdir(tmp_path).read_run_config().structure is None
    states = np.arange(CORRIDOR_LENGTH, dtype=np.float32)[:, None]
    assert rem_tsrl.load_policy(tmp_path).act(states).tolist() == [1] * CORRIDOR_LENGTH

    checkpoint = helpers.load_checkpoint(tmp_path)
    (tmp_path / "summary.json").unlink()
    assert rem_tsrl.train(**settings) == summary
    np.testing.assert_equal(helpers.load_checkpoint(tmp_path), checkpoint)


@pytest.mark.long
@pytest.mark.parametrize(("name", "minimum"), [("obstacle", 60), ("point_maze", 250)])
def test_auto_solves_a_multimodal_and_a_sparse_task(tmp_path, xla_optimizations, name, minimum):
    task = tasks.TASKS[name]
    rem_tsrl.train(data=plants.record_dataset(task), workdir=tmp_path, progress=False)
    assert np.mean(tasks.compute_returns(task, rem_tsrl.load_policy(tmp_path))) > minimum
