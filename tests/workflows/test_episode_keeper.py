"""An agent that learns a model also learns from the episodes of evaluation."""

import numpy as np
import pytest

import exarl_lite
from exarl_lite.workflows.journal import writing
from exarl_lite.workflows.messages import Assignment, Evaluate
from tests import toy_envs
from tests.budget_envs import counted
from tests.run.test_recovery import Numbered, killed_at, new_run
from tests.support import BRIEF, Rig, contents, rows, summary_of

AGENT = BRIEF | {"agent": "ModelBased"}


class Counter(toy_envs.Counter):
    action_space = Numbered.action_space


def kept(rig, seeds, piece, is_learned=True):
    assignment = Assignment("greedy", rig.learner.snapshot(), seeds, 20, False, 0.0, is_learned)
    episodes, rollouts = {}, []
    while len(episodes) < len(seeds):
        report, assignment = rig.actors[0].handle(Evaluate(assignment, piece)), None
        episodes.update(report.episodes)
        rollouts += report.experience.rollouts if report.experience else ()
    return list(episodes.values()), rollouts


def test_episodes_of_unlike_lengths_that_run_side_by_side_are_kept_whole():
    rig = Rig(**AGENT | {"envs_per_actor": 3}, env=Counter)
    episodes, rollouts = kept(rig, tuple(range(7)), 10)
    assert not any(x.env_steps for x in rollouts)
    steps, rewards, finals, terminated = (
        np.concatenate([get(x) for x in rollouts])
        for get in (
            lambda x: x.steps.observation[0][0, :-1, 1],
            lambda x: x.reward[0],
            lambda x: x.final_steps.observation[0][:, 1],
            lambda x: x.terminated[x.ended],
        )
    )
    assert sorted(zip(finals, terminated, strict=True)) == sorted(x[1:3] for x in episodes)
    assert 0 < terminated.sum() < 7
    np.testing.assert_array_equal(steps, np.concatenate([np.arange(x) for x in finals]))
    np.testing.assert_array_equal(rewards, steps + 1)
    assert kept(rig, (0, 1), 10, is_learned=False)[1] == []


def test_they_earn_updates_only_once_steps_with_noise_are_being_learned_from():
    rig = Rig(
        **AGENT | {"updates_per_step": 1, "update_block": 1, "envs_per_actor": 1}, env=Counter
    )
    (rollout,), made = kept(rig, (0,), 100)[1], rig.record_updates()
    for steps, updates in ((0, 0), (AGENT["min_replay_size"], rollout.reward.size)):
        rig.feed(steps)
        rig.learner.learn()
        rig.learner.add(0, rollout)
        rig.learner.learn()
        assert len(made) == updates


@pytest.mark.stand_in
def test_a_small_budget_shows_progress_and_keeps_its_share_for_the_final_score(train, tmp_path):
    lengths = {"ledger": str(tmp_path), "shortest": 100, "longest": 100}
    env = {"env": "tests.budget_envs:CountedBox", "env_kwargs": lengths}
    run_dir = train(agent="ModelBased", **env, step_budget=1000, baseline=lambda _: 0.0).run_dir
    summary, shown = summary_of(run_dir), rows(run_dir / "evaluations.csv")
    assert counted(tmp_path) == summary["simulator_steps"] == 1000
    assert (summary["env_steps"], summary["learned_eval_steps"], summary["eval_steps"]) == (
        600,
        200,
        200,
    )
    assert len(shown) == 3 and summary["policy_env_steps"] == 600
    assert summary["baseline_return"] == 0 and not rows(run_dir / "events.csv")


@pytest.mark.stand_in
def test_no_progress_is_shown_while_a_teacher_still_has_a_part_in_the_actions(train, tmp_path):
    env = {"env": "tests.budget_envs:CountedBox", "env_kwargs": {"ledger": str(tmp_path)}}
    run_dir = train(agent="ModelBased", **env, step_budget=1000, teacher=lambda _: 0.0).run_dir
    assert 500 <= int(rows(run_dir / "evaluations.csv")[0]["env_steps"]) < 520


@pytest.mark.stand_in
def test_a_kill_loses_no_finished_episode_of_an_evaluation(tmp_path, monkeypatch):
    monkeypatch.setattr(writing, "SLOW_STEP", 0)
    Numbered.steps = 0
    given = AGENT | {"envs_per_actor": 1, "eval_interval": 32, "total_steps": 100}
    given["min_replay_size"] = 0  # so that there is a new policy to evaluate
    left = killed_at(32 + 2 * 5 + 3, tmp_path, new_run(tmp_path, **given))

    exarl_lite.resume(left, total_steps=32, eval_episodes=0)
    assert sorted(contents(left)["replay-0/reward"]) == list(range(1, 43))
    assert summary_of(left)["learned_eval_steps"] == 10
