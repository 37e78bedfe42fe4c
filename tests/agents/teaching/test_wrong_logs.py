"""Demonstrations that do not fit the env are refused, and corrected ones replace them."""

import numpy as np
import pytest
from gymnasium import spaces

import exarl_lite
from driver.main import main
from exarl_lite import UsageError, migration
from exarl_lite.agents.teaching import fingerprints
from exarl_lite.models import layout
from tests import toy_envs
from tests.agents.teaching.test_demonstrations import read
from tests.agents.teaching.test_teaching import mean_return
from tests.support import BRIEF, Rig, flags, summary_of

TARGETS = np.sin(np.arange(100.0))
ENDS = {"truncated": np.arange(100) % 10 == 9}


class Kelvin(toy_envs.Toy):
    """Ten steps, each paying 1 - |action - target|. It shows 350 + 10 * target."""

    observation_space = spaces.Box(300, 400, (1,))
    action_space = spaces.Box(-1, 1, (1,))
    length = 10

    def observe(self):
        self.target = self.np_random.uniform(-1, 1)
        return np.float32([350 + 10 * self.target])

    def reward(self, action):
        return 1 - abs(float(action[0]) - self.target)


class Unbounded(Kelvin):
    observation_space = spaces.Box(-np.inf, np.inf, (1,))


class Sloppy(Kelvin):
    observation_space = spaces.Box(0, 1, (1,))


class ColdStart(Unbounded):
    length = 10_000

    def observe(self):
        self.target = 0
        return np.float32([20 + self.t / 2])


def log(folder, offset=0.0, sign=1, rows=100, **arrays):
    columns = {"observation": 350 + 10 * TARGETS + offset, "action": sign * TARGETS}
    columns |= {"reward": np.ones(100), "episode": np.arange(100) // 10} | arrays
    np.savez(path := folder / "log.npz", **{name: x[:rows] for name, x in columns.items()})
    return path


def taught(path, **given):
    """Its updates are left out."""
    given = BRIEF | {"agent": "SAC", "env": Unbounded, "total_steps": 2000} | given
    rig = Rig(**given, demonstrations=path)
    rig.teaching.earn = rig.source.earn = lambda *_: None
    return rig, rig.learner


def go_on(rig, learner, steps):
    while learner.is_preparing or learner.shared.env_steps < steps:
        if not learner.is_preparing:
            learner.add(0, rig.collect())
        learner.learn()


def checkpoint(learner, lacking=()):
    state = {name: x for name, x in learner.get_state().items() if not name.endswith(lacking)}
    arrays = learner.get_replay().items()
    replay = {name: np.concatenate(x) if isinstance(x, list) else x for name, x in arrays}
    if lacking and "imitation.extras.advice" in replay:  # as format 2 stored it
        replay["imitation.observation_1"] = replay.pop("imitation.extras.advice")
    return state, replay


def resumed(stored, path, **given):
    rig, learner = taught(path, **given)
    state, replays = dict(stored[0]), [dict(stored[1])]
    migration.upgrade_teaching(state, replays, dict(rig.settings), fingerprints.of_replay)
    learner.set_state(state)
    learner.set_replay(replays)
    return rig, learner


@pytest.mark.parametrize(
    ("offset", "words"),
    [
        (-273.15, "step 0, observation is outside its Box, whose entry 0 goes from 300 to 400"),
        (np.where(np.arange(100) == 12, 70.5, 0), "episode 1, step 2, .* .row 12"),
        (np.where(np.arange(100) == 0, -51, 0), r"outside its Box.* \[299.\]"),
    ],
)
def test_a_log_outside_the_box_is_refused(tmp_path, offset, words):
    with pytest.raises(UsageError, match=words):
        read(log(tmp_path, offset), env=Kelvin)


def test_noise_may_pass_a_bound_and_so_may_what_the_env_gives_itself(tmp_path):
    assert read(log(tmp_path, 41.5), env=Kelvin).observation[0].max() > 401
    assert read(log(tmp_path), env=Sloppy)


def test_a_reading_that_happens_to_equal_a_mark_is_kept(tmp_path):
    assert read(log(tmp_path, observation=np.arange(900.0, 1000)), env=Unbounded)


def test_a_set_point_of_999_is_kept_and_a_wild_value_hides_no_mark(tmp_path):
    class Near999(Unbounded):
        def observe(self):
            return super().observe() * 0 + 1000

    assert read(log(tmp_path, observation=np.repeat([999.0, 1000], 50)), env=Near999)
    with pytest.raises(UsageError, match="step 1, observation is far from its other values"):
        read(log(tmp_path, observation=np.r_[1e10, -9999, 350 + TARGETS[2:]]), env=Unbounded)


def test_whole_episodes_far_from_the_envs_are_refused_before_a_step(tmp_path):
    with pytest.raises(UsageError, match=r"goes from 66.85 to 86.85, but at first the env gave 3"):
        read(log(tmp_path, -273.15, **ENDS), env=Unbounded)


def test_another_log_is_refused_after_a_few_episodes_and_by_check(tmp_path):
    rig, learner = taught(path := log(tmp_path, -273.15))
    with pytest.raises(UsageError, match="Convert the log to the env's units"):
        go_on(rig, learner, 1000)
    assert learner.shared.env_steps <= 64  # six episodes, in two rollouts
    words = flags(agent="SAC", env=f"{__name__}:Unbounded", output=tmp_path / "check.json")
    assert main(["check", *words, "--demonstrations", str(path), "--step_budget", "1000"]) == 2


def test_a_plant_may_start_far_from_where_its_log_was_taken(tmp_path):
    go_on(*taught(log(tmp_path), env=ColdStart, envs_per_actor=1), 800)


@pytest.mark.parametrize(
    ("given", "lacking"),
    [
        ({}, ()),
        pytest.param({"model_type": "GRU"}, (), marks=pytest.mark.slow),
        ({}, ("fingerprints", "began", "in_doubt")),
        ({"imitation_steps": 0, "teacher_steps": 8}, ("fingerprints", "began", "in_doubt")),
    ],
    ids=["steps", "sequences", "format 2", "format 2, after imitation"],
)
def test_a_corrected_log_replaces_the_wrong_one_and_the_envs_steps_stay(tmp_path, given, lacking):
    rig, learner = taught(log(tmp_path, -30), **given)
    go_on(rig, learner, 24)
    stored = checkpoint(learner, lacking)
    assert not resumed(stored, log(tmp_path, -30), **given)[1].is_preparing

    rig, learner = resumed(stored, log(tmp_path), **given)
    assert learner.is_preparing and rig.teaching.imitation_weight(learner.shared.env_steps) == 1
    go_on(rig, learner, 0)
    _, replay = checkpoint(learner)
    for prefix, steps in (("", 90 + learner.shared.env_steps), ("imitation.", 90)):
        following = replay[f"{prefix}following"]
        assert np.count_nonzero(following != np.arange(len(following))) == steps
        assert replay[f"{prefix}observation_0"].min() >= 340
    statistics = layout.views(
        rig.blueprint.spec.statistics_layout(), learner.shared.normalizer.flat
    )
    assert statistics["observation/mean"] == pytest.approx(350, abs=1)


def test_a_log_that_has_grown_is_taken_in_without_beginning_again(tmp_path):
    rig, learner = taught(log(tmp_path, rows=55))
    go_on(rig, learner, 24)
    _, learner = resumed(checkpoint(learner), log(tmp_path))
    following = checkpoint(learner)[1]["following"]
    assert not learner.is_preparing
    assert np.count_nonzero(following != np.arange(len(following))) == 90 + learner.shared.env_steps


@pytest.mark.slow
def test_a_run_that_resumes_with_a_corrected_log_ships_a_good_policy(train, tmp_path, monkeypatch):
    monkeypatch.setattr("exarl_lite.agents.teaching.phases._PREPARATION", (256, 256))
    given = {"agent": "PPO", "env": Kelvin, "dense": [32], "total_steps": 200}
    run_dir = train(**BRIEF | given, demonstrations=log(tmp_path, sign=-1)).run_dir
    assert summary_of(run_dir)["eval_return"] < 3  # the opposite of the target scores 0
    exarl_lite.resume(run_dir, demonstrations=log(tmp_path), total_steps=240)
    assert mean_return(run_dir, Kelvin()) > 9
