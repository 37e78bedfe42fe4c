"""Whether a log shows what its actions do."""

import itertools

import numpy as np
import pytest
from gymnasium.spaces import Box

from exarl_lite.agents.offline.excitation import excitation_of, shortcomings
from exarl_lite.agents.teaching.recorded import Recorded
from exarl_lite.envs.description import EnvDescription
from exarl_lite.envs.names import Names
from exarl_lite.envs.spaces import action_spec

STEPS = 3000


def judged(control, *, gains=(1.0,), stored=lambda x: x, noise=0.05, steps=STEPS):
    """One long log of a lag with a dead time, under `control(t, error, rng, memory)`."""
    rng, error, memory = np.random.default_rng(0), 0.0, {}
    readings, actions = [], [np.zeros(len(gains))]
    for t in range(steps):
        readings.append(error)
        actions.append(np.clip(np.atleast_1d(control(t, error, rng, memory)), -1, 1))
        error = 0.9 * error + 0.3 * np.dot(gains, actions[-2]) + noise * rng.normal()
    seen = stored(np.array(readings))[:, None]
    ended, nothing = np.arange(steps) == steps - 1, np.zeros(steps)
    recorded = Recorded(
        [seen], np.float32(actions[1:]), nothing, nothing, ended, ended, [seen[-1:]]
    )
    spec, names = action_spec(Box(-1, 1, (len(gains),)), None), ("FV1", "FV2")[: len(gains)]
    return excitation_of(
        recorded, EnvDescription((None,), spec, {}, False, None, 1, Names((), names))
    )


def p(t, error, rng, memory):
    return -error


def pi(t, error, rng, memory):
    memory["sum"] = memory.get("sum", 0) + error
    return -error - 0.2 * memory["sum"]


def with_output_limits(t, error, rng, memory):
    return np.clip(-2 * error, -0.15, 0.1)


def with_rate_limit(t, error, rng, memory):
    memory["u"] = memory.get("u", 0) + np.clip(-error - memory.get("u", 0), -0.08, 0.08)
    return memory["u"]


def with_override(t, error, rng, memory):
    change, memory["error"] = error - memory.get("error", 0), error
    return min(-error, 0.05 - 2 * change)


def scheduled(t, error, rng, memory):
    return -error * (0.5 + 6 * abs(error))


def held(t, error, rng, memory):
    return 0.3


@pytest.mark.parametrize(
    "control", [p, pi, with_output_limits, with_rate_limit, with_override, scheduled, held]
)
def test_a_loop_that_is_left_alone_shows_nothing_and_with_a_dither_it_does(control):
    (alone,) = judged(control)
    (dithered,) = judged(lambda *given: control(*given) + 0.1 * given[2].normal())
    assert not alone.is_enough and dithered.is_enough
    assert dithered.size == pytest.approx(0.05, rel=0.25)


def rounded(values):
    return values.round(1)


def held_in_a_deadband(values):
    return np.array([*itertools.accumulate(values, lambda x, y: x if abs(x - y) < 0.05 else y)])


def interpolated(values):
    (kept,) = np.diff(held_in_a_deadband(values), prepend=9).nonzero()
    return np.interp(range(len(values)), kept, values[kept])


@pytest.mark.parametrize("stored", [rounded, held_in_a_deadband, interpolated])
def test_what_a_historian_loses_of_the_readings_does_not_pass_for_a_dither(stored):
    """The controller saw the exact ones, so its answers to the rest look like moves of its own."""
    assert not judged(p, stored=stored)[0].is_enough
    assert judged(lambda t, e, rng, _: 0.2 * rng.normal() - e, stored=stored)[0].is_enough


def test_readings_that_are_logged_a_row_late_do_not_pass_for_a_dither():
    found = judged(lambda t, e, *_: -e / 2, stored=lambda x: np.roll(x, 1))
    assert "logged late" in next(shortcomings(found))


@pytest.mark.parametrize("levels", [(-1, 1), (-0.1, 0.1), (-0.2, 0, 0.2)])
def test_a_step_test_with_the_loop_open_counts(levels):
    def steps(t, error, rng, memory):
        return memory.setdefault(t // 10, rng.choice(levels))

    assert judged(steps)[0].is_enough


def test_a_short_test_is_found_within_a_long_log():
    def control(t, error, rng, memory):
        return -error + 0.1 * rng.normal() * (20_000 <= t < 20_640)

    (found,) = judged(control, steps=30_000)
    assert found.is_enough and found.steps == pytest.approx(640, abs=130)


def test_a_dither_that_is_lost_in_the_noise_is_not_enough_and_a_larger_one_is_asked_for():
    found = judged(lambda t, e, rng, _: 0.1 * rng.normal() - e, gains=(0.005,))
    cause, test = shortcomings(found)
    assert "do not show in any reading" in cause and "about 10% of the range" in test


def test_each_action_needs_a_dither_of_its_own():
    def only_the_first(t, error, rng, memory):
        return 0.1 * rng.normal() - error, -error / 2

    def the_same_on_both(t, error, rng, memory):
        return np.full(2, 0.1 * rng.normal() - error / 2)

    cause, test = shortcomings(judged(only_the_first, gains=(1, 1)))
    assert "what FV2 does" in cause and "dither to FV2:" in test
    assert not any(x.is_enough for x in judged(the_same_on_both, gains=(1, 1)))
    found = judged(lambda t, e, rng, _: 0.1 * rng.normal(size=2) - e / 2, gains=(1, 1))
    assert not list(shortcomings(found))
