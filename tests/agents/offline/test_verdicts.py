"""When a policy that was trained on logs alone is preferred to the copy of the controller."""

import math

import numpy as np
import pytest

from exarl_lite.agents.offline.simulation import Played, _reward_or
from exarl_lite.run.offline.estimate import Comparison
from tests.support import settings_of

LUCK = np.random.default_rng(0).normal(size=(3, 30))


def played(mean, luck=0, members=0.0, ended=0.0, broken=0.0, disagreement=0.1):
    """`luck` picks the differences among episodes, and `members` sizes those among members."""
    returns = mean + LUCK[luck] + members * np.linspace(-1, 1, 5)[:, None]
    broken = np.broadcast_to(broken, (5, 30))[..., None]
    return Played(returns, np.full((5, 30), ended), broken, None, None, disagreement)


RARELY = 0.33 * (np.arange(30) == 0)  # 1.1% of all steps, in one episode


@pytest.mark.parametrize(
    ("trained", "copied", "log", "objection"),
    [
        (played(-5), played(-10), played(-12), None),
        (played(-9.9, luck=1), played(-10), played(-12), "unclear"),
        (played(-11), played(-10), played(-12), "unclear"),  # it beats only the dither
        (played(-13), played(-30), played(-12), "unclear"),  # it beats only a poor copy
        (played(-5, members=4), played(-10), played(-12), "unclear"),
        (played(-5), played(-10, members=4), played(-12), "unclear"),
        (played(-5, disagreement=0.16), played(-10), played(-12), None),
        (played(-5, disagreement=0.19), played(-10), played(-12), "members_disagree"),
        (
            played(-11, disagreement=0.19),
            played(-10, broken=0.1),
            played(-12, broken=0.1),
            "members_disagree",
        ),
        (
            played(-5, ended=0.3),
            played(-10, ended=0.1),
            played(-12, ended=0.1),
            "more_terminations",
        ),
        # Neither a poor copy nor the dither excuses trips that the usual loop does not have.
        (played(-5, ended=0.3), played(-10, ended=0.3), played(-12), "more_terminations"),
        (played(-5, ended=0.3), played(-10), played(-12, ended=0.3), "more_terminations"),
        # A side that keeps the limit by tripping sets no standard for it.
        (played(-5, broken=0.05), played(-30, ended=0.9), played(-12, broken=0.1), None),
        (played(-5, broken=0.05), played(-10, broken=0.1), played(-30, ended=0.9), None),
        (played(-5, broken=0.05), played(-10), played(-12, broken=0.1), "more_violations"),
        (played(-11), played(-10, broken=0.1), played(-12, broken=0.1), None),
        (played(-11), played(-10, broken=RARELY), played(-12, broken=RARELY), "unclear"),
        (played(-11), played(-10, members=20, broken=0.1), played(-12, broken=0.1), "unclear"),
    ],
)
def test_only_a_clear_gain_or_clearly_fewer_violations_count(trained, copied, log, objection):
    settings = settings_of(limits={"wall": {"max": 1}})
    assert Comparison(settings, trained, copied, log, 0.0).objection() == objection


@pytest.mark.parametrize("root", [math.sqrt, np.sqrt])
def test_the_models_reward_stands_in_where_the_users_function_has_none(root):
    def reward(observation, action, following):
        return root(following[0])

    rewards = [_reward_or(reward, 7.0, *np.array([[0], [0], [x]])) for x in (4.0, -0.01)]
    assert rewards == [2, 7]
