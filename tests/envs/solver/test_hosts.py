"""A copy on a host of its own. A script stands in for ssh, and runs its command here."""

import contextlib
import os
import signal
import time
from pathlib import Path

import numpy as np
import pytest

from exarl_lite import RunError, Solver, UsageError
from exarl_lite.envs.solver.hosts import hosts_of
from tests import support
from tests.compilers import build

SSH = """#!/bin/sh
shift 3
test "$1" = down && echo "no route to host" >&2 && exit 255
printf 'Welcome!\\nand no end of line'
cd /
exec env -i HOSTNAME="$1" setsid -w sh -c "$2"
"""
MIRROR = """#include "exarl.h"
static double values[50000];
int main(void) {
    exarl_open(50000, 50000, -1.0, 1.0);
    while (exarl_next_episode(NULL))
        while (exarl_exchange(values, 0, EXARL_RUNNING, values)) {}
    return 0;
}
"""


@pytest.fixture(autouse=True)
def programs(tmp_path, monkeypatch):
    (folder := tmp_path / "bin").mkdir()
    for name, text in {"ssh": SSH, "scontrol": "#!/bin/sh\nseq -f n%g 1 ${3#n-}"}.items():
        (folder / name).write_text(text)
        (folder / name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{folder}:{os.environ['PATH']}")
    for name in [x for x in os.environ if x.startswith("SLURM")]:
        monkeypatch.delenv(name)


def is_running(program):
    for folder in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            if (folder / "exe").readlink() == program:
                return True
    return False


def test_each_copy_has_its_own_entry_and_any_others_share_their_actors_first():
    assert [hosts_of(x, 2, ["a", "b,c", "d"]) for x in range(6)] == [
        "a",
        "b,c",
        "d",
        "b,c",
        "a",
        "b,c",
    ]


def test_a_number_divides_the_jobs_nodes_but_for_the_first(monkeypatch):
    monkeypatch.setenv("SLURM_JOB_NODELIST", "n-6")
    assert [hosts_of(x, 2, 2) for x in range(3)] == ["n2,n3", "n4,n5", "n2,n3"]
    with pytest.raises(UsageError, match=r"needs 7 nodes: .* It has 6"):
        hosts_of(0, 3, 2)


@pytest.mark.parametrize(
    ("hosts", "message"),
    [
        ([], "an entry for each actor, but have 0 for 1"),
        (2, "this is no job"),
        (["a,b"], "its command has no {host}"),
        *((x, "must be a list such as") for x in ("a", ["-oOption"], ["a b"], [["a"]], 0, True)),
    ],
)
def test_wrong_hosts_are_refused(tmp_path, hosts, message):
    with pytest.raises(UsageError, match=message):
        Solver(["true"], hosts=hosts, logs=tmp_path)


def test_copies_play_on_their_hosts_in_their_folders_with_the_runs_variables(
    solver, toy, tmp_path, monkeypatch
):
    monkeypatch.setenv("LICENCE", "a 'b'\nc")
    script = 'printf %s "$HOSTNAME {host} $LICENCE" > seen; echo hello; exec "$0" file'
    copies = [solver("sh", "-c", script, toy, hosts=["a", "b:2"], own_folder=True) for _ in "ab"]
    for env in copies:
        assert env.reset(seed=12)[0].tolist() == [12, 0]
        assert env.step([0.5, 2])[1:] == (2.5, False, False, {"ranks": 1})
        env.close()
    assert not is_running(toy)
    for number, hosts in enumerate(["a a", "b b:2"]):
        (log,) = (tmp_path / "logs").glob(f"*-copy{number}-*.log")
        assert "hello" in log.read_text() and (log.with_suffix("") / "final.dat").exists()
        assert (log.with_suffix("") / "seen").read_text() == f"{hosts} a 'b'\nc"


def test_messages_far_larger_than_a_pipe_arrive_unchanged(solver, tmp_path):
    (tmp_path / "mirror.c").write_text(MIRROR)
    env = solver(build("cc", tmp_path / "mirror", "mirror.c"), hosts=["a"], timeout=60)
    env.reset()
    for action in np.random.default_rng(0).uniform(-1, 1, (3, 50_000)):
        assert np.array_equal(env.step(action)[0], action)


def test_a_program_of_one_episode_is_started_again(solver, toy):
    env = solver(toy, "once", hosts=["a"])
    assert [env.reset(seed=seed)[0][0] for seed in (1, 2)] == [1, 2]


@pytest.mark.parametrize(
    ("mode", "message"),
    [("exit", "ended with status 3"), ("killed", "was killed by signal 9"), ("hang", "has said")],
)
def test_a_fault_names_the_host_and_leaves_nothing_there(solver, toy, mode, message):
    env = solver(toy, mode, hosts=["a"], timeout=60)
    env.reset()
    env.step([0, 0]), env.step([0, 0])
    env._process._milliseconds = 500 if mode == "hang" else None
    with pytest.raises(RunError, match=f"(?s)` on a {message}.*\\| the mesh is tangled"):
        env.step([0, 0])
    wait_for_the_end_of(toy)


def test_a_host_that_cannot_be_reached_is_named(solver, toy):
    with pytest.raises(RunError, match=r"(?s)no route to host.*ssh did not reach down"):
        solver(toy, hosts=["down"])


def test_a_solver_on_another_host_does_not_outlive_a_killed_run(toy, tmp_path):
    code = "import sys, exarl_lite; env = exarl_lite.Solver(sys.argv[1:], hosts=['a']); env.reset()"
    code += "\nwhile True: env.step([0, 0])"
    with support.started("-c", code, toy, "hang", cwd=tmp_path) as process:
        logs = tmp_path / "solvers"
        support.wait_until(lambda: any("mesh" in x.read_text() for x in logs.glob("*")), process)
        process.send_signal(signal.SIGKILL)
    wait_for_the_end_of(toy)


def wait_for_the_end_of(program):
    deadline = time.monotonic() + 20
    while is_running(program):
        assert time.monotonic() < deadline
        time.sleep(0.1)


@pytest.mark.slow
@pytest.mark.parametrize("hosts", [None, ["far"]])
def test_a_solver_that_needs_seconds_to_write_its_results_is_not_cut_off(
    solver, toy, tmp_path, hosts
):
    env = solver(toy, "slow_end", folder=tmp_path, hosts=hosts)
    env.reset()
    env.close()
    assert (tmp_path / "final.dat").exists()
