"""Any end that a process can notice leaves a saved run, and a run leaves its process as it was."""

import ctypes
import gc
import io
import multiprocessing
import os
import random
import signal
import subprocess
import sys
import threading
import time
import weakref
from pathlib import Path

import numpy as np
import pytest

import exarl_lite
from exarl_lite import RunError, console
from exarl_lite.data.buffers.store import StepStore
from exarl_lite.run import checkpoints
from exarl_lite.workflows import freeze_monitor
from tests import support, toy_envs
from tests.support import BRIEF, TOYS, flags, python, summary_of

RANDOM = {"agent": "random", "envs_per_actor": 1, "total_steps": 10**9}
DOOMED = "tests.cluster_envs:Doomed"


def assert_saved(run_dir, reason):
    summary = summary_of(run_dir)
    assert summary["stop_reason"] == reason
    assert checkpoints.read_manifest(run_dir).counters.env_steps == summary["env_steps"] > 0


def doing(act, after=100):
    class Doing(toy_envs.Toy):
        steps = 0

        def reward(self, action):
            self.steps += 1
            if self.steps == after:
                act()
            return 1.0

    return Doing


@pytest.mark.parametrize("name", ["SIGHUP", "SIGUSR2", "SIGXCPU"])
def test_a_signal_of_a_shell_or_a_scheduler_saves_the_run(train, name):
    number = getattr(signal, name)
    before = signal.signal(number, lambda *_: pytest.fail("the run did not take the signal"))
    try:
        assert_saved(
            train(**RANDOM, env=doing(lambda: signal.raise_signal(number))).run_dir, "signal"
        )
    finally:
        signal.signal(number, before)


def test_under_nohup_a_hang_up_is_ignored(train):
    before = signal.signal(signal.SIGHUP, signal.SIG_IGN)
    try:
        env = doing(lambda: signal.raise_signal(signal.SIGHUP))
        assert train(**RANDOM | {"total_steps": 300}, env=env).stop_reason == "total_steps"
    finally:
        signal.signal(signal.SIGHUP, before)


@pytest.mark.parametrize("wait", [lambda: time.sleep(60), lambda: subprocess.run(["sleep", "60"])])
def test_a_signal_does_not_wait_for_a_slow_step(train, wait):
    started = time.monotonic()
    result = train(**RANDOM, env=doing(lambda: (signal.raise_signal(signal.SIGTERM), wait())))
    assert time.monotonic() - started < 30
    assert_saved(result.run_dir, "signal")


@pytest.mark.slow
@pytest.mark.stand_in
def test_a_run_saves_while_its_env_is_in_compiled_code(train, tmp_path):
    run_dir, found = tmp_path / "EXP000/RUN000", []

    def solve():
        signal.raise_signal(signal.SIGTERM)
        script = f"for i in $(seq 300); do [ -e '{run_dir}/UNFINISHED' ] || break; sleep 0.1; done"
        try:
            ctypes.CDLL(None).system(script.encode())  # which goes on waiting after a signal
        finally:
            found.extend(path.name for path in run_dir.iterdir())

    train(**BRIEF | RANDOM | {"agent": "DQN"}, env=doing(solve))
    assert {"policy", "summary.json"} < set(found) and "UNFINISHED" not in found
    assert_saved(run_dir, "signal")


def test_a_callback_that_raises_leaves_the_run_saved(train, tmp_path):
    def faulty(event):
        if event.env_steps > 300:
            raise KeyError("loss")

    with pytest.raises(KeyError):
        train(**RANDOM, callbacks=faulty)
    assert_saved(tmp_path / "EXP000/RUN000", "error")


def test_an_env_that_hangs_is_interrupted(train, tmp_path):
    with pytest.raises(RunError, match="stuck"):
        train(**RANDOM, env=doing(lambda: time.sleep(60)), actor_timeout=0.3)
    assert_saved(tmp_path / "EXP000/RUN000", "error")
    assert (tmp_path / "EXP000/RUN000/UNFINISHED").exists()


def test_actor_timeout_covers_close(train, capsys):
    class Clings(toy_envs.Toy):
        def close(self):
            time.sleep(60)

    started = time.monotonic()
    result = train(
        **RANDOM | {"total_steps": 64, "envs_per_actor": 3}, env=Clings, actor_timeout=0.3
    )
    assert time.monotonic() - started < 30 and "close() did not return" in capsys.readouterr().err
    assert_saved(result.run_dir, "total_steps")


@pytest.mark.slow
def test_time_in_which_the_process_is_stopped_does_not_count(tmp_path):
    given = RANDOM | {"env": DOOMED, "env_kwargs": {"fate": "SIGSTOP"}, "total_steps": 200}
    with support.started(
        "-m", "driver", *flags(**given, actor_timeout=0.5, output_dir=tmp_path)
    ) as run:
        support.wait_until(lambda: freeze_monitor._is_stopped(run.pid), run)
        time.sleep(2)
        run.send_signal(signal.SIGCONT)
        assert run.wait(60) == 0


@pytest.mark.parametrize("stopped", [False, True])
@pytest.mark.slow
def test_a_frozen_python_is_ended_from_outside_unless_it_is_stopped(stopped):
    freeze = "os.kill(os.getpid(), 19)" if stopped else "ctypes.PyDLL(None).system(b'sleep 3')"
    code = (
        "import ctypes, os; from exarl_lite.workflows import watchdog; watchdog.IMPORT_GRACE = 0\n"
        f"with watchdog.Watchdog().running(1): {freeze}"
    )
    with support.started("-c", code) as process:
        if stopped:
            support.wait_until(lambda: freeze_monitor._is_stopped(process.pid), process)
            time.sleep(2.5)
            process.send_signal(signal.SIGCONT)
        said = process.communicate(timeout=60)[1]
    assert (process.returncode, 'File "<string>", line 2' in said) == (
        (0, False) if stopped else (-9, True)
    )


@pytest.mark.parametrize("ranks", [1, pytest.param(3, marks=pytest.mark.slow)])
def test_an_env_that_exits_with_status_0_leaves_a_run_marked_unfinished(tmp_path, ranks):
    given = RANDOM | {"env": DOOMED, "env_kwargs": {"fate": "exit", "on_rank": ranks - 1}}
    done = python("-m", "driver", *flags(**given, output_dir=tmp_path), ranks=ranks)
    assert (tmp_path / "EXP000/RUN000/UNFINISHED").exists()
    assert ranks > 1 or "ended in mid-run" in done.stderr


def test_a_closed_output_ends_nothing(tmp_path):
    (tmp_path / "e.py").write_text(
        "from tests.toy_envs import Toy\n"
        "class Chatty(Toy):\n    reward = lambda *_: print('x' * 1000) or 1.0"
    )
    given = RANDOM | {"total_steps": 2000, "env": f"{tmp_path}/e.py:Chatty", "output_dir": tmp_path}
    with support.started("-m", "driver", *flags(**given)) as process:
        process.stdout.readline()
        process.stdout.close()
        process.stderr.close()
        assert process.wait(60) == 0
    assert_saved(tmp_path / "EXP000/RUN000", "total_steps")


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("output", ["latin-1", "full", "none"])
def test_an_output_that_cannot_take_the_text_ends_nothing(tmp_path, monkeypatch, output):
    streams = {
        "latin-1": lambda: io.TextIOWrapper(io.BytesIO(), "latin-1"),
        "full": lambda: Path("/dev/full").open("w"),  # noqa: SIM115
        "none": lambda: None,
    }
    monkeypatch.setattr(sys, "stdout", stream := streams[output]())
    result = exarl_lite.train(**RANDOM | {"total_steps": 64}, output_dir=tmp_path / "反応器")
    assert_saved(result.run_dir, "total_steps")
    assert output != "latin-1" or rb"\u53cd" in stream.buffer.getvalue()


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_child_of_the_env_has_none_of_our_handlers(train):
    ends = []

    class Parent(toy_envs.Toy):
        def __init__(self):
            self.child = multiprocessing.get_context("fork").Process(target=time.sleep, args=(20,))
            self.child.start()

        def close(self):
            self.child.terminate()
            self.child.join()
            ends.append(self.child.exitcode)

    assert train(**RANDOM | {"total_steps": 64}, env=Parent).stop_reason == "total_steps"
    assert ends == [-signal.SIGTERM]


def test_train_leaves_its_process_as_it_found_it(train, monkeypatch):
    stores, build = [], StepStore.__init__

    def noting(store, *arguments, **keywords):
        stores.append(weakref.ref(store))
        build(store, *arguments, **keywords)

    def state():
        handlers = [signal.getsignal(number) for number in signal.valid_signals()]
        generators = random.getstate(), np.random.get_state()[1].tolist()  # noqa: NPY002
        children = Path(f"/proc/self/task/{os.getpid()}/children")
        others = threading.active_count(), children.exists() and children.read_text()
        return dict(os.environ), list(sys.path), sys.stdout, handlers, generators, others

    monkeypatch.setattr(StepStore, "__init__", noting)
    monkeypatch.delenv("TF_CPP_MIN_LOG_LEVEL", raising=False)
    before = state()
    gc.disable()
    try:
        train(**BRIEF, env=f"{TOYS}:Toy")
    finally:
        gc.enable()
    assert state() == before and stores and not any(store() for store in stores)


@pytest.mark.slow
def test_train_freezes_nothing_of_its_host(tmp_path):
    code = (
        "import gc, exarl_lite; exarl_lite.train(total_steps=1); assert not gc.get_freeze_count()"
    )
    done = python("-c", code, cwd=tmp_path)
    assert done.returncode == 0, done.stderr


def test_a_library_that_closes_the_stream_it_was_given_leaves_standard_error_open(monkeypatch):
    monkeypatch.setattr(sys, "stderr", real := io.StringIO())
    with console.ignoring_stream_errors():
        given = sys.stderr
    given.close()
    assert not real.closed
