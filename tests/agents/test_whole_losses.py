"""Each learner, from arriving rollouts to its gradient and priorities, against `transcriptions`.

The data is stale, as the actor's weights are not the learner's. It begins mid-episode, and holds
terminations, time limits, padding and illegal actions. `scripts/checks/mutations` shows that these
tests notice a wrong loss.
"""

import numpy as np
import pytest
from keras import ops

from exarl_lite.backend import interface as backend
from exarl_lite.models import layout
from tests import toy_envs
from tests.agents import transcriptions as paper
from tests.support import Rig


class Restricted(toy_envs.AnySpaces):
    def info(self):
        return {"action_mask": self.np_random.permutation(3) < self.np_random.integers(2, 4)}


COMMON = {
    "env": Restricted,
    "n_steps": 9,
    "envs_per_actor": 4,
    "gamma": 0.9,
    "xla": False,
    "dense": [5],
    "lstm_layers": [paper.UNITS],
    "head_dense": [],
    "activation": "tanh",
    "layer_norm": False,
    "normalize_observations": False,
    "max_grad_norm": 1e6,
    "action_smoothing": 0,  # which the papers do not have
}
BETA_1 = 0.9  # Adam's


def moved(weights, seed, spread=0.4):
    noise = np.random.default_rng(seed).normal(0, spread, len(weights))
    return (weights + noise).astype(np.float32)


def named(rig, weights):
    return rig.named(np.asarray(weights, float))


def rms(rollouts):
    return np.sqrt(np.mean([rollout.reward.astype(float) ** 2 for rollout in rollouts]))


def assert_gradient(gradient, loss, at):
    """Along three random directions, by central differences."""
    size = float(np.linalg.norm(gradient))
    for direction in np.random.default_rng(0).normal(size=(3, len(at))):
        slope = (loss(at + 1e-6 * direction) - loss(at - 1e-6 * direction)) / 2e-6
        assert gradient @ direction == pytest.approx(slope, abs=2e-4 * size)


@pytest.mark.parametrize("agent", ["DQN", "R2D2"])
def test_a_q_learner(agent, monkeypatch):
    shape = {"trajectory_length": 4, "burn_in": 3, "return_steps": 3, "huber_delta": 0.5}
    pace = {"update_block": 1, "updates_per_step": 1 / 20, "min_replay_size": 60, "batch_size": 24}
    pace["prefetch"] = False  # or a GPU's learner would draw a second batch
    rig = Rig(**COMMON | shape | pace, agent=agent)  # four rollouts of 20 steps earn one update
    s, learner, buffer = rig.settings, rig.learner, rig.buffer
    actor, online, target = (moved(learner.snapshot().weights, seed) for seed in range(3))
    rig.assign(weights=actor)
    rollouts = [rig.collect() for _ in range(4)]
    for rollout in rollouts:
        learner.add(0, rollout)
    rig.assign(weights=online, target=target)
    steps = {x.observation.tobytes(): x for row in paper.steps_of(rollouts) for x in row}

    batch, keys = buffer.sample(1, 2000)
    firsts = batch.steps.observation[0][0, :, s.burn_in * s.has_memory].astype(float)
    first_of = {key: steps[first.tobytes()] for key, first in zip(keys[0], firsts, strict=True)}
    before = {key: 0.1 + key % 7 for key in first_of}
    buffer.prioritize(np.array(list(before)), np.array(list(before.values())))
    drawn, sample = [], buffer.sample
    monkeypatch.setattr(buffer, "sample", lambda *x: drawn.append(sample(*x)) or drawn[-1])
    learner.learn()
    ((_, (keys,)),) = drawn

    def errors(weights):
        networks = [named(rig, x) for x in (weights, online, target, actor)]
        return [paper.q_errors(first_of[key], *networks, s, rms(rollouts)) for key in keys]

    def loss(weights):
        return paper.q_loss(errors(weights), [before[k] ** s.priority_exponent for k in keys], s)

    assert learner.take_metrics()["loss"] == pytest.approx(loss(online), rel=1e-4)
    assert_gradient(learner.get_state()["gradient_mean"] / (1 - BETA_1), loss, online)

    after = before | {k: paper.priority(x, s) for k, x in zip(keys, errors(online), strict=True)}
    replay = learner.get_replay()
    observations, weights = (np.concatenate(replay[x]) for x in ("observation_0", "priority"))
    held = dict(zip((x.astype(float).tobytes() for x in observations), weights, strict=True))
    np.testing.assert_allclose(
        [held[first_of[key].observation.tobytes()] for key in after],
        np.array(list(after.values())) ** s.priority_exponent,
        rtol=1e-3,
    )

    reached = [first_of[key].future(4)[-1] for key in keys]
    assert any(x.terminal for x in reached) and any(len(x.history()) > 9 for x in reached)
    if s.has_memory:
        assert {len(first_of[key].history()) - 1 for key in keys} >= {0, 2, 4, 6}  # about burn_in
        assert min(map(len, errors(online))) < 4


def stale_rollout(**given):
    """A learner that has been given a mid-episode rollout, which other weights collected."""
    rig = Rig(**COMMON | given, rollout_length=8, entropy_coefficient=0.1)
    actor = moved(rig.learner.snapshot().weights, 0)
    rig.assign(weights=actor)
    rollouts = [rig.collect(), rig.collect()]
    spread = 0.6 if rig.settings.has_memory else 0.25  # so that some ratios pass PPO's cap of 2
    rig.assign(weights=(online := moved(actor, 1, spread)))
    rig.learner.add(0, rollout := rollouts[1])
    rig.learner.learn()
    assert rollout.terminated.any() and rollout.truncated.any() and rollout.episode_step[:, 0].any()
    rows = [row[8:] for row in paper.steps_of(rollouts)]

    def on_it(transcription, weights):
        networks = [named(rig, x) for x in (weights, online, actor)]
        return transcription(rows, rollout.ended, *networks, rig.settings, rms([rollout]))

    return rig.learner, online, on_it


MODELS = {
    "LSTM, discrete": {"model_type": "LSTM", "use_prev_action": False},
    "MLP, box": {"env": toy_envs.AnySpaces, "env_kwargs": {"actions": "box"}, "seed": 1}
    | {"initial_noise": 1},
}


@pytest.mark.parametrize("model", MODELS)
def test_a3c(model):
    learner, online, on_it = stale_rollout(agent="A3C", **MODELS[model])

    def loss(weights):
        return on_it(paper.a3c_loss, weights)

    metrics = learner.take_metrics()
    assert metrics["behaviour_log_ratio"] > 0.1
    assert metrics["loss"] == pytest.approx(loss(online), rel=1e-4)
    assert_gradient(learner.get_state()["gradient_mean"] / (1 - BETA_1), loss, online)


@pytest.mark.parametrize("model", MODELS)
def test_ppo(model):
    """The clip matters only from the second update. A run of one epoch shows where that starts."""
    given = {"agent": "PPO", "trajectory_length": 4, "batch_size": 32, "learning_rate": 0.1}
    once, start, on_it = stale_rollout(**given | MODELS[model], epochs=1)
    twice, _, _ = stale_rollout(**given | MODELS[model], epochs=2)
    second_start = once.snapshot().weights

    def loss(weights):
        return on_it(paper.ppo_loss, weights)[0]

    _, ratio, staleness = on_it(paper.ppo_loss, second_start)
    assert 0.1 < np.mean(abs(ratio - 1) > 0.2) < 0.9 and staleness.min() < 0.7 < 2 < staleness.max()
    metrics = twice.take_metrics()
    assert metrics["loss"] == pytest.approx((loss(start) + loss(second_start)) / 2, rel=1e-4)
    assert metrics["clip_fraction"] == pytest.approx(np.mean(abs(ratio - 1) > 0.2) / 2)
    first_mean, second_mean = (learner.get_state()["gradient_mean"] for learner in (once, twice))
    assert_gradient(first_mean / (1 - BETA_1), loss, start)
    assert_gradient((second_mean - BETA_1 * first_mean) / (1 - BETA_1), loss, second_start)


@pytest.mark.parametrize(
    ("agent", "model_type", "other"),
    [
        ("SAC", "LSTM", {}),
        ("TD3", "MLP", {}),
        ("SAC", "MLP", {}),
        pytest.param("SAC", "LSTM", {"return_steps": 3, "value_bins": 1}, marks=pytest.mark.slow),
        pytest.param("TD3", "LSTM", {}, marks=pytest.mark.slow),
        pytest.param("DDPG", "MLP", {}, marks=pytest.mark.slow),
    ],
)
def test_an_actor_and_its_critics(agent, model_type, other, monkeypatch):
    noise = np.array([0.7, -1.6])
    monkeypatch.setattr(backend, "normal", lambda shape, *_: ops.ones(shape) * noise.astype("f"))
    env = {"env": toy_envs.AnySpaces, "env_kwargs": {"actions": "bounded"}, "min_replay_size": 999}
    shape = {"trajectory_length": 4, "burn_in": 3, "critic_dense": [3], "policy_delay": 1}
    given = {"temperature": 0.3, "learning_rate": 0.05, "update_block": 10, "updates_per_step": 0.5}
    given |= {"target_noise": 0.5} if agent == "TD3" else {}
    rig = Rig(**COMMON | env | shape | given | other, agent=agent, model_type=model_type)
    s, learner = rig.settings, rig.learner
    rig.assign(weights=(collector := moved(learner.snapshot().weights, 0)))
    rollouts = [rig.collect() for _ in range(4)]
    for rollout in rollouts:
        learner.add(0, rollout)
    learner.learn()  # which takes them in, and makes no update yet

    stored = {x: "" if x == "actor" else f"{x}." for x in ("actor", *rig.others)}
    shapes = {x: network.blueprint.weights for x, network in rig.others.items()}
    shapes["actor"] = rig.blueprint.weights
    start = learner.get_state()
    keys = [key for key in start if key.split(".")[-1] in ("weights", "target")]
    start |= {key: moved(start[key], seed, 0.6) for seed, key in enumerate(keys, 1)}
    if agent != "SAC":  # on both sides of where saturation begins to cost
        rig.named(start["weights"])["mean/bias"][0] = 2.5
    rig.assign(**start | {"updates": np.array(3)})  # the temperature learns in every fourth
    batch, _ = rig.buffer.sample(1, 24)
    rig.update(batch, 1)
    end, metrics = learner.get_state(), learner.take_metrics()

    def views(name, weights):
        return layout.views(shapes[name], np.asarray(weights, float))

    before, after = (
        {x: views(x, at[f"{stored[x]}weights"]) for x in stored} for at in (start, end)
    )
    for name, prefix in stored.items():
        if (old := start[f"{prefix}target"]).size:
            before[f"{name} target"] = views(name, old)
            expected = (1 - s.tau) * old + s.tau * end[f"{prefix}weights"]
            np.testing.assert_allclose(end[f"{prefix}target"], expected, atol=1e-6)
    steps = {x.observation.tobytes(): x for row in paper.steps_of(rollouts) for x in row}
    firsts = batch.steps.observation[0][0, :, s.burn_in * s.has_memory].astype(float)
    context = views("actor", collector), s, rms(rollouts), noise
    sequences = [paper.Replayed(steps[first.tobytes()], *context) for first in firsts]
    reached = [x.steps[-1] for x in sequences]
    assert any(x.terminal for x in reached) and any(len(x.history()) > 9 for x in reached)

    losses = (paper.sac_losses if agent == "SAC" else paper.td3_losses)(before, after, s)
    assert losses.keys() == stored.keys()
    for name, of_step in losses.items():

        def loss(weights, name=name, of_step=of_step):
            w = views(name, weights)
            return np.mean([of_step(w, x, t) for x in sequences for t in x.learned])

        at = start[f"{stored[name]}weights"]
        assert metrics[f"{name}_loss"] == pytest.approx(loss(at), rel=1e-4), name
        assert_gradient(end[f"{stored[name]}gradient_mean"] / (1 - BETA_1), loss, at)
