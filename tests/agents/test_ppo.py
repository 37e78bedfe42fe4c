import numpy as np

from tests import toy_envs
from tests.support import BRIEF, Rig

LONG = {**BRIEF, "agent": "PPO", "model_type": "LSTM", "rollout_length": 12, "epochs": 3}


def test_each_epoch_holds_every_sequence_whole_with_the_state_that_entered_it():
    rig = Rig(**LONG, env=toy_envs.Counter, env_kwargs={"shortest": 99, "longest": 99}).scramble()
    rollout, calls = rig.collect(), rig.record_updates()
    rig.learner.add(0, rollout)
    rig.learner.learn()

    (batches,) = calls
    observation = batches.steps.observation[0].reshape(3, 6, 4, 2)  # epoch, sequence, step
    assert batches.state.shape[:2] == (9, 2)  # minibatches of 8 steps are 2 sequences
    assert (np.diff(observation[..., 1]) == 1).all()
    starts = map(tuple, rollout.steps.observation[0][:, :-1:4].reshape(-1, 2))
    states = dict(zip(starts, rollout.state, strict=True))
    for epoch, epoch_states in zip(observation, batches.state.reshape(3, 6, -1), strict=True):
        assert sorted(map(tuple, epoch[:, 0])) == sorted(states)
        assert np.array_equal(epoch_states, [states[tuple(first)] for first in epoch[:, 0]])


def test_a_round_waits_for_as_many_rollouts_as_there_are_actors():
    rig = Rig(2, **LONG, env=toy_envs.AnySpaces)
    rig.feed(1, actor=1)
    rig.learner.learn()
    assert rig.learner.updates == 0
    rig.feed(1, actor=1)
    rig.learner.learn()
    assert rig.learner.updates == 3 * (2 * 24 // 8)
    assert rig.learner.take_metrics()["behaviour_log_ratio"] < 1e-5
