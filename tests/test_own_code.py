"""A researcher's algorithm, network, environment and callback, outside the package."""

import dataclasses
import json
import sys

import numpy as np
import onnxruntime
import pytest

import rem_tsrl
from rem_tsrl import cli, errors
from rem_tsrl.storage.workdir import Workdir
from tests import helpers

MODULE = """
from __future__ import annotations

import dataclasses, pathlib
import flax.linen as nn, gymnasium
from rem_tsrl.agents.q_learning import DQN
from rem_tsrl.settings import setting

pathlib.Path("imported").touch()

@dataclasses.dataclass(frozen=True, kw_only=True)
class Wide(DQN):
    features: int = setting(3, "Outputs of the encoder.")
    slope: float | None = setting(None, "The negative slope of a leaky ReLU, or None for GELU.")

    def encoder(self):
        activation = nn.gelu if self.slope is None else lambda x: nn.leaky_relu(x, self.slope)
        return nn.Sequential([nn.Dense(self.features), activation])

def create_short_cartpole():
    return gymnasium.make("CartPole-v1", max_episode_steps=5)
"""


@pytest.fixture(autouse=True)
def user_module(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "user_code.py").write_text(MODULE)
    np.savez("data.npz", **helpers.create_arrays_for("dqn"))
    yield
    sys.modules.pop("user_code", None)


def test_commands_import_user_code_by_name_and_a_workdir_imports_nothing(tmp_path, capsys):
    flags = ["--algo", "user_code:Wide", "--workdir=run"]
    env_flag = "--env=user_code:create_short_cartpole"
    cli.main(["train", *flags, env_flag, "--data=data.npz", "--features=7", "--steps=5"])
    kernel = helpers.load_checkpoint("run")["q.params.params.encoder.layers_0.kernel"]
    assert kernel.shape == (1, 4, 7)
    del sys.modules["user_code"]
    (tmp_path / "imported").unlink()
    with pytest.raises(errors.InputError, match="Give --algo user_code:Wide"):
        rem_tsrl.load_policy("run")
    helpers.train("dqn", "plain")
    config = Workdir("plain").read_run_config()
    options = dataclasses.replace(config.run, env="user_code:create_short_cartpole")
    Workdir("plain").write_run_config(config.model_copy(update={"run": options}))
    with pytest.raises(errors.InputError, match="Give it with --env"):
        rem_tsrl.evaluate("plain")
    assert not (tmp_path / "imported").exists()

    capsys.readouterr()
    cli.main(["evaluate", *flags, env_flag, "--json"])
    assert json.loads(capsys.readouterr().out)["returns"] == [5]
    cli.main(["export", *flags, "--out=policy.onnx"])
    observations = helpers.create_arrays_for("dqn")["observations"]
    actions, _ = onnxruntime.InferenceSession("policy.onnx").run(
        None, {"observations": observations}
    )
    np.testing.assert_array_equal(
        actions, rem_tsrl.load_policy("run", algo="user_code:Wide").act(observations)
    )


def test_a_sweep_accepts_user_code():
    trial = {"algo": "user_code:Wide", "data": "data.npz", "features": 2, "slope": 0.1, "steps": 2}
    (result,) = rem_tsrl.sweep([trial | {"env": "user_code:create_short_cartpole"}], "sweep")
    assert (result["status"], result["cause"]) == ("done", "")
    assert "5.0" in rem_tsrl.report("sweep", out="report.html")
    with pytest.raises(errors.InputError, match="cannot hold.*lambda"):
        rem_tsrl.sweep([trial | {"env": lambda: None}], "sweep")


def test_a_callback_gets_each_row():
    rows = []
    helpers.train("dqn", "run", log_every=2, seeds=(0, 1), callback=rows.append)
    assert (len(rows), rows) == (6, Workdir("run").read_metrics())
