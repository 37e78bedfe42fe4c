"""The public `Algorithm`: its settings, several networks, and the messages for a wrong one."""

import dataclasses
import json

import jsonschema
import keras
import numpy as np
import pydantic
import pytest

import exarl_lite
from driver.main import main
from exarl_lite import Head, Network, Policy, UsageError
from exarl_lite.agents.configure import configure
from exarl_lite.config.files import write_config
from tests import toy_envs
from tests.agents import algorithms
from tests.support import BRIEF, Rig, play, settings_of

TD3, ONE_STEP, ASSORTED = (f"tests.agents.algorithms:{x}" for x in ("td3", "one_step", "assorted"))
BOX = {"env": "tests.toy_envs:AnySpaces", "env_kwargs": {"actions": "bounded"}}


@pytest.mark.parametrize(
    ("key", "text", "expected"),
    [
        ("count", "1e3", 1000),
        ("widths", "4,5", [4, 5]),
        ("widths", "[]", []),
        ("options", '{"a": 1}', {"a": 1.0}),
        ("limit", "null", None),
        ("mode", "fancy", algorithms.Mode.FANCY),
        ("huber_delta", "text", "text"),
        ("discount", "0.25", 0.25),
        ("mem_length", "9", 9),
    ],
)
def test_its_own_keys_are_read_and_stored_like_any_other(tmp_path, key, text, expected):
    settings, notices, *_ = configure(None, {"agent": ASSORTED, key: text})
    assert getattr(settings, key) == expected and not notices
    assert (settings.gamma, settings.buffer_capacity) == (0.99, 100_000)
    write_config(tmp_path / "config.json", settings)
    assert configure(tmp_path, {})[:2] == (settings, [])


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"count": 0}, "count cannot be 0: must be greater"),
        ({"count": True}, "count cannot be True"),
        ({"coutn": 1}, "Did you mean count"),
        ({"count": 7}, "count and mem_length must differ"),
        ({"agent": "DQN", "count": 1}, "Unknown setting 'count'"),
    ],
)
def test_a_wrong_value_of_its_own_key_is_named(given, message):
    with pytest.raises(UsageError, match=message):
        settings_of(**{"agent": ASSORTED} | given)


def test_its_defaults_follow_the_model_and_lie_on_those_of_its_data():
    mlp, lstm = (settings_of(agent=ONE_STEP, model_type=x) for x in ("MLP", "LSTM"))
    assert (mlp.learning_rate, lstm.learning_rate, lstm.activation) == (0.01, 0.005, "tanh")
    (notice,) = configure(None, {"agent": ONE_STEP, "clip_range": 1, "tau": 1}).notices
    assert notice.startswith("clip_range, tau have no effect")


def test_the_random_workflow_takes_a_config_with_its_keys():
    settings, (notice,), *_ = configure(None, {"agent": ASSORTED, "count": 2, "workflow": "random"})
    assert not settings.learns and "agent, count have no effect" in notice


def test_the_schema_can_hold_its_keys(capsys):
    assert main(["schema", "--agent", ASSORTED]) == 0
    schema = json.loads(capsys.readouterr().out)
    assert schema["properties"]["count"]["description"] == "How many. Default: 3."
    validator = jsonschema.Draft7Validator(schema)
    assert validator.is_valid({"mode": "fancy"}) and not validator.is_valid({"mode": "other"})


def test_random_is_an_agent_too(train):
    runs = [train(total_steps=300, **x) for x in ({"agent": "random"}, {"workflow": "random"})]
    assert runs[0].updates == 0 and runs[0].eval_return == runs[1].eval_return > 0


def test_each_network_keeps_its_own_period_rate_and_target():
    rates = {"learning_rate": 1e-3, "max_grad_norm": 1e6, "adam_epsilon": 1e-12, "tau": 0.25}
    rig = Rig(**BRIEF | BOX | rates | {"update_block": 1}, agent=TD3)
    rig.feed(3)
    states, metrics = [rig.learner.get_state()], []
    for _ in range(2):
        rig.update(rig.buffer.sample(1, 8)[0], 1)
        states.append(rig.learner.get_state())
        metrics.append(rig.learner.take_metrics())

    def change(name, update):
        return states[update][name] - states[update - 1][name]

    # Adam's first step is its learning rate, in each weight that has a gradient.
    assert abs(change("critic.weights", 1)).max() == pytest.approx(0.01, rel=1e-3)
    assert not change("weights", 1).any() and not change("target", 1).any()
    assert abs(change("weights", 2)).max() == pytest.approx(0.001, rel=1e-3)
    np.testing.assert_allclose(change("target", 2), change("weights", 2) / 4, atol=1e-6)
    np.testing.assert_allclose(
        change("critic.target", 1), change("critic.weights", 1) / 4, atol=1e-6
    )
    assert "actor_loss" not in metrics[0] and metrics[1]["one"] == 1
    assert metrics[0]["noise"] != metrics[1]["noise"]
    assert rig.learner.snapshot().weights.size == states[0]["weights"].size


@pytest.mark.parametrize("model_type", ["MLP", "LSTM"])
@pytest.mark.slow
def test_fused_updates_of_several_networks_are_those_made_one_at_a_time(model_type):
    given = BRIEF | BOX | {"model_type": model_type, "adam_epsilon": 0.01, "batch_norm": True}
    fused, single = (Rig(**given, agent=TD3) for _ in range(2))
    fused.feed(3)
    batches, _ = fused.buffer.sample(4, 8)
    priorities = fused.update(batches, 4)
    for i in range(4):
        one = keras.tree.map_structure(lambda x, i=i: x[i : i + 1], batches)
        np.testing.assert_allclose(single.update(one, 1)[0], priorities[i], rtol=1e-3)
    for name, expected in fused.learner.trainer.get_state().items():
        np.testing.assert_allclose(single.learner.get_state()[name], expected, atol=1e-5)
    assert fused.learner.take_metrics()["one"] == 1


@pytest.mark.slow
def test_an_actor_and_twin_critics_learn_box_actions_and_resume(train):
    given = {"agent": TD3, "env": toy_envs.Aim, "min_replay_size": 300, "eval_interval": 500}
    result = train(**given, total_steps=2500, dense=[32])
    policy = Policy.load(result.run_dir)
    assert np.mean([play(policy, toy_envs.Aim(), seed)[1] for seed in range(100)]) > -0.2
    assert "Its network critic" in (result.run_dir / "model.txt").read_text()

    with pytest.raises(UsageError, match=r"q1 of critic is \(1,\) after \[9\], but .* \[32\]"):
        exarl_lite.resume(result.run_dir, critic_widths=[9])
    (before,) = map(np.load, result.run_dir.glob("checkpoint/*/learner/critic.weights.npy"))
    exarl_lite.resume(result.run_dir, xla=False, smoothing=0.2)
    (after,) = map(np.load, result.run_dir.glob("checkpoint/*/learner/critic.weights.npy"))
    assert np.array_equal(before, after)


def test_one_on_rollouts_learns_to_remember_and_keeps_its_frozen_keys(train):
    stop = {"target_return": 1, "total_steps": 30_000, "eval_interval": 500, "eval_episodes": 40}
    result = train(agent=ASSORTED, model_type="GRU", env=toy_envs.Recall, xla=False, **stop)
    assert result.stop_reason == "target_return"
    with pytest.raises(UsageError, match="layout is 2, but the checkpoint was made with 1"):
        exarl_lite.resume(result.run_dir, layout=2)


def one(**options):
    return lambda _, x: {
        "net": Network(**{"heads": {"logits": Head(x.width), "value": Head(1)}} | options)
    }


def with_heads(**heads):
    return {"networks": one(heads={"logits": Head(2), "value": Head(1)} | heads)}


def losing(function, **changes):
    return {
        "losses": {"net": lambda _, networks, batch: function(networks["net"], batch)},
        **changes,
    }


def keys(**fields):
    return {"settings": pydantic.create_model("Mine", **fields)}


def refuses(settings):
    raise ValueError(f"gamma {settings.gamma} is too high")


def value(outputs):
    return outputs["value"][:, :, 0]


WRONG = {
    "data cannot be 'online'": lambda: {"data": "online"},
    "losses must be a dict": lambda: {"losses": algorithms.reinforce_loss},
    "networks must be a function": lambda: {"networks": {}},
    "must be a pydantic.BaseModel": lambda: {"settings": {"a": 1}},
    "gamma, which is a setting already": lambda: keys(gamma=(float, 1)),
    "config, a reserved name": lambda: keys(config=(int, 1)),
    "keys are in lower-case": lambda: keys(Alpha=(int, 1)),
    "without a default": lambda: keys(alpha=(int, ...)),
    "Unknown setting 'gama' in default for": lambda: {"defaults": {"gama": 1}},
    "gamma 0.99 is too high": lambda: {"check": refuses},
    "acting cannot be 'boltzmann'": lambda: {"acting": "boltzmann"},
    "needs a Box of actions": lambda: {"acting": "gaussian"},
    "cannot call": lambda: {"networks": lambda settings: {}},
    "must give a dict of Network": lambda: {"networks": lambda *_: {"a/b": None}},
    "a loss for 'other'": lambda: {"losses": {"other": print}},
    "that one needs a loss": lambda: {"losses": {}},
    "go together": lambda: {"acting": "uniform"},
    "cannot take an action": lambda: {"networks": one(takes_action=True)},
    "target network needs data": lambda: {"networks": one(target=True)},
    "period must be": lambda: {"networks": one(period=0)},
    "needs a head q_values": lambda: {"networks": one(dueling=True)},
    "needs a head logits": lambda: with_heads(logits=Head(5)),
    "the head value to be": lambda: with_heads(value=Head(2)),
    "dense_0, but that name is taken": lambda: with_heads(dense_0=Head(1)),
    "whole numbers from 1": lambda: with_heads(extra=Head((2, 0))),
    "needs probabilities": lambda: {"acting": "greedy_q", **with_heads(q_values=Head(2))},
    "never calls its now": lambda: losing(lambda net, batch: batch.reward),
    "loss must give a value per step": lambda: losing(lambda net, _: net.now()["value"]),
    "extra must give a value per step": lambda: losing(
        lambda net, _: {"loss": value(net.now()), "extra": net.now()["logits"]}
    ),
    "asks for batch.advantage": lambda: losing(lambda _, batch: batch.advantage),
    "a target that net does not have": lambda: losing(lambda net, _: net.next(target=True)),
    "not made with takes_action": lambda: losing(lambda net, batch: net.now(batch.action)),
    "minibatches have none": lambda: losing(lambda net, _: net.next(), data="minibatches"),
}


@pytest.mark.parametrize("message", WRONG)
def test_a_wrong_algorithm_is_told_what_to_change(monkeypatch, message):
    with pytest.raises(UsageError, match=message):
        wrong = dataclasses.replace(algorithms.one_step, **WRONG[message]())
        monkeypatch.setattr(algorithms, "one_step", wrong)
        rig = Rig(**BRIEF, agent=ONE_STEP)
        rig.feed(1)
        rig.learner.learn()
