import os
import pathlib

import nbclient
import nbformat
import numpy as np
import pytest

from tests import helpers

ROOT = pathlib.Path(__file__).parents[1]
PARAMETER_OVERRIDES = {
    "tsrl_on_d4rl": f"DATA, SETTINGS = 'dataset.npz', {helpers.get_tiny_settings('tsrl')}",
    "rem_on_a_replay": f"STEPS, SETTINGS = 600, {helpers.get_tiny_settings('rem')}",
    "your_own_csv": "DAYS, SETTINGS = 1, {'steps': 6, 'history': 2, 'allow_unverified': True}",
}


@pytest.mark.long
@pytest.mark.parametrize("name", PARAMETER_OVERRIDES)
def test_notebook_runs_with_small_parameters_and_ends_with_a_plot(tmp_path, monkeypatch, name):
    monkeypatch.setenv("PYTHONPATH", os.fspath(ROOT))
    monkeypatch.delenv("MPLBACKEND")
    np.savez(tmp_path / "dataset.npz", **helpers.create_arrays())
    notebook = nbformat.read(ROOT / f"experiments/notebooks/{name}.ipynb", 4)
    (parameter_cell,) = (
        cell for cell in notebook.cells if "parameters" in cell.metadata.get("tags", ())
    )
    parameter_cell.source += f"\n{PARAMETER_OVERRIDES[name]}"
    nbclient.execute(notebook, cwd=tmp_path, skip_cells_with_tag="install", timeout=600)
    assert "image/png" in notebook.cells[-1].outputs[-1].data
