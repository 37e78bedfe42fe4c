import numpy as np
import pytest
from gymnasium import spaces

from exarl_lite.agents.dqn.loss import huber, n_step_target
from exarl_lite.data.buffers.returns import n_step_sums
from exarl_lite.envs.actions import Actions
from exarl_lite.envs.spaces import action_spec
from exarl_lite.learning.losses import sequence_priority, weighted_mean
from exarl_lite.models.keras import distributions
from exarl_lite.models.value_rescaling import rescale, unscale


def actions_of(*sizes):
    return Actions(action_spec(spaces.MultiDiscrete(sizes)))


def value_of(q_values, action):
    q_values, action = np.float32(q_values), np.int32(action)[..., None]
    return np.asarray(distributions.value_of(actions_of(q_values.shape[-1]), q_values, action))


def test_double_q_matches_the_reference(reference):
    v = reference["double_q_learning"]
    later = value_of(v["q_t_value"], np.argmax(v["q_t_selector"], axis=-1))
    reward, discount = np.float32(v["r_t"]), np.float32(v["discount_t"])
    target = n_step_target(reward, discount, later, rescaled=False)
    np.testing.assert_allclose(target - value_of(v["q_tm1"], v["a_tm1"]), v["expected"], v["rtol"])


def test_rescaled_n_step_errors_match_the_reference(reference):
    v = reference["transformed_n_step_q_learning"]
    pad = ((0, 0), (0, v["n"] - 1))
    valid = np.pad(np.ones((2, 3), bool), pad)
    sums = n_step_sums(np.pad(v["r_t"], pad), np.pad(v["discount_t"], pad), valid, v["n"])
    later = np.take_along_axis(
        value_of(v["target_q_t"], v["a_t"]), np.arange(3) + sums.steps - 1, 1
    )
    for case in v["cases"]:
        rescaled = case["transform"] == "signed_hyperbolic"
        target = n_step_target(sums.reward, sums.discount, later, rescaled=rescaled)
        error = target - value_of(v["q_tm1"], v["a_tm1"])
        np.testing.assert_allclose(error, case["expected"], rtol=v["rtol"])


def test_a_rescaled_target_by_hand():
    # h(8) = 2.008, and 11 + 0.5 * 8 = 15, and h(15) = 3.015
    target = n_step_target(*np.float32([[11], [0.5], [2.008]]), rescaled=True)
    assert np.asarray(target) == pytest.approx([3.015], rel=1e-6)


def test_unscaling_keeps_its_digits_in_float32():
    x = np.float32([-1e5, -30, -0.1, 0, 0.1, 1, 30, 1e5])
    np.testing.assert_allclose(unscale(rescale(x, np), np), x, rtol=1e-5)


def test_a_whole_action_is_worth_the_mean_of_its_dimensions():
    value = distributions.value_of(
        actions_of(2, 3), np.float32([[[1, 2, 10, 20, 30]]]), np.int32([[[1, 0]]])
    )
    assert np.asarray(value).tolist() == [[6]]


def test_huber_is_quadratic_then_linear():
    assert np.asarray(huber(np.float32([1, -2, 5]), 2.0)).tolist() == [0.5, 2, 8]


def test_the_mean_is_over_valid_steps_and_weighted_by_sequence():
    losses, valid = np.float32([[1, 3], [10, 99]]), np.array([[1, 1], [1, 0]], bool)
    assert float(weighted_mean(losses, valid, np.float32([1, 0.5]))) == 3


def test_a_sequences_priority_mixes_its_largest_and_mean_error():
    errors, valid = np.float32([[1, -5, 0, 99]]), np.array([[1, 1, 1, 0]], bool)
    assert np.asarray(sequence_priority(errors, valid, 0.9)) == pytest.approx([4.5 + 0.2])
