"""A run's verdict is of this policy, this plant and this baseline, and its advice can help."""

import shutil

import numpy as np
import pytest
from gymnasium import spaces

import exarl_lite
from exarl_lite.policy.policy_files import load_notes
from exarl_lite.run.output import closing, hints
from tests.budget_envs import Tank
from tests.support import BRIEF, NO_LIMITS, rows, settings_of, summary_of, weights_of
from tests.toy_envs import Toy

TANK = BRIEF | {"agent": "A3C", "env": "tests.budget_envs:Tank", "total_steps": None}
TANK |= {"step_budget": 400, "eval_share": 0.2, "eval_episodes": 4}
IDLE, PERFECT = "lambda observation: [10]", "lambda observation: 15 + observation"


pytestmark = pytest.mark.stand_in


@pytest.mark.parametrize("change", ["none", "name", "code"])
def test_a_comparison_is_not_passed_off_as_one_with_another_baseline(
    train, tmp_path, capsys, change
):
    file = tmp_path / "loops.py"
    file.write_text(f"one = {IDLE}\nother = {PERFECT}\n")
    first = train(**TANK, baseline=f"{file}:one")
    assert first.eval_return > first.baseline_return
    if change == "code":
        file.write_text(f"one = {PERFECT}\n")
    name = "other" if change == "name" else "one"
    for _ in range(2):
        again = exarl_lite.resume(first.run_dir, baseline=f"{file}:{name}", quiet=False)
        said = capsys.readouterr().out
        assert again.eval_return == first.eval_return and "from before this resume" in said
        assert again.baseline_return == (first.baseline_return if change == "none" else None)
        assert ("the policy is better" in said) == (change == "none")
        assert ("no comparison with this baseline" in said) == (change != "none")


def test_a_baseline_that_is_better_is_recommended_in_place_of_the_policy(train, capsys):
    train(**TANK, baseline="tests.budget_envs:perfect", quiet=False)
    said = capsys.readouterr().out
    assert "Keep the baseline" in said and "give it as teacher" in said and "Use it" not in said


def test_a_teacher_that_is_named_as_the_baseline_is_known_as_the_teacher():
    name = "tests.budget_envs:perfect"
    summary = {
        "baseline_return": -5.8,
        "baseline_difference": -5,
        "baseline_difference_interval": [],
    }
    summary |= {"eval_crashes": 0, "baseline_crashes": 0} | NO_LIMITS
    settings = settings_of(agent="SAC", teacher=name, baseline=name)
    assert "Keep the teacher" in next(hints.on_the_baseline(settings, summary))


@pytest.mark.parametrize(
    ("change", "given", "advised"),
    [
        ({}, {}, True),
        ({"policy_env_steps": 50}, {}, False),  # the good episodes came after the saved policy
        ({}, {"teacher": "tests.budget_envs:perfect", "teacher_steps": 1000}, False),
        ({"baseline_return": 20.0}, {}, False),  # sampling would lose too
    ],
)
def test_sampling_is_advised_only_where_it_explains_the_gap(tmp_path, change, given, advised):
    lines = "".join(f"{10 * x},{10 + x % 2},10\n" for x in range(1, 101))
    (tmp_path / "episodes.csv").write_text("env_steps,return,length\n" + lines)
    summary = dict.fromkeys(["baseline_return", "eval_horizon", "policy_imitates"])
    summary |= {"run_dir": tmp_path, "eval_return": 1.0, "eval_from_earlier_start": False}
    summary |= {"eval_each": [{"return": x} for x in (0.9, 1, 1.1)], "policy_env_steps": 1000}
    summary |= {"baseline_difference": -19, "baseline_difference_interval": None}
    summary |= {"eval_crashes": 0, "baseline_crashes": 0} | NO_LIMITS | change
    said = " ".join(hints.on_the_score(settings_of(agent="SAC", **given), summary))
    assert ("--eval_actions" in said) == advised


class Tires:
    """It fails in its third episode, after the one in which it is tried."""

    def __init__(self):
        self.episodes = 0

    def reset(self):
        self.episodes += 1

    def act(self, observation, reward):
        return [15 / (self.episodes < 4)]


def test_the_policys_episodes_are_kept_when_the_baseline_fails(train, tmp_path, capsys):
    with pytest.raises(ZeroDivisionError):
        train(**TANK, baseline=Tires)
    summary = summary_of(run_dir := tmp_path / "EXP000/RUN000")
    assert (summary["stop_reason"], summary["eval_episodes"]) == ("error", 4)
    assert summary["baseline_return"] is None and "on 4 fresh episodes" in capsys.readouterr().err
    assert load_notes(run_dir / "policy")["score"] == pytest.approx(summary["eval_return"])
    mended = exarl_lite.resume(run_dir, baseline="tests.budget_envs:perfect", step_budget=400)
    episodes = summary_of(run_dir)["eval_each"]
    assert mended.baseline_return is not None and episodes == summary["eval_each"][: len(episodes)]


class Watched(Tank):
    """`on_step` is given the number of each step, over all instances."""

    steps, on_step = 0, None

    def reward(self, action):
        Watched.steps += 1
        Watched.on_step(Watched.steps)
        return super().reward(action) - Watched.steps  # so later policies score less


def killed_and_resumed(train, tmp_path, monkeypatch, steps_left, **given):
    """The results of a run, and of a copy of it that was killed so many steps before its end."""
    monkeypatch.setattr(closing, "_LEAST_SECONDS_BETWEEN_SAVES", 0)
    monkeypatch.setattr(closing, "_SHARE_FOR_SAVING", 1e9)

    def on_step(number):
        if number == given["step_budget"] - steps_left:
            shutil.copytree(tmp_path / "EXP000/RUN000", tmp_path / "killed")

    Watched.steps, Watched.on_step = 0, on_step
    return train(**given | {"env": Watched}), exarl_lite.resume(tmp_path / "killed")


def test_a_kill_in_the_final_scoring_keeps_its_finished_episodes(train, tmp_path, monkeypatch):
    given = TANK | {"baseline": "tests.budget_envs:perfect"}
    whole, killed = killed_and_resumed(train, tmp_path, monkeypatch, 5, **given)
    episodes = [summary_of(x.run_dir)["eval_each"] for x in (whole, killed)]
    assert len(episodes[0]) == 4 and episodes[1] == episodes[0][:3]
    assert killed.baseline_return is not None and killed.simulator_steps <= 400


def test_a_kill_in_the_final_scoring_does_not_undo_the_choice(train, tmp_path, monkeypatch):
    given = TANK | {"step_budget": 1000, "eval_share": 0.3, "eval_interval": 100}
    whole, killed = killed_and_resumed(train, tmp_path, monkeypatch, 25, **given)
    assert summary_of(whole.run_dir)["policy_env_steps"] < whole.env_steps
    assert np.array_equal(weights_of(killed.run_dir), weights_of(whole.run_dir))


def test_episodes_are_kept_when_the_env_gives_nan_in_the_final_scoring(train, tmp_path):
    class Diverges(Tank):
        steps = 0

        def reward(self, action):
            Diverges.steps += 1
            return float("nan") if Diverges.steps == 64 + 25 else super().reward(action)

    given = TANK | {"env": Diverges, "total_steps": 64}
    with pytest.raises(exarl_lite.RunError):
        train(**given)
    assert summary_of(tmp_path / "EXP000/RUN000")["eval_episodes"] == 2


class Endless(Toy):
    length, action_space = 10**9, spaces.Box(-1, 1, (1,))

    def reward(self, action):
        return 1 - abs(float(action[0]))


def test_a_first_episode_that_outlasts_half_of_a_small_share_is_not_taken_for_endless(train):
    class Long(Endless):
        length = 50

    given = TANK | {"env": Long, "envs_per_actor": 1}  # evaluation's share is 60 steps
    run_dir = train(**given, baseline=lambda _: [0]).run_dir
    assert summary_of(run_dir)["eval_length"] == 50 and not rows(run_dir / "events.csv")


def test_an_env_that_never_ends_is_scored_on_its_first_steps_under_a_budget(train, capsys):
    result = train(**TANK | {"env": Endless}, baseline=lambda _: [0], quiet=False)
    steps = summary_of(result.run_dir)["eval_horizon"]
    assert result.baseline_return == steps >= 10 and 0 < result.eval_return <= steps
    assert f"the first {steps} steps of" in capsys.readouterr().out
    assert 380 <= result.simulator_steps <= 400
    (notice,) = (x for x in rows(result.run_dir / "events.csv") if x["event"] == "no episode ends")
    assert int(notice["env_steps"]) < 200
