"""A step that lasts d is discounted by gamma ** d, in every kind of replay."""

import numpy as np
import pytest

from exarl_lite.learning.replicas import Replicas
from tests import toy_envs
from tests.support import SMALL, Rig, stored_replay

# A Counter's observation is (episode, step), and the reward for leaving step t is t + 1.
COUNTING = {**SMALL, "env": toy_envs.Counter, "envs_per_actor": 2, "updates_per_step": 1}
COUNTING |= {"update_block": 8, "min_replay_size": 0, "gamma": 0.5, "return_steps": 3}
COUNTING |= {"env_kwargs": {"shortest": 7, "longest": 7}, "burn_in": 0}
KINDS = {
    "uniform": {"buffer": "ReplayBuffer"},
    "several discounts": {"gamma": "auto"},
    "sequences": {"model_type": "GRU", "trajectory_length": 4},
    "whole episodes": {"model_type": "GRU", "trajectory_length": "auto", "gamma": "auto"},
}


def feed(rig, timed, lasted, actor=0, waits=False):
    """A rollout for each of `timed`, which says whether it has durations. `lasted` notes them."""
    for has_durations in timed:
        rollout = rig.collect(actor)
        duration = np.float32(0.5 * (rollout.episode_step % 5)) if has_durations else None
        seen = map(tuple, rollout.steps.observation[0][:, :-1].reshape(-1, 2))
        lasted |= zip(seen, np.ones(8) if duration is None else duration.ravel(), strict=True)
        valid = np.ones((2, 4), bool) if waits else None
        rig.learner.add(actor, rollout._replace(duration=duration, valid=valid))


def assert_discounted_by(lasted, rig):
    rig.buffer.row_length, rig.buffer.looks_ahead = 16, True
    batch, _ = rig.buffer.sample(1, 200)
    gamma, sizes = np.squeeze(rig.settings.discounts), set()
    for row, t in np.argwhere(batch.valid[0]):
        episode, first = batch.steps.observation[0][0, row, t]
        steps = [x for x in first + np.arange(3) if (episode, x) in lasted]
        elapsed = np.cumsum([0, *(lasted[episode, x] for x in steps)])
        reward = sum((x + 1) * gamma**time for x, time in zip(steps, elapsed, strict=False))
        discount = gamma ** elapsed[-1] * (steps[-1] < 6)
        assert np.allclose(batch.reward[0, row, t], reward, rtol=1e-5)
        assert np.allclose(batch.discount[0, row, t], discount, rtol=1e-5)
        for k, ahead in enumerate(batch.discounts_ahead, 1):
            assert np.allclose(ahead[0, row, t], gamma ** elapsed[k] if k < len(steps) else 0)
        sizes.add(elapsed[-1])
    assert len(sizes) > 4 and len(batch.discounts_ahead) == 2


@pytest.mark.parametrize("kind", KINDS)
def test_returns_are_discounted_by_the_time_that_has_passed(kind):
    rig, lasted = Rig(**COUNTING | KINDS[kind], buffer_capacity=80), {}
    feed(rig, [False, *[True] * 10, False, True, False, False, True], lasted)  # the ring wraps
    assert_discounted_by(lasted, rig)


def test_so_are_those_of_envs_whose_rows_may_wait():
    rig, lasted = Rig(**COUNTING), {}
    feed(rig, [True, False, True, True], lasted, waits=True)
    assert_discounted_by(lasted, rig)


def test_durations_cost_nothing_until_one_comes_and_survive_a_change_of_learners():
    (plain, timed), lasted = (Rig(2, Replicas(i, 2), **COUNTING) for i in (0, 1)), {}
    feed(plain, [False] * 4, lasted)
    feed(timed, [True] * 4, lasted, actor=1)
    assert plain.buffer.nbytes == plain.learner.replay_bytes
    for replays in ([plain, timed], [timed, plain]):
        joined = Rig(**COUNTING)
        joined.learner.set_replay([stored_replay(rig) for rig in replays])
        assert_discounted_by(lasted, joined)


def test_in_an_endless_episode_a_discount_is_judged_by_its_reward_per_unit_of_time():
    endless = {"env": toy_envs.Ones, "env_kwargs": {}, "envs_per_actor": 1, "gamma": "auto"}
    rig = Rig(**COUNTING | endless)
    rollout, trials = rig.collect(), rig.source._bandit
    ones = np.ones((1, 500), np.float32)
    for half in range(16):  # of a trial. The first discount earns 5 in 10 s, the second 1 in 1 s
        index = half // 2 % 2
        trials.add(
            0,
            rollout._replace(
                reward=ones * (5, 1)[index],
                duration=(ones * 10, None)[index],
                extras={"discount_index": np.int8(ones * index)},
                episode_step=np.arange(500)[None] + 500 * half,
                terminated=ones < 0,
                truncated=ones < 0,
                restarted=np.zeros(1, bool),
            ),
        )
    trials.choose()
    assert trials.chosen() == {"gamma": rig.settings.discounts[1]}
