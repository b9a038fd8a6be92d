"""SIGKILL at random times. Each process is forked from a server with the modules preloaded."""

import multiprocessing
import random
import time

import pytest

from rem_tsrl.storage import checkpoints
from rem_tsrl.storage.workdir import Workdir
from tests import helpers


@pytest.mark.parametrize(
    ("algo", "kill_count", "settings"),
    [
        ("tsrl", 6, {"tdm_steps": 40, "steps": 200}),
        pytest.param("rem", 20, {"steps": 500, "data_memory_gb": 4e-6}, marks=pytest.mark.long),
    ],
)
def test_repeatedly_killed_run_ends_bit_identical(tmp_path, algo, kill_count, settings):
    settings = settings | {"checkpoint_every": 10, "log_every": 4}
    helpers.train(algo, tmp_path / "uninterrupted", **settings)
    context, rng = multiprocessing.get_context("forkserver"), random.Random(0)
    context.set_forkserver_preload(["tests.helpers", "rem_tsrl.workflows.train"])
    workdir, update_counts, interrupted_saves = Workdir(tmp_path / "killed"), [0], 0

    def list_partial_checkpoints():
        return set(workdir.checkpoints.glob("*.orbax-checkpoint-tmp*"))

    for kill_index in range(kill_count):
        process = context.Process(target=helpers.train, args=(algo, str(workdir)), kwargs=settings)
        process.start()
        while (
            process.is_alive()
            and (checkpoints.find_latest_update(workdir) or 0) == update_counts[-1]
        ):
            time.sleep(0.002)
        if kill_index % 2:
            time.sleep(rng.uniform(0, 0.05))
        while kill_index % 2 == 0 and process.is_alive() and not list_partial_checkpoints():
            time.sleep(0.001)
        process.kill()
        process.join()
        assert process.exitcode == -9
        interrupted_saves += bool(list_partial_checkpoints())
        update_counts.append(checkpoints.find_latest_update(workdir))

    assert interrupted_saves >= kill_count // 6
    assert update_counts[1] < 40 < update_counts[-1]  # For TSRL, both phases.
    helpers.train(algo, str(workdir), **settings)
    helpers.assert_same_run(workdir.path, tmp_path / "uninterrupted")
