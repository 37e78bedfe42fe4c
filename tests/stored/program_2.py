"""Uses every public name and argument that the release of format 2 added. Never change it."""

import csv
import json
import subprocess
import sys
from pathlib import Path

import gymnasium
import numpy as np
from pydantic import BaseModel, Field

import exarl_lite
from exarl_lite import Algorithm, Head, Network, Policy

SOLVER = """
#include "exarl.h"
int main(void) {
    double low[] = {-1}, high[] = {1}, x[1], action[1];
    unsigned long seed;
    exarl_open(1, 1, low, high);
    while (exarl_next_episode(&seed)) {
        int step = 0, status = EXARL_RUNNING;
        x[0] = 0.5;
        while (exarl_exchange(x, -x[0] * x[0], status, action)) {
            x[0] += 0.1 * action[0];
            exarl_info("level", x[0]);
            if (++step == 5) status = EXARL_TRUNCATED;
        }
    }
    return 0;
}
"""


class Own(BaseModel):
    smoothing: float = Field(0.2, ge=0, description="Noise on the target's action.")
    twins: int = Field(2, frozen=True)


def refuse_much_smoothing(settings):
    if settings.smoothing > 1:
        raise ValueError("smoothing is too high")


def actor_and_critic(settings, actions):
    assert actions.continuous and actions.width == actions.dimensions == settings.twins - 1
    policy = {"mean": Head(actions.width, gain=0.01), "log_std": Head(1, constant=True)}
    return {
        "actor": Network(heads=policy, target=True, period=2, delay=1, learning_rate=1e-4),
        "critic": Network(
            heads={"q": Head(1, hidden=(4,))}, target=True, takes_action=True, model={"dense": [3]}
        ),
    }


def critic_loss(settings, networks, batch):
    from keras import ops

    action = ops.tanh(networks["actor"].next(target=True)["mean"])
    action = action + settings.smoothing * batch.noise(action.shape)
    later = networks["critic"].next(action, target=True)["q"][:, :, 0]
    now = networks["critic"].now(batch.action)["q"][:, :, 0]
    error = batch.reward + batch.discount * later - now
    return {"loss": error**2, "td_error": error, "own_metric": batch.mean(now)}


def actor_loss(settings, networks, batch):
    action, log_prob = batch.sample(networks["actor"].now())
    return 0.01 * log_prob - networks["critic"].now(action)["q"][:, :, 0]


def q_network(settings, actions):
    heads = {"q_values": Head((3, actions.width))}
    return {"q": Network(heads=heads, target=True, dueling=True, value_rescaling=True)}


def q_loss(settings, networks, batch):
    from keras import ops

    q = networks["q"]
    assert batch.action_mask.shape[-1] == 2
    assert q.now(training=False)["q_values"].shape == q.now(target=True)["q_values"].shape
    best = batch.best_action(q.next()["q_values"], batch.next_action_mask)
    later = batch.value_of(q.next(target=True)["q_values"], best)
    target = batch.reward[:, :, None] + batch.discount[:, :, None] * later
    return ops.mean((target - batch.value_of(q.now()["q_values"], batch.action)) ** 2, axis=-1)


def policy_and_value(settings, actions):
    return {"policy": Network(heads={"logits": Head(actions.width), "value": Head(1)})}


def rollout_loss(settings, networks, batch):
    heads = networks["policy"].now()
    log_prob, entropy = batch.log_prob_and_entropy(heads)
    target = batch.reward + batch.discount * networks["policy"].next()["value"][:, :, 0]
    return (target - heads["value"][:, :, 0]) ** 2 + (log_prob - batch.log_prob) ** 2 - entropy


def minibatch_loss(settings, networks, batch):
    heads = networks["policy"].now()
    log_prob, _ = batch.log_prob_and_entropy(heads)
    error = batch.value_target - heads["value"][:, :, 0]
    return error**2 - (log_prob - batch.log_prob) * batch.advantage


own_replay = Algorithm(
    acting=("categorical", "tanh_gaussian"),
    data="replay",
    networks=actor_and_critic,
    losses={"critic": critic_loss, "actor": actor_loss},
    settings=Own,
    defaults=lambda model_type: {"return_steps": 1, "tau": 0.01},
    check=refuse_much_smoothing,
)
own_q = Algorithm(
    acting="greedy_q", data="replay", networks=q_network, losses={"q": q_loss}, defaults={"tau": 1}
)
own_rollouts, own_minibatches = (
    Algorithm(acting="categorical", data=data, networks=policy_and_value, losses={"policy": loss})
    for data, loss in (("rollouts", rollout_loss), ("minibatches", minibatch_loss))
)
own_random = Algorithm(acting="uniform", data="none", networks=lambda *_: {}, losses={})


def damp(observation):
    return np.clip(-observation[-1:], -1, 1)


class Lean:
    def reset(self):
        self.steps = 0

    def act(self, observation, reward):
        self.steps += 1
        return int(observation[2] > 0)


def copies():
    return gymnasium.make_vec("CartPole-v1", 2, vectorization_mode="sync")


def driver(*words):
    command = [sys.executable, "-m", "driver", *map(str, words)]
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def main():
    short = {"total_steps": 128, "dense": [4], "xla": False, "eval_episodes": 2, "quiet": True}
    short |= {"min_replay_size": 16, "rollout_length": 8, "update_block": 2, "batch_size": 8}
    pendulum = short | {"env": "Pendulum-v1", "n_steps": 8}

    result = exarl_lite.train(agent=f"{__file__}:own_replay", smoothing=0.1, **pendulum)
    with (result.run_dir / "metrics.csv").open() as file:
        row = next(csv.DictReader(file))
    assert all(row[name] for name in ("critic_loss", "actor_gradient_norm", "own_metric"))
    assert result.simulator_steps == result.env_steps + result.eval_steps
    assert exarl_lite.resume(result.run_dir, total_steps=160, smoothing=0.3).env_steps >= 160
    assert Policy.load(result.run_dir).act(np.zeros(3), sample=None).shape == (1,)
    for name in ("own_q", "own_rollouts", "own_minibatches"):
        assert exarl_lite.train(agent=f"{__file__}:{name}", **short).updates
    assert not exarl_lite.train(agent=f"{__file__}:own_random", **short).updates

    played = ("--controller", f"{__file__}:damp", "--env", "Pendulum-v1", "--n_steps", 8)
    driver("evaluate", *played, "--episodes", 3, "--record", "log.npz", "--output", "scores.json")
    scores = json.loads(Path("scores.json").read_text())
    assert scores["lengths"] == [8] * 3 and scores["simulator_steps"] == 24
    assert scores.keys() >= {"returns", "terminated", "crashed", "info"}
    with np.load("log.npz") as log:
        assert {"episode", "observation", "action", "reward", "final_observation"} <= set(log)
    driver("plot", "log.npz", "--episode", 1)

    taught = {"teacher": damp, "teacher_steps": 32, "imitation_steps": 32, "step_budget": 400}
    result = exarl_lite.train(agent="SAC", **pendulum | taught | {"total_steps": None})
    assert result.stop_reason == "step_budget" and result.simulator_steps <= 400
    assert result.baseline_return < 0 and not result.eval_crashes
    with (result.run_dir / "metrics.csv").open() as file:
        assert {"imitation_loss", "imitation_pull"} <= set(next(csv.reader(file)))
    summary = json.loads((result.run_dir / "summary.json").read_text())
    assert summary.keys() >= {"baseline_difference", "eval_info", "eval_actions", "eval_length"}
    driver("export", result.run_dir, "--format", "c", "--output", "policy_in_c")
    assert exarl_lite.train(agent="TD3", demonstrations="log.npz", **pendulum).updates

    result = exarl_lite.train(agent="PPO", seeds=2, baseline=Lean, eval_actions="auto", **short)
    assert len(result.runs) == 2 and (result.run_dir / "seeds.json").exists()
    driver("plot", *(run.run_dir for run in result.runs), "--y", "length", "--output", "two.png")
    assert exarl_lite.train(agent="A3C", env=copies, action_repeat=1, **short).updates

    Path("solver.c").write_text(SOLVER)
    subprocess.run(["cc", "-I", driver("include").strip(), "solver.c", "-o", "solver"], check=True)
    env = exarl_lite.Solver(["./solver"], folder=".", own_folder=False, logs="logs", timeout=60)
    assert env.reset(seed=1)[0] == 0.5 and env.step(np.ones(1))[4]["level"] == 0.6
    env.close()
    solver = {"env": "exarl_lite:Solver", "env_kwargs": {"command": ["./solver"]}}
    assert exarl_lite.train(agent="random", n_episodes=2, quiet=True, **solver).episodes == 2
    print("All of it works.")


if __name__ == "__main__":
    main()
