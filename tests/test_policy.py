import json
import shutil
import warnings

import gymnasium
import numpy as np
import pytest

from exarl_lite import Policy, UsageError
from tests import toy_envs
from tests.support import BRIEF, Rig, play, python

R2D2 = {**BRIEF, "agent": "R2D2", "env": toy_envs.AnySpaces}


@pytest.fixture
def folder(tmp_path):
    return Rig(**R2D2).scramble().save(tmp_path)


@pytest.mark.parametrize("core", ["LSTM", "GRU", "Attention"])
def test_a_loaded_policy_plays_just_as_evaluation_did(tmp_path, core):
    rig = Rig(**R2D2 | {"env": "CartPole-v1", "eval_episodes": 8}, model_type=core).scramble()
    policy, env = Policy.load(rig.save(tmp_path)), gymnasium.make("CartPole-v1")
    returns = [episode.episode_return for episode in rig.evaluate(range(8))]
    assert [play(policy, env, seed)[1] for seed in range(8)] == returns


def test_a_copy_acts_alike_in_a_new_process_with_no_tensorflow_mpi_or_env(tmp_path):
    model = {"env_kwargs": {"observations": "image"}, "model_type": "Attention"}
    folder = Rig(**R2D2 | model).scramble().save(tmp_path)
    images = np.random.default_rng(0).integers(0, 256, (30, 8, 8, 3)).tolist()
    policy = Policy.load(tmp_path)
    expected = [policy.decide(image, 0.5).q_values.tolist() for image in images]
    shutil.move(folder, tmp_path / "elsewhere")
    script = f"""
import sys, exarl_lite
policy = exarl_lite.Policy.load("elsewhere")
print([policy.decide(image, 0.5).q_values.tolist() for image in {images}])
assert not {{"tensorflow", "keras", "mpi4py", "gymnasium"}} & set(sys.modules)
"""
    done = python("-c", script, cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout) == expected


def test_memory_last_action_and_reward_all_count_until_reset(folder):
    policy, x = Policy.load(folder), np.ones(4)
    first, second = (policy.decide(x, 1.0).q_values for _ in range(2))
    policy.reset()
    assert np.array_equal(policy.decide(x, 5.0).q_values, first)  # no reward precedes a start
    assert not np.allclose(second, first)
    assert not np.allclose(policy.decide(x, -1.0).q_values, second)


def test_the_batched_call_keeps_nothing_and_equals_one_policy_per_episode(folder):
    server, clients = Policy.load(folder), [Policy.load(folder) for _ in range(3)]
    rng, state = np.random.default_rng(0), server.initial_state(3)
    for t in range(8):
        observations, rewards = rng.normal(size=(3, 4)), rng.normal(size=3)
        if t == 4:
            state[1] = 0
            clients[1].reset()
        server.act_batch(observations[::-1], state, rewards)
        batch = server.act_batch(observations, state.tolist(), rewards)
        for row, client in enumerate(clients):
            single = client.decide(observations[row], rewards[row])
            assert batch.action[row] == single.action
            np.testing.assert_allclose(batch.q_values[row], single.q_values, rtol=1e-3, atol=1e-4)
        state = batch.state


def test_the_batched_call_cannot_be_made_without_state_or_rewards(folder):
    policy = Policy.load(folder)
    with pytest.raises(UsageError, match=r"state of shape \(2, 18\).*given None.*initial_state"):
        policy.act_batch(np.ones((2, 4)), None, [0, 0])
    with pytest.raises(UsageError, match="Pass rewards"):
        policy.act_batch(np.ones((2, 4)), policy.initial_state(2))


def test_sampling_follows_the_probabilities_and_repeats_with_a_seed(tmp_path):
    policy = Policy.load(Rig(**R2D2 | {"agent": "PPO"}).scramble().save(tmp_path))
    decision = policy.decide(np.ones(4))
    assert decision.action == 5 + decision.probabilities.argmax()
    draws = []
    for _ in range(2):
        policy.reset(seed=1)
        draws.append(policy.act_batch(np.ones((5000, 4)), policy.initial_state(5000), sample=True))
    assert draws[0].action == draws[1].action
    shares = np.bincount(draws[0].action)[5:] / 5000
    np.testing.assert_allclose(shares, decision.probabilities, atol=0.03)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([np.ones(3)], r"should have shape \(4,\), but has \(3,\)"),
        ([(np.ones(4), {})], "should be float32 of shape"),
        ([np.full(4, np.nan)], "NaN"),
        ([np.ones(4), np.nan], "finite reward"),
        ([np.ones(4), "much"], "finite reward"),
        ([np.ones(4), 0, [0, 0, 0]], "no legal action"),
    ],
)
def test_wrong_input_is_refused_with_expected_and_given(folder, arguments, message):
    with pytest.raises(UsageError, match=message):
        Policy.load(folder).act(*arguments)


def cut_off(path):
    path.write_bytes(path.read_bytes()[:300])


def edited(old, new):
    return lambda path: path.write_text(path.read_text().replace(old, new, 1))


def with_pickle(path):
    np.savez(path, format_version=np.array([{}], object))


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        ("weights.npz", cut_off, r"expected an archive of [\d,]+ weights, but found 300 bytes"),
        ("weights.npz", with_pickle, "cut off or damaged"),
        ("weights.npz", lambda path: path.unlink(), "found no file"),
        ("weights.npz", lambda path: np.savez(path, format_version=1), "expected dense_0/kernel"),
        ("policy.json", cut_off, "cut off or damaged: expected JSON"),
        (
            "policy.json",
            edited('"format_version": 3', '"format_version": 4'),
            "4.*reads up to 3.*Upgrade",
        ),
        ("policy.json", edited('"kind": "dense"', '"knid": "dense"'), "damaged at spec.dense"),
        ("policy.json", edited('"kind": "dense"', '"kind": "new"'), "damaged.*new"),
        ("policy.json", lambda path: path.unlink(), "holds no policy.json"),
    ],
)
def test_a_damaged_or_newer_policy_is_refused_with_the_cause(folder, name, damage, message):
    damage(folder / name)
    with pytest.raises(UsageError, match=message):
        Policy.load(folder)


@pytest.mark.parametrize("value", [0.5, 256, -1, np.nan])
def test_pixels_that_are_not_bytes_are_refused_not_cast(tmp_path, value):
    policy = Policy.load(Rig(**BRIEF, env=toy_envs.Quadrant).save(tmp_path))
    assert policy.act(np.full((12, 12, 3), 255.0)) in range(4)
    with pytest.raises(UsageError, match="should be uint8"):
        policy.act(np.full((12, 12, 3), value))


def test_a_policy_that_reads_the_reward_warns_when_it_is_left_out(tmp_path):
    policy = Policy.load(Rig(**BRIEF, use_prev_reward=True).save(tmp_path))
    with warnings.catch_warnings(action="error"):
        policy.act(np.zeros(4))  # there is none at an episode's start
        policy.act(np.zeros(4), 0.0)
    with pytest.warns(UserWarning, match="previous reward"):
        policy.act(np.zeros(4))
