import json

import numpy as np
import onnxruntime
import pandas as pd
import pytest

import rem_tsrl
from rem_tsrl import agents, cli, errors
from rem_tsrl.deployment import onnx_graph
from rem_tsrl.storage import checkpoints
from tests import helpers


def export_session(workdir):
    return onnxruntime.InferenceSession(rem_tsrl.export(workdir, workdir / "policy.onnx"))


@pytest.mark.parametrize(
    ("algo", "data", "settings"),
    [
        *[(algo, None, {}) for algo in agents.AGENTS],
        ("rem", None, {"beta": 1.0, "separate_networks": True}),
        ("rem", helpers.create_arrays(observation=(84, 84, 3), actions=3, discrete=True), {}),
        (
            "qr_dqn",
            helpers.create_arrays(observation=(9, 9, 2), actions=3, discrete=True),
            {"separate_networks": True},
        ),
    ],
)
def test_onnx_acts_like_the_policy_for_any_batch_size(tmp_path, algo, data, settings):
    helpers.train(algo, tmp_path, data, **settings)
    policy, session = rem_tsrl.load_policy(tmp_path), export_session(tmp_path)
    rng = np.random.default_rng(0)
    shape = 64, *policy.task.field_shapes[0]
    observations = (
        rng.integers(256, size=shape, dtype=np.uint8)
        if policy.task.images
        else rng.normal(size=shape).astype(np.float32)
    )
    expected = policy.act(observations)
    for size in (1, 64):
        actions, in_data = session.run(None, {"observations": observations[:size]})
        np.testing.assert_allclose(actions, expected[:size], atol=1e-5, strict=True)
        np.testing.assert_array_equal(in_data, policy.in_data(observations[:size]), strict=True)


def read_metadata(path):
    entries = onnxruntime.InferenceSession(path).get_modelmeta().custom_metadata_map
    return {key: json.loads(value) for key, value in entries.items()}


def test_metadata_has_names_labels_sample_period_and_outcome(tmp_path):
    table = pd.DataFrame({"obs_t": np.arange(50.0), "action": ["off", "on"] * 25, "reward": 0})
    table["timestamp"] = pd.date_range("2025-01-01", periods=50, freq="10min")
    helpers.train("bc", tmp_path, table)
    assert read_metadata(rem_tsrl.export(tmp_path, tmp_path / "policy.onnx")) == {
        "observation_names": ["obs_t"],
        "action_names": ["action"],
        "action_labels": ["off", "on"],
        "sample_period": 600,
        "seed": 0,
        "outcome": "not_evaluated",
        "policy_checksum": checkpoints.compute_checksum(rem_tsrl.load_policy(tmp_path).state),
    }


def test_only_a_better_policy_is_exported_without_allow_unverified(tmp_path):
    def write_outcome(outcome):
        entry = {"seed": 0, "outcome": outcome, "policy_checksum": checksum}
        (tmp_path / "estimate.json").write_text(json.dumps({"steps": 6, "by_seed": [entry]}))

    (checksum,) = helpers.train("bc", tmp_path)["policy_checksums"]
    path = tmp_path / "policy.onnx"
    for outcome in ("same", "worse", "leaves_log", "unknown"):
        write_outcome(outcome)
        with pytest.raises(errors.UnverifiedPolicyError, match=f"`{outcome}`.*--allow_unverified"):
            rem_tsrl.export(tmp_path, path)
    arguments = ["export", f"--workdir={tmp_path}", f"--out={path}"]
    with pytest.raises(SystemExit, match="^3$"):
        cli.main(arguments)
    assert not path.exists()
    cli.main([*arguments, "--allow_unverified"])
    assert read_metadata(path)["outcome"] == "unknown"
    write_outcome("better")
    assert read_metadata(rem_tsrl.export(tmp_path, path))["outcome"] == "better"


@pytest.mark.parametrize(
    ("algo", "settings", "primitive", "operator", "message"),
    [
        ("bc", {}, "tanh", "Sigmoid", "differs from the policy"),
        ("bc", {"history": 3}, "eq", "Less", "differs from the policy"),
        ("dqn", {}, "max", "Min", "differs from the policy"),
        ("bc", {}, "gt", "And", "cannot load"),
    ],
)
def test_a_mistranslated_model_does_not_replace_the_file(
    tmp_path, monkeypatch, algo, settings, primitive, operator, message
):
    helpers.train(algo, tmp_path, **settings)
    rem_tsrl.export(tmp_path, path := tmp_path / "policy.onnx")
    content = path.read_bytes()
    monkeypatch.setitem(onnx_graph._ELEMENTWISE, primitive, operator)
    with pytest.raises(errors.InputError, match=message):
        rem_tsrl.export(tmp_path, path)
    assert path.read_bytes() == content
