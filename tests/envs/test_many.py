"""Vector envs and PettingZoo's parallel envs."""

import json
import signal

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from pettingzoo.utils import parallel_to_aec

import exarl_lite
from driver.main import main
from examples import ring
from exarl_lite import RunError, UsageError
from exarl_lite.envs.meter import Meter
from exarl_lite.envs.opening import batch_envs, open_env
from exarl_lite.tools.check.env_adapters import FirstRow
from exarl_lite.tools.evaluate import Files, evaluate
from exarl_lite.workflows.controller import Controller
from exarl_lite.workflows.messages import Collect
from exarl_lite.workflows.stepping import Episodes
from tests import budget_envs, toy_envs
from tests.budget_envs import counted
from tests.envs import many_envs
from tests.envs.many_envs import Shifts, Walk, copies
from tests.support import BRIEF, ROOT, Rig, flags, launch, rows, settings_of, stored_replay
from tests.workflows.test_budget import assert_counted

MODES = ["NextStep", "SameStep", "Disabled"]
MANY = "tests.envs.many_envs"
RUN = {key: x for key, x in BRIEF.items() if key != "envs_per_actor"}


def opened(env, max_steps=None, **given):
    return batch_envs([open_env(settings_of(env=env, **given), "env 0", max_steps)])


def second_legal(outputs, action_mask):
    return (action_mask.cumsum(axis=1) == 2).argmax(axis=1)[:, None].astype(np.int32)


def transitions(rig):
    """From replay: by (episode's number, step), all that is known of the transition."""
    replay = stored_replay(rig)
    return {
        tuple(replay["observation_0"][row]): [
            replay["illegal"][row].tolist(),
            replay["kind"][row],
            *(replay[x][to].tolist() for x in ("observation_0", "action", "reward", "kind")),
            replay["illegal"][to].tolist(),
        ]
        for row, to in enumerate(replay["following"])
        if to != row
    }


def collected(env, seeds, rollouts, **given):
    rig = Rig(**RUN | given, env=env)
    collector = rig.actors[0]._collector
    collector._envs.reset(seeds)
    collector._stepper._choose = second_legal
    rig.feed(rollouts)
    return rig


@pytest.mark.parametrize("agent", ["DQN", "R2D2"])
@pytest.mark.parametrize("mode", MODES)
def test_a_vector_env_stores_what_its_envs_store_singly(mode, agent):
    single = transitions(collected(Walk, [7, 8, 9], 20, agent=agent, envs_per_actor=3))
    rig = collected(lambda: copies(mode=mode), [7, 8, 9], 12, agent=agent)
    stored = transitions(rig)
    assert len(stored) > 100 and stored == {key: single[key] for key in stored}
    rig.learner.learn()
    assert rig.learner.shared.env_steps == len(stored) and rig.learner.updates
    assert (len(stored) < rig.actors[0].meter.steps) == (mode == "NextStep")


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(("repeat", "max_steps"), [(1, None), (3, None), (1, 4), (2, 2)])
def test_a_vector_envs_episodes_are_those_of_its_envs(mode, repeat, max_steps):
    class Legal(Walk):
        def info(self):
            return {"t": self.t, "action_mask": np.ones(3, np.int8)}

    def played(env, seeds):
        envs = opened(env, max_steps, action_repeat=repeat)
        player = Controller(lambda seen: seen[1] % 3, "baseline").on(envs)
        return Episodes(player, envs, seeds, one_at_a_time=True).play().in_order()

    seeds = [10, 11, 12, 20, 21]
    assert played(lambda: copies(Legal, mode=mode), seeds) == played(Legal, seeds)


@pytest.mark.parametrize("observations", ["everything", "discrete"])
@pytest.mark.parametrize("actions", ["multi_discrete", "multi_binary", "box"])
def test_any_spaces_are_read_a_batch_at_a_time(observations, actions):
    kwargs = {"observations": observations, "actions": actions}
    single = opened(toy_envs.AnySpaces, env_kwargs=kwargs)
    many = opened(lambda: copies(toy_envs.AnySpaces, mode="SameStep", **kwargs))
    single.reset([5])
    many.reset([5, 6, 7])
    for _ in range(15):
        own, alone = (
            x.step(np.ones((x.size, x.actions.dimensions), x.actions.dtype), None)
            for x in (many, single)
        )
        pairs = [(many.current.select([0]), single.current)]
        pairs += [(own[0].final_step, ending.final_step) for ending in alone]
        for one, other in pairs:
            assert all(map(np.array_equal, one.arrays(), other.arrays()))


def test_n_steps_cuts_off_copies_that_cannot_be_reset_alone():
    rig = Rig(**RUN, env=lambda: copies(toy_envs.Counter, 4), n_steps=5)
    rollouts = [rig.collect() for _ in range(40)]
    for rollout in rollouts:
        seen = rollout.steps.observation[0][:, :-1, 1]
        assert np.array_equal(seen[rollout.valid], rollout.episode_step[rollout.valid])
        assert rollout.episode_step.max() < 5 and rollout.valid.mean(axis=0).min() > 0
    assert sum(x.truncated.sum() for x in rollouts) > 50


def test_agents_come_and_go_each_with_an_episode_of_its_own():
    rig = Rig(**RUN | {"rollout_length": 16}, env=Shifts, agent="A3C")
    report = rig.actors[0].handle(Collect(rig.learner.snapshot(), 0))
    rollout = report.trajectory.part(times=slice(8))
    assert rollout.valid.astype(int).tolist() == [
        [1, 1, 1, 1, 1, 1, 1, 1],
        [1, 1, 1, 0, 0, 1, 1, 1],
        [0, 0, 1, 1, 1, 1, 0, 0],
    ]
    assert np.array_equal(rollout.reward, rollout.valid * [[1], [2], [3]])
    assert np.argwhere(rollout.terminated).tolist() == [[1, 2]]
    assert np.argwhere(rollout.truncated).tolist() == [[0, 7], [1, 7], [2, 5]]
    assert rollout.episode_step[1].tolist() == [0, 1, 2, 0, 0, 0, 1, 2]
    assert rollout.final_steps.observation[0].tolist() == [[0, 8], [1, 3], [1, 8], [2, 5]]
    assert report.spent == 16 and report.trajectory.env_steps == 36
    assert [(x.episode_return, x.length) for _, x in report.episodes] == [
        ((8 + 12 + 12) / 3, 8)
    ] * 2


@pytest.mark.parametrize(
    "given",
    [
        {"agent": "A3C"},
        {"agent": "PPO"},
        pytest.param({"agent": "PPO", "model_type": "GRU"}, marks=pytest.mark.slow),
        pytest.param(
            {"agent": "PPO", "model_type": "LRU", "trajectory_length": "auto"},
            marks=pytest.mark.slow,
        ),
    ],
)
def test_nothing_is_learned_from_a_row_that_waits(given):
    def weights(spoil):
        rig = Rig(**RUN | {"rollout_length": 8} | given, env=Shifts)
        for _ in range(2):
            rollout = rig.collect()
            if spoil:
                rollout.steps.observation[0][:, :-1][~rollout.valid] = 77
                rollout.log_prob[~rollout.valid] = -5
            rig.learner.add(0, rollout)
            rig.learner.learn()
        assert rig.learner.updates
        return np.concatenate(rig.learner.snapshot()[1:])

    np.testing.assert_allclose(weights(False), weights(True), atol=1e-6)


@pytest.mark.slow
def test_agents_that_share_a_policy_each_remember_their_own_cue(train):
    stop = {"target_return": 1, "total_steps": 30_000, "eval_interval": 1000}
    result = train(agent="PPO", model_type="GRU", env=many_envs.Cues, **stop)
    assert result.eval_return == 1


@pytest.mark.slow
def test_ppo_learns_gymnasiums_numpy_cartpole(train):
    config = ROOT / "examples/vector_cartpole.json"
    result = train(config=config, target_return=150, total_steps=150_000, eval_interval=8000)
    stored = json.loads((result.run_dir / "config.json").read_text())
    assert result.stop_reason == "target_return"
    assert (stored["envs_per_actor"], stored["rollout_length"]) == (1, 16)


def budgeted(kind, agent, ledger):
    kwargs = {"ledger": str(ledger), "fails": 0.02}
    kwargs |= {"actions": "bounded"} if agent in ("SAC", "TD3") else {}
    given = {"agent": agent, "env": f"{MANY}:billed_{kind}", "env_kwargs": kwargs}
    given |= {"env_restarts": 999, "step_budget": 1501, "total_steps": None, "eval_interval": 200}
    return RUN | given | {"model_type": "GRU"} | ({"envs_per_actor": 2} if agent == "DQN" else {})


EXTRAS = {
    "R2D2": {"model_type": "Memory", "trajectory_length": "auto"},
    "PPO": {"eval_actions": "auto"},
    "SAC": {"baseline": lambda _: [0, 10], "action_repeat": 3},
    "random": {},
}
# The real learner gets such rollouts once for each way to make batches of them.
REAL = {("copies", "DQN"), ("agents", "A3C"), ("agents", "R2D2"), ("copies", "PPO")}


@pytest.mark.parametrize(
    ("kind", "agent", "extra"),
    [
        pytest.param(
            kind,
            agent,
            extra,
            marks=pytest.mark.slow if (kind, agent) in REAL else pytest.mark.stand_in,
        )
        for kind, agent, extra in (
            ("copies", "DQN", {"action_repeat": 2, "model_type": "MLP"}),
            ("agents", "A3C", {"crash_penalty": -1, "model_type": "MLP"}),
            *((kind, *pair) for kind in ("copies", "agents") for pair in EXTRAS.items()),
        )
    ],
)
def test_the_budget_holds_across_crashes_a_stop_and_a_resume(train, tmp_path, kind, agent, extra):
    def stop(event):
        if event.env_steps > 250:
            signal.raise_signal(signal.SIGTERM)

    run_dir = train(**budgeted(kind, agent, tmp_path) | extra, callbacks=stop).run_dir
    assert assert_counted(run_dir, tmp_path)["stop_reason"] == "signal"
    exarl_lite.resume(run_dir, **{key: x for key, x in extra.items() if key == "baseline"})
    summary = assert_counted(run_dir, tmp_path, 1501)
    assert summary["eval_return"] is not None and summary["env_restarts"] > 2


@pytest.mark.slow
def test_the_budget_holds_under_mpi(tmp_path):
    plan = {}
    for number, (kind, agent, workflow, learners) in enumerate(
        [
            ("copies", "PPO", "sync", 2),
            ("copies", "TD3", "async", 1),
            ("agents", "A3C", "async", 2),
            ("agents", "DQN", "sync", 1),
        ]
    ):
        (ledger := tmp_path / f"ledger-{number}").mkdir()
        layout = {"workflow": workflow, "learner_procs": learners, "stand_in": learners == 1}
        plan[str(number)] = budgeted(kind, agent, ledger) | layout
    for name, run_dir in launch(tmp_path, 4, plan).items():
        assert assert_counted(run_dir, tmp_path / f"ledger-{name}", 1501)["updates"]


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["copies", "agents"])
@pytest.mark.stand_in
def test_the_commands_take_them_and_count_their_steps(train, tmp_path, monkeypatch, kind):
    monkeypatch.setattr("exarl_lite.tools.check.timing._SECONDS_OF_ROUNDS", 0.02)
    given = RUN | {"env": f"{MANY}:billed_{kind}", "env_kwargs": {"ledger": str(tmp_path)}}
    given |= {"agent": "R2D2", "action_repeat": 2}
    run_dir = train(**given, step_log=True).run_dir
    assert len(rows(run_dir / "steps.csv")) >= 64
    for words, report in (
        (["evaluate", run_dir, "--output", tmp_path / "a.json"], tmp_path / "a.json"),
        (["explain", run_dir, "--episodes", 4], run_dir / "explain.json"),
        (["check", *flags(**given, seconds=1, output_dir=tmp_path)], tmp_path / "check.json"),
    ):
        before = counted(tmp_path)
        assert main(list(map(str, words))) == 0
        spent = json.loads(report.read_text())["simulator_steps"]
        assert spent == counted(tmp_path) - before > 0
    assert main(["summary", *flags(**given)]) == 0


def test_a_recording_has_each_agents_episodes(tmp_path):
    files = Files(record=tmp_path / "episodes.npz")
    scores = evaluate(None, 2, {"env": Shifts}, files, lambda _: 5)
    recorded = np.load(files.record)
    assert np.bincount(recorded["episode"]).tolist() == [8, 3, 3, 4] * 2
    assert recorded["reward"].sum() == 3 * sum(x.episode_return for x in scores.episodes)
    assert recorded["final_observation"][:4].tolist() == [[0, 8], [1, 3], [1, 8], [2, 5]]


def test_each_agent_gets_a_controller_of_its_own():
    class Counting:
        def reset(self):
            self.seen = []

        def act(self, observation, reward):
            self.seen.append(observation)
            assert all(x[0] == observation[0] for x in self.seen)
            assert [x[1] - self.seen[0][1] for x in self.seen] == list(range(len(self.seen)))
            return 5

    for controller in (Counting, Counting()):
        assert len(evaluate(None, 2, {"env": Shifts}, controller=controller).episodes) == 2


def test_a_controller_drives_the_copies_that_are_not_scored_too():
    class Touchy(budget_envs.Tank):
        info = toy_envs.Toy.info

        def reward(self, action):
            assert action == 15, "diverged"
            return super().reward(action) - 1e-9

    scores = evaluate(None, 4, {"env": lambda: copies(Touchy)}, controller=budget_envs.Idle)
    assert [(x.length, x.crash) for x in scores.episodes] == [(10, None)] * 4


def test_a_nested_info_counts_only_for_the_copies_that_have_it():
    def env():
        return gymnasium.wrappers.vector.RecordEpisodeStatistics(copies(toy_envs.AnySpaces))

    for episode in evaluate(None, 3, {"env": env}, controller=lambda _: 5).episodes:
        assert episode.info["episode.l"] == [episode.length, 1, *[episode.length] * 3]


def test_check_plays_on_when_the_first_agent_has_left():
    class Reversed(Shifts):
        possible_agents = ("b", "a", "c")

    env = FirstRow(open_env(settings_of(env=Reversed), "the env", None), Meter())
    env.reset(0)
    assert [any(env.step(5)[2:4]) for _ in range(8)] == [False] * 7 + [True]


def test_the_rings_controller_has_the_best_gain():
    def score(*gain):
        episodes = evaluate(None, 10, {"env": ring.Ring}, controller=ring.P(*gain)).episodes
        return np.mean([x.episode_return for x in episodes])

    assert score() >= 1.005 * max(map(score, (2, 3, 4, 5, 6, 8)))


class Spoilt(gymnasium.vector.VectorWrapper):
    def __init__(self, position, change, mode="NextStep"):
        super().__init__(copies(mode=mode))
        self.position, self.change = position, change

    def step(self, actions):
        answer = list(super().step(actions))
        answer[self.position] = self.change(answer[self.position])
        return answer


class Mislabelled(Spoilt):
    autoreset_mode = "NextStep"
    unwrapped = property(lambda self: self)


class Unalike(Shifts):
    def observation_space(self, agent):
        return spaces.Box(0, 99, (2 + (agent == "c"),))


class Strange(Shifts):
    def reset(self, seed=None, options=None):
        answer = super().reset(seed)
        self.agents.append("d")
        return answer


class Unpaid(Shifts):
    def step(self, actions):
        seen, _, *rest = super().step(actions)
        return seen, {"a": 0, "b": np.nan}, *rest


def without_finals(info):
    return {key: x for key, x in info.items() if "final" not in key}


def by_turns():
    env = Shifts()
    env.metadata, env.render_mode = {}, None
    return parallel_to_aec(env)


@pytest.mark.parametrize(
    ("env", "message"),
    [
        (lambda: Spoilt(0, lambda x: x * [[1], [1], [np.nan]]), "in copy 2, observation holds NaN"),
        (lambda: Spoilt(0, lambda x: x[:2]), r"should have shape \(3, 2\), but has \(2, 2\)"),
        (lambda: Spoilt(1, lambda x: x * [1, np.inf, 1]), "copy 1's reward is inf"),
        (lambda: Spoilt(1, np.sum), "reward should be a number for each of 3 copies"),
        (lambda: Spoilt(2, lambda x: x + 2), "terminated should be True or False"),
        (lambda: Spoilt(4, lambda _: {"action_mask": np.zeros((3, 3))}), "leaves no legal action"),
        (lambda: Spoilt(4, without_finals, "SameStep"), r"info\['final_obs'\] lacks it"),
        (lambda: Mislabelled(4, without_finals, "SameStep"), "set metadata.*SAME_STEP"),
        (Unalike, "same observation_space, but 'a' has .* and 'c' has"),
        (Strange, "'d' is not among its possible_agents"),
        (Unpaid, "agent b's reward is nan"),
        (by_turns, "AECEnv.*parallel_env"),
    ],
)
def test_what_cannot_be_used_is_named(env, message):
    with pytest.raises((RunError, UsageError), match=message):
        envs = opened(env)
        envs.reset([0] * envs.size)
        for _ in range(30):
            envs.step(second_legal(None, envs.current.action_mask), None)
