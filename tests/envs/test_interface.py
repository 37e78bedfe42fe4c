"""Envs as people write them."""

import sys
from types import SimpleNamespace

import gymnasium
import numpy as np
import pytest

from driver.main import main
from exarl_lite import RunError, UsageError, references
from exarl_lite.envs.opening import open_env
from exarl_lite.workflows.mpi.shared_env import SharedEnv
from tests import toy_envs
from tests.support import flags, rows, settings_of

RANDOM = {"agent": "random", "total_steps": 128}


def opened(env, **given):
    guarded = open_env(settings_of(env=env, **given), "env 0", None)
    guarded.reset(0)
    return guarded


def ending_with(terminated, truncated):
    class Flags(toy_envs.Toy):
        def step(self, action):
            return self.observe(), 0.0, terminated, truncated, {}

    return opened(Flags).step(0)


@pytest.mark.parametrize(
    "form",
    [lambda x: [x], lambda x: (x,), lambda x: np.array([[x]]), float, lambda x: {"__all__": x}],
)
@pytest.mark.parametrize("flag", [False, True])
def test_a_flag_in_a_container_is_read_rightly(form, flag):
    assert ending_with(form(flag), False).terminated is flag
    assert ending_with(False, form(flag)).truncated is flag


@pytest.mark.parametrize(
    "value", [{"cost": 1}, [False, False], "False", 0.37, -1.0, np.nan, print], ids=str
)
def test_what_is_no_flag_is_refused_with_its_env_and_step(value):
    with pytest.raises(RunError, match="env 0, step 1 of episode 1: truncated should be True or"):
        ending_with(False, value)


def test_each_instance_gets_containers_of_its_own(train):
    seen = []

    def make(config, start):
        seen.append((config["plant"].pop("length"), start.sum()))
        start += 1
        return toy_envs.Toy()

    kwargs = {"config": {"plant": type("Config", (dict,), {})(length=3)}, "start": np.zeros(2)}
    wrapper = {"wrapper": lambda env, names: names.pop() and env, "kwargs": {"names": ["a"]}}
    run_dir = train(**RANDOM, env=make, env_kwargs=kwargs, env_wrappers=[wrapper]).run_dir
    assert seen == [(3, 0)] * 4 and '"length": 3' in (run_dir / "config.json").read_text()


class MaskMethod(toy_envs.Toy):
    action_space = gymnasium.spaces.Discrete(4)

    def action_masks(self):
        assert self.t < self.length
        return np.arange(4) == self.t % 4

    def reward(self, action):
        return float(self.action_masks()[action])


@pytest.mark.parametrize("wrappers", [[], ["gymnasium.wrappers:RecordEpisodeStatistics"]])
def test_an_action_masks_method_is_used(train, wrappers):
    run_dir = train(**RANDOM, env=MaskMethod, env_wrappers=wrappers).run_dir
    assert {row["return"] for row in rows(run_dir / "episodes.csv")} == {"5.0"}


@pytest.mark.parametrize("name", ["NormalizeObservation", "NormalizeReward"])
@pytest.mark.slow
def test_a_wrapper_with_running_statistics_gets_a_notice(train, tmp_path, capsys, name):
    given = {
        "agent": "random",
        "env": "tests.toy_envs:Toy",
        "env_wrappers": f"gymnasium.wrappers:{name}",
    }
    train(**given, total_steps=1)
    assert capsys.readouterr().err.count(f"wrapped in {name}") == 1
    main(["check", *flags(**given, output_dir=tmp_path, seconds=1)])
    assert f"wrapped in {name}" in " ".join(capsys.readouterr().out.split())


def files(folder, **texts):
    for name, text in texts.items():
        path = folder / (name.replace("__", "/") + ".py")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)


@pytest.fixture
def load(tmp_path):
    with references.temporary_imports():
        yield lambda file: references.load(f"{tmp_path / file}:X", "env")


def test_a_file_may_import_its_neighbours_relatively(tmp_path, load):
    folder = tmp_path / "my sims v1.2"
    files(folder, common="A = 1", plant__driver="B = 2")
    files(folder, plant__env="from ..common import A\nfrom .driver import B\nX = A + B")
    assert load("my sims v1.2/plant/env.py") == 3


def test_a_neighbour_that_another_module_hides_is_named_with_the_cure(tmp_path, load):
    files(
        tmp_path,
        a__env="from params import X",
        a__params="X = 1",
        a__other="import driver",
        a__driver="",
    )
    files(tmp_path, b__env="def X():\n    import params", b__params="X = 2")
    assert load("a/env.py") == 1
    with pytest.raises(
        UsageError, match=r"imports params, which is .*a/params.py.*from \. import params"
    ):
        load("b/env.py")
    with pytest.raises(UsageError, match=r"from \. import driver"):
        load("a/other.py")


def test_a_hidden_neighbour_is_found_behind_a_relative_import_too(tmp_path, load):
    files(tmp_path, a__env="from params import X", a__params="X = 1", b__params="X = 2")
    files(tmp_path, b__env="from . import physics", b__physics="import params")
    assert load("a/env.py") == 1
    with pytest.raises(UsageError, match="imports params"):
        load("b/env.py")


def test_a_neighbour_that_a_library_hides_gets_a_notice(tmp_path, load, capsys):
    files(tmp_path, env="import signal\nX = 1", signal="")
    assert load("env.py") == 1 and "from . import signal" in capsys.readouterr().err


def test_each_run_of_a_process_reads_its_own_files_anew(train, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", [*sys.path, str(tmp_path / "b")])  # as a script's folder is
    env = "from params import LENGTH\nfrom tests.toy_envs import Ones\nmake = lambda: Ones(LENGTH)"
    for folder, length in (("a", 2), ("b", 3), ("b", 10)):
        files(tmp_path / folder, env=env, params=f"LENGTH = {length}")
        assert train(**RANDOM, env=f"{tmp_path / folder}/env.py:make").eval_return == length
    assert "params" not in sys.modules


class NoEnv:
    observation_space, action_space = toy_envs.Toy.observation_space, toy_envs.Toy.action_space


class OldReset(toy_envs.Toy):
    def reset(self):
        return self.observe()


class OldStep(toy_envs.Toy):
    def step(self, action):
        return self.observe(), 0.0, False, {}


@pytest.mark.parametrize("kind", [NoEnv, OldReset, OldStep])
def test_an_old_env_behind_a_registered_id_gets_the_usual_message(monkeypatch, kind):
    spec = gymnasium.envs.registration.EnvSpec("Old-v0", kind, max_episode_steps=9)
    monkeypatch.setitem(gymnasium.registry, spec.id, spec)
    with pytest.raises(UsageError, match="as in the old Gym interface"):
        opened("Old-v0").step(0)


def test_an_id_without_a_version_is_found_after_its_module():
    assert opened("gymnasium:CartPole").env.spec.id == "CartPole-v1"


def test_a_wrapper_sees_a_shared_env_as_it_sees_any_other():
    def wrapped():
        part = gymnasium.wrappers.TimeLimit(toy_envs.Ones(7), 99)
        ranks = SimpleNamespace(call=lambda method, _, given: getattr(part, method)(**given))
        wrapper = gymnasium.Wrapper(SharedEnv(ranks, 0, part))
        wrapper.reset(seed=3)
        return wrapper

    assert wrapped().np_random.random() == wrapped().np_random.random()
    assert wrapped().get_wrapper_attr("length") == 7 and not wrapped().has_wrapper_attr("width")
