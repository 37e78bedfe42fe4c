"""ModelBased's parts that need no training: its data, its returns, and its rules."""

import numpy as np
import pytest
from keras import ops

from exarl_lite import Algorithm, Head, Network, UsageError
from exarl_lite.agents.model_based import imagination
from exarl_lite.agents.model_based.imagination import Imagined
from exarl_lite.agents.model_based.policy_losses import lambda_returns, policy_returns
from exarl_lite.backend import interface as backend
from exarl_lite.data import outcomes
from exarl_lite.learning.replicas import ALONE
from exarl_lite.trajectory import ADVICE
from exarl_lite.workflows.messages import Collect
from tests import toy_envs
from tests.agents.model_based.plants import Pipe, gentle
from tests.support import Rig, settings_of, tensors

AGENT = {"agent": "ModelBased", "model_dense": [4], "head_dense": [4]}


class Numbered(toy_envs.Counter):
    """Step t of an episode of 4 pays t + 1."""

    action_space = Pipe.action_space

    def __init__(self):
        super().__init__(4, 4)


@pytest.mark.parametrize(
    ("share", "total", "targets"),
    [
        (1, 1 + 0.5 * (2 + 0.25 * 40), [7, 12]),
        (0, 10, [1 + 0.5 * 20, 12]),
        (0.5, (10 + 9) / 2, [1 + 0.5 * (20 + 12) / 2, 12]),
    ],
)
def test_lambda_returns_by_hand(share, total, targets):
    reward, discount, values = tensors(
        tuple(map(np.float32, ([[1, 2]], [[0.5, 0.25]], [[10, 20, 40]])))
    )
    found = lambda_returns(Imagined({}, None, None, reward, discount), values, float(share))
    np.testing.assert_allclose(found[0], [total])
    np.testing.assert_allclose(found[1], [targets])


@pytest.mark.parametrize("own_lambda", [0, 0.5, 0.97])
def test_each_step_has_the_same_weight_in_the_policys_return_whatever_its_lambda(own_lambda):
    """Here an action adds the same to its step's reward as to its value, as it should."""
    discount, blank = np.full((4, 4), 0.9, np.float32), np.zeros((4, 1), np.float32)
    gain = np.eye(4, dtype=np.float32)  # row t gains 1 at step t
    imagined = Imagined({}, None, None, *tensors((gain, discount)))
    values = ops.convert_to_tensor(np.hstack([gain, blank]))
    returns = policy_returns(imagined, values, own_lambda, ops.ones(()))
    np.testing.assert_allclose(returns, (0.9 * 0.97) ** np.arange(4), rtol=1e-5)


def test_exploration_is_a_quarter_as_wide_where_the_policy_expects_a_limit():
    given = {"limits": {"level": {"max": 101}}, "initial_noise": 0.1, "min_replay_size": 0}
    rig, spreads = Rig(agent="ModelBased", env=Pipe, **given, updates_per_step=0.25), []
    for caution in (-20, 20):
        weights = rig.learner.trainer.weights.copy()
        rig.named(weights)["caution/bias"][:], rig.named(weights)["mean/kernel"][:] = caution, 0
        rig.assign(weights=weights)
        spreads.append(rig.collect().action.std())
    assert spreads == pytest.approx([0.1, 0.025], rel=0.15)


def test_one_rows_huge_gradient_is_limited_and_the_others_are_not():
    slopes = np.float32([1] * 63 + [65**2])[:, None, None]

    def gradient(x):
        def total(x):
            return ops.sum(slopes * imagination._gradient_limited(x)), x

        return backend.value_and_gradient(total, x)[1]

    found = backend.to_numpy(backend.compiled(gradient, xla=False)(np.zeros_like(slopes))).ravel()
    np.testing.assert_allclose(found, [1] * 63 + [8 * ((63 + 65) / 64) ** 2], rtol=1e-5)


def test_the_scales_of_rewards_keep_an_episodes_end_apart():
    rig = Rig(**AGENT, env=Numbered, update_block=120)  # so a rollout is five episodes
    rig.feed(1)
    found = outcomes.measured(rig.buffer.store, None, ALONE)
    spread = np.std([1, 2, 3])
    assert found == pytest.approx((2, 1.5 + 0.02 * spread, spread, 3, 4, 0, 1, 0, 20))


def test_the_newest_steps_are_fresh_in_every_batch_until_more_arrive():
    rig = Rig(**AGENT, env=Pipe, teacher=gentle, teacher_steps=0, min_replay_size=0)
    rig.feed(6)
    batches, folds = rig.record_updates(), {}
    rig.learner.learn()
    for _ in range(2):
        rig.learner.add(0, rollout := rig.collect())
        batches.clear()
        rig.learner.learn()
        for batch in (x for x in batches if "field fresh" in x.extras):
            fresh, fold = batch.extras["field fresh"] > 0, batch.extras["field fold"]
            np.testing.assert_array_equal(fresh, np.isin(batch.reward, rollout.reward))
            assert fresh[:, -8:].all() and fresh.mean() < 0.4
            for reward, own in zip(batch.reward.ravel(), fold.ravel(), strict=True):
                assert folds.setdefault(reward, own) == own
    assert len(folds) > 70 and np.histogram(list(folds.values()), 4, (0, 1))[0].min() > 8


@pytest.mark.parametrize(
    ("given", "updates"),
    [
        ({"step_budget": 1000}, 12),
        ({"total_steps": 100}, 12),
        ({"step_budget": 1500}, 8),
        ({"step_budget": 2000}, 6),
        ({}, 6),
        ({"step_budget": 1000, "teacher": gentle}, 6),
        ({"step_budget": 1000, "updates_per_step": 5}, 5),
        ({"step_budget": 1000, "agent": "TD3"}, 1),
    ],
)
def test_a_short_run_with_nothing_to_start_from_makes_more_updates(given, updates):
    assert settings_of(**AGENT | given).updates_per_step == updates


@pytest.mark.parametrize(("agent", "share"), [("ModelBased", 0.25), ("TD3", 1)])
def test_a_teacher_hands_over_gradually_only_to_an_agent_with_a_model(agent, share):
    given = {"teacher_steps": 100, "imitation_steps": 200, "action_noise": 0, "min_replay_size": 0}
    rig = Rig(**AGENT | {"agent": agent}, env=Pipe, teacher=gentle, **given)
    snapshot = rig.learner.snapshot()
    idle = snapshot._replace(weights=0 * snapshot.weights)  # its action is 0
    rollout = rig.actors[0].handle(Collect(idle, 150)).trajectory
    assert rollout.extras[ADVICE].any()
    np.testing.assert_allclose(rollout.action, (1 - share) * rollout.extras[ADVICE], atol=1e-6)


@pytest.mark.parametrize(
    ("given", "steps", "noise"),
    [
        ({}, 1000, 0.02 + 0.06 / np.e),
        ({}, 20_000, 0.02),
        ({"initial_noise": 0.5}, 1000, 0.02),
        ({"teacher": lambda _: [10]}, 0, 0.06),
        ({"teacher": lambda _: [10]}, 100, 0.012),
        ({"teacher": lambda _: [10]}, 200, 0.02),
    ],
)
def test_exploration_starts_wide_unless_a_teacher_or_initial_noise_limits_it(given, steps, noise):
    rig = Rig(**AGENT, env=Numbered, action_noise=0.02, update_block=1500, **given)
    snapshot = rig.learner.snapshot()
    idle = snapshot._replace(weights=0 * snapshot.weights)
    actions = rig.actors[0].handle(Collect(idle, steps)).trajectory.action
    assert actions.std() == pytest.approx(noise, rel=0.15)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"return_steps": 3}, "return_steps must be 1"),
        ({"buffer": "PrioritizedReplayBuffer"}, "buffer must be ReplayBuffer"),
        ({"model_type": "LRU", "trajectory_length": "auto"}, "cannot be auto"),
        ({"model_type": "LSTM", "burn_in": 0}, "burn_in"),
        ({"use_prev_reward": True}, "use_prev_reward"),
        ({"dropout": 0.1}, "dropout"),
    ],
)
def test_settings_that_it_cannot_work_with_are_refused(given, message):
    with pytest.raises(UsageError, match=message):
        settings_of(**AGENT, **given)


acts_by_members = Algorithm(
    acting="deterministic",
    data="replay",
    networks=lambda *_: {"a": Network(heads={"mean": Head(1), "more": Head(1, members=2)})},
    losses={"a": print},
)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"env": "CartPole-v1"}, "needs a Box of actions"),
        (
            {"env_kwargs": {"observations": "image", "actions": "bounded"}},
            "ModelBased needs vectors",
        ),
        ({"agent": f"{__file__}:acts_by_members", "env": Pipe}, "cannot have members"),
    ],
)
def test_an_env_or_a_network_that_does_not_suit_is_refused(given, message):
    with pytest.raises(UsageError, match=message):
        Rig(**{"agent": "ModelBased", "env": toy_envs.AnySpaces} | given)
