"""Our side of each comparison. Usage: python -m benchmarks.speeds.our_work WORK BACKEND FOLDER"""

from __future__ import annotations

import sys

import numpy as np

import exarl_lite
from benchmarks.speeds.turns import Turns
from exarl_lite.backend.startup import choose_backend, start_keras

# Plain, as the peers are.
_PLAIN = {"dense": [64, 64], "normalize_observations": False, "normalize_rewards": False}
_DQN = {"agent": "DQN", "envs_per_actor": 1, "batch_size": 32, "updates_per_step": 1}
_DQN |= {"buffer": "ReplayBuffer", "double_q": False, "dueling": False, "return_steps": 1}
_DQN |= {"advantage_learning": 0, "layer_norm": False, "weight_averaging": 0, "epsilon": 0.05}
_TANH = {"activation": "tanh", "layer_norm": False, "use_prev_action": False}
_PPO = {"agent": "PPO", "envs_per_actor": 8, "rollout_length": 128, "batch_size": 256, "epochs": 4}
_PPO |= _TANH | {"weight_averaging": 0}
_LSTM = {"model_type": "LSTM", "head_dense": [], "trajectory_length": 16}
_COPIES = {"env": "gymnasium:make_vec", "env_kwargs": {"id": "CartPole-v1", "num_envs": 256}}
_COPIES |= {"envs_per_actor": 1, "rollout_length": 32, "batch_size": 2048}
_SAC = {"agent": "SAC", "env": "Pendulum-v1", "policy_delay": 1, "return_steps": 1}
_SAC |= {"layer_norm": False, "weight_averaging": 0, "update_block": 16, "action_smoothing": 0}
WORK = {
    "dqn_64": (_DQN | {"update_block": 64}, 1),  # with the updates that it must make per step
    "dqn_1": (_DQN | {"update_block": 1}, 1),
    "a2c": ({"agent": "A2C", "rollout_length": 5}, 1 / 40),
    "ppo": (_PPO, 1 / 64),
    "ppo_lstm": (_PPO | _LSTM, 1 / 64),
    "ppo_copies": (_PPO | _COPIES, None),  # whose resets take a step that does not count
    "sac_64": (_SAC | {"batch_size": 64}, 1),
    "sac_256": (_SAC | {"dense": [256, 256], "batch_size": 256}, 1),
}


def train(work: str, backend: str, folder: str) -> None:
    settings, updates_per_step = WORK[work]
    choose_backend(backend)
    start_keras()
    turns, first = Turns(), []

    def on_event(event: exarl_lite.Event) -> None:
        if event.kind == "metrics" and event.env_steps >= 2000 and event.values["updates"]:
            first[:] = first or [event]
            steps, updates = (
                event.values[k] - first[0].values[k] for k in ("env_steps", "updates")
            )
            if updates_per_step is None:
                assert updates >= steps / 512 - 16
            else:
                assert abs(updates - steps * updates_per_step) <= 64
            turns(event.env_steps)

    exarl_lite.train(
        **_PLAIN | settings,
        backend=backend,
        total_steps=10**9,
        eval_episodes=0,
        output_dir=folder,
        quiet=True,
        callbacks=on_event,
    )


def act(folder: str) -> None:
    model = {"model_type": "LSTM", "dense": [], "lstm_layers": [64], "head_dense": [64, 64]}
    run = exarl_lite.train(
        agent="PPO", **model | _TANH, total_steps=1, output_dir=folder, quiet=True, xla=False
    )
    policy, turns, done = exarl_lite.Policy.load(run.run_dir), Turns(), 0
    observations = np.random.default_rng(0).normal(size=(200, 4)).astype(np.float32)
    while True:
        for observation in observations:
            policy.act(observation)
        turns(done := done + len(observations))


if __name__ == "__main__":
    act(sys.argv[3]) if sys.argv[1] == "act" else train(*sys.argv[1:])
