"""A table that takes hours keeps its finished runs, and leaves no process behind."""

import pytest

from tests.support import python, started, wait_until

BENCHMARK = """
import pathlib, sys, time
from benchmarks.workers import as_they_end, require
from exarl_lite import UsageError

def run(task, seed):
    require("../absent.py:make" if task == "absent" else "CartPole-v1")
    if task == "misspelt":
        raise UsageError("no such setting")
    if task == "long":
        pathlib.Path(__file__).with_name("begun").touch()
        time.sleep(60)
    return {"sound": 2 * seed}[task]

if __name__ == "__main__":
    for result in as_they_end(run, zip(sys.argv[1:], range(9))):
        print(*result)
"""


@pytest.fixture
def script(tmp_path):
    (path := tmp_path / "table.py").write_text(BENCHMARK)
    return path


def test_a_run_that_fails_costs_no_other_runs_result(script):
    done = python(script, "broken", "absent", "sound", "sound")
    left_out = "absent, seed 1 is left out: there is no ../absent.py"
    assert sorted(done.stdout.splitlines()) == [left_out, "sound 2 4", "sound 3 6"]
    assert done.returncode == 1 and "KeyError: 'broken'" in done.stderr
    assert done.stderr.endswith("these runs failed: broken, seed 0.\n")


def test_a_bad_setting_fails_the_benchmark_and_an_absent_env_does_not(script):
    assert python(script, "misspelt").stderr.endswith("these runs failed: misspelt, seed 0.\n")
    assert python(script, "absent").returncode == 0


def test_the_workers_end_when_the_benchmark_is_killed(script):
    with started(script, "long") as process:
        wait_until(script.with_name("begun").exists, process)
        process.kill()
        process.communicate(timeout=20)  # its pipes stay open for as long as a worker lives
