"""Small envs whose right answers are known by arithmetic."""

import json
import os
import sys
import threading
import time
from pathlib import Path

import gymnasium
import numpy as np
from gymnasium import spaces

SPACES = {
    "scalar": spaces.Box(-1, 1, ()),
    "vector": spaces.Box(-1, 1, (4,)),
    "window": spaces.Box(-1, 1, (10, 3)),
    "image": spaces.Box(0, 255, (8, 8, 3), np.uint8),
    "discrete": spaces.Discrete(3, start=5),
    "multi_discrete": spaces.MultiDiscrete([2, 4, 3], start=[0, -1, 7]),
    "multi_binary": spaces.MultiBinary(3),
    "tuple": spaces.Tuple((spaces.Discrete(2), spaces.Box(-1, 1, (2,)))),
    "dict": spaces.Dict(a=spaces.Box(-1, 1, (2,)), b=spaces.Dict(c=spaces.Discrete(4))),
}
SPACES["everything"] = spaces.Dict(dict(SPACES))
ACTIONS = {
    "discrete": SPACES["discrete"],
    "multi_discrete": SPACES["multi_discrete"],
    "multi_binary": spaces.MultiBinary([2, 2]),
    "box": spaces.Box(np.float32([-2, 10, 0, -np.inf]), np.float32([2, 11, np.inf, np.inf])),
    "bounded": spaces.Box(np.float32([-2, 10]), np.float32([2, 11])),
}
# In each of which float32 would round the changes away, but for `level` and `valves`.
FINE_SPACES = {
    "observations": spaces.Dict(
        hertz=spaces.Box(1.3e9 - 20, 1.3e9 + 20, (1,), np.float64),
        level=spaces.Box(-1, 1, (2,)),
        seconds=spaces.Box(1_700_000_000, 1_700_000_050, (), np.int64),
    ),
    "actions": spaces.Dict(
        count=spaces.Box(2**40, 2**40 + 50, (2,), np.int64),
        tuner=spaces.Box(1.3e9 - 20, 1.3e9 + 20, (1,), np.float64),
        valves=spaces.Box(0, 5, (2,)),
    ),
}


def rank():
    return int(os.environ.get("PMI_RANK", os.environ.get("OMPI_COMM_WORLD_RANK", 0)))


class Toy(gymnasium.Env):
    """Subclasses say what is seen and earned. An episode terminates after `length` steps."""

    observation_space = spaces.Box(-1, 1, (1,))
    action_space = spaces.Discrete(2)
    length = 5

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        self.begin()
        return self.observe(), self.info()

    def step(self, action):
        assert self.action_space.contains(action), f"{action!r} is not in {self.action_space}"
        reward = self.reward(action)
        self.t += 1
        return self.observe(), reward, self.t >= self.length, False, self.info()

    def begin(self):
        pass

    def observe(self):
        return np.zeros(1, np.float32)

    def reward(self, action):
        return 1.0

    def info(self):
        return {}


class AnySpaces(Toy):
    """Random observations and rewards, in episodes of 1 to 12 steps."""

    def __init__(self, observations="vector", actions="discrete"):
        named = isinstance(observations, str)
        self.observation_space = SPACES[observations] if named else observations
        self.action_space = ACTIONS[actions] if isinstance(actions, str) else actions

    def begin(self):
        self.length = self.np_random.integers(1, 13)

    def observe(self):
        return self.draw(self.observation_space)

    def draw(self, space):
        if isinstance(space, spaces.Dict):
            return {key: self.draw(item) for key, item in space.items()}
        if isinstance(space, spaces.Tuple):
            return tuple(map(self.draw, space))
        space._np_random = self.np_random
        return space.sample()

    def reward(self, action):
        return self.np_random.normal()


class Untidy(AnySpaces):
    """The same values as `AnySpaces`, as lists, Python scalars and float64, keys in any order."""

    def observe(self):
        return self.disorder(super().observe())

    def disorder(self, value):
        if isinstance(value, dict):
            keys = sorted(value, reverse=bool(self.t % 2))
            return {key: self.disorder(value[key]) for key in keys}
        if isinstance(value, tuple):
            return [self.disorder(item) for item in value]
        return np.asarray(value).tolist() if self.t % 2 else np.asarray(value, np.float64)


class Counter(Toy):
    """Shows (a number unique to the episode, its step), always in the one array.

    The reward for leaving step t is t + 1.
    """

    observation_space = spaces.Box(0, np.inf, (2,))

    def __init__(self, shortest=1, longest=30):
        self.lengths = shortest, longest + 1
        self.array = np.zeros(2, np.float32)

    def begin(self):
        self.length = self.np_random.integers(*self.lengths)
        self.array[0] = self.np_random.integers(2**24)

    def observe(self):
        self.array[1] = self.t
        return self.array

    def reward(self, action):
        return self.t + 1.0


class Ones(Toy):
    def __init__(self, length=10**9):
        self.length = length


class Recall(Toy):
    """A cue, three blank steps, then 1 for naming the cue. Chance is 0.5."""

    observation_space = spaces.Box(-1, 1, (2,))

    def begin(self):
        self.cue = self.np_random.integers(2)

    def observe(self):
        return np.float32([(2 * self.cue - 1) * (self.t == 0), self.t == self.length - 1])

    def reward(self, action):
        return float(self.t == self.length - 1 and action == self.cue)


class Lagged(Toy):
    """Name the bit that was shown `lag` steps ago. A perfect episode earns 1, and chance 0.5."""

    length = 12

    def __init__(self, lag=2):
        self.lag = lag

    def begin(self):
        self.bits = self.np_random.integers(2, size=self.length + 1)

    def observe(self):
        return np.float32([2 * self.bits[self.t] - 1])

    def reward(self, action):
        asked = self.lag <= self.t < self.lag + 8
        return (asked and action == self.bits[self.t - self.lag]) / 8


class Sign(Toy):
    """Name the sign of the first entry. Only step `paid` earns: `pay`, or half of it by chance."""

    observation_space = spaces.Box(-np.inf, np.inf, (3,))

    def __init__(self, length=1, paid=0, pay=1.0, scales=(1, 1, 1)):
        self.length, self.paid, self.pay, self.scales = length, paid, pay, scales

    def observe(self):
        self.sign = self.np_random.integers(2)
        return np.float32([2 * self.sign - 1, self.np_random.normal(), 1]) * self.scales

    def reward(self, action):
        return self.pay * (self.t == self.paid and action == self.sign)


class Match(Toy):
    """Is shown a member of the action space, and earns the share of its entries that it repeats."""

    def __init__(self, actions):
        self.observation_space = self.action_space = ACTIONS[actions]

    def observe(self):
        self.observation_space._np_random = self.np_random
        self.shown = self.observation_space.sample()
        return self.shown

    def reward(self, action):
        return float(np.mean(action == self.shown)) / self.length


class Aim(Toy):
    """Is shown a point in [10, 14], and loses its distance from it. Always saying 12 loses 1."""

    observation_space = action_space = spaces.Box(10, 14, (1,))
    length = 1

    def observe(self):
        self.point = self.np_random.uniform(10, 14, 1).astype(np.float32)
        return self.point

    def reward(self, action):
        return -abs(float(action[0] - self.point[0]))


class Quadrant(Toy):
    """A bright square on noise. Earns 1 for naming its quadrant; chance is 0.25."""

    observation_space = spaces.Box(0, 255, (12, 12, 3), np.uint8)
    action_space = spaces.Discrete(4)
    length = 1

    def observe(self):
        image = self.np_random.integers(0, 64, (12, 12, 3), np.uint8)
        self.quadrant = self.np_random.integers(4)
        y, x = 6 * np.array(divmod(self.quadrant, 2)) + self.np_random.integers(5, size=2)
        image[y : y + 2, x : x + 2] = 255
        return image

    def reward(self, action):
        return float(action == self.quadrant)


class Masked(Toy):
    """Raises on an illegal action. The higher the action the more it earns, so they tempt."""

    action_space = spaces.Discrete(5, start=1)

    def __init__(self, where="info", dead_end=False):
        self.where, self.dead_end = where, dead_end
        if where == "observation":
            self.observation_space = spaces.Dict(
                x=self.observation_space, action_mask=spaces.MultiBinary(5)
            )

    def observe(self):
        self.mask = (self.np_random.permutation(5) < 2).astype(np.int8)
        if self.t == self.length or (self.dead_end and self.t == 2):
            self.mask[:] = 0
        x = super().observe()
        return {"x": x, "action_mask": self.mask} if self.where == "observation" else x

    def info(self):
        return {"action_mask": self.mask} if self.where == "info" else {}

    def reward(self, action):
        assert self.mask[action - 1], f"illegal action {action}"
        return float(action)


class GlobalNoise(Toy):
    def observe(self):
        return np.random.uniform(-1, 1, 1)  # noqa: NPY002

    def reward(self, action):
        return np.random.normal() + action  # noqa: NPY002


class Faulty(Toy):
    """Goes wrong in the given way, at its `after`-th step, on one rank or on all."""

    def __init__(self, fault, after=3, on_rank=None, thread=False):
        self.fault = fault if on_rank in (None, rank()) else None
        self.after, self.steps = after, 0
        if thread:
            threading.Thread(target=time.sleep, args=(600,)).start()
        if self.fault == "constructor":
            raise OSError("the simulator's licence has run out")

    def due(self, fault):
        return self.fault == fault and self.steps == self.after

    def observe(self):
        return np.float32([np.nan if self.due("nan observation") else self.np_random.random()])

    def reward(self, action):
        self.steps += 1
        if self.due("raise"):
            raise OSError("the simulator has diverged")
        if self.due("exit"):
            sys.exit(0)
        return np.inf if self.due("inf reward") else 1.0


class Witness(Toy):
    """Writes down its seed and what its process looks like. It is slow on `slow_rank`."""

    def __init__(self, folder, pause=0.0, slow_rank=None, slow_pause=0.0):
        self.folder, self.seeds = Path(folder), []
        self.pause = slow_pause if rank() == slow_rank else pause
        self.born = time.monotonic(), time.process_time()

    def reset(self, *, seed=None, options=None):
        self.seeds += [seed] * (seed is not None)
        return super().reset(seed=seed)

    def reward(self, action):
        time.sleep(self.pause)
        return 1.0

    def close(self):
        from threadpoolctl import threadpool_info

        report = {
            "rank": rank(),
            "seeds": self.seeds,
            "heavy": [name for name in ("tensorflow", "keras", "jax") if name in sys.modules],
            "threads": [pool["num_threads"] for pool in threadpool_info()],
            "seconds": time.monotonic() - self.born[0],
            "cpu_seconds": time.process_time() - self.born[1],
        }
        (self.folder / f"witness-{rank()}-{id(self)}.json").write_text(json.dumps(report))


if "ToyRecall-v0" not in gymnasium.registry:  # this file is loaded by path as well as by name
    gymnasium.register("ToyRecall-v0", Recall, reward_threshold=0.95)
