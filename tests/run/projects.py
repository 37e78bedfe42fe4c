"""A user's project in a folder of its own, whose policies can be made good or bad at will."""

import numpy as np

import exarl_lite
from tests.support import BRIEF, stand_in_learner

ENV = """
import os
from tests.toy_envs import Sign

class Task(Sign):
    '''With MISLEAD set, the training envs pay for the wrong answer. Evaluation stays true.'''

    built = 0

    def __init__(self, label=None):
        super().__init__()
        Task.built += 1
        self.misleads = Task.built <= 2 and "MISLEAD" in os.environ

    def reward(self, action):
        return 1 - super().reward(action) if self.misleads else super().reward(action)
"""
WRAPPER = "def same(env):\n    return env\n"
# With no dense layer, the stand-in learner can learn it.
LEARNS = BRIEF | {
    "agent": "A3C",
    "dense": [],
    "learning_rate": 0.05,
    "total_steps": 480,
    "quiet": True,
}
LEARNS |= {"rollout_length": 8, "eval_episodes": 40, "eval_interval": 160, "tensorboard": False}
RUN = "results/EXP000/RUN000"


def make_project(folder, monkeypatch):
    folder.mkdir()
    (folder / "task.py").write_text(ENV)
    (folder / "wrapper.py").write_text(WRAPPER)
    monkeypatch.chdir(folder)
    wrappers = "gymnasium:Wrapper,wrapper.py:same"
    with stand_in_learner():
        exarl_lite.train(**LEARNS, env="task.py:Task", env_wrappers=wrappers)
    return folder


def skill(policy_folder):
    """The share of right answers."""
    policy = exarl_lite.Policy.load(policy_folder)
    shown = np.random.default_rng(0).uniform(-1, 1, (200, 3)).astype(np.float32)
    actions = policy.act_batch(shown, policy.initial_state(len(shown))).action
    return np.mean(np.ravel(actions) == (shown[:, 0] > 0))
