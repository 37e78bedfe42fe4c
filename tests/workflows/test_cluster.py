"""Several learners, and envs on several ranks, under a real mpiexec."""

import shutil

import numpy as np
import pytest

import exarl_lite
from exarl_lite.run import checkpoints
from tests import support
from tests.support import BRIEF, ROOT, TOYS, launch, rows, score_run, summary_of

pytestmark = pytest.mark.slow
ENVS = "tests.cluster_envs"


def test_two_learners_stay_identical_learn_and_take_over_from_one(tmp_path, train):
    base = BRIEF | {"env": f"{TOYS}:AnySpaces", "learner_procs": 2, "total_steps": 320}
    plan = {
        f"{agent} {workflow}": base | {"agent": agent, "workflow": workflow, "eval_interval": 100}
        for agent in ("DQN", "A3C", "PPO")
        for workflow in ("sync", "async")
    }
    plan["DQN sync"] |= {"batch_norm": True, "dropout": 0.1, "batch_size": 7}
    plan["again"] = plan["DQN sync"]
    plan["R2D2 async"] = base | {"agent": "R2D2", "workflow": "async", "step_log": True}
    plan["SAC"] = base | {"agent": "SAC", "env_kwargs": {"actions": "bounded"}}
    plan["CartPole"] = {"agent": "PPO", "learner_procs": 2, "total_steps": 60_000, "xla": False}
    plan["CartPole"] |= {"target_return": 475, "batch_size": 256}
    alone = train(**base | {"learner_procs": 1}).run_dir
    plan["resumed"] = {"resume": str(alone), "learner_procs": 2, "total_steps": 640}
    runs = launch(tmp_path, 4, plan) | {"resumed": alone}

    for name, run_dir in runs.items():
        first, second = ((tmp_path / f"{name}.{i}.crc").read_text() for i in (0, 1))
        assert first == second, name
        assert "drift" not in (run_dir / "events.csv").read_text(), name
        assert summary_of(run_dir)["updates"] > 0, name
        assert {row["actor"] for row in rows(run_dir / "episodes.csv")} == {"0", "1"}, name
    assert summary_of(runs["CartPole"])["stop_reason"] == "target_return"
    assert np.array_equal(*(support.weights_of(runs[name]) for name in ("DQN sync", "again")))
    logged = [rows(runs["R2D2 async"] / name) for name in ("steps.csv", "steps-1.csv")]
    assert sum(map(len, logged)) == summary_of(runs["R2D2 async"])["env_steps"]

    exarl_lite.resume(alone, learner_procs=1, total_steps=800)  # and back to one
    summary, manifest = summary_of(alone), checkpoints.read_manifest(alone)
    assert (summary["env_steps"], summary["updates"]) == (800, (800 - 16) // 8)
    following = checkpoints.read_part(alone, manifest, "replay-0")["following"]
    assert np.count_nonzero(following != np.arange(len(following))) == 800  # every step is there


@pytest.mark.stand_in
def test_envs_run_on_their_own_ranks_and_large_messages_pass(tmp_path):
    shared = BRIEF | {"env": f"{ENVS}:Shared", "process_per_env": 2}
    plan = {
        "restarts": shared | {"env_kwargs": {"fails_on": 1, "lives": 2}, "env_restarts": 1},
        "wrapped": shared | {"env_wrappers": "gymnasium.wrappers:RecordEpisodeStatistics"},
        "heat": {"config": str(ROOT / "examples" / "heat_rod.json"), "workflow": "random"},
    }
    plan["heat"] |= {"target_return": None, "n_episodes": 4, "envs_per_actor": 2}
    # 250,000 inputs to 100 units are 100 MB of weights.
    plan["large"] = BRIEF | {"env": f"{ENVS}:Wide", "dense": [100], "agent": "A3C"}
    plan["large"] |= {"total_steps": 24, "eval_episodes": 0, "normalize_observations": False}
    plan["large"]["stand_in"] = False
    runs = launch(tmp_path, 3, plan)

    for name in ("restarts", "wrapped"):  # 5 steps of 1 + 2
        whole = [row for row in rows(runs[name] / "episodes.csv") if row["crashed"] == "0"]
        assert {row["return"] for row in whole} == {"15.0"}
        assert summary_of(runs[name])["eval_return"] == 15
    assert [row["role"] for row in summary_of(runs["wrapped"])["ranks"]] == [
        "learner",
        "actor",
        "env",
    ]
    events = rows(runs["restarts"] / "events.csv")
    assert len(events) == 2 and "rank 2" in events[0]["detail"]
    assert support.python("-m", "driver", "evaluate", runs["wrapped"]).stdout.startswith(
        "Mean return 5 "
    )

    whole = exarl_lite.train(**plan["heat"], process_per_env=1, output_dir=tmp_path, quiet=True)
    assert support.episodes_without_times(whole.run_dir) == support.episodes_without_times(
        runs["heat"]
    )

    assert (runs["large"] / "policy" / "weights.npz").stat().st_size > 10**8
    assert summary_of(runs["large"])["updates"] == 2
    # The actors' probabilities match the learner's, so weights and observations came whole.
    assert float(rows(runs["large"] / "metrics.csv")[-1]["behaviour_log_ratio"]) < 1e-3
    shutil.rmtree(runs["large"])


def test_the_heat_rod_is_learned(train):
    """Random play earns about -8.5, and full power whenever it is too cold about -2.9."""
    result = train(config=ROOT / "examples" / "heat_rod.json", process_per_env=1)
    assert result.stop_reason == "target_return"
    assert np.mean(score_run(result.run_dir, 20)) > -2.5
