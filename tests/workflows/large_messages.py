"""Run on 3 ranks. Rank 2 posts its messages first, and then makes no call of MPI for a while.

That lasts until rank 0 has the messages of rank 1, which it tells by making the file that is named.
"""

import sys
import time
from pathlib import Path

import numpy as np

from exarl_lite.stopwatch import Stopwatch
from exarl_lite.workflows.messages import Release
from exarl_lite.workflows.mpi import shutdown
from exarl_lite.workflows.mpi.channel import Channel
from exarl_lite.workflows.mpi.mailbox import Tag
from exarl_lite.workflows.mpi.world import open_world

WORDS = (1_000_000, 1, *range(470, 480), 20_000)  # some on either side of a head's size
ARRIVED = Path(sys.argv[1])

with open_world() as world:
    channel = Channel(world, Stopwatch())
    world.on_any_rank(False)
    started, used = time.monotonic(), time.process_time()
    if world.rank:
        time.sleep(0.2 * (world.rank == 1))
        for words in WORDS:
            channel.post([0], np.arange(words) + world.rank, Tag.WORK)
        while world.rank == 2 and not (ARRIVED.exists() and time.monotonic() > started + 1.5):
            time.sleep(0.1)
    else:
        received = [channel.receive(Tag.WORK) for _ in WORDS]
        ARRIVED.touch()
        received += [channel.receive(Tag.WORK) for _ in WORDS]
        assert [rank for rank, _ in received] == [1] * len(WORDS) + [2] * len(WORDS)
        for (rank, message), words in zip(received, 2 * WORDS, strict=True):
            assert np.array_equal(message, np.arange(words) + rank)
        assert time.process_time() - used < 0.5 * (time.monotonic() - started)
    channel.wait(channel.mailbox.is_clear)

    # A large message that comes after its receiver has confirmed a stop must not hold up the end.
    if world.rank == 0:
        assert shutdown.stop_all(channel.mailbox, lambda: 10)[1] == []
        shutdown.release(channel.mailbox, Release(None))
    else:
        channel.raises_on_stop = False
        channel.wait(lambda: channel.stopped)
        if world.rank == 2:
            time.sleep(0.5)
            channel.post([1], np.arange(100_000), Tag.WORK)
        shutdown.confirm_stop(channel.mailbox, {})
