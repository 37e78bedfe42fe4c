"""Learning from whole episodes that are laid end to end, and from several discounts at once."""

import json
import re
from types import SimpleNamespace

import keras
import numpy as np
import pytest
from gymnasium import spaces

import exarl_lite
from exarl_lite import Policy, UsageError
from exarl_lite.agents import schedule
from exarl_lite.agents.building import sources
from exarl_lite.models.keras import cores
from exarl_lite.models.numpy.network import NumpyNetwork
from tests import toy_envs
from tests.support import BRIEF, Rig, stored_replay, summary_of, tensors, weights_of

RUN = {"agent": "R2D2", "env": toy_envs.Counter, "trajectory_length": "auto", "xla": False}
RUN |= {"dense": [4], "lstm_layers": [4], "head_dense": [], "envs_per_actor": 3, "return_steps": 3}
RUN |= {"normalize_observations": False, "normalize_rewards": False, "min_replay_size": 10_000}


def filled(rollouts=6, **given):
    rig = Rig(**RUN | given)
    rig.feed(rollouts)
    rig.learner.learn()
    rig.source._fit_batch()
    return rig


def one_batch(rig, rows=32):
    return keras.tree.map_structure(lambda x: x[0], rig.buffer.sample(1, rows)[0])


def test_rows_hold_whole_episodes_and_no_return_that_joins_two():
    rig = filled(gamma="auto", env_kwargs={"longest": 20})
    batch = one_batch(rig)
    name, step = np.moveaxis(batch.steps.observation[0], -1, 0)
    assert batch.valid.shape[1] == rig.learner.chosen()["trajectory_length"] == step.max()
    goes_on = (name[:, 1:] == name[:, :-1]) & (step[:, 1:] == step[:, :-1] + 1)
    is_padding = (name[:, 1:] == name[:, :-1]) & (step[:, 1:] == step[:, :-1])
    assert np.array_equal(batch.valid, goes_on) and batch.valid.mean() > 0.75
    assert (step[:, 1:][~goes_on & ~is_padding] == 0).all()
    assert np.array_equal(batch.steps.episode_start, step == 0) and not goes_on.all()

    gammas = np.array(rig.settings.discounts)
    for row, t in np.argwhere(batch.valid):
        n = np.append(goes_on[row, t : t + 3], False).argmin()
        paid = sum(gammas**k * (step[row, t] + k + 1) for k in range(n))
        np.testing.assert_allclose(batch.reward[row, t], paid, rtol=1e-5)
        assert batch.bootstrap[row, t] == t + n - 1
        assert np.allclose(batch.discount[row, t], gammas**n) or not batch.discount[row, t].any()


def test_episodes_of_one_length_fill_their_rows_exactly():
    batch = one_batch(filled(12, env_kwargs={"shortest": 23, "longest": 23}), 200)
    whole = batch.valid.all(axis=1)  # the others begin with an episode that is still under way
    assert batch.valid.shape[1] == 23 and whole.mean() > 0.5
    assert not batch.discount[whole, -1].any()


def assert_every_step_is_drawn_alike(rig):
    replay = stored_replay(rig)
    held = replay["observation_0"][replay["following"] != np.arange(len(replay["following"]))]
    drawn = []
    for _ in range(250):  # in small calls, as the end of a call could favour some too
        batch = one_batch(rig, 24)
        drawn.append(batch.steps.observation[0][:, -1 - batch.valid.shape[1] : -1][batch.valid])
    steps, counts = np.unique(np.concatenate(drawn), axis=0, return_counts=True)
    assert len(steps) == len(held)
    np.testing.assert_allclose(counts, counts.mean(), rtol=4 / np.sqrt(counts.mean()))


@pytest.mark.parametrize(("shortest", "longest"), [(1, 20), (10, 10), (5, 50)])
def test_the_end_of_an_episode_is_drawn_as_often_as_its_beginning(monkeypatch, shortest, longest):
    monkeypatch.setattr(schedule, "LONGEST_ROW", 20)
    assert_every_step_is_drawn_alike(
        filled(2, env_kwargs={"shortest": shortest, "longest": longest})
    )


@pytest.mark.parametrize("core", ["LSTM", "LRU", "Attention", "Memory"])
@pytest.mark.parametrize("longest", [18, 60], ids=["whole", "beyond the limit"])
def test_a_row_gives_the_q_values_that_the_actor_saw(core, longest, monkeypatch):
    monkeypatch.setattr(schedule, "LONGEST_ROW", 20)
    monkeypatch.setattr(cores, "_CHUNK", 7)
    span = 30 if core == "Memory" else 5  # more than a row, and less than a chunk
    model = {"model_type": core, "memory_length": span, "gamma": 0.9}
    rig = Rig(**RUN, **model, env_kwargs={"longest": longest})
    rig.learner.shared.normalizer.update_inputs = lambda _: None
    seen, forward = {}, NumpyNetwork.__call__

    def spy(network, steps, state, **options):
        scaled = steps._replace(observation=(np.sin(steps.observation[0]),))
        outputs, state = forward(network, scaled, state, **options)
        seen.update(zip(map(tuple, steps.observation[0]), outputs["q_values"], strict=True))
        return outputs, state

    monkeypatch.setattr(NumpyNetwork, "__call__", spy)
    rig.assign(weights=np.random.default_rng(0).normal(0, 0.5, rig.learner.trainer.weights.size))
    rig.feed(12)
    rig.learner.learn()
    rig.source._fit_batch()
    batch, passes = one_batch(rig), rig.passes()
    assert rig.buffer.cuts_episodes == (longest > 20)

    steps = batch.steps._replace(observation=(np.sin(batch.steps.observation[0]),))
    outputs, _ = passes.run("online", tensors(steps), passes.state(tensors(batch.state)))
    learned = np.s_[:, -1 - batch.valid.shape[1] : -1]
    keys = batch.steps.observation[0][learned][batch.valid]
    assert keys[:, 1].max() > longest // 2
    np.testing.assert_allclose(
        np.asarray(outputs["q_values"])[learned][batch.valid],
        [seen[tuple(key)] for key in keys],
        rtol=1e-3,
        atol=1e-4,
    )


def ppo_rows(rounds, **given):
    """What PPO's updates are given, as rows."""
    settings = RUN | {"agent": "PPO", "model_type": "Memory", "rollout_length": 8, "epochs": 1}
    rig = Rig(**settings | given, gamma=0.5, gae_lambda=1, memory_length=6)
    rig.assign(weights=np.random.default_rng(0).normal(0, 0.1, rig.learner.trainer.weights.size))
    calls = rig.record_updates()
    for _ in range(rounds):
        rig.feed(1)
        rig.learner.learn()
    rig.learner.finish()
    return rig, [keras.tree.map_structure(lambda x: x[0], call) for call in calls]


def test_ppo_learns_from_every_step_within_its_whole_episode():
    lengths = {"env_kwargs": {"shortest": 20, "longest": 20}}
    rig, batches = ppo_rows(5, **lengths)
    learned = set()
    for batch in batches:
        step, valid = batch.steps.observation[0][..., 1], batch.valid
        assert valid.all() and (step == np.arange(20)).all() and not batch.state.size
        expected = [sum(0.5**k * (t + k + 1) for k in range(20 - t)) for t in range(20)]
        np.testing.assert_allclose(batch.value_target, [expected] * len(step), rtol=1e-4)
        learned |= set(map(tuple, batch.steps.observation[0][valid]))
    assert len(learned) == 5 * 8 * 3
    assert rig.learner.chosen() == {"trajectory_length": 20}


@pytest.mark.parametrize("shortest", [1, 999], ids=["mixed", "never ending"])
def test_ppo_cuts_long_episodes_and_goes_on_from_the_actors_state(monkeypatch, shortest):
    monkeypatch.setattr(sources, "LONGEST_ROW", 12)
    monkeypatch.setattr(toy_envs.Counter, "begin", small_names)
    lengths = {"env_kwargs": {"shortest": shortest, "longest": shortest + 40}}
    rig, batches = ppo_rows(9, **lengths)
    learned = {tuple(x) for batch in batches for x in batch.steps.observation[0][batch.valid]}
    assert len(learned) == 9 * 8 * 3 and any(batch.state.any() for batch in batches)
    assert rig.learner.take_metrics()["behaviour_log_ratio"] < 1e-6


def small_names(env):
    env.length, env.array[0] = env.np_random.integers(*env.lengths), env.np_random.random()


class Patience(toy_envs.Toy):
    """Action 1 earns `now` at once and ends the episode. Waiting to the end earns 1."""

    observation_space = spaces.Box(0, 9, (1,))

    def __init__(self, now):
        self.now = now

    def begin(self):
        self.length = 3

    def observe(self):
        return np.float32([self.t])

    def reward(self, action):
        self.length = self.t + 1 if action else self.length
        return self.now if action else float(self.t == 2)


@pytest.mark.slow
def test_the_discount_that_earns_most_acts_and_the_policy_reports_its_values(train, capsys):
    given = {"agent": "DQN", "env": Patience, "env_kwargs": {"now": 0.7}, "gamma": "Auto"}
    quick = {"return_steps": 1, "epsilon_decay_steps": 2000, "advantage_learning": 0, "xla": False}
    result = train(**given, **quick, total_steps=6000, quiet=False)
    gamma = summary_of(result.run_dir)["chosen"]["gamma"]
    assert result.eval_return == 1 and gamma > 0.9  # with 0.8, to wait is worth 0.64
    assert f"auto came to gamma {gamma}." in capsys.readouterr().out
    values = Policy.load(result.run_dir).decide([0]).q_values
    np.testing.assert_allclose(values, [gamma**2, 0.7], atol=0.025)
    assert json.loads((result.run_dir / "config.json").read_text())["gamma"] == "auto"


def test_a_discount_is_judged_by_the_episodes_in_which_it_acted():
    rig = Rig(**RUN, gamma="auto", env_kwargs={"longest": 9})
    for best in (0, 3):
        for _ in range(150):
            rollout = rig.collect()
            same = (
                rollout.extras["discount_index"][:, 1:] == rollout.extras["discount_index"][:, :-1]
            )
            assert (same | rollout.ended[:, :-1]).all()
            paid = (rollout.extras["discount_index"] == best) * np.float32(rollout.ended)
            rig.learner.add(
                0, rollout._replace(reward=paid + 100 * rollout.ended * [[0], [1], [2]])
            )
            rig.source._owed = -1e9  # no updates
            rig.learner.learn()
        assert rig.learner.chosen()["gamma"] == rig.settings.discounts[best]
        assert np.mean([rig.collect().extras["discount_index"] == best for _ in range(9)]) > 0.45


@pytest.mark.parametrize(
    ("given", "words"),
    [
        ({"agent": "PPO", "gamma": "auto"}, "PPO learns one discount"),
        ({"agent": "A3C", "model_type": "LRU", "trajectory_length": "auto"}, "rollout_length"),
        ({"gamma": "automatic"}, "gamma cannot be 'automatic'"),
    ],
)
def test_auto_is_refused_where_it_cannot_work(train, given, words):
    with pytest.raises(UsageError, match=words):
        train(**given)


@pytest.mark.parametrize("agent", ["R2D2", "PPO"])
@pytest.mark.slow
def test_what_auto_chose_goes_on_after_a_resume_and_its_config_repeats_it(train, agent):
    given = BRIEF | {"agent": agent, "model_type": "Memory", "trajectory_length": "auto"}
    given |= {"env": "tests.toy_envs:Ones", "env_kwargs": {"length": 21}, "total_steps": 200}
    run_dir = train(**given | {"memory_length": "auto", "min_replay_size": 60}).run_dir
    chosen = summary_of(run_dir)["chosen"]
    assert chosen["trajectory_length"] == chosen["memory_length"] == 21
    assert np.array_equal(weights_of(train(config=run_dir).run_dir), weights_of(run_dir))
    before = summary_of(run_dir)["updates"]
    assert exarl_lite.resume(run_dir, total_steps=300).updates > before
    assert summary_of(run_dir)["chosen"]["trajectory_length"] == 21


def test_each_discount_has_the_same_share_of_the_loss_whatever_the_size_of_its_errors():
    from keras import ops

    from exarl_lite.agents.dqn.loss import _balanced

    batch = SimpleNamespace(mean=ops.mean)
    small, large = (ops.convert_to_tensor(np.float32([x])) for x in ([1, 3], [300, 100]))
    np.testing.assert_allclose(_balanced([small, large], batch), [[20, 20]], rtol=1e-3)
    np.testing.assert_allclose(_balanced([-small, -large], batch), [[-20, -20]], rtol=1e-3)


def test_episodes_that_an_earlier_start_has_cut_keep_their_states(monkeypatch):
    given = {"env_kwargs": {"shortest": 30, "longest": 30}, "burn_in": 0}
    monkeypatch.setattr(schedule, "LONGEST_ROW", 20)
    before = filled(12, **given)
    monkeypatch.setattr(schedule, "LONGEST_ROW", 40)  # as with fewer actors
    rig = Rig(**RUN | given)
    rig.learner.set_state(before.learner.get_state())
    rig.learner.set_replay([stored_replay(before)])
    rig.source._fit_batch()
    batch = one_batch(rig)
    assert batch.state[~batch.steps.episode_start[:, 0]].any()
    assert_every_step_is_drawn_alike(rig)


def test_the_capacity_that_a_refusal_asks_for_is_enough():
    with pytest.raises(UsageError, match="at least") as refusal:
        Rig(**RUN | {"buffer_capacity": 40, "min_replay_size": 0})
    least = int(re.search(r"at least (\d+)", str(refusal.value))[1])
    Rig(**RUN | {"buffer_capacity": least, "min_replay_size": 0})
