import numpy as np
import pytest

from exarl_lite import Policy, UsageError
from tests import toy_envs
from tests.support import BRIEF, Rig

ROLLOUTS = {**BRIEF, "agent": "PPO", "envs_per_actor": 3, "rollout_length": 24}


def test_a_rollout_keeps_each_step_and_each_real_last_observation():
    """The env overwrites its one observation array, which shows (episode, step)."""
    rollout = Rig(**ROLLOUTS, env=toy_envs.Counter, env_kwargs={"longest": 9}).collect()
    observation, ended = rollout.steps.observation[0], rollout.ended
    assert (ended.sum(axis=0) == 1).any()  # one env ends while the others go on

    assert np.array_equal(observation[:, :-1, 1], rollout.episode_step)
    assert np.array_equal(rollout.reward, rollout.episode_step + 1)
    assert np.array_equal(rollout.steps.episode_start[:, 1:], ended)
    assert np.array_equal(observation[:, 1:, 1], np.where(ended, 0, rollout.episode_step + 1))
    assert np.array_equal(rollout.final_steps.observation[0], observation[:, :-1][ended] + [0, 1])


def test_a_truncation_carries_the_critics_value_of_the_last_observation(tmp_path):
    model = {"model_type": "LSTM", "use_prev_reward": True, "normalize_rewards": False}
    lengths = {"shortest": 9, "longest": 9}
    rig = Rig(**ROLLOUTS, **model, env=toy_envs.Counter, env_kwargs=lengths, n_steps=3).scramble()
    rollout = rig.collect()
    policy = Policy.load(rig.save(tmp_path))
    episode = rollout.steps.observation[0][0, 0, 0]
    last = [policy.decide([episode, step], reward=step) for step in range(4)][-1]

    assert rollout.truncated[0, 2] and not rollout.terminated.any()
    assert rollout.final_value[0, :3] == pytest.approx([0, 0, last.value], abs=1e-5)


def test_an_untidy_env_gives_the_same_rollout_as_a_tidy_one():
    tidy, untidy = (
        Rig(**ROLLOUTS, env=env, env_kwargs={"observations": "everything"}).collect()
        for env in (toy_envs.AnySpaces, toy_envs.Untidy)
    )
    for ours, theirs in zip(tidy.steps.arrays(), untidy.steps.arrays(), strict=True):
        np.testing.assert_array_equal(ours, theirs, strict=True)


def test_an_env_function_that_shares_one_instance_is_refused():
    shared = toy_envs.Toy()
    with pytest.raises(UsageError, match="same object twice"):
        Rig(env=lambda: shared)
