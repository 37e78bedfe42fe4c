import numpy as np
import pytest

from exarl_lite import RunError, UsageError
from exarl_lite.envs.opening import open_env
from exarl_lite.envs.single import SerialEnvs
from tests import toy_envs
from tests.support import settings_of


def run(env, steps=5, max_steps=None):
    """Two envs, of which `env` builds the second."""
    good = open_env(settings_of(env=toy_envs.Toy), "env 0", max_steps)
    group = SerialEnvs([good, open_env(settings_of(env=env), "env 1", max_steps)])
    group.reset([0, 1])
    return [group.step(np.zeros((2, 1), np.int32), None) for _ in range(steps)]


@pytest.mark.parametrize(
    ("fault", "problem"),
    [("nan observation", "observation holds NaN or inf"), ("inf reward", "the reward is inf")],
)
def test_a_bad_number_is_traced_to_its_env_and_step(fault, problem):
    with pytest.raises(RunError, match=f"env 1, step 3 of episode 1: {problem}"):
        run(lambda: toy_envs.Faulty(fault))


def test_a_bad_number_in_an_episodes_last_observation_is_caught():
    with pytest.raises(RunError, match="env 1, step 5 of episode 1"):
        run(lambda: toy_envs.Faulty("nan observation", after=5))


def test_an_envs_own_exception_says_where_it_came_from():
    with pytest.raises(OSError, match="diverged") as caught:
        run(lambda: toy_envs.Faulty("raise"))
    assert caught.value.__notes__ == ["Raised by env 1, step 3 of episode 1."]


def test_an_observation_of_the_wrong_shape_is_not_broadcast():
    class Wide(toy_envs.Toy):
        def observe(self):
            return np.zeros(3)

    with pytest.raises(RunError, match=r"should have shape \(1,\), but has \(3,\)"):
        run(Wide)


def test_a_category_outside_its_space_is_refused():
    class Stray(toy_envs.AnySpaces):
        def observe(self):
            return 4  # the space holds 5, 6 and 7

    env = open_env(settings_of(env=lambda: Stray("discrete")), "env 0", None)
    with pytest.raises(RunError, match="outside its space: 4"):
        SerialEnvs([env]).reset([0])


@pytest.mark.parametrize(
    "methods",
    [
        {"reset": lambda self: np.zeros(1)},
        {"reset": lambda self, seed=None: np.zeros(1)},
        {"step": lambda self, action: (np.zeros(1), 0.0, False, {})},
    ],
)
def test_the_old_gym_interface_is_named_with_the_cure(methods):
    with pytest.raises(UsageError, match=r"old Gym interface.*terminated, truncated"):
        run(type("Old", (toy_envs.Toy,), methods))


@pytest.mark.parametrize(("max_steps", "terminated"), [(3, False), (5, True)])
def test_the_step_cap_truncates_unless_the_env_terminates_there(max_steps, terminated):
    endings = run(toy_envs.Toy, max_steps, max_steps)[-1]
    assert [(e.episode.terminated, e.episode.length) for e in endings] == [
        (terminated, max_steps)
    ] * 2
