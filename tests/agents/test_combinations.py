"""Discrete actions of several dimensions are scored as combinations, unless they are too many."""

import itertools
import shutil

import keras
import numpy as np
import pytest
from gymnasium import spaces

from exarl_lite import Policy
from exarl_lite.envs.spaces import action_spec
from exarl_lite.models.combinations import Combinations, about_combinations, combined
from exarl_lite.models.keras import distributions as in_keras
from exarl_lite.models.numpy import distributions as in_numpy
from exarl_lite.tools.inspection import summary_of_settings
from tests import toy_envs
from tests.support import BRIEF, ROOT, spec_of, tensors

BACKEND = keras.backend.backend()
SPEC = action_spec(spaces.MultiDiscrete([2, 3]))
SCORES = np.float32([[5, 0, 1, 0, 4, 9]])  # of (0, 0), (0, 1), (0, 2), (1, 0) and so on
NOT_THE_LAST = np.array([[1, 1, 1, 1, 0]], bool)


class Pair(toy_envs.Toy):
    """One pair earns 1, and half of it nothing. So each dimension alone is best left wrong."""

    action_space, length = spaces.MultiDiscrete([3, 3], start=[1, -1]), 1

    def reward(self, action):
        return [0.6, 0, 1][np.count_nonzero(action == [3, 0])]


class MaskedPair(Pair):
    def begin(self):
        self.mask = np.concatenate([self.np_random.permutation(3) < 2 for _ in range(2)])

    def info(self):
        return {"action_mask": self.mask}

    def reward(self, action):
        assert self.mask[action - [1, -4]].all()
        return super().reward(action)


def in_both(kind, method, *arguments):
    ours = getattr(getattr(in_numpy, kind)(Combinations(SPEC, True)), method)(*arguments)
    given = [x if callable(x) else tensors(x) for x in arguments]
    theirs = getattr(getattr(in_keras, kind)(Combinations(SPEC, True, keras.ops)), method)(*given)
    return ours, theirs


@pytest.mark.parametrize(
    ("model", "outputs"),
    [
        ({"actions": spaces.MultiDiscrete([32, 32])}, 1024),
        ({"actions": spaces.MultiDiscrete([32, 33])}, 65),
        ({"actions": spaces.MultiDiscrete([1, 5])}, 5),
        ({"actions": spaces.MultiBinary(70)}, 140),
        ({"actions": spaces.Dict(a=spaces.Discrete(3), b=spaces.MultiBinary(2))}, 12),
    ],
)
def test_the_head_has_an_output_for_each_of_up_to_1024_combinations(model, outputs):
    assert spec_of(agent="PPO", env_kwargs=model).head_shape("logits") == (outputs,)
    assert bool(about_combinations(action_spec(model["actions"]))) == (outputs in (65, 140))


def test_combinations_are_numbered_in_row_major_order():
    combinations = Combinations(action_spec(spaces.MultiDiscrete([2, 1, 3, 2])), True)
    every = np.int32(list(itertools.product(range(2), range(1), range(3), range(2))))
    assert combinations.index(every)[:, 0].tolist() == list(range(12))
    assert combinations.action(np.arange(12)[:, None]).tolist() == every.tolist()


def test_an_output_is_the_terms_of_its_choices_and_its_own():
    terms, options = np.float32([2, 4, 20, 40, 1, 2, 3, 4]), {"sizes": [2, 2], "share": 0.5}
    assert combined(terms, options | {"units": 4}).tolist() == [12, 23, 15, 26]


@pytest.mark.parametrize(("kind", "head"), [("GreedyQ", "q_values"), ("Categorical", "logits")])
def test_the_best_combination_has_only_legal_parts(kind, head):
    for mask, expected in ((np.ones((1, 5), bool), [[1, 2]]), (NOT_THE_LAST, [[0, 0]])):
        for action in in_both(kind, "best", {head: SCORES}, mask):
            assert np.asarray(action).tolist() == expected


def test_a_choice_shows_the_value_of_its_best_legal_combination():
    for shown in in_both("GreedyQ", "details", {"q_values": SCORES}, NOT_THE_LAST, lambda x: 2 * x):
        assert np.maximum(shown["q_values"], -1).tolist() == [[10, 8, 10, 8, -1]]


def test_a_choice_shows_the_probability_of_all_its_combinations():
    outputs = {"logits": np.log(np.float32([[1, 2, 50, 3, 4, 50]]))}
    for shown in in_both("Categorical", "details", outputs, NOT_THE_LAST, abs):
        np.testing.assert_allclose(shown["probabilities"], [[0.3, 0.7, 0.4, 0.6, 0]], atol=1e-6)
    action = np.int32([[1, 0]])
    acted = in_numpy.Categorical(Combinations(SPEC, True)).log_prob(outputs, NOT_THE_LAST, action)
    learned, _ = in_keras.Categorical(Combinations(SPEC, True, keras.ops)).log_prob_and_entropy(
        *tensors((outputs, NOT_THE_LAST, action))
    )
    np.testing.assert_allclose(np.exp([acted, learned]), [[0.3], [0.3]], rtol=1e-5)


@pytest.mark.parametrize("agent", ["DQN", pytest.param("PPO", marks=pytest.mark.slow)])
def test_choices_that_are_good_only_together_are_learned(train, agent):
    steps = {"DQN": 2000, "PPO": 8000}[agent]
    result = train(agent=agent, env=Pair, total_steps=steps, eval_episodes=0)
    assert Policy.load(result.run_dir).act([0]).tolist() == [3, 0]


@pytest.mark.parametrize("agent", ["DQN", pytest.param("PPO", marks=pytest.mark.slow)])
def test_a_teachers_combination_is_imitated(train, agent):
    taught = {"teacher": lambda _: np.array([2, 1]), "teacher_steps": 400, "total_steps": 400}
    result = train(**BRIEF | taught | {"eval_episodes": 0}, agent=agent, env=Pair)
    assert Policy.load(result.run_dir).act([0]).tolist() == [2, 1]


@pytest.mark.slow
@pytest.mark.parametrize("agent", ["DQN", "A3C", f"{ROOT}/examples/qr_dqn.py:qr_dqn"])
def test_no_combination_with_an_illegal_part_is_taken(train, agent):
    assert train(**BRIEF | {"total_steps": 300}, agent=agent, env=MaskedPair).updates > 0


@pytest.mark.parametrize(("sizes", "share"), [([4, 4], 0.25), ([8, 8], 0.5), ([32, 32], 31 / 32)])
def test_a_policy_leans_on_single_choices_only_among_many_combinations(sizes, share):
    spec = spec_of(agent="PPO", env_kwargs={"actions": spaces.MultiDiscrete(sizes)})
    assert spec.heads["logits"][-1].options["share"] == share


def test_joint_actions_turns_the_combinations_off():
    spec = spec_of(agent="PPO", env_kwargs={"actions": "multi_discrete"}, joint_actions=False)
    assert spec.head_shape("logits") == (9,)


def test_the_summary_shows_the_model_that_a_warm_start_would_get():
    old = ROOT / "tests/stored/format_2/r2d2_memory"
    discrete = {"actions": spaces.Discrete(9)}
    assert "slots/" in summary_of_settings(old, {"env_kwargs": discrete, "backend": BACKEND})
    given = {"agent": "R2D2", "model_type": "Memory", "env": toy_envs.AnySpaces, "backend": BACKEND}
    given |= {"env_kwargs": {"actions": "multi_discrete"}, "warm_start": str(old)}
    assert "combination" not in summary_of_settings(None, given)


@pytest.mark.slow
def test_a_warm_start_keeps_the_heads_and_the_memory_of_an_earlier_release(train, tmp_path):
    old = shutil.copytree(ROOT / "tests/stored/format_2/r2d2_memory", tmp_path / "old")
    result = train(config=old, warm_start=old, total_steps=8, eval_episodes=0, backend=BACKEND)
    assert "slots" not in (summary := Policy.load(result.run_dir).summary())
    assert "combination" not in summary
