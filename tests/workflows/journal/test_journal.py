"""What an actor writes is what it reports, wherever a kill cuts the file."""

import os
import time

import numpy as np
import pytest
from keras import tree

from exarl_lite.envs.meter import Meter
from exarl_lite.workflows import actor
from exarl_lite.workflows.journal import files, reading, writing
from exarl_lite.workflows.journal.reading import Position
from exarl_lite.workflows.messages import Collect, Grant, OpenJournal
from tests import budget_envs, toy_envs
from tests.support import BRIEF, ROOT, Rig

START = files.Start(1, 1, 0, 0, None)
COPIES = {"env": "gymnasium:make_vec", "env_kwargs": {"id": "CartPole-v1", "num_envs": 3}}
CRASHES = {"env": budget_envs.Diverging, "env_restarts": 999}


@pytest.fixture
def after_each_step(monkeypatch):
    """Every env counts as slow, and is written down between any two steps."""
    monkeypatch.setattr(writing, "SLOW_STEP", 0)
    monkeypatch.setattr(actor, "SECONDS_BETWEEN_WRITES", 0)


def reports_of(run_dir, count, length=12, **given):
    rig = Rig(**given)
    files.create(run_dir, START)
    rig.actors[0].handle(OpenJournal(str(run_dir), None))
    order = Collect(rig.learner.snapshot(), 0, Grant(length, None))
    return [rig.actors[0].handle(order) for _ in range(count)]


def read_back(run_dir, position=Position()):  # noqa: B008
    return [x for own in reading.rounds(run_dir, {0: position}) for x in own]


@pytest.mark.parametrize(
    "given",
    [
        {"agent": "R2D2", "env": toy_envs.AnySpaces, **BRIEF, "burn_in": 2},
        {"agent": "PPO", "model_type": "LSTM", **BRIEF, "rollout_length": 12, **CRASHES},
        {"agent": "random", "envs_per_actor": 3, **CRASHES, "crash_penalty": -1},
        {"agent": "random", **COPIES},
        {"agent": "random", "env": f"{ROOT}/examples/ring.py:Ring"},
    ],
    ids=["memory", "restarts", "penalties", "vector", "agents"],
)
def test_the_parts_of_a_rollout_are_read_back_as_the_rollout(tmp_path, after_each_step, given):
    sent = reports_of(tmp_path, 3, **given)
    ((_, path),) = files.steps_files(tmp_path)[0]
    assert len(list(files.read_entries(path))) >= 3 * 12
    for number, (report, found) in enumerate(zip(sent, read_back(tmp_path), strict=True)):
        assert found.report.episodes == report.episodes
        expected, rollout = report.trajectory, found.report.trajectory
        if not number:  # a start's first rollout goes on from nothing
            expected = expected._replace(restarted=np.ones_like(expected.restarted))
        for one, other in zip(*map(tree.flatten, (expected, rollout)), strict=True):
            np.testing.assert_allclose(*(-1 if x is None else x for x in (one, other)), atol=1e-6)


def test_a_file_that_is_cut_anywhere_gives_the_steps_before_the_cut(tmp_path, after_each_step):
    (report,) = reports_of(tmp_path, 1, agent="random", env=toy_envs.Counter, envs_per_actor=1)
    ((_, path),) = files.steps_files(tmp_path)[0]
    whole, lengths = path.read_bytes(), []
    for size in range(0, len(whole) + 1, len(whole) // 60):
        for rest in (b"", bytes(64), b"\xff" * 64):  # a power cut may leave zeros, or anything
            path.write_bytes(whole[:size] + rest)
            actions = [x.report.trajectory.action[0].tolist() for x in read_back(tmp_path)] or [[]]
            assert actions[0] == report.trajectory.action[0, : len(actions[0])].tolist()
            lengths.append(len(actions[0]))
    assert set(lengths) >= set(range(12))


def test_what_a_checkpoint_holds_or_the_logs_have_is_left_out(tmp_path):
    sent = reports_of(tmp_path, 3, 10, agent="random", env=toy_envs.Toy, envs_per_actor=1)
    assert [len(x.episodes) for x in sent] == [2, 2, 2]
    found = read_back(tmp_path, Position(rollouts=1, episodes=3))
    assert [(x.report.number, len(x.report.episodes)) for x in found] == [(1, 1), (2, 2)]


@pytest.mark.parametrize(("is_slow", "least", "most"), [(True, 300, 300), (False, 1, 30)])
def test_writing_stops_when_it_costs_a_fast_env_too_much_but_never_for_a_slow_one(
    tmp_path, monkeypatch, is_slow, least, most
):
    reports_of(tmp_path, 1, agent="random")
    ((_, path),) = files.steps_files(tmp_path)[0]
    rollout, clock = next(files.read_entries(path)).collected, iter(np.arange(0, 99, 0.005))
    files.create(tmp_path, START)
    monkeypatch.setattr(time, "thread_time", lambda: next(clock))  # so a write takes 5 ms
    monkeypatch.setattr(time, "monotonic", lambda: 0.0)
    writer = writing.StepWriter(0, lambda: is_slow, pytest.fail)
    writer.open(tmp_path)
    for _ in range(300):
        writer.add_part(rollout)
    writer.close()
    assert least <= len(list(files.read_entries(path))) <= most


@pytest.mark.parametrize(
    ("copies", "seconds_per_call", "is_slow"),
    [(1, 0.011, True), (1, 0.009, False), (16, 0.05, True), (256, 0.02, False)],
)
def test_an_env_is_slow_by_its_latest_calls(copies, seconds_per_call, is_slow):
    meter, seconds = Meter(), 1.0
    pace, meter.steps = writing.EnvSpeed(meter, copies, lambda: seconds), 10**6
    assert not pace.is_slow()
    meter.steps, seconds = meter.steps + 50 * copies, seconds + 50 * seconds_per_call
    assert pace.is_slow() == is_slow


def test_writing_goes_on_in_mid_rollout_when_the_env_turns_slow(
    tmp_path, after_each_step, monkeypatch
):
    monkeypatch.setattr(writing, "_AT_ALL", (0, 0))
    monkeypatch.setattr(writing, "SECONDS_BETWEEN_WRITES", 0)
    monkeypatch.setattr(writing.EnvSpeed, "is_slow", lambda pace: not 3 <= pace._meter.steps < 8)
    (report,) = reports_of(tmp_path, 1, agent="random", env=toy_envs.Toy, envs_per_actor=1)
    (found,) = read_back(tmp_path)
    assert found.report.episodes == report.episodes
    assert found.report.trajectory.action.tolist() == report.trajectory.action.tolist()


def test_an_actor_that_cannot_write_says_so_once_and_goes_on(tmp_path):
    rig = Rig(agent="random")
    for _ in range(2):
        rig.actors[0].handle(OpenJournal(str(tmp_path / "unseen"), 100))
        assert rig.actors[0].handle(Collect(rig.learner.snapshot(), 0)).trajectory.env_steps
    assert [x.kind for x in rig.restarts] == ["no journal"]


@pytest.mark.parametrize(("at_first", "later"), [(1e-4, 1e-4), (1e-4, 0.05), (0.05, 60)])
def test_the_count_on_disk_is_never_behind_and_at_most_a_moment_ahead(
    tmp_path, monkeypatch, at_first, later
):
    meter, synced, now, leads = Meter(), [], 0.0, []
    monkeypatch.setattr(time, "monotonic", lambda: now)
    files.create(tmp_path, START)
    monkeypatch.setattr(os, "fsync", lambda _: synced.append(files.read_spent(tmp_path, START)))
    writer = writing.CountWriter(0, meter, 1)
    writer.open(tmp_path, 10**6, 0)
    for seconds in [at_first] * 3000 + [later] * 100:
        if meter.steps >= writer.due or now >= writer.due_at:
            writer.advance(0, evaluating=False)
        meter.steps, now = meter.steps + 1, now + seconds
        leads.append((synced[-1][0] - meter.steps) * seconds)
    assert min(leads) >= 0 and max(leads[:3000] + leads[3020:]) <= 0.5
    writer.close(0)
    assert files.read_spent(tmp_path, START) == (3100, 0)
