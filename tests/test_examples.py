"""Each example runs, in short form where learning it would take long."""

import shutil

import numpy as np
import pytest

from exarl_lite import Policy, UsageError
from tests import toy_envs
from tests.support import BRIEF, ROOT, Rig, contents, launch, python, rows, score_run, summary_of

EXAMPLES = ROOT / "examples"
SHORT = {
    "total_steps": 200,
    "min_replay_size": 100,
    "eval_episodes": 1,
    "n_steps": 20,
    "xla": False,
}


@pytest.mark.slow
def test_the_sensor_window_is_learned_by_config_and_used_from_a_copy(train, tmp_path):
    """Acting on the newest reading alone earns about 55 of 100, and at random about -13."""
    result = train(config=EXAMPLES / "sensor_window.json", target_return=65)
    assert result.stop_reason == "target_return"
    summary = Policy.load(result.run_dir).summary()
    layers = summary.split("Layers\n")[1].split("\n\n")[0].splitlines()[1:]
    assert [line.split()[1] for line in layers] == ["LSTM", "LSTM", "Dense", "Dense", "Dense"]
    assert "previous_action" in summary and "previous_reward" in summary

    shutil.copytree(result.run_dir / "policy", tmp_path / "deployed")
    done = python(EXAMPLES / "use_policy.py", tmp_path / "deployed")
    assert float(done.stdout.split()[1]) > 40, done.stderr


@pytest.mark.parametrize(
    "name",
    sorted(
        {path.name for path in EXAMPLES.glob("*.json") if "mujoco" not in path.name}
        - {"sensor_window.json", "heat_rod.json", "tune_space.json"}
    ),
)
@pytest.mark.slow
def test_a_config_trains(train, name):
    assert train(config=EXAMPLES / name, **SHORT).updates > 0


@pytest.mark.parametrize("name", ["mujoco.json", "mujoco_model.json"])
@pytest.mark.stand_in
def test_a_config_for_mujoco_is_accepted_on_an_env_that_needs_no_extra(train, name):
    assert train(config=EXAMPLES / name, env="Pendulum-v1", **SHORT).env_steps >= 200


@pytest.mark.slow
def test_a_core_from_the_users_file_learns_and_is_evaluated_from_its_run(train):
    core = f"{EXAMPLES}/custom_core.py:OneGateCell"
    stop = {"target_return": 1, "total_steps": 20_000, "eval_interval": 500, "eval_episodes": 20}
    result = train(agent="PPO", model_type=core, env="tests.toy_envs:Recall", **stop)
    assert "OneGateCell" in (result.run_dir / "model.txt").read_text()
    assert score_run(result.run_dir, 30) == [1] * 30


def test_an_agent_from_the_users_file_brings_its_defaults_and_its_loss():
    agent = f"{EXAMPLES}/custom_agent.py:cautious_dqn"
    ones = {
        "env": toy_envs.Ones,
        "env_kwargs": {"length": 1},
        "reward_size": 2,
        "layer_norm": False,
    }
    rig = Rig(**BRIEF, **ones, agent=agent)
    assert rig.settings.return_steps == 3
    rig.feed(2)
    rig.learner.learn()
    # The observation is zero, so Q starts at 0, and the scaled reward is 2.
    assert rig.learner.take_metrics()["loss"] == pytest.approx(0.4 * 2**2, rel=0.01)


@pytest.mark.parametrize(
    ("definition", "message"),
    [
        ("3", "must be an exarl_lite.Agent"),
        ("Agent(based_on='SAC')", "based_on 'SAC'"),
        ("Agent(based_on='PPO', defaults={'gama': 1})", "gama"),
        ("Agent(based_on='PPO', loss=lambda terms: terms.ratio[0, 0])", "a value per step"),
    ],
)
def test_a_wrong_agent_file_is_a_usage_error(train, tmp_path, definition, message):
    (tmp_path / "mine.py").write_text(f"from exarl_lite import Agent\nagent = {definition}")
    with pytest.raises(UsageError, match=message):
        train(**BRIEF, agent=f"{tmp_path}/mine.py:agent")


@pytest.mark.slow
def test_sac_with_an_auxiliary_loss_learns_to_predict_under_mpi_and_resumes(tmp_path):
    agent = EXAMPLES / "algorithms" / "predictive_sac.py"
    assert len(agent.read_text().splitlines()) < 120
    given = {"config": str(EXAMPLES / "reactor.json"), "agent": f"{agent}:sac", "model_type": "MLP"}
    given |= {"min_replay_size": 100, "eval_episodes": 0, "baseline": None, "xla": False}
    run_dir = tmp_path / "first" / "EXP000" / "RUN000"
    resumed = {"resume": str(run_dir), "total_steps": 1200}
    launch(tmp_path, 3, {"first": given | {"total_steps": 300}, "resumed": resumed})
    stored = contents(run_dir)["replay-0/extras.error_kelvin"]
    assert np.count_nonzero(stored > 0) == summary_of(run_dir)["env_steps"] >= 1200
    errors = [float(x["info_error"]) for x in rows(run_dir / "metrics.csv") if x["info_error"]]
    assert errors[-1] < errors[0] / 2
