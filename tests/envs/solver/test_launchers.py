"""Two copies of an MPI solver at once, under a real mpiexec."""

import os
import re
import subprocess
import sys
import uuid
from pathlib import Path

import pytest

from exarl_lite.envs.solver import cores
from tests.compilers import INCLUDE
from tests.support import OPEN_MPI, needs_open_mpi

pytestmark = pytest.mark.skipif(len(cores.of_this_process()) < 2, reason="it binds to two cores")
MPICH = [Path(sys.executable).with_name("mpiexec")]


@pytest.fixture(
    scope="module",
    params=[
        pytest.param(MPICH, id="MPICH"),
        pytest.param(OPEN_MPI, id="Open MPI", marks=needs_open_mpi),
    ],
)
def mpi(request, tmp_path_factory):
    """A launcher, and the solver built for it."""
    source, program = (
        Path(__file__).with_name("placed.c"),
        tmp_path_factory.mktemp("mpi") / "placed",
    )
    mpicc = request.param[0].with_name("mpicc")
    subprocess.run([mpicc, "-I", INCLUDE, source, "-o", program], check=True, timeout=120)
    return request.param, program


@pytest.fixture
def two_copies(solver, tmp_path, monkeypatch):
    """Plays both, and returns the CPUs of each rank of each, as noted in the copy's own folder."""
    monkeypatch.setattr(cores, "_RESERVATION", f"\0{uuid.uuid4()}-{{}}")
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)

    def played(*command, **options):
        copies = [solver(*command, "copy{copy}", timeout=60, **options) for _ in range(2)]
        for env in copies:
            env.reset()
        assert [env.step([0])[0][0] for env in copies] == [1, 1]
        for env in copies:
            env.close()
        return [cpus_noted_by(number) for number in range(2)]

    def cpus_noted_by(number):
        notes = sorted((tmp_path / "logs").glob(f"*-copy{number}-*/rank*"))
        found = (re.fullmatch(f"copy{number}: .* CPUs (.*)\n", x.read_text()) for x in notes)
        return [set(map(int, x[1].split())) for x in found]

    return played


def test_copies_get_cores_of_their_own(mpi, two_copies):
    launcher, program = mpi
    (one,), (other,) = two_copies(*launcher, "-host", "{host}", "-n", 1, program, own_folder=True)
    assert not one & other


def test_copies_of_two_ranks_run_in_their_folders_on_the_cpus_that_their_numbers_pick(
    mpi, two_copies
):
    launcher, program = mpi
    first, second = sorted(os.sched_getaffinity(0))[:2]
    pick = ["sh", "-c", f'exec taskset -c $(({first} + {{copy}} * {second - first})) "$@"', "sh"]
    placed = two_copies(*pick, *launcher, "-wdir", "{folder}", "-n", 2, program)
    assert placed == [[{first}, {first}], [{second}, {second}]]
