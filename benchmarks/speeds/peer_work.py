"""The peers' side of each comparison, run in their own venv.

Usage: python -m benchmarks.speeds.peer_work WORK PEER [SEED]
"""

from __future__ import annotations

import importlib
import sys
from typing import Any

import gymnasium
import numpy as np
import torch
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from stable_baselines3.common.vec_env import VecEnv, VecNormalize, sync_envs_normalization

from benchmarks.speeds.turns import Turns
from examples import no_velocity


class Trunk(BaseFeaturesExtractor):
    """64-64, shared by the actor and the critic, as ours is."""

    def __init__(self, space: Any) -> None:
        super().__init__(space, 64)
        linear, tanh = torch.nn.Linear, torch.nn.Tanh
        self.layers = torch.nn.Sequential(linear(4, 64), tanh(), linear(64, 64), tanh())

    def forward(self, observations: torch.Tensor) -> torch.Tensor:
        return self.layers(observations)


class Copies(VecEnv):
    """Gymnasium's NumPy CartPole. The step that resets a copy is passed on like any other."""

    def __init__(self, count: int) -> None:
        self._env = env = gymnasium.make_vec("CartPole-v1", count, "vector_entry_point")
        super().__init__(count, env.single_observation_space, env.single_action_space)
        self._infos: list[dict[str, Any]] = [{} for _ in range(count)]

    def reset(self) -> Any:
        return self._env.reset()[0]

    def step_async(self, actions: Any) -> None:
        self._actions = actions

    def step_wait(self) -> Any:
        observations, rewards, terminated, truncated, _ = self._env.step(self._actions)
        return observations, rewards, terminated | truncated, self._infos

    def get_attr(self, name: str, indices: Any = None) -> list[Any]:
        return [getattr(self._env, name)] * self.num_envs

    close = set_attr = env_method = env_is_wrapped = None  # training calls none of these


def build(work: str, peer: Any) -> tuple[Any, int]:
    """The model, and the env steps that it takes between two looks at the clock."""
    if work.startswith("dqn"):
        every = int(work.partition("_")[2])
        pace = {"train_freq": every, "gradient_steps": every, "target_update_interval": 100}
        replay = {"batch_size": 32, "learning_starts": 1000, "buffer_size": 100_000}
        greedy = {"exploration_initial_eps": 0.05, "exploration_final_eps": 0.05}
        shape = {"policy_kwargs": {"net_arch": [64, 64]}}
        return peer.DQN("MlpPolicy", "CartPole-v1", **pace, **replay, **greedy, **shape), 256
    if work.startswith("sac"):
        size = int(work.partition("_")[2])
        pace = {"train_freq": 16, "gradient_steps": 16, "learning_starts": 500, "batch_size": size}
        shape = {"policy_kwargs": {"net_arch": [size, size]}}
        return peer.SAC("MlpPolicy", "Pendulum-v1", **pace, **shape), 16
    envs = Copies(256) if work == "ppo_copies" else make_vec_env("CartPole-v1", 8)
    shared = {"features_extractor_class": Trunk, "net_arch": []}
    if work == "a2c":
        return peer.A2C(
            "MlpPolicy", envs, n_steps=5, use_rms_prop=False, policy_kwargs=shared
        ), 1000
    rounds = {"n_steps": 128, "batch_size": 256, "n_epochs": 4}
    if work == "ppo_copies":
        rounds |= {"n_steps": 32, "batch_size": 2048}
    if work == "ppo_lstm":
        shared |= {"lstm_hidden_size": 64, "shared_lstm": True, "enable_critic_lstm": False}
        return peer.RecurrentPPO("MlpLstmPolicy", envs, **rounds, policy_kwargs=shared), 1024
    if peer.__name__ == "sbx":  # it cannot share layers, so its critic gets none
        shared = {"net_arch": {"pi": [64, 64], "vf": []}}
    return peer.PPO("MlpPolicy", envs, **rounds, policy_kwargs=shared), 1024


def train(work: str, peer: Any) -> None:
    turns = Turns()
    model, steps = build(work, peer)
    model.learn(2000)
    while True:
        turns(model.num_timesteps)
        model.learn(steps, reset_num_timesteps=False)


def act(peer: Any) -> None:
    shape = {"lstm_hidden_size": 64, "net_arch": [64, 64]}
    model = peer.RecurrentPPO("MlpLstmPolicy", "CartPole-v1", policy_kwargs=shape)
    state, start, turns, done = None, np.array([False]), Turns(), 0
    observations = np.random.default_rng(0).normal(size=(200, 4)).astype(np.float32)
    while True:
        for observation in observations:
            _, state = model.predict(observation, state, start, deterministic=True)
        turns(done := done + len(observations))


class Evaluation(BaseCallback):
    """As ours: training stops once two batches of 10 greedy episodes in a row reach the mark."""

    def __init__(self, envs: VecEnv, interval: int, mark: float) -> None:
        super().__init__()
        self._envs, self._interval, self._mark, self._due = envs, interval, mark, interval

    def _on_step(self) -> bool:
        if self.num_timesteps < self._due:
            return True
        self._due += self._interval
        if isinstance(self._envs, VecNormalize):
            sync_envs_normalization(self.training_env, self._envs)
        scores = (evaluate_policy(self.model, self._envs, 10)[0] for _ in range(2))
        return not all(score >= self._mark for score in scores)


def swing_up(peer: Any, seed: int, **changes: Any) -> None:
    """Prints its steps. Updates come 16 at a time, which SBX compiles as one call."""
    pace = {"train_freq": 32, "gradient_steps": 16, "learning_starts": 500, "batch_size": 128}
    rates = {"learning_rate": 1e-2, "gamma": 0.98, "tau": 0.2, "n_steps": 5}
    envs, others = (make_vec_env("Pendulum-v1", n, seed=seed + n * 1000) for n in (4, 10))
    shape = {"net_arch": [64, 64]}
    model = peer.SAC("MlpPolicy", envs, **pace | rates | changes, policy_kwargs=shape, seed=seed)
    model.learn(20_000, Evaluation(others, 1000, -200))
    print(model.num_timesteps)


def reach_475(peer: Any, seed: int) -> None:
    """Prints its steps."""
    envs = VecNormalize(make_vec_env(no_velocity.make, 8, seed=seed), gamma=0.98)
    others = VecNormalize(make_vec_env(no_velocity.make, 10, seed=seed + 1000), training=False)
    shape = {"ortho_init": False, "activation_fn": torch.nn.ReLU, "lstm_hidden_size": 64}
    shape |= {"enable_critic_lstm": True, "net_arch": {"pi": [64], "vf": [64]}}
    rounds = {"n_steps": 32, "batch_size": 256, "n_epochs": 20, "gamma": 0.98, "gae_lambda": 0.8}
    fading = {"learning_rate": lambda left: 1e-3 * left, "clip_range": lambda left: 0.2 * left}
    model = peer.RecurrentPPO(
        "MlpLstmPolicy", envs, **rounds, **fading, policy_kwargs=shape, seed=seed
    )
    model.learn(100_000, Evaluation(others, 2500, 475))
    print(model.num_timesteps)


if __name__ == "__main__":
    torch.set_num_threads(1)
    name, library = sys.argv[1], importlib.import_module(sys.argv[2])
    if race := {"reach_475": reach_475, "swing_up": swing_up}.get(name):
        race(library, int(sys.argv[3]))
    else:
        act(library) if name == "act" else train(name, library)
