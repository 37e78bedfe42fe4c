"""Each copy of a solver has a number, a folder and a log of its own."""

import contextlib
import json
import os
from pathlib import Path

import pytest

from driver.main import main
from exarl_lite import RunError, UsageError
from exarl_lite.envs.opening import open_env
from exarl_lite.envs.sharing.factory import EnvFactory
from tests import support
from tests.support import BRIEF, flags, settings_of

SOLVER = {"env": "exarl_lite:Solver"}
APART = "import gymnasium\nclass Apart(gymnasium.Wrapper): metadata = {'own_process': True}"


@pytest.fixture
def drawing(tmp_path):
    """Opens an env for training, whose episodes draw from `ranges`."""
    with contextlib.ExitStack() as stack:

        def opened(ranges, **kwargs):
            given = {"env_kwargs": kwargs, "env_ranges": ranges, "output_dir": tmp_path}
            env = open_env(settings_of(agent="random", **SOLVER, **given), "env", None)
            env.draws = True
            return stack.enter_context(contextlib.closing(env))

        yield opened


def test_copies_are_numbered_from_0_and_a_new_one_takes_a_closed_ones_number(solver, noting):
    copies = [solver(*noting("{copy}")) for _ in range(3)]
    copies[1].close()
    solver(*noting("{copy}"))
    copies[1].close()  # this must not free the number again
    solver(*noting("{copy}"))
    assert noting.starts() == [["0"], ["1"], ["2"], ["1"], ["3"]]


def test_copies_in_processes_of_their_own_have_different_numbers(noting, tmp_path):
    (tmp_path / "apart.py").write_text(APART)
    wrappers = [{"wrapper": f"{tmp_path}/apart.py:Apart"}]
    given = {"env_kwargs": {"command": noting("{copy}")}, "env_wrappers": wrappers}
    instances = EnvFactory(settings_of(**SOLVER, **given, output_dir=tmp_path), lambda _: None)
    with contextlib.closing(instances.build()), contextlib.closing(instances.build()) as second:
        assert type(second).__name__ == "ProcessEnv" and noting.starts() == [["0"], ["1"]]


@pytest.mark.slow
@pytest.mark.stand_in
def test_the_copies_of_all_ranks_have_a_number_each_and_keep_it(noting, tmp_path):
    kwargs = {"command": noting("{copy}", "{folder}", "{gain}"), "parameters": {"gain": 1}}
    given = BRIEF | SOLVER | {"agent": "A3C", "output_dir": tmp_path, "eval_episodes": 8}
    given |= {"env_kwargs": kwargs, "env_ranges": {"parameters.gain": [2, 3]}}
    done = support.python("-m", "driver", *flags(**given), ranks=3, timeout=120)
    assert done.returncode == 0, done.stderr
    starts = noting.starts()
    assert {copy for copy, _, gain in starts if gain != "1"} == set("0123")  # two in each actor
    assert {copy for copy, _, _ in starts} == set("01234567")
    assert len({x[1] for x in starts}) == len({(x[0], x[1]) for x in starts}) == 8


def test_a_scratch_folder_is_empty_and_apart_from_the_working_folder(solver, noting, tmp_path):
    (case := tmp_path / "case").mkdir()
    (case / "mesh").touch()
    for _ in range(2):
        solver(*noting("{folder}", mode="file"), folder=case).close()
    (first,), (second,) = noting.starts()
    assert first != second and os.listdir(first) == os.listdir(second) == []  # noqa: PTH208
    assert (case / "state.dat").exists()


def test_with_own_folder_it_is_the_working_folder(solver, noting, tmp_path):
    (case := tmp_path / "case").mkdir()
    (case / "mesh").touch()
    solver(*noting("{folder}", mode="file"), folder=case, own_folder=True).close()
    ((folder,),) = noting.starts()
    assert {x.name for x in Path(folder).iterdir()} == {"mesh", "state.dat", "final.dat"}


def test_each_episode_gets_its_draw_in_the_same_folder_with_the_same_log(
    drawing, solver, noting, toy, tmp_path
):
    lower = solver(toy)
    command = noting("{copy}", "{folder}", "{gain}", mode="loud")
    env = drawing({"parameters.gain": [2, 3]}, command=command, parameters={"gain": 1})
    lower.close()  # its number is free now, but the copy keeps its own
    for _ in range(4):
        env.reset()
        env.step([0, 0])
    copies, folders, (usual, *gains) = zip(*noting.starts(), strict=True)
    assert set(copies) == {"1"} and usual == "1"
    assert len(set(gains)) == 4 and all(2 < float(x) < 3 for x in gains)
    (folder,) = map(Path, set(folders))
    assert set((tmp_path / "solvers").iterdir()) == {folder, log := folder.with_suffix(".log")}
    env.close()
    assert log.read_text().count("\n") == 4


def test_a_drawn_case_is_copied_once(drawing, noting, tmp_path):
    for name in "ab":
        (tmp_path / name).mkdir()
        (tmp_path / name / name).touch()
    cases = [str(tmp_path / name) for name in "ab"]
    given = {"command": noting("{folder}"), "folder": cases[0], "own_folder": True}
    env = drawing({"folder": {"choices": cases}}, **given)
    for seed in range(8):
        env.reset(seed)
    folders = {Path(folder) for (folder,) in noting.starts()}
    assert sorted(x.name for folder in folders for x in folder.iterdir()) == ["a", "b"]


def test_after_a_crash_a_copy_keeps_its_number_and_leaves_its_folder(train, noting):
    given = {"env_kwargs": {"command": noting("{copy}", "{folder}", mode="exit")}}
    train(agent="random", **SOLVER, **given, envs_per_actor=2, env_restarts=9, step_budget=12)
    copies, folders = zip(*noting.starts(), strict=True)
    assert len(copies) >= 4 and set(copies) == {"0", "1"}
    assert len(set(folders)) == len(folders) and all(Path(x).is_dir() for x in folders)


def test_a_fault_quotes_nothing_from_an_earlier_start(drawing, toy):
    command = ["sh", "-c", 'test {gain} = 1 && echo usual && exec "$0"', str(toy)]
    env = drawing({"parameters.gain": [2, 3]}, command=command, parameters={"gain": 1})
    with pytest.raises(RunError, match="It has printed nothing"):
        env.reset()


@pytest.mark.parametrize(
    ("name", "parameters", "message"),
    [
        ("gain", {"gain": 1}, "write parameters.gain"),
        ("parameters.gain", {}, "Evaluation needs a usual value of gain"),
        ("parameters.kp", {"gain": 1}, "has no {kp}"),
    ],
)
def test_a_range_that_misses_its_parameter_is_refused(drawing, noting, name, parameters, message):
    with pytest.raises(UsageError, match=message):
        drawing({name: [2, 3]}, command=noting("{gain}"), parameters=parameters).reset()


@pytest.mark.stand_in
def test_robustness_varies_a_parameter(train, noting):
    kwargs = {"command": noting("{gain}", "{lag}"), "parameters": {"gain": 1, "lag": 5}}
    run_dir = train(**BRIEF, **SOLVER, agent="A3C", env_kwargs=kwargs).run_dir
    before = len(noting.starts())
    words = ["robustness", str(run_dir), "--episodes", "1", "--vary", "parameters.gain=0.8,1.2"]
    assert main(words) == 0 and len(json.loads((run_dir / "robustness.json").read_text())) == 2
    assert {tuple(x) for x in noting.starts()[before:]} == {("0.8", "5"), ("1.2", "5")}
