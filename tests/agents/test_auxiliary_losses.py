"""Losses that read observations and `info`, apply networks, and share a network with others."""

import dataclasses

import keras
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import SyncVectorEnv
from keras import ops

from exarl_lite import Algorithm, Head, Loss, Network, UsageError, built_in
from exarl_lite.data import packing
from exarl_lite.learning.batch import Batch
from exarl_lite.learning.batch_networks import NetworkOnBatch
from exarl_lite.run import checkpoints
from tests import toy_envs
from tests.support import BRIEF, Rig, stored_replay, tensors

WHOLE_EPISODES = {"model_type": "LRU", "trajectory_length": "auto"}


class Meter(toy_envs.Toy):
    """It shows a random level. A step's `info` has twice the level at which the step began."""

    observation_space = spaces.Box(0, 9, (1,))

    def begin(self):
        self.length, self.level = self.np_random.integers(1, 8), 0

    def observe(self):
        self.before, self.level = self.level, np.float32(self.np_random.uniform(1, 9))
        return np.float32([self.level])

    def info(self):
        return {"double": 2 * self.before} | ({"last": 7} if self.t == self.length else {})


def reading(agent, *keys, **changes):
    return dataclasses.replace(built_in(agent), info_keys=keys, **changes)


dqn, a3c, ppo = (reading(agent, "double", "last") for agent in ("DQN", "A3C", "PPO"))
misspelt = reading("DQN", "dobule")


def on_first_batch(rig, rounds=6):
    """What a loss would be given."""
    batches = rig.record_updates()
    for _ in range(rounds):
        rig.feed(1)
        rig.learner.learn()
    batch = tensors(keras.tree.map_structure(lambda x: x[0], batches[-1]))
    bound = rig.passes()
    sequences = rig.source.sequences(batch, bound.statistics)
    network = NetworkOnBatch(rig.acting, bound, sequences, learns=False)
    valid = (
        np.ones(sequences.action.shape[:2], bool) if sequences.valid is None else sequences.valid
    )
    return Batch(sequences, bound, 0, 1), network, np.asarray(valid)


@pytest.mark.parametrize(
    ("agent", "given"),
    [
        ("dqn", {}),
        ("dqn", {"model_type": "GRU"}),
        ("dqn", WHOLE_EPISODES),
        ("a3c", {}),
        ("ppo", {}),
        pytest.param("ppo", WHOLE_EPISODES, marks=pytest.mark.slow),
    ],
)
def test_each_step_reaches_the_loss_with_its_own_info(agent, given):
    plain = {"env": Meter, "normalize_observations": False, "gamma": 0.9}
    batch, _, valid = on_first_batch(Rig(**BRIEF | plain | given, agent=f"{__name__}:{agent}"))
    level, extras = np.asarray(batch.observation)[valid][:, 0], batch.extras
    np.testing.assert_allclose(np.asarray(extras["double"])[valid], 2 * level)
    assert np.asarray(batch.has("double"))[valid].all()
    np.testing.assert_array_equal(extras["last"], 7 * np.asarray(batch.has("last")))
    with pytest.raises(UsageError, match=r"'cost', but its batch has .*double.*info_keys"):
        extras["cost"]


def test_extras_survive_a_checkpoint_and_the_journal_and_are_absent_from_older_steps():
    rig, plain = (Rig(**BRIEF, env=Meter, agent=x) for x in (f"{__name__}:dqn", "DQN"))
    rollout = rig.collect()
    (unpacked,) = packing.from_arrays(packing.as_arrays([rollout], "x"), "x")
    np.testing.assert_equal(unpacked.extras, rollout.extras)
    np.testing.assert_allclose(
        rollout.extras["double"], 2 * rollout.steps.observation[0][:, :-1, 0]
    )
    for before, factor in ((rig, 2), (plain, np.nan)):
        before.feed(3)
        resumed = Rig(**BRIEF, env=Meter, agent=f"{__name__}:dqn")
        resumed.learner.set_replay([stored_replay(before)])
        drawn, _ = resumed.buffer.sample(1, 50)
        expected = factor * drawn.steps.observation[0][:, :, :1, 0]
        np.testing.assert_allclose(drawn.extras["double"], expected)


class Clock(toy_envs.Toy):
    """Its `info` has the number of steps that the episode has taken."""

    def __init__(self, length=5):
        self.length = length

    def info(self):
        return {"time/steps": self.t}


clocked = reading("DQN", "time/steps")


def test_a_key_with_a_slash_survives_a_checkpoint(train):
    run_dir = train(**BRIEF | {"total_steps": 8}, env=Clock, agent=f"{__name__}:clocked").run_dir
    replay = checkpoints.read_part(run_dir, checkpoints.read_manifest(run_dir), "replay-0")
    assert np.nanmax(replay["extras.time/steps"]) == 5


def test_a_copy_whose_episode_ends_while_an_action_is_held_keeps_its_last_info():
    def copies():
        return SyncVectorEnv([lambda: Clock(2), lambda: Clock(9)])

    given = {"env": copies, "envs_per_actor": 1, "action_repeat": 3}
    rollout = Rig(**BRIEF | given, agent=f"{__name__}:clocked").collect()
    assert rollout.extras["time/steps"][:, 0].tolist() == [2, 3]


def test_a_key_that_a_whole_episode_lacks_is_refused():
    rig = Rig(**BRIEF, env=Meter, agent=f"{__name__}:misspelt")
    with pytest.raises(UsageError, match=r"'dobule'.*It had \['double', 'last'\]"):
        rig.feed(4)


def test_the_observation_is_scaled_and_one_hot_and_the_next_one_follows_it():
    given = {"env": toy_envs.AnySpaces, "env_kwargs": {"observations": "tuple"}, "return_steps": 1}
    rig = Rig(**BRIEF | given)
    batch, _, _ = on_first_batch(rig)
    (choice, box), statistics = batch._sequences.steps.observation, rig.passes().statistics
    _, name = (part.name for part in rig.blueprint.spec.env.parts)
    scaled = (box - statistics[f"{name}/mean"]) * statistics[f"{name}/scale"]
    expected = np.concatenate([np.eye(2)[np.asarray(choice)], scaled], axis=-1)
    np.testing.assert_allclose(batch.observation, expected[:, :1], atol=1e-6)
    np.testing.assert_allclose(batch.next_observation, expected[:, 1:], atol=1e-6)


def test_a_network_applied_to_the_batchs_inputs_in_two_pieces_gives_its_usual_heads():
    memory = {"model_type": "GRU", "use_prev_action": True, "use_prev_reward": True, "burn_in": 2}
    env = {"env": toy_envs.AnySpaces, "env_kwargs": {"observations": "everything"}}
    batch, network, _ = on_first_batch(Rig(**BRIEF | memory | env).scramble())
    pieces, state = [], network.state
    for times in (np.s_[:, :1], np.s_[:, 1:]):
        heads, state = network.apply({x: y[times] for x, y in batch.inputs.items()}, state)
        pieces.append(heads["q_values"])
    np.testing.assert_allclose(np.concatenate(pieces, 1), network.now()["q_values"], atol=1e-5)
    with pytest.raises(UsageError, match=r"Give one of \(rows, time, \d+\)"):
        network.apply(batch.observation[:, 0])


def level_networks(settings, actions):
    constant = {
        "q_values": Head(actions.width, constant=True),
        "x": Head("observation", constant=True),
    }
    return {"q": Network(heads=constant), "model": Network(heads={"y": Head(1)})}


def towards(target):
    return lambda _, networks, batch: ops.square(networks["q"].now()["x"][:, :, 0] - target)


def through_the_model(settings, networks, batch):
    """It has a gradient only through the inputs of another network."""
    heads, _ = networks["model"].apply(networks["q"].now()["x"] + 0.5)
    return heads["y"][:, :, 0]


def with_losses(**losses):
    return Algorithm(acting="greedy_q", data="replay", networks=level_networks, losses=losses)


summed = with_losses(q=towards(1), other=Loss(towards(-3), network="q"))
imagining = with_losses(q=through_the_model)
advised = with_losses(q=towards(0), own=Loss(towards(5), network="q", source="imitation"))
renamed = with_losses(
    own=Loss(towards(0), network="q"), q=Loss(towards(5), network="q", source="imitation")
)
misdirected = with_losses(
    q=towards(0), other=Loss(lambda _, nets, batch: nets["model"].now()["y"][:, :, 0], network="q")
)
ONE_UPDATE = BRIEF | {"env": Meter, "update_block": 1, "max_grad_norm": 100, "layer_norm": False}


def after_an_update(agent, **given):
    rig = Rig(**ONE_UPDATE | given, agent=f"{__name__}:{agent}")
    rig.feed(1)
    before = rig.learner.get_state()
    rig.update(rig.buffer.sample(1, 4)[0], 1)
    return rig, before, rig.learner.take_metrics()


def test_losses_of_one_network_are_added_up():
    _, _, metrics = after_an_update("summed")  # x is 0, so the gradient is -2 * 1 + 2 * 3
    assert [metrics[x] for x in ("loss", "other_loss", "gradient_norm")] == [1 + 9, 9, 4]


def test_an_added_loss_that_cannot_train_its_network_is_refused():
    with pytest.raises(UsageError, match="other is for the network q, but never calls its now"):
        after_an_update("misdirected")


def test_a_gradient_flows_through_an_applied_network_and_leaves_it_unchanged():
    rig, before, metrics = after_an_update("imagining", dense=[])
    kernel, _ = before["model.weights"]  # y is kernel * x + bias
    assert metrics["gradient_norm"] == pytest.approx(abs(kernel))
    np.testing.assert_array_equal(rig.learner.get_state()["model.weights"], before["model.weights"])


@pytest.mark.parametrize("agent", ["advised", "renamed"])
def test_a_loss_can_learn_from_the_steps_that_a_teacher_advised(agent):
    given = {"teacher": lambda _: 1, "teacher_steps": 32, "min_replay_size": 32}
    rig = Rig(**ONE_UPDATE | given, agent=f"{__name__}:{agent}")
    rig.feed(2)
    rig.learner.learn()
    assert rig.learner.updates == 16 and not rig.learner.trainer.updates
    # Each of Adam's first steps is as large as its learning rate, which is 0.001 for imitation.
    assert rig.named(rig.learner.snapshot().weights)["x/value"] == pytest.approx(0.016, rel=0.01)
    first, second = rig.named(rig.learner.snapshot().weights)["q_values/value"]
    assert second - first == pytest.approx(2 * 0.016, rel=0.01)  # by the built-in imitation loss
    batch, bound = rig.teaching.draw().batches, rig.passes()
    sequences = rig.teaching.sequences(keras.tree.map_structure(lambda x: x[0], batch), {})
    assert Batch(sequences, bound, 0, 1).has("advice").shape == sequences.action.shape[:2]


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: with_losses(q=Loss(towards(0), network="q", source="logs")), "as its source"),
        (lambda: reading("SAC", "advice"), "other than"),
        (lambda: dataclasses.replace(dqn, info_keys="cost"), "must be a tuple"),
        (lambda: built_in("sac2"), "Use DQN"),
        (lambda: Head("action"), "whole numbers"),
    ],
)
def test_a_wrong_definition_is_refused(make, words):
    with pytest.raises(UsageError, match=words):
        make()
