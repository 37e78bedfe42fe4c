"""A step that was taken reaches the agent, whatever ends the run."""

import contextlib
import json
import os
import shutil
import signal
import time

import numpy as np
import pytest
from gymnasium import spaces

import exarl_lite
from exarl_lite import RunError
from exarl_lite.data.minibatches import MinibatchSource
from exarl_lite.learning.protocol import NoLearner
from exarl_lite.workflows import actor
from exarl_lite.workflows.coordination import coordinator
from exarl_lite.workflows.journal import writing
from tests.budget_envs import counted
from tests.support import BRIEF, contents, flags, python, rows, started, summary_of, wait_until
from tests.toy_envs import Toy


class Numbered(Toy):
    """Each step pays its own number, counted over all instances. `on_step` is called before it."""

    steps, on_step = 0, None
    action_space = spaces.Box(-1, 1, (1,))

    def reward(self, action):
        Numbered.steps += 1
        return (Numbered.on_step and Numbered.on_step(Numbered.steps)) or float(Numbered.steps)


def idle(observation):
    if Numbered.steps == 40:
        raise ArithmeticError("the teacher divides by zero")
    return [0.0]


@pytest.fixture(autouse=True)
def slow_env(monkeypatch):
    monkeypatch.setattr(writing, "SLOW_STEP", 0)
    monkeypatch.setattr(actor, "SECONDS_BETWEEN_WRITES", 0)
    Numbered.steps, Numbered.on_step = 0, None


def killed_at(step, tmp_path, run):
    """The folder as a kill in that step of `run` would leave it."""
    left = tmp_path / f"killed at {step}"

    def on_step(number):
        if number == step:
            shutil.copytree(run.folder, left)
            signal.raise_signal(signal.SIGTERM)

    Numbered.on_step = on_step
    run()
    Numbered.steps, Numbered.on_step = step, None
    return left


def new_run(tmp_path, **given):
    def run():
        exarl_lite.train(**{"env": Numbered, "quiet": True} | given, output_dir=tmp_path)

    run.folder = tmp_path / "EXP000/RUN000"
    return run


def resumed(run_dir, **given):
    def run():
        exarl_lite.resume(run_dir, **given)

    run.folder = run_dir
    return run


@pytest.fixture
def given_to_agent(monkeypatch):
    """The numbers of the steps that a random agent's learner is given."""
    numbers = []

    def add(self, source, rollout):
        numbers.extend(rollout.reward[... if rollout.valid is None else rollout.valid].flat)

    monkeypatch.setattr(NoLearner, "add", add)
    return numbers


@pytest.mark.parametrize(("envs", "step"), [(1, 1), (1, 33), (3, 2), (3, 150), (3, 299)])
def test_after_a_kill_the_agent_gets_every_step_once_and_the_budget_holds(
    tmp_path, given_to_agent, envs, step
):
    run = new_run(tmp_path, agent="random", step_budget=300, envs_per_actor=envs)
    run_dir = killed_at(step, tmp_path, run)
    logged = rows(run_dir / "episodes.csv")
    given_to_agent.clear()
    result = exarl_lite.resume(run_dir)
    assert sorted(given_to_agent) == [x for x in range(1, Numbered.steps + 1) if x != step]
    assert 300 - 16 - envs < Numbered.steps <= result.simulator_steps <= 300
    after = rows(run_dir / "episodes.csv")
    assert after[: len(logged)] == logged and len(after) == result.episodes
    assert len({row["return"] for row in after}) == len(after) >= (Numbered.steps - 8 * envs) // 5
    for column in ("env_steps", "seconds"):
        assert (np.diff([float(row[column]) for row in after]) >= 0).all()
    assert not (run_dir / "journal").exists()


def test_kills_between_checkpoints_lose_nothing_and_leave_no_growing_journal(
    tmp_path, monkeypatch, given_to_agent
):
    monkeypatch.setattr(coordinator, "_JOURNAL_BYTES_PER_CHECKPOINT", (100_000, 100_000))
    run = new_run(tmp_path, agent="random", total_steps=700, envs_per_actor=1)
    for step in (300, 310, 650):
        run_dir = killed_at(step, tmp_path, run)
        assert sum(x.stat().st_size for x in (run_dir / "journal").iterdir()) < 400_000
        run = resumed(run_dir)
    assert json.loads((run_dir / "checkpoint/checkpoint.json").read_text())["number"] > 5
    result = exarl_lite.resume(run_dir)
    assert result.env_steps == Numbered.steps - 3
    returns = [row["return"] for row in rows(run_dir / "episodes.csv")]
    assert len(set(returns)) == len(returns) == result.episodes >= result.env_steps // 5 - 3


def test_a_resume_after_a_kill_does_not_pay_for_the_same_episodes_again(tmp_path):
    class Seeded(Numbered):
        def reward(self, action):
            super().reward(action)
            return self.np_random.random()

    given = {"agent": "random", "env": Seeded, "total_steps": 32, "envs_per_actor": 1}
    (run := new_run(tmp_path, **given))()
    run_dir = killed_at(70, tmp_path, resumed(run.folder, env=Seeded, total_steps=128))
    exarl_lite.resume(run_dir, env=Seeded)
    returns = [row["return"] for row in rows(run_dir / "episodes.csv")]
    assert len(set(returns)) == len(returns) > 20


def test_a_lone_process_heeds_its_time_limit_in_mid_rollout(tmp_path, monkeypatch):
    monkeypatch.setattr(actor, "_SECONDS_BETWEEN_REPORTS", 0)
    Numbered.on_step = lambda number: time.sleep(0.3 * (number == 5))
    (run := new_run(tmp_path, agent="random", time_limit=0.2))()
    assert summary_of(run.folder)["env_steps"] == Numbered.steps <= 5


@pytest.mark.slow
@pytest.mark.stand_in
def test_a_rollout_that_comes_too_late_for_the_time_limit_stays_in_the_journal(tmp_path):
    kwargs = {"ledger": str(tmp_path), "pause": 3, "longest": 2}
    given = BRIEF | {"agent": "A3C", "env": "tests.budget_envs:Counted", "env_kwargs": kwargs}
    given |= {"envs_per_actor": 1, "time_limit": 0.1, "eval_episodes": 1, "eval_max_steps": 1}
    done = python("-m", "driver", *flags(**given, output_dir=tmp_path), ranks=2)
    assert done.returncode == 0, done.stderr
    run_dir = tmp_path / "EXP000/RUN000"
    assert exarl_lite.resume(run_dir, total_steps=1, eval_episodes=0).env_steps == 1


@pytest.mark.parametrize("lost", ["spent.json", "spent.json journal/0.count", "spent.json journal"])
def test_the_budget_holds_after_a_power_cut(tmp_path, lost):
    run = new_run(tmp_path, agent="random", step_budget=500, envs_per_actor=1)
    run_dir = killed_at(385, tmp_path, run)
    for path in (run_dir / name for name in lost.split()):
        shutil.rmtree(path) if path.is_dir() else path.write_bytes(b"")
    exarl_lite.resume(run_dir)
    # With no count left, the steps that are not in the journal or the logs cannot be known.
    assert 480 < Numbered.steps <= 500 + {"spent.json": 0, "spent.json journal": 5}.get(lost, 1)


def test_replay_holds_the_steps_before_a_kill_and_they_earn_their_updates(tmp_path):
    given = BRIEF | {"agent": "DDPG", "eval_episodes": 0, "total_steps": 80, "return_steps": 1}
    run_dir = killed_at(70, tmp_path, new_run(tmp_path, **given))
    result = exarl_lite.resume(run_dir, total_steps=1)
    assert result.env_steps == 69 and result.updates >= 6
    assert set(contents(run_dir)["replay-0/reward"].tolist()) >= set(range(1, 70))


def stop(how):
    if how == "raise":
        raise OSError("the solver has diverged")
    return float("nan") if how == "nan" else signal.raise_signal(signal.SIGTERM)


@pytest.mark.parametrize(
    ("how", "error", "kept"),
    [
        ("raise", OSError, 39),
        ("nan", RunError, 39),
        ("signal", None, 40),
        ("teacher", ArithmeticError, 40),
    ],
)
def test_the_round_that_ppo_has_not_filled_is_learned_from_after_a_resume(
    tmp_path, monkeypatch, how, error, kept
):
    learned = []
    monkeypatch.setattr(MinibatchSource, "blocks_of", lambda _, taken: learned.extend(taken) or ())
    given = BRIEF | {"agent": "PPO", "rollout_length": 32, "eval_episodes": 0}
    if how == "teacher":
        given["teacher"] = idle
        monkeypatch.setattr("exarl_lite.agents.teaching.phases._AT_FIRST", 0)
    else:
        Numbered.on_step = lambda number: number == 40 and stop(how)
    run = new_run(tmp_path, **given)
    with pytest.raises(error) if error else contextlib.nullcontext():
        run()
    assert summary_of(run.folder)["env_steps"] == kept and not learned
    Numbered.steps = 100
    exarl_lite.resume(run.folder)
    rewards = {x for rollout in learned for x in rollout.reward.flat}
    assert rewards >= set(range(1, kept + 1))


@pytest.mark.slow
def test_a_killed_job_of_several_ranks_is_recovered_by_two_learners(tmp_path):
    (ledger := tmp_path / "ledger").mkdir()
    kwargs = {"ledger": str(ledger), "pause": 0.02}
    given = BRIEF | {"agent": "A3C", "env": "tests.budget_envs:Counted", "env_kwargs": kwargs}
    given |= {"step_budget": 600, "total_steps": None, "eval_episodes": 0, "workflow": "async"}
    run_dir = tmp_path / "EXP000/RUN000"
    with started("-m", "driver", *flags(**given, output_dir=tmp_path), ranks=3) as job:
        wait_until(lambda: counted(ledger) > 250, job)
        os.kill(int(next(ledger.iterdir()).name.partition("-")[2]), signal.SIGKILL)
        job.communicate(timeout=60)
    logged = rows(run_dir / "episodes.csv")
    done = python("-m", "driver", "resume", run_dir, "--learner_procs", 2, ranks=4)
    assert done.returncode == 0, done.stderr
    a_second = 2 / 0.02
    assert 600 - a_second <= summary_of(run_dir)["env_steps"] <= counted(ledger) <= 600
    assert contents(run_dir)["learner/env_steps"] == summary_of(run_dir)["env_steps"]
    assert rows(run_dir / "episodes.csv")[: len(logged)] == logged != []
