"""Which policy a run keeps, when the test itself answers each batch of episodes."""

from types import SimpleNamespace
from unittest.mock import Mock

import pytest

from exarl_lite.envs.batched import Episode
from exarl_lite.learning.protocol import Learner
from exarl_lite.workflows.coordination.budget import Budget
from exarl_lite.workflows.coordination.counters import Counters
from exarl_lite.workflows.coordination.selection import Selection
from tests.support import settings_of


def selection_of(**given):
    """The policy's version is the run's number of env steps."""
    settings, counters = settings_of(eval_episodes=4, eval_interval=1, **given), Counters()

    class StepCounting(Learner):
        updates = property(lambda _: counters.env_steps)

        def snapshot(self):
            return SimpleNamespace(version=self.updates)

    learner = StepCounting()
    budget = Budget(settings, counters, 10, None, Mock())
    return Selection(settings, counters, budget, learner, Mock(), Mock(), None), counters


def evaluate_next_version(selection, counters, *batches):
    """Each batch is a list of returns. The evaluation must ask for exactly these batches."""
    counters.env_steps += 1
    next(procedure := selection.due())
    for returns in batches[:-1]:
        procedure.send([Episode(x, 1) for x in returns])
    with pytest.raises(StopIteration):
        procedure.send([Episode(x, 1) for x in batches[-1]])


@pytest.mark.parametrize(
    "earlier",
    [
        [[90, 90, 90, 90]],  # clearly short of the target, so it got no fresh episodes
        [[120, 120, 120, 120], [50, 50, 50, 50]],
    ],
)
def test_a_run_that_stops_at_its_target_saves_no_policy_that_missed_it(earlier):
    selection, counters = selection_of(target_return=100)
    evaluate_next_version(selection, counters, *earlier)
    assert not counters.reached_target
    evaluate_next_version(selection, counters, [0, 110, 110, 110], [110] * 4, [110] * 4)
    assert counters.reached_target
    assert selection.keep_latest_if_none().snapshot.version == 2


def test_a_policy_whose_scoring_was_cut_short_has_no_horizon_if_its_episodes_ended():
    selection, counters = selection_of(step_budget=1000)
    counters.env_steps = 1
    assert not list(selection.select_policy())
    assert counters.horizon  # no episode of training has ended
    next(selection.score_selected(uses_up=False))
    selection.cut_short([Episode(5.0, 10, terminated=True)])
    kept = selection.keep_latest_if_none()
    assert (kept.score, kept.horizon) == (5.0, 0)
