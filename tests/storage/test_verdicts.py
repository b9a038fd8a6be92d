"""A stored verdict belongs to one policy."""

import pytest

from rem_tsrl.storage.workdir import ESTIMATE, SUMMARY, Workdir
from tests import helpers


def write_run(path, policy_checksums, evaluated):
    """Writes a run of the seeds 3 and 4. `evaluated` maps seeds to their evaluated checksums."""
    workdir = Workdir(path)
    workdir.write_run_config(helpers.create_run_config(run={"seeds": (3, 4)}))
    rows = [{"name": "clone", "outcome": "unknown"}, {"name": "near", "outcome": "better"}]
    summary = {"algo": "auto", "steps": 5, "seeds": [3, 4], "data": "arrays"}
    summary |= {"candidates": [rows, rows], "chosen": ["near", "clone"]}
    workdir.write_json(SUMMARY, summary | {"policy_checksums": policy_checksums})
    by_seed = [
        {"seed": seed, "outcome": "worse", "policy_checksum": checksum}
        for seed, checksum in evaluated.items()
    ]
    workdir.write_json(ESTIMATE, {"steps": 5, "by_seed": by_seed})
    return workdir


@pytest.mark.parametrize(
    ("policy_checksums", "evaluated", "is_current"),
    [
        pytest.param(["a", "b"], {3: "a", 4: "b"}, True, id="same policies"),
        pytest.param(["a", "b"], {3: "a", 4: "c"}, False, id="selected again"),
        pytest.param(["a", "b"], {3: None, 4: None}, False, id="evaluated before checksums"),
        pytest.param([], {3: None, 4: None}, True, id="finished before checksums"),
        pytest.param([], {4: None}, False, id="not the first seed"),
    ],
)
def test_evaluation_is_used_only_for_its_policies(
    tmp_path, policy_checksums, evaluated, is_current
):
    workdir = write_run(tmp_path, policy_checksums, evaluated)
    assert bool(workdir.read_current_result(ESTIMATE)) == is_current
    outcomes = [workdir.read_outcome(3, "a"), workdir.read_outcome(4, "b")]
    assert outcomes == (["worse", "worse"] if is_current else ["better", "unknown"])


def test_policy_that_is_not_the_final_one_has_no_outcome(tmp_path):
    workdir = write_run(tmp_path, ["a", "b"], {3: "a", 4: "b"})
    assert workdir.read_outcome(3, "b") is None
    workdir.write_run_config(helpers.create_run_config(agent={"steps": 9}))
    assert workdir.read_outcome(3, "a") is None
