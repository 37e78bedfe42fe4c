"""What an update can get wrong without a simulator, it gets wrong before the first step."""

import dataclasses

import keras
import numpy as np
import pytest
from gymnasium import spaces

import exarl_lite
from exarl_lite.agents.building.trial import made_up_rollout
from exarl_lite.learning.train_step import Trainer
from tests import toy_envs
from tests.agents import algorithms
from tests.agents.test_replicas import Pair
from tests.support import BRIEF, Rig

BOX = {"env_kwargs": {"actions": "bounded"}}
WHOLE_EPISODES = {"model_type": "GRU", "trajectory_length": "auto"}
slow = pytest.mark.slow


class Untouched(toy_envs.AnySpaces):
    def step(self, action):
        pytest.fail("The env was stepped.")


def mistyped(terms):
    return terms.targte


def actor_loss_with_a_typo(settings, networks, batch):
    return networks["actor"].now()["maen"]


def networks_with_a_late_actor(settings, actions):
    networks = algorithms.td3_networks(settings, actions)
    return networks | {"actor": dataclasses.replace(networks["actor"], delay=1000)}


class FailsInTraining(keras.layers.Layer):
    def call(self, x, training=False):
        return x * self.rtae if training else x


class FailsToSave(keras.layers.Dense):
    def get_config(self):
        return {"units": self.untis}


def encoder(space):
    return keras.Sequential([keras.layers.Dense(4), FailsInTraining()])


dqn, a3c, ppo = (exarl_lite.Agent(based_on=x, loss=mistyped) for x in ("DQN", "A3C", "PPO"))
same_dqn, same_a3c, same_ppo = (exarl_lite.Agent(based_on=x) for x in ("DQN", "A3C", "PPO"))
late_actor = dataclasses.replace(
    algorithms.td3,
    networks=networks_with_a_late_actor,
    losses={"critic": algorithms.critic_loss, "actor": actor_loss_with_a_typo},
)


@pytest.mark.parametrize(
    ("given", "typo"),
    [
        ({"agent": f"{__name__}:dqn", "teacher": lambda _: 5}, "targte"),
        ({"agent": f"{__name__}:a3c"}, "targte"),
        ({"agent": f"{__name__}:ppo"}, "targte"),
        ({"custom_model": encoder}, "rtae"),
        pytest.param({"custom_model": lambda _: FailsToSave(4)}, "untis", marks=slow),
        pytest.param({"agent": f"{__name__}:dqn", **WHOLE_EPISODES}, "targte", marks=slow),
        pytest.param({"agent": f"{__name__}:ppo", **WHOLE_EPISODES}, "targte", marks=slow),
        pytest.param({"agent": f"{__name__}:late_actor", **BOX}, "maen", marks=slow),
    ],
)
def test_a_typo_is_found_before_the_first_step(train, tmp_path, given, typo):
    with pytest.raises((AttributeError, KeyError), match=typo):
        train(**BRIEF | given, env=Untouched)
    assert not list(tmp_path.glob("*/RUN*"))


MIXED = spaces.Dict(
    count=spaces.Discrete(3, start=2),
    flags=spaces.MultiBinary(3),
    gears=spaces.MultiDiscrete([[2, 3], [4, 5]]),
    level=spaces.Box(0, 1, (), np.float64),
    pixels=spaces.Box(0, 255, (4,), np.uint8),
)


@pytest.mark.parametrize(
    "given",
    [
        {"env": toy_envs.AnySpaces, "env_kwargs": {"observations": MIXED, "actions": "box"}},
        {"env": "gymnasium:make_vec", "env_kwargs": {"id": "CartPole-v1", "num_envs": 3}},
    ],
    ids=["many spaces", "vector env"],
)
def test_made_up_steps_have_the_shapes_and_types_of_real_ones(given):
    rig = Rig(**BRIEF | given, agent="PPO", model_type="GRU")
    real = rig.collect()

    def outline(rollout):
        return [(x.shape, x.dtype) for x in keras.tree.flatten(rig.source.stacker.stack([rollout]))]

    assert outline(made_up_rollout(rig.settings, rig.blueprint, 1, *real.reward.shape)) == outline(
        real
    )


@slow
def test_several_learners_try_a_loss_that_is_not_due_yet():
    pair = Pair(**BRIEF | BOX, agent=f"{__name__}:late_actor", env=toy_envs.AnySpaces)

    def work(_, learner):
        with pytest.raises(KeyError, match="maen"):
            learner.try_update()

    pair.each(work)


@pytest.mark.parametrize(
    ("agent", "given"),
    [
        ("same_ppo", {}),
        pytest.param("same_dqn", {"dropout": 0.1, "batch_norm": True}, marks=slow),
        pytest.param("same_dqn", {"model_type": "GRU", "teacher": lambda _: 5}, marks=slow),
        pytest.param("same_a3c", {"model_type": "LSTM"}, marks=slow),
        pytest.param("same_dqn", WHOLE_EPISODES, marks=slow),
        pytest.param("same_ppo", WHOLE_EPISODES, marks=slow),
    ],
)
def test_a_trial_changes_nothing_and_its_compiled_code_is_reused(monkeypatch, agent, given):
    traces, gradient = [], Trainer.gradient
    monkeypatch.setattr(Trainer, "gradient", lambda *x: traces.append(x) or gradient(*x))

    def trained(*, tries):
        rig = Rig(**BRIEF | given, agent=f"{__name__}:{agent}", env=toy_envs.AnySpaces)
        learner = rig.learner
        if tries:
            learner.try_update()
        traces.clear()
        for _ in range(6):
            learner.add(0, rig.collect())
            learner.learn()
        assert learner.updates and (traces or tries)
        return learner.get_state() | learner.take_metrics()

    plain, tried = trained(tries=False), trained(tries=True)
    np.testing.assert_equal(tried, plain)
    assert not traces or given == WHOLE_EPISODES
