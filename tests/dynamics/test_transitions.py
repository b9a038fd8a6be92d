import jax
import numpy as np
import pandas as pd

import rem_tsrl
from rem_tsrl.dynamics import transitions
from tests import helpers
from tests.dynamics.support import analyze_data, simulate_lag


def test_a_large_dataset_is_sampled_from_end_to_end(monkeypatch):
    monkeypatch.setattr(transitions, "MAX_TRANSITIONS", 1000)
    arrays = helpers.create_arrays(rows=20_000) | {"rewards": np.arange(20_000)}
    sample = analyze_data(arrays).transitions
    assert 900 < sample.row_count <= 1000
    assert np.histogram(sample.reward, 4, (0, 20_000))[0].min() > 100
    assert (np.diff(sample.reward)[sample.continues[:-1]] == 1).all()


def test_a_long_episode_is_cut_only_where_the_sample_skips_rows(monkeypatch):
    arrays = simulate_lag(rows=21_000, length=21_000) | {"rewards": np.arange(21_000)}
    np.testing.assert_array_equal(analyze_data(arrays).transitions.age, np.arange(20_999))
    monkeypatch.setattr(transitions, "MAX_TRANSITIONS", 12_000)
    sample = analyze_data(arrays).transitions
    np.testing.assert_array_equal(sample.continues[:-1], np.diff(sample.reward) == 1)
    assert not sample.continues[:-1].all()


def test_formulas_give_values_and_gradients_in_the_units_of_the_data():
    rng = np.random.default_rng(0)
    level, mode = rng.normal(20, 4, 600), rng.choice(["day", "night"], 600)
    frame = pd.DataFrame({"level": level, "mode": mode, "action": rng.uniform(0, 9, 600)})
    sql = {"reward": """-3 * "next_level" * ("mode" = 'day')""", "keep": '"level" < 24'}
    dataset = analyze_data(rem_tsrl.load_dataset(frame, **sql))
    rows, formulas = dataset.transitions, dataset.formulas
    steps = np.hstack([rows.state, rows.action, rows.next_state])[:, list(formulas.entries)]
    np.testing.assert_allclose(formulas.compute_rewards(steps, 0), rows.reward, atol=1e-3)
    np.testing.assert_array_equal(formulas.compute_violations(steps), level[:-1] >= 24)
    gradients = jax.grad(lambda x: formulas.evaluate_with_gradients(x, 0 * rows.reward)[0].sum())(
        steps
    )
    index = formulas.entries.index(dataset.task.state_size + dataset.task.action_size)
    expected = -3 * level[:-1].std() * (mode[:-1] == "day")
    np.testing.assert_allclose(gradients[:, index], expected, rtol=0.01)
