import numpy as np

from rem_tsrl.data.moments import Moments


def test_blocks_of_any_size_match_numpy_despite_a_large_offset():
    rows, moments = np.random.default_rng(0).normal([1e9, -3], [1, 5], (10_000, 2)), Moments()
    for block in np.split(rows, [0, 1, 3000, 9000, 9990]):
        moments.add(block)
    actual = moments.mean, moments.std, moments.low, moments.high
    np.testing.assert_allclose(actual, [f(rows, axis=0) for f in (np.mean, np.std, np.min, np.max)])
