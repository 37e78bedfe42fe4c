import keras
import numpy as np

from exarl_lite.backend import interface as backend
from tests import toy_envs
from tests.support import BRIEF, Rig


def test_its_loss_and_gradient_are_those_of_the_keras_cell(monkeypatch):
    """Two layers, with stored states, and episodes that start in the middle of a sequence."""
    monkeypatch.setattr(backend, "gpu_name", lambda: None)  # a GPU always fuses
    results = []
    for xla in (True, False):  # the second is fused
        model = {"agent": "A3C", "model_type": "LSTM", "lstm_layers": [5, 3], "xla": xla}
        rig = Rig(
            **BRIEF | model | {"trajectory_length": 12, "rollout_length": 12},
            env=toy_envs.AnySpaces,
        ).scramble()
        assert [core.fused for core in rig.network._cores.values()] == [not xla] * 2
        rollout, calls = rig.collect(), rig.record_updates()
        assert rollout.steps.episode_start[:, 1:].any() and rollout.state.any()
        rig.learner.add(0, rollout)
        statistics = rig.learner.shared.normalizer.flat
        rig.learner.learn()
        batch = keras.tree.map_structure(lambda x: x[0], calls[0])
        gradient, loss, _ = rig.gradient(batch, statistics)
        results.append(np.append(gradient, loss.value))
    assert np.count_nonzero(results[0]) > 0.95 * len(results[0])
    np.testing.assert_allclose(results[1], results[0], rtol=1e-3, atol=1e-6)
