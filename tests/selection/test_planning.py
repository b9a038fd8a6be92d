import pandas as pd
import pytest

import rem_tsrl
from experiments import plants
from experiments.plants import process
from rem_tsrl import errors
from tests import helpers


def test_a_named_agent_gets_the_history_of_a_pi_loop_unless_told_otherwise(tmp_path):
    arrays = plants.record_dataset(process.PiLoop())
    for name, settings, expected in [
        ("default", {}, 2),
        ("default", {"steps": 7}, 2),  # This resumes.
        ("stated", {"history": 1}, 1),
        ("paper", {"preset": "paper"}, 1),
    ]:
        helpers.train("bc", tmp_path / name, arrays, **settings)
        assert rem_tsrl.load_policy(tmp_path / name).task.history == expected


@pytest.mark.parametrize(
    ("algo", "settings"), [("bc", {}), ("td3_bc", {"alpha": 2.5}), ("iql", {"preset": "paper"})]
)
def test_a_constraint_that_nothing_would_enforce_is_refused(tmp_path, algo, settings):
    arrays = helpers.create_arrays()
    table = pd.DataFrame({"level": arrays["observations"][:, 0], "action": arrays["actions"][:, 0]})
    with pytest.raises(errors.InputError, match="Only policy selection enforces --keep"):
        rem_tsrl.train(algo, table, tmp_path, reward="level", keep="level < 1", **settings)
