import json
import os
import re
import shlex
import time
from pathlib import Path
from unittest.mock import Mock

import pytest

from driver.main import main
from exarl_lite.tools.check.forecast import forecast, propose
from exarl_lite.tools.check.timing import Costs
from tests.budget_envs import counted
from tests.support import BRIEF, flags, settings_of

ENVS = "tests.tools.faulty_envs"


@pytest.fixture
def check(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("exarl_lite.tools.check.timing._SECONDS_OF_ROUNDS", 0.02)
    monkeypatch.setattr("exarl_lite.tools.check.timing._SECONDS_OF_ACTING", 0.01)
    monkeypatch.setattr("exarl_lite.tools.check.findings._LONG_EPISODE", 500)

    def run(**given):
        status = main(["check", *flags(**given)])
        report = json.loads((tmp_path / "results" / "check.json").read_text())
        assert report["ok"] == (status == 0)
        return status, {(x["severity"], x["name"]) for x in report["findings"]}, report

    return run


@pytest.mark.stand_in
@pytest.mark.parametrize(
    ("given", "env", "is_recommended"),
    [
        ({"agent": "SAC", "step_budget": 5000}, {"actions": "bounded"}, True),
        ({"agent": "SAC", "step_budget": 500_000}, {"actions": "bounded"}, False),
        ({"agent": "ModelBased", "step_budget": 5000}, {"actions": "bounded"}, False),
        (
            {"agent": "SAC", "step_budget": 5000},
            {"actions": "bounded", "observations": "image"},
            False,
        ),
        ({"agent": "PPO", "step_budget": 5000}, {"actions": "box"}, False),  # which has no bounds
    ],
)
def test_it_recommends_a_model_where_steps_are_few_and_the_spaces_suit(
    check, capsys, given, env, is_recommended
):
    _, _, report = check(**given, env="tests.toy_envs:AnySpaces", env_kwargs=env, seconds=1)
    assert report["recommended_agent"] == ("ModelBased" if is_recommended else None)
    assert ("try --agent ModelBased" in capsys.readouterr().out) == is_recommended


@pytest.mark.parametrize(
    ("env", "given", "severity", "name"),
    [
        ("OutsideSpace", {}, "warning", "outside_space"),
        ("WrongShape", {}, "error", "outside_space"),
        ("LateNaN", {}, "error", "nan"),
        ("NaNReward", {}, "error", "nan"),
        ("ReusedArray", {}, "warning", "reused_array"),
        ("IgnoresSeed", {}, "warning", "seed_changes_nothing"),
        ("Unrepeatable", {}, "warning", "seed_does_not_repeat"),
        ("GlobalChance", {}, "warning", "seed_does_not_repeat"),
        ("Endless", {"seconds": 1}, "warning", "never_ends"),
        ("Endless", {"seconds": 1, "n_episodes": 5}, "error", "never_ends"),
        ("Endless", {"seconds": 1, "n_episodes": 5, "step_budget": 1e6}, "warning", "never_ends"),
        ("Raises", {"env_restarts": 1}, "warning", "exception"),
        ("TimeLimitAsTermination", {}, "warning", "time_limit_as_termination"),
        ("HugeObservations", {}, "warning", "wild_scale"),
        ("TinyRewards", {}, "warning", "wild_scale"),
        ("Masks", {"env_kwargs": {"mask": [1, 0, 1]}}, "error", "bad_mask"),
        ("Masks", {"env_kwargs": {"mask": [0, 0], "from_step": 3}}, "error", "bad_mask"),
        ("Masks", {"env_kwargs": {"mask": [1, -1e9]}}, "warning", "bad_mask"),
        ("Masks", {"env_kwargs": {"mask": [1, 0], "from_step": 1}}, "warning", "bad_mask"),
        ("Raises", {}, "error", "exception"),
        ("OldGym", {}, "error", "old_gym_interface"),
        ("WrongFlag", {}, "warning", "gymnasium"),
    ],
)
def test_each_fault_is_named_and_nothing_else(check, capsys, env, given, severity, name):
    status, found, _ = check(env=f"{ENVS}:{env}", workflow="random", **given)
    assert (status, found) == (severity == "error", {(severity, name)})
    assert f"{severity} ({name})" in capsys.readouterr().out


@pytest.mark.parametrize(
    "env",
    [
        *("CartPole-v1", "Acrobot-v1", "MountainCar-v0", "MountainCarContinuous-v0", "Pendulum-v1"),
        f"{ENVS}:Sound",
    ],
)
def test_a_sound_env_raises_no_alarm(check, env):
    assert check(env=env, workflow="random")[:2] == (0, set())


def test_an_env_that_hangs_is_an_error(check):
    doomed = {"env": "tests.cluster_envs:Doomed", "env_kwargs": {"fate": "hang"}}
    assert check(**doomed, actor_timeout=0.3)[:2] == (1, {("error", "stuck")})


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--env Pendulum-v1", "Use A3C, PPO, SAC, TD3, DDPG or ModelBased"),
        ("--window_layers 8", "window_layers needs"),
        ("--warm_start no", "warm_start"),
    ],
)
def test_settings_that_do_not_fit_the_env_are_wrong_input(check, capsys, line, message):
    assert main(["check", *line.split()]) == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("given", "fix"), [({"step_budget": 200}, "a larger step_budget"), ({}, "more --seconds")]
)
def test_too_few_episodes_are_blamed_on_the_limit_that_was_met(check, monkeypatch, given, fix):
    monkeypatch.setattr("exarl_lite.tools.check.findings._LONG_EPISODE", 10**9)
    *_, report = check(env=f"{ENVS}:Endless", workflow="random", seconds=1, **given)
    assert report["findings"][0]["message"].endswith(f"how they end. Give {fix}.")


def test_long_episodes_are_played_to_their_end(check):
    given = {"env": "tests.toy_envs:Ones", "workflow": "random", "n_episodes": 3}
    status, found, _ = check(**given, env_kwargs={"length": 6000})
    assert status == 0 and ("warning", "time_limit_as_termination") in found


@pytest.mark.slow
def test_the_report_has_costs_a_layout_and_a_line_that_keeps_the_users_text(check):
    kwargs = {"observations": "everything"}
    _, _, report = check(
        **BRIEF, agent="R2D2", env="tests.toy_envs:AnySpaces", env_kwargs=kwargs, ranks=9, seconds=1
    )
    words, plan = shlex.split(report["command"]), report["forecast"]
    assert words[:3] == ["mpiexec", "-n", "9"] and "--workflow async" in report["command"]
    assert json.loads(words[words.index("--env_kwargs") + 1]) == kwargs and "--ranks" not in words
    assert plan["learners"] + plan["actors"] == 9 and plan["envs_per_actor"] == 2
    assert min(report["costs"][key] for key in ("env_step", "update", "compiling", "replay_mb")) > 0


def test_a_file_of_the_users_is_not_overwritten(check, tmp_path):
    (tmp_path / "mine.json").write_text("{}")
    assert main(["check", "--workflow", "random", "--output", "mine.json"]) == 2
    assert (tmp_path / "mine.json").read_text() == "{}"
    os.mkfifo(tmp_path / "pipe")
    assert main(["check", "--workflow", "random", "--output", "pipe"]) == 2
    assert (tmp_path / "pipe").is_fifo()


def costs(env_step, update):
    """For DQN at half an update a step."""
    return Costs(
        env_step, 1.0, 100, {1: 4e-5, 4: 2e-5}, update / 2, update, 2.0, 0.0, 10**4, 70, 900, 8
    )


@pytest.mark.parametrize(
    ("workflow", "size", "cores", "expected", "limit"),
    [
        ("sync", 1, 1, 1 / (0.01 + 0.001), "the env"),
        ("sync", 1, 2, 1 / 0.01, "the env"),
        ("sync", 5, 5, 4 / 0.01, "the env"),
        ("async", 5, 5, 4 / 0.01, "the env"),
        ("async", 65, 65, 1 / 0.001, "the learner"),
        ("async", 9, 2, 2 / (0.01 + 0.001), "the cores"),
    ],
)
def test_the_forecast_follows_the_slowest_part(workflow, size, cores, expected, limit):
    settings = settings_of(workflow=workflow, eval_episodes=0)
    plan = forecast(settings, costs(0.01, 0.002), size, cores)
    assert (plan.steps_per_second, plan.limited_by) == (pytest.approx(expected, rel=0.02), limit)


def test_without_replay_the_learner_and_the_actors_take_turns():
    plan = forecast(settings_of(agent="PPO", eval_episodes=0), costs(0.01, 0.002), 5, 5)
    assert plan.steps_per_second == pytest.approx(1 / (0.01 / 4 + 0.001), rel=0.02)


@pytest.mark.parametrize(("update", "several"), [(1e-4, False), (0.05, True)])
def test_more_learners_are_proposed_only_for_updates_worth_sharing(update, several):
    settings = settings_of(workflow="async")
    assert (propose(settings, costs(1e-3, update), 32, set()).learner_procs > 1) == several
    assert propose(settings, costs(1e-3, update), 32, {"learner_procs"}).learner_procs == 1


@pytest.mark.parametrize(("ranks", "envs", "warned"), [(9, 2, False), (33, 1, True)])
@pytest.mark.slow
@pytest.mark.stand_in
def test_a_proposal_leaves_enough_episodes_or_warns(tmp_path, ranks, envs, warned):
    """17,000 steps of training are five episodes of 200 for each of 17 envs."""
    kwargs = {"ledger": str(tmp_path), "shortest": 200, "longest": 200}
    given = {"agent": "A3C", "dense": [], "xla": False, "env": "tests.budget_envs:Counted"}
    given |= {
        "env_kwargs": kwargs,
        "step_budget": 20_000,
        "ranks": ranks,
        "output": tmp_path / "c.json",
    }
    assert main(["check", *flags(**given)]) == 0
    report = json.loads((tmp_path / "c.json").read_text())
    assert report["forecast"]["envs_per_actor"] == envs
    assert ("too_many_envs" in [finding["name"] for finding in report["findings"]]) == warned
    assert report["simulator_steps"] == counted(tmp_path) <= 2000


@pytest.mark.parametrize("given", [{"teacher": "tests.budget_envs:Idle"}, {"target_return": 9}])
def test_the_flags_that_the_notice_gives_check_the_env_alone(check, monkeypatch, capsys, given):
    config = {"agent": "SAC", "env": "Pendulum-v1", "step_budget": 2000} | given
    Path("mine.json").write_text(json.dumps(config))
    with monkeypatch.context() as patch:
        patch.setattr("exarl_lite.tools.check.timing.measure", Mock(side_effect=KeyboardInterrupt))
        check(config="mine.json")
    advice = re.search("With (--.*) it checks the env alone", capsys.readouterr().err)[1]
    assert main(["check", "--config", "mine.json", *advice.split()]) == 0


def test_findings_and_a_notice_come_before_compiling_and_a_long_wait_is_named(
    check, monkeypatch, capsys
):
    printed = []

    def slow(*_, **__):
        printed.append(capsys.readouterr())
        deadline = time.monotonic() + 20
        while "waits for the agent to be compiled" not in capsys.readouterr().err:
            assert time.monotonic() < deadline
            time.sleep(0.01)
        raise KeyboardInterrupt

    monkeypatch.setattr("exarl_lite.tools.check.timing.measure", slow)
    monkeypatch.setattr("exarl_lite.tools.check.report._SECONDS_OF_GRACE", -1)
    monkeypatch.setattr("exarl_lite.tools.check.report._SECONDS_BETWEEN_NOTICES", 0.05)
    _, found, _ = check(env=f"{ENVS}:ReusedArray", seconds=1, step_budget=2000)
    assert found == {("warning", "reused_array"), ("error", "stopped")}
    assert "reused_array" in printed[0].out and "is compiling" in printed[0].err
    assert "reused_array" not in capsys.readouterr().out
