"""Stored runs and datasets must open in every later release. The fixtures are never regenerated."""

import json
import pathlib
import shutil
import subprocess
import sys

import numpy as np
import pytest

import rem_tsrl
from rem_tsrl import agents, errors
from rem_tsrl.storage import checkpoints, migrations
from rem_tsrl.storage.options import RunOptions
from rem_tsrl.storage.workdir import ESTIMATE, Workdir
from rem_tsrl.training import configs, task_resolution
from tests import helpers

FIXTURES = pathlib.Path(__file__).parent / "fixtures"
CONFIG_PATHS = sorted(FIXTURES.glob("*/*/config.json"))


def read_fixture(name):
    return json.loads((FIXTURES / name).read_text())


def copy_fixture(name, tmp_path):
    return shutil.copytree(FIXTURES / name, tmp_path / "run")


def assert_actions(policy, observations, expected_actions, tolerance=1e-5):
    """Checks the actions of one episode, whose observations are in stored form."""
    memory = policy.start(1)
    for index, expected in enumerate(expected_actions):
        actions, memory = policy.step_unchecked(observations[index : index + 1], memory)
        np.testing.assert_allclose(actions[0], expected, atol=tolerance)


@pytest.mark.parametrize("algo", ["iql", "rem", "tsrl"])
def test_format_1_policy_is_unchanged(algo):
    policy = rem_tsrl.load_policy(FIXTURES / "format_1" / algo)
    predict = policy.q_values if policy.task.discrete else policy.act
    shape = 2, *policy.task.field_shapes[0]
    observations = np.sin(np.arange(np.prod(shape))).reshape(shape)
    expected = read_fixture("format_1/expected.json")["outputs"][algo]
    np.testing.assert_allclose(predict(observations), expected, atol=1e-5)


def test_format_1_dataset_opens_and_its_run_can_be_extended_repeatedly(tmp_path):
    dataset = rem_tsrl.load_dataset(FIXTURES / "format_1/data")
    expected = read_fixture("format_1/expected.json")["transitions"]
    assert json.loads(json.dumps(helpers.list_transitions(dataset))) == expected
    workdir = copy_fixture("format_1/tsrl", tmp_path)
    for steps in (8, 9):
        summary = helpers.train("tsrl", workdir, dataset, steps=steps, favour_best=None, alpha=None)
        assert summary["steps"] == steps
        assert helpers.load_checkpoint(workdir)["critic.adam.count"] == [steps]


def test_setting_that_is_newer_than_a_run_keeps_its_field_default():
    stored = Workdir(FIXTURES / "format_1/rem").read_run_config()
    inherited = configs.get_inherited_settings(stored, "rem", agents.AGENTS["rem"], RunOptions())
    assert "n_step" not in stored.agent
    assert (inherited["n_step"], inherited["conservatism"]) == (1, 0)


@pytest.mark.parametrize(
    ("frame_shape", "dtype", "history"),
    [((9, 9, 2), bool, 1), ((84, 84), np.uint8, 4), ((84, 84, 4), np.uint8, 1)],
)
def test_format_1_image_run_reads_its_dataset_unchanged(frame_shape, dtype, history):
    stored = read_fixture("format_1/rem/config.json")
    stored["spec"]["observation_shape"] = [*frame_shape, 4][:3]
    stored["scaling"]["observation_scale"] = 1 if dtype is bool else 1 / 255
    arrays = helpers.create_arrays(rows=10, observation=frame_shape, actions=2, discrete=True)
    dataset = rem_tsrl.load_dataset(arrays | {"observations": arrays["observations"].astype(dtype)})
    resolved = task_resolution.resolve_task(
        dataset, RunOptions(), "", migrations.migrate_config(stored)
    )
    helpers.assert_same_episodes(resolved, dataset)
    assert resolved.task.history == history


@pytest.mark.parametrize("name", ["mixed", "auto"])
def test_format_2_policy_is_unchanged(name):
    """To stay small, the checkpoint of `auto` has only the selected candidate."""
    policy = rem_tsrl.load_policy(FIXTURES / "format_2" / name)
    episode, *_ = rem_tsrl.load_dataset(FIXTURES / f"format_2/{name}_data")
    assert_actions(
        policy, episode.observations, read_fixture("format_2/expected.json")[name]["actions"]
    )


def test_format_2_run_can_be_extended(tmp_path):
    settings = read_fixture("format_2/expected.json")["mixed"]["settings"]
    workdir = copy_fixture("format_2/mixed", tmp_path)
    rem_tsrl.train(data=FIXTURES / "format_2/mixed_data", workdir=workdir, **settings)
    assert helpers.load_checkpoint(workdir)["critic.adam.count"] == [5]


def test_format_3_set_point_policy_and_report_are_unchanged(tmp_path):
    """To stay small, the checkpoint has only the selected candidate."""
    workdir, expected = FIXTURES / "format_3/held", read_fixture("format_3/expected.json")
    policy = rem_tsrl.load_policy(workdir)
    assert policy.set_points == pytest.approx(expected["set_points"])
    assert_actions(policy, np.float32(expected["observations"]), expected["actions"], 1e-3)
    assert "The constraint is violated in" in rem_tsrl.report(workdir, out=tmp_path / "page.html")


def test_format_3_shac_policy_is_unchanged_and_is_never_trained_again():
    """To stay small, the checkpoint has only the actor, without its optimizer's matrices."""
    workdir, expected = FIXTURES / "format_3/shac", read_fixture("format_3/shac.json")
    actions = rem_tsrl.load_policy(workdir).act(expected["observations"])
    np.testing.assert_allclose(actions, expected["actions"], atol=1e-5)
    candidates = Workdir(workdir).read_run_config().candidates
    disabled = [candidate.name for candidate in candidates if not candidate.enabled]
    assert disabled == ["in_model", "in_model_longer"]


def test_interrupted_format_3_run_ends_as_an_uninterrupted_one_did(tmp_path):
    expected = read_fixture("format_3/interrupted.json")
    data_path = FIXTURES / "format_3/interrupted_data.npz"
    workdir = copy_fixture("format_3/interrupted", tmp_path)
    rows = []
    rem_tsrl.train(data=data_path, workdir=workdir, callback=rows.append, **expected["settings"])
    assert [row["critic_loss"] for row in rows] == pytest.approx(expected["critic_loss"], rel=1e-3)
    actions = rem_tsrl.load_policy(workdir).act(np.load(data_path)["observations"][:4])
    np.testing.assert_allclose(actions, expected["actions"], atol=1e-4)
    assert Workdir(workdir).read_json("config.json")["format_version"] == migrations.FORMAT_VERSION


def test_pending_metrics_of_a_format_3_run_with_models_are_not_added_to_renamed_metrics():
    arrays = {"pending_metrics": np.ones((2, 1, 3))}
    assert list(migrations.migrate_checkpoint(arrays)) == ["metric_totals"]
    assert list(migrations.migrate_checkpoint(arrays | {"models.x": np.ones(1)})) == ["models.x"]


def test_format_4_policy_and_its_verdict_are_unchanged():
    """To stay small, the checkpoint has only the selected candidate."""
    workdir, expected = Workdir(FIXTURES / "format_4/auto"), read_fixture("format_4/expected.json")
    policy = rem_tsrl.load_policy(workdir.path)
    assert_actions(policy, workdir.read_sample(), expected["actions"], 1e-3)
    assert workdir.read_current_result(ESTIMATE)
    assert (
        workdir.read_outcome(0, checkpoints.compute_checksum(policy.state)) == expected["outcome"]
    )


@pytest.mark.parametrize("path", CONFIG_PATHS, ids=lambda path: "/".join(path.parts[-3:-1]))
def test_migrated_config_survives_a_round_trip(path, tmp_path):
    config = Workdir(path.parent).read_run_config()
    Workdir(tmp_path).write_run_config(config)
    assert Workdir(tmp_path).read_run_config().model_dump() == config.model_dump()


def test_reading_records_does_not_import_jax():
    program = """
import sys
from rem_tsrl.storage.workdir import Workdir
for path in sys.argv[1:]:
    Workdir(path).read_run_config(), Workdir(path).read_run_summary()
assert "jax" not in sys.modules
"""
    subprocess.run(
        [sys.executable, "-c", program, *(path.parent for path in CONFIG_PATHS)], check=True
    )


def test_newer_format_is_rejected(tmp_path):
    (tmp_path / "config.json").write_text('{"format_version": 99}')
    with pytest.raises(errors.InputError, match="newer release"):
        rem_tsrl.load_policy(tmp_path)


def test_invalid_summary_names_the_file_and_the_field(tmp_path):
    workdir = copy_fixture("format_1/iql", tmp_path)
    (workdir / "summary.json").write_text('{"algo": "iql", "steps": 6, "seeds": 0, "data": "data"}')
    with pytest.raises(errors.InputError, match=r"(?s)summary.json is damaged.*seeds"):
        Workdir(workdir).read_run_summary()
