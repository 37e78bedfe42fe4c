"""What a release stored opens, whole, in every later one. Never regenerate these files."""

import json
import shutil

import keras
import numpy as np
import pytest

import exarl_lite
from exarl_lite import Policy, UsageError, storage
from exarl_lite.agents.configure import configure
from exarl_lite.config.files import plain, read_config
from exarl_lite.run.output import curves
from tests.support import ROOT, contents, python, rows, summary_of

STORED = ROOT / "tests" / "stored"
RUNS = sorted(STORED.glob("format_*/*"))
QUICK = ("dqn", "random", "td3", "sac_lstm")  # one or more of each format


def test_every_format_version_has_runs():
    versions = range(1, storage.FORMAT_VERSION + 1)
    assert {run.parent.name for run in RUNS} == {f"format_{version}" for version in versions}


@pytest.mark.parametrize("run", RUNS, ids=lambda run: f"{run.parent.name}/{run.name}")
def test_a_stored_run_keeps_its_settings_and_its_decisions(run):
    stored = json.loads((run / "config.json").read_text())
    del stored["format_version"]
    settings = configure(run, {}).settings
    assert plain(dict(settings)).items() >= stored.items()
    assert settings.weight_decay == stored.get("weight_decay", 0)  # whatever the default is now

    if not (run / "policy").exists():
        assert stored["workflow"] == "random"
        return
    policy = Policy.load(run)
    for step in json.loads((run / "decisions.json").read_text()):
        decision = policy.decide(step.pop("observation"), step.pop("reward"))
        for field, expected in step.items():
            np.testing.assert_allclose(getattr(decision, field), expected, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize(
    "run",
    [
        pytest.param(run, marks=[] if run.name in QUICK else pytest.mark.slow)
        for run in RUNS
        if (run / "checkpoint").exists()
    ],
    ids=lambda run: run.name,
)
def test_a_stored_run_resumes_whole_and_goes_on(tmp_path, run):
    run_dir, backend = shutil.copytree(run, tmp_path / "run"), keras.backend.backend()
    exarl_lite.resume(run_dir, backend=backend)  # it has reached its total_steps
    before, after = contents(run), contents(run_dir)
    for name, array in before.items():
        if name.endswith(("/state", "/state_row")):  # stored anew in the order of their steps
            array = array[before["replay-0/state_row"].argsort()]
        np.testing.assert_array_equal(after[name], array, err_msg=name)

    result, summary = exarl_lite.resume(run_dir, total_steps=128), summary_of(run)
    assert result.env_steps == 128
    assert result.updates > summary["updates"] or run.name == "random"
    for log in ("episodes.csv", "metrics.csv"):
        old, new = rows(run / log), rows(run_dir / log)
        assert len(new) > len(old)
        assert all(now.items() >= then.items() for then, now in zip(old, new, strict=False))


def test_a_run_that_a_release_left_killed_is_recovered(tmp_path):
    """Its checkpoint has 20 steps of an unfilled round. It was killed in step 50."""
    run_dir = shutil.copytree(STORED / "killed_3", tmp_path / "run")
    given = {"env_kwargs": {"ledger": str(tmp_path)}, "backend": keras.backend.backend()}
    result = exarl_lite.resume(run_dir, total_steps=1, **given)
    assert 44 <= result.env_steps < 50 <= result.simulator_steps <= 58
    stored = contents(run_dir).items()
    assert sum(x.size for name, x in stored if name.endswith(".reward")) == result.env_steps


def test_a_setting_that_a_run_is_older_than_brings_no_notice():
    assert "weights_interval" not in " ".join(configure(STORED / "format_1/dqn", {}).notices)


def test_the_stored_default_of_imitation_steps_brings_no_notice(tmp_path):
    stored = {"format_version": 2, "seed": 0, "agent": "PPO", "imitation_steps": 5000}
    (tmp_path / "config.json").write_text(json.dumps(stored))
    assert "imitation_steps" not in " ".join(configure(tmp_path / "config.json", {}).notices)


def test_format_1_gets_a_step_count_and_extremes_from_what_it_stored(tmp_path):
    run_dir = shutil.copytree(STORED / "format_1/a3c", tmp_path / "run")
    before = contents(run_dir)
    result = exarl_lite.resume(run_dir, eval_episodes=0, backend=keras.backend.backend())
    assert result.simulator_steps == result.env_steps == 64
    assert "simulator_steps" in [row["event"] for row in rows(run_dir / "events.csv")]
    mean, variance = (before[f"learner/observation_0_{x}"] for x in ("mean", "variance"))
    negated_low, high = contents(run_dir)["learner/observation_0_extremes"][-1]
    np.testing.assert_allclose([-negated_low, high], mean + np.outer([-3, 3], variance**0.5))


@pytest.mark.parametrize(
    "given", [{"action_repeat": 2}, {"teacher": "examples/controllers.py:lean"}]
)
def test_resume_refuses_to_change_a_fixed_setting_that_the_run_is_older_than(tmp_path, given):
    run_dir = shutil.copytree(STORED / "format_1/dqn", tmp_path / "run")
    with pytest.raises(UsageError, match=f"{next(iter(given))} is .* resume cannot change it"):
        exarl_lite.resume(run_dir, **given)


def test_an_old_run_shares_a_curve_with_a_new_one_of_the_same_settings():
    old = read_config(STORED / "format_1/dqn/config.json")
    new = plain(dict(configure(STORED / "format_1/dqn", {}).settings))
    names = curves.labels([old, new, new | {"action_repeat": 2}])
    assert names[0] == names[1] == names[2].replace("action_repeat 2", "action_repeat 1")
    assert names[0] != names[2]


@pytest.mark.slow
@pytest.mark.parametrize("release", [1, 2])
def test_a_program_written_against_a_release_runs(tmp_path, release):
    done = python(STORED / f"program_{release}.py", cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    assert done.stdout.endswith("All of it works.\n")
