"""Programs with their own loop, built by real compilers."""

import contextlib
import json
import os
import re
import shutil
import signal
import struct
import sys
import time
from pathlib import Path

import numpy as np
import pytest

import exarl_lite
from driver.main import main
from exarl_lite import Policy, RunError, Solver, UsageError
from exarl_lite.envs.solver import env as solver_env
from exarl_lite.tools.trained import open_trained
from tests import support
from tests.compilers import INCLUDE, SANITIZERS, build, output_of
from tests.support import BRIEF, ROOT, flags, launch, summary_of

SOURCE = Path(__file__).with_name("toy_solver.c")
EXAMPLES = ROOT / "examples" / "solvers"
RUN = {key: x for key, x in BRIEF.items() if key != "envs_per_actor"} | {"env": "exarl_lite:Solver"}


def running(program):
    found = []
    for folder in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            found += [folder.name] * (os.fsencode(program) in (folder / "cmdline").read_bytes())
    return found


def episode(env, seed, action=(0.5, 2)):
    steps = [env.reset(seed=seed)]
    while len(steps) == 1 or not any(steps[-1][2:4]):
        steps.append(env.step(action))
    return steps


@pytest.mark.parametrize(
    ("compiler", "options", "mode"),
    [("cc", SANITIZERS, ""), ("cc", [], "once"), ("cc", [], "loud"), ("c++", ["-xc++"], "")],
)
def test_episodes_come_as_the_program_plays_them(tmp_path, solver, compiler, options, mode):
    env = solver(build(compiler, tmp_path / "toy", *options, SOURCE), mode)
    assert (env.action_space.low.tolist(), env.action_space.high.tolist()) == ([-1, 0], [1, 10])
    env.reset(seed=1)
    env.step([0, 0])  # an episode that is cut off
    for seed in (12, 13):
        first, *steps = episode(env, seed)
        assert [x[0].tolist() for x in (first, *steps)] == [[seed, t] for t in range(6)]
        assert steps[-1][1:] == (2.5, seed == 12, seed == 13, {"ranks": 1})
    env.close()
    (log,) = (tmp_path / "logs").iterdir()
    assert log.read_text().count("the mesh is tangled") == 2 and not running(tmp_path / "toy")


def test_its_last_lines_run_when_it_is_closed_within_an_episode(solver, toy, tmp_path):
    env = solver(toy, "file", folder=tmp_path)
    env.reset()
    env.close()
    assert (tmp_path / "final.dat").exists()


@pytest.mark.slow
@pytest.mark.stand_in
def test_a_run_finds_it_from_any_folder_and_sees_it_rebuilt(toy, tmp_path, monkeypatch, capsys):
    (tmp_path / "case").mkdir()
    (tmp_path / "elsewhere").mkdir()
    shutil.copy(toy, tmp_path)
    monkeypatch.chdir(tmp_path)
    kwargs = {"command": ["nice", "./toy"], "folder": "case", "own_folder": True}
    run_dir = exarl_lite.train(**RUN, agent="A3C", env_kwargs=kwargs, actor_timeout=9999).run_dir
    monkeypatch.chdir(tmp_path / "elsewhere")
    with (tmp_path / "toy").open("ab") as file:
        file.write(b"rebuilt")
    assert open_trained(run_dir, {}).source.settings.actor_timeout == 9999
    assert "toy has changed" in capsys.readouterr().err
    assert exarl_lite.resume(run_dir, total_steps=80).env_steps == 80
    assert main(["evaluate", str(run_dir), "--episodes", "1"]) == 0


def test_a_choice_arrives_as_a_number(solver, toy):
    assert episode(solver(toy, "discrete"), 1, 2)[-1][1] == 2


def test_each_copy_can_have_its_own_copy_of_a_folder(solver, toy, tmp_path):
    (case := tmp_path / "case").mkdir()
    (case / "mesh").write_text("cells")
    for _ in range(2):
        solver(toy, "file", folder=case, own_folder=True).reset()
    folders = [x for x in (tmp_path / "logs").iterdir() if x.is_dir()]
    assert [sorted(y.name for y in x.iterdir()) for x in (*folders, case)] == [
        ["mesh", "state.dat"]
    ] * 2 + [["mesh"]]


@pytest.mark.parametrize(
    ("mode", "message"),
    [
        ("exit", "ended with status 3"),
        ("killed", "was killed by signal 9"),
        ("nan", "sent nan as entry 1 of its observation"),
        ("size", "sent 1 observations, but opened with 2"),
        ("half", "ended with status 0 in the middle of a message"),
        ("turn", "called exarl_next_episode where exarl_exchange was due"),
        ("hang", "has said nothing for 1 s"),
    ],
)
def test_a_fault_names_the_solver_and_its_last_output_and_leaves_nothing(
    solver, toy, mode, message
):
    env = solver(toy, mode, timeout=1 if mode == "hang" else 60)
    with pytest.raises(RunError, match=f"(?s)toy' {mode}` {message}.*\\| the mesh is tangled"):
        episode(env, 1)
    assert not running(toy)


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("./toy case1", "must be a list of words"),
        ([], "must be a list of words"),
        (["./toy case1"], "Give each word as an item"),
        (["no-such-solver"], "no program on the PATH"),
    ],
)
def test_a_command_is_a_list_that_names_a_program(tmp_path, command, message):
    with pytest.raises(UsageError, match=message):
        Solver(command, logs=tmp_path)


def test_a_program_that_never_calls_is_told_apart(solver):
    with pytest.raises(RunError, match=r"(?s)ended with status 0.*\| hello"):
        solver("echo", "hello")


def test_any_bytes_give_steps_or_a_clear_error(monkeypatch, tmp_path):
    """The reader gets a sound stream with a few bytes changed, dropped or added."""

    class Canned:
        is_open = True

        def __init__(self, *_):
            self.data = stream

        def receive(self, size, **_):
            assert 0 <= size <= 1 << 28
            if len(self.data) < size:
                raise self.fault("ended")
            taken, self.data = self.data[:size], self.data[size:]
            return taken

        def fault(self, problem, kind=""):
            return RunError(problem)

        def send(self, data): ...

        def close(self): ...

    def message(*header, numbers=(), text=b""):
        return struct.pack(f"=4i{len(numbers)}d", 0x31525845, *header, *numbers) + text

    steps = [
        message(5, 4, 0, numbers=[1], text=b"drag") + message(4, 2, x, numbers=[1, 2, 3])
        for x in (0, 0, 2)
    ]
    sound = message(1, 2, 1, numbers=[-1, 1]) + message(3, 0, 0) + b"".join(steps)
    monkeypatch.setattr(solver_env, "SolverProcess", Canned)
    rng, problems = np.random.default_rng(0), set()
    for _ in range(1500):
        place, cut = rng.integers(len(sound)), rng.integers(3)
        noise = rng.choice([rng.bytes(cut or 1), b"\xff" * cut, b"\x7f" * cut, b""])
        stream = sound[:place] + bytes(noise) + sound[place + cut :]
        try:
            with Solver(["true"], logs=tmp_path) as env:
                for step in episode(env, 1, np.zeros(env.action_space.shape)):
                    assert np.isfinite(step[0]).all()
                    assert np.isfinite(step[1] if len(step) > 2 else 0)
            problems.add("none")
        except RunError as error:
            problems.add(" ".join(re.findall(r"\b[a-z]{4,}\b", str(error))[:2]))
    assert "none" in problems and len(problems) > 6


@pytest.mark.slow
@pytest.mark.stand_in
def test_crashes_follow_env_restarts_and_the_run_resumes(train, toy):
    given = {"env_kwargs": {"command": [str(toy), "exit", "sometimes"]}, "env_restarts": 99}
    run_dir = train(**RUN | {"total_steps": 60}, **given, agent="A3C").run_dir
    assert json.loads((run_dir / "config.json").read_text())["envs_per_actor"] == 1
    result = exarl_lite.resume(run_dir, total_steps=None, step_budget=200)
    assert 190 <= result.simulator_steps <= 200 and summary_of(run_dir)["env_restarts"] > 2
    assert "the mesh is tangled" in (run_dir / "events.csv").read_text() and not running(toy)


def test_no_process_outlives_a_trainer_that_is_killed(toy, tmp_path):
    code = (
        "import sys, exarl_lite; env = exarl_lite.Solver([sys.argv[1] + 'y', 'hang']); env.reset()"
    )
    code += "\nwhile True: env.step([0, 0])"
    with support.started("-c", code, str(toy)[:-1], cwd=tmp_path) as process:
        support.wait_until(
            lambda: len(running(toy)) == 3, process
        )  # its supervisor, it and its child
        process.send_signal(signal.SIGKILL)
    deadline = time.monotonic() + 20
    while running(toy):
        assert time.monotonic() < deadline
        time.sleep(0.1)


@pytest.mark.slow
@pytest.mark.stand_in
def test_the_commands_take_a_solver(train, toy, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("exarl_lite.tools.check.timing._SECONDS_OF_ROUNDS", 0.02)
    given = RUN | {"env_kwargs": {"command": [str(toy), "discrete"]}, "agent": "R2D2"}
    run_dir = str(train(**given).run_dir)
    assert main(["evaluate", run_dir]) == main(["explain", run_dir, "--episodes", "3"]) == 0
    assert main(["check", *flags(**given, seconds=1)]) == 0 and not running(toy)


@pytest.mark.slow
@pytest.mark.stand_in
def test_a_solver_may_have_its_own_launcher_under_ours(tmp_path):
    program = build("mpicc", tmp_path / "toy", "-DWITH_MPI", SOURCE)
    command = [str(Path(sys.executable).with_name("mpiexec")), "-n", "2", str(program)]
    plan = {"run": RUN | {"agent": "PPO", "env_kwargs": {"command": command}}}
    summary = summary_of(launch(tmp_path, 3, plan)["run"])
    assert summary["eval_info"]["ranks"]["mean"] == 2 and not running(program)


def build_example(name, program, *words):
    if name == "reactor":
        return build("cc", program, "-O2", *words, EXAMPLES / "reactor.c")
    return build("gfortran", program, "-O2", *words, EXAMPLES / f"{name}.F90")


def returns_printed(program, seeds):
    return [float(line.split()[-1]) for line in output_of(program, *seeds).splitlines()]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["reactor", "kuramoto_sivashinsky"])
@pytest.mark.stand_in
def test_an_example_trains_under_mpi_and_runs_its_policy_without_python(tmp_path, solver, name):
    in_c = name == "reactor"
    program = build_example(name, tmp_path / name, "-DTRAIN", *[INCLUDE / "exarl.f90"] * (not in_c))
    short = {"step_budget": 1500, "eval_share": 0.3, "xla": False, "updates_per_step": 0.05}
    short["update_block"] = 16
    config = {"config": str(EXAMPLES / f"{name}.json"), "env_kwargs": {"command": [str(program)]}}
    run_dir = launch(tmp_path, 3, {"run": config | short})["run"]
    assert summary_of(run_dir)["updates"] and summary_of(run_dir)["baseline_return"] < 0

    assert main(["export", str(run_dir), "--format", "c", "--output", str(tmp_path)]) == 0
    build("cc", tmp_path / "policy.o", "-O2", "-c", "policy.c")
    linked = ["-I.", "policy.o"] if in_c else ["policy_module.f90", "policy.o"]
    deployed = build_example(name, tmp_path / "deployed", "-DPOLICY", *linked)
    policy, env, seeds = Policy.load(run_dir), solver(program), (1, 2, 3)
    expected = [support.play(policy, env, seed)[1] for seed in seeds]
    assert returns_printed(deployed, seeds) == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize("source", ["reactor.c", "kuramoto_sivashinsky.F90"])
@pytest.mark.parametrize("use", ["TRAIN", "POLICY"])
def test_an_example_needs_at_most_15_added_lines(source, use):
    added = re.findall(rf"defined\({use}\)\n(.*?)\n#e", (EXAMPLES / source).read_text(), re.S)
    assert 5 < len("\n".join(added).splitlines()) <= 15


def test_include_prints_the_folder_of_the_header(capsys):
    assert main(["include"]) == 0
    assert (Path(capsys.readouterr().out.strip()) / "exarl.h").is_file()
