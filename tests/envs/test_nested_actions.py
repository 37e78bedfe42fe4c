"""A Dict or Tuple of actions: flat inside the package, and in its own form outside."""

import json

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

from exarl_lite import Policy, UsageError
from exarl_lite.agents.teaching.demonstrations import read_demonstrations
from exarl_lite.envs.actions import Actions
from exarl_lite.envs.opening import batch_envs, open_env
from exarl_lite.envs.spaces import action_spec
from exarl_lite.errors import EnvOutputError
from exarl_lite.tools.recording import RecordingEnvs, save_recording
from tests.support import BRIEF, Rig, rows, settings_of
from tests.toy_envs import Toy

VALVES = spaces.Dict(
    purge=spaces.Box(0, 5, (2,)),
    feed=spaces.Box(-1, 1, (1,)),
    pumps=spaces.Tuple([spaces.Box(0, 10, (), np.int64), spaces.Box(10, 20, (1, 1), np.float64)]),
)
SWITCHES = spaces.Dict(
    mode=spaces.Discrete(3, start=5),
    rest=spaces.Tuple([spaces.MultiBinary(2), spaces.MultiDiscrete([2, 3])]),
)
MIXED = spaces.Dict(mode=spaces.Discrete(3, start=5), power=spaces.Box(0, 1, (1,)))


class Valves(Toy):
    """`Toy` asserts that each action is in the space."""

    action_space = VALVES

    def reward(self, action):
        return float(action["feed"][0] + action["purge"].sum() + action["pumps"][0])


class Switches(Toy):
    action_space = SWITCHES

    def reward(self, action):
        assert action["mode"] == 6 and action["rest"][0][0] == 1 and action["rest"][1][1] != 2
        return 1.0

    def info(self):
        each = np.int8([1, 1]), np.int8([1, 1, 0])
        return {"action_mask": {"mode": np.int8([0, 1, 0]), "rest": (np.int8([1, 2]), each)}}


def operator(observation):
    return {"feed": [0.5], "purge": (1, 2), "pumps": (3.2, 15)}


def test_the_flat_order_is_by_sorted_keys_and_then_by_position():
    actions = Actions(action_spec(VALVES))
    (flat,) = actions.to_env(np.float32([[1, 0.18, 0, -1, 0.5]]))
    assert flat.tolist() == [1, 6, 15, 0, 3.75]  # 5.9 is rounded
    action = actions.nested(flat)
    assert VALVES.contains(action) and action["purge"].tolist() == [0, 3.75]
    assert actions.flat(action).tolist() == flat.tolist()


def test_a_mix_is_refused_with_a_cure_that_works():
    with pytest.raises(UsageError, match=r"action\.power.*action\.mode.*convert_action_type"):
        action_spec(MIXED)
    actions = Actions(action_spec(MIXED, bins=5))
    action = actions.nested(actions.to_env(np.array([[2, 1]]))[0])
    assert actions.spec.sizes == (3, 5) and action == {"mode": 7, "power": 0.25}


def test_a_mask_has_the_form_of_the_actions_or_is_flat():
    actions, expected = Actions(action_spec(SWITCHES)), [0, 1, 0, 0, 1, 1, 1, 1, 1, 1, 1, 0]
    assert actions.read_mask(Switches().info()["action_mask"]).tolist() == expected
    assert actions.read_mask(expected).tolist() == expected
    with pytest.raises(EnvOutputError, match=r"for each of action\.mode, action\.rest\.0"):
        actions.read_mask({"mode": [1, 1, 1]})


@pytest.mark.parametrize("env", [Valves, Switches])
@pytest.mark.parametrize("copies", [False, True])
def test_the_env_gets_actions_in_its_own_form(train, env, copies):
    make = (lambda: gymnasium.vector.SyncVectorEnv([env] * 2)) if copies else env
    assert train(env=make, agent="random", total_steps=30).env_steps >= 30


def test_a_policy_returns_the_form_of_the_space(tmp_path):
    policy = Policy.load(Rig(**BRIEF, agent="PPO", env=Valves).scramble().save(tmp_path))
    batch = policy.act_batch([[0.0]] * 2, policy.initial_state(2), sample=True).action
    assert all(map(VALVES.contains, [policy.act([0.0]), policy.decide([0.0]).action, *batch]))


def test_steps_are_logged_by_the_names_of_the_parts(train):
    run_dir = train(env=Valves, agent="random", total_steps=5, step_log=True).run_dir
    for row in rows(run_dir / "steps.csv"):
        action = json.loads(row["action"])
        paid = action["feed"][0] + sum(action["purge"]) + action["pumps.0"]
        assert float(row["reward"]) == pytest.approx(paid, abs=1e-5)


def test_a_controller_acts_and_is_recorded_and_read_back_in_that_form(tmp_path):
    rig = Rig(**BRIEF, agent="PPO", env=Valves, teacher=operator)
    advice = rig.collect().extras["advice"]
    assert advice[0, 0] == pytest.approx([0.5, -0.4, 0, -0.6, -0.2])  # 3.2 is rounded
    with pytest.raises(UsageError, match=r"teacher gave .* a Dict with action\.feed of shape"):
        Rig(**BRIEF, agent="PPO", env=Valves, teacher=lambda _: [0.5, 1, 2, 3, 15])

    env = open_env(rig.settings, "the env", None)
    envs = RecordingEnvs(batch_envs([env]), env)
    envs.reset([0], once=True)
    while not envs.step(advice[:1, 0], None):
        pass
    save_recording(path := tmp_path / "logs.npz", env, rig.settings, envs.arrays(1), {})
    assert np.load(path)["action.purge"] == pytest.approx(np.tile([1, 2], (5, 1)))
    settings = settings_of(agent="PPO", env=Valves, demonstrations=str(path))
    recorded = read_demonstrations(settings, env.describe(), print)
    assert recorded.action == pytest.approx(np.tile(advice[0, 0], (5, 1)))
