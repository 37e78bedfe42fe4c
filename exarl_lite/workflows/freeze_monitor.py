"""Kills a process whose Python has frozen. Usage: freeze_monitor.py PID SIGNAL SECONDS

The process keeps writing to standard input, and writes "q" before it ends on purpose. After SECONDS
of silence it gets SIGNAL, on which it prints its stack, and is killed. Time in which it is
suspended does not count.
"""

import os
import select
import signal
import sys
import time

_TICK = 0.5


def _is_stopped(pid: int) -> bool:
    try:
        with open(f"/proc/{pid}/stat", "rb") as file:  # noqa: PTH123
            return file.read().rpartition(b")")[2].split()[0] in (b"T", b"t")
    except OSError:
        return False


def watch(pid: int, number: int, seconds: float) -> None:
    silent = 0.0
    while silent < seconds:
        received = os.read(0, 1 << 16) if select.select([0], [], [], _TICK)[0] else None
        if received and received.endswith(b"q"):
            return
        if received == b"" or os.getppid() != pid:  # as after a solver's own `exit`, with status 0
            os.write(2, b"The process ended in mid-run, unsaved. Its last checkpoint stays.\n")
            return
        silent = 0.0 if received else silent + _TICK * (not _is_stopped(pid))
    os.write(2, b"The run failed: compiled code has held Python for longer than actor_timeout.\n")
    os.kill(pid, number)
    time.sleep(_TICK)
    os.kill(pid, signal.SIGKILL)


if __name__ == "__main__":
    signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())  # they are for the run
    watch(int(sys.argv[1]), int(sys.argv[2]), float(sys.argv[3]))
