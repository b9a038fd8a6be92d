"""No data is lost to unusual paths, corrupt files, full disks, killed processes or overwrites."""

import json
import os
import shutil

import hypothesis
import numpy as np
import onnxruntime
import pytest
from hypothesis import strategies as st

import rem_tsrl
from rem_tsrl import cli, errors, load_dataset
from rem_tsrl.data import parts, writer
from rem_tsrl.data.readers import rlds
from rem_tsrl.storage import checkpoints
from rem_tsrl.storage.workdir import Workdir
from tests import helpers

OBSERVATIONS = helpers.create_arrays()["observations"]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    workdir = tmp_path_factory.mktemp("run")
    helpers.train("bc", workdir, env="Pendulum-v1", eval_episodes=1)
    return workdir


@pytest.mark.parametrize("name", ["run[1]", "data [v2]/run", "100% a*b?#|c", "données 日本"])
def test_any_path_works(tmp_path, name):
    data = rem_tsrl.convert(helpers.create_arrays(), tmp_path / name / "dataset")
    for steps in (3, 6):
        helpers.train("bc", tmp_path / name / "run", data, steps=steps)
    assert helpers.load_checkpoint(tmp_path / name / "run")["actor.adam.count"] == [6]
    assert "not evaluated" in rem_tsrl.report(tmp_path / name, out=tmp_path / name / "report.html")


def test_corruption_never_changes_a_policy_silently(run, tmp_path):
    rng, workdir = np.random.default_rng(0), shutil.copytree(run, tmp_path / "run")
    expected, rejected_count = rem_tsrl.load_policy(run).act(OBSERVATIONS), 0
    files = sorted(path for path in workdir.rglob("*") if path.is_file() and path.stat().st_size)
    for _ in range(200):
        path = files[rng.integers(len(files))]
        original = path.read_bytes()
        start, size = rng.integers(len(original)), rng.choice([1, 512])
        replacement = [bytes(size), rng.bytes(size), b"7" * size, b""][rng.integers(4)]
        suffix = original[start + size :] if replacement else b""  # An empty replacement truncates.
        path.write_bytes(original[:start] + replacement + suffix)
        try:
            np.testing.assert_array_equal(rem_tsrl.load_policy(workdir).act(OBSERVATIONS), expected)
            Workdir(workdir).read_metrics()
            Workdir(workdir).read_run_summary()
        except errors.InputError:
            rejected_count += 1
        path.write_bytes(original)
    assert 50 < rejected_count < 200


def test_a_finished_run_with_a_modified_weight_fails_its_checksum(run, tmp_path):
    workdir = Workdir(shutil.copytree(run, tmp_path / "run"))
    checkpointer = checkpoints._create_checkpointer()
    arrays = checkpointer.restore(workdir.checkpoints / "6")
    arrays["actor.params.params.head.Dense_0.bias"][0, 0] += 1
    checkpointer.save(workdir.checkpoints / "6", arrays, force=True)
    with pytest.raises(errors.InputError, match="6 is damaged: its checksum is wrong"):
        helpers.train("bc", workdir.path, env="Pendulum-v1", eval_episodes=1)


def test_files_resaved_by_an_editor_still_open(run, tmp_path):
    workdir = shutil.copytree(run, tmp_path / "run")
    config, metrics = workdir / "config.json", workdir / "metrics.csv"
    config.write_text(
        json.dumps(json.loads(config.read_text()), indent=4, sort_keys=True), "utf-8-sig"
    )
    metrics.write_text(metrics.read_text(), "utf-8-sig", newline="\r\n")
    assert helpers.train("bc", workdir, env="Pendulum-v1", eval_episodes=1, steps=9)["steps"] == 9
    assert [row["step"] for row in Workdir(workdir).read_metrics()] == [6, 9]


WRITERS = {
    "policy.onnx": lambda run, out: rem_tsrl.export(run, out),
    "report.html": lambda run, out: rem_tsrl.report(run, out=out),
    **{
        f"returns.{suffix}": lambda _, out: rem_tsrl.inspect(helpers.create_arrays(), plot=out)
        for suffix in ("png", "pdf", "svg", "jpg")
    },
}


@pytest.mark.parametrize("name", WRITERS)
def test_output_replaces_only_an_earlier_result_and_is_atomic(run, tmp_path, monkeypatch, name):
    path = tmp_path / name
    path.write_text("<html>Mine</html>")
    with pytest.raises(errors.InputError, match="not an earlier result"):
        WRITERS[name](run, path)
    assert path.read_text() == "<html>Mine</html>"
    path.unlink()
    for _ in range(2):
        WRITERS[name](run, path)
    before = {file: file.read_bytes() for file in tmp_path.iterdir()}

    def raise_disk_full(_):
        raise OSError("No space left on device")

    monkeypatch.setattr(os, "fsync", raise_disk_full)
    with pytest.raises(errors.Error, match="Cannot write.*No space"):
        WRITERS[name](run, path)
    assert {file: file.read_bytes() for file in tmp_path.iterdir()} == before


def test_plot_needs_an_image_suffix(tmp_path):
    with pytest.raises(errors.InputError, match="must end in .png"):
        rem_tsrl.inspect(helpers.create_arrays(), plot=tmp_path / "r.html")


def test_convert_completes_after_a_kill_and_nothing_reads_its_partial_output(tmp_path, monkeypatch):
    publish = writer.Writer.publish

    def publish_and_snapshot(self, lengths):
        publish(self, lengths)
        shutil.copytree(tmp_path / "first", tmp_path / "killed")

    with monkeypatch.context() as patch:
        patch.setattr(writer.Writer, "publish", publish_and_snapshot)
        rem_tsrl.convert(helpers.create_arrays(seed=1), tmp_path / "first")
    with pytest.raises(errors.InputError, match="unfinished"):
        load_dataset(tmp_path / "killed")
    stored = load_dataset(rem_tsrl.convert(helpers.create_arrays(), tmp_path / "killed"))
    helpers.assert_same_episodes(stored, load_dataset(helpers.create_arrays()))
    assert not (tmp_path / "killed" / rlds.UNFINISHED_MARKER).exists()


def test_convert_keeps_a_dataset_that_was_finished_while_it_waited(tmp_path, monkeypatch):
    acquire_lock = writer.locks.acquire_lock

    def acquire_after_other_writer(directory):
        monkeypatch.setattr(writer.locks, "acquire_lock", acquire_lock)
        rem_tsrl.convert(helpers.create_arrays(seed=1), directory)
        return acquire_lock(directory)

    monkeypatch.setattr(writer.locks, "acquire_lock", acquire_after_other_writer)
    with pytest.raises(errors.InputError, match="not empty"):
        rem_tsrl.convert(helpers.create_arrays(), tmp_path)
    helpers.assert_same_episodes(
        load_dataset(tmp_path), load_dataset(helpers.create_arrays(seed=1))
    )


def test_only_data_may_be_given_twice(tmp_path, capsys):
    for seed in (0, 1):
        np.savez(tmp_path / f"{seed}.npz", **helpers.create_arrays(seed=seed))
    arguments = ["inspect", f"--data={tmp_path}/0.npz", "--data", f"{tmp_path}/1.npz", "--json"]
    cli.main(arguments)
    assert json.loads(capsys.readouterr().out)["steps"] == 400
    for repeated_flags in (["--nojson"], ["--data_seed=1", "--data_seed=2"]):
        with pytest.raises(SystemExit, match="is given 2 times"):
            cli.main(arguments + repeated_flags)


def test_a_report_pools_runs_only_if_data_and_settings_are_the_same(tmp_path):
    np.savez(tmp_path / "copy.npz", **helpers.create_arrays())
    runs = {
        "a": {},
        "b": {"seeds": (1,), "data": tmp_path / "copy.npz"},
        "c": {"data": helpers.create_arrays(seed=1)},
        "d": {"action_high": 1},
    }
    for name, settings in runs.items():
        helpers.train(
            "bc", tmp_path / "runs" / name, env="Pendulum-v1", eval_episodes=1, **settings
        )
    text = rem_tsrl.report(tmp_path / "runs", out=tmp_path / "report.html")
    assert (text.count("n=2"), text.count("n=1"), "bc action_high=" in text) == (1, 2, True)


def test_an_extended_run_learns_although_its_schedule_ended_at_zero(tmp_path):
    actions = []
    for steps in (6, 12):
        helpers.train("iql", tmp_path, preset="paper", steps=steps)
        actions.append(rem_tsrl.load_policy(tmp_path).act(OBSERVATIONS))
    assert not np.array_equal(*actions)
    with pytest.raises(errors.InputError, match="too large for float32"):
        rem_tsrl.load_policy(tmp_path).act([[1e39, 0, 0]])


def generate_array(rng, dtype, shape):
    if dtype is str:
        return rng.choice(["a", "b b", "é"], shape[:1])
    return (
        rng.normal(size=shape) * 1e3 if dtype is float else rng.integers(0, 4, shape).astype(dtype)
    )


SHAPES = st.sampled_from([(), (1,), (3,), (2, 2), (9, 9), (5, 6, 2), (2, 7, 7)])
OBSERVATION_PARTS = st.tuples(st.sampled_from([float, np.int16, bool, np.uint8, str]), SHAPES)
ACTION_PARTS = st.tuples(
    st.sampled_from([float, np.int16, bool, str]), st.sampled_from([(), (1,), (2,)])
)


@pytest.mark.long
@hypothesis.settings(
    max_examples=12, phases=[hypothesis.Phase.generate]
)  # Shrinking would compile for minutes.
@hypothesis.given(
    st.lists(OBSERVATION_PARTS, min_size=1, max_size=3),
    st.lists(ACTION_PARTS, min_size=1, max_size=2),
    st.integers(2, 40),
    st.booleans(),
    st.integers(1, 3),
)
def test_any_layout_trains_a_policy_that_equals_its_onnx_file(
    tmp_path_factory, observation_parts, action_parts, row_count, use_critic, history
):
    """Every generated input is valid for the algorithm that it gets, so any error fails."""
    rng, workdir = np.random.default_rng(row_count), tmp_path_factory.mktemp("layout")
    observation_arrays, action_arrays = (
        {
            f"x{index}": generate_array(rng, dtype, (row_count, *shape))
            for index, (dtype, shape) in enumerate(layout)
        }
        for layout in (observation_parts, action_parts)
    )
    observations = observation_arrays if len(observation_parts) > 1 else observation_arrays["x0"]
    arrays = {
        "observations": observations,
        "actions": action_arrays if len(action_parts) > 1 else action_arrays["x0"],
        "rewards": rng.normal(size=row_count),
        "terminals": np.arange(row_count) % 5 == 4,
    }
    critic_algo = "dqn" if load_dataset(arrays).task.discrete else "iql"
    helpers.train(critic_algo if use_critic else "bc", workdir, arrays, history=history, steps=2)

    policy = rem_tsrl.load_policy(workdir)
    actions, memory = policy.step(observations, policy.start(row_count))
    for name, logged in action_arrays.items():
        actual = actions[name] if len(action_parts) > 1 else actions
        assert actual.dtype.kind == logged.dtype.kind
        if actual.dtype.kind == "f":
            assert logged.min() - 1e-3 <= actual.min() <= actual.max() <= logged.max() + 1e-3
        else:
            assert np.isin(actual, logged).all()

    session = onnxruntime.InferenceSession(rem_tsrl.export(workdir, workdir / "policy.onnx"))
    columns = [
        np.unique(values, return_inverse=True)[1] if values.dtype.kind == "U" else values
        for values in observation_arrays.values()
    ]
    input_spec = session.get_inputs()[0]
    matrix = np.hstack([column.reshape(row_count, -1) for column in columns])
    matrix = matrix.astype(np.uint8 if "uint8" in input_spec.type else np.float32)
    inputs = {"observations": matrix.reshape(row_count, *input_spec.shape[1:])}
    if history > 1:
        inputs["memory"] = policy.start(row_count)
    onnx_actions, *onnx_memory, _ = session.run(None, inputs)
    expected_actions = parts.pack_actions(policy.task, actions)  # Labels become indices.
    np.testing.assert_allclose(onnx_actions, expected_actions, rtol=1e-3, atol=0.1)
    if history > 1:
        np.testing.assert_allclose(onnx_memory[0], memory, rtol=1e-3, atol=0.1)
