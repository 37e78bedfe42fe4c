"""TensorBoard, callbacks, the step log, plots and the random baseline."""

import json

import numpy as np
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import exarl_lite
from driver.main import main
from exarl_lite import UsageError
from exarl_lite.run.output import curves
from tests import toy_envs
from tests.support import BRIEF, TOYS, rows, summary_of

pytestmark = pytest.mark.draws


@pytest.mark.parametrize(
    ("agent", "own"), [("DQN", ["q_value", "epsilon"]), ("A3C", ["entropy", "value_loss"])]
)
def test_tensorboards_own_reader_finds_what_the_logs_hold(train, agent, own):
    run_dir = train(**BRIEF | {"total_steps": 2100}, agent=agent, eval_interval=1000).run_dir
    events = EventAccumulator(str(run_dir / "tensorboard")).Reload()
    logs = {f"learning/{name}": ("metrics.csv", name) for name in ("loss", "policy_lag", *own)}
    for tag, (file, column) in (
        logs | {"evaluation/return": ("evaluations.csv", "return")}
    ).items():
        logged = [(int(row["env_steps"]), float(row[column])) for row in rows(run_dir / file)]
        assert len(logged) == 3
        np.testing.assert_allclose(
            [(x.step, x.value) for x in events.Scalars(tag)], logged, rtol=1e-5
        )
    assert all(8 <= point.value <= 500 for point in events.Scalars("episode/return"))


@pytest.mark.stand_in
def test_callbacks_see_what_is_logged_and_can_stop_the_run(train):
    seen = []

    def stop_when_evaluated(event):
        if event.kind == "evaluation":
            event.stop()

    given = BRIEF | {"total_steps": 10**6, "env": toy_envs.Toy, "eval_interval": 96}
    result = train(**given, callbacks=[seen.append, stop_when_evaluated])
    assert (result.stop_reason, result.env_steps, result.eval_return) == ("callbacks", 96, 5)
    assert {event.kind for event in seen} == {"episode", "evaluation", "metrics", "checkpoint"}
    assert [event.values["return"] for event in seen if event.kind == "episode"] == [5] * 18
    assert {event.run_dir for event in seen} == {result.run_dir}
    with pytest.raises(UsageError, match="callbacks"):
        train(callbacks=["print"])


def test_the_step_log_has_every_step_with_its_real_next_observation(train):
    given = {"workflow": "random", "total_steps": 1, "envs_per_actor": 2, "step_log": True}
    steps = rows(
        train(**given, env=toy_envs.Counter, env_kwargs={"longest": 9}).run_dir / "steps.csv"
    )
    assert len(steps) == 64 and {row["terminated"] for row in steps} == {"True", "False"}
    for row in steps:
        (episode, t), after = json.loads(row["observation"]), json.loads(row["next_observation"])
        assert (after, float(row["reward"]), int(row["step"])) == ([episode, t + 1], t + 1, t + 1)

    kwargs = {"observations": "dict", "actions": "box"}
    (row, *_) = rows(
        train(**given, env=toy_envs.AnySpaces, env_kwargs=kwargs).run_dir / "steps.csv"
    )
    assert (
        list(json.loads(row["observation"])) == ["a", "b.c"]
        and 10 <= json.loads(row["action"])[1] <= 11
    )


def test_the_random_workflow_scores_chance_with_legal_actions(train):
    result = train(workflow="random", env=toy_envs.Masked, n_episodes=1000)
    assert result.updates == 0 and not (result.run_dir / "policy").exists()
    assert result.eval_return == pytest.approx(5 * 3, abs=0.3)  # 5 steps, each paying 1 to 5 alike


def test_each_rank_accounts_for_its_time(train):
    slow = {
        "env": "tests.cluster_envs:Doomed",
        "env_kwargs": {"fate": "", "after": 0, "pause": 0.004},
    }
    summary = summary_of(train(**BRIEF | {"eval_episodes": 0}, **slow).run_dir)
    ((rank, role, seconds, memory),) = (row.values() for row in summary["ranks"])
    assert (rank, role) == (0, "learner and actor") and memory > 100
    assert seconds["env"] >= 64 * 0.004 and seconds["waiting"] == seconds["sending"] == 0
    assert min(seconds[name] for name in ("acting", "sampling", "learning", "saving")) > 0
    assert (
        sum(seconds[name] for name in ("env", "acting", "sampling", "learning"))
        <= summary["seconds"]
    )


def test_plot_draws_one_run_or_an_experiment(train, tmp_path, capsys):
    for seed in (0, 1):
        train(workflow="random", env=f"{TOYS}:Counter", n_episodes=30, seed=seed)
    assert main(["plot", str(tmp_path / "EXP000"), "--output", str(tmp_path / "all.svg")]) == 0
    assert "Random play on toy_envs.py:Counter (2 runs)" in (tmp_path / "all.svg").read_text()
    (picture := tmp_path / "EXP000/RUN001/Plots/Reward_plot.png").unlink()
    assert main(["plot", str(tmp_path / "EXP000/RUN001")]) == 0 and picture.exists()
    assert main(["plot", str(tmp_path / "nowhere")]) == 2


def test_runs_share_a_band_only_if_they_differ_in_nothing_that_matters():
    base = {"agent": "DQN", "model_type": "MLP", "env": "E", "workflow": "sync", "gamma": 0.9}
    configs = [
        base,
        base | {"seed": 1},
        base | {"gamma": 0.5},
        base | {"agent": "PPO", "gamma": 0.1},
    ]
    assert curves.labels(configs) == [
        *["DQN with MLP on E, gamma 0.9"] * 2,
        *("DQN with MLP on E, gamma 0.5", "PPO with MLP on E"),
    ]
    steps, least, mean, most = curves.band(
        [np.array([[0, 10], [0, 4]]), np.array([[0, 5], [2, 8]])]
    )
    margin = 12.706 * 2  # Student's t for two values, times their standard error
    assert (steps[-1], least[-1], mean[-1], most[-1]) == pytest.approx(
        (10, 6 - margin, 6, 6 + margin), rel=1e-4
    )


@pytest.mark.slow
def test_several_runs_in_one_process_do_not_affect_each_other(train):
    first = train(**BRIEF, env=toy_envs.GlobalNoise)
    exarl_lite.train(
        workflow="random", total_steps=1, output_dir=first.run_dir.parents[1], quiet=True
    )
    assert train(**BRIEF, env=toy_envs.GlobalNoise).eval_return == first.eval_return


def test_plot_draws_the_curve_of_a_run_whose_checkpoint_is_damaged(train, capsys):
    run_dir = train(workflow="random", env=f"{TOYS}:Counter", n_episodes=30).run_dir
    (run_dir / "checkpoint").mkdir(exist_ok=True)
    (run_dir / "checkpoint/checkpoint.json").write_text("{")
    with pytest.warns(UserWarning, match="checkpoint.json is cut off or damaged"):
        assert main(["plot", str(run_dir)]) == 0
    assert "Reward_plot.png" in capsys.readouterr().out
    assert main(["plot", str(run_dir), "--y", "model"]) == 2
