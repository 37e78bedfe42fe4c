"""A controller in the wrong units is stopped early, and one that saturates is not."""

import numpy as np
import pytest

from driver.main import main
from exarl_lite import UsageError
from exarl_lite.agents.teaching.clipping import ClippingCheck
from tests.budget_envs import CountedBox, counted
from tests.support import BRIEF, flags, summary_of

WAVE = np.sin(np.arange(300.0))


def in_percent(observation):
    return 50 + 50 * observation[0]


def fault(actions, low=-1.0, high=1.0, *, ended=True):
    actions = np.reshape(actions, (len(actions), -1)).astype(float)
    check = ClippingCheck(*(np.full(actions.shape[1], x) for x in (low, high)))
    for action in actions:
        check.add(action)
    return check.fault(episode_ended=ended)


@pytest.mark.parametrize(
    ("actions", "bounds", "words"),
    [
        (50 + 50 * WAVE[:10], (-1, 1), "In 10 of its first 10 steps, its action"),
        (25 + WAVE[:10], (295, 302), "bounds, 295 to 302. It went from 24"),
        (57.3 * WAVE[:30], (-1, 1), "In 28 of its first 30"),
        (np.full(10, 40), (0, 1), "from 40 to 40"),
        (np.c_[WAVE, 300 + WAVE][:10], (-1, 1), "entry 1 of its action"),
        (2.5 + WAVE, (-1, 1), "In 300 of its first 300"),
    ],
    ids=["percent", "Celsius", "degrees", "constant", "one of two", "near, for long"],
)
def test_actions_that_are_nearly_always_clipped_are_a_fault(actions, bounds, words):
    assert words in fault(actions, *bounds)


@pytest.mark.parametrize(
    ("actions", "bounds", "ended"),
    [
        (3 * WAVE, (-1, 1), True),
        (40 * 0.5 ** np.arange(10), (-1, 1), True),
        (np.linspace(90, 20, 300), (0, 1), False),
        (1e9 * np.sign(WAVE), (-1, 1), True),
        (np.c_[(1 + WAVE) / 2, WAVE - 9], (0, 1), True),
        (np.full(300, 1.0000001), (-1, 1), True),
        (1e9 * WAVE, (-np.inf, np.inf), True),
    ],
    ids=["often", "at first", "a cold start", "bang-bang", "one is off", "rounding", "no bounds"],
)
def test_a_controller_may_saturate(actions, bounds, ended):
    assert fault(actions, *bounds, ended=ended) is None


@pytest.mark.parametrize("role", ["teacher", "baseline"])
@pytest.mark.stand_in
def test_a_run_is_stopped_in_the_controllers_first_episode(train, tmp_path, role):
    env = {"env": CountedBox, "env_kwargs": {"ledger": tmp_path, "shortest": 10, "longest": 10}}
    given = BRIEF | env | {"agent": "PPO", "envs_per_actor": 1, "rollout_length": 64}
    with pytest.raises(UsageError, match=f"The {role} seems to work in other units"):
        train(**given | {"total_steps": None, "step_budget": 3000, role: in_percent})
    assert counted(tmp_path) == 10


@pytest.mark.stand_in
def test_a_baseline_that_saturates_at_first_is_tried_for_a_few_steps(train, tmp_path):
    class Settles:
        def reset(self):
            self.action = 80

        def act(self, observation, reward):
            self.action /= 4
            return self.action

    env = {"env": CountedBox, "env_kwargs": {"ledger": tmp_path, "shortest": 50, "longest": 50}}
    given = BRIEF | env | {"agent": "PPO", "total_steps": 8, "n_steps": 50, "eval_episodes": 1}
    summary = summary_of(train(**given, baseline=Settles).run_dir)
    assert summary["baseline_return"] == pytest.approx(3 + 1.25 / 3)
    # Training, the trial, and an episode each to choose, to score and to compare.
    assert summary["simulator_steps"] == counted(tmp_path) == 8 + 8 + 3 * 50


@pytest.mark.parametrize(("role", "steps"), [("controller", 10), ("baseline", 20)])
def test_so_is_evaluate(tmp_path, capsys, role, steps):
    kwargs = {"ledger": str(tmp_path), "shortest": 10, "longest": 10}
    players = {"controller": "numpy:squeeze", role: f"{__name__}:in_percent"}
    words = flags(env="tests.budget_envs:CountedBox", env_kwargs=kwargs, **players)
    assert main(["evaluate", *words]) == 2 and counted(tmp_path) == steps
    said = capsys.readouterr()
    assert "other units" in said.err and "paired" not in said.out
