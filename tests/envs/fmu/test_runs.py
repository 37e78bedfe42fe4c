"""An FMU in a run and in the commands around it."""

import contextlib
import json
import shutil

import gymnasium
import pytest

from driver.main import main
from exarl_lite import FMU, RunError, UsageError
from exarl_lite.envs.control.ranges import with_values
from exarl_lite.envs.loading import build_env, whole_env
from exarl_lite.envs.sharing.process import ProcessEnv, pickled_settings
from tests.compilers import build
from tests.envs.fmu.models import SEGFAULT, TANK, rewritten, with_reward
from tests.support import flags, rows, settings_of, summary_of

pytestmark = pytest.mark.stand_in
CODE = """
def reward(observation, action, next_observation):
    return next_observation[0]

def fill(observation):
    return [1]
"""


def settings_for(path, **given):
    kwargs = TANK | {"path": str(path)} | given.pop("env_kwargs", {})
    return {"agent": "SAC", "env": "exarl_lite:FMU", "env_kwargs": kwargs} | given


@contextlib.contextmanager
def opened(**given):
    settings = settings_of(**given)
    with contextlib.closing(whole_env(settings, lambda **x: build_env(settings, **x))) as env:
        yield env


@pytest.fixture
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_training_without_a_reward_is_refused_with_the_cure(train, tank_file):
    clipped = ["gymnasium.wrappers:ClipAction"]
    with pytest.raises(UsageError, match=r"tank.fmu has no reward.* Set reward_function"):
        train(**settings_for(tank_file, env_wrappers=clipped))


def test_a_wrapper_may_give_the_reward(tank_file, here):
    paying = {"wrapper": gymnasium.wrappers.TransformReward, "kwargs": {"func": lambda _: 3}}
    with opened(**settings_for(tank_file, env_wrappers=[paying])) as env:
        env.reset()
        assert env.step([0])[1] == 3


def test_the_reward_function_leaves_other_envs_alone():
    with opened(env="CartPole-v1", reward_function=lambda *_: 7) as env:
        env.reset()
        assert env.step(0)[1] == 1


def test_the_reward_function_reaches_an_env_in_a_worker_process(tank_file, here):
    settings = settings_of(**settings_for(tank_file, reward_function=lambda *_: 7))
    with contextlib.closing(ProcessEnv(pickled_settings(settings, {})[0])) as env:
        env.reset()
        assert env.step([0])[1] == 7


def test_a_run_without_an_env_cannot_build_one():
    with pytest.raises(UsageError, match=r"has no env.*--env"):
        build_env(settings_of().model_copy(update={"env": None}))


def test_a_parameter_given_as_an_argument_is_told_its_prefix(tank_file):
    settings = settings_of(**settings_for(tank_file))
    with pytest.raises(UsageError, match=r"only path, inputs.* write parameters\.tank\.area\.$"):
        build_env(settings, **with_values(settings.env_kwargs, {"tank.area": 2}))


def test_a_range_reaches_a_key_with_dots():
    kwargs = {"parameters": {"tank.area": 1, "pump": {"curve.a": 2}}}
    values = {"parameters.tank.area": 3, "parameters.pump.curve.a": 4, "parameters.new.b": 5}
    expected = {"tank.area": 3, "pump": {"curve.a": 4}, "new": {"b": 5}}
    assert with_values(kwargs, values) == {"parameters": expected}


@pytest.mark.parametrize("usual", [{}, {"tank.area": 1}])
def test_env_ranges_draw_a_parameter_and_keep_the_process(tank_file, here, usual):
    def plant(parameters=usual, **_):
        given = TANK | {"info": ["worker", "tank.area"]}
        return FMU(tank_file, **given, parameters=parameters)

    ranges = {"parameters.tank.area": [2, 4]}
    given = {"env_kwargs": {"parameters": usual}, "env_ranges": ranges}
    with opened(agent="SAC", env=plant, reward_function=lambda *_: 0, **given) as env:
        first, drawn = env.reset()[1], []
        for _ in range(3):
            drawn.append(env.reset(draw=True)[1])
            assert env.step([1])[0] == [1 / drawn[-1]["tank.area"]]
    areas = {x["tank.area"] for x in drawn}
    assert first["tank.area"] == 1 and len(areas) == 3 and 2 <= min(areas) < max(areas) <= 4
    assert {x["worker"] for x in drawn} == {first["worker"]}


def test_a_crash_costs_its_penalty_until_the_restarts_are_used_up(train, tank_file, tmp_path):
    failing = {"parameters": {"fault": SEGFAULT, "fault_time": 3}}
    given = settings_for(tank_file, env_kwargs=failing, reward_function=lambda *_: 1)
    with pytest.raises(RunError, match=r"The FMU .*tank.fmu was killed by signal 11"):
        train(**given, env_restarts=2, crash_penalty=-50, eval_episodes=0)
    episodes = rows(tmp_path / "EXP000" / "RUN000" / "episodes.csv")
    assert [float(x["return"]) for x in episodes[:2]] == [1 + 1 - 50] * 2


def test_a_run_finds_its_fmu_and_keeps_its_names_from_any_folder(
    tank_file, tmp_path, monkeypatch, capsys
):
    (case := tmp_path / "project" / "case").mkdir(parents=True)
    shutil.copy(tank_file, case)
    (case / "code.py").write_text(CODE)
    names = {"outputs": ["tank.level", "der(x)", "y[1]"], "info": ["gain"]}
    config = settings_for("tank.fmu", env_kwargs=names, reward_function="code.py:reward")
    config |= {"limits": {"der(x)": {"max": 0.5}, "y[1]": {"max": 1}, "gain": {"max": 25}}}
    config |= {"set_points": {"tank.level": "y[1]"}, "baseline": "code.py:fill"}
    config |= {"total_steps": 16, "eval_episodes": 1, "model_type": "MLP", "quiet": True}
    (case / "run.json").write_text(json.dumps(config))
    monkeypatch.chdir(case.parent)
    assert main(["--config", "case/run.json", "--output_dir", "results"]) == 0

    monkeypatch.chdir(tmp_path)
    case.parent.rename("moved")
    run = tmp_path / "moved" / "results" / "EXP000" / "RUN000"
    assert summary_of(run)["baseline_return"] == 1 + 2 + 3 + 4
    vary = ["--vary", "parameters.tank.area=2", "--episodes", "1"]
    assert main(["robustness", str(run), *vary]) == 0
    (report,) = json.loads((run / "robustness.json").read_text())
    assert report["baseline_return"] == (1 + 2 + 3 + 4) / 2
    assert report["baseline_violations"] == {"der(x)": 0, "y[1]": 0, "gain": 0}

    assert main(["export", str(run), "--format", "c", "--output", "c"]) == 0
    entries = "POLICY_READING_TANK_LEVEL + 10 * POLICY_READING_DER_X + 100 * POLICY_READING_Y_1"
    check = f'#include "c/policy.h"\nint main(void) {{ char a[{entries} == 210 ? 1 : -1]; '
    (tmp_path / "main.c").write_text(check + "return sizeof a + POLICY_OUTPUT_U; }\n")
    build("cc", tmp_path / "main", "main.c")

    assert "has changed" not in "".join(capsys.readouterr())
    rewritten(tank_file, tmp_path / "moved" / "case" / "tank.fmu")
    assert main(["resume", str(run), "--total_steps", "200"]) == 0
    assert "moved/case/tank.fmu has changed" in "".join(capsys.readouterr())


def test_a_path_from_the_start_folder_is_found_from_another(tank_file, tmp_path, monkeypatch):
    (start := tmp_path / "start").mkdir()
    with_reward(tank_file, start)
    monkeypatch.chdir(start)
    kwargs = json.dumps(TANK | {"path": "rewarded.fmu"})
    brief = ["--total_steps", "8", "--eval_episodes", "0", "--agent", "SAC", "--quiet", "true"]
    assert main(["--env", "exarl_lite:FMU", "--env_kwargs", kwargs, *brief]) == 0
    monkeypatch.chdir(tmp_path)
    assert main(["evaluate", "start/results/EXP000/RUN000", "--episodes", "1"]) == 0


def test_check_says_how_to_make_episodes_differ(tank_file, tmp_path, here):
    given = settings_for(with_reward(tank_file, tmp_path), agent="random")
    assert main(["check", *flags(**given, seconds=1)]) == 0
    (finding,) = json.loads((tmp_path / "results" / "check.json").read_text())["findings"]
    assert "The seed changes nothing" in str(finding) and "as [low, high]" in str(finding)
