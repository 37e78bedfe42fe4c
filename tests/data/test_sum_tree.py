import numpy as np
import pytest

from exarl_lite.data.buffers.sum_tree import SumTree


def test_each_index_owns_its_share_of_the_total():
    tree = SumTree(5)
    tree.set(np.array([0, 2, 4]), np.array([1.0, 2.0, 1.0]))
    assert tree.find(np.array([0, 0.24, 0.25, 0.74, 0.75, 0.99])).tolist() == [0, 0, 2, 2, 4, 4]


def test_sampling_still_matches_the_weights_after_a_million_updates():
    rng, tree, size = np.random.default_rng(0), SumTree(1000), 1000
    for _ in range(10_000):
        tree.set(rng.integers(size, size=100), 10.0 ** rng.uniform(-12, 12, 100))
    weights = (
        rng.uniform(0, 1e-9, size).astype(np.float32).astype(float)
    )  # far below the rounding errors of the earlier sums
    for index in np.split(np.arange(size), 100):
        tree.set(index, weights[index])

    assert tree.total == pytest.approx(weights.sum(), rel=1e-12, abs=0)
    draws = 1_000_000
    counts = np.bincount(tree.find((np.arange(draws) + 0.5) / draws), minlength=size)
    np.testing.assert_allclose(counts, weights / weights.sum() * draws, atol=1)


def test_a_tree_of_several_levels_finds_what_a_running_sum_does():
    rng, size = np.random.default_rng(0), 1_100_000
    weights, tree = rng.integers(4, size=size).astype(float), SumTree(size)
    tree.set(np.arange(size), weights)
    weights[changed := rng.integers(size, size=50)] = 1000
    tree.set(changed, 1000.0)
    points = rng.integers(weights.sum(), size=2000) + 0.5
    assert np.array_equal(tree.find(points / weights.sum()), weights.cumsum().searchsorted(points))
