"""SAC and TD3 as a user meets them, and the noise on Box actions of every agent."""

import dataclasses
import json

import numpy as np
import pytest
from gymnasium import spaces

import exarl_lite
from driver.main import main
from exarl_lite import Policy, UsageError
from exarl_lite.agents.building.learner import rate_schedule
from exarl_lite.agents.configure import configure
from exarl_lite.agents.table import BUILT_IN
from tests import toy_envs
from tests.support import (
    BRIEF,
    ROOT,
    Rig,
    contents,
    play,
    rows,
    settings_of,
    stand_in_learner,
    weights_of,
)

BOX = {"env": "tests.toy_envs:AnySpaces", "env_kwargs": {"actions": "bounded"}}


class Ones(toy_envs.Ones):
    action_space = spaces.Box(-1, 1, (1,))


class Recall(toy_envs.Recall):
    """The cue is named by the side of 5 on which the action lies. Chance loses 1."""

    action_space = spaces.Box(3, 7, ())

    def reward(self, action):
        return -abs(float(action) - 4 - 2 * self.cue) * (self.t == self.length - 1)


class Aim(toy_envs.Aim):
    def __init__(self, pay=1.0, unit=1.0):
        self.pay, self.unit = pay, unit
        self.observation_space = spaces.Box(-np.inf, np.inf, (2,))

    def observe(self):
        return np.float32([self.unit * super().observe()[0], 1000])

    def reward(self, action):
        return self.pay * super().reward(action)


def mean_return(run_dir, env):
    policy = Policy.load(run_dir)
    return np.mean([play(policy, env, seed)[1] for seed in range(100)])


@pytest.mark.parametrize(
    ("agent", "pay", "unit"), [("SAC", 1e-4, 1e4), ("TD3", 1e4, 1e-4), ("DDPG", 1, 1)]
)
@pytest.mark.slow
def test_defaults_learn_in_the_envs_own_units_at_any_scale(train, agent, pay, unit):
    kwargs = {"pay": pay, "unit": unit}
    run_dir = train(agent=agent, env=Aim, env_kwargs=kwargs, total_steps=2000, xla=False).run_dir
    assert mean_return(run_dir, Aim(**kwargs)) > -0.15 * pay


@pytest.mark.parametrize(("agent", "core"), [("SAC", "LSTM"), ("TD3", "GRU")])
@pytest.mark.slow
def test_a_core_remembers(train, agent, core):
    quick = {"trajectory_length": 5, "burn_in": 0, "memory_length": 5, "eval_interval": 250}
    stop = {"total_steps": 6000, "target_return": -0.15, "xla": False}
    result = train(agent=agent, model_type=core, env=Recall, **quick, **stop)
    assert mean_return(result.run_dir, Recall()) > -0.2


@pytest.mark.slow
def test_a_critics_attention_does_not_settle_before_it_has_found_the_cue(train):
    """Left to itself it does on about a quarter of the seeds, as on 100 and 101."""
    quick = {"trajectory_length": 5, "burn_in": 0, "memory_length": 5, "eval_interval": 250}
    stop = {"total_steps": 3000, "target_return": -0.15}
    for seed in (0, 1, 100, 101):
        result = train(agent="SAC", model_type="Attention", env=Recall, seed=seed, **quick, **stop)
        assert mean_return(result.run_dir, Recall()) > -0.2


@pytest.mark.parametrize(("length", "value"), [(10**9, 10), (1, 1)])
@pytest.mark.parametrize("agent", ["SAC", "TD3"])
@pytest.mark.slow
def test_a_time_limit_is_not_a_termination(train, agent, length, value):
    given = {"env": Ones, "env_kwargs": {"length": length}, "n_steps": 3, "gamma": 0.9, "tau": 0.1}
    quick = {"normalize_rewards": False, "learning_rate": 0.01, "eval_interval": 500, "xla": False}
    run_dir = train(agent=agent, **given, **quick, dense=[16], total_steps=1500).run_dir
    assert float(rows(run_dir / "metrics.csv")[-1]["q_value"]) == pytest.approx(value, rel=0.1)


@pytest.mark.parametrize(
    ("space", "words"),
    [
        (spaces.Discrete(3), "discrete. Use DQN"),
        (spaces.Box(0, np.inf, (2,)), "from 0 to inf"),
        (spaces.Box(-3e38, 3e38, (2,)), "from -inf to inf"),
    ],
)
@pytest.mark.parametrize("agent", ["SAC", "TD3"])
def test_discrete_and_unbounded_actions_are_refused(train, agent, space, words):
    with pytest.raises(UsageError, match=words):
        train(agent=agent, env=toy_envs.AnySpaces, env_kwargs={"actions": space})


def first_actions(**given):
    """(time, dimensions), in half ranges."""
    pace = {"rollout_length": 256, "updates_per_step": 0.01, "envs_per_actor": 1}
    rig = Rig(**BOX | pace | given, dense=[4], xla=False)
    return np.concatenate([rig.collect().action[0] for _ in range(6)])


@pytest.mark.parametrize(
    ("given", "spread"),
    [
        ({"agent": "PPO"}, 0.3),
        ({"agent": "A3C", "initial_noise": 0.1}, 0.1),
        ({"agent": "SAC"}, 3**-0.5),  # uniform
        ({"agent": "SAC", "initial_noise": 0.1}, 0.1),
        ({"agent": "SAC", "initial_noise": 0.1, "min_replay_size": 0}, 0.1),
        ({"agent": "TD3", "min_replay_size": 0}, 0.2),
        ({"agent": "TD3", "initial_noise": 0.05, "min_replay_size": 0}, 0.05),
    ],
    ids=str,
)
def test_the_first_noise_is_as_large_as_was_asked(given, spread):
    assert first_actions(**given).std(axis=0) == pytest.approx([spread] * 2, rel=0.1)


@pytest.mark.parametrize("warm_up", [0, 10_000])
def test_noise_is_correlated_in_time_and_keeps_its_size(warm_up):
    actions = first_actions(agent="TD3", noise_correlation=0.8, min_replay_size=warm_up)[:, 0]
    assert np.corrcoef(actions[1:], actions[:-1])[0, 1] == pytest.approx(0.8, abs=0.06)
    assert actions.std() == pytest.approx(3**-0.5 if warm_up else 0.2, rel=0.15)


def test_correlated_noise_lengthens_the_warm_up_to_at_most_a_tenth_of_the_run():
    given = {"agent": "SAC", "noise_correlation": 0.9}
    lengths = [settings_of(**given, total_steps=x).min_replay_size for x in (10**6, 20_000, 1000)]
    assert lengths == [5000, 2000, 500]


@pytest.mark.parametrize(
    ("schedule", "quarter"), [("constant", 1), ("linear", 0.75), ("cosine", 0.5 + 0.5**1.5)]
)
def test_a_schedule_follows_the_runs_length(schedule, quarter):
    for length, steps in (({"total_steps": 400}, 100), ({"step_budget": 40}, 10), ({}, 125_000)):
        settings = settings_of(learning_rate_schedule=schedule, **length)
        assert (rate_schedule(settings) or (lambda _: 1))(steps) == pytest.approx(quarter)


@pytest.mark.parametrize("agent", ["DQN", "PPO"])
def test_a_schedule_scales_the_step(agent):
    def first_step(env_steps):
        given = {"learning_rate_schedule": "linear", "total_steps": 1000, "epochs": 1}
        rig = Rig(**BRIEF | given | {"update_block": 1, "min_replay_size": 0}, agent=agent)
        rig.learner.shared.env_steps, before = env_steps, rig.learner.snapshot().weights
        rig.feed(1)
        rig.learner.learn()
        assert rig.learner.updates == 1
        return abs(rig.learner.snapshot().weights - before).max()

    assert first_step(750) == pytest.approx(1e-3 / 4, rel=0.01)  # Adam's first step is its rate


def test_a_config_of_the_first_release_keeps_its_noise():
    stored = ROOT / "tests/stored/format_1/ppo"
    assert "initial_noise" not in json.loads((stored / "config.json").read_text())
    settings, notices, *_ = configure(stored, {})
    assert (settings.initial_noise, settings.entropy_coefficient) == (None, 0.01)
    assert "initial_noise" not in "".join(notices)


def test_a_warm_start_takes_the_policys_model_in_place_of_newer_defaults(train):
    old = {"head_dense": [], "activation": "tanh", "layer_norm": False, "use_prev_action": False}
    given = {"agent": "PPO", "model_type": "LSTM", "time_limit": 1e-9, "eval_episodes": 0} | BOX
    first = train(**given, **old, dense=[3], lstm_layers=[5], initial_noise=0.7).run_dir
    second = train(**given, warm_start=first / "policy", seed=1).run_dir
    assert np.array_equal(weights_of(first), weights_of(second))


@pytest.mark.slow
def test_sac_resumes_warm_starts_and_serves_every_tool(train, tmp_path, capsys):
    run_dir = train(**BRIEF | BOX, agent="SAC", model_type="GRU").run_dir
    before = contents(run_dir)
    exarl_lite.resume(run_dir)
    assert {"learner/critic.target", "learner/temperature.gradient_mean"} < before.keys()
    for name, array in contents(run_dir).items():
        if name.startswith("learner/"):
            np.testing.assert_array_equal(array, before[name], err_msg=name)
    assert exarl_lite.resume(run_dir, total_steps=128).updates == (128 - 16) // 8

    again = train(config=run_dir, warm_start=run_dir, eval_episodes=0, seed=1).run_dir
    waited = contents(again)  # while its new critics learn
    count = len(waited["learner/weights"])
    assert np.array_equal(waited["learner/weights"], weights_of(run_dir)[:count])
    assert waited["learner/critic.gradient_mean"].any()

    assert main(["summary", "--config", str(run_dir)]) == 0
    assert "q2_dense_0" in capsys.readouterr().out
    assert main(["explain", str(run_dir), "--episodes", "2"]) == 0
    assert main(["check", "--config", str(run_dir), "--seconds", "1"]) == 0
    brief = ["--trials", "2", "--seeds", "1", "--fresh_seeds", "1", "--output_dir", str(tmp_path)]
    (space := tmp_path / "space.json").write_text(
        '{"critic_learning_rate": {"low": 1e-3, "high": 1e-2}}'
    )
    with stand_in_learner():  # each of its runs would compile the same update once more
        assert main(["tune", "--config", str(run_dir), "--space", str(space), *brief]) == 0


@pytest.mark.parametrize(("usual", "origin"), [(-1, 0), (0.03, 0), (1, 50)])
def test_bins_count_from_a_usual_reward_only_if_it_is_clearly_positive(usual, origin):
    from keras import ops

    from exarl_lite.agents.continuous.values import TwoHotValue

    heads = {"usual_reward": ops.full((1, 1, 1), usual / 3)}
    found, loss = TwoHotValue(51, reward_size=1, gamma=0.98).origin(
        heads, ops.full((1, 1), usual + 2.0)
    )
    np.testing.assert_allclose([found[0, 0], loss[0, 0]], [origin, 2], rtol=1e-5)


UNSQUASHED = dataclasses.replace(BUILT_IN["SAC"], acting="gaussian")


def test_replay_limits_an_action_only_where_it_has_a_bound():
    class OneSided(toy_envs.Ones):
        action_space = spaces.Box(0, np.inf, (1,))

    rig = Rig(
        agent=f"{__name__}:UNSQUASHED", env=OneSided, dense=[4], initial_noise=3, envs_per_actor=4
    )
    rollout = rig.collect()
    assert rollout.action.min() == -1 and rollout.action.max() > 1
