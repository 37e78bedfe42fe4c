"""Several seeds of one command."""

import json
import signal

import pytest

import exarl_lite
from driver.main import main
from exarl_lite import UsageError, intervals
from tests.support import BRIEF, flags, python, summary_of

ENVS = "tests.budget_envs"
A3C = BRIEF | {"agent": "A3C", "learning_rate": 0.02, "rollout_length": 8, "eval_episodes": 10}
TANK = A3C | {"env": f"{ENVS}:Tank", "total_steps": 1040, "eval_interval": 500}


@pytest.mark.slow
def test_seeds_are_runs_like_any_other_and_go_on_after_a_stop(train, tmp_path):
    def stop(event):
        if event.run_dir.name == "RUN001":
            signal.raise_signal(signal.SIGTERM)

    given = {"agent": "random", "env": "tests.toy_envs:AnySpaces", "total_steps": 512, "seed": 5}
    stopped = train(**given, seeds=3, callbacks=stop)
    assert (stopped.stop_reason, len(stopped.runs)) == ("signal", 1)
    result = exarl_lite.resume(stopped.run_dir)
    assert [run.run_dir.name for run in result.runs] == ["RUN000", "RUN001", "RUN002"]
    assert result.runs[2].eval_return == train(**given | {"seed": 7}).eval_return
    report = json.loads((result.run_dir / "seeds.json").read_text())
    estimate = intervals.estimate([run.eval_return for run in result.runs])
    assert (result.eval_return, report["eval_return_interval"]) == (
        estimate.mean,
        estimate.interval,
    )
    assert result.simulator_steps >= 3 * 512 and (result.run_dir / "Plots/Comparison.png").exists()


@pytest.mark.slow
def test_a_change_to_several_seeds_outlives_a_stop(train):
    home = train(agent="random", step_budget=200, seeds=2).run_dir
    stop = {"callbacks": lambda _: signal.raise_signal(signal.SIGTERM)}
    assert not exarl_lite.resume(home, step_budget=800, seeds=3, **stop).runs
    assert [run.simulator_steps for run in exarl_lite.resume(home).runs] == [800] * 3


def test_the_same_command_goes_on_with_unfinished_seeds_and_repeats_finished_ones(train):
    given = {"agent": "random", "total_steps": 256, "seeds": 2}
    stopped = train(**given, callbacks=lambda _: signal.raise_signal(signal.SIGTERM))
    result = train(**given)
    assert result.run_dir == stopped.run_dir and result.runs[0].run_dir.name == "RUN000"
    assert train(**given).run_dir.name == "SEEDS001"


@pytest.mark.slow
@pytest.mark.stand_in
def test_seeds_under_mpi(tmp_path):
    given = flags(**TANK, seeds=2, baseline=f"{ENVS}:perfect", run_id="x", output_dir=tmp_path)
    done = python("-m", "driver", *given, ranks=3)
    assert done.returncode == 0 and done.stdout.count("Their mean score") == 1, done.stderr
    assert summary_of(tmp_path / "EXP000/x-seed1")["world_size"] == 3


RANDOM = {"agent": "random", "total_steps": 64, "seeds": 2}


def test_a_run_made_after_a_failed_start_is_not_taken_for_a_seed(train, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr("gymnasium.envs.classic_control.CartPoleEnv.reset", lambda *_, **__: 1 / 0)
        train(**RANDOM)
    other = train(agent="random", total_steps=32, seed=9)
    assert other.run_dir not in [run.run_dir for run in train(**RANDOM).runs]


def test_an_edit_to_the_config_does_not_reach_later_seeds(train, tmp_path):
    (config := tmp_path / "config_of_mine.json").write_text('{"n_steps": 3}')
    result = train(**RANDOM, config=config, callbacks=lambda _: config.write_text('{"n_steps": 5}'))
    assert [run.eval_return for run in result.runs] == [3, 3]


def test_a_refused_change_is_forgotten_and_a_later_spelling_wins(train, monkeypatch):
    home = train(**RANDOM).run_dir
    with pytest.raises(UsageError, match="cannot change"):
        exarl_lite.resume(home, dense=[3])
    exarl_lite.resume(home, n_timesteps=300)
    assert all(run.env_steps >= 600 for run in exarl_lite.resume(home, total_steps=600).runs)
    monkeypatch.chdir(home)
    assert main(["plot", "."]) == 0
