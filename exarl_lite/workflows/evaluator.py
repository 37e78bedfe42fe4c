"""Plays an actor's evaluations, of the policy or of the baseline, on envs of their own."""

from __future__ import annotations

import math
from collections.abc import Callable

from exarl_lite.config.settings import Settings
from exarl_lite.envs.adapter import EnvAdapter
from exarl_lite.envs.batched import BatchedEnv, Episode
from exarl_lite.envs.control.batched import controlled
from exarl_lite.envs.opening import batch_envs
from exarl_lite.models.numpy.network import NumpyNetwork
from exarl_lite.trajectory import Trajectory
from exarl_lite.workflows.controller import Controller, base_action_of, clipping_trial
from exarl_lite.workflows.episode_keeper import EpisodeKeeper
from exarl_lite.workflows.messages import Assignment
from exarl_lite.workflows.stepping import ActingPolicy, Episodes, deployed


class Evaluator:
    """An assignment may take several orders, each of which plays until its steps run out."""

    def __init__(
        self,
        settings: Settings,
        network: NumpyNetwork,  # which the actor collects with too
        baseline: Controller | None,
        open_env: Callable[[str], EnvAdapter],  # by its label
        copies: int,  # in each env
        *,
        checks_clipping: bool,
    ) -> None:
        self._settings, self._network, self._baseline = settings, network, baseline
        self._open_env, self._copies, self._checks_clipping = open_env, copies, checks_clipping
        self._envs: list[EnvAdapter] = []
        self._assignment = Assignment("greedy", None, (), 0, False)
        self._episodes: Episodes | None = None
        self._reported: set[int] = set()  # the positions of the episodes that are reported

    @property
    def is_learned(self) -> bool:
        return self._assignment.is_learned

    def play(self, assignment: Assignment | None) -> None:
        """With None, it goes on with the last assignment."""
        if assignment is not None:
            self._assignment, self._episodes, self._reported = assignment, None, set()
            self._episodes = self._begin(assignment)
        if self._assignment.snapshot is not None:  # a rollout may have come in between
            self._network.load(self._assignment.snapshot)
        assert self._episodes is not None
        if self._episodes.play().done and self._assignment.mode.startswith("baseline"):
            assert self._baseline is not None
            last = self._episodes.in_order()[-1]
            ended = last.terminated or last.length < self._assignment.max_steps
            played, self._episodes = self._episodes, None  # a refused baseline has no score
            self._baseline.end_clipping_check(episode_ended=ended)
            self._episodes = played

    def take_episodes(self) -> tuple[tuple[int, Episode], ...]:
        """Those that have ended since the last call, each with its seed."""
        seeds = self._assignment.seeds
        finished = {} if self._episodes is None else self._episodes.finished
        episodes = tuple((seeds[x], finished[x]) for x in finished if x not in self._reported)
        self._reported.update(finished)
        return episodes

    def take_rollout(self) -> Trajectory | None:
        """The steps of those episodes, if they are to be learned from."""
        keeper = self._episodes and self._episodes.keeper
        return keeper.take(self._network.version) if keeper else None

    def _begin(self, assignment: Assignment) -> Episodes:
        mode, snapshot, seeds, _, one_at_a_time, epsilon, is_learned = assignment
        envs, baseline = self._envs_for(assignment), self._baseline
        if baseline is not None and mode == "baseline trial":
            return clipping_trial(baseline.on(envs), self._envs[0], envs, seeds)
        if baseline is not None and mode == "baseline":
            policy: ActingPolicy = baseline.on(envs, checks_clipping=self._checks_clipping)
        else:
            assert snapshot is not None
            self._network.load(snapshot)
            self._network.distribution.epsilon = epsilon
            policy = deployed(self._network, seeds[0], samples=mode == "sample")
        keeper = EpisodeKeeper(envs) if is_learned else None
        return Episodes(policy, envs, seeds, one_at_a_time=one_at_a_time, keeper=keeper)

    def _envs_for(self, assignment: Assignment) -> BatchedEnv:
        spec, opened = self._network.blueprint.spec.env, self._envs
        needed = 1 if assignment.one_at_a_time else math.ceil(len(assignment.seeds) / self._copies)
        count = min(self._settings.envs_per_actor, needed)
        while len(opened) < count:
            opened.append(self._open_env(f"evaluation env {len(opened)}"))
            opened[-1].match_model(spec)
        for env in opened:
            env.max_steps = assignment.max_steps
        envs, base_action = batch_envs(opened[:count]), None
        if spec.control.residual and assignment.snapshot is not None:
            base_action = base_action_of(self._settings.teacher, envs)
        return controlled(envs, spec.control, base_action)
