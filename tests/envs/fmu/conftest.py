import contextlib
import re
import shutil
import sys
from pathlib import Path

import pytest

from exarl_lite import FMU
from tests.compilers import output_of
from tests.envs.fmu.models import TANK
from tests.support import ROOT

HERE = Path(__file__).parent
REFERENCE = ROOT.parent / "shared" / "reference" / "fmus"


@pytest.fixture(scope="session")
def builder():
    pytest.importorskip("fmpy")
    if not shutil.which("cc"):
        pytest.skip("there is no cc on the PATH")
    from examples.fmu import build

    return build


@pytest.fixture(scope="session")
def tank_file(builder, tmp_path_factory):
    folder = tmp_path_factory.mktemp("a folder {with} words")
    code = (HERE / "tank.c").read_text()
    names = re.findall(
        r"#define (fmi2\w+) +fmi2FullName", (builder.HEADERS / "fmi2Functions.h").read_text()
    )
    for name in (x for x in names if f"{x}(" not in code):
        code += f'int stub_{name}(void) __asm__("{name}");\nint stub_{name}(void) {{ return 0; }}\n'
    (folder / "tank.c").write_text(code)
    return builder.build(folder / "tank.fmu", folder / "tank.c", HERE / "tank.xml")


@pytest.fixture(scope="session")
def reference_fmus(builder, tmp_path_factory):
    """The Modelica Association's Reference FMUs (BSD-2-Clause), kept outside the project."""
    if not (script := REFERENCE / "build").is_file():
        pytest.skip("the Reference FMUs are not beside this checkout, in ../shared/reference")
    output_of(sys.executable, script, folder := tmp_path_factory.mktemp("reference"))
    return folder


@pytest.fixture(scope="session")
def changed_fmus(reference_fmus, tmp_path_factory):
    """For FMI 3: a ball that terminates when it lands, and a StateSpace that can be resized.

    As published, StateSpace refuses every value of a structural parameter, by miscounting them.
    """
    folder, others = tmp_path_factory.mktemp("changed"), shutil.ignore_patterns("Feed*", "FMI2.xml")
    shutil.copytree(
        REFERENCE, folder, ignore=others, dirs_exist_ok=True, copy_function=shutil.copyfile
    )
    for model, old, new in (
        ("StateSpace", r"ASSERT_NVALUES\(1\);\s*(M\(.\) = v;)", r"\1"),
        ("BouncingBall", r"(terminateSimulation +=) false", r"\1 M(h) < 1e-3"),
    ):
        source = folder / model / "model.c"
        source.write_text(re.sub(old, new, source.read_text()))
    output_of(sys.executable, folder / "build", folder)
    return folder


@pytest.fixture
def fmu(tmp_path):
    with contextlib.ExitStack() as stack:
        yield lambda path, **given: stack.enter_context(FMU(path, logs=tmp_path / "logs", **given))


@pytest.fixture
def tank(fmu, tank_file):
    return lambda path=tank_file, **given: fmu(path, **TANK | given)
