"""An FMU that fails or keeps global state harms nothing, and leaves nothing behind."""

import os
import signal
import time
from pathlib import Path

import pytest

from exarl_lite import FMU, RunError
from tests.envs.fmu import models
from tests.support import started


def processes_of(path):
    found = []
    for file in Path("/proc").glob("[0-9]*/cmdline"):
        try:
            if os.fsencode(path) in (line := file.read_bytes()) and b"worker" in line:
                found.append(file)
        except OSError:
            pass
    return found


@pytest.fixture
def scratch(tmp_path, monkeypatch):
    (folder := tmp_path / "scratch").mkdir()
    monkeypatch.setattr("tempfile.tempdir", str(folder))
    return folder


@pytest.mark.parametrize(
    ("fault", "exchange", "message"),
    [
        (models.SEGFAULT, False, r"was killed by signal 11"),
        (models.ABORT, False, r"was killed by signal 6"),
        (models.EXIT, False, r"ended with status 0"),
        (models.HANG, False, r"has said nothing for 1 s"),
        (models.NAN, False, r"gave nan as tank.level at time 2"),
        (models.ERROR, False, r"failed at time 1: fmi2DoStep failed with status 3"),
        (models.DISCARD, False, r"failed at time 1: fmi2DoStep failed with status 2"),
        (models.ERROR, True, r"failed at time 1.6: fmi2GetDerivatives failed with status 3"),
    ],
)
def test_a_failure_names_the_fmu_and_quotes_it(
    tank, tank_file, tmp_path, scratch, fault, exchange, message
):
    path = models.for_model_exchange(tank_file, tmp_path) if exchange else tank_file
    env = tank(path, parameters={"fault": fault}, timeout=1 if fault == models.HANG else None)
    env.reset()
    env.step([1])
    assert list(scratch.rglob("tank.so")) and processes_of(path)
    with pytest.raises(RunError, match=rf"^The FMU [^`]*tank.fmu {message}") as error:
        env.step([1])
    assert "| printed at 2\n  | [ERROR] logged 42" in str(error.value)
    assert not list(scratch.iterdir()) and not processes_of(path)
    if fault == models.SEGFAULT:
        assert env.reset()[0] == [0]


def test_a_schedulers_signals_are_left_to_the_run(tank):
    env = tank(info=["worker"])
    worker = int(env.reset()[1]["worker"])
    for number in (signal.SIGTERM, signal.SIGUSR1):
        os.killpg(worker, number)
    assert env.step([1])[0] == [1]


def test_a_crash_after_the_episode_is_no_failure(tank):
    env = tank(parameters={"fault": models.CRASH_AT_THE_END, "fault_time": 0})
    assert env.reset()[0] == env.reset()[0] == [0]


def test_copies_and_episodes_share_no_global_state_and_no_files(tank, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    one, other = (tank(info=["was_marked"]) for _ in range(2))
    assert one.reset()[1] == other.reset()[1] == {"was_marked": 0}
    levels = [env.step([u])[0][0] for env, u in [(one, 1), (other, -1), (one, 1), (other, 0.5)]]
    assert levels == [1, -1, 2, -0.5]
    assert one.reset()[0] == [0] and other.step([0])[0] == [-0.5]
    assert not (tmp_path / "mark").exists()


def test_an_env_that_is_dropped_unclosed_cleans_up(tank_file, tmp_path, scratch):
    FMU(tank_file, **models.TANK, logs=tmp_path / "logs").reset()
    assert not (list(scratch.iterdir()) or processes_of(tank_file) or (tmp_path / "logs").exists())


def test_a_hung_fmu_does_not_outlive_a_program_that_is_killed(tank_file, tmp_path, scratch):
    given = models.TANK | {"parameters": {"fault": models.HANG, "fault_time": 0}}
    code = f"import exarl_lite; env = exarl_lite.FMU({str(tank_file)!r}, **{given})"
    code += "; env.reset(); env.step(1)"
    with started("-c", code, cwd=tmp_path, env={"TMPDIR": str(scratch)}) as process:
        while not any("logged" in x.read_text() for x in tmp_path.glob("solvers/*")):
            assert process.poll() is None
            time.sleep(0.05)
        process.kill()
    deadline = time.monotonic() + 20
    while list(scratch.iterdir()) or processes_of(tank_file):
        assert time.monotonic() < deadline
        time.sleep(0.05)
