"""In one process, an agent with replay learns while its env works."""

import threading
import time

import numpy as np
import pytest

from exarl_lite import RunError
from exarl_lite.workflows import links
from exarl_lite.workflows.watchdog import Watchdog
from tests import toy_envs
from tests.stand_in.learner import StandInLearner
from tests.support import BRIEF, contents, rows, summary_of

GIVEN = BRIEF | {"agent": "DQN", "envs_per_actor": 1, "total_steps": 96, "eval_interval": 48}


class Waits(toy_envs.Sign):
    metadata = {"own_process": False}  # noqa: RUF012
    steps = 0

    def __init__(self, seconds=0.001):
        super().__init__()
        self.seconds = seconds

    def step(self, action):
        assert threading.current_thread() is threading.main_thread()
        time.sleep(self.seconds)
        Waits.steps += 1
        return super().step(action)


def steps_during_learning(monkeypatch, then=lambda: None):
    """For each round: whether the env took a step while the learner was waiting for one."""
    found, learn = [], StandInLearner.learn

    def waiting(learner):
        before, deadline = Waits.steps, time.monotonic() + 0.3
        is_beside = threading.current_thread() is not threading.main_thread()
        while is_beside and Waits.steps == before and time.monotonic() < deadline:
            time.sleep(0.001)
        found.append(Waits.steps > before)
        then()
        learn(learner)

    monkeypatch.setattr(StandInLearner, "learn", waiting)
    return found


@pytest.mark.stand_in
@pytest.mark.parametrize(("agent", "overlaps"), [("DQN", True), ("PPO", False)])
def test_only_an_agent_with_replay_learns_during_steps(train, monkeypatch, agent, overlaps):
    found = steps_during_learning(monkeypatch)
    given = GIVEN | {"agent": agent, "rollout_length": 16, "eval_episodes": 0}
    run_dir = train(**given, env=Waits).run_dir
    assert found == [overlaps] * 5 + [False]
    assert (float(rows(run_dir / "metrics.csv")[-1]["policy_lag"]) > 0) == overlaps


@pytest.mark.parametrize("agent", ["DQN", "R2D2"])
def test_the_envs_speed_does_not_change_the_result(train, monkeypatch, agent):
    found = []
    for slow_rollout in (0, np.inf):
        monkeypatch.setattr(links, "SLOW_ROLLOUT", slow_rollout)
        run_dir = train(**GIVEN | {"agent": agent}, env=Waits).run_dir
        returns = [row["return"] for row in rows(run_dir / "evaluations.csv")]
        found.append(contents(run_dir) | {"returns": np.array(returns)})
    assert found[0]["learner/updates"] > 0
    np.testing.assert_equal(*found)


@pytest.mark.stand_in
def test_the_times_in_the_summary_still_add_up(train, monkeypatch):
    steps_during_learning(monkeypatch, lambda: time.sleep(0.05))
    began = time.monotonic()
    summary = summary_of(train(**GIVEN, env=Waits).run_dir)
    seconds = summary["ranks"][0]["seconds"]
    assert seconds["env"] >= 0.096 and seconds["learning"] > 0.05
    assert sum(seconds.values()) <= time.monotonic() - began


@pytest.mark.stand_in
def test_a_learner_that_fails_stops_the_env_within_its_rollout(train, monkeypatch):
    def fail():
        raise RunError("The loss is nan.")

    steps_during_learning(monkeypatch, fail)
    Waits.steps = 0
    with pytest.raises(RunError, match="nan"):
        train(**GIVEN, env=Waits, env_kwargs={"seconds": 0.03})
    assert 16 < Waits.steps < 28


def test_a_save_beside_a_stuck_env_waits_for_the_learner():
    watchdog, order = Watchdog(), []
    watchdog.emergency_save = lambda _: order.append("saved")
    saving = threading.Thread(target=watchdog._save, args=(Exception(),))
    with watchdog:
        with watchdog.learning():
            saving.start()
            saving.join(0.1)
            order.append("learned")
        saving.join()
    assert order == ["learned", "saved"]


def test_a_learner_that_has_failed_is_not_saved_beside_a_stuck_env():
    watchdog = Watchdog()
    watchdog.emergency_save = lambda _: pytest.fail("It was saved.")
    with watchdog:
        with pytest.raises(RunError), watchdog.learning():
            raise RunError("The loss is nan.")
        watchdog._save(Exception())
