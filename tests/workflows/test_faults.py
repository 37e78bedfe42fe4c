"""Stuck, frozen and killed ranks, and launchers that do not match their library."""

import signal
import sys
import time
from pathlib import Path

import pytest

import exarl_lite
from benchmarks.fault_campaign import interrupted_run
from exarl_lite import RunError
from exarl_lite.run import checkpoints
from tests import support
from tests.support import BRIEF, OPEN_MPI, flags, needs_open_mpi, python, rows, summary_of

DOOMED, SHARED = "tests.cluster_envs:Doomed", "tests.cluster_envs:Shared"

pytestmark = pytest.mark.slow
ENDLESS = BRIEF | {"total_steps": 10**9, "eval_episodes": 0}
RANDOM = {"workflow": "random", "envs_per_actor": 1}  # which needs no TensorFlow


def run(tmp_path, ranks, launcher=None, **given):
    options = flags(**given, output_dir=tmp_path, run_id="run")
    done = python("-m", "driver", *options, ranks=ranks, launcher=launcher, timeout=120)
    return done, tmp_path / "EXP000" / "run"


def saved_steps(run_dir):
    return checkpoints.read_manifest(run_dir).counters.env_steps


@pytest.mark.stand_in
def test_an_env_that_never_returns_is_named_and_the_checkpoint_resumes(train, tmp_path):
    with pytest.raises(RunError, match=r"stuck.*actor_timeout \(0.5 s\)"):
        train(**ENDLESS, env=DOOMED, env_kwargs={"fate": "hang"}, actor_timeout=0.5)
    run_dir = tmp_path / "EXP000" / "RUN000"
    assert saved_steps(run_dir) == 2 * 99
    assert exarl_lite.resume(run_dir, total_steps=240).env_steps == 198 + 3 * 16


@pytest.mark.parametrize("fate", ["hang", "SIGSTOP"])
def test_a_stuck_rank_is_named_and_the_learner_saves_first(tmp_path, fate):
    kwargs = {"fate": fate, "on_rank": 2}
    done, run_dir = run(tmp_path, 3, **RANDOM, env=DOOMED, env_kwargs=kwargs, actor_timeout=2)
    assert done.returncode != 0
    assert done.stderr.count("stuck on rank 2 (actor): silent") == 1, done.stderr
    assert saved_steps(run_dir) == summary_of(run_dir)["env_steps"] == 128 + 96  # one has gone on


def test_a_slow_env_is_not_stuck_and_does_not_hold_up_a_signal(tmp_path):
    """Its rollout of 32 steps takes 16 seconds."""
    given = RANDOM | {"env": DOOMED, "env_kwargs": {"fate": "hang", "pause": 0.5}}
    options = flags(**given, actor_timeout=2, output_dir=tmp_path)
    run_dir = tmp_path / "EXP000" / "RUN000"
    with support.started("-m", "driver", *options, ranks=2) as process:
        support.wait_until((run_dir / "episodes.csv").exists, process)
        time.sleep(4)
        process.send_signal(signal.SIGTERM)
        process.communicate(timeout=60)
    summary = summary_of(run_dir)
    assert (process.returncode, summary["stop_reason"]) == (0, "signal")
    assert 0 < summary["env_steps"] == summary["simulator_steps"] < 32


@pytest.mark.stand_in
def test_every_learner_saves_when_another_ones_actor_fails(tmp_path):
    fault = {
        "env": f"{support.TOYS}:Faulty",
        "env_kwargs": {"fault": "raise", "after": 50, "on_rank": 3},
    }
    done, run_dir = run(tmp_path, 4, **ENDLESS, **fault, learner_procs=2)
    assert (done.returncode, done.stderr.count("Traceback")) == (1, 1), done.stderr
    assert "rank 3" in done.stderr
    # Every step is kept but the one that failed, and none is counted that was not taken.
    assert support.summary_of(run_dir)["simulator_steps"] - 1 == saved_steps(run_dir) > 6 * 32
    assert len(checkpoints.read_manifest(run_dir).parts) == 3


def test_a_learner_that_fails_alone_ends_the_one_that_waits_for_its_gradient(tmp_path):
    (tmp_path / "agent.py").write_text(
        "import os, exarl_lite\n"
        "loss = lambda terms: terms.q_taken * (1 / (os.environ['PMI_RANK'] == '0'))\n"
        "agent = exarl_lite.Agent(based_on='DQN', loss=loss)"
    )
    done, _ = run(tmp_path, 4, **ENDLESS, agent=f"{tmp_path}/agent.py:agent", learner_procs=2)
    assert (done.returncode, done.stderr.count("Traceback")) == (1, 1), done.stderr
    assert "rank 1" in done.stderr and "ZeroDivisionError" in done.stderr


@pytest.mark.parametrize("fails_on", [0, 1])
def test_a_rank_that_fails_while_its_partner_waits_inside_the_env_ends_the_run(tmp_path, fails_on):
    kwargs = {"fails_on": fails_on, "before_sum": True}
    done, run_dir = run(tmp_path, 3, **RANDOM, env=SHARED, env_kwargs=kwargs, process_per_env=2)
    assert done.returncode != 0 and done.stderr.count("Traceback") == 1, done.stderr
    assert f"rank {1 + fails_on}" in done.stderr and "diverged" in done.stderr
    assert summary_of(run_dir)["stop_reason"] == "error"


@pytest.mark.parametrize(
    ("ranks", "message"), [(4, "mpiexec -n 3 or 5"), (3, "built with comm=")], ids=["count", "comm"]
)
def test_a_layout_that_cannot_work_is_told_once(tmp_path, ranks, message):
    done, _ = run(tmp_path, ranks, process_per_env=2)
    assert (done.returncode, len(done.stderr.splitlines())) == (2, 1), done.stderr
    assert message in done.stderr


@pytest.mark.parametrize("fate", ["SIGHUP", "SIGUSR2", "SIGXCPU"])
def test_a_signal_to_one_rank_stops_the_run_whatever_mpi_does_with_it(tmp_path, fate):
    launcher = ["env", "--default-signal=HUP", Path(sys.executable).with_name("mpiexec")]
    given = RANDOM | {"env": DOOMED, "env_kwargs": {"fate": fate, "on_rank": 1, "pause": 0.001}}
    done, run_dir = run(tmp_path, 2, launcher, **given, total_steps=5000)
    assert (done.returncode, summary_of(run_dir)["stop_reason"]) == (0, "signal"), done.stderr


def test_a_few_rounds_of_the_fault_campaign(tmp_path):
    assert len(list(interrupted_run(number=0, count=2, place=tmp_path))) == 2


@needs_open_mpi
@pytest.mark.stand_in
def test_under_ulfm_async_carries_on_without_a_killed_actor(tmp_path):
    """This also shows that Open MPI's launcher gets its own library, and not the venv's MPICH."""
    # With the pause, the other actor cannot take all the steps before this one has taken 50.
    kwargs = {"fate": "SIGKILL", "on_rank": 1, "after": 50, "pause": 0.001}
    given = BRIEF | {"env": DOOMED, "env_kwargs": kwargs}
    given |= {"workflow": "async", "total_steps": 2000, "eval_interval": 500}
    done, run_dir = run(tmp_path, 3, [*OPEN_MPI, "--with-ft", "ulfm"], **given)
    summary = summary_of(run_dir)
    assert (summary["stop_reason"], summary["eval_return"]) == ("total_steps", 5), done.stderr
    assert [(row["rank"], row["event"]) for row in rows(run_dir / "events.csv")] == [
        ("1", "killed")
    ]
    assert done.returncode == 0


@needs_open_mpi
def test_under_ulfm_a_lockstep_run_saves_and_ends(tmp_path):
    kwargs = {"fate": "SIGKILL", "on_rank": 2}
    done, run_dir = run(
        tmp_path, 3, [*OPEN_MPI, "--with-ft", "ulfm"], **RANDOM, env=DOOMED, env_kwargs=kwargs
    )
    assert "Rank 2 (actor) was killed" in done.stderr
    assert summary_of(run_dir)["stop_reason"] == "error" and saved_steps(run_dir) >= 2 * 96


@needs_open_mpi
@pytest.mark.parametrize("launcher", ["MPICH", "Open MPI"])
def test_a_library_of_the_other_mpi_gets_one_message_and_no_run(tmp_path, monkeypatch, launcher):
    venv = OPEN_MPI[0].parents[2]
    library = venv / ("openmpi/lib/libmpi.so.40" if launcher == "MPICH" else "lib/libmpi.so.12")
    monkeypatch.setenv("MPI4PY_LIBMPI", str(library))
    done, _ = run(tmp_path, 2, OPEN_MPI if launcher == "Open MPI" else None, **RANDOM)
    assert done.returncode == 2
    assert done.stderr.count("Error: ") == 1 and "MPI4PY_LIBMPI" in done.stderr, done.stderr
    assert list(tmp_path.iterdir()) == []
