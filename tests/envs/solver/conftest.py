import contextlib
from pathlib import Path

import pytest

from exarl_lite import Solver
from tests.compilers import build


@pytest.fixture(scope="session")
def toy(tmp_path_factory):
    source = Path(__file__).with_name("toy_solver.c")
    return build("cc", tmp_path_factory.mktemp("a folder; $(with) words") / "toy", source)


@pytest.fixture
def solver(tmp_path):
    with contextlib.ExitStack() as stack:
        yield lambda *command, **options: stack.enter_context(
            Solver(list(command), logs=tmp_path / "logs", **options)
        )


@pytest.fixture
def noting(toy, tmp_path):
    """A command for the toy solver. Each start adds its arguments to `noting.starts()`."""
    notes = tmp_path / "starts"
    notes.mkdir()

    def command(*words, mode=""):
        script = 'n=$1 t=$2 m=$3; shift 3; printf "%s\\0" "$@" "end" >> "$n/$PPID"; exec "$t" $m'
        return ["sh", "-c", script, "sh", str(notes), str(toy), mode, *words]

    def starts():
        files = sorted(notes.iterdir(), key=lambda x: (x.stat().st_mtime_ns, x.name))
        return [x.read_text().split("\0")[:-2] for x in files]

    command.starts = starts
    return command
