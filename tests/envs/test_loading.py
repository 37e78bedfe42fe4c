import functools
import sys

import gymnasium
import pytest

from exarl_lite import UsageError, references
from exarl_lite.envs.loading import build_env, wrap_env
from tests import toy_envs
from tests.support import TOYS, settings_of


def make_env(env, kwargs, wrappers=(), **others):
    settings = settings_of(env=env, env_kwargs=kwargs, env_wrappers=wrappers, **others)
    return wrap_env(build_env(settings), settings)


@pytest.mark.parametrize(
    "env",
    [
        "ToyRecall-v0",
        "tests.toy_envs:ToyRecall-v0",
        "tests.toy_envs:Recall",
        f"{TOYS}:Recall",
        f"{TOYS}:ToyRecall-v0",
        toy_envs.Recall,
        functools.partial(toy_envs.Recall),
    ],
    ids=range(7),
)
def test_every_form_of_env_builds_it(env):
    assert type(make_env(env, {}).unwrapped).__name__ == "Recall"


def test_keyword_arguments_and_wrappers_reach_the_env():
    wrapper = {"wrapper": "gymnasium.wrappers:FrameStackObservation", "kwargs": {"stack_size": 5}}
    env = make_env("Pendulum-v1", {"g": 1.5, "max_episode_steps": 7}, [wrapper])
    assert (env.unwrapped.g, env.observation_space.shape) == (1.5, (5, 3))
    assert env.spec.max_episode_steps == 7


@pytest.mark.parametrize(
    ("env", "kwargs", "message"),
    [
        ("CartPol-v1", {}, "CartPole"),
        ("no_such_package:Env-v0", {}, "'no_such_package'.*install"),
        ("nowhere.py:Env", {}, r"nowhere\.py, which does not exist"),
        (f"{TOYS}:Nope", {}, "has no 'Nope'"),
        ("builtins:object", {}, "without observation_space"),
        ("__main__:<lambda>", {}, "no importable name"),
        ("CartPole-v1", {"gravity": 1}, "env_kwargs.*gravity"),
        (toy_envs.Ones, {"lenght": 1}, "env_kwargs.*lenght"),
        ("ALE/Nothing-v5", {}, "pip install ale-py"),
        (lambda: __import__("mujoco"), {}, r"not installed.*\(pip install mujoco\)"),
        ("Hopper-v5", {}, "not installed.*mujoco"),
    ],
    ids=range(11),
)
def test_an_env_that_cannot_be_built_is_a_usage_error(env, kwargs, message, monkeypatch):
    monkeypatch.setitem(sys.modules, "mujoco", None)  # which the benchmarks may have installed
    with pytest.raises(UsageError, match=message):
        make_env(env, kwargs)


def test_a_module_on_a_given_path_can_register_the_env(tmp_path):
    (tmp_path / "my_sims").mkdir()
    (tmp_path / "my_sims" / "__init__.py").write_text(
        "import gymnasium\n"
        "gymnasium.register('MySim-v0', 'tests.toy_envs:Ones', kwargs={'length': 3})"
    )
    assert (
        make_env("MySim-v0", {}, load_env_module="my_sims", load_env_path=tmp_path).unwrapped.length
        == 3
    )
    with pytest.raises(UsageError, match="load_env_path is 'nowhere', which is not a folder"):
        make_env("MySim-v0", {}, load_env_path="nowhere")


@pytest.mark.filterwarnings("error")
def test_exarls_cartpole_has_200_steps():
    assert make_env("ExaCartPoleStatic-v0", {}).spec.max_episode_steps == 200


def test_a_communicator_reaches_a_registered_env_without_being_copied():
    class Comm:
        def __deepcopy__(self, _):
            raise TypeError

    gymnasium.register("ToyWithComm-v0", lambda comm: toy_envs.Ones(comm), max_episode_steps=9)
    env = build_env(settings_of(env="ToyWithComm-v0"), comm=(comm := Comm()))
    assert env.unwrapped.length is comm and env.spec.max_episode_steps == 9
    with pytest.raises(UsageError, match=r"process_per_env.*comm="):
        build_env(settings_of(env="CartPole-v1"), comm=comm)


WITH_WORKERS = """
import multiprocessing
from gymnasium.envs.classic_control import CartPoleEnv
from .physics import gravity

def make(method):
    env = CartPoleEnv()
    with multiprocessing.get_context(method).Pool(1) as pool:
        env.gravity = pool.apply_async(doubled).get(60)
    return env

def doubled():
    return 2 * gravity()
"""


@pytest.mark.parametrize("method", ["spawn", "forkserver"])
def test_workers_that_a_file_starts_can_import_it(tmp_path, method):
    (folder := tmp_path / "my sims" / "plant").mkdir(parents=True)
    for script in (folder / "__init__.py", folder.with_suffix(".py")):
        script.write_text("raise SystemExit('only a named file and its imports may run')")
    (folder / "physics.py").write_text("def gravity():\n    return 1.5\n")
    (folder / "env-2.py").write_text(WITH_WORKERS)
    with references.temporary_imports():
        env = build_env(settings_of(env=f"{folder}/env-2.py:make", env_kwargs={"method": method}))
    assert env.gravity == 3
