"""A command that takes steps keeps what it has finished, whatever stops it."""

import json
import signal

import numpy as np
import pytest

from driver.main import main
from tests.budget_envs import Tank
from tests.support import BRIEF, Rig, flags, python

ENV, PERFECT = f"{__name__}:Stops", "tests.budget_envs:perfect"


class Stops(Tank):
    """At its step number `at`, it sends its process that signal, or else fails for good."""

    def __init__(self, at, how):
        self.left, self.how = at, how

    def step(self, action):
        self.left -= 1
        if not self.left and self.how:
            signal.raise_signal(getattr(signal, self.how))
        return super().step(action)

    def reset(self, **arguments):
        if self.left <= 0:
            raise OSError("the licence has expired")
        return super().reset(**arguments)


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    """A signal that the command does not handle fails the test, and does not end pytest."""
    monkeypatch.chdir(tmp_path)
    numbers = signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1
    before = [signal.signal(x, lambda *_: pytest.fail("it was not handled")) for x in numbers]
    yield
    for number, handler in zip(numbers, before, strict=True):
        signal.signal(number, handler)


def stopped(*words, at, how, **given):
    assert main([*words, *flags(env=ENV, env_kwargs={"at": at, "how": how}, **given)]) == 1


@pytest.mark.parametrize("how", ["SIGINT", "SIGTERM", "SIGHUP", "SIGUSR1"])
def test_evaluate_keeps_the_episodes_that_had_ended(tmp_path, capsys, how):
    stopped("evaluate", at=25, how=how, controller=PERFECT, record="e.npz", output="e.json")
    assert np.load("e.npz")["episode"].tolist() == [0] * 10 + [1] * 10
    report = json.loads((tmp_path / "e.json").read_text())
    assert (report["lengths"], report["simulator_steps"]) == ([10, 10], 25)
    assert "over 2 episodes" in capsys.readouterr().out


def test_a_comparison_that_is_stopped_is_of_the_episodes_that_both_have_played(tmp_path, capsys):
    players = {"controller": PERFECT, "baseline": "tests.budget_envs:Idle"}
    stopped("evaluate", at=55, how="SIGTERM", **players, output="e.json")
    report = json.loads((tmp_path / "e.json").read_text())
    assert (len(report["returns"]), len(report["baseline"]["returns"])) == (3, 2)
    assert "played only the first 2" in capsys.readouterr().out


@pytest.mark.slow
def test_a_recording_outlives_a_kill(tmp_path):
    (tmp_path / "plant.py").write_text(
        "import os, signal\nfrom tests.budget_envs import Tank\n"
        "class Plant(Tank):\n    steps = 0\n    def info(self):\n        self.steps += 1\n"
        "        if self.steps == 15:\n            os.kill(os.getpid(), signal.SIGKILL)\n"
        "        return {}\n"
    )
    words = flags(controller=PERFECT, env="plant.py:Plant", record="e.npz")
    assert python("-m", "driver", "evaluate", *words, cwd=tmp_path).returncode == -signal.SIGKILL
    assert np.load("e.npz")["episode"].tolist() == [0] * 10


@pytest.mark.parametrize("how", ["SIGTERM", None])
def test_explain_keeps_the_sets_that_it_has_played(tmp_path, capsys, how):
    """Its sets have 3 episodes of 10 steps: all steps, random play, k = 0, and k = 1."""
    policy = Rig(**BRIEF, agent="PPO", model_type="GRU", env=Tank).save(tmp_path)
    stopped("explain", str(policy), at=105 if how else 100, how=how, episodes=3)
    report = json.loads((policy / "explain.json").read_text())
    assert [len(x) for x in report["returns"].values()] == [3, 3, 3, 1]
    assert [x["k"] for x in report["last_k_steps"]] == [0]
    assert "last 0 steps" in capsys.readouterr().out


def test_check_says_what_it_has_spent(tmp_path, capsys):
    stopped("check", at=25, how="SIGTERM", agent="PPO", output="check.json")
    report = json.loads((tmp_path / "check.json").read_text())
    assert (report["simulator_steps"], report["findings"][-1]["name"]) == (25, "stopped")
    assert "would fail" not in capsys.readouterr().out
