"""A small plant, and a run that has a monitor of it without having trained any model."""

import jax
import numpy as np
import pytest

from rem_tsrl import dynamics
from rem_tsrl.deployment import calibration
from rem_tsrl.storage.workdir import Workdir
from tests import helpers
from tests.deployment import support
from tests.dynamics.support import analyze_data


@pytest.fixture(scope="session")
def fitted_ensemble():
    """Returns the plant's dataset, and a residual ensemble whose networks are zero."""
    dataset = analyze_data(support.record_table())
    model = dynamics.ResidualEnsemble(dataset.task, steps=1)
    scope, fields = model.fit_closed_form(dataset, seed=0)
    shapes = jax.eval_shape(model.init, jax.random.key(0))
    state = jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), shapes)._replace(**fields)
    return dataset, dynamics.Ensemble(model, model.get_members(state), scope)


@pytest.fixture(scope="session")
def monitored_run(tmp_path_factory, fitted_ensemble):
    """Returns the work directory of a policy that has a monitor and no history."""
    workdir = tmp_path_factory.mktemp("run")
    helpers.train("bc", workdir, support.record_table(), history=1)
    calibration.store_monitor(Workdir(workdir), [0], *fitted_ensemble)
    return workdir
