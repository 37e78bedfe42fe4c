"""A simulator that is an MPI program itself: the heat equation on a rod, divided among ranks.

    scripts/train -n 3 --config examples/heat_rod.json

The agent sets a heater so that a thermometer further along the rod shows a given temperature.
Heat takes a few steps to get there, so a policy that reacts only to the error will overshoot.
"""

import gymnasium
import numpy as np

CELLS, HEATER, THERMOMETER = 48, slice(18, 23), 25
SUBSTEPS, DIFFUSION, COOLING, POWER = 8, 0.4, 0.02, 0.025
STEPS = 40


class HeatRod(gymnasium.Env):
    """Each rank holds a stretch of the rod. Without `comm`, one process holds all of it."""

    observation_space = gymnasium.spaces.Box(-np.inf, np.inf, (2,))  # the error, and the target
    action_space = gymnasium.spaces.Discrete(5)

    def __init__(self, comm=None):
        self.comm = comm
        self.rank, self.size = (0, 1) if comm is None else (comm.rank, comm.size)
        if CELLS // self.size < SUBSTEPS:
            raise ValueError(f"The rod can be divided among at most {CELLS // SUBSTEPS} ranks.")
        first, end = (CELLS * rank // self.size for rank in (self.rank, self.rank + 1))
        # A rank also holds SUBSTEPS cells of each neighbour, so a step needs only one exchange.
        cells = np.arange(first - SUBSTEPS, end + SUBSTEPS)
        self.in_rod = (cells >= 0) & (cells < CELLS)  # cells beyond the rod's ends stay at 0
        self.heated = (cells >= HEATER.start) & (cells < HEATER.stop)
        self.measured = (cells == THERMOMETER) & (first <= THERMOMETER < end)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)  # every rank gets the same seed
        self.temperature = np.zeros(len(self.in_rod))
        self.target, self.steps = self.np_random.uniform(0.1, 0.8), 0
        return np.float32([-self.target, self.target]), {}

    def step(self, action):
        self._exchange_edges()
        u = self.temperature
        for _ in range(SUBSTEPS):
            u[1:-1] += DIFFUSION * (u[:-2] - 2 * u[1:-1] + u[2:]) - COOLING * u[1:-1]
            u += POWER * action * self.heated
            u *= self.in_rod
        reading = np.array([u[self.measured].sum()])
        if self.comm is not None:
            self.comm.Allreduce(reading.copy(), reading)
        error, self.steps = reading[0] - self.target, self.steps + 1
        return np.float32([error, self.target]), -abs(error), False, self.steps == STEPS, {}

    def _exchange_edges(self):
        u, n = self.temperature, SUBSTEPS
        left, right = self.rank - 1, self.rank + 1
        if right < self.size:
            self.comm.Sendrecv(u[-2 * n : -n], right, recvbuf=u[-n:], source=right)
        if left >= 0:
            self.comm.Sendrecv(u[n : 2 * n], left, recvbuf=u[:n], source=left)
