"""Where rewards are costs, an agent that gains by tripping its plant is told."""

import json

import numpy as np
import pytest

from driver.main import main
from exarl_lite.envs.batched import Episode
from exarl_lite.workflows.coordination.early_ends import EarlyEndDetector, from_rewards
from tests.support import BRIEF, flags
from tests.toy_envs import Toy


class Motor(Toy):
    """A step costs 0.5, and a trip 5: as much as going on at a gamma of 0.9."""

    def observe(self):
        return self.np_random.uniform(-1, 1, 1).astype(np.float32)

    def step(self, action):
        trips = bool(self.np_random.random() < 0.3)
        return self.observe(), -5.0 if trips else -0.5, trips, False, {}


def test_check_gives_both_costs_and_two_cures(tmp_path, monkeypatch):
    monkeypatch.setattr("exarl_lite.tools.check.timing._SECONDS_OF_ROUNDS", 0.02)
    monkeypatch.setattr("exarl_lite.tools.check.timing._SECONDS_OF_ACTING", 0.01)
    given = {"agent": "random", "env": "tests.tools.test_early_ends:Motor", "step_budget": 3000}
    assert main(["check", *flags(**given, output_dir=tmp_path)]) == 0
    (finding,) = json.loads((tmp_path / "check.json").read_text())["findings"]
    assert finding["name"] == "early_end_pays"
    assert "costs about 5, but going on costs about 50" in finding["message"]
    assert "gamma to 0.9 or less, or give that step a reward of -50 or less" in finding["message"]


def test_a_run_says_so_once_and_long_before_its_end(train, capsys):
    given = BRIEF | {"total_steps": 400, "min_replay_size": 1000, "eval_episodes": 0}
    run_dir = train(**given, agent="DQN", env=Motor).run_dir
    assert capsys.readouterr().err.count("going on costs about 50") == 1
    (row,) = [x for x in (run_dir / "events.csv").read_text().splitlines() if "early ends" in x]
    assert int(row.split(",")[0]) < 200  # 20 episodes have about 67 steps


@pytest.mark.parametrize(
    ("rewards", "gamma", "is_told"),
    [
        ([-1, -1, -10], 0.99, True),
        ([-1, -1, -10], 0.9, False),
        ([-1, -1, -100], 0.99, False),
        ([-1, -2, -3, -4], 0.99, True),  # a drift to a limit, with no penalty
        ([-1, -2, -3, 0], 0.99, True),  # and with no reward for the step that fails
        ([-3, -2, -1, 0], 0.99, False),  # the distance to a goal
        ([-1, -1, -1, 0], 0.99, False),  # a race against time
        ([-1, -2, -3, 20], 0.99, False),
        ([1, 1, -10], 0.99, False),
    ],
)
def test_a_failure_that_is_too_cheap_is_told_from_a_goal(rewards, gamma, is_told):
    played = [(rewards[:1] * extra + rewards, True) for extra in (0, 0, 0, 1)]
    assert bool(from_rewards(played, gamma)) == is_told


def test_an_end_at_a_fixed_step_or_by_truncation_saves_nothing():
    assert not from_rewards([([-1, -2, -9], True)] * 5, 0.99)
    assert not from_rewards([([-1, -2, -9], False), ([-1, -9], False)], 0.99)
    assert not from_rewards([], 0.99)


@pytest.mark.parametrize(
    ("step", "end", "is_told"),
    [(-1, -10, True), (-1, 0, True), (-1, -200, False), (-1, 15, False), (1, 0, False)],
)
def test_episodes_that_shrink_are_told_soon_if_that_pays(step, end, is_told):
    """100 episodes last about 100 steps, and then 100 about 20."""
    rng, watch = np.random.default_rng(0), EarlyEndDetector(0.99)
    lengths = [0, *rng.integers(80, 120, 100), *rng.integers(17, 24, 100)]
    said = [watch.add(Episode(step * (x - 1) + end, int(x))) for x in lengths]
    told = [number for number, text in enumerate(said) if text]
    assert [100 < number <= 120 for number in told] == [True] * is_told
