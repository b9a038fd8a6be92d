import numpy as np

from rem_tsrl.dynamics import Transitions, kernel_regression


def test_entries_that_only_a_nonlinear_function_needs_are_restored_and_noise_is_not():
    rng = np.random.default_rng(0)
    state, action = rng.uniform(-1, 1, (1500, 8)), rng.uniform(-1, 1, (1500, 1))
    reward = np.sign(state[:, 2] * state[:, 5]) * action[:, 0] + state[:, 0] / 2
    transitions = Transitions(state, action, reward, state, *[None] * 6)
    errors, entries = np.r_[np.zeros(8), 0.8, 1.0], np.arange(8)
    for relevant in ([0], [0, 2, 5]):
        restored = kernel_regression.restore_relevant_entries(
            transitions, entries >= 0, np.isin(entries, relevant), errors
        )
        assert np.flatnonzero(restored).tolist() == [0, 2, 5]
