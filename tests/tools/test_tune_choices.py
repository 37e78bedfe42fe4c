"""What `tune` tries and recommends. Each run is replaced by a function that gives its returns."""

import json
import zlib
from pathlib import Path
from statistics import median
from types import SimpleNamespace

import pytest
from optuna.distributions import FloatDistribution

from driver.main import main
from exarl_lite.run import checkpoints, roles
from exarl_lite.tools.tune.scores import Score, score_of
from exarl_lite.tools.tune.study import Stage, Study
from exarl_lite.tools.tune.trials import _PruningCallback
from exarl_lite.tools.tune.validation import Outcome, judge
from tests.support import NO_LIMITS, flags

FOLDER = Path("results/EXP000/TUNE")


@pytest.fixture
def search(tmp_path, monkeypatch):
    """Returns the settings of each run, `tune.json` and `best.json`."""
    monkeypatch.chdir(tmp_path)

    def run(space, returns_of, horizon_of=lambda _: None, code=0, **given):
        runs = []

        def train(request, *_):
            runs.append(values := request().overrides)
            run_dir = Path(values["output_dir"], values["experiment_id"], "RUN000")
            (run_dir / checkpoints.FOLDER).mkdir(parents=True)
            each = [
                {"return": x, "crashed": False, "terminated": False} for x in returns_of(values)
            ]
            summary = {"run_dir": run_dir, "stop_reason": "total_steps", "eval_each": each}
            summary |= {"eval_episodes": len(each), "eval_crashes": 0} | NO_LIMITS
            summary["eval_horizon"] = None if "eval_max_steps" in values else horizon_of(values)
            return summary | {"eval_return": sum(x["return"] for x in each) / len(each)}

        monkeypatch.setattr(roles, "run", train)
        monkeypatch.setattr("gc.collect", lambda: 0)
        Path("s.json").write_text(json.dumps(space))
        given = {"space": "s.json", "total_steps": 100, "seeds": 1, "fresh_seeds": 2} | given
        assert main(["tune", *flags(**given)]) == code
        return runs, *(json.loads((FOLDER / x).read_text()) for x in ("tune.json", "best.json"))

    return run


def tried(runs, key):
    return [x[key] for x in runs if x["experiment_id"].startswith("TRIAL")]


@pytest.mark.parametrize("seed", range(3))
def test_no_trial_is_run_twice(search, seed):
    runs, *_ = search({"gamma": [0.5, 0.6, 0.99]}, lambda _: [1], trials=2, seed=seed)
    assert sorted(tried(runs, "gamma")) == [0.5, 0.6]  # 0.99 is the start


def test_a_small_space_is_tried_once_and_its_runs_share_the_whole_budget(search):
    space = {"return_steps": {"low": 1, "high": 3}, "epochs": [2, 3]}
    runs, *_ = search(space, lambda x: [x.get("return_steps", 0)], step_budget=13_000)
    assert sorted(tried(runs, "return_steps")) == [1, 2, 3]  # epochs is PPO's
    assert runs[0]["step_budget"] == 13_000 // (3 + 2 * 2)


def test_a_search_that_goes_on_repeats_nothing(search):
    space = {"gamma": {"low": 0.1, "high": 0.4, "step": 0.1}}
    runs = [x for trials in (2, 3, 9) for x in search(space, lambda _: [1], trials=trials)[0]]
    assert sorted(tried(runs, "gamma")) == pytest.approx([0.1, 0.2, 0.3, 0.4])


@pytest.mark.parametrize(("start", "chosen"), [(0.9, 0.9), (0.6, 0.6), (0.1, 0.6)])
def test_best_json_holds_the_winner(search, capsys, start, chosen):
    runs, report, best = search({"gamma": [0.5, 0.6]}, lambda x: [x["gamma"]], gamma=start)
    assert best["gamma"] == chosen and report["chosen"] == ("start" if chosen == start else "best")
    assert ("Use it:" in capsys.readouterr().out) == (chosen != start)
    assert len(runs) == 2 + (2 if start == 0.6 else 4)  # the start is not compared with itself


def test_trials_are_compared_on_the_episodes_that_all_of_them_played(search):
    """The second episode pays more than the first, whatever the policy."""
    returns = {0.5: [1, 100], 0.6: [2], 0.7: [1.5, 100]}
    _, report, best = search({"gamma": [0.5, 0.6]}, lambda x: returns[x["gamma"]], gamma=0.7)
    assert best["gamma"] == 0.6 and sorted(x["score"] for x in report["trials"]) == [1, 2]
    assert (report["best"]["score"], report["start"]["score"]) == (2, 1.5)


def test_where_no_episode_ends_all_runs_are_scored_on_one_length(search):
    def returns(values):
        return [values.get("eval_max_steps") or values["eval_interval"]]

    space = {"eval_interval": [10, 20, 30]}
    _, report, _ = search(space, returns, horizon_of=lambda x: x["eval_interval"])
    assert len({x["score"] for x in (*report["trials"], report["start"])}) == 1


def test_a_study_does_not_go_on_with_an_env_that_has_changed(search, capsys):
    (simulator := Path("sim.py").resolve()).write_text("one")
    search(space := {"gamma": [0.5, 0.6]}, lambda _: [1], trials=1)
    origin = {"format_version": 2, "env_files": {str(simulator): zlib.crc32(b"one")}}
    (FOLDER / "runs/TRIAL000/RUN000/origin.json").write_text(json.dumps(origin))
    search(space, lambda _: [1], trials=1)
    simulator.write_text("another")
    assert not search(space, lambda _: [1], trials=2, code=2)[0]
    assert "sim.py has changed since trial 0" in capsys.readouterr().err


def run_of(*returns):
    return score_of([(x, False) for x in returns])


def test_a_trial_is_pruned_only_by_the_same_episodes(tmp_path):
    study = Study(tmp_path, {"gamma": FloatDistribution(0, 1)}, 0)
    for _ in range(3):
        study.report_stage(trial := study.next_trial(9), [], Stage(2, 5, Score(50, 0)))
        study.report(trial, 4, [run_of(1, 100)])
        study.finish(trial, "complete", 50.5, None)
    assert study.is_behind([run_of(0)]) and not study.is_behind([run_of(2)])
    assert [study.is_behind([], Stage(2, n, Score(2, 0))) for n in (5, 3)] == [True, False]


def evaluation(score, broken=0, terminated=0):
    values = {"return": score, "crashed": 0, "terminated": terminated, "episodes": 5}
    return values | {"violations/wall": broken}


def is_pruned(folder, own, finished):
    """Each trial has its evaluations in the second quarter of its run, and the last at its half."""
    study, stops = Study(folder, {"gamma": FloatDistribution(0, 1)}, 0), []
    for evaluations in (finished, finished, finished, own):
        watch = _PruningCallback(study, trial := study.next_trial(9), [], 100, None)
        for steps, values in enumerate(evaluations, 51 - len(evaluations)):
            event = SimpleNamespace(kind="evaluation", env_steps=steps, values=values)
            event.stop = lambda: stops.append(True)
            watch(event)
        study.finish(trial, "complete", watch.best.mean, None)
    return bool(stops)


@pytest.mark.parametrize(("share", "is_stopped"), [(0.3, True), (0.005, False)])
def test_a_trial_that_breaks_a_limit_is_pruned_despite_its_return(tmp_path, share, is_stopped):
    assert is_pruned(tmp_path, [evaluation(90, share)], [evaluation(50)]) == is_stopped


TRIPS, RUNS_ON = evaluation(8, terminated=1), evaluation(90, broken=0.03)


@pytest.mark.parametrize(
    ("own", "finished", "is_stopped"),
    [
        ([RUNS_ON], [TRIPS], False),
        ([TRIPS], [RUNS_ON], True),
        ([TRIPS, RUNS_ON], [evaluation(80, broken=0.05)], False),
        ([RUNS_ON], [evaluation(95, terminated=1)], True),  # those ends are the task's goal
    ],
)
def test_pruning_does_not_take_a_shutdown_for_keeping_a_limit(tmp_path, own, finished, is_stopped):
    assert is_pruned(tmp_path, own, finished) == is_stopped


@pytest.mark.parametrize("fault", ["limit", "crash"])
def test_the_search_turns_away_from_high_returns_that_could_not_win(tmp_path, fault):
    study, tried = Study(tmp_path, {"gamma": FloatDistribution(0, 1)}, 0), []
    while trial := study.next_trial(20):
        tried.append(gamma := trial.params["gamma"])
        crashed, beyond = (gamma > 0.4 and fault == x for x in ("crash", "limit"))
        study.report(trial, 4, [score_of([(gamma, crashed)], 0.2 * beyond)])
        study.finish(trial, "complete", gamma, None)
    assert median(tried[6:]) < 0.5


def test_a_seed_on_which_one_side_has_no_score_counts_for_neither():
    def side(*returns):
        return [Outcome(None if x is None else run_of(x)) for x in returns]

    assert not judge(side(1, 100), side(2, None)).best_wins
    assert judge(side(3, None), side(2, 100)).best_wins
    assert not judge([*side(3), Outcome(None, failed=True)], side(2, 2)).best_wins
