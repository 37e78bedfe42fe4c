"""What can befall a run's folder and its logs, while it runs and between its starts."""

import contextlib
import errno
import json
import os
import resource
import shutil
import tempfile
from pathlib import Path

import numpy as np
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import exarl_lite
from driver.main import main
from exarl_lite import Policy, RunError, UsageError
from exarl_lite.policy.policy_files import load_notes
from exarl_lite.run import checkpoints
from exarl_lite.run.output import logs
from tests import toy_envs
from tests.support import BRIEF, ROOT, TOYS, flags, python, rows, summary_of

pytestmark = pytest.mark.draws

RANDOM = {"agent": "random", "env": f"{TOYS}:Toy", "total_steps": 1280}


def at(step, act):
    """A callback that acts once."""
    done = []

    def callback(event):
        if event.kind == "episode" and event.env_steps >= step and not done:
            done.append(act(event.run_dir))

    return callback


def assert_whole(run_dir):
    summary = summary_of(run_dir)
    episodes = rows(run_dir / "episodes.csv")
    assert len(episodes) == summary["episodes"] and all(None not in row for row in episodes)
    assert (np.diff([int(row["env_steps"]) for row in episodes]) > 0).all()
    assert checkpoints.read_manifest(run_dir).counters.env_steps == summary["env_steps"]
    assert (run_dir / "config.json").exists() and not (run_dir / "UNFINISHED").exists()


class Scratch(toy_envs.Toy):
    def __init__(self):
        self.folder = tempfile.TemporaryDirectory()
        os.chdir(self.folder.name)

    def close(self):
        self.folder.cleanup()


@pytest.mark.slow
@pytest.mark.stand_in
def test_an_env_that_changes_folder_moves_no_path_of_ours(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("wrapper.py").write_text("def same(env): return env")
    env = {"env": "tests.run.test_folder:Scratch", "env_wrappers": "wrapper.py:same"}
    result = exarl_lite.train(**BRIEF, **env, quiet=True)
    assert Path.cwd() == tmp_path and result.run_dir == tmp_path / "results/EXP000/RUN000"
    assert_whole(result.run_dir)
    assert main(["check", *flags(**env, agent="random", output="report.json", seconds=1)]) == 0
    assert main(["explain", "results/EXP000/RUN000", "--episodes", "2"]) == 0
    assert Path("report.json").exists() and (result.run_dir / "explain.json").exists()


@pytest.mark.parametrize("renamed", ["RUN000", "EXP000"])
def test_a_run_follows_its_folder_when_that_is_renamed(train, tmp_path, renamed, capsys):
    def rename(run_dir):
        (run_dir if renamed == "RUN000" else run_dir.parent).rename(tmp_path / "kept")
        run_dir.mkdir(parents=True)  # as another run may

    result = train(**RANDOM, step_log=True, callbacks=at(600, rename))
    assert (
        result.run_dir.is_relative_to(tmp_path / "kept")
        and "was renamed" in capsys.readouterr().err
    )
    assert_whole(result.run_dir)
    assert len(rows(result.run_dir / "steps.csv")) == 1280
    assert not list((tmp_path / "EXP000/RUN000").iterdir())


@pytest.mark.stand_in
def test_a_run_whose_folder_is_deleted_saves_all_of_it_anew(train, capsys):
    given = BRIEF | {"env": toy_envs.Toy, "total_steps": 160, "eval_interval": 40}
    result = train(**given, callbacks=at(100, lambda run_dir: shutil.rmtree(run_dir.parent)))
    assert_whole(result.run_dir)
    assert Policy.load(result.run_dir) and "was deleted" in capsys.readouterr().err


def test_the_lock_holds_when_a_callback_copies_the_folder(train, tmp_path):
    def copy(run_dir):
        shutil.copytree(run_dir, tmp_path / "backup")
        assert "in use" in python("-m", "driver", "resume", run_dir).stderr

    train(**RANDOM, callbacks=at(0, copy))
    assert exarl_lite.resume(tmp_path / "backup").env_steps == 1280


@contextlib.contextmanager
def room_for_files():
    """Yields a function that sets the largest size of a file, or lifts that limit."""
    before, most = resource.getrlimit(resource.RLIMIT_FSIZE)
    try:
        yield lambda size=before: resource.setrlimit(resource.RLIMIT_FSIZE, (size, most))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, (before, most))


def test_a_full_disk_at_the_start_is_one_line_that_names_the_file(tmp_path, capsys):
    with room_for_files() as limit:
        limit(100)
        status = main([*flags(**RANDOM, output_dir=tmp_path)])
    (line,) = capsys.readouterr().err.splitlines()
    assert status == 1 and "config.json cannot be written" in line


def test_rows_that_a_full_disk_refuses_are_written_once_there_is_room(train, capsys):
    with room_for_files() as limit:
        callbacks = [at(200, lambda _: limit(1001)), at(1000, lambda _: limit())]
        result = train(**RANDOM, callbacks=callbacks, tensorboard=False)
    assert capsys.readouterr().err.count("episodes.csv cannot be written") == 1
    assert_whole(result.run_dir)


@pytest.mark.parametrize("lasting", [False, True])
@pytest.mark.stand_in
def test_a_policy_that_a_full_disk_refuses_is_held(train, tmp_path, monkeypatch, capsys, lasting):
    savez, calls = np.savez, []

    def full(*arguments, **arrays):
        calls.append(None)
        if lasting or len(calls) == 1:
            raise OSError(errno.ENOSPC, "No space left on device")
        savez(*arguments, **arrays)

    monkeypatch.setattr(np, "savez", full)
    with pytest.raises(RunError, match="npz cannot be") if lasting else contextlib.nullcontext():
        train(**BRIEF, env=toy_envs.Toy, eval_interval=30)
    run_dir = tmp_path / "EXP000/RUN000"
    assert summary_of(run_dir)["env_steps"] == 64 and capsys.readouterr().err.count("holds it") == 1
    assert (run_dir / "UNFINISHED").exists() if lasting else Policy.load(run_dir)


SAVED_AGAIN = {
    "CRLF": lambda text: text.replace("\n", "\r\n").encode(),
    "BOM": lambda text: text.encode("utf-8-sig"),
    "CR": lambda text: text.replace("\n", "\r").encode(),
    "no last line end": lambda text: text.rstrip().encode(),
    "shorter numbers": lambda text: text.replace(".0,", ",").encode(),
}


@pytest.mark.parametrize("form", SAVED_AGAIN)
@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize("lost", ["", "31,1.0,2\n4"], ids=["", "lost work"])
def test_a_log_that_was_saved_again_is_cut_back_to_whole_rows(tmp_path, form, version, lost):
    text, path = (
        "env_steps,return,length\n10,1.0,5\n20,2.0,5\n30,3.0,5\n",
        tmp_path / "episodes.csv",
    )
    path.write_bytes(SAVED_AGAIN[form](text + lost))
    sizes, lines = {"episodes.csv": len(text)}, {"episodes.csv": 4}
    if version == 1:  # which noted only the sizes
        stored = json.loads(
            (ROOT / "tests/stored/checkpoint_1/checkpoint/checkpoint.json").read_text()
        )
        (tmp_path / "checkpoint").mkdir()
        (tmp_path / "checkpoint/checkpoint.json").write_text(
            json.dumps(stored | {"log_sizes": sizes})
        )
        lines = checkpoints.read_manifest(tmp_path).log_lines
    logs.rewind(tmp_path, 30, sizes, lines)
    with contextlib.closing(logs.Table(tmp_path, path.name, ())) as table:
        table.write([40, 4, 5])
    assert table.columns == ["env_steps", "return", "length"]
    assert np.loadtxt(path, delimiter=",", skiprows=1)[:, 1].tolist() == [1, 2, 3, 4]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_a_log_in_another_form_is_set_aside(train, encoding, capsys):
    path = train(**RANDOM).run_dir / "episodes.csv"
    path.write_text(text := path.read_text().replace(",", ";"), encoding)
    exarl_lite.resume(path.parent, total_steps=1408)
    assert path.with_name("old-episodes-1.csv").read_text(encoding) == text
    assert int(rows(path)[0]["env_steps"]) > 1280 and "old-episodes-1" in capsys.readouterr().err


def test_a_running_tensorboard_drops_the_points_that_a_resume_has_cut(train, tmp_path):
    run_dir = train(**RANDOM).run_dir
    shutil.copytree(run_dir / "checkpoint", tmp_path / "early")
    exarl_lite.resume(run_dir, total_steps=5120)
    board = EventAccumulator(str(run_dir / "tensorboard")).Reload()
    assert board.Scalars("episode/return")[-1].step == 5120
    shutil.rmtree(run_dir / "checkpoint")
    (tmp_path / "early").rename(run_dir / "checkpoint")
    exarl_lite.resume(run_dir, total_steps=2560)
    assert [point.step for point in board.Reload().Scalars("episode/return")] == [
        1024,
        1280,
        2304,
        2560,
    ]


class Table(toy_envs.Toy):
    def __init__(self, table):
        self.size = len(table)


@pytest.mark.slow
@pytest.mark.stand_in
def test_a_large_array_is_not_stored_and_is_asked_for_again(train, capsys):
    kwargs = {"env_kwargs": {"table": np.random.default_rng(0).random((10_000, 5))}}
    run_dir = train(**BRIEF, env=Table, **kwargs).run_dir
    assert max(path.stat().st_size for path in run_dir.rglob("*.json")) < 50_000
    for again in (lambda: exarl_lite.resume(run_dir), lambda: train(config=run_dir)):
        with pytest.raises(UsageError, match="env_kwargs held Python objects"):
            again()
    assert main(["evaluate", str(run_dir)]) == 2 and "Give it again" in capsys.readouterr().err
    assert main(["evaluate", str(run_dir), "--env_kwargs", '{"table": []}']) == 0
    scoring = load_notes(run_dir / "policy")["scoring"]
    assert exarl_lite.resume(run_dir, total_steps=80, **kwargs).env_steps == 80
    assert load_notes(run_dir / "policy")["scoring"] == scoring


@pytest.mark.parametrize("table", [{0: 1.0}, [len]], ids=["numbers as keys", "a function"])
def test_an_argument_that_json_would_alter_is_not_stored(train, table):
    run_dir = train(agent="random", total_steps=1, env=Table, env_kwargs={"table": table}).run_dir
    with pytest.raises(UsageError, match="env_kwargs held Python objects"):
        train(config=run_dir)


@pytest.mark.slow
def test_a_config_of_format_1_opens_whatever_its_size(tmp_path):
    config = json.loads((ROOT / "tests/stored/format_1/random/config.json").read_text())
    config |= {
        "env": "tests.run.test_folder:Table",
        "env_kwargs": {"table": [[0.123456789] * 5] * 20_000},
    }
    (tmp_path / "config.json").write_text(json.dumps(config, indent=2))
    assert (tmp_path / "config.json").stat().st_size > 2**20
    assert exarl_lite.train(config=tmp_path, output_dir=tmp_path, quiet=True).env_steps
