import json

import gymnasium
import numpy as np
import pytest

from driver.main import main
from exarl_lite import storage
from exarl_lite.config.files import stored
from exarl_lite.tools.evaluate import evaluate as evaluate_run
from tests.budget_envs import counted
from tests.support import BRIEF, Rig, flags

ENVS = "tests.budget_envs"


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def scored(status=0, *run, **given):
    assert main(["evaluate", *map(str, run), *flags(**given, output="scores.json")]) == status
    with open("scores.json") as file:  # noqa: PTH123
        return json.load(file)


def coin(observation):
    return np.random.randint(2)  # noqa: NPY002


def tires(observation, calls=iter(range(25))):  # noqa: B008
    return 15 + 0 * next(calls)


def test_a_controller_is_scored_and_recorded(tmp_path, capsys):
    scores = scored(controller=f"{ENVS}:perfect", env=f"{ENVS}:Tank", episodes=3, record="e.npz")
    assert scores["returns"] == pytest.approx([0] * 3, abs=1e-4)
    assert (scores["lengths"], scores["terminated"], scores["crashed"]) == (
        [10] * 3,
        [True] * 3,
        [False] * 3,
    )
    assert scores["info"]["time"] == {"mean": 5.5, "last": 10, "min": 1, "max": 10}
    assert scores["simulator_steps"] == 30
    assert "Spent 30 simulator steps" in capsys.readouterr().out

    record = np.load("e.npz", allow_pickle=False)
    np.testing.assert_allclose(record["action"], 15 + record["observation"], rtol=1e-6)
    assert record["episode"].tolist() == np.repeat([0, 1, 2], 10).tolist()
    assert record["terminated"].nonzero()[0].tolist() == [9, 19, 29]
    assert (
        record["final_observation"].shape == (3, 1)
        and np.isnan(record["info/pump.alarm"]).sum() == 27
    )
    assert (
        main(["plot", "e.npz", "--episode", "2"]) == 0 and (tmp_path / "e_episode_2.png").exists()
    )
    assert main(["plot", "e.npz", "--episode", "3"]) == main(["plot", "e.npz", "--y", "drag"]) == 2
    assert (
        main(["evaluate", *flags(controller=f"{ENVS}:perfect", env=f"{ENVS}:Tank", record="e.npz")])
        == 2
    )


@pytest.mark.parametrize(("width", "apart"), [(2, True), (11, False)])
def test_each_reading_of_an_old_recording_gets_a_panel_unless_there_are_many(
    tmp_path, width, apart
):
    steps = dict.fromkeys(("episode", "action", "reward"), np.zeros(3, int))
    np.savez("e.npz", format_version=1, observation=np.eye(3, width), **steps)
    assert main(["plot", "e.npz", "--output", "e.svg"]) == 0
    drawn = (tmp_path / "e.svg").read_text()
    assert ("observation.1" in drawn, "<image" in drawn) == (apart, not apart)


def test_crashed_episodes_count_and_are_not_tried_again(capsys):
    scores = scored(controller=f"{__name__}:coin", env=f"{ENVS}:Diverging", episodes=200)
    assert 80 < sum(scores["crashed"]) < 120  # three or more heads in five tosses
    assert sum(scores["lengths"]) == scores["simulator_steps"]
    assert "solver diverged" in capsys.readouterr().out


def test_finished_episodes_outlive_a_failure():
    assert scored(1, controller=f"{__name__}:tires", env=f"{ENVS}:Tank")["lengths"] == [10, 10]


def test_a_baseline_plays_the_same_episodes(capsys):
    """With no control the level stays where it began, so an episode costs ten times that."""
    given = {"controller": f"{ENVS}:perfect", "env": f"{ENVS}:Tank", "episodes": 4}
    scores = scored(**given, baseline=f"{ENVS}:Idle", record="e.npz")
    costs = 10 * np.abs(np.load("e.npz")["observation"][::10, 0])
    assert scores["baseline"]["returns"] == pytest.approx(-costs, rel=1e-5)
    margin = 3.182 * costs.std(ddof=1) / 2  # Student's t, with 3 degrees of freedom
    interval = [costs.mean() - margin, costs.mean() + margin]
    assert scores["baseline_difference_interval"] == pytest.approx(interval, abs=0.01)
    assert scores["simulator_steps"] == 80 and "paired difference" in capsys.readouterr().out


def test_a_baseline_that_cannot_play_is_refused_before_the_first_step(tmp_path):
    env = {"env": f"{ENVS}:Counted", "env_kwargs": {"ledger": str(tmp_path)}}
    words = flags(controller=f"{__name__}:coin", baseline=f"{ENVS}:perfect", **env)
    assert main(["evaluate", *words]) == 2 and not counted(tmp_path)


def test_a_runs_policy_meets_its_baseline_or_another_or_none(tmp_path, capsys):
    run_dir = tmp_path / "run"
    given = {"agent": "PPO", "env": f"{ENVS}:Tank", "teacher": f"{ENVS}:perfect"}
    run_dir.mkdir()
    (rig := Rig(**BRIEF, **given)).save(run_dir)
    storage.write_json(run_dir / "config.json", stored(rig.settings))

    alone = scored(0, run_dir, episodes=3, baseline=None)
    assert "baseline" not in alone and alone["simulator_steps"] == 30
    paired = scored(0, run_dir, episodes=3)
    assert paired["returns"] == alone["returns"]
    assert paired["baseline_difference"] == pytest.approx(np.mean(alone["returns"]), abs=1e-4)
    assert scored(0, run_dir, episodes=3, baseline=f"{ENVS}:Idle")["baseline_return"] < -1
    storage.write_json(run_dir / "config.json", stored(rig.settings) | {"teacher": "gone.py:pid"})
    assert scored(0, run_dir, episodes=3) == alone
    assert "without the run's baseline" in capsys.readouterr().err


def test_step_budget_caps_it(tmp_path):
    env = {"env": f"{ENVS}:Counted", "env_kwargs": {"ledger": str(tmp_path), "shortest": 9}}
    scores = scored(controller=f"{__name__}:coin", **env, step_budget=40)
    assert scores["simulator_steps"] == counted(tmp_path) == 40 and scores["lengths"] == [9] * 4


def test_a_controller_reads_a_config_as_training_does(tmp_path):
    (folder := tmp_path / "case").mkdir()
    (folder / "tank.py").write_text(f"from {ENVS} import Tank")
    (folder / "mine.json").write_text('{"env_id": "tank.py:Tank", "max_episode_steps": 4}')
    scores = scored(controller=f"{ENVS}:perfect", config="case/mine.json", episodes=1)
    assert scores["lengths"] == [4]


@pytest.mark.stand_in
def test_a_policy_plays_where_the_actions_differ_only_in_precision_and_keeps_those_bounds(train):
    taken = []

    def build(dtype):
        env = gymnasium.make("Pendulum-v1", max_episode_steps=5)
        box = gymnasium.spaces.Box(dtype(-0.1), dtype(0.1), (1,), dtype)
        return gymnasium.wrappers.TransformAction(env, lambda x: taken.append(x) or x, box)

    run_dir = train(
        agent="PPO", env=lambda: build(np.float32), total_steps=8, eval_episodes=0
    ).run_dir
    taken.clear()
    evaluate_run(run_dir, 4, {"env": lambda: build(np.float64), "eval_actions": "sample"})
    assert {x.dtype for x in taken} == {np.dtype(float)} and np.abs(taken).max() == 0.1
