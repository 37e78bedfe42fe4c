"""A batch of episodes over several actors, which here only count down their episodes' steps."""

from unittest.mock import Mock

from hypothesis import given
from hypothesis import strategies as st

from exarl_lite.envs.batched import Episode
from exarl_lite.workflows.coordination.budget import Budget
from exarl_lite.workflows.coordination.counters import Counters
from exarl_lite.workflows.coordination.evaluation import Batch, RunningBatch
from exarl_lite.workflows.messages import Evaluation
from tests.support import settings_of

SETTINGS = settings_of(envs_per_actor=1, eval_share=0.5)


def played(lengths, actors, funds, block, seen):
    """The episodes, the steps spent, and the time in steps. An episode's seed is its number."""
    counters = Counters(recent_lengths=seen)
    settings = SETTINGS.model_copy(update={"step_budget": 2 * funds})
    budget = Budget(settings, counters, block, None, Mock())
    batch = RunningBatch(Batch("greedy", Mock(), range(len(lengths)), 10**6), budget, lockstep=True)
    left, time = {}, 0
    while orders := batch.orders(range(actors), range(actors)):
        reports = {}
        for actor, (assignment, limit) in orders.items():
            assert (assignment is None) == (actor in left)
            seed, steps = left.pop(actor, None) or (
                assignment.seeds[0],
                lengths[assignment.seeds[0]],
            )
            if steps > limit:
                left[actor] = seed, steps - limit
            ended = [(seed, Episode(seed, lengths[seed]))] * (steps <= limit)
            reports[actor] = Evaluation(tuple(ended), min(steps, limit))
        for actor, report in reports.items():
            batch.take(actor, report)
        time += max(report.spent for report in reports.values())
    assert batch.is_over
    return batch.episodes(), counters.eval_steps, time


@given(
    st.lists(st.integers(1, 50), min_size=1, max_size=12),
    st.integers(1, 6),
    st.integers(1, 400),
    st.integers(1, 200),
    st.lists(st.integers(1, 50), max_size=4),
)
def test_it_ends_within_its_funds_with_the_first_episodes(lengths, actors, funds, block, seen):
    episodes, spent, _ = played(lengths, actors, funds, block, seen)
    assert [x.episode_return for x in episodes] == list(range(len(episodes)))
    assert spent == min(funds, sum(lengths))


def test_episodes_of_about_one_length_are_spread_even_when_funds_are_tight():
    episodes, spent, time = played([98, 100] * 8, 8, 1700, 32, [98, 99, 100])
    assert len(episodes) == 16 and time <= spent / 4
