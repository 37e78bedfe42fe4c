"""An agent that runs but does not learn is broken. Runs are seeded, and stop once they succeed."""

import pytest

from exarl_lite import Policy
from tests import toy_envs
from tests.models import user_models
from tests.support import play

AGENTS = ["DQN", "R2D2", "A3C", "PPO"]


@pytest.fixture
def score(train):
    """The saved policy's mean return on 200 episodes that training never saw."""

    def run(env, target, steps=20_000, **settings):
        kwargs = settings.get("env_kwargs", {})
        stop = {"target_return": target, "total_steps": steps}
        # XLA would take longer to compile than most of these take to learn.
        result = train(env=env, **stop, eval_interval=500, eval_episodes=40, xla=False, **settings)
        policy = Policy.load(result.run_dir)
        return sum(play(policy, env(**kwargs), seed)[1] for seed in range(200)) / 200

    return run


@pytest.mark.parametrize(
    "noise",
    [{}, pytest.param({"batch_norm": True, "dropout": 0.1}, marks=pytest.mark.slow)],
    ids=["plain", "noisy"],
)
@pytest.mark.parametrize("agent", ["DQN", "A3C"])
def test_an_lstm_remembers_an_earlier_observation(score, agent, noise):
    assert score(toy_envs.Recall, 1, agent=agent, model_type="LSTM", **noise) >= 0.98


@pytest.mark.slow
def test_an_mlp_cannot(score):
    assert 0.4 < score(toy_envs.Recall, 1, steps=5000, agent="DQN", model_type="MLP") < 0.6


@pytest.mark.slow
@pytest.mark.parametrize("core", ["LSTM", "GRU", "Attention"])
@pytest.mark.parametrize("agent", ["R2D2", "PPO"])
def test_every_core_remembers(score, agent, core):
    assert score(toy_envs.Recall, 1, agent=agent, model_type=core, memory_length=8) >= 0.98


@pytest.mark.slow
def test_use_lstm_gives_a_custom_model_memory(score):
    model = {"use_lstm": True, "custom_model": user_models.plain}
    assert score(toy_envs.Recall, 1, agent="PPO", model=model) >= 0.98


@pytest.mark.slow
def test_the_conv_encoder_learns_an_image_task(score):
    assert score(toy_envs.Quadrant, 1, agent="PPO") >= 0.95


@pytest.mark.parametrize("agent", AGENTS)
@pytest.mark.parametrize("pay", [1e-4, 1e4])
@pytest.mark.slow
def test_defaults_cope_with_rewards_and_observations_of_any_scale(score, agent, pay):
    kwargs = {"pay": pay, "scales": [1e-4, 1e4, 1e3]}
    assert score(toy_envs.Sign, 0.99 * pay, agent=agent, env_kwargs=kwargs) >= 0.97 * pay


@pytest.mark.parametrize("agent", ["R2D2", "PPO"])
@pytest.mark.parametrize("paid", [0, 5], ids=["first step", "last step"])
@pytest.mark.slow
def test_a_reward_on_only_the_first_or_last_step_is_learned(score, agent, paid):
    kwargs = {"length": 6, "paid": paid}
    assert score(toy_envs.Sign, 1, agent=agent, model_type="LSTM", env_kwargs=kwargs) >= 0.95


@pytest.mark.parametrize(
    ("agent", "actions"),
    [
        ("DQN", "multi_discrete"),
        ("R2D2", "multi_binary"),
        ("A3C", "multi_binary"),
        ("PPO", "multi_discrete"),
    ],
)
@pytest.mark.slow
def test_actions_of_several_dimensions_are_learned(score, agent, actions):
    stop = 0.965 if agent == "DQN" else 0.99  # it tries the last few combinations only by chance
    assert score(toy_envs.Match, stop, 40_000, agent=agent, env_kwargs={"actions": actions}) >= 0.95


@pytest.mark.parametrize(
    "settings", [{"agent": "A3C"}, {"agent": "PPO"}, {"convert_action_type": "Discrete"}]
)
@pytest.mark.slow
def test_box_actions_are_learned_far_from_the_origin(score, settings):
    assert score(toy_envs.Aim, -0.15, **settings) >= -0.2
