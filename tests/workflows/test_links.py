"""Which weights go to an actor, and which of them it acts with."""

import subprocess
import sys
from types import SimpleNamespace
from unittest.mock import Mock

import numpy as np
import pytest

from exarl_lite.agents.schedule import allowed_lag
from exarl_lite.models.layout import Snapshot
from exarl_lite.workflows.links import MpiLink, serve
from exarl_lite.workflows.messages import Collect, Grant
from exarl_lite.workflows.mpi import world
from exarl_lite.workflows.mpi.channel import Stopped
from exarl_lite.workflows.ranks import Ranks
from tests.support import OPEN_MPI, ROOT, settings_of


def snapshot(version):
    return Snapshot(version, np.full(3, version, np.float32), np.zeros(1, np.float32))


def weights_sent(lag, snapshots):
    channel = Mock()
    link = MpiLink(channel, Ranks(2), lag)
    for one in snapshots:
        link.send([0], Collect(one, 0))
    return [bool(call.args[1].snapshot.weights.size) for call in channel.post.call_args_list]


def test_weights_travel_only_when_they_have_changed():
    first, second = snapshot(0), snapshot(1)
    assert weights_sent(1, [first, first, second, second]) == [True, False, True, False]


def test_weights_travel_once_they_are_as_old_as_allowed():
    sent = weights_sent(8, map(snapshot, range(0, 24, 4)))
    assert sent == [True, False] * 3


def test_each_actor_has_its_own_account_of_weights():
    channel = Mock()
    link = MpiLink(channel, Ranks(3), 8)
    link.send([0], order := Collect(snapshot(0), 0))
    link.send([0, 1], order)
    posts = [(*x.args[0], x.args[1].snapshot.weights.size) for x in channel.post.call_args_list]
    assert posts == [(1, 3), (2, 3), (1, 0)]


@pytest.mark.parametrize(
    ("settings", "lag"),
    [
        ({"agent": "DQN", "workflow": "async", "target_update_interval": 50}, 50),
        ({"agent": "DQN", "workflow": "async", "weights_interval": 7}, 7),
        ({"agent": "DQN", "workflow": "sync", "weights_interval": 7}, 1),
        ({"agent": "PPO", "workflow": "async"}, 1),
    ],
)
def test_only_replay_under_async_lets_weights_lag(settings, lag):
    assert allowed_lag(settings_of(**settings)) == lag


def test_an_actor_collects_with_the_newest_weights_and_statistics_that_have_come():
    without = Snapshot(9, np.zeros(0, np.float32), np.ones(1, np.float32))
    first, second, third = (
        Collect(x, steps, Grant(steps, None))
        for steps, x in enumerate([snapshot(1), snapshot(5), without])
    )
    arrivals = [(0, first), (0, second), None, None, (0, third), None, Stopped]
    handled = []
    actor = SimpleNamespace(hello=Mock(), handle=handled.append)
    with pytest.raises(Stopped):
        serve(actor, Mock(receive=Mock(side_effect=arrivals)), 0)
    assert [(x.snapshot.version, x.snapshot.weights[0]) for x in handled] == [(5, 5)] * 3
    assert [x.snapshot.statistics[0] for x in handled] == [0, 0, 1]
    assert [x.grant.length for x in handled] == [0, 1, 2]


def test_large_messages_arrive_whole_and_in_order_and_a_stalled_one_holds_up_no_other(tmp_path):
    if not OPEN_MPI[0].exists():
        pytest.skip("Open MPI is not installed: scripts/setup-venv openmpi")
    in_pieces = ["--mca", "pml", "ob1", "--mca", "btl", "self,sm", "--mca", "smsc", "^cma"]
    program = [sys.executable, ROOT / "tests/workflows/large_messages.py", tmp_path / "arrived"]
    done = subprocess.run(
        [*OPEN_MPI, *in_pieces, "-n", "3", *program], capture_output=True, text=True, timeout=60
    )
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize(("learners", "threads"), [(1, 16), (2, 8)])
def test_learners_share_the_cores_of_their_node_with_no_actor(monkeypatch, learners, threads):
    monkeypatch.setattr(world, "own_cores", lambda: list(range(16)))
    crowded = world.World(0, 32, 1, sharing=tuple(range(16)))
    assert crowded.learners_threads(learners) == threads
