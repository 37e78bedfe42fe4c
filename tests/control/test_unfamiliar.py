"""A policy says when a reading is far outside the range that it was trained on."""

import numpy as np
import pytest

from exarl_lite import Policy
from tests.control.plants import QUICK, Heater, feedforward
from tests.support import ROOT, Rig


def policy_after(rig, folder, *temperatures):
    """It has been trained on rollouts with these values of its first reading."""
    for values in temperatures:
        rollout = rig.collect()
        readings = rollout.steps.observation[0]
        readings[..., 0], readings[..., 1] = np.resize(values, readings.shape[:2]), 5
        rig.learner.shared.normalizer.update_inputs([rollout])
    return Policy.load(rig.save(folder))


def flags(policy, *observations):
    return [policy.decide(x).unfamiliar for x in observations]


@pytest.mark.parametrize("scaled", [True, False])
def test_a_tenth_of_the_range_beyond_it_is_still_familiar(tmp_path, scaled):
    policy = policy_after(
        Rig(**QUICK, normalize_observations=scaled), tmp_path, [300, 305, 310], [320]
    )
    assert not policy.unfamiliar
    assert flags(policy, [298.1, 5], [297.9, 5], [321.9, 5], [322.1, 5], [310, 5]) == [
        False,
        True,
        False,
        True,
        False,
    ]
    policy.act([0, 5])
    assert policy.unfamiliar is True
    policy.reset()
    assert not policy.unfamiliar
    batch = policy.act_batch([[310, 5], [310, 5.01]], policy.initial_state(2))
    assert batch.unfamiliar == [False, True]  # the second reading never changed


def test_a_glitch_in_training_does_not_make_a_dead_sensor_familiar(tmp_path):
    usual = np.linspace(300, 310, 34)
    policy = policy_after(Rig(**QUICK), tmp_path, usual, usual, [0, *usual[1:]], usual)
    assert flags(policy, [0, 5], [250, 5], [300, 5]) == [True, True, False]


@pytest.mark.parametrize(
    "more",
    [{}, {"action_rate_limit": 8}, {"residual": 0.9, "teacher": feedforward, "initial_noise": 0.5}],
)
def test_a_plant_that_answers_differently_is_unfamiliar_while_its_readings_are_in_range(
    tmp_path, more
):
    rig = Rig(**QUICK | {"model_type": "History", "min_replay_size": 1000} | more)
    for _ in range(45):
        rig.learner.shared.normalizer.update_inputs([rig.collect()])
    policy, base = Policy.load(rig.save(tmp_path)), [300.0] if "residual" in more else None

    def flagged(env, powers):
        (observation, _), found = env.reset(seed=0), []
        policy.reset()
        for power in powers:
            found.append(policy.decide([observation[0], 300], base_action=base).unfamiliar)
            policy.applied([power])
            observation = env.step([power])[0]
        return found

    assert not any(
        flagged(Heater(), [308, 292, 308, 292]) + flagged(Heater(load=1), [308, 292, 300])
    )
    assert flagged(Heater(load=12), [290, 290, 290]) == [False, True, True]  # at 301 and 301.5
    if base:  # a correction beyond the bound does not reach the plant
        policy.reset()
        policy._network._named_weights["mean/bias"][:] = 9
        assert not any(
            policy.decide([x, 300], base_action=[310]).unfamiliar for x in (296, 303, 306.5)
        )
    policy.reset()
    seen = ([300, 300], [0, 300], [300, 300])
    assert [policy.decide(x, base_action=base).unfamiliar for x in seen] == [False, True, False]


def test_the_range_is_kept_by_a_checkpoint_and_a_warm_start(tmp_path):
    rig, resumed, started = (Rig(**QUICK) for _ in range(3))
    policy_after(rig, tmp_path, [300, 310])
    resumed.learner.set_state(rig.learner.get_state())
    started.learner.start_from(rig.learner.policy())
    for later in (resumed, started):
        policy = policy_after(later, tmp_path, [305, 312])
        assert flags(policy, [298, 5], [299, 5], [313, 5], [314, 5]) == [True, False, False, True]


def test_a_policy_of_an_earlier_release_finds_nothing_unfamiliar_until_it_trains_again(train):
    stored = ROOT / "tests/stored/format_2/td3"
    old = Policy.load(stored)
    far = np.full(old._spec.env.parts[0].shape, 1e4)
    old.act(far)
    new = Policy.load(
        train(config=stored, warm_start=stored, total_steps=16, eval_episodes=0).run_dir
    )
    new.act(far)
    assert new.unfamiliar and not old.unfamiliar
