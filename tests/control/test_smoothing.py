"""A policy does not chatter for next to no gain, and still switches hard where that pays."""

from types import SimpleNamespace

import gymnasium
import numpy as np
import pytest
from gymnasium.spaces import Box

from exarl_lite import Policy
from exarl_lite.learning.smoothing import prices_in_batch, prices_in_round
from tests.control.plants import QUICK, feedforward
from tests.support import Rig, play, tensors


class Jitter(gymnasium.Env):
    """The best action changes its side every 20 steps, and in each step follows a little noise.

    A disturbance that no action can meet makes most of the cost.
    """

    observation_space, action_space = Box(-np.inf, np.inf, (3,)), Box(-1, 1, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        return self._next(), {}

    def step(self, action):
        side, noise, is_disturbed = self.seen
        self.t, cost = self.t + 1, (action[0] - 0.6 * side - 0.06 * noise) ** 2 + 3 * is_disturbed
        return self._next(), -float(cost), False, self.t == 40, {}

    def _next(self):
        self.seen = np.float32([1 - self.t // 20 % 2 * 2, self.np_random.normal(), self.t % 8 == 3])
        return self.seen


@pytest.mark.slow
@pytest.mark.parametrize(
    "given",
    [
        {"agent": "SAC", "total_steps": 2000, "return_steps": 1, "batch_size": 64},
        {"agent": "PPO", "total_steps": 16_000, "rollout_length": 64, "action_smoothing": 0.1},
    ],
    ids=lambda x: x["agent"],
)
def test_it_ignores_the_noise_but_follows_the_side(train, given):
    """Following the noise would change the action by 0.068 a step."""
    run = train(env=Jitter, gamma=0.3, eval_episodes=0, xla=False, **given).run_dir
    actions = np.reshape(play(Policy.load(run), Jitter(), 0)[0], (2, 20))
    assert actions.mean(axis=1) == pytest.approx([0.6, -0.6], abs=0.12)
    assert np.median(abs(np.diff(actions))) < 0.025


def test_the_price_has_the_rewards_units_and_ignores_their_level_and_a_rare_bonus():
    reward, goes_on = -np.random.default_rng(0).exponential(size=500), np.arange(500) % 50 < 49
    usual = prices_in_round(reward, goes_on)
    assert prices_in_round(100 * reward + 7, goes_on) == pytest.approx(100 * usual)
    assert not usual[~goes_on].any() and usual[reward < -3].max() < usual.max() / 25
    reward[::100] = 1000
    assert prices_in_round(reward, goes_on).max() == pytest.approx(usual.max(), rel=0.05)


@pytest.mark.parametrize("level", [-1, 1])
def test_neither_padding_nor_a_short_sum_makes_the_rewards_level_a_cost(level):
    steps = np.tile([3, 3, 3, 2, 1, 0], (20, 1))  # a time limit, and then padding
    cost = 0.001 * np.random.default_rng(0).exponential(size=steps.shape)
    reward, discount = (level - cost) * (1 - 0.9**steps) / 0.1, 0.9**steps
    given = {"reward": np.float32(reward), "discount": np.float32(discount), "is_valid": steps > 0}
    batch = SimpleNamespace(**tensors(given), mean=lambda x: np.asarray(x)[steps > 0].mean())
    assert 0.0005 < np.asarray(prices_in_batch(batch, 0.9, 3)).max() < 0.0015


@pytest.mark.parametrize(
    "given",
    [
        {"agent": "TD3", "policy_delay": 1, "action_rate_limit": 2},
        {"agent": "A3C", "model_type": "MLP"},
        {
            "agent": "PPO",
            "model_type": "History",
            "trajectory_length": "auto",
            "rollout_length": 16,
        },
        {"agent": "PPO", "rollout_length": 16, "residual": 0.3, "teacher": feedforward},
    ],
    ids=lambda x: x["agent"] + x.get("model_type", ""),
)
def test_a_high_price_calms_every_kind_of_learner(given):
    rig = Rig(**QUICK | given, action_smoothing=1000, learning_rate=0.02, critic_warm_up=0)
    rig.scramble()

    def change():
        network, steps = rig.actors[0]._evaluator._network, rollout.steps
        network.load(rig.learner.snapshot())
        state, means = network.initial_state(len(rollout.reward)), []
        for t in range(8):
            outputs, state = network(steps.select(np.s_[:, t]), state)
            means.append(np.tanh(outputs["mean"]))
        return abs(
            np.array(means) if "action_rate_limit" in given else np.diff(means, axis=0)
        ).mean()

    rollout = rig.collect()
    before = change()
    for _ in range(40):
        rig.feed(1)
        rig.learner.learn()
    assert change() < before / 2
