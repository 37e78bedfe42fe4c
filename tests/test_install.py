"""The scripts pick a Python that works, and ask for nothing that has no build for it."""

import os
import shutil
import subprocess
import sys
import tomllib

import pytest
from packaging.requirements import Requirement

from tests.support import ROOT

# A Python of any version. Its venv holds a copy of it, and its pip only notes that version.
STAND_IN = """#!{python} -IS
import pathlib, shutil, sys, sysconfig
sysconfig.get_config_vars()
sys.version_info, sys._base_executable = (3, {minor}, 0), sys.argv[0]
sys.modules["pip"] = sys.modules["ensurepip"] = sys
match sys.argv[1:]:
    case ["--version"]: print("Python 3.{minor}.0")
    case ["-c", code]: exec(code)
    case ["-m", "venv", folder]:
        pathlib.Path(folder, "bin").mkdir(parents=True, exist_ok=True)
        shutil.copy(sys.argv[0], folder + "/bin/python")
    case ["-m", "pip", *_]: pathlib.Path("installed_by").write_text("3.{minor}")
"""


def set_up(folder, **minors):
    for name in ("pyproject.toml", "constraints.txt", "scripts/setup-venv"):
        (folder / name).parent.mkdir(exist_ok=True)
        shutil.copy(ROOT / name, folder / name)
    (path := folder / "bin").mkdir(exist_ok=True)
    for tool in ("bash", "cat", "cksum", "dirname", "rm"):
        (path / tool).symlink_to(shutil.which(tool))
    for name, minor in minors.items():
        (program := path / name.replace("_", ".")).touch(0o755)
        program.write_text(STAND_IN.format(python=os.path.realpath(sys.executable), minor=minor))
    command = [folder / "scripts/setup-venv", "mpich"]
    return subprocess.run(command, env={"PATH": str(path)}, capture_output=True, text=True)


@pytest.mark.parametrize(
    ("minors", "chosen"),
    [({"python3": 14}, "3.14"), ({"python3": 15, "python3_12": 12}, "3.12")],
)
def test_setup_picks_a_python_that_tensorflow_is_built_for(tmp_path, minors, chosen):
    assert set_up(tmp_path, **minors).returncode == 0
    assert (tmp_path / "installed_by").read_text() == chosen


@pytest.mark.parametrize("minor", [10, 15])
def test_setup_says_which_pythons_work(tmp_path, minor):
    done = set_up(tmp_path, python3=minor)
    assert done.returncode == 2
    assert f"3.11, 3.12, 3.13 or 3.14 is needed, but python3 is Python 3.{minor}" in done.stderr


def wanted(lines, name, **machine):
    found = (Requirement(line) for line in lines if line.lower().startswith(name))
    return [x for x in found if x.marker is None or x.marker.evaluate(machine)]


def test_python_3_14_gets_an_h5py_that_is_built_for_it():
    """On PyPI, 3.15.0 is the first with such a wheel."""
    lines = (ROOT / "constraints.txt").read_text().splitlines()
    (pinned,) = wanted(lines, "h5py", python_version="3.14")
    assert "3.14.0" not in pinned.specifier


@pytest.mark.parametrize(
    ("version", "processor", "is_built"),
    [("3.13", "x86_64", True), ("3.13", "aarch64", False), ("3.14", "x86_64", False)],
)
def test_box2d_is_asked_for_only_where_it_is_built(version, processor, is_built):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    lines = [line for extra in project["optional-dependencies"].values() for line in extra]
    machine = {"python_version": version, "platform_machine": processor, "sys_platform": "linux"}
    assert bool(wanted(lines, "box2d", **machine)) == is_built
