"""ModelBased without an env, as a user runs it, and the runs that go on from there."""

import shutil

import numpy as np
import pytest

import exarl_lite
from driver.main import main
from exarl_lite import Policy, Surrogate, UsageError
from exarl_lite.agents.offline import phases
from exarl_lite.policy import policy_files
from exarl_lite.run.offline import estimate
from exarl_lite.tools.evaluate import evaluate
from tests.agents.offline import logged
from tests.agents.offline.logged import COLUMNS, LENGTH, Heater, sluggish, write_log
from tests.support import contents, play, summary_of

pytestmark = pytest.mark.slow
ENV = "tests.agents.offline.logged:Heater"
TINY = {
    "model_dense": [4],
    "imagined_steps": 2,
    "update_block": 2,
    "critic_warm_up": 0,
    "xla": False,
}
TINY |= {"updates_per_step": 0.125, "memory_length": 2, "head_dense": [16]}


class Sluggish:
    def reset(self):
        pass

    def act(self, observation, *_):
        return sluggish(observation)


def real_return(policy):
    return np.mean([play(policy, Heater(), seed)[1] for seed in range(100)])


@pytest.fixture(scope="module")
def run_dir(tmp_path_factory):
    """The wall's limit keeps the heater under 58%, where the best policy would go to 90."""
    folder, limits = tmp_path_factory.mktemp("run"), {"TI9": {"max": 208}}
    given = write_log(folder / "log.csv")
    steps = Heater.steps
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(phases, "_STEPS", (1000, 1000))
        result = exarl_lite.train(**given, limits=limits, output_dir=folder, quiet=True)
    assert Heater.steps == steps and result.simulator_steps == 0 and result.stop_reason == "logs"
    return result.run_dir


def test_the_policy_beats_the_logged_controller_by_about_the_estimate(run_dir):
    summary, real = summary_of(run_dir), real_return(Policy.load(run_dir))
    assert summary["eval_return"] is None and not summary["policy_imitates"]
    assert real > 0.6 * real_return(Sluggish())
    spread = summary["estimated_return_spread"]
    assert abs(real - summary["estimated_return"]) < spread < -summary["log_return"] / 2
    assert summary["estimated_gain"] > summary["estimated_gain_spread"]
    assert (run_dir / "Plots" / "Estimate_plot.png").exists()


def test_no_gain_is_claimed_where_the_members_disagree(run_dir, tmp_path, capsys, monkeypatch):
    """They disagree about as much on the policy's steps as on the log's, so the limit is cut."""
    monkeypatch.setattr(phases, "_STEPS", (1000, 1000))
    monkeypatch.setattr(estimate, "_MOST_DISAGREEMENT", 0.3)
    shutil.copytree(run_dir.parents[1], tmp_path / "copy")
    summary = summary_of(exarl_lite.resume(tmp_path / "copy/EXP000/RUN000", xla=False).run_dir)
    assert summary["policy_imitates"] and summary["no_gain_reason"] == "members_disagree"
    assert summary["estimated_gain"] is None
    assert "members disagree" in capsys.readouterr().err


def test_the_logs_own_return_is_that_of_its_episodes(run_dir):
    rewards = np.loadtxt(run_dir.parents[1] / "log.csv", delimiter=",", skiprows=1)[:, 3]
    expected = rewards.reshape(-1, LENGTH)[:, :-1].sum(axis=1).mean()  # no row follows the last
    assert summary_of(run_dir)["log_return"] == pytest.approx(expected)


def test_a_limit_on_a_column_of_the_log_is_kept(run_dir):
    actions = np.concatenate([play(Policy.load(run_dir), Heater(), x)[0] for x in range(100)])
    assert np.mean(actions > 58) <= 0.01 and actions.min() < 40
    assert summary_of(run_dir)["estimated_violations"]["TI9"] <= 0.01


def test_the_policy_knows_the_logged_range_and_the_columns_names(run_dir, tmp_path):
    policy = Policy.load(run_dir)
    for reading, is_unfamiliar in ((61, False), (75, True)):
        policy.reset()
        policy.act([reading])
        assert policy.unfamiliar == is_unfamiliar
    assert main(["export", str(run_dir), "--format", "c", "--output", str(tmp_path / "c")]) == 0
    header = (tmp_path / "c" / "policy.h").read_text()
    assert "TI1" in header and "HV1" in header


def test_it_is_scored_only_on_an_env_that_is_named_and_its_model_serves_as_one(run_dir):
    with pytest.raises(UsageError, match="Name one with --env"):
        evaluate(run_dir, 1, {})
    assert evaluate(run_dir, 2, {"env": ENV}).episodes[0].length == LENGTH
    assert len(play(Sluggish(), Surrogate(run_dir), 0)[0]) == LENGTH - 1


def test_with_an_env_it_goes_on_from_its_policy_and_does_not_imitate_again(run_dir, tmp_path):
    shutil.copytree(run_dir.parents[1], tmp_path / "copy")
    copy, before = tmp_path / "copy" / "EXP000" / "RUN000", contents(run_dir)
    with pytest.raises(UsageError, match=r"\(1,\) in \[\[0.0, 100.0\]\], but now has .*\(3,\)"):
        exarl_lite.resume(copy, env="Pendulum-v1", total_steps=50)
    result = exarl_lite.resume(copy, env=ENV, total_steps=50, eval_episodes=5, xla=False)
    after, summary = contents(copy), summary_of(copy)
    assert after["learner/imitation.updates"] == before["learner/imitation.updates"]
    assert len(after["replay-0/reward"]) > len(before["replay-0/reward"]) + 50
    assert result.eval_return is not None and result.estimated_return is None
    assert "estimated_return" not in summary
    assert real_return(Policy.load(copy)) > 0.6 * real_return(Sluggish())


def test_without_a_dither_it_copies_the_controller_until_a_log_with_one_is_added(
    train, tmp_path, capsys, monkeypatch
):
    monkeypatch.setattr(phases, "_STEPS", (512, 512))
    given = write_log(tmp_path / "usual.csv", dither=0) | TINY
    given |= {"log_columns": COLUMNS | {"reward": None}, "reward_function": logged.reward}
    run_dir = train(**given, quiet=False).run_dir
    summary, printed = summary_of(run_dir), capsys.readouterr().out
    assert summary["policy_imitates"] and summary["no_gain_reason"] == "no_excitation"
    assert summary["estimated_return"] == summary["log_return"]
    assert "add a dither to HV1" in printed and "No gain is claimed" in printed
    assert "Use it" not in printed
    assert real_return(Policy.load(run_dir)) == pytest.approx(real_return(Sluggish()), rel=0.2)

    copied = play(Policy.load(run_dir), Heater(), 0)[1]
    write_log(tmp_path / "test.csv", seed=1, steps=600)
    exarl_lite.resume(run_dir, demonstrations=[tmp_path / "usual.csv", tmp_path / "test.csv"])
    summary, following = summary_of(run_dir), contents(run_dir)["replay-0/following"]
    assert summary["log_steps"] == 45 * (LENGTH - 1)
    assert summary["no_gain_reason"] == "poor_model"  # which has had a few dozen updates
    assert np.count_nonzero(following != np.arange(len(following))) == summary["log_steps"]
    assert play(Policy.load(run_dir / "policy-1"), Heater(), 0)[1] == copied

    copy = policy_files.load_policy(run_dir / "policy")[1].weights
    exarl_lite.resume(run_dir, env=ENV, step_budget=1, eval_episodes=0)
    stored = contents(run_dir)
    assert (
        np.array_equal(stored["learner/weights"], copy) and not stored["learner/imitation.outgrown"]
    )
