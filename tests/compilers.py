"""Builds C, C++ and Fortran programs with the machine's own compilers."""

import shutil
import subprocess

import pytest

from tests.support import ROOT

INCLUDE = ROOT / "exarl_lite" / "include"
STRICT = ["-Wall", "-Wextra", "-Werror", "-pedantic"]
SANITIZERS = ["-g", "-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
_STANDARDS = {"cc": "-std=c99", "mpicc": "-std=c99", "c++": "-std=c++11", "gfortran": "-std=f2018"}


def build(compiler, program, *words):
    found = shutil.which(compiler) or shutil.which(compiler, path=ROOT / ".venv" / "bin")
    if found is None:
        pytest.skip(f"there is no {compiler} on the PATH")
    command = [found, _STANDARDS[compiler], *STRICT, "-I", INCLUDE, *words, "-o", program, "-lm"]
    done = subprocess.run(command, cwd=program.parent, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr
    return program


def output_of(*command, given="", timeout=60):
    words = list(map(str, command))
    done = subprocess.run(words, input=given, capture_output=True, text=True, timeout=timeout)
    assert done.returncode == 0, done.stderr
    return done.stdout
