"""Which launcher started a process, and what its variables do to other programs."""

import os
import subprocess
import sys

import pytest

from exarl_lite.workflows.mpi.launchers import find_launcher, hidden_from_children, launcher_rank
from tests.support import BRIEF, OPEN_MPI, ROOT, flags, needs_open_mpi, python, summary_of

RANDOM = {"agent": "random", "envs_per_actor": 1, "total_steps": 64}
SRUN = {"SLURM_STEP_NUM_TASKS": 4, "SLURM_PROCID": 0}
MPICH = [os.path.join(sys.prefix, "bin", "mpiexec")]  # noqa: PTH118
both_launchers = pytest.mark.parametrize(
    "launcher", [MPICH, pytest.param(OPEN_MPI, marks=needs_open_mpi)], ids=["MPICH", "Open MPI"]
)


@pytest.mark.parametrize(
    ("variables", "rank", "size"),
    [
        ({"OMPI_COMM_WORLD_SIZE": 3, "OMPI_COMM_WORLD_RANK": 2, "PMI_RANK": 0}, 2, 3),
        ({"PMI_SIZE": 3, "PMI_RANK": 1, **SRUN}, 1, 3),
        ({"PMI_ID": 2}, 2, None),
        ({"ALPS_APP_PE": 5}, 5, None),
        (SRUN | {"SLURM_PTY_PORT": 1, "SLURM_TASK_PID": os.getpid()}, 0, 4),
        (SRUN | {"SLURM_PTY_PORT": 1, "SLURM_TASK_PID": 0, "PMI_SIZE": 4}, 0, "alone"),
        ({"PMI_RANK": 3}, 0, "alone"),
    ],
)
def test_the_rank_is_that_of_the_launcher_that_was_found(monkeypatch, variables, rank, size):
    for name, value in variables.items():
        monkeypatch.setenv(name, str(value))
    assert (launcher_rank(), launcher.size if (launcher := find_launcher()) else "alone") == (
        rank,
        size,
    )


def test_a_child_sees_the_users_variables_and_not_the_launchers(monkeypatch):
    for name in (
        "PMI_FD",
        "PMI_RANK",
        "PMIX_NAMESPACE",
        "OMPI_MCA_ess",
        "OMPI_MCA_btl",
        "PMIX_MCA_gds",
    ):
        monkeypatch.setenv(name, "1")
    with hidden_from_children():
        seen = subprocess.check_output(["env"], text=True).splitlines()
        assert os.environ["PMI_RANK"] == "1" and "PMI_FD" not in os.environ
    assert {x for x in seen if x.startswith(("PMI", "OMPI"))} == {
        "OMPI_MCA_btl=1",
        "PMIX_MCA_gds=1",
    }
    assert b"PMI_FD=1" in subprocess.check_output(["env"])


@pytest.mark.slow
@both_launchers
def test_an_env_can_run_an_mpi_program(tmp_path, launcher):
    given = flags(**RANDOM, env="tests.cluster_envs:RunsAProgram", output_dir=tmp_path)
    done = python("-m", "driver", *given, ranks=2, launcher=launcher, timeout=90)
    assert done.returncode == 0, done.stderr


@pytest.mark.slow
def test_ranks_that_talk_to_their_launcher_by_a_port_make_one_run(tmp_path):
    given = flags(**RANDOM, output_dir=tmp_path)
    done = python("-m", "driver", *given, ranks=3, launcher=[*MPICH, "-pmi-port"], timeout=90)
    assert [summary_of(run)["world_size"] for run in tmp_path.glob("*/*")] == [3], done.stderr


def test_aprun_with_a_library_that_does_not_know_it_is_refused(tmp_path):
    done = python("-m", "driver", cwd=tmp_path, env={"ALPS_APP_PE": "0"}, timeout=60)
    assert done.returncode == 2 and "aprun" in done.stderr


@pytest.mark.slow
@both_launchers
@pytest.mark.stand_in
def test_evaluate_on_a_shared_env_runs_under_a_launcher(train, launcher):
    run_dir = train(**BRIEF, env="tests.toy_envs:Toy").run_dir
    given = flags(env="tests.cluster_envs:Shared", process_per_env=2, episodes=1)
    done = python(
        "-m", "driver", "evaluate", run_dir, *given, ranks=3, launcher=launcher, timeout=60
    )
    assert (done.returncode, done.stdout.count("Mean return 5 ")) == (0, 1), done.stderr


def test_the_thread_level_is_the_one_that_mpi4py_is_told():
    code = (
        "from exarl_lite.workflows.mpi.launchers import start_mpi\n"
        "MPI = start_mpi(None); assert MPI.Query_thread() == MPI.THREAD_FUNNELED"
    )
    done = python("-c", code, env={"MPI4PY_RC_THREAD_LEVEL": "funneled"})
    assert done.returncode == 0, done.stderr


def job(tmp_path, script, body, **variables):
    """A job script, with a shell function's `body` for each launcher. Returns what it did."""
    (tools := tmp_path / "bin").mkdir()
    programs = {"srun": body, "mpirun": body, "scontrol": 'echo "scontrol $*"'}
    for name, text in programs.items():
        (tools / name).write_text(f"#!/bin/sh\n{text}\n")
        (tools / name).chmod(0o755)
    variables |= {
        "SLURM_JOB_ID": "7",
        "LSB_JOBID": "7",
        "LSB_DJOB_NUMPROC": "2",
        "PYTHON": sys.executable,
    }
    variables = os.environ | variables | {"PATH": f"{tools}:{os.environ['PATH']}"}
    command = ["bash", ROOT / "scripts" / script]
    return subprocess.run(command, cwd=tmp_path, env=variables, capture_output=True, text=True)


RUN = "mkdir -p results/EXP000/job7/checkpoint; cd results/EXP000/job7; "


@pytest.mark.parametrize("script", ["slurm.sbatch", "lsf.bsub"])
@pytest.mark.parametrize(("left", "status"), [("UNFINISHED", 1), ("summary.json", 0)])
def test_a_job_fails_if_its_run_is_unfinished(tmp_path, script, left, status):
    done = job(tmp_path, script, f"{RUN} touch {left}")
    assert (done.returncode, "did not finish" in done.stderr) == (status, bool(status))


@pytest.mark.parametrize("cpus", [{}, {"SLURM_CPUS_PER_TASK": "3"}])
def test_a_task_of_an_array_requeues_itself_alone_and_asks_for_no_cpus_unasked(tmp_path, cpus):
    body = (
        RUN
        + """echo '"stop_reason": "signal"' >summary.json; echo "cpus=$SRUN_CPUS_PER_TASK."
    echo '"env_steps": 5' >checkpoint/checkpoint.json"""
    )
    done = job(
        tmp_path, "slurm.sbatch", body, SLURM_ARRAY_JOB_ID="7", SLURM_ARRAY_TASK_ID="2", **cpus
    )
    assert (
        "scontrol requeue 7_2" in done.stdout and f"cpus={''.join(cpus.values())}." in done.stdout
    )
