"""The env raises on an illegal action, so finishing is the proof that none was taken."""

import numpy as np
import pytest

from exarl_lite import Policy, RunError
from tests import toy_envs
from tests.support import BRIEF, Rig, play


@pytest.mark.parametrize(
    ("agent", "where"),
    [("DQN", "info"), ("R2D2", "observation"), ("A3C", "observation"), ("PPO", "info")],
)
def test_no_illegal_action_from_warm_up_to_a_loaded_policy(train, agent, where):
    longer = {"total_steps": 600, "eval_interval": 200, "epsilon_decay_steps": 400}
    result = train(**BRIEF | longer, agent=agent, env=toy_envs.Masked, env_kwargs={"where": where})
    assert result.updates > 0

    policy, env = Policy.load(result.run_dir), toy_envs.Masked(where)
    for seed in range(40):
        assert len(play(policy, env, seed, sample=bool(seed % 2))[0]) == 5
    observation, info = env.reset(seed=0)
    decision = policy.decide(observation, 0.0, info.get("action_mask"))
    allowed = (
        decision.probabilities > 0 if decision.q_values is None else decision.q_values > -np.inf
    )
    assert allowed.tolist() == env.mask.tolist()
    if where == "info":
        with pytest.warns(UserWarning, match="trained with action masks"):
            policy.act(observation)


@pytest.mark.stand_in
def test_a_step_with_no_legal_action_is_a_clear_error(train):
    with pytest.raises(RunError, match="env 0, step 2 of episode 1: action_mask leaves no legal"):
        train(**BRIEF, env=toy_envs.Masked, env_kwargs={"dead_end": True})


def test_masks_that_begin_after_the_reset_still_reach_the_policy(tmp_path):
    class Late(toy_envs.Toy):
        def info(self):
            return {"action_mask": [1, 0]} if self.t else {}

    policy = Policy.load(Rig(**BRIEF, env=Late).scramble().save(tmp_path))
    with pytest.warns(UserWarning, match="trained with action masks"):
        policy.act([0])
