import errno
import fcntl
import json
import signal

import pytest
from optuna.distributions import FloatDistribution, IntDistribution

from driver.main import main
from exarl_lite import storage
from exarl_lite.agents.configure import configure, settings_class
from exarl_lite.run.output.folder import RunFolder
from exarl_lite.tools.tune.search import Search, plan_search
from exarl_lite.tools.tune.space import read_space
from exarl_lite.tools.tune.study import Study, repair_journal
from tests import support
from tests.budget_envs import counted
from tests.support import TOYS, flags

# Sign pays 1 once it is learned, and 0.5 by chance. At this learning rate nothing is learned.
POOR = {"agent": "A3C", "env": f"{TOYS}:Sign", "dense": [], "learning_rate": 1e-9}
POOR |= {"total_steps": 4096, "eval_interval": 1024, "eval_episodes": 50}


@pytest.mark.slow
@pytest.mark.stand_in
def test_on_3_ranks_a_stopped_search_goes_on_and_beats_a_poor_start(tmp_path):
    space = {"learning_rate": {"low": 1e-5, "high": 0.1, "log": True}}
    space["lstm_layers"] = [[8]]
    space["env_kwargs"] = [{}, {"pay": 1}, {"pay": 1.0}, {"misspelt": 1}]
    (tmp_path / "space.json").write_text(json.dumps(space))
    command = [
        "-m",
        "driver",
        "tune",
        *flags(**POOR, space="space.json", trials=12, seeds=1, fresh_seeds=3),
    ]
    folder = tmp_path / "results" / "EXP000" / "TUNE"

    def finished():
        journal = folder / "study.jsonl"
        return journal.read_text().count('"outcome"') if journal.exists() else 0

    with support.started(*command, ranks=3, cwd=tmp_path) as process:
        support.wait_until(lambda: finished() >= 4, process)
        process.send_signal(signal.SIGINT)
        output, errors = process.communicate(timeout=120)
    assert process.returncode == 0 and "The same command goes on" in output, errors
    before = finished()
    assert before < 12

    done = support.python(*command, ranks=3, cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    report = json.loads((folder / "tune.json").read_text())
    assert len(report["trials"]) == 12 == before + done.stdout.count(" with learning_rate")
    for trial in report["trials"]:
        assert (trial["state"] == "failed") == ("misspelt" in trial["parameters"]["env_kwargs"])
    assert report["best"]["score"] > max(0.95, report["start"]["score"])
    tried = {
        json.loads(path.read_text())["seed"] for path in folder.glob("runs/TRIAL*/*/config.json")
    }
    assert len(tried) == 1 and not tried & set(report["best"]["seeds"])
    best = configure(folder / "best.json", {}).settings
    assert (best.agent, best.learning_rate) == (
        "A3C",
        report["best"]["parameters"]["learning_rate"],
    )


@pytest.mark.slow
@pytest.mark.stand_in
def test_poor_trials_are_pruned_failed_ones_survived_and_other_terms_refused(
    tmp_path, monkeypatch, capsys
):
    """The env pays `pay` a step whatever is done, so the score is known."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "sim.py").write_text(
        "from tests.toy_envs import Toy\n"
        "class Pays(Toy):\n"
        "    def __init__(self, pay=1): self.pay = pay\n"
        "    def reward(self, action): return 1 / self.pay"
    )
    (tmp_path / "s.json").write_text(json.dumps({"env_kwargs": [{"pay": x} for x in range(7)]}))
    given = {"env": "sim.py:Pays", "min_replay_size": 9999, "total_steps": 256, "eval_episodes": 1}
    command = ["tune", *flags(**given, dense=[4], space="s.json", trials=7, fresh_seeds=1)]
    assert main(command) == 0
    report = json.loads((tmp_path / "results/EXP000/TUNE/tune.json").read_text())
    assert {trial["state"] for trial in report["trials"]} == {"complete", "pruned", "failed"}
    assert (report["best"]["score"], report["start"]["score"]) == (5, 5)
    assert "nothing better than the start" in capsys.readouterr().out
    assert main([*command, "--gamma", "0.5"]) == 2
    assert "another gamma" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("space", "message"),
    [
        ({"gama": [1]}, "Did you mean gamma"),
        ({"gamma": [0.5, 2]}, "gamma cannot be 2"),
        ({"gamma": {"low": 0.9, "high": 0.1}}, "low"),
        ({"gamma": {"low": 0, "high": 1, "log": True}}, "log"),
        ({"gamma": 0.5}, "a list of choices"),
        ({"gamma": []}, "a list of choices"),
        ({"dense": {"low": 8, "high": 64}}, "a list of choices"),
        ({"seed": [1, 2]}, "cannot search"),
        ({}, "no setting"),
        ({"epochs": {"low": 1, "high": 4, "step": 1.5}}, "step of epochs is 1.5"),
        ({"n_steps": [128, 256]}, "search rollout_length"),
        ({"eval_max_steps": [100]}, "cannot be compared"),
    ],
    ids=range(12),
)
def test_a_wrong_space_is_refused_before_any_trial(tmp_path, monkeypatch, capsys, space, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "s.json").write_text(json.dumps(space))
    assert main(["tune", "--space", "s.json"]) == 2
    assert message in capsys.readouterr().err
    assert not (tmp_path / "results").exists()


@pytest.mark.parametrize("step", ["3", 3.0])
def test_a_space_takes_numbers_as_a_config_does(tmp_path, step):
    form = {"low": "1", "high": 10.0, "step": step, "log": "False"}
    (path := tmp_path / "s.json").write_text(json.dumps({"epochs": form}))
    assert repr(read_space(path, settings_class())["epochs"]) == repr(
        IntDistribution(1, 10, step=3)
    )


def test_a_trial_that_kills_its_process_gets_one_more_chance(tmp_path):
    def opened():
        study = Study(tmp_path, {"gamma": FloatDistribution(0, 1)}, 0)
        study.prepare({}, tmp_path)
        return study

    (study := opened()).finish(study.next_trial(9), "complete", 1.0, None)
    study.note_signal(stopped := study.next_trial(9))
    drawn = [opened().next_trial(9).params for _ in range(3)]  # none of them ever finishes
    assert [params == stopped.params for params in drawn] == [True, True, False]
    assert [trial["state"] for trial in opened().trials()] == ["complete", "failed"]


@pytest.mark.stand_in
def test_a_search_keeps_its_config_and_says_which_keys_are_idle(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    config = {"agent": "A3C", "env": f"{TOYS}:Toy", "total_steps": 1, "xla": False, "dense": []}
    (tmp_path / "defaults.json").write_text(json.dumps(config))
    (tmp_path / "s.json").write_text('{"epochs": [2]}')
    options = flags(config="defaults.json", space="s.json", trials=1, seeds=1, fresh_seeds=1)
    assert main(["tune", *options]) == 0
    assert "epochs is searched, but has no effect in any trial" in capsys.readouterr().err
    best = json.loads((tmp_path / "results/EXP000/TUNE/best.json").read_text())
    assert best == config | {"format_version": storage.FORMAT_VERSION}


def test_a_study_needs_no_locks_of_the_file_system_and_outlives_a_kill(tmp_path, monkeypatch):
    def no_locks(*_):
        raise OSError(errno.ENOLCK, "No locks available")

    for name in ("lockf", "flock"):
        monkeypatch.setattr(fcntl, name, no_locks)
    for name in ("study.jsonl.lock", ".asking.lock"):  # as a kill leaves them
        (tmp_path / name).touch()
    with RunFolder(tmp_path):
        repair_journal(tmp_path)
        assert not list(tmp_path.glob("?*.lock"))
        assert Study(tmp_path, {"gamma": FloatDistribution(0, 1)}, 0).next_trial(1).number == 0


@pytest.mark.slow
@pytest.mark.stand_in
def test_it_says_what_it_will_cost_and_takes_a_cap(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "space.json").write_text('{"gamma": [0.9, 0.99]}')
    given = {
        "agent": "A3C",
        "dense": [],
        "xla": False,
        "space": "space.json",
        "trials": 1,
        "seeds": 1,
    }
    given |= {"env": "tests.budget_envs:Counted", "env_kwargs": {"ledger": str(tmp_path)}}
    assert main(["tune", *flags(**given, fresh_seeds=1, step_budget=100)]) == 2
    assert main(["tune", *flags(**given, fresh_seeds=1, step_budget=1200)]) == 0
    report = json.loads((tmp_path / "results/EXP000/TUNE/tune.json").read_text())
    assert 1140 <= report["simulator_steps"] == counted(tmp_path) <= 1200
    assert "at most 1,200 simulator steps: 3 runs of 400" in capsys.readouterr().out
    assert main(["tune", *flags(**given | {"trials": 2}, fresh_seeds=1, step_budget=9000)]) == 0
    assert "runs of 400" in capsys.readouterr().out


def test_an_edit_to_the_config_does_not_reach_later_trials(tmp_path):
    (space := tmp_path / "space.json").write_text('{"gamma": [0.9, 0.99]}')
    (config := tmp_path / "mine.json").write_text('{"agent": "PPO", "epochs": 3}')
    plan = plan_search(Search(config, {}, space, 2, 1, 1), is_leader=False)
    config.write_text('{"agent": "PPO", "epochs": 5}')
    assert plan.search.settings_with({"gamma": 0.9}) == plan.start | {"gamma": 0.9}
