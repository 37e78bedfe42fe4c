import numpy as np
import pytest
from keras import ops

from exarl_lite.learning.optimizers import Muon, orthogonalised
from exarl_lite.models import layout
from tests.support import Rig

SHAPES = {
    "first/kernel": (20, 16),
    "wide/kernel": (16, 24),
    "wide/bias": (24,),
    "tall/kernel": (24, 16),
    "narrow/kernel": (16, 4),
    "head/kernel": (16, 16),
}


def test_weak_directions_are_raised_to_the_strong_and_none_is_turned():
    rng = np.random.default_rng(0)
    left, _, right = np.linalg.svd(rng.normal(size=(16, 24)), full_matrices=False)
    given = (left * np.geomspace(1, 0.02, 16)) @ right
    result = ops.convert_to_numpy(orthogonalised(ops.convert_to_tensor(given[None], "float32")))
    within = left.T @ result[0] @ right.T
    assert 0.65 < np.diag(within).min() <= np.diag(within).max() < 1.25
    np.testing.assert_allclose(within, np.diag(np.diag(within)), atol=1e-3)


def test_only_wide_hidden_matrices_leave_adam_and_they_step_against_the_gradient():
    gradient = np.random.default_rng(0).normal(size=layout.size(SHAPES)).astype(np.float32)
    given = map(ops.convert_to_tensor, (np.ones_like(gradient), gradient, gradient))
    change = ops.convert_to_numpy(Muon(SHAPES, ["head"]).change(*given, 0.01))
    changes, gradients = (layout.views(SHAPES, x) for x in (change, gradient))
    own = [name for name in SHAPES if not np.all(changes[name] == 1)]
    assert own == ["wide/kernel", "tall/kernel"]
    for name in own:
        left, _, right = np.linalg.svd(gradients[name], full_matrices=False)
        assert np.corrcoef(changes[name].ravel(), -(left @ right).ravel())[0, 1] > 0.97
        assert 0.003 < changes[name].std() < 0.005


@pytest.mark.slow
def test_decay_shrinks_kernels_by_the_learning_rate_and_spares_an_lrus_timescales():
    def updated(weight_decay):
        given = {"model_type": "LRU", "lstm_layers": [4], "head_dense": [], "batch_size": 2}
        given |= {"update_block": 1, "updates_per_step": 0.01, "min_replay_size": 0, "xla": False}
        rig = Rig(**given, learning_rate=0.1, weight_decay=weight_decay)
        before = rig.learner.trainer.weights
        rig.learner.add(0, rig.collect())
        rig.learner.learn()
        while not rig.learner.updates:
            rig.learn_for(100)
        assert rig.learner.updates == 1
        return rig.blueprint.weights, before, rig.learner.trainer.weights

    (shapes, before, plain), (_, _, decayed) = updated(0), updated(2)
    lost, before = layout.views(shapes, plain - decayed), layout.views(shapes, before)
    for name in shapes:
        shrinks = name.endswith("kernel") and "lambda" not in name
        np.testing.assert_allclose(lost[name], 0.2 * before[name] * shrinks, atol=1e-6)
