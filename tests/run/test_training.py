import json
import signal

import numpy as np
import pytest
import tensorflow as tf

import exarl_lite
from exarl_lite import Policy, RunError, UsageError
from tests import toy_envs
from tests.support import BRIEF, TOYS, episodes_without_times, play, rows, summary_of, weights_of

pytestmark = pytest.mark.draws

UNLIMITED = {**BRIEF, "total_steps": None}


def test_a_run_leaves_a_whole_folder_that_agrees_with_itself(train, tmp_path):
    result = train(**UNLIMITED, env=toy_envs.Counter, n_episodes=25, n_steps=10, eval_interval=50)
    assert result.run_dir == tmp_path / "EXP000" / "RUN000"
    summary, episodes = summary_of(result.run_dir), rows(result.run_dir / "episodes.csv")

    assert summary["format_version"] == 3
    others = dict.fromkeys(("estimated_return", "estimated_return_spread", "log_return"))
    others |= {"run_dir": result.run_dir, "runs": ()}
    assert vars(result).items() <= (summary | others).items()
    assert (result.stop_reason, result.episodes, len(episodes)) == ("n_episodes", 25, 25)
    assert result.steps_per_second == result.env_steps / result.seconds
    lengths = np.array([int(row["length"]) for row in episodes])
    assert lengths.max() == 10
    assert [float(row["return"]) for row in episodes] == list(lengths * (lengths + 1) / 2)  # raw
    at = np.array([int(row["env_steps"]) for row in episodes])
    assert (np.diff(at) > 0).all() and (at >= lengths.cumsum()).all() and at[-1] <= result.env_steps
    assert (result.run_dir / "model.txt").read_text() == Policy.load(
        result.run_dir
    ).summary() + "\n"
    assert (result.run_dir / "Plots" / "Reward_plot.png").read_bytes().startswith(b"\x89PNG")
    assert float(rows(result.run_dir / "metrics.csv")[-1]["loss"]) > 0


@pytest.mark.slow
def test_a_runs_config_repeats_it_exactly_and_another_seed_does_not(train):
    noisy = {"env": f"{TOYS}:GlobalNoise", "dropout": 0.2, "total_steps": 300, "eval_interval": 100}
    first = train(**BRIEF | noisy, seed=7).run_dir
    again = exarl_lite.train(config=first / "config.json").run_dir
    other = exarl_lite.train(config=first, seed=8).run_dir

    assert [run.name for run in (first, again, other)] == ["RUN000", "RUN001", "RUN002"]
    assert episodes_without_times(again) == episodes_without_times(first)
    assert np.array_equal(weights_of(again), weights_of(first))
    assert episodes_without_times(other) != episodes_without_times(first)


@pytest.mark.slow
def test_with_no_stop_rule_a_run_ends_at_the_envs_threshold(train):
    result = train(agent="PPO", model_type="GRU", env="ToyRecall-v0", eval_interval=500)
    config = json.loads((result.run_dir / "config.json").read_text())
    assert (config["target_return"], config["total_steps"]) == (0.95, 500_000)
    assert result.stop_reason == "target_return"
    policy = Policy.load(result.run_dir)
    returns = [play(policy, toy_envs.Recall(), seed)[1] for seed in range(50)]
    assert np.mean(returns) == result.eval_return == 1


def test_a_run_too_short_to_learn_is_allowed_with_a_notice(train, capsys):
    result = train(time_limit=1e-3, min_replay_size=50_000, eval_episodes=0)
    assert (result.stop_reason, result.updates, result.eval_return) == ("time_limit", 0, None)
    assert "before learning began" in capsys.readouterr().err
    assert Policy.load(result.run_dir).act(np.zeros(4)) in (0, 1)


@pytest.mark.stand_in
def test_a_bad_number_stops_the_run_and_the_last_good_policy_stays(train, tmp_path):
    fault = {"fault": "inf reward", "after": 103}
    with pytest.raises(RunError, match="env 0, step 3 of episode 21"):
        train(**UNLIMITED, env=toy_envs.Faulty, env_kwargs=fault, eval_interval=64)
    run_dir = tmp_path / "EXP000" / "RUN000"
    assert summary_of(run_dir)["stop_reason"] == "error"
    assert summary_of(run_dir)["policy_env_steps"] == 192
    assert [row["crashed"] for row in rows(run_dir / "episodes.csv")] == ["0"] * 2 * 20 + ["1"]
    assert np.isfinite(weights_of(run_dir)).all()


@pytest.mark.parametrize(("agent", "functions"), [("R2D2", 1), ("PPO", 2)])
def test_each_function_is_compiled_once(train, monkeypatch, agent, functions):
    made, function = [], tf.function
    monkeypatch.setattr(tf, "function", lambda *a, **k: made.append(a) or function(*a, **k))
    train(**BRIEF | {"total_steps": 600}, agent=agent, env=toy_envs.AnySpaces)
    assert len(made) == functions


def test_an_output_folder_that_is_a_file_is_refused(train, tmp_path):
    (tmp_path / "taken").write_text("mine")
    with pytest.raises(UsageError, match="taken is not a writable folder"):
        train(output_dir=tmp_path / "taken" / "results")


@pytest.mark.stand_in
def test_a_signal_cuts_an_evaluation_short(train):
    class Endless(toy_envs.Ones):
        def reward(self, action):
            assert self.t <= 500
            if self.t == 500:  # only an evaluation gets this far
                signal.raise_signal(signal.SIGTERM)
            return 1.0

    result = train(
        **BRIEF | {"total_steps": 200, "eval_episodes": 1}, env=Endless, eval_interval=64
    )
    assert (result.stop_reason, result.env_steps, result.eval_return) == ("signal", 64, None)
    assert Policy.load(result.run_dir).act([0]) in (0, 1)


def test_a_script_named_for_its_env_does_not_train_again(train, tmp_path):
    (tmp_path / "script.py").write_text("import exarl_lite\nexarl_lite.train()")
    with pytest.raises(UsageError, match=r"script\.py calls train.*__main__"):
        train(env=f"{tmp_path}/script.py:Env")
