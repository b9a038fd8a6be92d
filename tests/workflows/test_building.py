"""One command, from a historian's raw export to a page and an ONNX file."""

import numpy as np
import pytest

import rem_tsrl
from experiments import air_handler, buildings
from rem_tsrl.storage.workdir import ESTIMATE, Workdir
from tests import helpers


@pytest.mark.long
def test_a_building_gets_a_cheaper_controller_and_the_evidence_for_it(tmp_path, default_xla_flags):
    building, workdir = air_handler.Building(), tmp_path / "run"
    building.export(tmp_path / "exports")
    outputs = [f"--report={tmp_path}/page.html", f"--onnx={tmp_path}/policy.onnx"]
    command = ["train", f"--flagfile={air_handler.FLAGFILE}", f"--data={tmp_path}/exports"]
    result = helpers.run_cli(
        *command, f"--workdir={workdir}", "--steps=150", "--model_steps=1200", *outputs, timeout=600
    )
    assert result.returncode == 0, result.stderr
    assert "The policy saves" in " ".join(result.stdout.split())

    policy = rem_tsrl.load_policy(workdir)
    assert set(policy.set_points) == {"ZN.TEMP.SP", "AHU1.SAT.SP"}
    assert {"WX.WIND", "ELEC.VOLTS", "WX.BARO"} <= set(policy.unused)
    assert "WX.WIND" in Workdir(workdir).read_run_config().data.imputed_columns
    failed_sensors = dict.fromkeys(policy.unused, np.nan)
    current = building.evaluate(air_handler.CurrentController())
    learned = building.evaluate(buildings.PolicyController(policy, failed_sensors))
    assert learned.dollars_per_day < 0.95 * current.dollars_per_day
    assert np.all(np.less_equal(learned, current))

    (estimate,) = Workdir(workdir).read_json(ESTIMATE)["by_seed"]
    saving = current.dollars_per_day - learned.dollars_per_day
    assert 0 < estimate["gain"]["low"] < saving < estimate["gain"]["high"]
    page = (tmp_path / "page.html").read_text()
    assert "The new policy is better" in page
    assert "To find out more, vary" in page
    assert "upper limit 25, in the rows where it applies" in page
    assert "America/Chicago" in page
    assert page.count("<img") == 5
    assert "CH2.ENABLE,override" in (tmp_path / "page.test_plan.csv").read_text()
    controller = buildings.OnnxController(tmp_path / "policy.onnx")
    week = buildings.compare_onnx_controller(building, policy, controller)
    assert week["onnx_difference"] == pytest.approx(0, abs=0.05)
