"""Each copy of an MPI solver runs on its actor's node, and clear of the others."""

import contextlib
import os
import sys
import uuid

import pytest

from exarl_lite import variables
from exarl_lite.ancestors import Ancestor
from exarl_lite.envs.solver import cores
from exarl_lite.envs.solver.placement import place

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux binds processes")
JOB = {
    "SLURM_JOB_ID": "7",
    "SLURM_JOB_NUM_NODES": "2",
    "SLURM_CPUS_ON_NODE": "16",
    "SLURMD_NODENAME": "node2",
    "SLURM_CPUS_PER_TASK": "4",
}


@pytest.fixture(autouse=True)
def apart_from_other_tests(monkeypatch):
    monkeypatch.setattr(cores, "_RESERVATION", f"\0{uuid.uuid4()}-{{}}")
    for name in [x for x in os.environ if x.startswith(("SLURM", "OMP_"))]:
        monkeypatch.delenv(name)


@pytest.fixture
def placed(monkeypatch, tmp_path):
    """On a node of 8 cores, where `mpiexec` has bound the actor to core 1."""
    for name in ("mpiexec", "solver"):
        (tmp_path / name).touch(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(os, "cpu_count", lambda: 8)
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(8)) if pid else {1})
    monkeypatch.setattr(cores, "launcher_above", lambda: Ancestor(99, tmp_path))
    monkeypatch.setattr(cores, "Path", lambda _: tmp_path / "absent")
    with contextlib.ExitStack() as stack:

        def placed(line, reservation=None):
            reservation = reservation or cores.Reservation()
            stack.callback(reservation.release)
            return place(line.split(), reservation)

        yield placed


@pytest.fixture
def in_a_job(monkeypatch):
    for name, value in JOB.items():
        monkeypatch.setenv(name, value)


def test_copies_take_free_cores_then_share_all_and_give_them_back(placed):
    first = cores.Reservation()
    assert placed("mpiexec -n 3 solver", first).cpus == [1, 6, 7]
    assert placed("mpiexec -np 3 solver -n 100").cpus == [3, 4, 5]
    assert placed("mpiexec -n 3 solver").cpus == list(range(8))
    assert placed("nice mpiexec -n 1 solver : -n 1 solver").cpus == [0, 2]
    first.release()
    assert placed("mpiexec -n 3 solver").cpus == [1, 6, 7]


def test_a_copy_keeps_its_cores_when_better_ones_have_come_free(placed):
    first, second = cores.Reservation(), cores.Reservation()
    placed("mpiexec -n 2 solver", first)
    assert placed("mpiexec -n 2 solver", second).cpus == [5, 6]
    first.release()
    assert placed("mpiexec -n 2 solver", second).cpus == [5, 6]
    assert placed("mpiexec -n 3 solver", second).cpus == [1, 6, 7]


def test_naming_the_actors_own_host_does_not_cost_a_copy_its_cores(placed, in_a_job):
    assert placed("mpiexec -host node2:2 -n 2 solver").cpus == [1, 7]
    assert placed("mpiexec -host node2,node3 -n 2 solver").cpus == list(range(8))


def test_a_copy_that_the_user_binds_reserves_nothing(placed):
    placed("taskset -c 2,3 mpiexec -n 2 solver")
    assert placed("mpiexec -n 2 solver").cpus == [1, 7]


def test_a_rank_has_a_core_for_each_thread_that_the_user_asks_for(placed, monkeypatch):
    with variables.set_to({"OMP_NUM_THREADS": "4"}):  # a rank's share, which the run has set
        first = placed("mpiexec -n 2 solver")
    assert (len(first.cpus), first.variables["OMP_NUM_THREADS"]) == (2, "1")
    assert len(placed("mpiexec -x OMP_NUM_THREADS=2 -n 1 solver").cpus) == 2
    monkeypatch.setenv("OMP_NUM_THREADS", "2")
    assert len(placed("mpiexec -n 2 solver").cpus) == 4


def test_the_threads_of_one_core_count_once(placed, monkeypatch, tmp_path):
    for cpu in range(8):
        (tmp_path / f"cpu{cpu}").write_text(f"{cpu % 4},{cpu % 4 + 4}")
    monkeypatch.setattr(cores, "Path", lambda path: tmp_path / path.split("/")[5])
    assert placed("mpiexec -n 2 solver").cpus == [1, 3, 5, 7]


def test_a_launcher_in_a_script_is_not_held_to_the_actors_core_or_the_first(placed):
    script = placed("sh case.sh")
    assert script.cpus == list(range(8))
    assert script.variables["PRTE_MCA_hwloc_default_binding_policy"] == "none"


@pytest.mark.parametrize("option", ["--bind-to core", "--map-by slot:PE=2", "--cpu-set 4-7"])
def test_the_users_own_binding_stands(placed, option):
    assert not any("binding" in name for name in placed(f"mpiexec {option} -n 2 solver").variables)


def test_under_srun_a_solver_may_use_the_cpus_of_the_runs_tasks(placed, monkeypatch):
    monkeypatch.setattr(cores, "launcher_above", lambda: None)
    monkeypatch.setenv("SLURM_CPU_BIND_TYPE", "mask_cpu:")
    monkeypatch.setenv("SLURM_CPU_BIND_LIST", "0x02,0x04,0x20")
    assert placed("mpiexec -n 3 solver").cpus == [1, 2, 5]


@pytest.mark.parametrize(
    ("options", "added"),
    [
        ("-n 16", "--nodes=1 --nodelist=node2 "),
        ("--mpi=pmi2 --ntasks=2", "--nodes=1 --nodelist=node2 "),
        ("-n17", ""),
        ("-N 2 -n 4", ""),
        ("-w node2 -n 4", "--nodes=1 "),
        ("--nodelist=node3,node4 -n 4", "--nodes=2 "),
        ("-w node3,node4 -N 3 -n 4", ""),
        ("-w node[3-4] -n 4", ""),
    ],
)
def test_srun_shares_the_jobs_cpus_on_the_actors_node(placed, in_a_job, options, added):
    command, changes, *_ = placed(f"srun {options} solver -w 3")
    assert " ".join(command) == f"srun {added}{options} solver -w 3"
    assert (changes["SLURM_OVERLAP"], changes["SLURM_CPUS_PER_TASK"]) == ("1", None)


def test_srun_binds_each_rank_to_cores_that_no_other_copy_has(placed, in_a_job):
    def binding(options):
        return placed(f"{options} solver").variables["SLURM_CPU_BIND"]

    assert binding("srun -n 2") == "mask_cpu:0x2,0x80"
    assert binding("srun -n 2 -c 2") == binding("srun -n 2 -w node3") == "none"
    assert binding("env OMP_NUM_THREADS=2 srun -N 1 -w node2 -n 2") == "mask_cpu:0x60,0x18"
    assert binding("srun -n 3") == "none"  # two cores are left


@pytest.mark.parametrize(
    ("options", "is_local"), [("-n 16", True), ("-n 17", False), ("-hosts a,b -n 2", False)]
)
def test_mpiexec_keeps_to_the_actors_node_if_it_fits(placed, in_a_job, options, is_local):
    changes = placed(f"mpiexec {options} solver").variables
    assert [name in changes for name in ("HYDRA_RMK", "PRTE_MCA_ras")] == [is_local] * 2
