"""What a batch of envs tells of a step beside its endings: durations, crashes, and lost calls."""

import functools

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import SyncVectorEnv

from exarl_lite import RunError
from exarl_lite.envs.meter import Meter, OutOfSteps
from exarl_lite.envs.opening import adapt, batch_envs
from exarl_lite.envs.restarts import Restarts
from tests.envs.many_envs import Shifts
from tests.support import settings_of

MODES = ["NextStep", "SameStep", "Disabled"]


class Timed(gymnasium.Env):
    """It shows its step and pays 1. Step t lasts `durations[t - 1]`, where ... reports nothing."""

    observation_space = spaces.Box(0, 99, (1,), np.float32)
    action_space = spaces.Discrete(3)

    def __init__(self, durations=(...,) * 9, bad_step=None, bad_reset=None):
        self.durations, self.bad_step, self.bad_reset = durations, bad_step, bad_reset
        self.resets = 0

    def reset(self, *, seed=None, options=None):
        self.t, self.resets = 0, self.resets + 1
        if self.resets == self.bad_reset:
            raise FloatingPointError("no initial state")
        return np.float32([0]), {"step_duration": 77.0}

    def step(self, action):
        self.t += 1
        if self.t == self.bad_step:
            raise FloatingPointError("diverged")
        duration = self.durations[self.t - 1]
        info = {"t": self.t} | ({} if duration is ... else {"step_duration": duration})
        return np.float32([self.t]), 1.0, self.t == len(self.durations), False, info


def timed(*args, **kwargs):
    return functools.partial(Timed, *args, **kwargs)


def vector(makers, mode="NextStep"):
    return lambda: SyncVectorEnv(makers, autoreset_mode=mode)


def started(*makers, restarts=0, penalty=None, **given):
    settings, meter, guards = settings_of(**given), Meter(), []
    for make in makers:
        allowance = Restarts(make, restarts, "env", lambda _: None, penalty=penalty)
        guards.append(adapt(make(), settings, "env", None, allowance if restarts else None))
        guards[-1].meter = meter
    envs = batch_envs(guards)
    envs.reset(list(range(envs.size)))
    return envs


def step(envs):
    def start_over(rows, first_steps):
        return np.ones((rows.stop - rows.start, 1), np.int32)

    return envs.step(np.full((len(envs.current.episode_start), 1), 2, np.int32), start_over)


def durations(envs, steps):
    found = []
    for _ in range(steps):
        step(envs)
        found.append(None if envs.duration is None else envs.duration.tolist())
    return found


def in_each_form(makers, form):
    return makers if form == "single" else [vector(makers, form)]


@pytest.mark.parametrize("form", ["single", *MODES])
def test_each_row_has_the_duration_that_its_step_reported(form):
    makers = [timed([0.0, ..., 10.0]), timed([..., ..., 0.5, 3.0])]
    envs = started(*in_each_form(makers, form))
    assert durations(envs, 3) == [[0, 1], None, [10, 0.5]]


@pytest.mark.parametrize("form", ["single", *MODES])
def test_a_held_actions_duration_is_the_sum_of_its_steps_over_the_repeat(form):
    makers = [timed([3, ..., ..., ..., 5]), timed([...] * 6)]
    envs = started(*in_each_form(makers, form), action_repeat=2)
    assert durations(envs, 3) == [[2, 1], None, [2.5, 1]]


def test_an_agent_without_a_duration_has_that_of_the_others():
    class Slow(Shifts):
        def step(self, actions):
            *answer, infos = super().step(actions)
            infos |= {1: {"a": {"step_duration": 4}}, 2: {"step_duration": 3}}.get(self.t, {})
            return *answer, infos

    assert durations(started(Slow), 3) == [[4, 4, 1], [3, 3, 1], None]  # c comes after step 2


@pytest.mark.parametrize("form", ["single", "SameStep"])
@pytest.mark.parametrize("value", [-1, np.nan, np.inf, "2", None, True, [1, 2]])
def test_a_duration_that_is_no_length_of_time_is_refused(form, value):
    envs = started(*in_each_form([timed([value, 1])], form))
    with pytest.raises(RunError, match=r"step 1 .*info\['step_duration'\] is .* 0 or more"):
        step(envs)


@pytest.mark.parametrize("form", ["single", "NextStep"])
@pytest.mark.parametrize("restarts", [0, 1])
def test_an_episode_that_a_crash_cuts_off_is_reported(form, restarts):
    envs = started(*in_each_form([timed(bad_step=3)], form), restarts=restarts)
    assert step(envs) + step(envs) == [] and envs.crashed == []
    if restarts:
        assert step(envs) == []
    else:
        with pytest.raises(FloatingPointError):
            step(envs)
    (episode,) = envs.crashed
    assert episode[:3] == (2.0, 2, False) and "diverged" in episode.crash
    assert episode.info == {"t": [3, 2, 2, 1, 2]}


@pytest.mark.parametrize("form", ["single", "NextStep"])
def test_a_crash_with_a_penalty_is_reported_only_as_an_ending(form):
    envs = started(*in_each_form([timed(bad_step=1)], form), restarts=1, penalty=-5.0)
    assert [ending.episode[:3] for ending in step(envs)] == [(-5, 1, True)]
    with pytest.raises(FloatingPointError):
        step(envs)
    assert [episode[:3] for episode in envs.crashed] == [(0, 0, False)]


@pytest.mark.parametrize("many", [False, True])
@pytest.mark.parametrize("error", [FloatingPointError, OutOfSteps])
def test_the_steps_before_the_env_that_fails_are_kept(many, error):
    makers = [timed([1, 7]), timed(), timed(bad_step=2), timed()]
    envs = started(*([vector([x], "SameStep") for x in makers] if many else makers))
    step(envs)
    assert envs.unfinished_step() is None
    envs.meter.allow(2 if error is OutOfSteps else None)
    with pytest.raises(error):
        step(envs)
    stepped, steps, (ending,) = envs.unfinished_step()
    assert stepped.tolist() == [True, True, False, False] and envs.duration.tolist() == [7, 1, 1, 1]
    assert steps.observation[0][:, 0].tolist() == [0, 2, 1, 1]
    assert steps.episode_start.tolist() == [True, False, False, False]
    assert ending.row == 0 and ending.episode[:3] == (2, 2, True)
    assert len(envs.crashed) == (error is FloatingPointError)


@pytest.mark.parametrize("form", ["single", "NextStep", "Disabled"])
def test_a_finished_episode_is_kept_when_the_reset_after_it_fails(form):
    envs = started(*in_each_form([timed([...], bad_reset=2)], form))
    with pytest.raises(FloatingPointError, match="no initial state"):
        step(envs)
    stepped, steps, (ending,) = envs.unfinished_step()
    assert stepped.all() and steps.episode_start.all() and steps.previous_action.item() == 2
    assert ending.episode[:4] == (1, 1, True, None) and envs.crashed == []


@pytest.mark.parametrize("many", [False, True])
def test_the_rows_that_have_stepped_can_be_asked_for_in_the_middle_of_a_step(many):
    envs, seen = started(*[vector([timed()]) if many else timed()] * 3), []
    for env in envs._envs:
        env.before_step = lambda: seen.append(envs.unfinished_step())
    step(envs)
    assert [x and x.stepped.sum() for x in seen] == [None, 1, 2] and envs.unfinished_step() is None


def test_a_copys_finished_episode_survives_a_crash_later_in_the_hold():
    envs = started(vector([timed([...]), timed(bad_step=2)]), restarts=1, action_repeat=2)
    finished, cut_off = (ending.episode for ending in step(envs))
    assert finished[:4] == (1, 1, True, None)
    assert cut_off[:3] == (1, 1, False) and "diverged" in cut_off.crash
    assert envs.current.episode_start.all() and envs.playing.all()
