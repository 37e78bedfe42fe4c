"""Compiled programs that are kept between runs: when they are used, and when they must not be."""

import os
import subprocess
import sys

import keras
import numpy as np
import pytest
from keras import ops

import exarl_lite
from exarl_lite.backend import cache
from exarl_lite.backend import interface as backend
from tests.support import ROOT

ONE = np.ones(3, np.float32)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv(cache.VARIABLE, str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def factor(request):
    """One for each test, since XLA stores nothing that this process has compiled before."""
    return float(sum(request.node.name.encode()))


def scale(factor, identity="scale", x=ONE, xla=True):
    """As a new run would: the result, and whether the function had to be traced."""
    traces = []

    def function(x):
        traces.append(x)
        total, _ = backend.scan(lambda c, row: (c + row * factor, row), ops.zeros(()), x)
        return {"total": total, "names": dict.fromkeys("zyx")}

    result = backend.compiled(function, xla=xla, identity=identity)(x)
    assert list(result["names"]) == ["z", "y", "x"]
    return float(result["total"]), bool(traces)


@pytest.mark.parametrize("xla", [True, False])
def test_a_known_function_is_traced_only_once_for_each_shape(factor, xla):
    assert [scale(factor, xla=xla) for _ in "12"] == [(3 * factor, True), (3 * factor, False)]
    assert scale(factor, x=2 * ONE, xla=xla) == (6 * factor, False)
    assert scale(factor, x=ONE[:2], xla=xla) == (2 * factor, True)
    assert scale(-factor, "another", xla=xla) == (-3 * factor, True)


def test_an_unknown_function_is_always_traced_and_shares_only_an_equal_program(factor, folder):
    assert [scale(factor, None) for _ in "12"] == [(3 * factor, True)] * 2
    assert len(list(folder.iterdir())) == 1
    assert scale(-factor, None) == (-3 * factor, True)
    assert len(list(folder.iterdir())) == 2


@pytest.mark.parametrize("which", [0, 1], ids=["the name", "the program"])
@pytest.mark.parametrize("damage", ["cut", "empty", "one bit", "swapped", "removed"])
def test_a_damaged_entry_is_not_used(factor, folder, which, damage):
    scale(-factor, "another")
    others = sorted(folder.iterdir(), key=lambda x: x.stat().st_size)
    scale(factor)
    path = sorted({*folder.iterdir()} - {*others}, key=lambda x: x.stat().st_size)[which]
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    damaged = {"cut": path.read_bytes()[:-9], "one bit": content}
    path.write_bytes((damaged | {"swapped": others[which].read_bytes()}).get(damage, b""))
    if damage == "removed":
        path.unlink()
    assert scale(factor) == (3 * factor, True)


@pytest.mark.parametrize(
    "change",
    [
        lambda patch: patch.setattr(cache, "_processor", lambda: ["flags: sse2"]),
        lambda patch: patch.setattr(cache, "source_hash", lambda *_: "another release"),
        lambda patch: patch.setattr(keras, "__version__", "4"),
        lambda patch: patch.setattr(sys.modules[keras.backend.backend()], "__version__", "9"),
        lambda patch: patch.setenv("XLA_FLAGS", "--xla_cpu_enable_fast_math=false"),
    ],
    ids=["processor", "exarl_lite", "Keras", "backend", "flags"],
)
def test_an_entry_from_another_machine_or_version_is_not_used(factor, monkeypatch, change):
    scale(factor)
    assert scale(factor) == (3 * factor, False)
    change(monkeypatch)
    assert scale(-factor) == (-3 * factor, True)


def test_the_package_is_known_by_its_code_unless_that_changed_after_import(tmp_path, monkeypatch):
    monkeypatch.setattr(exarl_lite, "__file__", str(tmp_path / "__init__.py"))
    found = []
    for code, imported_at in (("a = 1", np.inf), ("a = 2", np.inf), ("a = 2", 0)):
        (tmp_path / "loss.py").write_text(code)
        monkeypatch.setattr(exarl_lite, "IMPORTED_AT", imported_at)
        found.append(cache.source_hash())
    assert found[0] and found[1] and found[0] != found[1] and found[2] is None
    monkeypatch.setattr(exarl_lite, "IMPORTED_AT", np.inf)
    (tmp_path / ".#loss.py").symlink_to("an editor's mark")
    assert cache.source_hash() is None


def test_a_whole_entry_that_cannot_be_loaded_is_passed_over(factor, folder):
    scale(factor)
    program = max(folder.iterdir(), key=lambda x: x.stat().st_size)
    cache.write(program.stem, b"made for another driver")
    assert scale(factor) == (3 * factor, True)


FIRST_CALL = """
import resource, sys
import numpy as np
from exarl_lite.backend import startup
startup.choose_backend("tensorflow")
startup.start_keras()
from exarl_lite.backend import interface
if sys.argv[1] == "no room":  # as when a simulator fills the disk during a run
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))
assert interface.compiled(lambda x: x + x, xla=True, identity="twice")(np.float32(2)) == 4
"""


@pytest.mark.slow
@pytest.mark.parametrize("case", ["no room", "flags in a file"])
def test_xla_runs_where_it_cannot_keep_files(case, tmp_path, monkeypatch):
    if case == "flags in a file":
        (tmp_path / "flags").write_text("--tf_xla_auto_jit=0")
        monkeypatch.setenv("TF_XLA_FLAGS", str(tmp_path / "flags"))
    subprocess.run(
        [sys.executable, "-B", "-c", FIRST_CALL, case],
        cwd=ROOT,
        check=True,
        capture_output=True,
    )


@pytest.mark.parametrize("kind", ["off", "a file", "open to others"])
def test_without_a_private_folder_nothing_is_kept(factor, folder, monkeypatch, kind):
    monkeypatch.chdir(folder.parent)
    if kind == "off":
        monkeypatch.setenv(cache.VARIABLE, "off")
    elif kind == "a file":
        folder.touch()
    else:
        folder.mkdir()
        folder.chmod(0o777)
    assert [scale(factor) for _ in "12"] == [(3 * factor, True)] * 2
    assert not list(folder.parent.glob("*/*"))


def test_the_entries_used_longest_ago_make_room_and_other_files_stay(folder, monkeypatch):
    monkeypatch.setattr(cache, "MOST_BYTES", 4500)
    names = [cache.name_for(number) for number in range(5)]
    for age, name in enumerate(names[:4]):
        cache.write(name, bytes(1000))
        os.utime(folder / f"{name}.entry", (age, age))
    (folder / "notes.txt").write_bytes(bytes(9000))
    cache.read(names[0])
    cache.write(names[4], bytes(1000))
    assert [cache.read(name) is not None for name in names] == [True, False, True, True, True]
    assert (folder / "notes.txt").exists()


SECOND_RUN = """
import logging, sys
import exarl_lite
from exarl_lite.backend import compiling, startup

def refuse(*_):
    raise AssertionError("It was traced again.")

backend, folder, is_second = sys.argv[1:]
startup.owns_process = True
if is_second:
    compiling.Compiled._trace = refuse
    logging.getLogger("jax._src.compiler").addHandler(logging.StreamHandler(sys.stdout))
    logging.getLogger("jax._src.compiler").setLevel(logging.DEBUG)
small = {"dense": [4], "min_replay_size": 50, "total_steps": 200, "eval_episodes": 0}
exarl_lite.train(agent="DQN", backend=backend, output_dir=folder, quiet=True, **small)
"""


@pytest.mark.slow
@pytest.mark.parametrize("name", ["tensorflow", "jax"])
def test_a_second_process_compiles_nothing_and_repeats_the_run(tmp_path, folder, name):
    def run(is_second):
        chosen = f"import os; os.environ['KERAS_BACKEND'] = {name!r}"
        command = [sys.executable, "-c", chosen + SECOND_RUN, name, tmp_path, is_second]
        return subprocess.run(command, cwd=ROOT, check=True, capture_output=True, text=True).stdout

    run("")
    entries = {path: path.read_bytes() for path in folder.iterdir()}
    log = run("yes")
    assert "MISS for 'jit__uniform" not in log  # which makes first weights
    assert ("cache hit for 'jit__uniform" in log) == (name == "jax")
    assert {path: path.read_bytes() for path in folder.iterdir()} == entries
    first, second = (np.load(x) for x in sorted(tmp_path.glob("EXP000/*/policy/weights.npz")))
    assert first["updates"] > 0
    np.testing.assert_array_equal(first["dense_0/kernel"], second["dense_0/kernel"])
