import io
import json
import os
import re
import subprocess
import sys

import numpy as np
import pytest

import rem_tsrl
from rem_tsrl import agents, cli, errors
from rem_tsrl.cli import train
from rem_tsrl.storage.workdir import ESTIMATE, SUMMARY, Workdir
from tests import helpers


@pytest.fixture
def data_path(tmp_path):
    np.savez(tmp_path / "data.npz", **helpers.create_arrays_for("rem"))
    return tmp_path / "data.npz"


def test_inspect_train_evaluate_export_and_report(tmp_path, data_path, capsys):
    def run_command(*arguments):
        cli.main(list(map(str, arguments)))
        return capsys.readouterr().out

    summary = json.loads(run_command("inspect", "--data", data_path, "--json"))
    assert (summary["episodes"], summary["transitions"], summary["terminals"]) == (8, 196, 4)
    workdir = tmp_path / "run"
    flags = [*helpers.format_flags(**helpers.get_tiny_settings("rem")), "--nolayer_norm"]
    run_command(
        "train", "--algo=rem", "--data", data_path, "--workdir", workdir, "--seeds=3,4", *flags
    )
    assert json.loads((workdir / "config.json").read_text())["agent"]["layer_norm"] is False
    evaluation = json.loads(
        run_command("evaluate", "--workdir", workdir, "--env", "CartPole-v1", "--json")
    )
    assert (evaluation["seeds"], len(evaluation["returns"])) == ([3, 4], 2)
    assert (
        run_command("export", "--workdir", workdir, "--out", tmp_path / "p.onnx", "--seed", 4)
        == f"{tmp_path}/p.onnx\n"
    )
    assert "not evaluated" in run_command("report", workdir, "--out", tmp_path / "report.html")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("trian", "Did you mean train"),
        ("train --algo rem --data x --wordir y", "Did you mean --workdir"),
        ("train --algo tslr --data x --workdir y", "Did you mean tsrl"),
        (
            "train --algo rem --data x --workdir y --steps many",
            "steps must be a number, not 'many'",
        ),
        ("train --algo rem --data x --workdir y --tdm_steps 5", "Unknown rem setting 'tdm_steps'"),
        ("train --algo rem", "Give --data and --workdir"),
        ("inspect --data absent.hdf5", "absent.hdf5: there is no such file"),
        ("inspect --data x --json false", "'false' belongs to no flag"),
        ("evaluate --workdir . --env CartPole-v1", "is not a work directory"),
        ("report", "Give one or more directories"),
    ],
)
def test_bad_input_exits_with_its_cause(tmp_path, monkeypatch, arguments, message):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(SystemExit, match=message):
        cli.main(arguments.split())
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("command", cli.COMMANDS)
def test_help_has_an_example(command, capsys):
    cli.main([command, "--help"])
    text = capsys.readouterr().out
    assert f"rem-tsrl {command} " in text
    if command == "train":
        agent_flags = {
            f"--{name}" for agent in agents.AGENTS.values() for name in agent.get_fields()
        }
        assert agent_flags <= set(text.split())


@pytest.mark.parametrize(
    ("arguments", "explained"),
    [
        ("--help", ""),
        ("--algo iql --help", "iql"),
        ("--algo=rem -h", "rem"),
        ("--helpfull", "iql rem"),
    ],
)
def test_help_explains_the_chosen_algorithms_settings(arguments, explained, capsys):
    cli.main(["train", *arguments.split()])
    text = capsys.readouterr().out
    assert ("The expectile of Q" in text) == ("iql" in explained)
    assert ("target network copies" in text) == ("rem" in explained)


@pytest.mark.parametrize(
    ("arguments", "defaults"),
    [
        ("train --help", {"steps": "0", "beta": "1.0", "json": "false", "data": "required"}),
        ("train --help", dict.fromkeys(["action_keys", "reward", "keep", "time_zone"], "unset")),
        ("train --algo iql -h", {"steps": "6000", "advantage_weight": "by policy selection"}),
        ("train --algo iql --preset=paper -h", {"steps": "1000000", "advantage_weight": "3.0"}),
        ("train --algo rem -h", {"beta": "0.0", "hidden": "128,128", "bfloat16": "false"}),
        (
            "train --helpfull",
            {"activation": "silu", "alpha": "by policy selection", "host": "unset"},
        ),
        ("train --helpfull --preset paper", {"tdm_steps": "40000"}),
        (
            "train --helpfull --preset paper",
            {
                "actor_hidden": "512,512 for tsrl; 256,256 for bc, td3_bc, iql; "
                "256,256,256 for rebrac, sac_n, cql, edac"
            },
        ),
        ("sweep --help", {"worker": "0", "workers": None}),
        ("export --help", {"seed": None}),  # Its text gives the default, which is not seed 0.
    ],
)
def test_help_shows_defaults(arguments, defaults, capsys):
    cli.main(arguments.split())
    entries = re.findall(r"^  --(\w+) +(?!--)(\S.*(?:\n {27}.*)*)", capsys.readouterr().out, re.M)
    texts = {name: " ".join(text.split()) for name, text in entries}
    for name, default in defaults.items():
        match = re.search(r"\[([^[]*)\]$", texts[name])
        assert (match and match[1]) == default, name


@pytest.mark.parametrize(
    ("algo", "flag", "symbol"), [("tsrl", "lambda_t_sym", "λ₂"), ("rem", "ensemble_size", "K")]
)
def test_help_begins_with_the_algorithms_settings_and_symbols(algo, flag, symbol, capsys):
    cli.main(["train", "--algo", algo, "--help"])
    first_group = capsys.readouterr().out.split(":\n", 1)[1].split("\n\n")[0]
    assert re.search(rf"--{flag} +{symbol}: ", first_group)
    assert "--workdir" not in first_group


def test_help_prints_on_a_stream_that_lacks_its_symbols(monkeypatch):
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), "ascii", write_through=True))
    cli.main(["train", "--algo=tsrl", "--help"])
    assert b"--lambda_t_sym" in sys.stdout.buffer.getvalue()


def test_a_flag_file_in_another_encoding_exits_with_its_cause(tmp_path):
    (tmp_path / "plant.flags").write_text("--data=plant.csv", "utf-16")
    with pytest.raises(SystemExit, match="--flagfile must be utf-8 text"):
        cli.main(["inspect", f"--flagfile={tmp_path}/plant.flags"])


@pytest.fixture
def selection_workdir(tmp_path):
    """A finished run of `auto`, whose one candidate gained 2.5 at a discount of 0.9."""
    workdir = Workdir(tmp_path)
    workdir.write_run_config(helpers.create_run_config())
    candidate = {"name": "clone", "outcome": "unknown", "value": 2.5, "low": -1, "high": 6}
    summary = {"algo": "auto", "steps": 5, "seeds": [0], "data": "x", "gamma": [0.9]}
    selection = {"chosen": ["clone"], "reasons": ["None is better."], "candidates": [[candidate]]}
    workdir.write_json(SUMMARY, summary | selection)
    return workdir


@pytest.mark.parametrize("has_estimate", [False, True])
def test_train_prints_gains_at_only_one_discount(
    selection_workdir, monkeypatch, capsys, has_estimate
):
    monkeypatch.setattr(train, "train", lambda **_: selection_workdir.read_json(SUMMARY))
    if has_estimate:
        result = {"steps": 5, "data": "x", "by_seed": [{"seed": 0, "verdict": "Final verdict."}]}
        selection_workdir.write_json(ESTIMATE, result)
    cli.main(["train", "--data=x", f"--workdir={selection_workdir}"])
    text = capsys.readouterr().out
    assert ("Final verdict." in text) == has_estimate
    assert ("discounted by 0.9" in text) == ("2.5  [-1, 6]" in text) != has_estimate


def test_a_refused_export_exits_with_3_after_the_summary(selection_workdir, monkeypatch, capsys):
    def refuse_export(**_):
        raise errors.UnverifiedPolicyError("Not verified.")

    monkeypatch.setattr(train, "train", refuse_export)
    with pytest.raises(SystemExit, match="^3$"):
        cli.main(["train", "--data=x", f"--workdir={selection_workdir}", "--json"])
    stdout, stderr = capsys.readouterr()
    assert (json.loads(stdout)["chosen"], stderr) == (["clone"], "Not verified.\n")


def test_top_level_help_does_not_import_numpy():
    program = "import sys, rem_tsrl.cli; rem_tsrl.cli.main([]); print({'numpy'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", program], text=True).endswith("set()\n")


def test_a_missing_extra_names_the_install_command(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "polars", None)
    (tmp_path / "table.csv").write_text("obs,action,reward")
    with pytest.raises(SystemExit, match=r"needs polars.*pip install '\.\[tables\]'"):
        cli.main(["inspect", f"--data={tmp_path}/table.csv"])


def test_reading_compressed_images_prints_no_warnings(tmp_path):
    data = rem_tsrl.convert(
        helpers.create_arrays(observation=(10, 10, 4), actions=2, discrete=True), tmp_path / "data"
    )
    result = helpers.run_cli("inspect", "--data", data, "--json")
    assert (result.stderr, json.loads(result.stdout)["episodes"]) == ("", 8)


def test_a_normal_run_prints_no_warnings(tmp_path):
    arrays = helpers.create_arrays(observation=(17,), actions=6)
    arrays |= {"actions": arrays["actions"] / 2, "timeouts": np.zeros(200)}
    data = rem_tsrl.convert(arrays, tmp_path / "data")
    settings = helpers.get_tiny_settings(
        "bc",
        algo="bc",
        data=data,
        workdir=tmp_path / "run",
        env="d4rl/halfcheetah",
        eval_episodes=1,
    )
    environment = {k: v for k, v in os.environ.items() if not k.startswith("TF_")}
    for steps in (3, 6):  # The second resumes, with the compilation cache.
        result = helpers.run_cli(
            "train", "--json", *helpers.format_flags(**settings | {"steps": steps}), env=environment
        )
        prefixes = [line.split()[0] for line in result.stderr.splitlines() if line[0] != " "]
        assert prefixes == ["Dataset:", "Observations:", "Actions:", "Settings"]
        assert json.loads(result.stdout)["steps"] == steps
