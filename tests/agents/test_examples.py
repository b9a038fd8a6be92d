"""The scripts in examples/ learn."""

import pathlib
import runpy

import numpy as np

EXAMPLES = pathlib.Path(__file__).parents[2] / "examples"


def test_rem_example_learns_the_optimal_values_of_a_chain():
    """Action 1 moves right, and pays 1 when it leaves state 2. Action 0 ends with 0.5."""
    states, actions = np.repeat(np.arange(3), 2), np.tile([0, 1], 3)
    data = {
        "observations": np.eye(3)[states],
        "actions": actions,
        "rewards": np.where(actions, states == 2, 0.5),
        "terminals": (actions == 0) | (states == 2),
        "next_observations": np.eye(3)[(states + 1).clip(max=2)],
    }
    compute_q = runpy.run_path(EXAMPLES / "train_rem.py")["train_rem"](data, steps=1200)
    expected = [[0.5, 0.99**2], [0.5, 0.99], [0.5, 1]]
    np.testing.assert_allclose(compute_q(np.eye(3)).mean(axis=1), expected, atol=3e-3)


def test_tsrl_example_learns_the_dynamics_and_improves_on_random_actions():
    """A point moves by half its action, and is rewarded for staying near the origin."""
    rng = np.random.default_rng(0)
    states, actions = np.float32(rng.uniform(-1, 1, (2, 2000, 1)))
    next_states = states + actions / 2
    data = {
        "observations": states,
        "actions": actions,
        "rewards": -np.square(next_states[:, 0]),
        "next_observations": next_states,
        "terminals": np.zeros(2000),
        "timeouts": np.ones(2000),
    }
    train_tsrl = runpy.run_path(EXAMPLES / "train_tsrl.py")["train_tsrl"]
    policy, model = train_tsrl(data, steps=800, lambda_action=0.1, lambda_t_sym=1.0)

    latents = model.encode((states - states.mean()) / states.std(), actions)
    predicted_change = model.decode_state(model.forward(*latents), 1.0) * states.std()
    assert np.mean((predicted_change - actions / 2) ** 2) < 0.01 * np.mean((actions / 2) ** 2)
    # Random actions cost 0.42 a step, no action 0.33, and the best ones 0.04.
    assert np.mean((states + policy(states) / 2) ** 2) < 0.1
