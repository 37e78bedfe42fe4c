"""Uses every public name and argument of the release of format 1. Never change what it calls."""

import subprocess
import sys

import gymnasium
import numpy as np

import exarl_lite
from exarl_lite import Agent, Decision, Event, Policy, RunError, TrainResult, UsageError


def q_loss(terms):
    from keras import ops

    q_taken, target, q_values, action_mask = terms
    assert q_values.shape == action_mask.shape == (*q_taken.shape, 2)
    return ops.abs(terms.target - terms.q_taken) + 0 * target


def policy_loss(terms):
    log_prob, *_ = terms
    error = terms.value_target - terms.value
    return error * error - terms.ratio * terms.advantage - 0.01 * terms.entropy + 0 * log_prob


own_dqn = Agent(based_on="DQN", loss=q_loss, defaults={"discount": 0.9, "epsilon_decay": 0.99})
own_r2d2 = Agent(based_on="R2D2", defaults={"lstm_cell_size": 4})
own_a3c = Agent(based_on="A3C", loss=policy_loss)
own_ppo = Agent(based_on="PPO", loss=policy_loss, defaults={"epochs": 1})


def broken():
    return gymnasium.wrappers.TransformReward(gymnasium.make("CartPole-v1"), lambda _: np.nan)


def main():
    short = {"total_steps": 128, "dense": [4], "xla": False, "eval_episodes": 1, "quiet": True}
    short |= {"min_replay_size": 16, "rollout_length": 8, "update_block": 2}
    events = []
    for name in ("own_dqn", "own_r2d2", "own_a3c", "own_ppo"):
        result = exarl_lite.train(agent=f"{__file__}:{name}", callbacks=[events.append], **short)
        assert isinstance(result, TrainResult) and result.updates and result.world_size == 1
    assert all(isinstance(event, Event) and event.run_dir.is_dir() for event in events)
    assert {event.kind for event in events} >= {"episode", "evaluation", "metrics"}
    logged = {name for event in events if event.kind == "metrics" for name in event.values}
    assert logged >= {"loss", "gradient_norm", "q_value", "epsilon", "entropy", "value_loss"}
    assert logged >= {"policy_lag", "behaviour_log_ratio", "clip_fraction"}

    result = exarl_lite.resume(result.run_dir, total_steps=10**6, callbacks=lambda x: x.stop())
    assert result.stop_reason == "callbacks" and result.env_steps > 128 and result.episodes
    assert result.seconds and result.steps_per_second and result.eval_return
    assert not exarl_lite.train(config=result.run_dir, workflow="random", total_steps=9).updates

    policy = Policy.load(result.run_dir / "policy", custom_model=None, custom_core=None)
    policy.reset(seed=1)
    assert policy.act(obs=np.zeros(4), reward=0.0, action_mask=[0, 1], sample=True) == 1
    decision = policy.decide(np.zeros(4), 1.0, None, sample=False)
    assert isinstance(decision, Decision) and decision.q_values is None
    assert abs(decision.probabilities.sum() - 1) < 1e-5 and np.ndim(decision.value) == 0
    state = policy.initial_state(batch_size=2)
    decision = policy.act_batch(np.zeros((2, 4)), state, rewards=[0, 0], action_masks=None)
    assert decision.state.shape == state.shape and "Parameters" in policy.summary()

    for error, settings in ((UsageError, {"gama": 1}), (RunError, {"env": broken})):
        try:
            exarl_lite.train(**short | settings)
        except error:
            continue
        raise AssertionError(settings)

    run = str(result.run_dir)
    for command in (["evaluate", run], ["summary", run], ["plot", run], ["settings"], ["schema"]):
        subprocess.run([sys.executable, "-m", "driver", *command], check=True, capture_output=True)
    print("All of it works.")


if __name__ == "__main__":
    main()
