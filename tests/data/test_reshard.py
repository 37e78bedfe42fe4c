"""Replay through a checkpoint, onto as many learners, more, or fewer."""

import numpy as np
import pytest

from exarl_lite.learning.replicas import Replicas
from tests import toy_envs
from tests.support import SMALL, Rig, stored_replay

COUNTING = {**SMALL, "env": toy_envs.Counter, "envs_per_actor": 2, "updates_per_step": 1}
COUNTING |= {"update_block": 8, "min_replay_size": 0, "trajectory_length": 4, "burn_in": 3}


def learners(count, **given):
    return [Rig(count, Replicas(i, count), **COUNTING | given) for i in range(count)]


def samples(rigs):
    """Everything that can be drawn, by its observations: its other arrays, and its priority."""
    found = {}
    for rig in rigs:
        buffer = rig.buffer
        batch, keys = buffer.sample(1, 6000)
        priority = buffer._tree.leaves[keys[0] % buffer.store.capacity]
        arrays = [x[0] for x in (*batch.steps.arrays(), *batch[1:-2])]
        own = {
            arrays[0][i].tobytes(): ([x[i].tobytes() for x in arrays], priority[i])
            for i in range(6000)
        }
        assert own and not own.keys() & found.keys()
        found |= own
    return found


@pytest.mark.parametrize("model_type", ["MLP", "LSTM"])
@pytest.mark.parametrize(("before", "after"), [(1, 1), (1, 3), (2, 2), (3, 2)])
def test_every_sample_and_priority_is_kept_once(model_type, before, after):
    old = learners(before, model_type=model_type, buffer_capacity=130 * before)
    for actor, rig in enumerate(old):
        rig.feed(25, actor)  # the ring wraps
        keys = np.unique(rig.buffer.sample(1, 500)[1])
        rig.buffer.prioritize(keys, 1.0 + keys % 3)
    new = learners(after, model_type=model_type, buffer_capacity=1000)
    for rig in new:
        rig.learner.set_replay([stored_replay(rig) for rig in old])
    assert samples(new) == samples(old)


def test_a_smaller_buffer_keeps_the_newest_steps_and_goes_on():
    (old,), (new,) = learners(1, buffer_capacity=500), learners(1, buffer_capacity=100, seed=1)
    old.feed(40)
    new.learner.set_replay([stored_replay(old)])
    assert np.array_equal(
        stored_replay(new)["observation_0"], stored_replay(old)["observation_0"][-100:]
    )
    new.feed(5)
    observation = new.buffer.sample(1, 500)[0].steps.observation[0][0]
    assert (observation[:, 0, 0] == observation[:, 1, 0]).all()  # no step leads to another episode


def test_nothing_is_lost_when_the_learners_get_other_shares_of_the_actors():
    old = learners(2, buffer_capacity=600)
    for actor, rig in enumerate(old):
        rig.feed(30, actor)
    new = [Rig(3, Replicas(i, 2), **COUNTING, buffer_capacity=690) for i in range(2)]
    assert len(old[1].buffer.store) > new[1].buffer.store.capacity
    for rig in new:
        rig.learner.set_replay([stored_replay(rig) for rig in old])
    assert samples(new) == samples(old)


def test_a_lone_learners_uniform_replay_goes_on_among_several():
    (old,), new = learners(1, buffer="ReplayBuffer"), learners(2, buffer="ReplayBuffer")
    old.feed(20)
    for rig in new:
        rig.learner.set_replay([stored_replay(old)])
    assert samples(new).keys() == samples([old]).keys()
