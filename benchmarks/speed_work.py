"""One timed piece of work, ours or a peer's, in a process of its own. Prints one number.

Usage: python speed_work.py NAME FOLDER. Each side imports only its own libraries.
"""

from __future__ import annotations

import sys
import time
from collections.abc import Callable
from typing import Any

DQN_STEPS, WARM_UP = 100_000, 1000
ACTING_SECONDS = 3


def our_dqn(folder: str) -> float:
    """Env steps per second from the first step to the last, compilation included."""
    import exarl_lite

    result = exarl_lite.train(
        agent="DQN",
        env="CartPole-v1",
        envs_per_actor=1,
        dense=[64, 64],
        batch_size=32,
        updates_per_step=1,
        update_block=64,
        min_replay_size=WARM_UP,
        total_steps=DQN_STEPS,
        # Plain DQN, as the peer's is.
        buffer="ReplayBuffer",
        double_q=False,
        dueling=False,
        return_steps=1,
        advantage_learning=0,
        layer_norm=False,
        normalize_observations=False,
        normalize_rewards=False,
        eval_episodes=0,
        output_dir=folder,
        quiet=True,
    )
    assert abs(result.updates - (DQN_STEPS - WARM_UP)) <= 128
    return result.steps_per_second


def peer_dqn(folder: str) -> float:
    import torch
    from stable_baselines3 import DQN

    torch.set_num_threads(1)
    model = DQN(
        "MlpPolicy",
        "CartPole-v1",
        policy_kwargs={"net_arch": [64, 64]},
        batch_size=32,
        train_freq=64,
        gradient_steps=64,
        learning_starts=WARM_UP,
        learning_rate=1e-3,
        buffer_size=100_000,
        target_update_interval=100,
        exploration_fraction=10_000 / DQN_STEPS,
        exploration_final_eps=0.02,
        device="cpu",
        seed=0,
    )
    started = time.perf_counter()
    model.learn(DQN_STEPS)
    seconds = time.perf_counter() - started
    assert abs(model._n_updates - (DQN_STEPS - WARM_UP)) <= 128
    return model.num_timesteps / seconds


def our_policy(folder: str) -> float:
    """Untimed: saves the policy that `our_act` and `our_load` open."""
    import exarl_lite

    model = {"model_type": "LSTM", "dense": [], "lstm_layers": [64], "head_dense": [64, 64]}
    return exarl_lite.train(
        agent="PPO", **model, total_steps=1, output_dir=folder, quiet=True
    ).updates


def our_load(folder: str) -> float:
    import exarl_lite

    action = exarl_lite.Policy.load(f"{folder}/EXP000/RUN000").act([0.0] * 4)
    assert not {"tensorflow", "mpi4py"} & set(sys.modules)
    return action


def _actions_per_second(act: Callable[[Any], Any]) -> float:
    import numpy as np

    observations = np.random.default_rng(0).normal(size=(500, 4)).astype(np.float32)
    for observation in observations[:100]:
        act(observation)
    started, count = time.perf_counter(), 0
    while (seconds := time.perf_counter() - started) < ACTING_SECONDS:
        for observation in observations:
            act(observation)
        count += len(observations)
    return count / seconds


def our_act(folder: str) -> float:
    import exarl_lite

    return _actions_per_second(exarl_lite.Policy.load(f"{folder}/EXP000/RUN000").act)


def peer_act(folder: str) -> float:
    import numpy as np
    import torch
    from sb3_contrib import RecurrentPPO

    torch.set_num_threads(1)
    shape = {"lstm_hidden_size": 64, "net_arch": [64, 64]}
    model = RecurrentPPO("MlpLstmPolicy", "CartPole-v1", policy_kwargs=shape, device="cpu")
    state, start = None, np.array([False])

    def act(observation: Any) -> None:
        nonlocal state
        _, state = model.predict(observation, state, start, deterministic=True)

    return _actions_per_second(act)


if __name__ == "__main__":
    print(globals()[sys.argv[1]](sys.argv[2]))
