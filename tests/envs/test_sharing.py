"""Instances that would share one simulator get a process each, at no cost in simulator steps."""

import contextlib
import json
import os
import threading

import numpy as np
import pytest

from exarl_lite import RunError, UsageError
from exarl_lite.envs.meter import Meter
from exarl_lite.envs.opening import adapt, batch_envs
from exarl_lite.envs.restarts import Restarts
from exarl_lite.envs.sharing.detector import SharedStateDetector
from exarl_lite.envs.sharing.factory import EnvFactory
from exarl_lite.tools.check.command import check
from tests.compilers import build
from tests.envs import plants
from tests.support import BRIEF, Rig, settings_of

ON_THE_HEAP = """
#include <stdlib.h>
static double *level;
void put(double x) { if (!level) level = malloc(sizeof x); *level = x; }
double get(void) { return *level; }
"""


@pytest.fixture(autouse=True)
def closed(monkeypatch):
    monkeypatch.setattr(plants.OpensOnce, "is_open", False)


@contextlib.contextmanager
def opened(env, restarts=0, **kwargs):
    """Yields a function that opens one more instance, and the notices so far."""
    settings, notices, meter = settings_of(env=env, env_kwargs=kwargs), [], Meter()
    instances = EnvFactory(settings, notices.append)

    def one_more():
        again = Restarts(instances.build, restarts, "env", lambda _: None)
        env = instances.watch(
            adapt(again.build(), settings, "env", None, again if restarts else None)
        )
        env.meter = meter
        return stack.enter_context(contextlib.closing(env))

    with contextlib.closing(instances), contextlib.ExitStack() as stack:
        yield one_more, notices


def step(envs, *amounts):
    """Returns how far each level has moved."""
    before = envs.current.observation[0][:, 0].copy()

    def start_over(rows, first):
        before[rows] = first.observation[0][:, 0]
        return np.float32(amounts)[rows, None] / 9

    envs.step(np.float32(amounts)[:, None] / 9, start_over)
    return (envs.current.observation[0][:, 0] - before).tolist()


def assert_independent(envs):
    envs.reset(range(envs.size))
    amounts = [0.25 * (1 + row) for row in range(envs.size)]
    for _ in range(4):
        assert step(envs, *amounts) == pytest.approx(amounts, abs=1e-5)
    assert envs.meter.steps == 4 * envs.size


@pytest.mark.parametrize(
    ("env", "kwargs", "reason"),
    [
        ("InClass", {}, "its reset changes InClass.common"),
        ("InModule", {}, "changes plants.STATE['level']"),
        ("InSingleton", {}, "changes env.plant.levels"),
        ("Pair", {}, "changes Pair.levels"),
        ("OpensOnce", {"when": "build"}, "RuntimeError: the model is open already"),
        ("OpensOnce", {"when": "reset"}, "RuntimeError: the model is open already"),
    ],
)
def test_each_level_follows_its_own_actions_alone(env, kwargs, reason):
    with opened(getattr(plants, env), **kwargs) as (one_more, notices):
        assert_independent(batch_envs([one_more(), one_more()]))
    assert len(notices) == 1 and reason in notices[0]


@pytest.mark.stand_in
def test_a_simulator_that_opens_only_once_in_a_process_trains_and_is_scored(train):
    given = BRIEF | {"envs_per_actor": 1, "eval_episodes": 1, "env_kwargs": {"when": "build"}}
    result = train(**given, agent="PPO", env=plants.OpensOnce)
    assert result.env_steps == BRIEF["total_steps"] and result.eval_return is not None


def test_a_library_with_a_static_variable_is_never_opened_twice_in_a_process(tmp_path):
    (tmp_path / "tank.c").write_text(ON_THE_HEAP)
    library = build("cc", tmp_path / "libtank.so", "-shared", "-fPIC", "tank.c")
    with opened(plants.InLibrary, library=str(library)) as (one_more, notices):
        envs = batch_envs([one_more(), one_more()])
        assert "libtank.so has static variables" in notices[0]
        assert_independent(envs)
    with opened(plants.InLibrary, library=str(library)) as (one_more, notices):  # a later run
        assert one_more() and "used its library libtank.so before" in notices[0]


def test_counters_and_logs_in_a_class_keep_the_envs_in_this_process():
    before = plants.Counted.steps
    with opened(plants.Counted) as (one_more, notices):
        (envs := batch_envs([one_more(), one_more()])).reset([0, 1])
        for _ in range(12):
            step(envs, 0.3, 0.7)
    assert not notices and plants.Counted.steps - before == 24


def test_a_whole_number_is_state_once_it_has_risen_and_fallen():
    env, detector = plants.InCells(), SharedStateDetector()
    detector.search([env])
    reasons = []
    for call in ("reset", "step", "step", "reset"):
        detector.before_call()
        env.reset() if call == "reset" else env.step([1])
        detector.after_call(call)
        reasons.append(detector.reason)
    assert reasons[:3] == [None] * 3 and "its reset changes InCells.cells" in reasons[3]


def test_evaluation_leaves_the_training_episode_as_it_was():
    rig = Rig(
        **BRIEF | {"envs_per_actor": 1, "rollout_length": 2}, agent="PPO", env=plants.InModule
    )
    with contextlib.closing(rig.actors[0]):
        rig.collect()
        level = plants.STATE["level"]
        (episode,) = rig.evaluate([5])
        assert plants.STATE["level"] == level != 0
    assert episode.length == 5 and episode.info["process"][2] != os.getpid()
    assert rig.actors[0].meter.steps == 2 + 5


def test_an_env_in_its_own_process_reports_durations_errors_and_its_death():
    with opened(plants.Moody, restarts=1) as (one_more, _):
        _, env = one_more(), one_more()
        (envs := batch_envs([env])).reset([0])
        envs.act_as_given([[3.0]])  # a scheduler's signal is for the run
        step(envs, 0)
        assert envs.duration.tolist() == [2.5]
        first = envs.info_of(0)["process"]
        envs.act_as_given([[1.0]])
        step(envs, 0)
        assert "OSError: diverged" in envs.crashed[0].crash and "plants.py" in envs.crashed[0].crash
        with pytest.raises(ProcessLookupError):
            os.kill(int(first), 0)
        envs.act_as_given([[2.0]])
        with pytest.raises(RunError, match="killed by signal 9"):
            step(envs, 0)


@pytest.mark.parametrize(
    ("env", "kwargs", "cure"),
    [
        (plants.copies_of, {"kind": "InClass"}, "Use an AsyncVectorEnv"),
        (lambda lock: plants.InClass(), {"lock": threading.Lock()}, "envs_per_actor to 1"),
    ],
)
def test_instances_that_cannot_be_kept_apart_are_refused_with_the_cure(env, kwargs, cure):
    with opened(env, **kwargs) as (one_more, _), pytest.raises(UsageError, match=cure):
        (envs := batch_envs([one_more()])).reset([0])
        envs.reset([1])
        step(envs, *[0.3] * envs.size)


def test_check_finds_a_level_that_is_kept_in_one_file_within_its_tenth_of_the_budget(
    tmp_path, capsys
):
    given = {"env": plants.InFile, "env_kwargs": {"file": str(tmp_path / "level")}}
    given |= {"agent": "PPO", "step_budget": 400, "output_dir": tmp_path}
    assert not check(None, given, [], None, 1.0, None)
    assert "share a file" in " ".join(capsys.readouterr().out.split())
    assert json.loads((tmp_path / "check.json").read_text())["simulator_steps"] <= 40
