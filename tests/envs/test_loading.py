import functools

import pytest

from exarl_lite import UsageError
from exarl_lite.envs.loading import make_env
from tests import toy_envs
from tests.support import TOYS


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
    ],
    ids=range(8),
)
def test_an_env_that_cannot_be_built_is_a_usage_error(env, kwargs, message):
    with pytest.raises(UsageError, match=message):
        make_env(env, kwargs)
