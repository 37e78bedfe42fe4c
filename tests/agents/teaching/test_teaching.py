"""Starting from a controller: it drives, is imitated, and then lets go."""

import itertools
import json

import numpy as np
import pytest
from gymnasium import spaces

import exarl_lite
from driver.main import main
from exarl_lite import Policy, UsageError
from exarl_lite.agents.configure import configure
from exarl_lite.models import layout
from exarl_lite.policy import policy_files
from exarl_lite.run.output import hints
from tests import budget_envs, toy_envs
from tests.envs import many_envs
from tests.support import (
    BRIEF,
    NO_LIMITS,
    ROOT,
    Rig,
    contents,
    launch,
    play,
    rows,
    settings_of,
    summary_of,
)

TANK = {"env": "tests.budget_envs:Tank", "teacher": "tests.budget_envs:perfect"}
SHORT = BRIEF | TANK | {"agent": "SAC", "teacher_steps": 96, "imitation_steps": 96}


class Remembers:
    """It solves `Recall`, and must be asked just once about each step."""

    def reset(self):
        self.seen = []

    def act(self, observation, reward):
        self.seen.append(observation)
        assert bool(observation[1]) == (len(self.seen) == toy_envs.Recall.length)
        return int(self.seen[0][0] > 0)


class BoxRecall(toy_envs.Recall):
    action_space = spaces.Box(-0.5, 1.5, ())

    def reward(self, action):
        return super().reward(round(float(action)))


def mean_return(run_dir, env):
    policy = Policy.load(run_dir)
    return np.mean([play(policy, env, seed)[1] for seed in range(50)])


def pulls(run_dir):
    return [float(x) for row in rows(run_dir / "metrics.csv") if (x := row.get("imitation_pull"))]


@pytest.mark.parametrize("agent", ["SAC", "TD3", "PPO", "A3C"])
def test_it_drives_with_a_little_noise_then_only_advises_and_then_is_not_asked(agent):
    given = {"agent": agent, "teacher_steps": 10, "imitation_steps": 10, "envs_per_actor": 32}
    rig, seen = Rig(**BRIEF | TANK | given), {}
    for rig.learner.shared.env_steps in (9, 10, 20):
        seen[rig.learner.shared.env_steps] = rig.collect()
    for rollout in (seen[9], seen[10]):
        level = rollout.steps.observation[0][:, :-1]
        np.testing.assert_allclose(rollout.extras["advice"], np.clip(level / 5, -1, 1), atol=1e-5)
    assert np.std(seen[9].action - seen[9].extras["advice"]) == pytest.approx(0.1, rel=0.3)
    assert abs(np.corrcoef(seen[10].action.ravel(), seen[10].extras["advice"].ravel())[0, 1]) < 0.5
    assert "advice" not in seen[20].extras


@pytest.mark.parametrize("agent", ["DQN", "R2D2", "PPO"])
def test_it_drives_discrete_actions_but_for_a_few(agent):
    given = {"agent": agent, "env": toy_envs.Recall, "teacher": Remembers(), "envs_per_actor": 64}
    rig = Rig(**BRIEF | given)
    rollouts = [rig.collect() for _ in range(5)]
    assert 0.9 < np.mean([x.action == x.extras["advice"] for x in rollouts]) < 1


def test_ppo_knows_the_chance_that_the_teachers_action_had():
    rollout = Rig(**BRIEF | TANK, agent="PPO", initial_noise=0.25).collect()
    z = (rollout.action - rollout.extras["advice"])[..., 0] / 0.25
    density = np.exp(-(z**2) / 2) / (0.25 * np.sqrt(2 * np.pi))
    np.testing.assert_allclose(np.exp(rollout.log_prob), density, rtol=1e-4)


def test_its_advice_follows_an_env_that_is_restarted(tmp_path):
    class Counts:
        def reset(self):
            self.steps = -1

        def act(self, observation, reward):
            self.steps += 1
            return self.steps / 10

    env = {"env": budget_envs.CountedBox, "env_kwargs": {"ledger": tmp_path, "fails": 0.2}}
    given = {"agent": "PPO", "teacher": Counts, "env_restarts": 999, "rollout_length": 40}
    rig = Rig(**BRIEF | env | given | {"envs_per_actor": 4})
    rollout = rig.collect()
    assert rig.restarts
    np.testing.assert_allclose(
        rollout.extras["advice"][..., 0], rollout.episode_step / 10, atol=1e-6
    )


@pytest.mark.parametrize(
    ("agent", "core"),
    [
        ("DQN", "LSTM"),
        *(
            pytest.param(*x, marks=pytest.mark.slow)
            for x in (("R2D2", "LRU"), ("A3C", "GRU"), ("PPO", "Attention"))
        ),
        *(pytest.param(*x, marks=pytest.mark.slow) for x in (("SAC", "LSTM"), ("TD3", "GRU"))),
    ],
)
def test_the_policy_takes_over_what_the_teacher_remembers(train, agent, core):
    """Its own learning rate is all but zero, so only imitation can teach it."""
    env = BoxRecall if agent in ("SAC", "TD3") else toy_envs.Recall
    given = {"agent": agent, "model_type": core, "env": env, "teacher": Remembers}
    still = {"learning_rate": 1e-9, "updates_per_step": 0.01, "rollout_length": 16}
    steps = {"total_steps": 400, "teacher_steps": 400, "eval_episodes": 0, "xla": False}
    assert mean_return(train(**given, **still, **steps).run_dir, env()) == 1


@pytest.mark.parametrize("warm_up", [0, pytest.param(1, marks=pytest.mark.slow)])
def test_an_actor_follows_its_critics_only_as_imitation_fades(warm_up):
    given = {
        "critic_warm_up": warm_up,
        "policy_delay": 1,
        "envs_per_actor": 1,
        "min_replay_size": 0,
    }
    rig, moved = Rig(**SHORT | given | {"teacher_steps": 16, "imitation_steps": 32}), []
    learner, rig.teaching.earn = rig.learner, lambda *_: None
    for _ in range(5):
        before = learner.snapshot().weights
        learner.add(0, rig.collect())
        learner.learn()
        moved.append(
            (rig.learner.shared.fade_in, bool((learner.snapshot().weights != before).any()))
        )
    assert moved == [(0, False), (0, False), (0.25, True), (1, True), (1, True)]


def test_a_short_run_does_not_make_the_actor_follow_its_critics_sooner():
    """Imitation fades within the run, but an actor that followed them would trip a plant."""
    given = {"envs_per_actor": 1, "teacher_steps": 16, "imitation_steps": "auto"}
    rig = Rig(**SHORT | given | {"total_steps": 48, "min_replay_size": 1000})
    rig.teaching.earn = lambda *_: None
    for _ in range(5):
        rig.learner.add(0, rig.collect())
        rig.learner.learn()
    assert rig.teaching.imitation_weight(64) == 0
    assert rig.learner.shared.fade_in == pytest.approx((48 / 5000) ** 2)


def test_imitation_sees_as_much_of_the_past_as_a_history_core_does():
    rig = Rig(**SHORT | {"model_type": "History", "memory_length": 6, "trajectory_length": 1})
    rig.learner.add(0, rig.collect())
    assert rig.teaching.draw().batches.steps.episode_start.shape[2] >= 6 + 1


@pytest.mark.slow
def test_learning_overrules_a_teacher_that_is_wrong(train, capsys):
    given = {"agent": "DQN", "env": toy_envs.Sign, "teacher": lambda x: int(x[0] < 0)}
    result = train(**given, total_steps=2500, imitation_steps=500, xla=False, quiet=False)
    assert (result.eval_return, summary_of(result.run_dir)["baseline_return"]) == (1, 0)
    assert "beat the teacher" not in "".join(capsys.readouterr())


@pytest.mark.slow
@pytest.mark.parametrize("env", [many_envs.Cues, lambda: many_envs.copies(toy_envs.Ones, length=7)])
def test_it_teaches_many_copies_or_agents(train, env):
    given = BRIEF | {"agent": "R2D2", "env": env, "teacher": lambda _: 1, "envs_per_actor": 1}
    run_dir = train(**given | {"total_steps": 800, "teacher_steps": 800}).run_dir
    assert float(rows(run_dir / "metrics.csv")[-1]["imitation_loss"]) < 0.05


@pytest.mark.stand_in
def test_it_is_the_baseline_and_the_saved_policy_does_without_it(train, tmp_path, capsys):
    (file := tmp_path / "pid.py").write_text("def pid(level):\n    return 15 + level[0]\n")
    run_dir = train(**SHORT | {"agent": "PPO", "teacher": f"{file}:pid", "quiet": False}).run_dir
    assert summary_of(run_dir)["baseline_return"] == pytest.approx(0, abs=1e-4)
    assert "does not beat the teacher" in "".join(capsys.readouterr())
    file.unlink()
    assert main(["evaluate", str(run_dir), "--episodes", "2"]) == 0
    assert main(["export", str(run_dir), "--format", "c", "--output", str(tmp_path / "c")]) == 0


def test_another_baseline_or_none_may_be_given():
    assert settings_of(**TANK, agent="SAC").baseline_controller == TANK["teacher"]
    assert settings_of(**TANK, agent="SAC", baseline="x.py:y").baseline_controller == "x.py:y"
    assert settings_of(**TANK, agent="SAC", baseline=None).baseline_controller is None
    assert settings_of(agent="DQN", baseline="teacher").baseline is None  # from a taught config


@pytest.mark.parametrize(
    ("given", "words"),
    [
        ({"agent": "DQN", "epsilon": 1}, "actions are random"),
        ({"agent": "SAC", "initial_noise": None}, "stray far"),
        ({"agent": "SAC", "warm_start": "run"}, "--teacher null"),
    ],
)
def test_settings_that_work_against_it_get_a_notice(given, words):
    assert words in "".join(configure(None, TANK | given).notices)


def test_ppo_scales_its_inputs_before_it_imitates_and_says_what_stands_in_its_way(train, capsys):
    class Unbounded(toy_envs.Aim):
        action_space = spaces.Box(0, np.inf, (1,))

    given = {"agent": "PPO", "env": Unbounded, "teacher": lambda x: x, "rollout_length": 256}
    run_dir = train(**BRIEF | given | {"total_steps": None, "step_budget": 40}).run_dir
    blueprint, snapshot = policy_files.load_policy(run_dir / "policy")
    statistics = layout.views(blueprint.spec.statistics_layout(), snapshot.statistics)
    assert statistics["observation/mean"] == pytest.approx(12, abs=1)
    said = capsys.readouterr().err
    assert "has no bounds" in said and "how episodes begin" in said


@pytest.mark.parametrize(
    ("difference", "bounds", "crashes", "words"),
    [
        (-1, [-2, 0], 0, "does not beat"),
        (1, [0.5, 1.5], 1, "does not beat"),
        (1, [-1, 3], 0, "not clearly"),
        (1, None, 0, "not clearly"),
        (1, [0.5, 1.5], 0, None),
        (-1, [-2, 0], -1, None),
    ],
)
def test_the_closing_lines_say_whether_it_was_beaten(difference, bounds, crashes, words):
    summary = {"baseline_difference": difference, "baseline_difference_interval": bounds}
    summary |= {"eval_crashes": crashes, "baseline_crashes": 0, "baseline_return": 0.0} | NO_LIMITS
    lines = list(hints.on_the_baseline(settings_of(teacher=lambda _: 0), summary))
    assert words in lines[0] if words else not lines


@pytest.mark.slow
def test_a_resumed_run_goes_on_in_its_phase(train):
    """It stops while the teacher drives, while imitation fades, and after that.

    The rollouts have 16 steps, and the weight of imitation for one follows the steps before it.
    """
    given = SHORT | {"envs_per_actor": 1, "update_block": 2, "step_log": True}
    run_dir = train(**given | {"total_steps": 48}).run_dir
    for stop, next_stop in itertools.pairwise([48, 144, 208, 256]):
        before = contents(run_dir)
        exarl_lite.resume(run_dir)
        for name, array in contents(run_dir).items():
            np.testing.assert_array_equal(array, before[name], err_msg=name)
        assert any(name.startswith("replay-0/imitation.") for name in before) == (stop < 192)
        exarl_lite.resume(run_dir, total_steps=next_stop)

    after = contents(run_dir)
    assert after["learner/imitation.updates"] == (96 + 96 // 4) // 16 * 16
    driven = rows(run_dir / "steps.csv")[:96]
    errors = [json.loads(x["action"])[0] - 15 - json.loads(x["observation"])[0] for x in driven]
    assert np.std(errors) == pytest.approx(0.1 * 5, rel=0.25)


@pytest.mark.slow
def test_it_teaches_under_mpi_with_two_learners_and_across_a_signal(tmp_path):
    given = SHORT | {"dense": [32], "total_steps": 800, "teacher_steps": 600, "learner_procs": 2}
    del given["eval_episodes"]
    stopped = tmp_path / "stopped/EXP000/RUN000"
    plan = {
        "sync": given,
        "async": given | {"agent": "PPO", "workflow": "async", "learning_rate": 1e-5},
        "stopped": given | {"signal_at": 200},
        "resumed": {"resume": str(stopped)},
    }
    folders = launch(tmp_path, 5, plan)
    for name in plan:
        assert (tmp_path / f"{name}.0.crc").read_text() == (tmp_path / f"{name}.1.crc").read_text()
    for name in ("sync", "async", "stopped"):
        assert mean_return(folders[name], budget_envs.Tank()) > -2  # with no control, -11


@pytest.mark.parametrize(
    ("given", "words"),
    [
        ({"agent": "random"}, "cannot take teacher"),
        ({"teacher": "pid"}, "path/file.py:name"),
        ({"teacher": "teacher"}, "path/file.py:name"),
        ({"teacher": f"{ROOT}/examples/controllers.py:none"}, "none"),
        ({"teacher": lambda _: [1, 2]}, "The teacher"),
        ({"teacher": lambda _: np.nan}, "The teacher"),
        ({"teacher_steps": 0, "imitation_steps": 0}, "no part"),
        ({"agent": "DQN", "env": toy_envs.Masked, "teacher": lambda _: 1}, "action_mask forbids"),
    ],
)
def test_what_cannot_teach_is_refused(train, given, words):
    with pytest.raises(UsageError, match=words):
        train(**SHORT | given)
