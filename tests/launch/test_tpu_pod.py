"""gcloud, git, curl, ssh-add and rem-tsrl are mocks on the PATH. No test uses the network."""

import os
import pathlib
import shlex
import signal
import subprocess
import sys
import time

import pytest

ROOT = pathlib.Path(__file__).parents[2]
UNSAFE_PATH = 'gs://bucket/it\'s $(touch ran); `x` "y"'
SWEEP_ARGUMENTS = ["--", "sweep", "plan.py", "--root", UNSAFE_PATH]
BILLING_WARNING = "billed until you run: python -m launch.tpu_pod delete --name=p --zone=z"


class MockCloud:
    def __init__(self, directory):
        self.directory = directory
        (directory / "faults").mkdir()
        gcloud = pathlib.Path(__file__).with_name("gcloud.py")
        programs = {
            "gcloud": f'exec {sys.executable} -S {gcloud} "$@"',
            "git": 'tar cf "${2#--output=}" -T /dev/null',
            "ssh-add": f'[ -n "$SSH_AUTH_SOCK" ] && cat {directory}/agent_keys',
            "curl": 'case "$*" in *number) printf $WORKER;; *) printf a:0:1,b:1:2;; esac',
            "python3": f"mkdir -p .venv/bin; cp {directory}/work .venv/bin/rem-tsrl",
            "work": f"""cd {directory}; echo "$TPU_PROCESS_BOUNDS $*" >> started
                while [ -e hold ]; do sleep 0.05; done; echo final output; [ ! -e fail ]""",
        }
        self.variables = {
            "PATH": f"{directory}:{os.environ['PATH']}",
            "CLOUD": directory,
            "HOME": directory,
            "SSH_AUTH_SOCK": "mock-agent",
        }
        for name, body in programs.items():
            (directory / name).write_text(f"#!/bin/sh\n{body}\n")
            (directory / name).chmod(0o755)

    def inject_faults(self, **faults_by_verb):
        for verb, faults in faults_by_verb.items():
            (self.directory / "faults" / verb).write_text(faults)

    def start_launcher(self, action, *arguments):
        flags = ["--name=p", "--zone=z", "--poll_seconds=0"]
        return subprocess.Popen(
            [sys.executable, "-m", "launch.tpu_pod", action, *flags, *arguments],
            cwd=ROOT,
            env=os.environ | self.variables,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )

    def list_started_jobs(self):
        file = self.directory / "started"
        return sorted(file.read_text().splitlines()) if file.exists() else []

    def launch_blocked_job(self):
        (self.directory / "hold").touch()
        launcher = self.start_launcher("all", *SWEEP_ARGUMENTS)
        while len(self.list_started_jobs()) < 2 and launcher.poll() is None:
            time.sleep(0.02)
        return launcher

    @property
    def has_slice(self):
        return (self.directory / "state").exists()


def wait_for_exit(process):
    return process.communicate(timeout=120)[0], process.returncode


@pytest.fixture
def cloud(tmp_path):
    yield MockCloud(tmp_path)
    (tmp_path / "hold").unlink(missing_ok=True)


EXPECTED_JOBS = [
    f"1,1,1 sweep plan.py --root {UNSAFE_PATH} --workers=2 --worker={index}" for index in range(2)
]


def test_each_worker_runs_once_and_slice_is_deleted_despite_errors_and_preemption(cloud):
    cloud.inject_faults(
        create="refused dropped",
        describe="ok refused ok refused ok ok refused",
        scp="refused",
        ssh="preempted refused dropped dropped refused dropped",
        delete="refused ok refused",
    )
    output, status = wait_for_exit(cloud.start_launcher("all", *SWEEP_ARGUMENTS))
    assert (status, cloud.list_started_jobs(), cloud.has_slice) == (0, EXPECTED_JOBS, False), output


def test_job_survives_sighup_and_another_launcher_polls_it(cloud):
    (launcher := cloud.launch_blocked_job()).send_signal(signal.SIGHUP)
    assert wait_for_exit(launcher)[0].count(BILLING_WARNING) == 2
    output, status = wait_for_exit(cloud.start_launcher("all", *SWEEP_ARGUMENTS, "--another=flag"))
    assert (status, cloud.has_slice) == (1, True)
    assert "running another command" in output
    watcher, second_launcher = (
        cloud.start_launcher("watch"),
        cloud.start_launcher("all", *SWEEP_ARGUMENTS),
    )
    for process in (watcher, second_launcher):
        assert any(line.startswith("running on") for line in process.stdout)
    watcher.terminate()
    assert BILLING_WARNING in wait_for_exit(watcher)[0]
    (cloud.directory / "hold").unlink()
    assert (wait_for_exit(second_launcher)[1], cloud.list_started_jobs(), cloud.has_slice) == (
        0,
        EXPECTED_JOBS,
        False,
    )


def test_interrupt_deletes_slice_and_failed_deletion_prints_billing_warning(cloud):
    (launcher := cloud.launch_blocked_job()).terminate()
    assert (wait_for_exit(launcher)[1], cloud.has_slice) == (1, False)
    (cloud.directory / "hold").unlink()
    (cloud.directory / "fail").touch()
    cloud.inject_faults(delete="refused " * 60)
    output, status = wait_for_exit(cloud.start_launcher("all", *SWEEP_ARGUMENTS))
    assert (status, cloud.has_slice) == (1, True)
    assert "\nfinal output\n" in output
    assert BILLING_WARNING in output.partition("final output")[2]


def test_a_dry_run_prints_every_command_and_runs_none(cloud):
    output, _ = wait_for_exit(
        cloud.start_launcher("all", "--dry_run", "--", "train", "--workdir", UNSAFE_PATH)
    )
    tokens = shlex.split(output)
    verbs = [tokens[index + 4] for index, token in enumerate(tokens) if token == "gcloud"]
    assert [verb for verb in verbs if verb != "describe"] == ["create", "scp", "ssh", "delete"]
    assert not list((cloud.directory / "faults").iterdir())
    output, _ = wait_for_exit(
        cloud.start_launcher("all", "--", "train", "--data=gs://a/b", "--workdir=runs")
    )
    assert "must be on gs://" in output


@pytest.mark.parametrize(
    ("key_exists", "agent_keys", "expected_agent"),
    [
        (False, ["OTHERKEY"], ""),
        (True, ["OTHERKEY"], ""),
        (True, ["OTHERKEY", "GCLOUDKEY"], "mock-agent"),
    ],
)
def test_upload_uses_ssh_agent_only_if_it_holds_the_gcloud_key(
    cloud, tmp_path, key_exists, agent_keys, expected_agent
):
    (tmp_path / "agent_keys").write_text("".join(f"ssh-rsa {key} agent\n" for key in agent_keys))
    if key_exists:
        (tmp_path / ".ssh").mkdir()
        (tmp_path / ".ssh/google_compute_engine.pub").write_text("ssh-rsa GCLOUDKEY user@host\n")
    output, status = wait_for_exit(cloud.start_launcher("all", *SWEEP_ARGUMENTS))
    assert (status, cloud.list_started_jobs()) == (0, EXPECTED_JOBS), output
    assert (tmp_path / "scp_agent").read_text() == expected_agent
    assert ("ssh-agent is not used" in output) == (not expected_agent)
