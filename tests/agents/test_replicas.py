"""Two learners in two threads, against one learner that is given all their data."""

import threading
from concurrent.futures import ThreadPoolExecutor

import keras
import numpy as np
import pytest

from exarl_lite.learning.replicas import Replicas
from tests import toy_envs
from tests.support import BRIEF, Rig

# With a large epsilon Adam's step follows the gradient's size, and not just its sign.
BASE = {**BRIEF, "env": toy_envs.AnySpaces, "adam_epsilon": 0.1, "learning_rate": 1.0}


class Pair:
    """Only one thread runs at a time, as tracing is not meant to be shared."""

    def __init__(self, actors=2, **given):
        self._turn, self._barrier, self._values = threading.Lock(), threading.Barrier(2), [0, 0]
        self.rigs = [
            Rig(actors, Replicas(i, 2, lambda x, i=i: self._total(i, x)), **given) for i in (0, 1)
        ]

    def _total(self, position, values):
        self._values[position] = values
        self._turn.release()
        self._barrier.wait(60)
        total = self._values[0] + self._values[1]
        self._barrier.wait(60)
        self._turn.acquire()
        return total

    def each(self, work):
        def run(position):
            with self._turn:
                work(position, self.rigs[position].learner)

        with ThreadPoolExecutor(2) as pool:
            list(pool.map(run, (0, 1)))

    def assert_like(self, whole, before):
        first, second = (rig.learner.get_state() for rig in self.rigs)
        assert np.abs(whole.get_state()["weights"] - before).max() > 1e-3
        for name, expected in whole.get_state().items():
            np.testing.assert_array_equal(first[name], second[name], err_msg=name)
            np.testing.assert_allclose(first[name], expected, rtol=1e-4, atol=2e-6, err_msg=name)


@pytest.mark.parametrize("agent", ["DQN", "R2D2"])
@pytest.mark.slow
def test_two_q_learners_with_half_a_batch_each_make_the_update_of_one_with_the_whole(agent):
    given = BASE | {"agent": agent, "max_grad_norm": 0.05, "target_update_interval": 2}
    whole, pair = Rig(**given), Pair(**given)
    whole.feed(6)
    batches, _ = whole.buffer.sample(3, 8)
    halves = [keras.tree.map_structure(lambda x, i=i: x[:, i::2], batches) for i in (0, 1)]
    if agent == "R2D2":  # so the halves must be weighted by their steps
        assert halves[0].valid.sum() != halves[1].valid.sum()
    before = whole.learner.trainer.weights
    whole.update(batches, 3)
    pair.each(lambda i, _: pair.rigs[i].update(halves[i], 3))
    assert whole.learner.take_metrics()["gradient_norm"] > 0.05  # so clipping came after the mean
    pair.assert_like(whole.learner, before)


@pytest.mark.slow
def test_two_learners_make_the_update_of_one_for_each_of_several_networks():
    given = BASE | {"agent": "tests.agents.algorithms:td3", "env_kwargs": {"actions": "bounded"}}
    whole, pair = Rig(**given, smoothing=0), Pair(**given, smoothing=0)
    whole.feed(6)
    batches, _ = whole.buffer.sample(4, 8)
    halves = [keras.tree.map_structure(lambda x, i=i: x[:, i::2], batches) for i in (0, 1)]
    before, priorities = whole.learner.trainer.weights, {}
    expected = whole.update(batches, 4)
    pair.each(lambda i, _: priorities.update({i: pair.rigs[i].update(halves[i], 4)}))
    pair.assert_like(whole.learner, before)
    np.testing.assert_allclose(priorities[1], expected[:, 1::2], rtol=1e-3)


@pytest.mark.parametrize(("agent", "averaging"), [("A3C", 0), ("PPO", 0), ("PPO", 50)])
def test_two_actor_critics_with_a_rollout_each_make_the_update_of_one_with_both(
    agent, averaging, monkeypatch
):
    if averaging:  # which goes by calls, and a lone learner would make all epochs in one
        monkeypatch.setattr("exarl_lite.data.minibatches._MOST_BYTES_PER_CALL", 0)
    given = BASE | {"agent": agent, "weight_averaging": averaging}
    given["batch_size"] = 16  # for PPO, one minibatch an epoch
    whole, pair = Rig(2, **given), Pair(**given)
    rollouts, before = [whole.collect(actor) for actor in (0, 1)], whole.learner.trainer.weights
    for actor, rollout in enumerate(rollouts):
        whole.learner.add(actor, rollout)
    whole.learner.learn()
    pair.each(lambda i, learner: (learner.add(i, rollouts[i]), learner.learn()))
    pair.assert_like(whole.learner, before)


@pytest.mark.parametrize(("agent", "updates"), [("DQN", 4), ("A3C", 2), ("PPO", 8)])
def test_a_learner_whose_actors_are_silent_does_not_hold_up_the_other(agent, updates):
    pair = Pair(**BASE, agent=agent, workflow="async")
    for _ in range(3):
        pair.rigs[0].feed(1)
        pair.each(lambda _, learner: learner.learn())
    first, second = (rig.learner.snapshot() for rig in pair.rigs)
    assert first.version == second.version == updates
    assert np.array_equal(first.weights, second.weights)
    assert np.array_equal(first.statistics, second.statistics)


def test_learners_share_the_batch_and_the_replay_as_they_do_the_actors(monkeypatch):
    pair, sizes = Pair(3, **BASE | {"batch_size": 30}, buffer_capacity=900), {}
    for i, rig in enumerate(pair.rigs):
        rig.feed(2, actor=i)

        def note(_, block, i=i):
            sizes[i] = block.batches.weight.shape[1]
            return block.batches.weight

        monkeypatch.setattr(rig.learner, "update", note)
    pair.each(lambda _, learner: learner.learn())
    assert sizes == {0: 20, 1: 10}
    assert [rig.buffer.most_capacity for rig in pair.rigs] == [600, 300]


@pytest.mark.parametrize("buffer", ["ReplayBuffer", "PrioritizedReplayBuffer"])
@pytest.mark.parametrize("agent", ["DQN", "R2D2"])
@pytest.mark.slow
def test_learners_with_unlike_replays_make_the_update_of_one_that_holds_both(agent, buffer):
    """One has three times the steps, and the other far higher priorities. Batches are so large
    that what is drawn hardly differs from what is expected.
    """
    given = BASE | {"agent": agent, "buffer": buffer, "burn_in": 2}
    given["batch_size"] = 200_000 if agent == "DQN" else 8000
    given |= {"update_block": 1, "min_replay_size": 120, "max_grad_norm": 1e6}
    whole, pair = Rig(2, **given), Pair(**given)
    for actor, count in ((0, 6), (1, 2)):
        for rollout in [whole.collect(actor) for _ in range(count * 2)]:
            whole.learner.add(actor, rollout)
            pair.rigs[actor].learner.add(actor, rollout)
    second = pair.rigs[1].buffer.store.columns["observation_0"]
    for rig in (whole, *pair.rigs):
        replay = rig.buffer
        keys = np.flatnonzero(replay._tree.leaves)
        is_high = np.isin(replay.store.columns["observation_0"][keys, 0], second[:, 0])
        replay.prioritize(keys, np.where(is_high, 20.0, 1.0))
    whole.learner.learn()
    pair.each(lambda _, learner: learner.learn())

    ours, expected = (x.learner.get_state()["gradient_mean"] for x in (pair.rigs[0], whole))
    assert whole.learner.updates == pair.rigs[0].learner.updates == 1
    assert np.linalg.norm(ours - expected) < 0.05 * np.linalg.norm(expected)
    peaks = [float(rig.learner.get_replay()["peak"]) for rig in (*pair.rigs, whole)]
    assert peaks == pytest.approx([peaks[2]] * 3, rel=1e-4)
