"""A mock of `gcloud compute tpus`. The slice is a directory with a home directory per host.

As in gcloud's source, `ssh` repeats its command after a dropped connection, and exits with 255
after its last attempt, and `scp` fails if ssh-agent holds keys but not gcloud's.

Each file `faults/VERB` lists the faults to inject into the next calls.
"""

import os
import pathlib
import shutil
import subprocess
import sys

CLOUD = pathlib.Path(os.environ["CLOUD"])
STATE_FILE = CLOUD / "state"
HOME_DIRECTORIES = [CLOUD / "slice" / str(index) for index in range(2)]
NEXT_STATES = {"ACCEPTED": "PROVISIONING", "PROVISIONING": "ACTIVE", "SUSPENDING": "SUSPENDED"}


def exit_with_error(message, status=1):
    print(f"ERROR: (gcloud.compute.tpus) {message}", file=sys.stderr)
    sys.exit(status)


def run_ssh(command, fault):
    status = 0
    for index, home in enumerate(HOME_DIRECTORIES):
        for _ in range(2 if fault == "dropped" else 1):
            env = os.environ | {"WORKER": str(index)}
            status |= subprocess.run(["sh", "-c", command], cwd=home, env=env).returncode
    sys.exit(status)


def main(verb, *arguments):
    fault_file = CLOUD / "faults" / verb
    fault, *remaining_faults = (fault_file.read_text().split() if fault_file.exists() else []) or [
        ""
    ]
    fault_file.write_text(" ".join(remaining_faults))
    if fault == "refused":
        exit_with_error("UNAVAILABLE: try again", 255 if verb in ("ssh", "scp") else 1)
    if verb == "create":
        if STATE_FILE.exists():
            exit_with_error("ALREADY_EXISTS")
        STATE_FILE.write_text("ACCEPTED")
        for home in HOME_DIRECTORIES:
            home.mkdir(parents=True)
        return exit_with_error("the connection was reset") if fault == "dropped" else None
    if not STATE_FILE.exists():
        exit_with_error("NOT_FOUND")
    if fault == "preempted":
        STATE_FILE.write_text("SUSPENDING")
    state = STATE_FILE.read_text()
    if verb == "describe":
        STATE_FILE.write_text(NEXT_STATES.get(state, state))
        return print(state)
    if verb == "delete":
        if state in ("PROVISIONING", "SUSPENDING"):
            exit_with_error(f"FAILED_PRECONDITION: cannot be deleted in state {state}")
        STATE_FILE.unlink()
        return shutil.rmtree(CLOUD / "slice")
    if state != "ACTIVE":
        exit_with_error("the node is not ready", 255)
    if verb == "scp":
        agent = subprocess.run(["ssh-add", "-L"], capture_output=True, text=True)
        if agent.returncode == 0 and "GCLOUDKEY" not in agent.stdout:
            exit_with_error("SSH Key is not present in the SSH agent.")
        (CLOUD / "scp_agent").write_text(os.environ.get("SSH_AUTH_SOCK", ""))
        return [shutil.copy(arguments[0], home) for home in HOME_DIRECTORIES]
    (option,) = (argument for argument in arguments if argument.startswith("--command="))
    return run_ssh(option.removeprefix("--command="), fault)


if __name__ == "__main__":
    main(*sys.argv[4:])
