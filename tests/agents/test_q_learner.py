import keras
import numpy as np
import pytest

from exarl_lite import Policy, RunError
from exarl_lite.agents.behaviours import exploration_rates
from exarl_lite.models.numpy.network import NumpyNetwork
from tests import toy_envs
from tests.support import BRIEF, Rig, settings_of, tensors

BASE = {**BRIEF, "env": toy_envs.AnySpaces}


def one_batch(rig, size=16):
    batches, _ = rig.buffer.sample(1, size)
    return keras.tree.map_structure(lambda x: x[0], batches)


def gradient_of(rig, batch):
    gradient, loss, moved = rig.gradient(batch, rig.learner.shared.normalizer.flat)
    return [np.asarray(x) for x in (gradient, loss.value, loss.priorities, moved.moving)]


@pytest.mark.parametrize("core", ["LSTM", "GRU", "Attention"])
def test_a_replayed_sequence_gives_the_q_values_that_the_actor_saw(core, monkeypatch):
    model = {"agent": "R2D2", "model_type": core, "lstm_layers": [4, 6], "burn_in": 3}
    noise = {"batch_norm": True, "dropout": 0.3}
    rig = Rig(**BASE | model | noise | {"env": toy_envs.Counter}, normalize_observations=False)
    rig.scramble()
    seen, forward = {}, NumpyNetwork.__call__

    def spy(network, steps, state, **options):
        outputs, state = forward(network, steps, state, **options)
        seen.update(zip(map(tuple, steps.observation[0]), outputs["q_values"], strict=True))
        return outputs, state

    monkeypatch.setattr(NumpyNetwork, "__call__", spy)
    for _ in range(8):  # not through the learner: its statistics must stay frozen too
        rig.buffer.add(0, rig.collect())
    batch, passes = one_batch(rig, 32), rig.passes()
    outputs, _ = passes.run("online", tensors(batch.steps), passes.state(tensors(batch.state)))

    start = batch.steps.episode_start.shape[1] - 4 - rig.settings.return_steps
    learned = np.s_[:, start : start + 4]
    keys = batch.steps.observation[0][learned][batch.valid]
    assert keys[:, 1].max() > 12  # some sequences begin long after their episode did
    np.testing.assert_allclose(
        np.asarray(outputs["q_values"])[learned][batch.valid],
        [seen[tuple(key)] for key in keys],
        rtol=1e-3,
        atol=1e-4,
    )


@pytest.mark.parametrize("batch_norm", [False, True])
def test_padding_changes_no_loss_gradient_priority_or_moving_statistic(batch_norm):
    rig = Rig(**BASE, agent="R2D2", burn_in=3, batch_norm=batch_norm, return_steps=2).scramble()
    rig.feed(4)
    batch = one_batch(rig)
    observation = batch.steps.observation[0].copy()
    repeats = (observation[:, 1:] == observation[:, :-1]).all(axis=-1)
    padding = np.column_stack([repeats[:, :3], np.zeros(16, bool), repeats[:, 3:]])
    assert padding[:, :3].any() and not batch.valid.all()
    observation[padding] = 7
    spoilt = batch._replace(
        steps=batch.steps._replace(observation=(observation,)),
        reward=np.where(batch.valid, batch.reward, np.float32(1e3)),
    )
    results = gradient_of(rig, batch)
    assert len(results[3]) == 2 * (8 + 8 + 64) * batch_norm  # each unit's mean and variance
    for clean, dirty in zip(results, gradient_of(rig, spoilt), strict=True):
        np.testing.assert_allclose(dirty, clean, rtol=1e-5, atol=1e-7)


@pytest.mark.parametrize(("double_q", "gap_share"), [(False, 0), (True, 0), (True, 0.25)])
def test_the_target_comes_from_the_best_legal_action(double_q, gap_share):
    plain = {"dueling": False, "normalize_rewards": False, "return_steps": 1, "gamma": 0.5}
    plain |= {"env": toy_envs.Masked, "dense": [], "advantage_learning": gap_share}
    rig = Rig(**BASE | plain, double_q=double_q)
    online, target = np.float32([5, 4, 3, 2, 1]), np.float32([10, 20, 30, 40, 50])
    rig.assign(
        weights=np.r_[np.zeros(5), online], target=np.r_[np.zeros(5), target]
    )  # kernel, bias
    rig.feed(2)
    batch = one_batch(rig)

    legal = batch.steps.action_mask[:, 1]
    chosen = np.where(legal, online if double_q else target, -np.inf).argmax(axis=1)
    goal = batch.reward[:, 0] + batch.discount[:, 0] * target[chosen]
    action = batch.action[:, 0, 0]
    gap = np.where(batch.steps.action_mask[:, 0], target, -np.inf).max(axis=1) - target[action]
    expected = np.abs(goal - gap_share * gap - online[action])
    np.testing.assert_allclose(gradient_of(rig, batch)[2], expected, rtol=1e-6)


def test_gradients_are_clipped_and_the_target_moves_by_tau():
    clipped = {"max_grad_norm": 1e-4, "adam_epsilon": 1.0, "learning_rate": 1000}
    rig = Rig(**BASE | clipped | {"update_block": 1}, target_update_interval=1, tau=0.25)
    trainer = rig.learner.trainer
    before = trainer.weights
    rig.feed(3)
    rig.learner.learn()
    step = trainer.weights - before
    # With a huge epsilon, Keras's first Adam step is learning_rate * sqrt(1 - beta_2) * gradient.
    assert np.linalg.norm(step) == pytest.approx(1000 * 0.001**0.5 * 1e-4, rel=1e-2)
    np.testing.assert_allclose(trainer.get_state()["target"] - before, 0.25 * step, atol=1e-6)


@pytest.mark.parametrize(("horizon", "kept"), [(0, 0), (1, np.exp(-2)), (500, np.exp(-1))])
@pytest.mark.parametrize("gpu", [None, "one that keeps the mean as a tensor"])
def test_the_saved_weights_are_a_running_mean_and_actors_get_the_latest(
    horizon, kept, gpu, monkeypatch
):
    monkeypatch.setattr("exarl_lite.backend.interface.gpu_name", lambda: gpu)
    rig = Rig(**BASE, weight_averaging=horizon)
    rig.feed(4)
    rig.learner.learn()
    before = rig.learner.policy().weights
    rig.feed(1)
    rig.learner.learn()  # updates 7 and 8; this early, the horizon is at most a quarter of 8
    latest = rig.learner.trainer.weights
    assert np.array_equal(rig.learner.snapshot().weights, latest)
    for mean in (rig.learner.policy().weights, rig.learner.get_state()["averaged_weights"]):
        assert isinstance(mean, np.ndarray) and mean.dtype == np.float32
        np.testing.assert_allclose(mean, kept * before + (1 - kept) * latest, atol=1e-6)


def test_a_loss_that_is_not_finite_stops_the_run():
    rig = Rig(**BASE)
    rig.feed(2)
    rig.assign(weights=np.full_like(rig.learner.trainer.weights, 1e30))
    with pytest.raises(RunError, match=r"loss is (nan|inf) by update 2, at env step 32"):
        rig.learner.learn()


@pytest.mark.parametrize(
    ("agent", "model_type"), [("DQN", "MLP"), ("R2D2", "LSTM"), ("A3C", "MLP"), ("PPO", "LSTM")]
)
@pytest.mark.parametrize(("length", "value"), [(10**9, 10), (1, 1)], ids=["cut off", "terminates"])
@pytest.mark.slow
def test_a_time_limit_is_not_a_termination(train, agent, model_type, length, value):
    """Reward 1 forever is worth 1 / (1 - 0.9), even in episodes that are cut off after 3 steps."""
    quick = {"target_update_interval": 8, "updates_per_step": 0.25, "update_block": 16}
    result = train(
        **BRIEF | quick | {"total_steps": 3000, "eval_episodes": 0, "epochs": 4},
        agent=agent,
        model_type=model_type,
        env=toy_envs.Ones,
        env_kwargs={"length": length},
        n_steps=3,
        gamma=0.9,
        learning_rate=0.005,
    )
    decision = Policy.load(result.run_dir).decide([0.0])
    learned = decision.value if decision.q_values is None else decision.q_values.max()
    assert learned == pytest.approx(value, rel=0.1)


@pytest.mark.parametrize(
    ("schedule", "expected"),
    [
        ("linear", [1, 0.81, 0.41, 0.01, 0.01]),
        ("exponential", [1, 0.81, 0.09, 0.01, 0.01]),
        ("hyperbolic", [1, 0.81, 2 / (1 / 0.81 + 100), 0.01, 0.01]),
    ],
)
def test_epsilon_follows_the_env_steps_of_the_whole_run(schedule, expected):
    decay = {"epsilon": 0.81, "epsilon_min": 0.01, "epsilon_decay_steps": 1000}
    warming, decaying = (
        settings_of(**decay, epsilon_schedule=schedule, min_replay_size=size) for size in (100, 0)
    )
    rates = [exploration_rates(decaying, steps, 1)[0] for steps in (0, 500, 1000, 9999)]
    assert [exploration_rates(warming, 99, 1)[0], *rates] == pytest.approx(expected)


def test_r2d2_explores_along_the_papers_ladder():
    rates = exploration_rates(settings_of(agent="R2D2", epsilon=0.4), 10**6, 8)
    assert rates == pytest.approx([0.4**power for power in range(1, 9)])
