"""The loop's rules, against a scripted link and a learner that only counts."""

from collections import deque
from types import SimpleNamespace
from unittest.mock import Mock, patch

import numpy as np
import pytest

from exarl_lite.envs.batched import Episode
from exarl_lite.models.layout import Snapshot
from exarl_lite.workflows.context import Context
from exarl_lite.workflows.coordination.budget import Budget
from exarl_lite.workflows.coordination.candidates import Candidate, InitialPolicy
from exarl_lite.workflows.coordination.coordinator import Coordinator, is_lockstep
from exarl_lite.workflows.coordination.counters import Counters
from exarl_lite.workflows.coordination.selection import Selection
from exarl_lite.workflows.learner_loop import LearnerLoop
from exarl_lite.workflows.messages import Collect, Evaluation, Experience
from exarl_lite.workflows.mpi.learner_group import LoneLearner
from tests.support import settings_of


class CountingLearner:
    """One update per rollout."""

    outliers, finish, is_preparing, replay_bytes = dict, dict, False, 0
    needs_main_thread = False

    def __init__(self):
        self.updates, self.senders = 0, []

    def add(self, actor, trajectory):
        self.senders.append(actor)

    def learn(self):
        self.updates = len(self.senders)

    def snapshot(self):
        return Snapshot(self.updates, np.zeros(0), np.zeros(0))

    policy = snapshot

    def imitation(self):
        return None


class ScriptedLink:
    """Rollouts have 10 steps and 3 episodes. The last actor to be asked answers first."""

    concurrent, failure = True, None

    def __init__(self, actors, scores):
        self.actors, self.scores = range(actors), scores
        self.pending, self.evaluated, self.halted = deque(), [], set()
        self.played = []  # each version with its seeds
        self.most_orders = 0  # that one actor has had at a time

    def send(self, actors, order):
        for actor in actors:
            held = 1 + sum(other == actor for other, _ in self.pending)
            self.most_orders = max(self.most_orders, held)
        self.pending.extend((actor, order) for actor in reversed(actors))

    def receive(self, seconds):
        actor, order = self.pending.popleft()
        if actor in self.halted and isinstance(order, Collect):
            return actor, Experience()
        if isinstance(order, Collect):
            zeros = np.zeros((1, 10))
            rollout = SimpleNamespace(env_steps=10, episode_step=zeros, is_evaluation=False)
            rollout.policy_version = order.snapshot.version
            return actor, Experience((rollout,), ((1, Episode(0.0, 1)),) * 3, 10)
        _, snapshot, seeds, *_ = order.assignment
        self.evaluated.append(snapshot.version)
        self.played.append((snapshot.version, seeds))
        score = self.scores.get(snapshot.version, 0.0)
        score = score.pop(0) if isinstance(score, list) else score
        episode = score if isinstance(score, Episode) else Episode(score, 1)
        return actor, Evaluation(tuple((seed, episode) for seed in seeds), len(seeds))

    def advance_sends(self):
        pass

    def meanwhile(self, work):
        work()

    def halt(self, actors):
        """What is pending has not begun."""
        self.halted.update(actors)


def run(actors=1, scores=None, start=None, fresh_rollouts=True, **given):
    settings = settings_of(**{"eval_episodes": 1} | given)
    link, learner = ScriptedLink(actors, scores or {}), CountingLearner()
    observer, counters = Mock(wants_to_stop=False), Counters()
    budget = Budget(settings, counters, 10, None, Mock())
    selection = Selection(settings, counters, budget, learner, observer, observer.on_best, start)
    coordinator = Coordinator(settings, link, [], learner, selection, budget, observer, counters)
    loop = LearnerLoop(
        link,
        LoneLearner(),
        learner,
        coordinator,
        Context(),
        save=Mock(),
        log_rollout=Mock(),
        lockstep=is_lockstep(settings, link),
        fresh_rollouts=fresh_rollouts,
    )
    reason = loop.train()
    loop.evaluate()
    coordinator.begin(selection.select_policy())
    loop.evaluate()
    coordinator.begin(selection.score_selected(uses_up=False))
    loop.evaluate()
    best = selection.keep_latest_if_none()
    return SimpleNamespace(**locals())


def test_sync_takes_rollouts_in_rank_order_with_no_lag():
    done = run(3, workflow="sync", total_steps=60)
    assert done.learner.senders == [0, 1, 2] * 2
    assert {call.args[0].policy_lag for call in done.observer.on_rollout.call_args_list} == {0}


def test_sync_with_replay_is_always_one_round_behind():
    done = run(3, fresh_rollouts=False, workflow="sync", total_steps=120)
    lags = [call.args[0].policy_lag for call in done.observer.on_rollout.call_args_list]
    assert done.learner.senders == [0, 1, 2] * 4
    assert lags == [0] * 3 + [done.learner.updates // 4] * 9


def test_async_takes_rollouts_as_they_arrive_and_records_their_lag():
    done = run(3, workflow="async", total_steps=60)
    assert done.learner.senders == [2, 1, 0] * 2
    assert [call.args[0].policy_lag for call in done.observer.on_rollout.call_args_list] == [
        0,
        1,
        2,
        3,
        3,
        3,
    ]


@pytest.mark.parametrize(
    ("settings", "most"),
    [
        ({"workflow": "async", "total_steps": 2000}, 2),
        ({"workflow": "async", "step_budget": 2000}, 1),
        ({"workflow": "sync", "total_steps": 2000}, 1),
    ],
)
@pytest.mark.parametrize("actors", [1, 3])
def test_only_async_without_a_budget_lets_one_order_wait_behind_another(settings, most, actors):
    done = run(actors, eval_interval=100, envs_per_actor=1, **settings)
    assert done.link.most_orders == most
    assert len(done.link.evaluated) > 5 or "step_budget" in settings
    assert done.counters.env_steps == 10 * len(done.learner.senders)
    assert not done.budget.awaited


@pytest.mark.parametrize("workflow", ["sync", "async"])
@pytest.mark.parametrize("n_episodes", [1, 20])
def test_exactly_n_episodes_are_counted(workflow, n_episodes):
    done = run(4, workflow=workflow, n_episodes=n_episodes)
    assert done.reason == "n_episodes"
    assert done.observer.on_episode.call_count == done.counters.episodes == n_episodes


def test_the_best_evaluated_version_is_kept_and_scored_afresh():
    done = run(scores={2: 1.0, 4: 5.0, 6: 3.0}, total_steps=70, eval_interval=20)
    assert done.link.evaluated == [2, 4, 6, 7, 4]
    assert done.best.snapshot.version == 4


@pytest.mark.parametrize("workflow", ["sync", "async"])
def test_the_version_that_reached_the_target_is_kept_though_learning_went_on(workflow):
    scores = dict.fromkeys(range(5, 99), 9.0)
    done = run(2, scores, workflow=workflow, target_return=9, eval_interval=20)
    assert done.reason == "target_return"
    assert done.best.snapshot.version == min(v for v in done.link.evaluated if v >= 5)


def test_a_version_that_reaches_the_target_does_not_replace_a_better_one():
    saved = InitialPolicy(Candidate(SimpleNamespace(version=-1), 0, 0.0, 500.0), is_saved=True)
    scores = dict.fromkeys(range(99), 9.0) | {-1: 500.0}
    done = run(1, scores, saved, target_return=9, eval_interval=20)
    assert done.reason == "target_return" and done.best.score == 500
    assert {call.args[0].snapshot.version for call in done.observer.on_best.call_args_list} == {-1}


@pytest.mark.parametrize(("stored", "now", "kept"), [(500.0, -16.0, 2), (-380.0, 500.0, -1)])
@pytest.mark.parametrize("rule", [{"total_steps": 30}, {"step_budget": 200}])
def test_a_saved_policy_is_played_again_on_its_rivals_episodes_whatever_it_once_scored(
    stored, now, kept, rule
):
    saved = InitialPolicy(Candidate(SimpleNamespace(version=-1), 0, 0.0, stored), is_saved=True)
    done = run(1, {-1: now, 2: 9.0}, saved, eval_interval=20, eval_episodes=3, **rule)
    first_seeds = dict(reversed(done.link.played))
    rival = next(version for version in done.link.evaluated if version > 0)
    assert first_seeds[-1] == first_seeds[rival]
    assert (done.best.snapshot.version == -1) == (kept == -1)


@pytest.mark.parametrize(("imitation", "kept"), [(-5.8, -1), (-20.0, 3)])
def test_the_imitation_of_a_teacher_is_saved_if_rewards_made_the_policy_worse(imitation, kept):
    copy = Snapshot(-1, np.zeros(0), np.zeros(0))
    with patch.object(CountingLearner, "imitation", return_value=copy):
        done = run(scores={-1: imitation, 3: -10.9}, total_steps=30)
    assert (done.best.snapshot.version, done.best.imitates) == (kept, kept == -1)


@pytest.mark.parametrize(("batches", "reached"), [([1], False), ([9, 1], False), ([9, 5], True)])
def test_a_target_is_confirmed_on_a_second_batch(batches, reached):
    done = run(scores={2: [*batches, 0]}, total_steps=30, eval_interval=20, target_return=5)
    assert (done.reason == "target_return") == reached
    assert len(done.observer.on_evaluation.call_args_list[0].args[1]) == len(batches)


def test_a_version_that_crashes_ranks_below_one_that_does_not_and_reaches_no_target():
    scores = {2: -5.0, 4: Episode(100.0, 1, crash="diverged"), 5: -9.0}
    done = run(scores=scores, total_steps=50, eval_interval=20, target_return=50)
    assert (done.reason, done.best.snapshot.version) == ("total_steps", 2)


def test_with_evaluation_off_the_last_version_is_kept():
    done = run(total_steps=50, eval_episodes=0)
    assert (done.link.evaluated, done.best.snapshot.version) == ([], 5)
