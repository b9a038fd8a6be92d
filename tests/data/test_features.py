import functools

import jax
import numpy as np
import pytest

from rem_tsrl import load_dataset
from rem_tsrl.data import features, statistics
from rem_tsrl.data.normalizer import Normalizer


def create_mixed_statistics(column_count):
    """Columns cycle through numeric, 2 labels and 3 labels, in observations and actions alike."""
    rng = np.random.default_rng(0)
    columns = {
        f"c{i:03}": rng.choice(list("abc"[: 1 + i % 3]), 40) if i % 3 else rng.random(40)
        for i in range(column_count)
    }
    source = {"observations": columns, "actions": columns, "rewards": np.ones(40)}
    return statistics.compute_statistics(load_dataset(source | {"terminals": np.ones(40)}), 1e9)


def round_trip_action(task, normalizer, stored):
    encoded = features.encode_action(task, normalizer, stored)
    return encoded, features.decode_action(task, normalizer, encoded)


@pytest.mark.parametrize("column_count", [3, 40])
def test_mixed_columns_are_encoded_and_decoded(column_count):
    summary = create_mixed_statistics(column_count)
    task, normalizer = summary.task, Normalizer.fit(summary, "raw")
    stored = np.concatenate([episode.actions for episode in summary.episodes])
    encoded, decoded = jax.vmap(functools.partial(round_trip_action, task, normalizer))(stored)
    states = jax.vmap(functools.partial(features.encode_state, task, normalizer))(stored)
    levels = enumerate(task.action_levels)
    one_hots = np.hstack([np.eye(n)[stored[:, i].astype(int)] for i, n in levels if n])
    np.testing.assert_array_equal(encoded[:, task.continuous_size :], one_hots)
    np.testing.assert_array_equal(states[:, task.continuous_size :], one_hots)
    np.testing.assert_allclose(decoded, stored, atol=1e-6)
    negative_scores = np.asarray(encoded) - 5 * (
        np.arange(task.action_size) >= task.continuous_size
    )
    np.testing.assert_allclose(features.discretize_scores(task, negative_scores), encoded)


def test_the_size_of_the_traced_program_is_independent_of_the_column_count():
    def count_equations(column_count):
        summary = create_mixed_statistics(column_count)
        task, normalizer = summary.task, Normalizer.fit(summary, "raw")

        def encode_row(row):
            encoded, decoded = round_trip_action(task, normalizer, row)
            state = features.encode_state(task, normalizer, row)
            return state, decoded, features.discretize_scores(task, encoded)

        return len(jax.make_jaxpr(encode_row)(np.zeros(column_count, np.float32)).eqns)

    assert count_equations(300) == count_equations(30)
