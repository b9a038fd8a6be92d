import jax
import numpy as np
import pytest

from rem_tsrl.model_based import TrustRegionPolicy
from tests import helpers


@pytest.mark.parametrize("discrete", [False, True])
def test_the_clone_takes_over_once_the_plant_has_left_the_logged_range(discrete):
    """The logged range is ±1. The first column is endogenous, and the second is the weather."""
    policy = TrustRegionPolicy(task=helpers.create_vector_task(2, 1 + discrete, discrete=discrete))
    state = jax.tree.map(np.zeros_like, policy.init(jax.random.key(0)))
    state.state_range[:], state.endogenous[0] = [[-1], [1]], 1
    state.excitation.directions[:], state.excitation.residual_std[:] = 1, 1
    bias = jax.tree.leaves(state.correction.params)[-2]
    bias[-1] = 20  # The clone always takes 0, and the correction asks for 1.
    state = state._replace(radius=np.float32(32))

    observations = np.float32([[0, 0], [1.15, 0], [0, 9], [1.45, 0], [-1.45, 0], [9, 9]])
    actions = np.ravel(policy.act(state, observations))
    np.testing.assert_allclose(actions, [1, 1, 1, 0, 0, 0], atol=1e-5)
    if not discrete:
        assert policy.act(state, np.float32([[1.3, 0]])).item() == pytest.approx(0.5, abs=1e-3)
