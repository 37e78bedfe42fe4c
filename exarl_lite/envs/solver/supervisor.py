"""Runs a solver, and ends it if the trainer dies.

Usage: supervisor.py FOLDER STATUS CPUS SECONDS COMMAND...
It runs COMMAND on CPUS (separated by commas; empty for no change), and writes the exit status to
the descriptor STATUS. When COMMAND ends or standard input closes, it ends every process that
COMMAND started, and removes FOLDER. COMMAND has SECONDS to follow SIGTERM. If standard input
gives "p", it first gets longer to end by itself. Its output is copied to standard output, which is
a pipe, or a log that is open to read and append.
"""

import contextlib
import ctypes
import os
import select
import shutil
import signal
import subprocess
import sys
import threading
import time

_PR_SET_CHILD_SUBREAPER = 36
SECONDS_TO_END = 2.0  # after SIGTERM
SECONDS_TO_FINISH = 8.0  # more after a closed pipe, when a solver may be writing its results
_TICK = 0.01
LARGEST_LOG = 10**7  # bytes. A log that would pass this is cut to its later half.
_CUT = b"[exarl_lite has removed earlier output, to limit the size of this log.]\n"


def keep_end(log: int, size: int) -> None:
    """Shorten the log in place, so that `tail -f` keeps working."""
    if (start := os.fstat(log).st_size - size + len(_CUT)) > len(_CUT):
        end = os.pread(log, size, start)
        os.ftruncate(log, 0)
        os.lseek(log, 0, os.SEEK_SET)
        os.write(log, _CUT + end)


def _copy(output: int, log: int) -> None:
    while text := os.read(output, 1 << 16):
        with contextlib.suppress(OSError):  # a full disk must not hold the solver up
            if os.fstat(log).st_size + len(text) > LARGEST_LOG:
                keep_end(log, LARGEST_LOG // 2)
            os.write(log, text)


def _children() -> list[int]:
    found = []
    for name in filter(str.isdigit, os.listdir("/proc") if sys.platform == "linux" else ()):  # noqa: PTH208
        with contextlib.suppress(OSError), open(f"/proc/{name}/stat", "rb") as file:  # noqa: PTH123
            if int(file.read().rpartition(b")")[2].split()[1]) == os.getpid():
                found.append(int(name))
    return found


def _signal_group(solver: "subprocess.Popen[bytes]", number: int) -> None:
    with contextlib.suppress(OSError):
        os.killpg(solver.pid, number)


def _ends(solver: "subprocess.Popen[bytes]", seconds: float) -> bool:
    with contextlib.suppress(subprocess.TimeoutExpired):
        solver.wait(seconds)
    return solver.returncode is not None


def _end_all(solver: "subprocess.Popen[bytes]", seconds: float, *, patient: bool) -> None:
    """A launcher passes SIGTERM on to its ranks on other nodes, which SIGKILL would leave."""
    if not (patient and _ends(solver, seconds + SECONDS_TO_FINISH)):
        _signal_group(solver, signal.SIGTERM)
        _ends(solver, seconds)
    _signal_group(solver, signal.SIGKILL)
    solver.wait()
    while orphans := _children():  # as subreaper, we inherit those that left the group
        for pid in orphans:
            with contextlib.suppress(OSError):
                os.kill(pid, signal.SIGKILL)
                os.waitpid(pid, 0)
        time.sleep(_TICK)


def supervise(status: int, seconds: float, command: list[str]) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    woken, wake = os.pipe()
    os.set_blocking(wake, False)
    signal.set_wakeup_fd(wake, warn_on_full_buffer=False)
    # A scheduler's signals are ignored here. The run gets them too, and closes its solvers.
    for name in ("CHLD", "INT", "TERM", "HUP", "USR1", "USR2", "XCPU"):
        signal.signal(getattr(signal, f"SIG{name}"), lambda *_: None)
    output, its_output = os.pipe()
    solver = subprocess.Popen(
        command, stdin=subprocess.DEVNULL, stdout=its_output, stderr=its_output, process_group=0
    )
    os.close(its_output)
    (copying := threading.Thread(target=_copy, args=(output, 1), daemon=True)).start()
    request = b""
    while solver.poll() is None:
        if select.select([0, woken], [], [])[0][0] == 0:
            request = os.read(0, 1)
            break
        os.read(woken, 1 << 10)
    _end_all(solver, seconds, patient=request == b"p")
    copying.join(SECONDS_TO_END)
    with contextlib.suppress(OSError):
        os.write(status, b"%d" % solver.returncode)


if __name__ == "__main__":
    if sys.argv[3]:
        with contextlib.suppress(OSError):  # a control group may allow none of them
            os.sched_setaffinity(0, map(int, sys.argv[3].split(",")))
    try:
        supervise(int(sys.argv[2]), float(sys.argv[4]), sys.argv[5:])
    except OSError as error:
        sys.exit(f"It cannot be started: {error.strerror}.")
    finally:
        shutil.rmtree(sys.argv[1], ignore_errors=True)
