import pytest

from exarl_lite import UsageError
from exarl_lite.workflows import heartbeat
from exarl_lite.workflows.ranks import Ranks


def test_learners_come_first_and_share_the_groups_that_follow():
    ranks = Ranks(8, learners=2, per_env=2)
    assert [ranks.role(rank)[0] for rank in range(8)] == list("llaeaeae")
    assert [list(ranks.actors_of(learner)) for learner in (0, 1)] == [[0, 2], [1]]
    assert list(ranks.group_of(2)) == [6, 7]


@pytest.mark.parametrize(
    ("ranks", "nearest"),
    [
        ((6, 1, 4), "5 or 9"),
        ((4, 1, 4), "5"),
        ((1, 1, 2), "3"),
        ((3, 2, 1), "4"),
        ((9, 2, 3), "8 or 11"),
    ],
)
def test_an_impossible_count_is_refused_with_the_nearest_that_work(ranks, nearest):
    with pytest.raises(UsageError, match=rf"mpiexec -n {nearest}\.$"):
        Ranks(*ranks).check()
    for size in nearest.split(" or "):
        Ranks(int(size), *ranks[1:]).check()


def test_a_silence_counts_only_while_somebody_listens(monkeypatch):
    now = [0.0]
    monkeypatch.setattr(heartbeat.time, "monotonic", lambda: now[0])
    watch = heartbeat.Heartbeats([1, 2], timeout=10)
    watch.record(1, 0)
    now[0] += 3600  # the whole job was suspended
    overdue = []
    for _ in range(15):
        watch.record(2, 0)
        overdue.append(watch.overdue())
        now[0] += 1
    # The hour counts as a quarter of the timeout, and two pulses of a second may be late.
    assert overdue == [[]] * 10 + [[1]] + [[]] * 4
