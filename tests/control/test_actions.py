"""`action_rate_limit`, `residual` and `set_points` hold wherever a policy acts."""

import json
from unittest import mock

import numpy as np
import pytest

import exarl_lite
from exarl_lite import Policy, UsageError
from exarl_lite.agents.teaching.demonstrations import read_demonstrations
from exarl_lite.learning.replicas import ALONE
from exarl_lite.learning.statistics.settling import Settling
from exarl_lite.models import layout
from exarl_lite.policy import policy_files
from exarl_lite.tools.evaluate import Files, evaluate
from tests.control.plants import NAME, QUICK, Heater, Switching, Team, feedforward, heaters
from tests.support import Rig, play, rows, summary_of

FOLLOW = {"temperature": "wanted"}


def logged(episodes, **kwargs):
    return {"log": lambda env: episodes.append((env.wanted, env.actions)), **kwargs}


@pytest.mark.stand_in
@pytest.mark.parametrize(
    ("agent", "env", "more"),
    [
        ("TD3", Heater, {}),
        ("PPO", Heater, {"eval_actions": "sample"}),
        ("SAC", Heater, {"teacher": Switching}),
        ("SAC", Team, {}),
        *(
            ("SAC", lambda x=x, **y: heaters(x, **y), {})
            for x in ("NextStep", "SameStep", "Disabled")
        ),
    ],
)
def test_no_action_passes_the_rate_limit(train, agent, env, more):
    episodes, given = [], QUICK | {"agent": agent, "env": env, "learning_rate": 1.0} | more
    kwargs = logged(episodes, starts_at=293.0)
    train(**given, env_kwargs=kwargs, action_rate_limit=0.7, baseline=Switching)
    changes = np.concatenate([np.diff([293.0, *actions]) for _, actions in episodes])
    assert len(changes) > 90 and 0.699 < abs(changes).max() <= 0.7


def test_the_first_action_is_free_unless_the_policy_is_told_where_the_actuator_stands(tmp_path):
    policy = Policy.load(Rig(**QUICK, action_rate_limit=0.5).scramble().save(tmp_path))
    free = policy.act([300, 301])
    policy.reset()
    policy.applied([290.0])
    assert policy.act([300, 301]) <= 290.5 < free
    policy.applied([309.0])
    assert 308.5 <= policy.act([300, 301]) <= 309.5
    with pytest.raises(UsageError, match=r"applied takes finite numbers of shape \(1,\)"):
        policy.applied([np.nan])


def test_the_policy_remembers_the_action_that_was_applied(tmp_path):
    rig = Rig(**QUICK, use_prev_action=True).scramble()
    policy = Policy.load(rig.save(tmp_path))
    state = policy.act_batch([[300, 301]], policy.initial_state(1)).state
    state[0, 0] = 0.8  # which is 308
    policy.act([300, 301])
    policy.applied([308.0])
    assert policy.act([301, 301]) == policy.act_batch([[301, 301]], state).action[0]


@pytest.mark.stand_in
@pytest.mark.parametrize("env", [Heater, heaters, Team])
def test_a_residual_stays_within_its_bound_of_the_teacher(train, env):
    episodes, given = [], QUICK | {"env": env, "learning_rate": 3.0, "teacher_steps": 8}
    train(**given, env_kwargs=logged(episodes), teacher=Switching, residual=0.1, imitation_steps=8)
    gaps = np.concatenate([x - np.resize([308, 292], len(x)) for _, x in episodes])
    assert 0.95 < abs(gaps).max() <= 1


def test_a_residual_starts_near_zero_and_is_gone_on_unfamiliar_readings(tmp_path):
    rig = Rig(**QUICK, teacher=feedforward, residual=0.2)
    first = Policy.load(rig.save(tmp_path)).act([300, 301], base_action=[303.0])
    policy = Policy.load(rig.scramble().save(tmp_path))
    assert abs(first - 303) < 0.05 < abs(policy.act([300, 300], base_action=[303.0]) - 303)
    assert policy.act([0, 300], base_action=[303.0]) == 303 and policy.unfamiliar
    with pytest.raises(UsageError, match="base_action"):
        policy.act([300, 300])


@pytest.mark.parametrize("more", [{}, {"residual": 0.3, "teacher": Switching}])
def test_a_loaded_policy_plays_as_evaluation_did(tmp_path, more):
    given = QUICK | {"model_type": "History", "env_kwargs": {"steps": 40}} | more
    rig = Rig(**given, action_rate_limit=3, set_points=FOLLOW).scramble()
    policy, teacher = Policy.load(rig.save(tmp_path)), Switching()

    class Corrected:
        def reset(self):
            policy.reset()
            teacher.reset()

        def act(self, observation, *_):
            return policy.act(observation, base_action=teacher.act(None, 0) if more else None)

    returns = [play(Corrected(), Heater(steps=40), seed)[1] for seed in range(3)]
    assert returns == pytest.approx([x.episode_return for x in rig.evaluate(range(3))], rel=1e-4)


def test_the_learner_gets_each_error_its_integral_and_the_held_action():
    given = QUICK | {"envs_per_actor": 1, "env_kwargs": {"steps": 3, "starts_at": 295.0}}
    rollout = Rig(**given, set_points={"temperature": 299}, action_rate_limit=2).collect()
    (readings, inputs), own = (x[0] for x in rollout.steps.observation), rollout.action[0, :, 0]
    errors = readings[:, 0] - 299
    assert inputs[:, 0] == pytest.approx(errors)
    assert inputs[1, 1] == pytest.approx(0.05 * errors[1] + 0.95 * 0.05 * errors[0], abs=1e-6)
    assert inputs[3] == pytest.approx([1, 0.05, -0.5, 1])  # the next episode starts afresh
    assert inputs[1, 2] == pytest.approx(-0.5 + 0.2 * own[0], abs=1e-4)
    last = rollout.final_steps.observation[1][0]
    assert last[2] == pytest.approx(inputs[2, 2] + 0.2 * own[2], abs=1e-4)


def proportional_policy(folder, set_points, speed=0, **more):
    """It sets the power to 300 K plus half the set point's distance from that, less the error."""
    rig = Rig(
        **QUICK | {"dense": [], "normalize_observations": False}, set_points=set_points, **more
    )
    snapshot, spec = rig.learner.snapshot(), rig.blueprint.spec
    weights = layout.views(rig.blueprint.weights, snapshot.weights)
    weights["mean/kernel"][:] = 0
    weights["mean/kernel"][:4, 0], weights["mean/bias"][:] = [0, 0.05, -0.1, 0], -15
    statistics = layout.views(spec.statistics_layout(), snapshot.statistics)
    statistics["observation/low"][:], statistics["observation/high"][:] = 290, 310
    statistics["range/known"][...], statistics["set_points/speed"][:] = 1, speed
    policy_files.save_policy(folder, rig.network, snapshot)
    return Policy.load(folder)


@pytest.mark.parametrize("target", ["wanted", 302.0])
def test_integral_action_removes_the_offset_of_a_hidden_load(tmp_path, target):
    policy, env = proportional_policy(tmp_path, {"temperature": target}), Heater(load=-1, steps=900)
    observation, _ = env.reset(seed=0)
    env.wanted, errors = 302.0, []
    for _ in range(900):
        observation = env.step(policy.act(observation))[0]
        errors.append(env.temperature - 302)
    assert errors[10] < -0.9 and abs(errors[-1]) < 0.001


def test_a_quick_policy_gets_a_quick_trim_on_small_errors(tmp_path):
    def offset(speed):
        policy, env = proportional_policy(tmp_path, FOLLOW, speed), Heater(load=-0.3, steps=30)
        observation, _ = env.reset(seed=0)
        env.wanted = 300.0
        for _ in range(30):
            observation = env.step(policy.act(observation))[0]
        return abs(env.temperature - 300)

    assert offset(0.5) < 0.002 and offset(0) > 0.05


def test_the_network_sees_a_trim_just_as_it_would_see_that_change_of_set_point(tmp_path):
    policy = proportional_policy(tmp_path, FOLLOW, 0.5)
    network, seen = policy._deployed._network, []
    policy._deployed._network = mock.Mock(
        wraps=network,
        state_size=network.state_size,
        distribution=network.distribution,
        side_effect=lambda steps, *rest: seen.append(steps.observation) or network(steps, *rest),
    )
    integral = 0
    for _ in range(10):
        policy.act([300.2, 300])
        (reading, wanted), inputs = (x[0] for x in seen[-1])
        integral += 0.05 * (reading - wanted - integral)
        assert inputs == pytest.approx([reading - wanted, integral], abs=1e-4)
    assert wanted < 299.7


def follower(delay, noise=0.0, noisy_target=False):
    """A rollout in which the reading takes each new set point after a dead time."""
    rig, rng = Rig(**QUICK, set_points=FOLLOW), np.random.default_rng(0)
    rollout, wanted = rig.collect(), np.repeat(rng.uniform(0, 1, 50), 20)
    wanted = rng.normal(size=1000) if noisy_target else wanted
    reading = np.append(np.full(delay, wanted[0]), wanted[:-delay]) + noise * rng.normal(size=1000)
    parts = np.column_stack([reading, wanted]), np.column_stack([reading - wanted] * 2)
    steps = rollout.steps._replace(
        observation=tuple(x[None] for x in parts), episode_start=np.arange(1000)[None] == 0
    )
    return rig.blueprint.spec, rollout._replace(steps=steps, reward=np.zeros((1, 999)), valid=None)


def test_the_speed_is_one_over_a_dead_time_and_noise_only_lowers_it():
    def speed(*given, **more):
        spec, rollout = follower(*given, **more)
        return Settling(spec.env.control.set_points, ALONE).update([rollout])[0]

    assert speed(2) == pytest.approx(1 / 2) and speed(8) == pytest.approx(1 / 8)
    assert speed(8, noise=0.3) < 0.07
    assert speed(1, noisy_target=True) < 0.01


def test_the_speed_is_that_of_the_later_policy_and_outlasts_a_checkpoint():
    (spec, slow), (_, quick) = follower(16), follower(2)
    first, resumed = (Settling(spec.env.control.set_points, ALONE) for _ in range(2))
    first.update([slow])
    resumed.set_state(first.get_state())
    for _ in range(4):
        speed, again = first.update([quick]), resumed.update([quick])
    assert speed == again and 0.45 < speed[0] < 0.5


def test_the_integral_does_not_wind_up_while_another_controller_acts_or_the_action_saturates(
    tmp_path,
):
    policy = proportional_policy(tmp_path, FOLLOW)

    def after(steps, observation, overruled):
        policy.reset()
        for _ in range(steps):
            policy.act(observation)
            if overruled:
                policy.applied([290.0])
        return policy.act([300, 300])[0]

    assert after(500, [297, 300], overruled=False) > 305
    assert after(500, [297, 300], overruled=True) == pytest.approx(300, abs=0.1)
    assert after(500, [290, 310], overruled=False) == pytest.approx(300, abs=0.6)


@pytest.mark.parametrize(
    ("more", "base", "applied", "reading"),
    [
        ({"action_rate_limit": 0.9}, None, [305.0], 297),
        ({"residual": 0.1, "teacher": feedforward}, [305.0], [305.0], 297),
        ({"residual": 0.1, "teacher": feedforward}, [310.0], None, 297),  # at its bound
        ({"residual": 0.1, "teacher": feedforward}, [305.0], None, 0),  # faded
    ],
)
def test_nor_does_it_where_the_policy_may_do_little(tmp_path, more, base, applied, reading):
    policy = proportional_policy(tmp_path, FOLLOW, **more)
    for _ in range(500):
        trim = policy.decide([reading, 300], base_action=base).state[0]
        if applied:
            policy.applied(applied)
    assert abs(trim) < 0.05  # of at most 5


@pytest.mark.stand_in
def test_logs_and_recordings_hold_the_actions_that_the_plant_got(train, tmp_path):
    given = QUICK | {"action_rate_limit": 1, "set_points": FOLLOW, "envs_per_actor": 1}
    run = train(**given, step_log=True, baseline=f"{NAME}:Switching").run_dir
    for row in rows(run / "steps.csv"):
        before, action, after = (
            json.loads(row[x]) for x in ("observation", "action", "next_observation")
        )
        assert after[0] == pytest.approx((before[0] + action[0]) / 2, abs=1e-3)
    evaluate(run, 1, {}, Files(record=tmp_path / "e.npz"))
    record = np.load(tmp_path / "e.npz")
    assert record["observation"].shape == (8, 2)
    assert record["plot/baseline/action"][:4, 0] == pytest.approx([308, 307, 308, 307], abs=1e-3)
    assert summary_of(run)["baseline_action_change"] == pytest.approx(1 / 20, abs=1e-4)
    with pytest.raises(UsageError, match="cannot"):
        exarl_lite.resume(run, action_rate_limit=2)


def test_demonstrations_are_seen_as_the_policy_would_have_seen_them(tmp_path):
    path, env = tmp_path / "e.npz", {"env": f"{NAME}:Heater"}
    evaluate(None, 2, env, Files(record=path), f"{NAME}:Switching")
    rig = Rig(**QUICK, demonstrations=str(path), action_rate_limit=1, set_points=FOLLOW)
    recorded = read_demonstrations(rig.settings, rig.blueprint.spec.env)
    readings, inputs = recorded.observation
    assert inputs[:, 0] == pytest.approx(readings[:, 0] - readings[:, 1])
    assert inputs[7:10, 2:] == pytest.approx(np.array([[0.8, 1], [0, 0], [0.8, 1]]))
    assert recorded.action[:2, 0] == pytest.approx([0.8, -16], rel=1e-3)  # 16 times the limit


@pytest.mark.stand_in
def test_a_step_is_kept_if_the_teacher_of_a_residual_fails_after_it(train, tmp_path):
    def tires(observation, calls=iter(range(6))):  # noqa: B008
        return [300 + 0 * next(calls)]

    episodes = []
    with pytest.raises(Exception, match=r"StopIteration|^$|teacher"):
        train(
            **QUICK | {"envs_per_actor": 1, "eval_episodes": 0},
            env_kwargs=logged(episodes),
            teacher=tires,
            residual=0.1,
        )
    assert summary_of(tmp_path / "EXP000/RUN000")["env_steps"] == len(episodes[0][1]) == 5


@pytest.mark.parametrize(
    ("given", "words"),
    [
        ({"residual": 0.2}, "as teacher"),
        ({"action_rate_limit": [1, 2]}, "has 2 numbers, but the action has 1"),
        ({"action_rate_limit": 0}, "action_rate_limit"),
        ({"action_rate_limit": 1e-6}, "too small to be kept"),
        ({"action_rate_limit": 1, "agent": "DQN", "env": "CartPole-v1"}, "Box of floats"),
        ({"action_rate_limit": 1, "env": heaters, "action_repeat": 2}, "old action"),
        ({"set_points": {"temp": 300}}, "has temperature, wanted"),
        ({"set_points": {"observation.2": 300}}, "no reading"),
        ({"set_points": {"temperature": "observation.0"}}, "follows itself"),
    ],
)
def test_what_cannot_work_is_refused_before_any_step(train, given, words):
    with pytest.raises(UsageError, match=words):
        train(**QUICK | given)
