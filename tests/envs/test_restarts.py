import numpy as np
import pytest

from exarl_lite import UsageError
from tests import cluster_envs, toy_envs
from tests.cluster_envs import Fragile
from tests.support import BRIEF, Rig, rows, summary_of


@pytest.fixture(autouse=True)
def first_life(monkeypatch):
    monkeypatch.setattr(cluster_envs.Fragile, "built", 0)


@pytest.mark.parametrize("after", range(2, 12))  # at every place in an episode, and in a rollout
def test_no_stored_transition_spans_a_restart(after):
    """A Counter shows (episode, step), and pays step + 1."""
    given = {"env_kwargs": {"after": after}, "return_steps": 1, "normalize_rewards": False}
    rig = Rig(**BRIEF, **given, env=Fragile, env_restarts=99)
    rig.feed(6)
    batch, _ = rig.buffer.sample(1, 2000)
    before, then = batch.steps.observation[0][0].swapaxes(0, 1)
    assert np.array_equal(then, before + np.array([0, 1]))
    assert np.array_equal(batch.reward[0, :, 0], then[:, 1])
    assert len(np.unique(before, axis=0)) == 6 * 16  # every step that counted is there
    assert len(rig.restarts) == 2 * ((6 * 8 - 1) // (after - 1))


def test_a_rollout_cuts_the_broken_episode_off_and_bootstraps_from_its_last_good_step():
    kwargs = {"after": 3, "lives": 1}
    rig = Rig(
        **BRIEF, agent="PPO", model_type="LSTM", env=Fragile, env_kwargs=kwargs, env_restarts=1
    )
    rollout = rig.collect()
    assert rollout.episode_step[0].tolist() == [0, 1, 0, 1]
    assert rollout.truncated[0].tolist() == [False, True, False, False]
    assert rollout.final_steps.observation[0][0, 1] == 2 and rollout.final_value[0, 1] != 0
    rig.learner.add(0, rollout)
    rig.learner.learn()
    assert rig.learner.take_metrics()["behaviour_log_ratio"] < 1e-5


@pytest.mark.parametrize(("fault", "cause"), [("raise", "diverged"), ("nan", "NaN")])
@pytest.mark.stand_in
def test_a_failing_env_is_rebuilt_and_the_crash_is_logged(train, capsys, fault, cause):
    kwargs = {"after": 9, "lives": 5, "fault": fault}
    run_dir = train(**BRIEF, env=Fragile, env_kwargs=kwargs, env_restarts=3).run_dir
    events = rows(run_dir / "events.csv")
    assert [event["event"] for event in events] == ["env restart"] * 5
    assert all(cause in event["detail"] for event in events)
    assert capsys.readouterr().err.count("env restart") == 5
    episodes = rows(run_dir / "episodes.csv")
    assert sum(episode["crashed"] == "1" for episode in episodes) == 5
    for episode in episodes:
        length = int(episode["length"])
        assert 3 <= length <= 6 or episode["crashed"] == "1"
        assert float(episode["return"]) == length * (length + 1) / 2


@pytest.mark.stand_in
def test_an_env_that_fails_once_too_often_ends_the_run(train, tmp_path):
    with pytest.raises(OSError, match="diverged") as caught:
        train(**BRIEF, env=Fragile, env_kwargs={"after": 9}, env_restarts=2)
    assert "used up its env_restarts (2)" in caught.value.__notes__[-1]
    assert summary_of(tmp_path / "EXP000" / "RUN000")["stop_reason"] == "error"


def test_a_constructor_is_tried_again_but_wrong_input_is_not():
    attempts = []

    def licensed():
        attempts.append(1)
        return toy_envs.Faulty("constructor" if len(attempts) < 3 else None)

    assert len(Rig(**BRIEF, env=licensed, env_restarts=2).restarts) == 2
    with pytest.raises(UsageError, match="env_kwargs"):
        Rig(env=toy_envs.Ones, env_kwargs={"x": 1}, env_restarts=2)
