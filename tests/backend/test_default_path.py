"""Every built-in agent as a user first runs it: with its default settings, and compiled by XLA.

Most other tests turn XLA off, because compiling takes longer than their training. These tests show
that XLA makes the same updates, so what the others find holds for the default path too.
"""

import keras
import numpy as np
import pytest
import tensorflow as tf

from exarl_lite import Policy
from exarl_lite.agents.table import BUILT_IN
from exarl_lite.backend import interface as backend
from exarl_lite.run import training
from tests.support import play
from tests.toy_envs import Aim, Recall, Sign

pytestmark = pytest.mark.skipif(keras.backend.backend() == "jax", reason="JAX always uses XLA")

# For each env: the return at which a run stops, and one that counts as learned.
# Chance earns 0.5, or -1 on Aim.
TARGETS = {Sign: (1, 0.97), Recall: (1, 0.97), Aim: (-0.15, -0.2)}
RUNS = [
    ("DQN", Sign, {}),
    ("R2D2", Recall, {}),
    ("A3C", Sign, {}),
    ("PPO", Aim, {}),
    ("SAC", Aim, {}),
    ("TD3", Aim, {}),
    ("DDPG", Aim, {}),
    ("ModelBased", Aim, {}),
    ("SAC", Aim, {"model_type": "LSTM"}),
]


def test_every_agent_that_learns_is_among_the_runs():
    assert {agent for agent, _, model in RUNS if not model} == BUILT_IN.keys() - {"random"}


def normal_as_under_xla(shape, key, count, normal=backend.normal):
    """TensorFlow draws other numbers from the same seed when XLA compiles the draw."""
    draw = tf.function(lambda *x: normal(shape, *x), jit_compile=True, autograph=False)
    return draw(key, count)


@pytest.fixture
def xla_flags(monkeypatch):
    """Whether XLA was asked for, for each function that the learner has compiled."""
    flags, compiled = [], backend.compiled
    monkeypatch.setattr(
        backend, "compiled", lambda f, **given: flags.append(given["xla"]) or compiled(f, **given)
    )
    return flags


@pytest.fixture
def first_changes(monkeypatch):
    """For each run: the first change that its learner makes to the weights that act."""
    changes, make_learning = [], training.make_learning

    def watched(*arguments, **named):
        learning = make_learning(*arguments, **named)
        learner = learning.learner
        before, learn = learner.snapshot().weights, learner.learn

        def learn_and_note():
            learn()
            if (change := learner.snapshot().weights - before).any():
                changes.append(change)
                learner.learn = learn

        learner.learn = learn_and_note
        return learning

    monkeypatch.setattr(training, "make_learning", watched)
    return changes


@pytest.mark.parametrize(
    ("agent", "env", "model"),
    [
        pytest.param(
            agent,
            env,
            model,
            id="-".join([agent, *model.values()]),
            marks=[] if agent == "DQN" else pytest.mark.slow,
        )
        for agent, env, model in RUNS
    ],
)
def test_it_learns_under_xla_and_begins_with_the_updates_that_it_makes_without(
    train, monkeypatch, xla_flags, first_changes, agent, env, model
):
    target, learned = TARGETS[env]
    given = {"agent": agent, "env": env, **model, "total_steps": 20_000}
    interval = 100 if env is Aim else 500  # a step is an episode there, and brings many updates
    result = train(**given, target_return=target, eval_interval=interval, eval_episodes=40)
    assert xla_flags and all(xla_flags)
    policy = Policy.load(result.run_dir)
    assert np.mean([play(policy, env(), seed)[1] for seed in range(200)]) >= learned

    def stop_after_the_first_change(event):
        if len(first_changes) == 2:
            event.stop()

    monkeypatch.setattr(backend, "normal", normal_as_under_xla)
    train(**given, xla=False, eval_episodes=0, callbacks=stop_after_the_first_change)
    compiled, plain = first_changes
    assert np.linalg.norm(compiled - plain) < 0.01 * np.linalg.norm(plain)
