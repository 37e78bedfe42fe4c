"""Limits are measured on every simulator step, learned from, put first, and reported."""

import json

import numpy as np
import pytest

import exarl_lite
from exarl_lite import UsageError
from exarl_lite.config.sections import Bound
from exarl_lite.envs.batched import Episode
from exarl_lite.learning.replicas import ALONE
from exarl_lite.learning.statistics.limits import LimitPenalty
from exarl_lite.run.output.scores import figures, loses_to_baseline
from exarl_lite.tools.evaluate import Files, evaluate
from exarl_lite.tools.plot import draw
from exarl_lite.tools.robustness.cases import Case
from exarl_lite.tools.robustness.report import Outcome, worst_first
from exarl_lite.tools.tune.scores import Score, mean_of, on_same_episodes, score_of
from exarl_lite.workflows.coordination import candidates
from tests.control.plants import NAME, QUICK, Heater, Team, feedforward, full_power, heaters
from tests.support import Rig, launch, rows, summary_of

HOT = {"temperature": {"max": 309}}  # at full power: 305, 307.5, 308.75, 309.4 and on


def scores(tmp_path, controller="full_power", env=Heater, episodes=1, **given):
    path = tmp_path / "scores.json"
    evaluate(None, episodes, {"env": env, **given}, Files(output=path), f"{NAME}:{controller}")
    return json.loads(path.read_text())


@pytest.mark.parametrize(
    ("limits", "shares"),
    [
        (HOT, [5 / 8]),
        ({"observation.0": {"min": 306, "max": 309}}, [6 / 8]),
        ({"observation": {"min": 200, "max": 308}, "wall": {"max": 319.5}}, [6 / 8, 4 / 8]),
        ({"t": {"max": 8, "min": 1}}, [0]),  # on a bound is within it
    ],
)
def test_the_share_of_steps_that_break_each_limit(tmp_path, limits, shares):
    assert scores(tmp_path, limits=limits)["violations"] == dict(zip(limits, shares, strict=True))


def test_a_peak_within_a_held_action_counts(tmp_path):
    limits = {"t": {"min": 1.5}, "wall": {"min": 318}}
    assert scores(tmp_path, limits=limits, action_repeat=4)["violations"] == {"t": 0.5, "wall": 0.5}


def test_each_copy_and_agent_is_judged_by_its_own_numbers(tmp_path):
    limits = {"wall": {"max": 319}, "temperature": {"max": 311}}
    assert scores(tmp_path, env=heaters, episodes=2, limits=limits)["violations"] == {
        "wall": 7 / 13,
        "temperature": 0,
    }
    # The second agent's temperatures are 307, 310.5, 312.25 and on.
    assert scores(tmp_path, env=Team, limits=limits)["violations"] == {
        "wall": 12 / 16,
        "temperature": 6 / 16,
    }


def test_the_change_of_action_and_the_offset(tmp_path):
    assert scores(tmp_path, "Switching")["action_change"] == pytest.approx(16 / 20)
    given = {"env_kwargs": {"load": 0.5, "steps": 40}, "set_points": {"temperature": "wanted"}}
    found = scores(tmp_path, "feedforward", episodes=3, **given)
    assert found["offset"] == pytest.approx({"temperature": 0.5}, abs=1e-3)
    assert found["action_change"] == 0  # from one episode to the next is no change


@pytest.mark.stand_in
@pytest.mark.parametrize(("name", "steps"), [("walls", 1), ("pressure", 8), ("observation.5", 0)])
def test_a_name_that_the_env_does_not_report_is_refused_early(train, name, steps):
    envs = []
    with pytest.raises(UsageError, match=f"limits names '{name}'.* has temperature, wanted"):
        train(
            **QUICK | {"envs_per_actor": 1},
            env_kwargs={"log": envs.append},
            limits={name: {"max": 1}},
        )
    assert sum(len(x.actions) for x in envs) == steps


@pytest.mark.parametrize(
    "limits",
    [{"t": 5}, {"t": {}}, {"t": {"most": 1}}, {"t": {"min": 2, "max": 1}}, {"t": {"max": "hot"}}],
)
def test_a_limit_in_another_form_is_refused(train, limits):
    with pytest.raises(UsageError, match="limits"):
        train(**QUICK, limits=limits)


class Spilling(Heater):
    """Only the first instance ever reports a spill."""

    instances = 0

    def __init__(self):
        super().__init__()
        self.spills, Spilling.instances = not Spilling.instances, Spilling.instances + 1

    def step(self, action):
        *rest, info = super().step(action)
        return *rest, info | ({"spill": np.inf} if self.spills and self.t == 3 else {})


@pytest.mark.stand_in
def test_a_number_may_be_infinite_and_need_not_appear_in_every_episode(train):
    Spilling.instances = 0
    run = train(**QUICK | {"env": f"{__name__}:Spilling"}, limits={"spill": {"max": 0}}).run_dir
    assert {x["violations/spill"] for x in rows(run / "episodes.csv")} == {"0.125", "0.0"}
    assert exarl_lite.resume(run, total_steps=128).env_steps == 128
    assert evaluate(run, 1, {}).failure is None


def test_the_penalty_follows_the_size_of_the_rewards_even_if_they_are_not_normalised():
    rollout, penalties = rollout_with(Rig(**QUICK), [-1, 1]), []
    for factor in (1, 1e5):
        rig = Rig(**QUICK, limits=HOT, normalize_rewards=False)
        rig.record_updates()
        rig.learner.add(0, rollout._replace(reward=factor * rollout.reward))
        rig.learner.learn()
        penalties.append(rig.buffer.penalty(rollout.extras).max())
    assert penalties[1] == pytest.approx(1e5 * penalties[0], rel=1e-3)


def test_a_policy_that_keeps_the_limits_beats_any_that_does_not():
    def played(total, broken):
        return [Episode(total, 100, measures={"violations/T": [broken, 100]})] * 3

    def wins(one, other):
        return candidates.is_as_good(one, other, 0.01) and candidates.is_clearly_better(
            one, other, 0.01
        )

    assert wins(played(-9, 1), played(0, 2)) and wins(played(-9, 2), played(0, 3))
    assert wins(played(0, 1), played(-1, 0))  # both keep it, so the return decides
    assert not candidates.reaches(played(0, 2), -1, 0.01) and candidates.reaches(
        played(0, 1), -1, 0.01
    )
    assert mean_of([Score(-9, 0)]).sort_key > mean_of([Score(0, 0, (), 0.1)]).sort_key


def episodes_of(total, length, broken, *, terminated, count=4):
    measures = {"violations/T": [broken * length, length]}
    return [Episode(total, length, terminated, measures=measures)] * count


STALLS = episodes_of(-90, 8, 0, terminated=True)
HOLDS = episodes_of(-9, 100, 0, terminated=False)
NEARLY_HOLDS = episodes_of(-5, 100, 0.02, terminated=False)
FINISHES = episodes_of(5, 8, 0, terminated=True)  # an end that is a goal
CUTS_A_CORNER = episodes_of(9, 6, 0.5, terminated=True)


def test_the_episodes_of_an_older_search_do_not_say_how_they_ended():
    old, new = Score(-90, 0, [[-90, False]]), score_of([(-5, False, False)], 0.01)
    (old,), (new,) = on_same_episodes([[old], [new]])
    assert old.sort_key > new.sort_key


@pytest.mark.parametrize(
    ("better", "worse"),
    [
        (NEARLY_HOLDS, STALLS),
        (NEARLY_HOLDS, STALLS[:1] + HOLDS[1:]),
        (STALLS[:1] + HOLDS[1:], episodes_of(-5, 100, 0.5, terminated=False)),
        (HOLDS, NEARLY_HOLDS),
        (FINISHES, NEARLY_HOLDS),
        (FINISHES, CUTS_A_CORNER),
        (FINISHES, NEARLY_HOLDS[:1] + CUTS_A_CORNER[1:]),
        (STALLS[:1] + episodes_of(99, 100, 0, terminated=False)[1:], HOLDS),  # both keep it
    ],
)
def test_shutting_down_is_no_way_to_keep_a_limit(better, worse):
    assert not candidates.is_as_good(worse, better, 0.01)
    assert not candidates.is_clearly_better(worse, better, 0.01)
    runs = [
        score_of(
            [(x.episode_return, False, x.terminated) for x in side],
            candidates.beyond_limits(candidates.violations_of(side), 0.01),
        )
        for side in (better, worse)
    ]
    (one,), (other,) = on_same_episodes([[run] for run in runs])
    assert one.sort_key > other.sort_key
    for own, others in ((better, worse), (worse, better)):
        summary = figures(candidates.FinalEpisodes(own, others)) | {"limit_share": 0.01}
        assert loses_to_baseline(summary) == (own is worse)
    cases = [Outcome(Case("gain", n), x, [], None) for n, x in enumerate((better, worse))]
    assert worst_first(cases, 0.01)[0].policy is worse


def rollout_with(rig, excess):
    rollout = rig.collect()
    return rollout._replace(
        extras={"limit_excess/0": np.resize(np.float32(excess), rollout.reward.shape)}
    )


def test_the_weight_rises_while_a_limit_is_broken_too_often_and_else_falls():
    rig, weights = Rig(**QUICK), []
    for excess in ([-1, 1], [-1, -2], [-1, np.nan]):
        penalty, rollout = (
            LimitPenalty([Bound("T", 1, 0)], 0.01, 0.99, ALONE),
            rollout_with(rig, excess),
        )
        for _ in range(20):
            penalty.update([rollout])
        weights.append((penalty.metrics()["limit_weight/T"], penalty.violations()["T"]))
    assert weights[0][0] > 3 > weights[1][0] and weights[0][1] == 0.5 and weights[1] == weights[2]


def penalty_after_episodes(step_reward, last_reward, lengths=(3, 5)):
    """Each is terminated, and breaks the limit in half of its steps."""
    rollout = rollout_with(Rig(**QUICK), [-1, 1])
    steps = np.concatenate([np.arange(x) for x in lengths])
    ends, steps = (np.resize(x, rollout.reward.shape) for x in (np.roll(steps, -1) == 0, steps))
    reward = np.where(ends, last_reward, step_reward).astype(np.float32)
    penalty = LimitPenalty([Bound("T", 1, 0)], 0.01, 0.99, ALONE)
    for _ in range(5000 // reward.size):
        penalty.update([rollout._replace(reward=reward, terminated=ends, episode_step=steps)])
    return penalty.of(rollout.extras).mean(), penalty.metrics()["limit_weight/T"]


@pytest.mark.parametrize(("step", "last"), [(-0.3, -100), (1, 1), (0, -100)])
def test_the_weight_does_not_rise_while_a_shutdown_would_spare_the_penalties(step, last):
    penalty, weight = penalty_after_episodes(step, last)
    assert weight == 3 and penalty < 4  # the cost of the shutdown has not set the unit either


@pytest.mark.parametrize("given", [(-1, -1), (0, 1), (-0.3, 100), (0, -100, (4, 4))])
def test_the_weight_rises_if_the_episodes_end_at_a_goal_or_at_a_set_time(given):
    assert penalty_after_episodes(*given)[1] > 100


def test_a_checkpoint_from_before_shutdowns_were_counted_opens():
    penalty = LimitPenalty([Bound("T", 1, 0)], 0.01, 0.99, ALONE)
    stored = penalty.get_state() | {"limit_weights": np.array([7.0])}
    del stored["limit_shutdowns"]
    penalty.set_state(stored)
    assert penalty.metrics() == {"limit_weight/T": 7}


@pytest.mark.parametrize(
    "agent",
    [
        {"agent": "SAC", "return_steps": 1},
        {"agent": "PPO"},
        {"agent": "PPO", "model_type": "Memory"},
    ],
)
def test_the_steps_that_break_a_limit_are_learned_from_with_a_penalty(agent):
    rig = Rig(**QUICK | agent, limits={"t": {"max": 6}})
    rollout, source = rig.collect(), rig.source
    assert rollout.extras["limit_excess/0"][0, :8].tolist() == list(range(-5, 3))
    rig.record_updates()
    rig.learner.add(0, rollout)
    if agent["agent"] == "SAC":
        rig.learner.learn()
        batch, _ = rig.buffer.sample(1, 64)
        reading, wanted = np.moveaxis(batch.steps.observation[0][0, :, 1], -1, 0)
        penalty, excess = (
            -((reading - wanted) ** 2) - batch.reward[0, :, 0],
            batch.extras["limit_excess/0"][0, :, 0],
        )
    else:
        rig.learner.shared.limits.update([rollout])
        penalty, excess = (
            rollout.reward - source.penalised(rollout).reward,
            rollout.extras["limit_excess/0"],
        )
    assert (
        abs(penalty[excess <= 0]).max() < 0.01
        and penalty[excess == 2].min() > penalty[excess == 1].max() > 3
    )


@pytest.mark.draws
def test_a_run_reports_a_limit_that_cannot_be_kept_and_goes_on_counting(train, capsys):
    limits = {"t": {"max": 6}, "temperature": {"max": 311}}
    run = train(**QUICK, limits=limits, baseline=feedforward, quiet=False).run_dir
    summary, said, shares = summary_of(run), capsys.readouterr().out, {"t": 0.25, "temperature": 0}
    assert (
        summary["violations"]
        == summary["eval_violations"]
        == summary["baseline_violations"]
        == shares
    )
    assert "limit on t in 25.00% of its steps (the baseline: 25.00%). It is not kept" in said
    assert "No policy was found that keeps the limit on t." in said and "Use it" not in said
    assert "simulator as it is" in said and "robustness" in said
    assert {
        x["violations/t"] for log in ("episodes", "evaluations") for x in rows(run / f"{log}.csv")
    } == {"0.25"}
    picture = draw([run], run / "curve.svg")[0].read_text()
    assert "steps that break the limit on t" in picture
    assert "<!-- evaluation, with" in picture and "<!-- evaluation -->" not in picture
    exarl_lite.resume(run, total_steps=320, quiet=True)
    assert summary_of(run)["violations"] == shares
    assert float(rows(run / "metrics.csv")[-1]["limit_weight/t"]) > 3


@pytest.mark.stand_in
def test_a_baseline_with_a_better_return_loses_if_it_breaks_a_limit(train, capsys):
    given = {"env_kwargs": {"load": -10}, "limits": {"temperature": {"max": 299}}}
    summary = summary_of(train(**QUICK, **given, baseline=full_power, quiet=False).run_dir)
    said = capsys.readouterr().out
    assert summary["baseline_difference"] < 0 and "Keep the baseline" not in said
    assert "but the baseline breaks the limits more often" in said and "Use it" in said


@pytest.mark.stand_in
def test_a_policy_that_keeps_a_limit_by_stalling_loses_to_that_baseline(train, capsys):
    given = {"env_kwargs": {"load": -10}, "limits": {"temperature": {"max": 299}}}
    given |= {"env": f"{NAME}:Stalling", "baseline": full_power}
    summary = summary_of(train(**QUICK | given, quiet=False).run_dir)
    said = capsys.readouterr().out
    assert (summary["eval_shutdowns"], summary["baseline_shutdowns"]) == (1, 0)
    assert summary["eval_violations"] == {"temperature": 0}
    assert "and 100% of them are terminated" in said and "breaks the limits more" not in said
    assert "Keep the baseline" in said and "Use it" not in said


@pytest.mark.slow
def test_several_learners_and_actors_keep_everything_together(tmp_path):
    given = QUICK | {"limits": {"t": {"max": 6}}, "action_rate_limit": 1, "learner_procs": 2}
    given |= {"set_points": {"temperature": "wanted"}, "teacher": f"{NAME}:feedforward"}
    given |= {"residual": 0.2, "env_ranges": {"gain": [0.5, 1]}, "total_steps": 256}
    run = launch(tmp_path, 4, {"all": given})["all"]
    assert summary_of(run)["violations"] == {"t": 0.25}
    assert "drift" not in (run / "events.csv").read_text()
