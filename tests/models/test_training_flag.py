"""With batch norm and dropout on, only the differentiated pass is in training mode."""

import keras
import numpy as np
import pytest

from exarl_lite import Policy
from tests import toy_envs
from tests.support import BRIEF, Rig, tensors

NOISY = {**BRIEF, "env": toy_envs.AnySpaces, "batch_norm": True, "dropout": 0.5}


def moving(rig, weights):
    return np.concatenate([rig.named(weights)[name] for name in rig.network.moving])


@pytest.mark.parametrize("model_type", ["MLP", "LSTM"])
def test_acting_twice_on_one_observation_gives_equal_outputs(tmp_path, model_type):
    policy = Policy.load(Rig(**NOISY, model_type=model_type).scramble().save(tmp_path))
    first = policy.decide(np.ones(4)).q_values
    policy.reset()
    assert np.array_equal(policy.decide(np.ones(4)).q_values, first)


def test_only_the_differentiated_pass_is_noisy():
    rig = Rig(**NOISY, model_type="LSTM").scramble()
    passes = rig.passes()
    inputs = tensors(rig.collect().steps), passes.state(tensors(np.zeros((2, 16), "f")))
    before = rig.learner.trainer.weights
    online, again, trained = (
        np.asarray(passes.run(mode, *inputs)[0]["q_values"])
        for mode in ("online", "online", "train")
    )
    assert np.array_equal(online, again)
    assert np.array_equal(*(passes.run("target", *inputs)[0]["q_values"] for _ in range(2)))
    assert not np.allclose(online, trained)
    assert np.array_equal(rig.learner.trainer.weights, before)


def test_moving_statistics_change_only_in_updates_and_reach_actors_and_the_target():
    rig = Rig(**NOISY, model_type="LSTM", target_update_interval=4)
    trainer = rig.learner.trainer
    initial = moving(rig, trainer.weights)
    rig.feed(2)
    assert np.array_equal(moving(rig, trainer.weights), initial)

    rig.learner.learn()
    assert rig.learner.updates == 2
    assert not np.allclose(moving(rig, rig.learner.snapshot().weights), initial)
    assert np.array_equal(moving(rig, trainer.get_state()["target"]), initial)

    rig.feed(1)
    rig.learner.learn()
    assert np.array_equal(trainer.get_state()["target"], rig.learner.snapshot().weights)


def test_each_update_draws_new_dropout():
    rig = Rig(**NOISY | {"batch_norm": False, "learning_rate": 1e-12})
    rig.feed(2)
    batch, _ = rig.buffer.sample(1, 8)
    twice = keras.tree.map_structure(lambda x: np.concatenate([x, x]), batch)
    errors = np.concatenate([rig.update(twice, 2) for _ in range(2)])
    assert len(np.unique(errors.round(5), axis=0)) == 4


@pytest.mark.parametrize("agent", ["A3C", "PPO"])
def test_the_probability_ratio_is_1_at_zero_lag(agent):
    rig = Rig(
        **NOISY | {"epochs": 1, "use_prev_reward": True},
        agent=agent,
        model_type="LSTM",
        clip_range=1e-4,
    ).scramble()
    for _ in range(3):
        rig.feed(1)
        rig.learner.learn()
    metrics = rig.learner.take_metrics()
    assert rig.learner.updates == 3
    assert metrics["behaviour_log_ratio"] < 1e-5
    assert agent == "A3C" or metrics["clip_fraction"] == 0
