"""What the arguments of an FMU do, and what a wrong one is told."""

import sys

import gymnasium
import pytest

from exarl_lite import UsageError
from tests.envs.fmu.models import TERMINATE, for_model_exchange, rewritten, with_reward


@pytest.mark.parametrize(("step", "duration", "steps"), [(0.3, 2.1, 7), (0.3, 1, 4)])
def test_duration_truncates_an_episode_whose_reward_is_zero(tank, step, duration, steps):
    env = tank(step=step, duration=duration, info=["der(x)"], parameters={"tank.area": 2})
    env.reset()
    results = [env.step([1]) for _ in range(steps)]
    assert [x[1:4] for x in results] == [(0, False, False)] * (steps - 1) + [(0, False, True)]
    assert results[-1][0] == pytest.approx([steps * step / 2])
    assert results[-1][4] == {"der(x)": 0.5}
    with pytest.raises(gymnasium.error.ResetNeeded):
        env.step([1])


@pytest.mark.parametrize("exchange", [False, True])
def test_a_model_that_asks_to_stop_terminates_its_episode(tank, tank_file, tmp_path, exchange):
    path = for_model_exchange(tank_file, tmp_path) if exchange else tank_file
    env = tank(path, parameters={"fault": TERMINATE, "fault_time": 1.5}, duration=2)
    for _ in range(2):
        env.reset()
        assert [env.step([1])[2:4] for _ in range(2)] == [(False, False), (True, False)]


def test_the_reward_is_the_functions_or_else_the_models_own(tank, tank_file, tmp_path):
    def reward(observation, action, next_observation):
        return 100 * observation + 10 * action + next_observation

    path = with_reward(tank_file, tmp_path)
    for given, expected in ((None, [10, 15]), (reward, [0 + 10 + 1, 100 + 5 + 1.5])):
        (env := tank(path, reward_function=given)).reset()[0][:] = 99
        assert [env.step([u])[1] for u in (1, 0.5)] == expected


def test_a_range_in_parameters_is_drawn_from_the_episodes_seed(tank):
    ranges = {"tank.level": [2, 3], "target": [5, 6], "fault": [0, 1], "fault_time": 99}
    env = tank(parameters=ranges, outputs=["tank.level", "target", "fault"])
    starts = [tuple(env.reset(seed=seed)[0]) for seed in (*range(8), 0)]
    levels, targets, whole = zip(*starts, strict=True)
    assert starts[0] == starts[-1] and len(set(levels)) == 8 and set(whole) == {0, 1}
    assert 2 <= min(levels) < max(levels) <= 3 and 5 <= min(targets) < max(targets) <= 6
    observation, info = env.reset()
    assert observation[0] not in levels and info["tank.level"] == observation[0]
    pinned = tank(parameters=ranges | {"tank.level": 0}, outputs=["target"])
    assert pinned.reset(seed=3)[0] == targets[3]


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (
            {"outputs": ["tank.levl"]},
            r"no such variable. Did you mean 'tank.level'\?.*y\[1\], gain",
        ),
        ({"outputs": ["u"]}, r"an input of the FMU tank.fmu. It can name tank.level, y\[1\]"),
        ({"outputs": ["gain", "gain"]}, "names gain twice"),
        ({"outputs": []}, "at least one"),
        ({"inputs": {"gain": [0, 1]}}, r"an output of the FMU.* It can name u, target\.$"),
        ({"inputs": {"U": [0, 1]}}, "Did you mean 'u'"),
        ({"inputs": {"u": [1, 0]}}, "low below high"),
        ({"inputs": {"u": [0, None]}}, "two finite numbers"),
        ({"inputs": ["u"]}, "each input with its range"),
        ({"info": ["levels"]}, "info names 'levels'"),
        ({"parameters": {"tank": {"are": 1}}}, "Did you mean 'tank.area'"),
        ({"parameters": {"der(x)": 1}}, "a local variable.* It can name tank.area, fault_time"),
        ({"parameters": {"fault": 0.4}}, "Integer. The nearest is 0"),
        ({"parameters": {"tank.area": "2"}}, "not a finite number"),
        ({"parameters": {"tank.area": [1, 2, 3]}}, r"one value, or \[low, high\]"),
        ({"step": 0}, "step must be a number above 0"),
        ({"duration": 0.5}, "duration, 0.5"),
        ({"reward_function": lambda observation: 0}, "reward_function: cannot call"),
        ({"path": "absent.fmu"}, "absent.fmu does not exist"),
    ],
)
def test_a_wrong_argument_is_explained(tank, given, message):
    with pytest.raises(UsageError, match=message):
        tank(**given)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"outputs": ["y[0]"]}, r"go from y\[1\] to y\[3\]"),
        ({"outputs": ["y[3]"], "parameters": {"r": 2}}, r"go from y\[1\] to y\[2\]"),
        ({"parameters": {"A": [1, 2]}}, "2 values, but it has 9 entries"),
        ({"parameters": {"n": [1, 2]}}, "cannot be drawn"),
        ({"parameters": {"n": 2, "A[1,1]": 0}}, "Give all of A"),
    ],
)
def test_a_wrong_array_is_explained(tank, reference_fmus, given, message):
    with pytest.raises(UsageError, match=message):
        tank(reference_fmus / "StateSpace-fmi3.fmu", **{"outputs": ["y"]} | given)


def test_a_file_that_cannot_be_run_is_explained(tank, tank_file, tmp_path):
    def refused(message):
        with pytest.raises(UsageError, match=message):
            tank(bad)

    import fmpy

    whole, bad = rewritten(tank_file, tmp_path / "whole.fmu").read_bytes(), tmp_path / "bad.fmu"
    bad.write_bytes(whole[: len(whole) // 2])
    refused("bad.fmu is damaged")
    bad.write_bytes(whole.replace(b"\x7fELF", b"\x7fELK"))
    refused("bad.fmu is damaged.*CRC")
    rewritten(tank_file, bad, name=lambda file: f"tank/{file}")
    refused("no modelDescription.xml at its top")
    rewritten(tank_file, bad, name=lambda file: file.replace(fmpy.platform, "win64"))
    refused(f"no binary for this platform, which would be binaries/{fmpy.platform}/tank.*for win64")
    first = '<fmiModelDescription fmiVersion="1.0" numberOfContinuousStates="0"><ModelVariables/>'
    rewritten(tank_file, bad, lambda _: first + "</fmiModelDescription>")
    refused("follows FMI 1")
    assert not (tmp_path / "logs").exists()


def test_without_fmpy_the_message_names_the_extra(tank, monkeypatch):
    monkeypatch.setitem(sys.modules, "fmpy", None)
    with pytest.raises(UsageError, match=r"needs FMPy.*pip install ..\[fmu\]"):
        tank()
