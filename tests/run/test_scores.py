"""A score says what the controller really does."""

import signal

import numpy as np
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import exarl_lite
from driver.main import main
from exarl_lite import Policy, UsageError, intervals
from exarl_lite.run.output import hints
from tests import budget_envs, toy_envs
from tests.support import BRIEF, flags, play, rows, score_run, stand_in_learner, summary_of

pytestmark = pytest.mark.draws

ENVS = "tests.budget_envs"
A3C = BRIEF | {"agent": "A3C", "learning_rate": 0.02, "rollout_length": 8, "eval_episodes": 10}
TANK = A3C | {"env": f"{ENVS}:Tank", "total_steps": 1040, "eval_interval": 500}


def test_an_interval_is_students():
    mean, margin = intervals.estimate([1, 2, 3, 4])
    assert (mean, margin) == pytest.approx((2.5, 3.182 * (5 / 3) ** 0.5 / 2), rel=1e-3)
    assert intervals.estimate([1]).interval is None


@pytest.mark.parametrize("penalty", [None, -10])
@pytest.mark.slow
def test_crashes_stand_beside_the_score_and_a_penalty_teaches_to_avoid_them(
    tmp_path, capsys, penalty
):
    given = BRIEF | {
        "total_steps": 2000,
        "learning_rate": 0.01,
        "update_block": 8,
        "return_steps": 1,
    }
    given |= {
        "updates_per_step": 0.5,
        "env": budget_envs.Diverging,
        "env_restarts": 10**4,
        "eval_interval": 10**6,
    }
    result = exarl_lite.train(**given, crash_penalty=penalty, output_dir=tmp_path)
    said, summary = capsys.readouterr(), summary_of(result.run_dir)
    logged = sum(int(row["crashed"]) for row in rows(result.run_dir / "episodes.csv"))
    assert summary["env_restarts"] > 100 and said.err.count("env restart") < 10
    assert f"{summary['env_restarts']:,} times in all" in said.err
    if penalty is None:
        assert (result.eval_crashes, logged) == (2, summary["env_restarts"])
        assert "of which 2 crashed" in said.out
    else:
        assert (result.eval_crashes, result.eval_return, logged) == (0, 2, summary["env_restarts"])


def test_random_play_counts_its_crashes(train):
    result = train(agent="random", env=budget_envs.Diverging, env_restarts=999, n_episodes=200)
    assert 80 < result.eval_crashes < 120


@pytest.mark.stand_in
def test_greedy_play_that_fails_gets_advice_and_auto_then_samples(train, capsys, tmp_path):
    given = A3C | {"env": budget_envs.Lock, "total_steps": 800, "learning_rate": 1e-3}
    result = train(**given)
    assert result.eval_return == -20 and "--eval_actions auto" in capsys.readouterr().err
    assert exarl_lite.resume(result.run_dir, eval_actions="auto").eval_return > -6
    assert summary_of(result.run_dir)["eval_actions"] == "sample"
    policy, env = Policy.load(result.run_dir), budget_envs.Lock()
    policy.reset(seed=0)
    assert play(policy, env, 0)[1] > -20 == play(policy, env, 0, sample=False)[1]
    capsys.readouterr()
    assert (
        main(["evaluate", str(result.run_dir)]) == 0 and "were sampled" in capsys.readouterr().out
    )
    main(["export", str(result.run_dir), *flags(format="keras", output=tmp_path / "p.keras")])
    assert "greedy one, but the policy was scored sampling" in capsys.readouterr().out


@pytest.mark.stand_in
def test_under_auto_a_q_learner_finds_how_often_to_act_at_random(train, capsys):
    given = {"env": budget_envs.Lock, "total_steps": 1500, "xla": False, "quiet": False}
    result = train(**given, agent="DQN")
    assert result.eval_return == -20 and "--eval_actions auto" in "".join(capsys.readouterr())
    assert exarl_lite.resume(result.run_dir, eval_actions="auto").eval_return > -6
    assert "sampling with an epsilon of 1," in capsys.readouterr().out
    assert summary_of(result.run_dir)["eval_epsilon"] == 1
    assert np.mean(score_run(result.run_dir, 30)) > -5


@pytest.mark.stand_in
def test_auto_stays_greedy_where_that_is_as_good(train, capsys):
    result = train(
        **A3C | {"total_steps": 800, "dense": []}, env=toy_envs.Sign, eval_actions="auto"
    )
    assert summary_of(result.run_dir)["eval_actions"] == "greedy"


@pytest.mark.parametrize(
    ("before", "after", "told"),
    [
        ((-328, 200), (-11, 5), True),
        ((-328, 200), (-11, 200), False),
        ((-328, 200), (-11, 140), False),
        ((20, 20), (500, 500), False),
        ((1, 200), (10, 20), False),
    ],
)
def test_a_rise_that_comes_from_shorter_episodes_is_told(before, after, told):
    returns, lengths = np.linspace(before, after, 100).T.tolist()
    assert bool(list(hints.on_shorter_episodes(returns, lengths))) == told


def test_a_run_that_learns_to_trip_its_plant_says_so(train, capsys):
    class Motor(toy_envs.Toy):
        action_space = toy_envs.spaces.Discrete(8)

        def step(self, action):
            return self.observe(), -1.0, action == 0, False, {}

    train(**A3C | {"total_steps": 1200}, env=Motor)
    assert "because episodes got shorter" in capsys.readouterr().err


@pytest.fixture(scope="module")
def tank(tmp_path_factory):
    events, folder = [], tmp_path_factory.mktemp("tank")
    given = TANK | {"baseline": f"{ENVS}:Idle", "output_dir": folder, "quiet": True}
    with stand_in_learner():
        return exarl_lite.train(**given, callbacks=events.append).run_dir, events


def test_info_reaches_the_logs_the_callbacks_and_the_summary(tank):
    run_dir, events = tank
    expected = {
        "info/time": 5.5,
        "last_info/time": 10,
        "info/pump.alarm": 1,
        "terminated": 1,
        "length": 10,
    }
    for kind, log in (("episode", "episodes.csv"), ("evaluation", "evaluations.csv")):
        row, values = rows(run_dir / log)[-1], [x.values for x in events if x.kind == kind][-1]
        assert (
            {key: float(row[key]) for key in expected}
            == expected
            == {key: values[key] for key in expected}
        )
        assert values["info/error"] == pytest.approx(-values["return"] / 10)
    assert list(rows(run_dir / "episodes.csv")[0])[:5] == [
        "env_steps",
        "actor",
        "return",
        "length",
        "seconds",
    ]
    info = summary_of(run_dir)["eval_info"]
    assert info.keys() == {"time", "error", "pump.alarm"} and info["time"] == {
        "mean": 5.5,
        "last": 10,
        "min": 1,
        "max": 10,
    }
    board = EventAccumulator(str(run_dir / "tensorboard")).Reload()
    assert [board.Scalars(f"{x}/info/time")[0].value for x in ("episode", "evaluation")] == [
        5.5
    ] * 2
    assert float(rows(run_dir / "metrics.csv")[0]["info/time"]) == pytest.approx(5.5, abs=0.1)


def test_info_keys_may_come_and_go_up_to_a_limit(train, capsys):
    class Wordy(toy_envs.Toy):
        def info(self):
            return {f"=key,\n{self.np_random.integers(1000)}": 1}

    run_dir = train(agent="random", env=Wordy, total_steps=256).run_dir
    logged = rows(run_dir / "episodes.csv")
    assert len(logged[0]) == 7 + 2 * 32 and len(logged) == summary_of(run_dir)["episodes"]
    assert capsys.readouterr().err.count("only 32 keys") == 1


@pytest.mark.stand_in
def test_the_baseline_plays_the_same_episodes(train, tmp_path):
    """It is the policy itself, so any difference would be luck."""
    first = train(**TANK | {"total_steps": 16})
    policy = Policy.load(first.run_dir)
    summary = summary_of(train(**TANK | {"total_steps": 16}, baseline=policy).run_dir)
    assert summary["eval_return_std"] > 1 and summary["baseline_return"] == pytest.approx(
        summary["eval_return"], rel=1e-5
    )
    assert summary["baseline_difference_interval"] == pytest.approx([0, 0], abs=1e-4)


@pytest.mark.stand_in
def test_the_closing_lines_compare_with_the_baseline(tmp_path, capsys):
    exarl_lite.train(
        **TANK | {"total_steps": 16}, baseline=budget_envs.perfect, output_dir=tmp_path
    )
    said = capsys.readouterr().out
    assert "(95% interval): the baseline is better" in said and "(standard deviation)" in said


@pytest.mark.parametrize(
    ("baseline", "message"),
    [
        (lambda _: [1, 2], "gave the action"),
        (lambda _: np.nan, "finite"),
        (lambda: 1, "cannot call"),
        (3, "expected"),
    ],
)
def test_a_baseline_that_cannot_work_is_refused_before_any_step(train, tmp_path, baseline, message):
    with pytest.raises(UsageError, match=message):
        train(**TANK, baseline=baseline)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("key", ["return", "length", "error", "last_info/error"])
def test_plot_draws_any_figure_of_the_episodes(tank, tmp_path, key):
    assert main(["plot", str(tank[0]), "--y", key, "--output", str(tmp_path / "p.svg")]) == 0
    text = (tmp_path / "p.svg").read_text()
    assert "evaluation" in text and ("baseline" in text) == (key != "length")
    assert ("saved policy" in text) == (key == "return")


def test_plot_names_the_keys_that_there_are(tank, capsys):
    assert main(["plot", str(tank[0]), "--y", "drag"]) == 2 and "error" in capsys.readouterr().err


@pytest.mark.stand_in
def test_a_signal_during_the_closing_evaluation_leaves_a_run_to_resume(train):
    def stop(event):
        if event.kind == "evaluation":
            signal.raise_signal(signal.SIGTERM)

    result = train(**TANK | {"total_steps": 16}, callbacks=stop)
    assert (result.stop_reason, result.eval_return) == ("signal", None)
    assert exarl_lite.resume(result.run_dir).eval_return is not None
