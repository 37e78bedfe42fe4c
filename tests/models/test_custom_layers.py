import keras
import numpy as np
import pytest
import tensorflow as tf

from exarl_lite import Policy, UsageError
from exarl_lite.workflows.messages import Setup
from tests import toy_envs
from tests.models import user_models
from tests.support import BRIEF, ROOT, Rig, tensors

BASE = {**BRIEF, "env": toy_envs.AnySpaces, "agent": "PPO", "model_type": "LSTM"}
OWN_CORE = f"{ROOT}/examples/custom_core.py:OneGateCell"


def critic_in_keras(rig, rollout, run="online"):
    passes = rig.passes()
    outputs, _ = passes.run(run, tensors(rollout.steps), passes.state(tensors(rollout.state)))
    return np.asarray(outputs["value"])[..., 0]


@pytest.mark.parametrize(
    "model",
    [
        {"custom_model": user_models.plain, "custom_model_config": {"width": 3}},
        {"custom_model": user_models.plain, "model_type": "Attention"},
        {"custom_model": user_models.for_dict, "env_kwargs": {"observations": "dict"}},
        {"model_type": OWN_CORE, "lstm_layers": [4, 5]},
        {"custom_model": user_models.random_features},
    ],
)
@pytest.mark.slow
def test_the_learner_sees_what_the_actor_did(model):
    rig = Rig(**BASE | model).scramble()
    for _ in range(2):
        rig.feed(1)
        rig.learner.learn()
    assert rig.learner.take_metrics()["behaviour_log_ratio"] < 1e-5


def test_a_custom_model_is_in_training_mode_only_where_it_is_differentiated(tmp_path):
    rig = Rig(**BASE | {"model_type": "MLP", "dense": []}, custom_model=user_models.flag_as_feature)
    rollout = rig.collect()._replace(state=np.zeros((2, 0), "f"))
    kernel = rig.named(rig.learner.trainer.weights)["value/kernel"]
    np.testing.assert_allclose(critic_in_keras(rig, rollout, "train"), kernel.sum(), rtol=1e-5)
    assert (critic_in_keras(rig, rollout, "online") == 0).all()
    policy = Policy.load(rig.save(tmp_path), custom_model=user_models.flag_as_feature)
    assert policy.decide(np.ones(4)).value == 0


@pytest.mark.slow
def test_a_custom_models_constraint_holds_after_an_update():
    rig = Rig(**BASE, custom_model=lambda space: keras.layers.Dense(8, kernel_constraint="non_neg"))
    rig.feed(1)
    rig.learner.learn()
    kernel = rig.named(rig.learner.trainer.weights)["custom_model/0"]
    assert kernel.min() == 0 < kernel.max()


def test_a_custom_models_regulariser_joins_the_loss():
    rig = Rig(**BASE, custom_model=user_models.plain).scramble()
    passes, rollout = rig.passes(), rig.collect()
    passes.run("train", tensors(rollout.steps), passes.state(tensors(rollout.state)))
    kernel = rig.named(rig.learner.trainer.weights)["custom_model/0"]
    assert float(passes.penalty) == pytest.approx(0.1 * np.square(kernel).sum(), rel=1e-5)


@pytest.mark.parametrize(
    ("model", "message"),
    [
        ({"custom_model": lambda space: keras.layers.Reshape((2, 2))}, r"gives \(None, 2, 2\)"),
        ({"custom_model": lambda space: "a net"}, "must return a Keras layer or model, not str"),
        ({"custom_model": lambda space: keras.layers.Conv2D(2, 2)}, r"cannot take.*\(None, 4\)"),
        ({"custom_model": user_models.plain, "custom_model_config": {"wdth": 3}}, "wdth"),
        ({"custom_model": user_models.unseeded_features}, "generator of its own"),
        ({"model_type": "tests.models.user_models:noisy_cell"}, "holds dropout or batch norm"),
        ({"model_type": "keras.layers:Dense"}, "must return a Keras RNN cell"),
    ],
)
def test_a_custom_layer_that_does_not_fit_is_refused_when_built(model, message):
    with pytest.raises(UsageError, match=message):
        Rig(**BASE | model)


@pytest.mark.parametrize(
    ("model", "code"),
    [
        ({"custom_model": user_models.plain}, {}),
        ({"model_type": "keras.layers:GRUCell"}, {}),
        ({"custom_model": user_models.own_class}, {"custom_model": user_models.own_class}),
        ({"custom_model": user_models.with_lambda}, {"custom_model": user_models.with_lambda}),
        (
            {"custom_model": user_models.random_features},
            {"custom_model": user_models.random_features},
        ),
        ({"model_type": OWN_CORE}, {"custom_core": OWN_CORE}),
    ],
)
def test_a_saved_policy_runs_the_users_code_only_when_it_is_named(tmp_path, model, code):
    rig = Rig(**BASE | model, env_kwargs={"observations": "vector"}, normalize_rewards=False)
    rollout = rig.collect()
    folder = rig.scramble().save(tmp_path)
    if code:
        with pytest.raises(UsageError, match=rf"never runs code unasked.*{next(iter(code))}="):
            Policy.load(folder)
    value = Policy.load(folder, **code).decide(rollout.steps.observation[0][0, 0]).value
    assert value == pytest.approx(critic_in_keras(rig, rollout)[0, 0], abs=1e-5)


def test_code_that_has_changed_since_training_is_refused(tmp_path):
    folder = Rig(**BASE, custom_model=user_models.own_class).save(tmp_path)
    with pytest.raises(UsageError, match=r"expected .*\(4, 5\).*given \(4, 9\)"):
        Policy.load(folder, custom_model=lambda space: user_models.Doubled(9))


def test_actors_that_build_the_same_layers_do_not_share_random_numbers():
    rig, drawn = Rig(actors=2, **BRIEF, model_type="keras.layers:SimpleRNNCell"), set()
    for actor in rig.actors:
        actor.handle(Setup(rig.blueprint))
        drawn |= {float(keras.random.uniform(())), float(tf.random.uniform(()))}
    assert len(drawn) == 4
