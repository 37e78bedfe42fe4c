"""Real ranks under a real mpiexec. Several runs share a launch, and so one import of TensorFlow."""

import json
import os
import signal

import numpy as np
import pytest

from exarl_lite import Policy
from exarl_lite.run import checkpoints
from tests import support
from tests.support import BRIEF, TOYS, flags, launch, python, rows, summary_of


def witnesses(folder):
    return [json.loads(path.read_text()) for path in folder.glob("witness-*.json")]


PACE = {
    "total_steps": 2048,
    "min_replay_size": 256,
    "epsilon_decay_steps": 4096,
    "epsilon_min": 0.02,
}


def assert_pace(run_dir):
    summary, last = summary_of(run_dir), rows(run_dir / "metrics.csv")[-1]
    assert 2048 <= summary["env_steps"] <= 2048 + 16 * (summary["world_size"] - 1)  # a rollout each
    assert summary["updates"] == (summary["env_steps"] - 256) // 16 * 2
    assert float(last["epsilon"]) == pytest.approx(1 - 0.98 * summary["env_steps"] / 4096, rel=1e-5)


@pytest.mark.slow
def test_every_agent_trains_in_both_workflows(tmp_path):
    models = {
        "sync": {"DQN": "MLP", "R2D2": "GRU", "A3C": "Attention", "PPO": "LSTM", "SAC": "MLP"},
        "async": {"DQN": "LSTM", "R2D2": "Attention", "A3C": "MLP", "PPO": "GRU", "TD3": "LSTM"},
    }
    base = BRIEF | {"env": f"{TOYS}:AnySpaces", "total_steps": 200, "eval_interval": 100}
    plan = {
        f"{agent} {workflow}": base | {"agent": agent, "model_type": model, "workflow": workflow}
        for workflow in models
        for agent, model in models[workflow].items()
    }
    for name in ("DQN sync", "A3C async"):
        plan[name]["env_kwargs"] = {"observations": "everything"}
    for name in ("SAC sync", "TD3 async"):
        plan[name]["env_kwargs"] = {"actions": "bounded"}
    plan["PPO sync"] |= {  # under async, the actor that first has TensorFlow may take all the steps
        "custom_model": "tests.models.user_models:for_dict",
        "env_kwargs": {"observations": "dict", "actions": "box"},
    }
    for name in plan.keys() - {"DQN sync", "R2D2 async", "A3C async", "PPO sync", "SAC sync"}:
        plan[name]["stand_in"] = True  # a learner cannot tell which workflow feeds it
    for name, run_dir in launch(tmp_path, 3, plan).items():
        summary = summary_of(run_dir)
        assert (summary["world_size"], summary["stop_reason"]) == (3, "total_steps"), name
        assert summary["updates"] > 0 and 200 <= summary["env_steps"] < 200 + 2 * 16, name
        assert {row["actor"] for row in rows(run_dir / "episodes.csv")} == {"0", "1"}, name
        lag = float(rows(run_dir / "metrics.csv")[-1]["policy_lag"])
        assert (lag > 0) == (name not in ("A3C sync", "PPO sync")), name


@pytest.mark.slow
def test_sync_repeats_exactly_and_async_learns_and_keeps_fast_actors_busy(tmp_path):
    noisy = BRIEF | PACE | {"env": f"{TOYS}:GlobalNoise", "eval_interval": 500}
    memory = {"agent": "A3C", "model_type": "LSTM", "workflow": "async", "env": f"{TOYS}:Recall"}
    memory |= {"target_return": 1, "eval_interval": 1000, "eval_episodes": 30, "xla": False}
    pauses = {"folder": str(tmp_path), "pause": 0.002, "slow_rank": 2, "slow_pause": 0.04}
    uneven = BRIEF | PACE | {"env": f"{TOYS}:Witness", "env_kwargs": pauses, "workflow": "async"}
    plan = {"a": noisy, "b": noisy, "memory": memory | {"total_steps": 100_000}}
    runs = launch(tmp_path, 3, plan | {"uneven": uneven | {"eval_episodes": 0}})

    assert support.episodes_without_times(runs["a"]) == support.episodes_without_times(runs["b"])
    assert np.array_equal(support.weights_of(runs["a"]), support.weights_of(runs["b"]))
    returns = [row["return"] for row in rows(runs["a"] / "episodes.csv")]
    assert len(set(returns)) == len(returns)  # the ranks' global generators differ too
    assert summary_of(runs["memory"])["stop_reason"] == "target_return"
    actors = [row["actor"] for row in rows(runs["uneven"] / "episodes.csv")]
    assert actors.count("0") > 4 * actors.count("1") > 0  # beside one that is 20 times slower
    assert_pace(runs["a"])
    assert_pace(runs["uneven"])


@pytest.mark.slow
def test_q_learning_keeps_its_pace_with_one_actor_or_eight_light_sleeping_ones(tmp_path, train):
    assert_pace(train(**BRIEF | PACE).run_dir)
    actors, env = 8, {"env": f"{TOYS}:Witness", "env_kwargs": {"folder": str(tmp_path)}}
    plan = {
        mode: BRIEF | env | PACE | {"workflow": mode, "seed": i}
        for i, mode in enumerate(["sync", "async"])
    }
    plan["few"] = BRIEF | {"workflow": "async", "n_episodes": 1, "total_steps": None, "n_steps": 3}
    runs = launch(tmp_path, actors + 1, plan)
    assert_pace(runs["sync"])
    assert_pace(runs["async"])
    assert len(rows(runs["few"] / "episodes.csv")) == 1

    reports = witnesses(tmp_path)
    seeds = [seed for report in reports for seed in report["seeds"]]
    assert len(set(seeds)) == len(seeds) > 2 * 2 * actors
    assert {report["rank"] for report in reports} == set(range(1, actors + 1))
    share = max(1, len(os.sched_getaffinity(0)) // (actors + 1))
    for report in reports:
        assert report["heavy"] == []  # so it cannot have claimed a GPU
        assert max(report["threads"]) <= share
    # The longest-lived envs sat through the learner's import of TensorFlow.
    waiter = max(reports, key=lambda report: report["seconds"])
    assert waiter["cpu_seconds"] < 0.15 * waiter["seconds"]


@pytest.mark.parametrize(
    ("kwargs", "words", "tracebacks"),
    [
        ({"fault": "constructor"}, ["failed on rank", "licence has run out"], 1),
        ({"fault": "constructor", "on_rank": 2, "thread": True}, ["rank 2", "licence"], 1),
        (
            {"fault": "raise", "on_rank": 2, "thread": True},
            ["rank 2", "diverged", "env 0, step 3"],
            1,
        ),
        ({"fault": "exit", "on_rank": 1}, ["rank 1", "SystemExit"], 1),
        ({"fault": "nan observation", "on_rank": 2}, ["rank 2: env 0, step 3", "NaN"], 0),
    ],
    ids=["every constructor", "one constructor", "step", "sys.exit", "nan"],
)
@pytest.mark.slow
def test_a_failing_actor_ends_every_rank_with_one_account(tmp_path, kwargs, words, tracebacks):
    given = {"env": f"{TOYS}:Faulty", "env_kwargs": kwargs, "output_dir": tmp_path}
    options = flags(**given, workflow="random", quiet=True)  # which needs no TensorFlow
    done = python("-m", "driver", *options, ranks=3, timeout=90)
    assert done.returncode == 1
    assert done.stderr.count("Traceback") == tracebacks, done.stderr
    assert all(word in done.stderr for word in words), done.stderr
    if kwargs["fault"] != "constructor":
        assert summary_of(tmp_path / "EXP000" / "RUN000")["stop_reason"] == "error"


@pytest.mark.slow
def test_a_failure_does_not_wait_for_an_actor_that_is_stuck(tmp_path):
    (tmp_path / "sim.py").write_text(
        "import os, time\n"
        "def make():\n"
        "    time.sleep(600 if os.environ['PMI_RANK'] == '1' else 0)\n"
        "    raise OSError('no licence')"
    )
    done = python("-m", "driver", "--env", "sim.py:make", ranks=3, cwd=tmp_path, timeout=60)
    assert done.returncode != 0
    assert done.stderr.count("Traceback") == 1 and "rank 2" in done.stderr


@pytest.mark.slow
def test_a_failing_learner_ends_every_rank(tmp_path):
    (tmp_path / "agent.py").write_text(
        "import exarl_lite\nbroken = exarl_lite.Agent(based_on='DQN', loss=lambda terms: 1 / 0)"
    )
    env = {"env": f"{TOYS}:Witness", "env_kwargs": {"folder": "."}}
    options = flags(**BRIEF, **env, agent="agent.py:broken", workflow="async")
    done = python("-m", "driver", *options, ranks=3, cwd=tmp_path, timeout=90)
    assert done.returncode == 1
    assert done.stderr.count("Traceback") == 1
    assert "rank 0" in done.stderr and "ZeroDivisionError" in done.stderr
    assert len(witnesses(tmp_path)) == 4  # the actors have closed their envs


@pytest.mark.parametrize(
    "options",
    [["--gama", "1"], ["--env", "Nope-v0"], ["--env", "Pendulum-v1"], ["--dense", "1", "2"]],
)
def test_wrong_input_is_told_once_not_once_per_rank(tmp_path, options):
    done = python("-m", "driver", *options, ranks=3, cwd=tmp_path, timeout=60)
    assert done.returncode == 2
    assert len(done.stderr.splitlines()) == 1 and done.stderr.startswith("Error: ")
    assert list(tmp_path.iterdir()) == []


def test_a_launcher_that_mpi_does_not_see_never_makes_lone_runs(tmp_path):
    done = python("-m", "driver", cwd=tmp_path, env={"OMPI_COMM_WORLD_SIZE": "4"}, timeout=60)
    assert done.returncode == 2
    assert "started 4 ranks" in done.stderr and "MPI4PY_LIBMPI" in done.stderr


@pytest.mark.parametrize(
    ("ranks", "number", "given"),
    [
        (1, signal.SIGTERM, {"workflow": "random"}),
        (2, signal.SIGUSR1, {"workflow": "random"}),
        (3, signal.SIGINT, BRIEF | {"workflow": "async"}),
    ],
    ids=["SIGTERM", "SIGUSR1", "SIGINT"],
)
@pytest.mark.stand_in
def test_a_signal_stops_the_run_with_a_checkpoint(tmp_path, ranks, number, given):
    run_dir = tmp_path / "EXP000" / "RUN000"
    log = run_dir / "episodes.csv"
    options = flags(**given | {"total_steps": 10**9}, output_dir=tmp_path)
    with support.started("-m", "driver", *options, ranks=ranks) as process:
        support.wait_until(lambda: log.exists() and len(rows(log)) > 9, process)
        process.send_signal(number)
        output, _ = process.communicate(timeout=60)
    summary = summary_of(run_dir)
    assert (process.returncode, summary["stop_reason"]) == (0, "signal")
    assert checkpoints.read_manifest(run_dir).counters.episodes == len(rows(log))
    assert "driver resume" in output
    assert ranks < 3 or Policy.load(run_dir).act(np.zeros(4)) in (0, 1)
