"""Gymnasium's own vector envs and wrappers, in the forms that differ from the plainest."""

import functools

import gymnasium
import numpy as np
import pytest
from gymnasium.experimental.functional import FuncEnv
from gymnasium.vector import AsyncVectorEnv
from gymnasium.wrappers.vector import DictInfoToList, TransformReward

from exarl_lite import RunError, UsageError
from exarl_lite.envs.opening import batch_envs, open_env
from tests.envs.many_envs import copies
from tests.support import settings_of


class Turns(gymnasium.Env):
    """Four steps that pay 1 each. After t steps, the action t % 3 is illegal."""

    observation_space = gymnasium.spaces.Box(0, 9, (1,))
    action_space = gymnasium.spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        self.t = 0
        return np.float32([0]), self.info()

    def step(self, action):
        self.t += 1
        return np.float32([self.t]), 1.0, False, self.t == 4, self.info()

    def legal(self):
        return np.arange(3) != self.t % 3

    def info(self):
        return {"action_mask": self.legal(), "plant": {"t": self.t}, "step_duration": 0.5}


class TurnsByMethod(Turns):
    action_masks = Turns.legal

    def info(self):
        return {}


def played(make, steps):
    """The episodes that end, and what each step showed before it was taken."""
    env = open_env(settings_of(env=make), "env 0", None)
    try:
        (envs := batch_envs([env])).reset([0] * env.layout.copies)
        episodes, shown = [], []
        for _ in range(steps):
            shown.append(envs.current)
            actions = envs.current.action_mask.argmax(axis=1)[:, None].astype(np.int32)
            episodes += [ending.episode for ending in envs.step(actions, None)]
        return episodes, shown, envs
    finally:
        env.close()


@pytest.mark.parametrize("mode", ["NextStep", "SameStep", "Disabled"])
@pytest.mark.parametrize("form", ["workers", "list"])
def test_masks_are_read_from_workers_and_from_a_list_of_infos(form, mode):
    def make():
        if form == "workers":
            return AsyncVectorEnv([TurnsByMethod] * 2, autoreset_mode=mode)
        return DictInfoToList(copies(Turns, 2, mode))

    episodes, shown, envs = played(make, 8)
    assert [x.action_mask.argmin(axis=1).tolist() for x in shown] == [
        [t] * 2 for t in (0, 1, 2, 0) * 2
    ]
    assert [x.length for x in episodes] == [4] * 4
    if form == "list":
        assert episodes[0].info["plant.t"] == [1 + 2 + 3 + 4, 4, 4, 1, 4]
        assert envs.duration.tolist() == [0.5, 0.5]


class Uneven(Turns):
    def __init__(self, length):
        self.length = length

    def step(self, action):
        return *super().step(action)[:3], self.t == self.length, {}


def uneven():
    return gymnasium.vector.SyncVectorEnv([functools.partial(Uneven, x) for x in (2, 7)])


def test_one_copys_whole_duration_does_not_round_the_others():
    class Timed(Turns):
        def __init__(self, duration):
            self.info = lambda: {"step_duration": duration}

    makers = [functools.partial(Timed, x) for x in (1, 2.5)]
    *_, envs = played(lambda: gymnasium.vector.SyncVectorEnv(makers), 1)
    assert envs.duration.tolist() == [1, 2.5]


def test_a_reward_in_the_step_that_only_resets_is_dropped():
    episodes, *_ = played(lambda: TransformReward(uneven(), lambda reward: reward + 10), 7)
    assert [(x.length, x.episode_return) for x in episodes] == [(2, 22), (2, 22), (7, 77)]


def test_such_a_reward_is_refused_if_the_env_does_not_say_when_it_resets():
    class Silent(TransformReward):
        unwrapped, metadata = None, {}

    with pytest.raises(RunError, match=r"If that step only resets.*NEXT_STEP"):
        played(lambda: Silent(uneven(), lambda reward: reward + 10), 7)


def test_workers_without_shared_memory_are_refused_where_they_would_miscount():
    def make(mode):
        return AsyncVectorEnv([Turns] * 2, shared_memory=False, autoreset_mode=mode)

    with pytest.raises(UsageError, match=r"shared_memory=True, or .*SAME_STEP"):
        played(lambda: make("NextStep"), 1)
    assert [x.length for x in played(lambda: make("SameStep"), 8)[0]] == [4] * 4


@pytest.mark.parametrize("many", [False, True])
def test_info_keys_that_would_print_alike_are_kept_apart(many):
    class Wordy(Turns):
        def info(self):
            alike = ["x" * 100 + "a", "x" * 100 + "b", "a\tb", "a\nb", "c.d"]
            return {key: float(i) for i, key in enumerate(alike)} | {"c": {"d": 5.0}}

    (episode, *_), *_ = played(lambda: copies(Wordy) if many else Wordy(), 4)
    assert sorted(episode.info.values()) == [[4 * i, 4, i, i, i] for i in range(6)]
    assert all(len(key) <= 100 and key.isprintable() for key in episode.info)


def test_a_reset_of_a_jax_env_is_not_followed_by_another():
    jax = pytest.importorskip("jax")
    from gymnasium.envs.functional_jax_env import FunctionalJaxVectorEnv

    class Clock(FuncEnv):
        """Like phys2d's CartPole, it pays 1 in every call."""

        observation_space, action_space = Turns.observation_space, Turns.action_space
        initial = staticmethod(lambda rng: jax.numpy.zeros(1))
        observation = staticmethod(lambda state, rng: state)
        transition = staticmethod(lambda state, action, rng: state + 1)
        reward = staticmethod(lambda state, action, after, rng: 1.0)
        terminal = staticmethod(lambda state, rng: state[0] == 3)

    episodes, *_ = played(lambda: FunctionalJaxVectorEnv(Clock(), 1), 6)
    assert [(x.length, x.episode_return) for x in episodes] == [(3, 3), (3, 3)]
