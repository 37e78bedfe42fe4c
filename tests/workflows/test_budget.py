"""Every simulator step is counted, and `step_budget` is never passed."""

import signal
import time

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import exarl_lite
from exarl_lite import UsageError
from exarl_lite.run import checkpoints
from exarl_lite.run.output import display, spent_file
from exarl_lite.workflows.coordination.budget import Budget
from exarl_lite.workflows.coordination.counters import Counters
from tests import support, toy_envs
from tests.budget_envs import counted
from tests.support import (
    BRIEF,
    episodes_without_times,
    flags,
    launch,
    rows,
    settings_of,
    summary_of,
)

COUNTED = "tests.budget_envs:Counted"
RUN = BRIEF | {"env": COUNTED, "total_steps": None, "eval_interval": 100, "eval_episodes": 3}
AGENTS = {
    "DQN": {"agent": "DQN"},
    "R2D2": {"agent": "R2D2"},
    "A3C": {"agent": "A3C", "rollout_length": 32, "trajectory_length": 32, "model_type": "GRU"},
    "PPO": {"agent": "PPO", "rollout_length": 32, "model_type": "LSTM"},
    "SAC": {"agent": "SAC", "env": f"{COUNTED}Box"},
    "TD3": {"agent": "TD3", "env": f"{COUNTED}Box"},
    "ModelBased": {"agent": "ModelBased", "env": f"{COUNTED}Box", "eval_share": 0.15},
    "random": {"agent": "random"},
}


def assert_counted(run_dir, ledger, budget=None):
    summary = summary_of(run_dir)
    assert summary["simulator_steps"] == counted(ledger) == spent_file.read(run_dir)[0]
    if budget is not None:
        assert 0.95 * budget <= summary["simulator_steps"] <= budget
        assert summary["eval_steps"] <= 0.15 * budget and summary["stop_reason"] == "step_budget"
    return summary


@pytest.mark.parametrize(
    "agent",
    [  # one agent for each source of data gives its cut rollouts to the real learner
        pytest.param(
            x, marks=pytest.mark.slow if x in ("R2D2", "A3C", "PPO") else pytest.mark.stand_in
        )
        for x in AGENTS
    ],
)
def test_the_env_agrees_with_the_count_across_restarts_a_stop_and_a_resume(train, tmp_path, agent):
    def stop(event):
        if event.env_steps > 250:
            signal.raise_signal(signal.SIGTERM)

    env = {"env_kwargs": {"ledger": str(tmp_path), "fails": 0.03}, "env_restarts": 99}
    run_dir = train(**RUN | AGENTS[agent], **env, step_budget=901, callbacks=stop).run_dir
    assert assert_counted(run_dir, tmp_path)["stop_reason"] == "signal"
    exarl_lite.resume(run_dir)
    summary = assert_counted(run_dir, tmp_path, 901)
    assert summary["eval_return"] is not None and summary["env_restarts"] > 5


@settings(max_examples=8)
@given(
    budget=st.integers(200, 1500),
    envs=st.integers(1, 8),
    longest=st.integers(2, 60),
    extra=st.sampled_from(
        [
            {},
            {"eval_actions": "auto"},
            {"baseline": lambda _: 0},
            {"env_restarts": 999, "crash_penalty": -1},
        ]
    ),
)
@pytest.mark.slow
@pytest.mark.stand_in
def test_any_budget_is_used_up_and_never_passed(tmp_path_factory, budget, envs, longest, extra):
    folder = tmp_path_factory.mktemp("budget")
    kwargs = {"ledger": str(folder), "longest": longest, "fails": 0.02 * ("env_restarts" in extra)}
    given = RUN | extra | {"agent": "A3C", "envs_per_actor": envs, "step_budget": budget}
    result = exarl_lite.train(**given, env_kwargs=kwargs, output_dir=folder, quiet=True)
    assert_counted(result.run_dir, folder, budget)


@pytest.mark.slow
@pytest.mark.stand_in
def test_the_same_holds_on_five_ranks_and_sync_repeats_exactly(tmp_path):
    plan = {}
    layouts = [(agent, workflow, 1) for agent in AGENTS for workflow in ("sync", "async")]
    layouts += [("PPO", "sync", 2), ("PPO", "async", 2), ("DQN", "async", 2), ("PPO", "Sync", 1)]
    for number, (agent, workflow, learners) in enumerate(layouts):
        (ledger := tmp_path / f"ledger-{number}").mkdir()
        env = {"env_kwargs": {"ledger": str(ledger), "fails": 0.02}, "env_restarts": 99}
        ranks = {"workflow": workflow, "learner_procs": learners, "step_budget": 1501}
        learner = {"stand_in": learners == 1}  # real ones must agree on their uneven rounds
        plan[str(number)] = RUN | AGENTS[agent] | env | ranks | learner
        if (agent, workflow.lower(), learners) != ("PPO", "sync", 1):  # those two must repeat
            plan[str(number)]["signal_at"] = 400
            run_dir = tmp_path / f"{number}/EXP000/RUN000"
            plan[f"{number} resumed"] = {"resume": str(run_dir)} | learner
    (ledger := tmp_path / f"ledger-{len(layouts)}").mkdir()  # a stop rule, with actors still busy
    plan[str(len(layouts))] = RUN | {
        "env_kwargs": {"ledger": str(ledger), "pause": 0.001},
        "workflow": "async",
        "total_steps": 500,
        "learner_procs": 2,
    }
    runs = launch(tmp_path, 5, plan)
    for name in filter(str.isdigit, runs):
        assert_counted(runs[name], tmp_path / f"ledger-{name}", plan[name].get("step_budget"))
        events = [row["event"] for row in rows(runs[name] / "events.csv")]
        assert ("resumed" in events) == ("signal_at" in plan[name])
    first, again = (runs[str(layouts.index(("PPO", x, 1)))] for x in ("sync", "Sync"))
    assert episodes_without_times(first) == episodes_without_times(again)
    assert support.weights_of(first).tolist() == support.weights_of(again).tolist()
    assert summary_of(first)["eval_return"] == summary_of(again)["eval_return"]
    assert all(row["seconds"]["evaluating"] > 0 for row in summary_of(first)["ranks"][1:4])


@pytest.mark.parametrize(
    ("ranks", "number"),
    [
        (1, signal.SIGKILL),
        pytest.param(5, signal.SIGKILL, marks=pytest.mark.slow),
        pytest.param(5, signal.SIGUSR1, marks=pytest.mark.slow),
    ],
)
def test_steps_since_the_checkpoint_still_count_after_a_kill(tmp_path, ranks, number):
    given = {
        "agent": "random",
        "env": COUNTED,
        "workflow": "async",
        "step_budget": 3000,
        "envs_per_actor": 1,
    }
    options = flags(
        **given, env_kwargs={"ledger": str(tmp_path), "pause": 0.003}, output_dir=tmp_path
    )
    run_dir = tmp_path / "EXP000/RUN000"
    with support.started("-m", "driver", *options, ranks=ranks) as process:
        support.wait_until(lambda: counted(tmp_path) > 200, process)
        process.send_signal(number)
        process.communicate(timeout=60)
    time.sleep(0.2 * (ranks - 1))
    surplus = spent_file.read(run_dir)[0] - counted(tmp_path)
    assert 0 <= surplus <= 32 * max(1, ranks - 1) * (number == signal.SIGKILL)
    result = exarl_lite.resume(run_dir, env_kwargs={"ledger": str(tmp_path)}, quiet=True)
    assert result.simulator_steps == 3000
    assert 0 <= 3000 - counted(tmp_path) <= 30 * max(1, ranks - 1) * (number == signal.SIGKILL)


def test_the_last_short_round_is_learned_from(train, tmp_path):
    given = RUN | AGENTS["PPO"] | {"eval_episodes": 0, "env_kwargs": {"ledger": str(tmp_path)}}
    result = train(**given, step_budget=64 + 34)  # 2 x 5 sequences, of which two are padded
    assert (result.env_steps, result.updates) == (98, 2 * 8 + 2 * 5)


@pytest.mark.parametrize(("length", "episodes"), [(60, 2), (150, 1), (151, 0)])
@pytest.mark.stand_in
def test_the_final_score_is_paid_for_first(train, tmp_path, capsys, length, episodes):
    kwargs = {"ledger": str(tmp_path), "longest": length, "shortest": length}
    run_dir = train(**RUN | {"agent": "A3C"}, env_kwargs=kwargs, step_budget=1000).run_dir
    summary = assert_counted(run_dir, tmp_path, 1000)
    assert (summary["eval_episodes"], summary["eval_steps"]) == (episodes, episodes * length)
    assert (
        (summary["eval_return"] is None)
        == ("no whole episode fits" in capsys.readouterr().err)
        == (not episodes)
    )
    assert exarl_lite.resume(run_dir).eval_return == summary["eval_return"]
    assert counted(tmp_path) == summary["simulator_steps"] and not list(run_dir.glob("policy-*"))


@pytest.mark.stand_in
def test_greedy_episodes_far_longer_than_trainings_do_not_take_the_final_scores_steps(train):
    class Maze(toy_envs.Toy):
        def step(self, action):  # the way out is to change one's mind, which greedy play never does
            self.t, last, self.last = self.t + 1, getattr(self, "last", action), action
            return self.observe(), 0.0, self.t > 1 and last != action, self.t >= 100, {}

    given = RUN | {"agent": "A3C", "env": Maze, "eval_interval": 500, "eval_episodes": 3}
    summary = summary_of(train(**given, step_budget=4000).run_dir)
    assert summary["eval_episodes"] >= 2 and summary["simulator_steps"] >= 3800


@pytest.mark.stand_in
def test_an_env_that_never_ends_costs_at_most_ten_times_its_training(train, capsys):
    result = train(agent="A3C", xla=False, env=toy_envs.Ones, total_steps=2000)
    assert result.simulator_steps <= 10 * 2000 and result.eval_return == 512
    assert "first 512 steps" in capsys.readouterr().err
    assert support.score_run(result.run_dir, 1) == [512]


@pytest.mark.stand_in
def test_long_episodes_are_scored_whole_once_one_has_ended(train):
    given = BRIEF | {
        "agent": "A3C",
        "rollout_length": 64,
        "envs_per_actor": 1,
        "eval_interval": 256,
    }
    result = train(**given | {"total_steps": 1536}, env=toy_envs.Ones, env_kwargs={"length": 1200})
    returns = [float(row["return"]) for row in rows(result.run_dir / "evaluations.csv")]
    assert (returns[0], returns[-1], result.eval_return) == (320, 1200, 1200)


def test_progress_moves_inside_a_rollout_and_a_stop_keeps_it(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(display, "_SECONDS_PER_LINE", 0)

    class Slow(toy_envs.Toy):
        steps = 0

        def reward(self, action):
            self.steps += 1
            time.sleep(0.06)
            if self.steps == 25:
                signal.raise_signal(signal.SIGTERM)
            return 1.0

    given = BRIEF | {"envs_per_actor": 1, "update_block": 8, "total_steps": 1000}
    run_dir = exarl_lite.train(**given, env=Slow, output_dir=tmp_path).run_dir
    shown = [
        int(x.split()[1]) for x in capsys.readouterr().out.splitlines() if x.startswith("steps ")
    ]
    assert any(0 < steps < 25 for steps in shown) and summary_of(run_dir)["env_steps"] == 25
    replay = checkpoints.read_part(run_dir, checkpoints.read_manifest(run_dir), "replay-0")
    assert replay["reward"].sum() == 25


@pytest.mark.parametrize("given", [{"step_budget": 3}, {"crash_penalty": -1}, {"eval_share": 1}])
def test_a_budget_or_penalty_that_cannot_work_is_refused(train, given):
    with pytest.raises(UsageError, match=next(iter(given))):
        train(**given)


def test_an_actor_that_is_two_rollouts_behind_does_not_take_the_run_further_past_total_steps():
    counters, settings = Counters(), settings_of(total_steps=200, envs_per_actor=2)
    budget = Budget(settings, counters, 8, None, lambda *_: None)
    budget.grant(budget.actors_to_grant([0, 1], ahead=True), 0)
    while 0 in budget.awaited and counters.env_steps < 200:  # actor 1 reports only at the end
        budget.settle(0, 16, evaluating=False)
        counters.env_steps += 16
        if counters.env_steps < 200:
            budget.grant(budget.actors_to_grant([0, 1], ahead=True), 0)
    assert 200 <= counters.env_steps + 2 * 16 < 200 + 2 * 16
