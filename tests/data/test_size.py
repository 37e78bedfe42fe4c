"""Replay is as large as its run can fill, and takes the steps that followed a checkpoint."""

import itertools

import keras
import numpy as np
import pytest
from gymnasium import spaces

from exarl_lite import UsageError
from exarl_lite.data.buffers import ram, replay
from exarl_lite.trajectory import resumed
from tests import toy_envs
from tests.support import SMALL, Rig, stored_replay

COUNTING = {**SMALL, "env": toy_envs.Counter, "envs_per_actor": 2, "updates_per_step": 1}
COUNTING |= {"update_block": 8, "min_replay_size": 0, "eval_episodes": 0}
KINDS = {
    "uniform": {"buffer": "ReplayBuffer"},
    "prioritized": {},
    "sequences": {"model_type": "GRU", "trajectory_length": 4, "burn_in": 2},
    "whole episodes": {"model_type": "GRU", "trajectory_length": "auto"},
}
WIDE = {"observations": spaces.Box(-1, 1, (20_000,)), "actions": "bounded"}


def drawn(rig):
    rig.buffer.row_length = 32
    return keras.tree.flatten(rig.buffer.sample(2, 100))


def steps_drawn(rig):
    buffer = rig.buffer
    buffer.row_length = 32
    batch, _ = buffer.sample(1, 1000)
    first = rig.settings.burn_in * (rig.settings.sequence_length == 4)
    seen = batch.steps.observation[0][:, :, first : first + batch.valid.shape[2]]
    return set(map(tuple, seen[batch.valid]))


@pytest.mark.parametrize(
    "stop",
    [
        {"step_budget": 800},
        {"step_budget": 3200, "action_repeat": 4},
        {"total_steps": 800, "step_budget": 10**6},
        {"n_episodes": 8, "n_steps": 100},
    ],
    ids=str,
)
def test_a_short_run_takes_memory_only_for_its_own_steps(stop):
    tiny = {"dense": [1], "critic_dense": [], "critics": 1}
    rig = Rig(agent="SAC", env=toy_envs.AnySpaces, env_kwargs=WIDE, **tiny, **stop)
    assert 1 < rig.learner.replay_bytes / (800 * 20_000 * 4) < 1.25
    assert rig.settings.buffer_capacity == 1_000_000


def test_a_run_that_would_fill_more_than_the_machine_has_is_still_refused(monkeypatch):
    monkeypatch.setattr(ram, "machine_bytes", lambda: 10**5)
    with pytest.raises(UsageError, match=r"100,000, and the run fills about 11,2\d\d of it"):
        Rig(**COUNTING, total_steps=10_000)


@pytest.mark.parametrize("kind", KINDS)
def test_it_grows_as_needed_and_draws_what_one_of_full_size_draws(kind):
    given = COUNTING | KINDS[kind] | {"env_kwargs": {"longest": 9}, "buffer_capacity": 300}
    small, full = Rig(**given, total_steps=16), Rig(**given)
    assert small.learner.replay_bytes < full.learner.replay_bytes / 2
    for count in range(40):  # until the ring has come round
        rollout = full.collect()
        if count % 3 == 1:
            rollout = rollout._replace(duration=rollout.reward)
        for rig in (small, full):
            rig.learner.add(0, rollout)
        if count % 5 == 4:
            for ours, expected in zip(drawn(small), drawn(full), strict=True):
                np.testing.assert_array_equal(ours, expected)
    assert small.buffer.store.capacity == 300


def test_it_overwrites_old_steps_where_the_machine_has_no_room_to_grow(monkeypatch):
    rig = Rig(**COUNTING, total_steps=40)
    monkeypatch.setattr(replay, "machine_bytes", lambda: rig.learner.replay_bytes)
    rig.feed(20)
    assert rig.buffer.nbytes == rig.learner.replay_bytes


@pytest.mark.parametrize("total_steps", [16, 1000])
def test_a_resume_keeps_every_step_whatever_its_budget(total_steps):
    given = COUNTING | KINDS["sequences"]
    before, after = Rig(**given, total_steps=80), Rig(**given, total_steps=total_steps, seed=1)
    before.feed(10)
    after.learner.set_replay([stored_replay(before)])
    after.feed(10)
    assert steps_drawn(before) < steps_drawn(after) and len(steps_drawn(after)) == 160


@pytest.mark.parametrize("kind", ["prioritized", "sequences", "whole episodes"])
def test_steps_after_a_checkpoint_go_on_from_its_episodes_also_if_the_envs_change(kind):
    given = COUNTING | KINDS[kind] | {"env_kwargs": {"shortest": 30, "longest": 30}}
    given["trajectory_overlap"] = 0  # so a sequence that lacked its state would lose its steps
    rigs = Rig(2, **given), Rig(2, **given), Rig(**given | {"envs_per_actor": 4}, seed=1)
    for actor in (0, 1):
        rigs[0].feed(2, actor)
    for before, after in itertools.pairwise(rigs):  # the second checkpoint is made while resuming
        after.learner.set_replay([stored_replay(before)])
        for actor in (0, 1):
            rollout = rigs[0].collect(actor)
            for times in (slice(0, 1), slice(1, None)):
                after.learner.add(resumed(actor), rollout.part(times=times))
    after.learner.add(0, after.collect())
    assert len(steps_drawn(after)) == 2 * 2 * (8 + 4 + 4) + 4 * 2
    replay = stored_replay(after)
    seen, following = replay["observation_0"], replay["observation_0"][replay["following"]]
    assert (seen[:, 0] == following[:, 0]).all() and len(np.unique(seen, axis=0)) == len(seen)
