import numpy as np
import pytest

import exarl_lite
from exarl_lite import Policy, UsageError
from exarl_lite.envs.opening import batch_envs, open_env
from exarl_lite.tools.evaluate import evaluate
from exarl_lite.tools.recording import RecordingEnvs
from tests import toy_envs
from tests.envs.many_envs import copies
from tests.support import BRIEF, Rig, rows, settings_of
from tests.workflows.test_budget import RUN, assert_counted


def test_rewards_are_summed_and_gamma_is_per_decision():
    seven = {"env": toy_envs.Counter, "env_kwargs": {"shortest": 7, "longest": 7}}
    rig = Rig(**BRIEF | {"envs_per_actor": 1}, **seven, action_repeat=3, gamma=0.5, return_steps=2)
    rollout = rig.collect().part(times=slice(3))
    assert rollout.reward.tolist() == [[1 + 2 + 3, 4 + 5 + 6, 7]]
    assert rollout.steps.observation[0][0, :3, 1].tolist() == [0, 3, 6] and rollout.terminated[0, 2]
    rig.learner.add(0, rollout)
    batch, _ = rig.buffer.sample(1, 50)
    assert set(np.ravel(batch.reward)) == {6 + 15 / 2, 15 + 7 / 2, 7}


@pytest.mark.stand_in
def test_each_held_step_is_counted_and_the_policy_says_how_to_hold(train, tmp_path):
    env = {"env_kwargs": {"ledger": str(tmp_path), "fails": 0.01}, "env_restarts": 99}
    result = train(**RUN, **env, agent="A3C", action_repeat=4, step_budget=1503)
    assert_counted(result.run_dir, tmp_path, 1503)
    policy = Policy.load(result.run_dir)
    assert policy.action_repeat == 4 and "Hold each action for 4 steps" in policy.summary()
    with pytest.raises(UsageError, match="action_repeat"):
        exarl_lite.resume(result.run_dir, action_repeat=2)

    copied = (result.run_dir / "policy").rename(tmp_path / "copied")
    scores = evaluate(copied, 1, {"env": toy_envs.Ones, "env_kwargs": {"length": 10}})
    assert scores.episodes[0][:2] == (10, 3) and scores.lines[-1] == "Spent 10 simulator steps."


@pytest.mark.parametrize("env", [toy_envs.Masked, lambda: copies(toy_envs.Masked)])
def test_a_hold_ends_when_the_mask_forbids_its_action(train, env):
    result = train(agent="random", env=env, action_repeat=3, n_steps=4, total_steps=200)
    assert result.env_steps < result.simulator_steps < 2.5 * result.env_steps
    assert max(int(row["length"]) for row in rows(result.run_dir / "episodes.csv")) == 4


def test_a_recording_holds_the_duration_of_each_whole_decision():
    class Slowing(toy_envs.Toy):
        def info(self):
            return {"step_duration": self.t}

    env = open_env(settings_of(env=Slowing, action_repeat=2), "the env", None)
    envs = RecordingEnvs(batch_envs([env]), env)
    envs.reset([0], once=True)
    while not envs.step(np.zeros((1, 1), int), None):
        pass
    assert envs.arrays(1)["info/step_duration"].tolist() == [(1 + 2) / 2, (3 + 4) / 2, 5 / 2]
