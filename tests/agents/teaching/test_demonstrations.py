"""Starting from recorded episodes."""

import json
import signal

import gymnasium
import numpy as np
import pytest

import exarl_lite
from driver.main import main
from exarl_lite import UsageError
from exarl_lite.agents.teaching.demonstrations import read_demonstrations
from exarl_lite.agents.teaching.phases import Teaching
from exarl_lite.agents.teaching.recorded import as_trajectory
from exarl_lite.workflows.context import Context
from tests import budget_envs
from tests.agents.teaching.test_teaching import mean_return
from tests.support import (
    BRIEF,
    Rig,
    contents,
    flags,
    launch,
    make_actor,
    rows,
    settings_of,
    summary_of,
)

TANK = "tests.budget_envs:Tank"
LOG = {
    "observation": np.arange(7.0),
    "action": np.array([10, 15, 20, 15, 12.5, 15, 17.5]),
    "reward": -np.arange(1.0, 8),
    "episode": np.array([4, 4, 4, 9, 9, 9, 9]),
}


def changed(name, row, value):
    array = LOG[name].astype(float)
    array[row] = value
    return {name: array}


def written(folder, **arrays):
    np.savez(folder / "log.npz", **{k: x for k, x in (LOG | arrays).items() if x is not None})
    return folder / "log.npz"


def read(source, tell=lambda _: None, **given):
    settings = settings_of(
        **BRIEF | {"agent": "PPO", "env": TANK, "demonstrations": source} | given
    )
    hello = make_actor(settings, 0, 1, Context()).hello()
    return read_demonstrations(settings, hello.env, tell, hello.seen)


def transitions(recorded, *stretch):
    """(observation, action, reward, next observation, terminated, truncated), one a row."""
    rollout = as_trajectory(recorded, *stretch)
    seen = rollout.steps.observation[0][0, :, 0]
    following = seen[1:].copy()
    following[rollout.ended[0]] = rollout.final_steps.observation[0][:, 0]
    ends = rollout.terminated[0], rollout.truncated[0]
    return np.c_[seen[:-1], rollout.action[0], rollout.reward[0], following, *ends].tolist()


@pytest.fixture(scope="module")
def recording(tmp_path_factory):
    path = tmp_path_factory.mktemp("recording") / "tank.npz"
    controller = "tests.budget_envs:perfect"
    words = flags(controller=controller, env=TANK, record=path, episodes=100)
    assert main(["evaluate", *words]) == 0
    return path


def test_an_episodes_last_row_is_only_the_outcome_of_the_one_before(tmp_path):
    assert transitions(read(written(tmp_path))) == [
        [0, -1, -1, 1, 0, 0],
        [1, 0, -2, 2, 0, 1],
        [3, 0, -4, 4, 0, 0],
        [4, -0.5, -5, 5, 0, 0],
        [5, 0, -6, 6, 0, 1],
    ]


def test_it_is_a_step_too_where_it_terminated_or_its_outcome_is_given(tmp_path):
    ended = transitions(read(written(tmp_path, terminated=np.arange(7) == 2)))
    assert len(ended) == 6 and ended[2][:3] + ended[2][4:] == [2, 1, -3, 1, 0]
    whole = transitions(read(written(tmp_path, final_observation=[[50], [60]])))
    assert (whole[2], whole[6]) == ([2, 1, -3, 50, 0, 1], [6, 0.5, -7, 60, 0, 1])


def test_a_crash_is_learned_from_only_with_a_penalty(tmp_path):
    path = written(tmp_path, crashed=np.arange(7) == 2, final_observation=[[2], [60]])
    assert transitions(read(path))[1:3] == [[1, 0, -2, 2, 0, 1], [3, 0, -4, 4, 0, 0]]
    penalty = {"crash_penalty": -9, "env_restarts": 1}
    assert transitions(read(path, **penalty))[2] == [2, 1, -9, 2, 1, 0]


def test_learners_share_one_continuous_record_with_no_step_lost(tmp_path):
    recorded = read(written(tmp_path, episode=None))
    shares = [transitions(recorded, i, 4) for i in range(4)]
    assert [row[:5] for share in shares for row in share] == [x[:5] for x in transitions(recorded)]
    assert [(row[0], row[3]) for row in transitions(recorded)] == [(t, t + 1) for t in range(6)]


@pytest.mark.parametrize("actions", ["multi_discrete", "bounded"])
def test_a_recording_of_any_spaces_gives_back_its_steps(tmp_path, actions):
    kwargs = {"observations": "everything", "actions": actions}
    (tmp_path / "any.py").write_text(
        f"from tests.toy_envs import ACTIONS\ndef act(_):\n    return ACTIONS[{actions!r}].sample()"
    )
    env = {"env": "tests.toy_envs:AnySpaces", "env_kwargs": kwargs}
    words = flags(**env, controller=f"{tmp_path}/any.py:act", record=tmp_path / "any.npz")
    assert main(["evaluate", *words]) == 0
    rig, arrays = Rig(**BRIEF, **env, agent="PPO"), np.load(tmp_path / "any.npz")
    recorded = read(tmp_path / "any.npz", **env)
    given = rig.actors[0]._envs.actions.to_env(recorded.action)
    np.testing.assert_allclose(given, arrays["action"], atol=1e-5)
    for part, values in zip(rig.blueprint.spec.env.parts, recorded.observation, strict=True):
        np.testing.assert_array_equal(values, arrays[part.name])


@pytest.mark.filterwarnings("ignore")
def test_a_minari_dataset_is_read_by_its_id_or_its_folder(tmp_path, monkeypatch):
    import minari
    from minari.data_collector import EpisodeBuffer

    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    episode = EpisodeBuffer(
        observations=np.float32([[0], [1], [2]]),
        actions=np.float32([[10], [20]]),
        rewards=[-1.0, -2.0],
        terminations=[False, False],
        truncations=[False, True],
    )
    env = budget_envs.Tank
    kinds = {"observation_space": env.observation_space, "action_space": env.action_space}
    minari.create_dataset_from_buffers("plant/log-v0", [episode, episode], **kinds)
    for source in ("plant/log-v0", tmp_path / "plant/log-v0"):
        assert transitions(read(source)) == [[0, -1, -1, 1, 0, 0], [1, 1, -2, 2, 0, 1]] * 2
    with pytest.raises(UsageError, match="no Minari dataset on this machine"):
        read("plant/other-v0")
    with pytest.raises(UsageError, match="observation should have"):
        read("plant/log-v0", env="Pendulum-v1")

    file = tmp_path / "plant/log-v0/data/metadata.json"
    metadata = json.loads(file.read_text()) | {"env_spec": gymnasium.spec("Pendulum-v1").to_json()}
    del metadata["action_space"]
    file.write_text(json.dumps(metadata))
    with pytest.raises(UsageError, match="Minari would run the env"):
        read("plant/log-v0")


@pytest.mark.parametrize(
    ("arrays", "words"),
    [
        (changed("observation", 5, np.nan), "episode 9, step 2, observation holds NaN"),
        (changed("reward", 1, np.inf), "episode 4, step 1, reward holds NaN or inf"),
        (changed("action", 3, 20.1), r"episode 9, step 0, action is outside its bounds, \[10"),
        (changed("action", 6, 9) | {"episode": None}, "episode 0, step 6, action is outside"),
        (changed("observation", 0, 1e300), "episode 4, step 0, observation is outside"),
        ({"final_observation": [[0], [np.nan]]}, "episode 9, step 3, final_observation holds"),
        ({"terminated": [0, 2, 0, 0, 0, 0, 0]}, "step 1, terminated is neither"),
        ({"observation": np.zeros((7, 2))}, r"shape \(7, 1\), but has \(7, 2\).* 4, step 0"),
        ({"reward": np.zeros(6)}, r"shape \(7,\), but has \(6,\).* episode 9, step 3"),
        ({"observation": np.zeros(8)}, r"but has \(8,\). Its last rows belong to no step"),
        ({"action": LOG["action"].astype(str)}, "action should hold numbers"),
        ({"action": LOG["action"].astype(object)}, "action holds Python objects"),
        ({"action": None}, "no array action, but only observation, reward"),
        ({x: y[:0] for x, y in LOG.items()}, "no steps"),
        ({"episode": np.arange(7)}, "no episode has more than one step"),
        ({"format_version": 2, "action_repeat": 3}, "action_repeat is 3, and the run's 1"),
        ({"format_version": 99}, "Upgrade"),
        ({"action_repeat": 3}, "action_repeat is 3, and the run's 1"),
        ({"action_repeat": [1, 1, 1, 1, 1, 2, 2]}, "action_repeat is 2, and the run's 1"),
        (changed("observation", 5, -9999), 'step 2, observation is far .* .row 5.*"no reading"'),
        (changed("observation", 1, 9.91e37), "step 1, observation is far"),
        (changed("reward", 4, -9999), "step 1, reward is far .* .row 4"),
        (changed("episode", slice(4, None), np.nan), "episode is nan in row 4"),
        ({"episode": [0, 1, 0, 1, 0, 0, 0]}, "4 of its 7 rows are an episode of their own"),
        ({"info/step_duration": -np.ones(7)}, "step_duration is negative"),
    ],
)
def test_a_bad_record_is_refused_with_its_place(tmp_path, arrays, words):
    with pytest.raises(UsageError, match=words):
        read(written(tmp_path, **arrays))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("jpeg", [True, False])
def test_a_notice_says_if_minari_has_stored_images_as_jpeg(tmp_path, monkeypatch, jpeg):
    import minari
    from minari.data_collector import EpisodeBuffer

    class Camera(budget_envs.Tank):
        observation_space = gymnasium.spaces.Box(0, 255, (32, 32, 3), np.uint8)

        def observe(self):
            return images[0]

    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    images = np.random.default_rng(0).integers(256, size=(3, 32, 32, 3), dtype=np.uint8)
    ends = {"terminations": [False, False], "truncations": [False, True]}
    episode = EpisodeBuffer(
        observations=images, actions=np.float32([[10], [20]]), rewards=[-1.0, -2.0], **ends
    )
    kinds = {"observation_space": Camera.observation_space, "action_space": Camera.action_space}
    minari.create_dataset_from_buffers("camera-v0", [episode], jpeg_encoding=jpeg, **kinds)
    said = []
    recorded = read("camera-v0", said.append, env=Camera)
    assert ("as JPEG" in "".join(said)) == jpeg == (recorded.observation[0] != images[:2]).any()


def test_a_log_may_state_its_action_repeat_and_its_steps_durations(tmp_path):
    durations = {"info/step_duration": [2, np.nan, 9, 0.5, 1, 1, 1]}
    recorded = read(written(tmp_path, action_repeat=np.full(7, 3), **durations), action_repeat=3)
    assert as_trajectory(recorded).duration.tolist() == [[2, 1, 0.5, 1, 1]]


def test_what_is_not_read_is_named(tmp_path):
    path = written(tmp_path, reward=None, rewards=LOG["reward"], notes=np.array([None]))
    rig, said = Rig(**BRIEF, agent="PPO", env=TANK, demonstrations=path), []
    read_demonstrations(rig.settings, rig.blueprint.spec.env, said.append)
    assert "5 steps in 2 episodes, and no reward" in said[0] and "rewards, notes" in said[0]


def test_what_is_no_record_is_refused_before_a_step_is_spent(train, tmp_path):
    (tmp_path / "log.dat").write_text("level,valve\n1,15\n")
    env = {"env": budget_envs.CountedBox, "env_kwargs": {"ledger": tmp_path}, "agent": "SAC"}
    for name, words in (("log.dat", "must end in .csv"), ("log.npz", "no such file")):
        with pytest.raises(UsageError, match=words):
            train(**env, demonstrations=tmp_path / name)
    assert not budget_envs.counted(tmp_path)


def test_replay_keeps_them_when_its_ring_comes_round(tmp_path):
    path = written(tmp_path, observation=LOG["observation"] + 1000)
    given = {"agent": "SAC", "env": TANK, "demonstrations": path, "imitation_steps": 0}
    rig = Rig(
        **BRIEF | given | {"buffer_capacity": 160, "updates_per_step": 1, "min_replay_size": 0}
    )
    learner, rig.teaching._range_check = rig.learner, None  # their values mark them
    rig.teaching.earn = rig.source.earn = lambda *_: None
    while learner.is_preparing:
        learner.learn()
    kept = []
    for _ in range(450):
        rig.feed(1)
        learner.learn()
        seen = rig.buffer.sample(1, 2000)[0].steps.observation[0]
        kept.append((seen > 999).any())
    assert learner.shared.env_steps > 5 * 160 and np.mean(kept) > 0.8
    with pytest.raises(UsageError, match="at most half of replay"):
        steps = {x: np.repeat(y, 20) for x, y in LOG.items()}
        written(tmp_path, **steps)
        read_demonstrations(rig.settings, rig.blueprint.spec.env)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("agent", "core", "kept"),
    [("SAC", "LSTM", None), ("TD3", "MLP", 2), ("PPO", "GRU", 2)],
    ids=["a recording", "no rewards", "no rewards, with memory"],
)
def test_they_teach_at_no_cost_in_steps(train, recording, tmp_path, agent, core, kept):
    if kept:
        arrays = np.load(recording)
        np.savez(recording := tmp_path / "x.npz", **{x: arrays[x] for x in list(LOG)[:kept]})
    given = {"agent": agent, "model_type": core, "env": TANK, "demonstrations": recording}
    given |= {"dense": [32], "head_dense": [], "eval_episodes": 0, "total_steps": 8}
    run_dir = train(**BRIEF | given).run_dir
    assert summary_of(run_dir)["simulator_steps"] <= 16
    assert mean_return(run_dir, budget_envs.Tank()) > -2  # with no control, -11


@pytest.mark.slow
def test_a_stop_before_the_first_step_goes_on_with_the_record(train, recording, monkeypatch):
    prepare, calls = Teaching._prepare, []

    def and_stop(teaching):
        prepare(teaching)
        calls.append(teaching._learner.updates)
        if len(calls) == 5:
            signal.raise_signal(signal.SIGTERM)

    monkeypatch.setattr(Teaching, "_prepare", and_stop)
    result = train(**BRIEF, agent="SAC", env=TANK, demonstrations=recording)
    assert (result.stop_reason, result.env_steps) == ("signal", 0)
    assert contents(result.run_dir)["learner/imitation.prepared"] == len(calls) * 64 < 1000
    grown = {x: np.tile(np.load(recording)[x].ravel(), 3) for x in list(LOG)[:3]}
    np.savez(moved := result.run_dir.parent / "moved.npz", **grown)
    assert exarl_lite.resume(result.run_dir, demonstrations=moved).env_steps == 64
    assert len(calls) == 32 and (np.diff(calls) > 0).all()
    assert rows(result.run_dir / "episodes.csv")


@pytest.mark.slow
def test_two_learners_share_them(recording, tmp_path):
    given = BRIEF | {"env": TANK, "demonstrations": str(recording), "learner_procs": 2}
    given |= {"dense": [32], "total_steps": 200, "preparation": 768}
    plan = {"SAC": given | {"agent": "SAC"}, "A3C": given | {"agent": "A3C", "workflow": "async"}}
    for name, run_dir in launch(tmp_path, 4, plan).items():
        assert (tmp_path / f"{name}.0.crc").read_text() == (tmp_path / f"{name}.1.crc").read_text()
        assert mean_return(run_dir, budget_envs.Tank()) > -2


@pytest.mark.slow
def test_one_continuous_record_is_dealt_anew_to_more_learners(train, tmp_path, monkeypatch):
    monkeypatch.setattr("exarl_lite.agents.teaching.phases._PREPARATION", (64, 64))
    path = written(tmp_path, episode=None)
    run_dir = train(**BRIEF, agent="PPO", model_type="GRU", env=TANK, demonstrations=path).run_dir
    launch(tmp_path, 4, {"more": {"resume": str(run_dir), "learner_procs": 2, "total_steps": 200}})
    stored = contents(run_dir)
    assert min(len(stored[f"replay-{i}/imitation.following"]) for i in range(2)) >= 3 + 1
