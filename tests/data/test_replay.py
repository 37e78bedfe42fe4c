import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from exarl_lite import UsageError
from exarl_lite.data.buffers.trajectories import TrajectoryBuffer
from tests import toy_envs
from tests.support import SMALL, Rig, stored_replay

# Rollouts of 2 envs x 4 steps. A Counter's observation is (episode, step); its reward is step + 1.
COUNTING = {
    **SMALL,
    "env": toy_envs.Counter,
    "envs_per_actor": 2,
    "updates_per_step": 1,
    "update_block": 8,
    "min_replay_size": 0,
    "gamma": 0.5,
}


def sample(rig, count):
    batches, keys = rig.buffer.sample(1, count)
    steps = batches.steps.select(0)
    batch = type(batches)(steps, *(field[0] for field in batches[1:-2]), (), {})
    return batch, keys[0], steps.observation[0][..., 0], steps.observation[0][..., 1].astype(int)


@pytest.mark.parametrize("n_steps", [None, 4])
def test_a_transition_holds_the_n_step_sum_and_the_real_last_observation(n_steps):
    length = n_steps or 6
    rig = Rig(**COUNTING, env_kwargs={"shortest": 6, "longest": 6}, n_steps=n_steps, return_steps=2)
    rig.feed(3)  # 12 steps per env: whole episodes
    batch, _, episode, step = sample(rig, 200)

    assert set(step[:, 0]) == set(range(length))
    assert (episode[:, 0] == episode[:, 1]).all()
    t, one_left = step[:, 0], step[:, 0] == length - 1
    assert (step[:, 1] == np.minimum(t + 2, length)).all()
    assert (batch.reward[:, 0] == np.where(one_left, t + 1, t + 1 + 0.5 * (t + 2))).all()
    discount = np.where(one_left, 0.5, 0.25)
    assert (batch.discount[:, 0] == (discount if n_steps else discount * (t + 2 < length))).all()


def test_sampling_follows_priorities_and_weights_undo_it():
    rig = Rig(**COUNTING, priority_exponent=0.5, importance_exponent=1)
    rig.feed(1)
    keys = np.unique(sample(rig, 64)[1])
    rig.buffer.prioritize(keys, np.arange(1.0, 9) ** 2)

    batch, drawn, _, _ = sample(rig, 3600)
    counts = (drawn[:, None] == keys).sum(axis=0)
    np.testing.assert_allclose(counts, 100 * np.arange(1, 9), atol=1)
    np.testing.assert_allclose(batch.weight, 1 / (np.searchsorted(keys, drawn) + 1), rtol=1e-4)


@pytest.mark.parametrize("model_type", ["MLP", "LSTM"])
def test_the_plain_buffer_ignores_priorities(model_type):
    rig = Rig(**COUNTING, buffer="ReplayBuffer", model_type=model_type)
    rig.feed(8)
    keys = np.unique(sample(rig, 500)[1])
    rig.buffer.prioritize(keys, np.arange(len(keys)) ** 4.0)
    batch, drawn, _, _ = sample(rig, 2000 * len(keys))
    np.testing.assert_allclose(np.unique(drawn, return_counts=True)[1], 2000, rtol=0.1)
    assert (batch.weight == 1).all()


def test_a_late_priority_does_not_land_on_the_step_that_took_the_slot():
    rig = Rig(**COUNTING, buffer_capacity=40)
    rig.feed(2)
    old_keys = sample(rig, 16)[1]
    rig.feed(6)
    rig.buffer.prioritize(old_keys, np.linspace(1, 1e6, 16))
    assert (sample(rig, 200)[0].weight == 1).all()


@pytest.mark.parametrize("buffer", ["ReplayBuffer", "PrioritizedReplayBuffer", "TrajectoryBuffer"])
def test_a_model_with_memory_gets_trajectories_whatever_was_named(buffer):
    rig = Rig(**COUNTING, model_type="LSTM", buffer=buffer)
    assert isinstance(rig.buffer, TrajectoryBuffer)


@settings(max_examples=12)
@given(
    length=st.integers(1, 6),
    burn_in=st.integers(0, 7),
    overlap=st.sampled_from([0, 0.5]),
    n=st.integers(1, 4),
    order=st.lists(st.sampled_from([0, 0, 0, 0, 0, 0, 1, 2]), min_size=30, max_size=60),
)
def test_no_sequence_joins_two_episodes_or_actors_as_the_ring_wraps(
    length, burn_in, overlap, n, order
):
    shape = {"trajectory_length": length, "burn_in": burn_in, "trajectory_overlap": overlap}
    rig = Rig(3, **COUNTING, **shape, model_type="LSTM", return_steps=n, buffer_capacity=180)
    states = {}
    for actor in order:
        rollout = rig.collect(actor)
        seen = rollout.steps.observation[0][:, :-1][rollout.has_state]
        states |= dict(zip(map(tuple, seen), rollout.state, strict=True))
        rig.learner.add(actor, rollout)
        batch, _, episode, step = sample(rig, 32)

        assert (episode == episode[:, :1]).all()
        first, last = step[:, burn_in : burn_in + 1], step[:, -1:]
        assert (step == np.clip(first + np.arange(-burn_in, length + n), 0, last)).all()
        assert (batch.valid == (first + np.arange(length) < last)).all()
        assert batch.valid[:, 0].all()
        bootstrapped = np.take_along_axis(step[:, burn_in + 1 :], batch.bootstrap, axis=1)
        assert (bootstrapped == np.minimum(first + np.arange(length) + n, last))[batch.valid].all()
        for state, key in zip(
            batch.state, zip(episode[:, 0], step[:, 0], strict=True), strict=True
        ):
            assert (state == (states[key] if key[1] else 0)).all()


@pytest.mark.parametrize(("shortest", "longest"), [(1, 1), (1, 3), (10, 30)])
def test_every_step_is_learned_from_even_in_episodes_shorter_than_burn_in(shortest, longest):
    lengths = {"shortest": shortest, "longest": longest}
    rig = Rig(**COUNTING, env_kwargs=lengths, model_type="LSTM", burn_in=8, trajectory_length=4)
    taken = set()
    for _ in range(20):
        rollout = rig.collect()
        taken |= set(map(tuple, rollout.steps.observation[0][:, :-1].reshape(-1, 2)))
        rig.learner.add(0, rollout)
    batch, *_ = sample(rig, 1000)
    assert set(map(tuple, batch.steps.observation[0][:, 8:12][batch.valid])) == taken


def test_images_stay_bytes_from_actor_to_batch():
    rig = Rig(env=toy_envs.Quadrant, **SMALL)
    rollout = rig.collect()
    rig.learner.add(0, rollout)
    assert rig.buffer.store.columns["observation_0"].dtype == np.uint8
    for steps in (rollout.steps, rig.buffer.sample(1, 2)[0].steps):
        assert steps.observation[0].dtype == np.uint8


@pytest.mark.parametrize(
    ("capacity", "message"), [(10**12, r"needs [\d,.]+ GiB.*has [\d,.]+ GiB"), (10, "at least 20")]
)
def test_a_capacity_that_cannot_work_is_refused_at_the_start(capacity, message):
    with pytest.raises(UsageError, match=message):
        Rig(**COUNTING, buffer_capacity=capacity)


@pytest.mark.parametrize(("length", "overlap"), [(16, 0.5), (80, 0.5), (6, 0), (5, 0.8)])
def test_every_sequence_that_gains_a_step_gets_the_entry_priority_again(length, overlap):
    shape = {"trajectory_length": length, "trajectory_overlap": overlap, "burn_in": 0}
    episodes = {"env_kwargs": {"shortest": 20, "longest": 120}, "priority_exponent": 1}
    rig = Rig(**COUNTING, **shape, **episodes, model_type="LSTM")
    buffer, stride = rig.buffer, round(length * (1 - overlap))
    for _ in range(40):
        rollout = rig.collect()
        rig.learner.add(0, rollout)
        replay = {
            name: np.concatenate(buffer.get_state()[name]) for name in ("observation_0", "priority")
        }
        raised = replay["observation_0"][replay["priority"] > 0.1]
        arrived = rollout.steps.observation[0][:, :-1].reshape(-1, 2).tolist()
        assert set(map(tuple, raised.tolist())) == {
            (episode, start)
            for episode, step in arrived
            for start in range(0, int(step) + 1, stride)
            if step < start + length
        }
        keys = np.flatnonzero(replay["priority"])
        buffer.prioritize(
            np.r_[keys, -(10**9)], np.r_[np.full(len(keys), 1e-3), 1]
        )  # all are learned


def test_a_prefetched_batch_leaves_the_priority_of_a_sequence_that_has_grown_since(monkeypatch):
    lengths = {"env_kwargs": {"shortest": 99, "longest": 99}, "trajectory_overlap": 0}
    rig = Rig(
        **COUNTING, **lengths, model_type="LSTM", trajectory_length=8, prefetch=True, xla=False
    )
    written = []
    monkeypatch.setattr(rig.buffer, "prioritize", lambda keys, _: written.append(keys))
    for _ in range(3):  # steps 0 to 3, whose batch is learned from twice; 4 to 7; 8 to 11
        rig.feed(1)
        rig.learner.learn()
    assert [set(keys[keys >= 0].tolist()) for keys in written] == [{0, 1}, set(), {0, 1}]


def drawable_and_stored(buffer, stride):
    """The sequences that can be drawn, and those whose steps and burn-in are all in the ring."""
    replay = {name: np.concatenate(x) for name, x in buffer.get_state().items() if name != "peak"}
    seen = replay["observation_0"].astype(int).tolist()
    held, burn_in = set(map(tuple, seen)), buffer._windows.burn_in
    stored = {
        (episode, step)
        for row, (episode, step) in enumerate(seen)
        if step % stride == 0 and replay["following"][row] != row
        if (episode, max(0, step - burn_in)) in held
    }
    drawn = buffer.sample(1, 20 * len(stored))[0].steps.observation[0][0, :, burn_in]
    return set(map(tuple, drawn.astype(int).tolist())), stored


@pytest.mark.parametrize(("shortest", "longest"), [(2, 10), (9, 9), (40, 90)])
def test_no_sequence_loses_its_state_while_its_steps_are_stored(shortest, longest):
    """With this burn-in an actor sends a state at step 1, which short episodes never need."""
    shape = {"trajectory_length": 8, "trajectory_overlap": 0, "burn_in": 7, "model_type": "LSTM"}
    given = COUNTING | shape | {"env_kwargs": {"shortest": shortest, "longest": longest}}
    rig = Rig(**given, buffer_capacity=1000)
    buffer, planned = rig.buffer, rig.buffer.nbytes
    rig.feed(300)
    drawable, stored = drawable_and_stored(buffer, 8)
    assert drawable == stored and any(step for _, step in stored)
    assert buffer.nbytes <= 1.02 * planned

    resumed = Rig(
        **given | {"env_kwargs": {"shortest": 30, "longest": 30}}, buffer_capacity=1000, seed=1
    )
    resumed.learner.set_replay([stored_replay(rig)])
    resumed.feed(60)
    drawable, stored = drawable_and_stored(resumed.buffer, 8)
    assert drawable == stored


@pytest.mark.parametrize("model_type", ["MLP", "LSTM"])
def test_a_resume_without_priorities_draws_old_and_new_alike(model_type):
    before = Rig(**COUNTING, model_type=model_type)
    before.feed(4)
    keys = np.unique(sample(before, 64)[1])
    before.buffer.prioritize(keys, np.arange(1.0, 1 + len(keys)) * 9)
    rig = Rig(**COUNTING, model_type=model_type, priority_exponent=0)
    rig.learner.set_replay([stored_replay(before)])
    rig.feed(2)
    assert set(stored_replay(rig)["priority"].tolist()) == {0, 1}
