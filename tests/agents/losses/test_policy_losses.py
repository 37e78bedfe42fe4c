import math

import keras
import numpy as np
import pytest
from gymnasium import spaces

from exarl_lite.agents.actor_critic.losses import clipped_surrogate
from exarl_lite.envs.spaces import action_spec
from exarl_lite.learning.advantages import gae, vtrace
from exarl_lite.models.combinations import Combinations
from exarl_lite.models.keras import distributions as in_keras
from exarl_lite.models.numpy import distributions
from tests.support import tensors


def floats(*nested):
    return [tensors(np.float32(values)) for values in nested]


def log_prob_and_entropy(space, outputs, mask, action, kind=None):
    outputs = {name: np.float32(values) for name, values in outputs.items()}
    given = tensors((outputs, np.array(mask, bool), action))
    kind = kind or (in_keras.Gaussian if "mean" in outputs else in_keras.Categorical)
    return kind(Combinations(action_spec(space), False, keras.ops)).log_prob_and_entropy(*given)


def test_gae_by_hand():
    # TD errors: 1 + 2/2 - 1 = 1;  0 + 0 - 2 = -2 (the episode ends);  3 + 8/2 - 4 = 3
    reward, discount, values = floats([[1, 0, 3]], [[0.5, 0, 0.5]], [[1, 2, 4, 8]])
    assert np.asarray(gae(reward, discount, values, 0.5)).tolist() == [[0.5, -2, 3]]


def test_gae_matches_the_reference(reference):
    v = reference["truncated_gae"]
    for case in v["cases"]:
        advantage = gae(*floats(v["r_t"], v["discount_t"], v["values"]), case["lambda"])
        np.testing.assert_allclose(advantage, case["expected"], atol=v["atol"])


def test_vtrace_by_hand_with_two_outputs_that_differ():
    # TD errors: 1 + 4/2 - 2 = 1 and 6 + 8/2 - 4 = 6. The ratios clip to 0.5 and 1.
    # Corrections: 6, and before it 0.5 * 1 + 0.5 * 0.5 * 6 = 2.
    inputs = floats([[1, 6]], [[0.5, 0.5]], [[2, 4, 8]], [[0.5, 3]])
    target, advantage = vtrace(*inputs, 1.0)
    assert np.asarray(target).tolist() == [[4, 10]]
    assert np.asarray(advantage).tolist() == [[0.5 * (1 + 10 / 2 - 2), 6]]

    target, advantage = vtrace(*inputs, 0.5)
    assert np.asarray(target).tolist() == [[3.25, 10]]
    assert np.asarray(advantage).tolist() == [[0.5 * (1 + (4 + 3) / 2 - 2), 6]]


def test_vtrace_matches_the_reference(reference):
    v = reference["vtrace"]
    action, legal = np.int32(v["actions"])[..., None], np.ones((2, 4, 2))
    learned, acted = (
        log_prob_and_entropy(spaces.Discrete(2), {"logits": v[key]}, legal, action)[0]
        for key in ("target_policy_logits", "behavior_policy_logits")
    )
    values = np.column_stack([v["values"], v["bootstrap_value"]])
    inputs = floats(v["rewards"], v["discounts"], values, np.exp(learned - acted))
    target, advantage = vtrace(*inputs, v["lambda"])
    error = np.asarray(target).astype(float) - np.float32(v["values"])
    np.testing.assert_allclose(error, v["expected_td"], rtol=v["rtol"])
    np.testing.assert_allclose(advantage, v["expected_pg"], rtol=v["rtol"])


def test_the_clip_stops_gains_but_not_losses():
    ratio, advantage = floats([1.5, 1.5, 0.5, 0.5, 1.125], [2, -2, 2, -2, 8])
    objective = clipped_surrogate(ratio, advantage, 0.25)
    assert np.asarray(objective).tolist() == [2.5, -3, 1, -1.5, 9]


def test_illegal_actions_have_no_probability_and_add_no_entropy():
    outputs, mask = {"logits": [[0, 0, 9, 1, 1]]}, [[1, 1, 0, 1, 1]]
    log_prob, entropy = log_prob_and_entropy(
        spaces.MultiDiscrete([2, 3]), outputs, mask, np.int32([[0, 2]])
    )
    assert np.asarray(log_prob) == pytest.approx([math.log(1 / 4)])
    assert np.asarray(entropy) == pytest.approx([math.log(4)])


def test_a_gaussian_by_hand():
    outputs = {"mean": [[1]], "log_std": [[math.log(2)]]}
    log_prob, entropy = log_prob_and_entropy(spaces.Box(-1, 1), outputs, [[]], np.float32([[3]]))
    assert np.asarray(log_prob) == pytest.approx([math.log(0.120985)], rel=1e-5)  # N(3; 1, 2)
    assert np.asarray(entropy) == pytest.approx([0.5 * math.log(2 * math.pi * math.e * 4)])


def test_actors_draw_legal_actions_as_often_as_the_policy_says():
    count = 20_000
    categorical = distributions.Categorical(Combinations(action_spec(spaces.Discrete(3)), False))
    outputs = {"logits": np.tile(np.log(np.float32([1, 50, 3])), (count, 1))}
    mask = np.tile([True, False, True], (count, 1))
    noise = categorical.noise((len(mask),), np.random.default_rng(0))
    action = categorical.sample(outputs, mask, noise)
    log_prob = categorical.log_prob(outputs, mask, action)
    np.testing.assert_allclose(np.bincount(action[:, 0]) / count, [0.25, 0, 0.75], atol=0.01)
    np.testing.assert_allclose(np.exp(log_prob), np.where(action[:, 0], 0.75, 0.25), rtol=1e-5)


def test_a_tanh_gaussian_has_the_density_of_its_own_draws_in_numpy_and_in_keras():
    box, count = spaces.Box(-1, 1), 200_000
    squashed = distributions.TanhGaussian(Combinations(action_spec(box), False))
    outputs = {"mean": np.float32([[0.5]]), "log_std": np.float32([[-0.3]])}
    drawn = squashed.draw(outputs, np.zeros((count, 0), bool), np.random.default_rng(0))
    centres = np.float32([[-0.5], [0.1], [0.8]])
    density = [np.mean(abs(drawn - centre) < 0.02) / 0.04 for centre in centres]

    np.testing.assert_allclose(
        np.exp(squashed.log_prob(outputs, None, centres)), density, rtol=0.06
    )
    log_prob, _ = log_prob_and_entropy(box, outputs, [[]], centres, in_keras.TanhGaussian)
    np.testing.assert_allclose(np.exp(log_prob), density, rtol=0.06)
