"""The phases of a run with a teacher or demonstrations: when imitation learns, and how much."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence

import numpy as np

from exarl_lite import seeding
from exarl_lite.agents.schedule import schedule_of, windows_of
from exarl_lite.agents.settings import AgentSettings
from exarl_lite.agents.table import algorithm_of
from exarl_lite.agents.teaching import fingerprints
from exarl_lite.agents.teaching.plausibility import RangeCheck, range_check
from exarl_lite.agents.teaching.pure_imitation import PureImitation
from exarl_lite.agents.teaching.recorded import Recorded, as_trajectory, check_room, excess_of
from exarl_lite.config.sections import LONGEST_FADE
from exarl_lite.config.values import AUTO
from exarl_lite.console import tell
from exarl_lite.data.advice import PREFIX, AdviceSource
from exarl_lite.data.buffers.store import blank_numbers
from exarl_lite.data.buffers.trajectories import Windows
from exarl_lite.data.packing import prefixed, with_prefix
from exarl_lite.data.replay import ReplaySource
from exarl_lite.envs.actions import Actions
from exarl_lite.learning.learner import GradientLearner
from exarl_lite.learning.protocol import Replays
from exarl_lite.learning.source import Block, MakeRollout, Source
from exarl_lite.learning.train_step import Trainer
from exarl_lite.models.layout import Snapshot
from exarl_lite.models.spec import ModelSpec
from exarl_lite.trajectory import ADVICE, Array, Arrays, Trajectory

# Imitation's updates for each env step, while the teacher drives and after that.
_AT_FIRST, _LATER = 1.0, 0.25
# Before the first env step, demonstrations earn updates as if they were env steps.
_PREPARATION = 2000, 20_000  # the fewest and the most steps that they count as
PREPARED_AT_ONCE = 64  # of those steps, in one round
_PIECES = 8  # in which the statistics see them, as some are measured on steps that are new to them
_MOST_ADVICE = 100_000  # steps that are kept
_WHOLE_EPISODE = 128  # the length of imitation's sequences, if the agent learns whole episodes
_FEWEST_DRIVEN = 20  # steps of each env, below which there is a notice
_FAR = 10  # a scaled action beyond this size gets a notice
_WEIGHT = "imitation_pull"  # the name of `imitation_weight` in the logs


class Teaching(AdviceSource):
    """The source of imitation. It also adds demonstrations to the agent's replay.

    The phase follows from its counts of steps, so a resumed run goes on in the same phase. Each of
    several learners takes a stretch of the demonstrations. If `resume` is given other
    demonstrations, they replace the earlier ones, and imitation begins again.
    """

    metric_names = (_WEIGHT,)

    def __init__(
        self,
        s: AgentSettings,
        spec: ModelSpec,
        learner: GradientLearner,
        agents_source: Source,
        trainer: Trainer,
        recorded: Recorded | None,
    ) -> None:
        replicas = learner.shared.replicas
        self._settings, self._learner, self._trainer = s, learner, trainer
        self._replay = agents_source if isinstance(agents_source, ReplaySource) else None
        self._tells = replicas.position == 0
        self._prepared = self._preparation = 0
        self._began = 0  # the env steps before imitation of these demonstrations
        self._renewal = 0  # replay overwrites them, so gets them again at this interval. 0: never
        self._recorded: Trajectory | None = None
        self._fingerprints = np.zeros(0, np.int64)
        self._stored_fingerprints: Array | None = None  # of the checkpoint's demonstrations
        self._were_replaced = self._renews = False
        self._is_outgrown = False  # the policy has improved on the logs, before any env step
        self._range_check: RangeCheck | None = None
        self._pure: PureImitation | None = None
        self._keeps_copy = not schedule_of(s).learns_model  # which would imitate too briefly
        slots = 0
        if recorded is not None:
            self._fingerprints = fingerprints.of_record(recorded)
            self._preparation = self._whole_preparation
            if self._tells:
                self._range_check = range_check(s, recorded, spec.env.own_parts)
            excess = excess_of(recorded, s.bounds, spec.env)
            self._recorded = own = as_trajectory(recorded, replicas.position, replicas.size, excess)
            slots = own.env_steps + len(own.final_steps.episode_start) + 1
            if self._replay is not None and recorded.has_rewards:
                check_room(s.buffer_capacity, recorded, replicas)
                room = s.buffer_capacity - recorded.slots
                self._renewal = max(1, room * len(recorded.action) // recorded.slots)
        if s.teacher is not None:  # a step takes at most two slots
            one_round = replicas.actors * s.rows_per_actor * schedule_of(s).rollout_length
            slots += 2 * (min(s.latest_imitation_end, _MOST_ADVICE) + 2 * one_round)
        actions, length = Actions(spec.env.actions), s.sequence_length or _WHOLE_EPISODE
        reaches = s.sequence_length and s.core is not None and s.core.reach
        burn_in = max(length * s.has_memory, windows_of(s).burn_in if reaches else 0)
        extras = blank_numbers(algorithm_of(s).info_keys)
        super().__init__(
            learner.shared,
            spec.env,
            {**extras, ADVICE: np.zeros(actions.dimensions, actions.dtype)},
            Windows(length, max(1, length // 2), burn_in, False),
            slots,
            seeding.generator(s.seed, seeding.Stream.IMITATION, replicas.position),
        )

    @property
    def _whole_preparation(self) -> int:
        return int(np.clip(len(self._fingerprints), *_PREPARATION))

    @property
    def is_preparing(self) -> bool:
        return self._prepared < self._preparation

    @property
    def _may_imitate(self) -> bool:
        """Whether it imitates now, or would if `resume` made the run longer."""
        steps = self._shared.env_steps - self._began
        is_early = steps < self._settings.latest_imitation_end and not self._is_outgrown
        return self.is_preparing or is_early

    def imitation_weight(self, env_steps: int) -> float:
        """The factor on imitation's learning rate: 1 for `teacher_steps`, and then falling to 0."""
        if self._is_outgrown:
            return 0.0
        s, steps = self._settings, env_steps - self._began
        full, end = s.teacher_steps, s.imitation_ends
        if self._began and s.imitation_steps == AUTO and s.training_steps:  # in the steps left
            end = min(end, max(0, s.training_steps - self._began))
            full = min(full, end // 4)
        return min(1.0, max(0, end - steps) / max(end - full, 1))

    def _experience(self, env_steps: int) -> float:
        """From 0 to 1. Critics that have seen only good control do not know what is dangerous.

        A short run brings the end of imitation forward, but its critics learn no faster for that.
        """
        s, steps = self._settings, env_steps - self._began
        if s.imitation_steps != AUTO or self._is_outgrown:
            return 1.0
        return max(0, steps - s.teacher_steps) / LONGEST_FADE

    def begin_round(self, rollouts: Sequence[Trajectory], steps: int) -> None:
        s, after = self._settings, self._shared.env_steps
        before, self._renews = after - steps, False
        has_rewards = self._renewal or not self.is_preparing
        rewards_move_it = has_rewards and not self._learner.trainer.acting_fades_in
        if self._pure is None and rewards_move_it and self._may_imitate:
            self._copy_the_policy()
        if self.is_preparing:
            self._prepare()
            return
        weight = self.imitation_weight(before)
        self._shared.fade_in = min(1 - weight, self._experience(before)) ** 2
        if not before and s.teacher is not None:
            self._begin([x for x in rollouts if ADVICE in x.extras])
        self._renews = bool(self._renewal) and before // self._renewal < after // self._renewal
        if weight:
            self.earn(steps * (_AT_FIRST if before < s.driven_steps else _LATER), weight)
        if self._range_check is not None:
            for rollout in rollouts:
                self._range_check.add(rollout)

    def _prepare(self) -> None:
        """Learn from the demonstrations a little at a time, so that the run can be stopped."""
        assert self._recorded is not None
        if not self._prepared:
            self._check_advice([self._recorded])
            self._shared.normalizer.update_rewards([self._recorded])  # which skips NaN
            ends = np.linspace(0, self._recorded.env_steps, _PIECES + 1).astype(int).tolist()
            for first, stop in itertools.pairwise(ends):
                piece = [self._recorded.part(times=slice(first, stop))] if stop > first else []
                self._shared.normalizer.update_inputs(piece)
            if self._shared.limits is not None and self._renewal:
                self._shared.limits.update_scales([self._recorded])
            self._store(self._recorded)
        self._earn_preparation()
        self._prepared += PREPARED_AT_ONCE

    def _earn_preparation(self) -> None:
        self._shared.fade_in = 0.0
        if self._replay is not None and self._renewal:
            self._replay.earn(PREPARED_AT_ONCE)
        self.earn(_AT_FIRST * PREPARED_AT_ONCE, 1.0)

    def _store(self, recorded: Trajectory) -> None:
        self.buffer.add_recorded(recorded)
        if self._replay is not None and self._renewal:
            self._replay.add_demonstrations(recorded)

    def _begin(self, advised: Sequence[Trajectory]) -> None:
        """The first rollouts of a run with a teacher have arrived."""
        s = self._settings
        if self._replay is None:  # an on-policy source would set the scales only after a round
            self._shared.normalizer.update_inputs(advised)
        envs = self._shared.replicas.actors * s.rows_per_actor
        if self._tells and advised and 0 < s.teacher_steps < _FEWEST_DRIVEN * envs:
            tell(
                f"teacher_steps and imitation_steps count the steps of all {envs:,} envs, so the "
                "teacher may see only how episodes begin. Raise them, or use fewer envs."
            )
        self._check_advice(advised[:1])

    def _check_advice(self, advised: Sequence[Trajectory]) -> None:
        for advice in (x.extras[ADVICE] for x in advised):
            if self._tells and advice.dtype.kind == "f" and abs(advice).max() > _FAR:
                tell(
                    "The taught actions are large, and their Box has no bounds by which to scale "
                    "them, so the policy will hardly learn them. Give it the actuators' limits."
                )

    def end_round(self) -> None:
        if self._renews and self._replay is not None and self._recorded is not None:
            self._replay.add_demonstrations(self._recorded)
        if self.latest_blocks:
            self._shared.metrics.add({_WEIGHT: self.rate})
            self._update_pure_imitation()
        if self._range_check is not None:
            self._range_check.judge_rollouts(self._settings.teacher_steps)

    def _update_pure_imitation(self) -> None:
        learner, shared = self._learner, self._shared
        version = learner.updates - 1  # unique, as policies appear only at the end of a block
        if self._pure is not None:
            blocks = (self.draw() for _ in range(self.latest_blocks))
            self._pure.learn(blocks, learner.rate_factor(), shared.normalizer.flat, version)
        elif self._policy_acts:
            self._copy_the_policy()

    def _copy_the_policy(self) -> None:
        if not self._keeps_copy:
            return
        learner = self._learner
        self._trainer.take_weights(learner.trainer)
        first = learner.policy()._replace(version=learner.updates - 1)
        self._pure = PureImitation(self._trainer, first)

    @property
    def _policy_acts(self) -> bool:
        return not self.is_preparing and self._shared.env_steps >= self._settings.driven_steps

    def imitation(self) -> Snapshot | None:
        """There is one from when the policy first acts. It improves until imitation has faded."""
        return self._pure.snapshot if self._pure and self._policy_acts else None

    def trial_block(self, make_rollout: MakeRollout) -> Block | None:
        return super().trial_block(make_rollout) if self._may_imitate else None

    def get_state(self) -> dict[str, Array]:
        own = {"prepared": np.array(self._prepared)}
        own["preparation"] = np.array(self._preparation)  # stored, as the record may have grown
        if self._recorded is not None:
            in_doubt = self._range_check is not None and not self._range_check.is_over
            own |= {"began": np.array(self._began), "fingerprints": self._fingerprints}
            own |= {"ranges_in_doubt": np.array(in_doubt), "outgrown": np.array(self._is_outgrown)}
        pure = self._pure.get_state() if self._pure else {}
        return super().get_state() | prefixed(own, PREFIX) | pure

    def set_state(self, stored: Mapping[str, Array]) -> None:
        super().set_state(stored)
        own = with_prefix(stored, PREFIX)
        self._prepared, self._preparation = int(own["prepared"]), int(own["preparation"])
        self._began, self._stored_fingerprints = int(own.get("began", 0)), own.get("fingerprints")
        self._is_outgrown = bool(own.get("outgrown", False))
        if self._stored_fingerprints is None and self._recorded is not None and not self._prepared:
            self._stored_fingerprints = np.zeros(1, np.int64)  # stands for no demonstrations
        if self._range_check is not None and not own.get("ranges_in_doubt", False):
            self._range_check.is_over = True
        self._pure = PureImitation.from_state(self._trainer, stored)

    def get_replay(self) -> Arrays:
        return super().get_replay() if self._may_imitate else {}

    def filter_replays(self, replays: Replays) -> Replays:
        """If the demonstrations have changed, drop the earlier ones from every buffer."""
        earlier = self._stored_fingerprints
        if earlier is None or np.array_equal(earlier, self._fingerprints):
            return replays
        self._were_replaced, kept = True, [dict(replay) for replay in replays]
        for replay in kept:
            for prefix in ("", PREFIX):
                if "following" in (buffer := with_prefix(replay, prefix)):
                    replay |= prefixed(fingerprints.without(buffer, earlier), prefix)
        if self._needs_new_start(earlier):
            self._begin_again()
        return kept

    def _needs_new_start(self, earlier: Array) -> bool:
        return not fingerprints.has_all_steps(self._fingerprints, earlier)

    def set_replay(self, replays: Replays) -> None:
        if self._may_imitate:
            super().set_replay(replays)
        if self._recorded is not None and self._prepared:
            if self._were_replaced:
                self._store(self._recorded)
            elif self._may_imitate and len(replays) != self._shared.replicas.size:
                self.buffer.add_recorded(self._recorded)  # a learner may have got no whole episode

    def _begin_again(self) -> None:
        """The weights and the env's steps are kept."""
        if self._tells and self._prepared:
            tell(
                "The demonstrations differ from those that the run has learned from. They replace "
                "them, and the policy is trained to repeat them before the run goes on."
            )
        self._shared.normalizer.forget()
        self._began, self._prepared, self._pure = self._shared.env_steps, 0, None
        self._preparation, self._is_outgrown = self._whole_preparation, False
        if self._range_check is not None:
            self._range_check.is_over = False
