"""Nothing but a better policy replaces a saved one, whatever its user does in between."""

import functools
import json
import random
import shutil
import signal
import sys
from pathlib import Path

import numpy as np
import pytest

import exarl_lite
from driver.main import main
from exarl_lite import UsageError
from exarl_lite.policy.policy_files import load_notes
from tests.run.projects import LEARNS, RUN, make_project, skill
from tests.support import BRIEF, ROOT, real_learner, rows, settings_of, summary_of, weights_of
from tests.toy_envs import Sign

pytestmark = pytest.mark.stand_in


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        folder = make_project(tmp_path_factory.mktemp("projects") / "A", patch)
    assert skill(folder / RUN) > 0.85
    return folder


@pytest.fixture
def run_dir(original, tmp_path, monkeypatch):
    """In a copy of the project, which is the current folder. Further training does harm."""
    monkeypatch.chdir(shutil.copytree(original, tmp_path / "B"))
    monkeypatch.setenv("MISLEAD", "1")
    return Path.cwd() / RUN


def go_on(run, **given):
    """One evaluation, at the end, when the weights have been spoiled."""
    return exarl_lite.resume(run, **{"total_steps": 1600, "eval_interval": 10**6} | given)


def events(run_dir, kind):
    return [row for row in rows(run_dir / "events.csv") if row["event"] == kind]


def test_a_project_that_has_moved_resumes_from_anywhere_and_keeps_its_best(
    run_dir, monkeypatch, capsys
):
    before = weights_of(run_dir)
    exarl_lite.resume(run_dir)  # from now on it has no tie to the original
    moved = Path.cwd().rename(Path.cwd().with_name("new name, é"))
    monkeypatch.chdir("/")
    go_on(moved / RUN)
    assert main(["evaluate", str(moved / RUN), "--episodes", "2"]) == 0
    assert float(rows(moved / RUN / "evaluations.csv")[-1]["return"]) < 0.5
    assert np.array_equal(weights_of(moved / RUN), before)
    changed = [row["detail"].split()[0] for row in events(moved / RUN, "setting changed")]
    assert changed == ["total_steps", "eval_interval"]
    assert not list((moved / RUN).glob("policy-*")) and not capsys.readouterr().err.count("changed")


@pytest.mark.parametrize("origin", ["noted", "as in format 1"])
def test_a_copy_runs_its_own_env_file(run_dir, origin, capsys):
    if origin != "noted":
        (run_dir / "origin.json").unlink()
    with Path("task.py").open("a") as file:
        file.write("\nprint('the file of B')\n")
    before = weights_of(run_dir)
    go_on(RUN)
    said = capsys.readouterr()
    assert "the file of B" in said.out
    assert ("task.py has changed" in said.err) == (origin == "noted")
    assert np.array_equal(weights_of(run_dir), before) and events(run_dir, "policy scored again")


def test_a_change_to_a_file_that_the_env_imports_is_told(train, tmp_path, capsys):
    (tmp_path / "constants.py").write_text("LENGTH = 3")
    (tmp_path / "e.py").write_text("import constants\nfrom tests.toy_envs import Toy")
    run_dir = train(agent="random", env=f"{tmp_path}/e.py:Toy", total_steps=1).run_dir
    (tmp_path / "constants.py").write_text("LENGTH = 40")
    for told in (True, False):
        exarl_lite.resume(run_dir)
        assert ("constants.py has changed" in capsys.readouterr().err) == told


def test_a_module_beside_the_run_is_found_from_another_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "my_plant.py").write_text("from tests.toy_envs import Toy")
    run_dir = exarl_lite.train(
        agent="random", env="my_plant:Toy", total_steps=1, quiet=True
    ).run_dir
    assert "my_plant" not in sys.modules
    (other := tmp_path / "other").mkdir()
    (other / "my_plant.py").write_text("raise AssertionError('this is another plant')")
    monkeypatch.chdir(other)
    monkeypatch.setattr(sys, "path", [str(other), *sys.path])  # as under python -m
    assert exarl_lite.resume(run_dir, total_steps=200).env_steps == 256


def test_a_change_anywhere_in_the_envs_package_is_told(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("plant/envs").mkdir(parents=True)
    Path("plant/physics.py").write_text("G = 9.8")
    Path("plant/envs/e.py").write_text("import plant.physics\nfrom tests.toy_envs import Toy")
    run_dir = exarl_lite.train(agent="random", env="plant.envs.e:Toy", total_steps=1).run_dir
    Path("plant/physics.py").write_text("G = 1.62")
    exarl_lite.resume(run_dir)
    assert "physics.py has changed" in capsys.readouterr().err


def test_scores_on_an_env_without_a_name_are_never_compared(train):
    run_dir = train(**LEARNS | {"total_steps": 32}, env=functools.partial(Sign, pay=1)).run_dir
    exarl_lite.resume(run_dir, total_steps=64, env=functools.partial(Sign, pay=100))
    assert load_notes(run_dir / "policy")["score"] > 1 and events(run_dir, "policy scored again")


def test_where_scores_cannot_be_compared_the_old_policy_is_kept_beside_the_new(run_dir):
    before = skill(run_dir)
    go_on(run_dir, eval_episodes=0)
    assert skill(run_dir / "policy-1") == before and skill(run_dir) < 0.5
    assert "policy-1" in events(run_dir, "policy kept")[0]["detail"]


def test_after_a_change_that_no_file_shows_the_saved_policy_is_scored_again(run_dir):
    """The stored score is of a plant that paid more."""
    with np.load(path := run_dir / "policy/weights.npz") as stored:
        arrays = dict(stored)
    (key,) = (name for name in arrays if name.endswith("score"))
    np.savez(path, **arrays | {key: np.array(1000.0)})
    before = weights_of(run_dir)
    go_on(run_dir)
    assert np.array_equal(weights_of(run_dir), before)
    assert load_notes(run_dir / "policy")["score"] <= 1


def test_a_policy_that_was_never_scored_is_scored_before_it_can_be_replaced(run_dir, monkeypatch):
    with monkeypatch.context() as patch:
        patch.delenv("MISLEAD")
        exarl_lite.resume(run_dir, total_steps=560, eval_episodes=0)
    assert "score" not in load_notes(run_dir / "policy")
    before = weights_of(run_dir)
    go_on(run_dir, eval_episodes=40)
    assert np.array_equal(weights_of(run_dir), before)


def test_a_warm_start_is_a_candidate(run_dir):
    given = LEARNS | {"total_steps": 1120, "eval_interval": 10**6}
    result = exarl_lite.train(**given, env="task.py:Task", warm_start=run_dir)
    first, last = rows(result.run_dir / "evaluations.csv")
    assert first["env_steps"] == "0" and float(last["return"]) < 0.5 < result.eval_return
    assert np.array_equal(weights_of(result.run_dir), weights_of(run_dir))


@pytest.mark.parametrize("kept", ["policy", "summary.json"])
def test_resume_never_starts_from_scratch_over_earlier_work(run_dir, kept):
    for path in run_dir.iterdir():
        if path.name not in ("config.json", kept):
            shutil.rmtree(path) if path.is_dir() else path.unlink()
    with pytest.raises(UsageError, match="warm_start"):
        exarl_lite.resume(run_dir)


def test_a_policy_that_the_run_cannot_use_is_set_aside(run_dir):
    shutil.rmtree(run_dir / "policy")
    shutil.copytree(other := ROOT / "tests/stored/format_1/r2d2_lstm/policy", run_dir / "policy")
    exarl_lite.resume(run_dir)
    assert skill(run_dir) > 0.8
    assert (run_dir / "policy-1/weights.npz").read_bytes() == (other / "weights.npz").read_bytes()


def test_each_change_of_a_setting_is_on_record(train):
    run_dir = train(agent="random", total_steps=128, n_steps=50).run_dir
    exarl_lite.resume(run_dir, total_steps=256)
    config = json.loads((run_dir / "config.json").read_text())
    (run_dir / "config.json").write_text(json.dumps(config | {"n_steps": 7}))
    exarl_lite.resume(run_dir)
    assert [(row["env_steps"], row["detail"]) for row in events(run_dir, "setting changed")] == [
        ("128", "total_steps from 128 to 256"),
        ("256", "n_steps from 50 to 7"),
    ]


class Killed(BaseException):
    pass


class User:
    """Each method is something that people do with a run."""

    def __init__(self, rng, monkeypatch):
        self.rng, self.monkeypatch, self.project = rng, monkeypatch, Path.cwd()
        self.flags, self.label, self.steps = {}, None, LEARNS["total_steps"]
        self.best = {None: load_notes(self.run / "policy")["score"]}  # by what decides scores

    run = property(lambda self: self.project / RUN)

    def move(self):
        self.project = self.project.rename(self.project.with_name(self.project.name + "m"))

    def copy(self):
        self.project = shutil.copytree(
            self.project, self.project.with_name(self.project.name + "c")
        )

    def tidy(self):
        name = self.rng.choice(
            ["Plots", "summary.json", "origin.json", "metrics.csv", "config.json"]
        )
        shutil.rmtree(self.run / name, ignore_errors=True)
        (self.run / name).unlink(missing_ok=True)

    def save_as_a_spreadsheet_does(self):
        lines = (self.run / "episodes.csv").read_text("utf-8-sig").splitlines()
        (self.run / "episodes.csv").write_text("\r\n".join(lines) + "\r\n", "utf-8-sig", newline="")

    def change_learning(self):
        self.flags["learning_rate"] = self.rng.choice([0.01, 0.2])

    def change_scoring(self):
        self.label = self.rng.choice([None, 1])

    def resume(self):
        ending, evaluations = self.rng.choice(["rule", "signal", "kill"]), []
        self.steps += 320
        last = self.steps - self.rng.randrange(1, 300)

        def watch(event):
            if event.kind == "evaluation":
                evaluations.append(event.values["return"])
            elif event.kind == "episode" and event.env_steps >= last and ending != "rule":
                if ending == "kill":  # which leaves the logs ahead of the checkpoint
                    raise Killed
                signal.raise_signal(signal.SIGTERM)

        self.monkeypatch.chdir(self.rng.choice([self.project, "/"]))
        self.monkeypatch.setenv("MISLEAD", "1")
        if self.rng.random() < 0.3:
            self.monkeypatch.delenv("MISLEAD")
        kwargs = {} if self.label is None else {"label": self.label}
        given = self.flags | {"total_steps": self.steps, "env_kwargs": kwargs, "callbacks": watch}
        try:
            exarl_lite.resume(self.run, **given)
        except Killed:
            assert (self.run / "UNFINISHED").exists()
        else:
            assert len(rows(self.run / "episodes.csv")) == summary_of(self.run)["episodes"]
        self.best[self.label] = max([self.best.get(self.label, 0), *evaluations])
        self.check()

    def check(self):
        """The label changes what a score is stored under, but not the episodes or their pay."""
        assert load_notes(self.run / "policy")["score"] >= max(self.best.values())
        assert max(map(skill, self.run.glob("policy*"))) > 0.8
        for log in ("episodes.csv", "evaluations.csv", "metrics.csv"):
            lines = (self.run / log).read_text("utf-8-sig").splitlines()[1:]
            assert (np.diff([int(line.partition(",")[0]) for line in lines]) > 0).all(), log


@pytest.mark.parametrize(
    "seed", [0, *(pytest.param(x, marks=pytest.mark.slow) for x in range(1, 6))]
)
def test_no_history_of_a_run_loses_its_best_policy_or_logs_a_step_twice(run_dir, monkeypatch, seed):
    user = User(rng := random.Random(seed), monkeypatch)
    habits = [user.move, user.copy, user.tidy, user.save_as_a_spreadsheet_does]
    habits += [user.change_learning, user.change_scoring]
    for _ in range(6):
        for habit in rng.sample(habits, 3):
            habit()
        user.resume()


def test_a_warm_start_keeps_the_units_of_its_values(train):
    for given in ({"normalize_rewards": False}, {"reward_size": 2.5}):
        with real_learner():  # which keeps the scale of rewards
            run_dir = train(**BRIEF, **given, agent="A3C").run_dir
        settings = settings_of(agent="A3C", warm_start=str(run_dir))
        assert {key: getattr(settings, key) for key in given} == given


def test_a_target_that_was_reached_on_another_env_does_not_end_a_resume(train):
    given = BRIEF | {"agent": "A3C", "env": Sign, "target_return": 0.05, "total_steps": 160}
    first = train(**given | {"eval_episodes": 20, "eval_interval": 16})
    again = exarl_lite.resume(first.run_dir, env_kwargs={"pay": 0.01})
    assert (first.stop_reason, again.stop_reason) == ("target_return", "total_steps")
