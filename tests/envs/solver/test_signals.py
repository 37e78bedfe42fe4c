"""A profiler or a timer interrupts a solver's reads and writes."""

import time
from pathlib import Path

import numpy as np
import pytest

from exarl_lite import Solver
from tests.compilers import INCLUDE, build

IN_C = Path(__file__).with_name("signalled.c")


@pytest.mark.parametrize("language", ["C", "Fortran"])
def test_a_solver_goes_on_after_a_signal_and_loses_no_byte(tmp_path, language):
    if language == "C":
        program = build("cc", tmp_path / "solver", IN_C)
    else:
        timer = build("cc", tmp_path / "timer.o", "-c", "-DTIMER_ONLY", IN_C)
        sources = INCLUDE / "exarl.f90", IN_C.with_suffix(".f90")
        program = build("gfortran", tmp_path / "solver", "-std=f2008", *sources, timer)
    rng = np.random.default_rng(0)
    with Solver([program], logs=tmp_path / "logs", timeout=60) as env:
        for step in range(12):
            time.sleep(0.005)  # the solver waits to read, or to write to a full pipe
            if step % 4 == 0:
                env.reset()
            action = rng.permutation(20000)
            observation, *_, info = env.step(action)
            assert np.array_equal(observation, action) and info == {"steps": 1}
    (log,) = (tmp_path / "logs").iterdir()
    assert log.read_text() == "ended in good order\n"
