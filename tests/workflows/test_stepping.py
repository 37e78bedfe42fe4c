import pytest

from exarl_lite import Policy
from exarl_lite.envs.opening import open_env
from exarl_lite.envs.single import SerialEnvs
from exarl_lite.policy.policy_files import load_network
from exarl_lite.workflows.stepping import Episodes
from tests import toy_envs
from tests.support import BRIEF, Rig, play


class Steered:
    """Its episodes differ in length, and its return shows every action taken."""

    def __init__(self):
        self.inner = toy_envs.AnySpaces(actions="box")
        self.observation_space = self.inner.observation_space
        self.action_space = self.inner.action_space

    def reset(self, seed=None, options=None):
        return self.inner.reset(seed=seed)

    def step(self, action):
        observation, _, *rest = self.inner.step(action)
        return observation, float(action.sum()), *rest


@pytest.mark.parametrize("copies", [1, 3, 9])
def test_episodes_side_by_side_are_those_that_each_seed_gives_alone(tmp_path, copies):
    rig = Rig(**BRIEF, agent="PPO", model_type="LSTM", use_prev_action=True, env=Steered)
    folder = rig.scramble().save(tmp_path)
    envs = SerialEnvs([open_env(rig.settings, "env", None) for _ in range(copies)])
    endings = Episodes(load_network(folder), envs, range(7)).play().in_order()

    alone = [play(Policy.load(folder), Steered(), seed) for seed in range(7)]
    assert [x.length for x in endings] == [len(actions) for actions, _ in alone]
    assert len({x.length for x in endings}) > 2
    assert [x.episode_return for x in endings] == pytest.approx([x for _, x in alone], rel=1e-4)
