"""Envs that misbehave as simulators on a cluster do."""

import os
import signal
import subprocess
import sys
import time

import numpy as np
from gymnasium import spaces

from tests.toy_envs import Counter, Toy, rank


class Fragile(Counter):
    """A `Counter` of which each of the first `lives` instances fails at its `after`-th step."""

    built = 0

    def __init__(self, after, lives=10**9, fault="raise"):
        super().__init__(3, 6)
        Fragile.built += 1
        self.left, self.fault = after if Fragile.built <= lives else -1, fault

    def step(self, action):
        self.left -= 1
        if self.left == 0 and self.fault == "raise":
            raise OSError("the solver has diverged")
        observation, *rest = super().step(action)
        return observation * (np.nan if self.left == 0 else 1), *rest


class Doomed(Toy):
    """On one rank, at its `after`-th step, it hangs, exits, freezes or is killed."""

    def __init__(self, fate, on_rank=0, after=100, pause=0.0):
        self.fate, self.left, self.pause = fate, after if rank() == on_rank else -1, pause

    def reward(self, action):
        time.sleep(self.pause)
        self.left -= 1
        if self.left == 0 and self.fate == "hang":
            time.sleep(600)
        elif self.left == 0 and self.fate == "exit":
            os._exit(0)
        elif self.left == 0:
            os.kill(os.getpid(), getattr(signal, self.fate))
        return 1.0


class Shared(Toy):
    """Earns the sum over its ranks of (rank + 1) x action. Only the first rank returns anything.

    The first `lives` instances fail at their third step, on `fails_on`, before or after the sum.
    """

    built = 0

    def __init__(self, comm, fails_on=None, lives=10**9, before_sum=False):
        Shared.built += 1
        self.comm, self.before_sum = comm, before_sum
        self.fails = comm.rank == fails_on and Shared.built <= lives

    def step(self, action):
        if self.fails and self.t == 2 and self.before_sum:
            raise OSError("the solver has diverged")
        total = np.zeros(1)
        self.comm.Allreduce(np.array([(self.comm.rank + 1.0) * (action + 1)]), total)
        if self.fails and self.t == 2:
            raise OSError("the solver has diverged")
        observation, _, *rest = super().step(action)
        return (observation, total[0] / (action + 1), *rest) if self.comm.rank == 0 else None


class Wide(Toy):
    """Observations of 1 MB, in which every entry is the step's number."""

    observation_space = spaces.Box(0, 9, (250_000,))

    def observe(self):
        return np.full(250_000, self.t, np.float32)


class RunsAProgram(Toy):
    """Starts a program that is linked to MPI, as a solver is, and which must be alone."""

    def __init__(self):
        for variables in (None, dict(os.environ)):
            command = [sys.executable, "-c", "from mpi4py import MPI; print(MPI.COMM_WORLD.size)"]
            assert subprocess.check_output(command, env=variables, timeout=30).strip() == b"1"
