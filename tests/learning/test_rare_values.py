"""A fault that comes a few times must not spoil a scale. A rare event that is real must count."""

import gymnasium
import numpy as np
import pytest

from exarl_lite import Policy
from exarl_lite.learning.statistics.normalizer import Normalizer
from exarl_lite.models import layout
from exarl_lite.models.preprocessing import Preprocessing
from tests import toy_envs
from tests.agents.test_replicas import BASE, Pair
from tests.support import BRIEF, ROOT, SMALL, Rig, rows


@pytest.fixture(scope="module")
def rig():
    return Rig(env=toy_envs.Toy, use_prev_reward=True, model_type="GRU", **SMALL)


def carrying(rollout, values):
    """`values` as the rewards and the observations of one env."""
    values = np.float32(values)
    observation = np.append(values, 0).astype(np.float32).reshape(1, -1, 1)
    steps = rollout.steps._replace(observation=(observation,))
    return rollout._replace(reward=values[None], steps=steps)


def fed(rig, values, normalizer=None):
    normalizer = normalizer or Normalizer(rig.blueprint.spec, observations=True, reward_size=1.0)
    rollout = rig.collect()
    for piece in np.split(values, range(8, len(values), 8)):
        normalizer.update_rewards([carrying(rollout, piece)])
        normalizer.update_inputs([carrying(rollout, piece)])
    return normalizer


def statistics(rig, normalizer):
    return layout.views(rig.blueprint.spec.statistics_layout(), normalizer.flat)


def as_seen(spec, statistics, values):
    preprocessing = Preprocessing(spec, np, np.float32)
    return preprocessing.observation([np.float32(values)[:, None]], statistics)[0].ravel()


@pytest.mark.parametrize("size", [1e6, -1e6, 3e38])
@pytest.mark.parametrize(
    "steps", [[0], [100], [3990], [5, 700, 701, 2000, 3000], range(900, 924)], ids=str
)
def test_a_few_wild_values_leave_the_scales_about_as_they_were(rig, size, steps):
    values = np.random.default_rng(0).uniform(1, 2, 4000)
    values[steps] = size
    normalizer = fed(rig, values)
    found = statistics(rig, normalizer)
    assert found["reward/scale"] == pytest.approx((7 / 3) ** -0.5, rel=0.35)
    assert found["observation/scale"] == pytest.approx(12**0.5, rel=0.35)
    assert found["observation/mean"] == pytest.approx(1.5, abs=0.04)
    assert normalizer.reward_limit == pytest.approx(2000, rel=0.01)
    assert normalizer.outliers.keys() == {"reward", "observation"}


@pytest.mark.parametrize(
    "levels", [(0.868, 0.869, 0.89, 0.85), (0, 30, -50, 80), (0.1, 0.5, 0.3, 0.2)]
)
def test_a_set_point_that_is_held_for_a_while_is_soon_scaled_by_its_whole_range(rig, levels):
    values = np.repeat(levels, 50)
    found = statistics(rig, fed(rig, values))
    assert found["observation/scale"] == pytest.approx(1 / values.std(), rel=0.25)


def test_a_sensor_that_is_dead_for_a_while_leaves_the_scale_about_as_it_was(rig):
    values = np.random.default_rng(0).uniform(349, 351, 1000)
    values[300:324] = 0
    assert statistics(rig, fed(rig, values))["observation/scale"] == pytest.approx(3**0.5, rel=0.6)


@pytest.mark.parametrize("cost", [1000, 1e6])
def test_a_large_cost_that_recurs_counts_in_full(rig, cost):
    values = np.ones(20_000)
    values[50::100] = -cost
    normalizer = fed(rig, values)
    assert normalizer.reward_limit is None
    assert statistics(rig, normalizer)["reward/scale"] == pytest.approx(10 / cost, rel=0.1)


def test_a_wild_value_just_after_a_warm_start_leaves_the_scales_alone(rig):
    before = fed(rig, np.random.default_rng(0).uniform(1, 2, 400))
    again = Normalizer(rig.blueprint.spec, observations=True, reward_size=1.0)
    again.start_from(before.flat)
    np.testing.assert_allclose(fed(rig, np.array([1, -1e6]), again).flat, before.flat, rtol=0.01)


def test_a_wild_reading_counts_once_though_a_window_shows_it_many_times():
    rig = Rig(
        **BRIEF, env=toy_envs.AnySpaces, env_kwargs={"observations": "window"}, window_layers=[2]
    )
    readings = np.random.default_rng(0).uniform(-1, 1, (2, 210, 3)).astype(np.float32)
    readings[:, 100] = 1e6
    windows = np.lib.stride_tricks.sliding_window_view(readings, 10, axis=1).swapaxes(2, 3)
    rollout, normalizer = rig.collect(), rig.learner.shared.normalizer
    normalizer.update_inputs(
        [rollout._replace(steps=rollout.steps._replace(observation=(windows,)))]
    )
    assert statistics(rig, normalizer)["observation/scale"].min() > 1


def test_a_cost_of_a_thousand_rewards_is_never_clipped(rig):
    normalizer = fed(rig, np.array([1.0] * 99 + [-1000.0]))
    assert normalizer.reward_limit is None and not normalizer.outliers


@pytest.mark.parametrize("every", [500, 5000])
def test_rare_readings_stay_apart(rig, every):
    values = np.zeros(20_000)
    values[::every] = np.resize([4, 5], len(values) // every)
    found = statistics(rig, fed(rig, values))
    _, four, five, wild = as_seen(rig.blueprint.spec, found, [0, 4, 5, 1e30])
    assert five - four > 0.5 and five < wild < 100


def test_a_policy_of_the_first_format_clips_its_inputs():
    network = Policy.load(ROOT / "tests/stored/format_1/r2d2_lstm")._network
    preprocessing = Preprocessing(network.blueprint.spec, np, np.float32)
    (part,) = network.blueprint.spec.env.parts
    wild = np.full((1, *part.shape), 1e6, np.float32)
    assert (preprocessing.observation([wild], network.statistics)[0] == 10).all()


def test_what_is_known_of_outliers_is_stored(rig):
    values = np.random.default_rng(0).normal(size=800)
    values[[100, 700]] = 1e6
    again = Normalizer(rig.blueprint.spec, observations=True, reward_size=1.0)
    again.set_state(fed(rig, values[:400]).get_state())
    assert again.reward_limit is not None
    np.testing.assert_array_equal(fed(rig, values[400:], again).flat, fed(rig, values).flat)


def test_all_learners_treat_one_learners_outlier_alike():
    pair = Pair(**BASE | {"env": toy_envs.Toy})
    rollout, values = pair.rigs[0].collect(), np.random.default_rng(0).uniform(1, 2, (2, 100))
    values[1, 50] = -1e6
    pair.each(
        lambda i, learner: learner.shared.normalizer.update_rewards([carrying(rollout, values[i])])
    )
    first, second = (rig.learner.shared.normalizer for rig in pair.rigs)
    assert first.reward_limit == second.reward_limit < 2000
    np.testing.assert_array_equal(first.flat, second.flat)


@pytest.mark.parametrize("agent", ["DQN", "PPO"])
def test_an_agent_learns_after_one_huge_penalty_and_says_so_once(train, capsys, agent):
    steps = iter(range(10**6))

    def make():
        return gymnasium.wrappers.TransformReward(
            toy_envs.Sign(), lambda reward: -1e6 if next(steps) == 100 else reward
        )

    quick = {"updates_per_step": 0.25, "update_block": 8, "learning_rate": 0.01}
    given = BRIEF | quick | {"total_steps": 3000, "rollout_length": 32, "batch_size": 32}
    result = train(**given | {"eval_episodes": 200}, agent=agent, env=make)
    assert result.eval_return > 0.9
    assert capsys.readouterr().err.count("a reward of -1e+06") == 1
    assert [row["event"] for row in rows(result.run_dir / "events.csv")] == ["outlier"]
