"""`auto` with its defaults on a noiseless PI loop whose set point moves."""

import numpy as np
import pytest

import rem_tsrl
from experiments import plants
from tests import helpers


@pytest.mark.long
def test_a_ph_loop_is_retuned_and_exported(tmp_path, default_xla_flags):
    plant, workdir = plants.PLANTS["ph_loop"], tmp_path / "run"
    np.savez(tmp_path / "data.npz", **plants.record_dataset(plant))
    arguments = [f"--data={tmp_path}/data.npz", f"--onnx={tmp_path}/policy.onnx"]
    result = helpers.run_cli("train", f"--workdir={workdir}", *arguments, timeout=600)
    assert result.returncode == 0, result.stderr
    assert "Set points: 1=0" in result.stderr
    assert "integral: 0.012 ->" in result.stdout
    assert (tmp_path / "policy.onnx").exists()
    costs = [
        -plants.run_episodes(plant, 100, 1000, policy).rewards.sum()
        for policy in (rem_tsrl.load_policy(workdir), None)
    ]
    assert costs[0] < 0.35 * costs[1]
