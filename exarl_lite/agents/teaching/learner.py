"""A learner of any kind that also imitates, until imitation has faded."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

import numpy as np

from exarl_lite.agents.learners.gradient import GradientLearner, learning_rate_factor
from exarl_lite.agents.learners.replay import RECORDED, ReplayLearner
from exarl_lite.agents.learners.trial import SMALL_ROLLOUT, needs_trial
from exarl_lite.agents.schedule import schedule_of
from exarl_lite.agents.teaching import fingerprints
from exarl_lite.agents.teaching.imitation import UPDATE_BLOCK, Imitation
from exarl_lite.agents.teaching.plausibility import RangeCheck
from exarl_lite.agents.teaching.pure_imitation import PureImitation
from exarl_lite.agents.teaching.recorded import Recorded, as_trajectory, check_room
from exarl_lite.config.values import AUTO
from exarl_lite.console import tell
from exarl_lite.models.keras.network import KerasNetwork
from exarl_lite.models.layout import Snapshot
from exarl_lite.trajectory import Array, Arrays, Trajectory

T = TypeVar("T")
_PREFIX, _PURE_PREFIX = "imitation.", "pure_imitation."  # of their arrays in a checkpoint
_AT_FIRST, _LATER = 1.0, 0.25  # imitation's updates for each step: the teacher's, the policy's
_PREPARATION, _PREPARED_AT_ONCE = (2000, 20_000), 64  # in the steps that earn updates
_MOST_ADVICE = 100_000  # steps that are kept
_FEWEST_DRIVEN = 20  # steps of each env, below which there is a notice
_FAR = 10  # of an action as a network gives it


class TaughtLearner:
    """Which phase it is in follows from its counts of steps, so a resumed run goes on in it.

    Each of several learners takes a stretch of the demonstrations. If `resume` is given others,
    they replace those in replay, and imitation begins again.
    """

    def __init__(
        self, learner: GradientLearner, network: KerasNetwork, recorded: Recorded | None
    ) -> None:
        s, replicas = self._settings, self._replicas = learner.settings, learner.replicas
        self._learner, self._prepared, self._owed = learner, 0, 0.0
        self._preparation, self._recorded, self._replay = 0, None, None
        self._began = 0  # the env steps before imitation of these demonstrations
        self._fingerprints = np.zeros(0, np.int64)
        self._stored_fingerprints: Array | None = None  # of the checkpoint's demonstrations
        self._range_check: RangeCheck | None = None
        self._parts = len(network.spec.env.parts)
        slots = 0
        if recorded is not None:
            self._fingerprints = fingerprints.of_record(recorded)
            self._preparation = self._whole_preparation
            if replicas.position == 0:
                source = str(s.demonstrations)
                self._range_check = RangeCheck(source, recorded, network.spec.env.parts)
            self._recorded = own = as_trajectory(recorded, replicas.position, replicas.size)
            slots = own.env_steps + len(own.final_steps.episode_start) + 1
            if isinstance(learner, ReplayLearner) and recorded.has_rewards:
                self._replay = learner
                self._renewal = self._steps_between_renewals(recorded)
        self._first_advised: list[Trajectory] = []
        self._tells = replicas.position == 0
        if s.teacher is not None:  # a step takes at most two slots
            one_round = replicas.actors * s.rows_per_actor * schedule_of(s).rollout_length
            slots += 2 * (min(s.latest_imitation_end, _MOST_ADVICE) + 2 * one_round)
        self._imitation = Imitation(s, network, replicas, slots)
        self._pure: PureImitation | None = None

    def __getattr__(self, name: str) -> Any:
        return getattr(self._learner, name)

    def _steps_between_renewals(self, recorded: Recorded) -> int:
        """Replay is a ring, so demonstrations are added again when it has come round."""
        check_room(capacity := self._settings.buffer_capacity, recorded, self._replicas)
        return max(1, (capacity - recorded.slots) * len(recorded.action) // recorded.slots)

    @property
    def updates(self) -> int:
        return self._learner.updates + self._imitation.trainer.updates

    @property
    def _whole_preparation(self) -> int:
        return int(np.clip(len(self._fingerprints), *_PREPARATION))

    @property
    def is_preparing(self) -> bool:
        return self._prepared < self._preparation

    @property
    def pull(self) -> float:
        """Of imitation: 1 for `teacher_steps`, and then falling to 0."""
        s, steps = self._settings, self._learner.env_steps - self._began
        full, end = s.teacher_steps, s.imitation_ends
        if self._began and s.imitation_steps == AUTO and s.training_steps:  # in what is left
            end = min(end, max(0, s.training_steps - self._began))
            full = min(full, end // 4)
        return min(1.0, max(0, end - steps) / max(end - full, 1))

    def add(self, actor: int, trajectory: Trajectory) -> None:
        self._learner.add(actor, trajectory)
        if self._range_check is not None:
            self._range_check.add(trajectory)
        if trajectory.advice is not None:
            with self._learner.stopwatch.during("sampling"):
                self._imitation.add(actor, trajectory)
            if not self._learner.env_steps:
                self._first_advised.append(trajectory)

    def learn(self) -> None:
        # Critics that have seen only good control do not know what is dangerous.
        self._learner.fade_in = 0.0 if self.is_preparing else (1 - self.pull) ** 2
        if self.is_preparing:
            self._prepare()
            return
        before, pull = self._learner.env_steps, self.pull
        if not before and self._settings.teacher is not None:
            self._begin()
        self._learner.learn()
        after = self._learner.env_steps
        if self._replay and self._recorded and before // self._renewal < after // self._renewal:
            self._replay.add_demonstrations(self._recorded)
        if pull:
            rate = _AT_FIRST if before < self._settings.driven_steps else _LATER
            self._imitate(rate * (after - before), pull)
        if self._range_check is not None:
            self._range_check.judge_rollouts(self._settings.teacher_steps)

    def try_update(self) -> None:
        learner = self._learner
        learner.try_update()
        if self._may_imitate and needs_trial(self._settings, learner.blueprint):
            made_up = learner.made_up_rollout(SMALL_ROLLOUT)
            self._imitation.try_update(made_up, learner.normalizer.flat)

    def _begin(self) -> None:
        """Imitation starts at once, while PPO would scale its inputs only after a whole round."""
        s, rollouts, self._first_advised = self._settings, self._first_advised, []
        if not isinstance(self._learner, ReplayLearner):
            self._learner.normalizer.update_inputs(rollouts)
        envs = self._replicas.actors * s.rows_per_actor
        if self._tells and rollouts and 0 < s.teacher_steps < _FEWEST_DRIVEN * envs:
            tell(
                f"teacher_steps and imitation_steps count the steps of all {envs:,} envs, so the "
                "teacher may see only how episodes begin. Raise them, or use fewer envs."
            )
        self._check_advice(rollouts[:1])

    def _check_advice(self, advised: Sequence[Trajectory]) -> None:
        for rollout in advised:
            assert rollout.advice is not None
            if (
                self._tells
                and rollout.advice.dtype.kind == "f"
                and abs(rollout.advice).max() > _FAR
            ):
                tell(
                    "The taught actions are large, and their Box has no bounds by which to scale "
                    "them, so the policy will hardly learn them. Give it the actuators' limits."
                )

    def _prepare(self) -> None:
        """A little at a time, so that the run can be saved and stopped."""
        assert self._recorded is not None
        if not self._prepared:
            self._take_in(self._recorded)
        self._prepared += _PREPARED_AT_ONCE
        if self._replay is not None:
            self._replay.learn_for(_PREPARED_AT_ONCE)
        self._imitate(_AT_FIRST * _PREPARED_AT_ONCE, 1.0)

    def _take_in(self, recorded: Trajectory) -> None:
        self._check_advice([recorded])
        normalizer = self._learner.normalizer
        normalizer.update_rewards([recorded])  # which passes over NaN
        normalizer.update_inputs([recorded])
        self._store(recorded)

    def _store(self, recorded: Trajectory) -> None:
        self._imitation.add(RECORDED, recorded)
        if self._replay is not None:
            self._replay.add_demonstrations(recorded)

    def _imitate(self, updates: float, pull: float) -> None:
        learner, imitation = self._learner, self._imitation
        whole, self._owed = divmod(self._owed + updates, UPDATE_BLOCK)
        if not (blocks := int(whole)):
            return
        statistics = learner.normalizer.flat
        unit = 1 / learner.normalizer.get("previous_reward/scale")
        rate = pull * learning_rate_factor(self._settings, learner.env_steps)
        imitation.trainer.replace_weights(learner.trainer.weights)
        loss = imitation.train(imitation.trainer, blocks, statistics, unit, rate)
        learner.adopt(imitation.trainer.weights, blocks * UPDATE_BLOCK)
        learner.metrics.add({"imitation_loss": loss, "imitation_pull": pull})
        version = self.updates - 1  # which no policy has, as a block of updates has just passed it
        if self._pure is not None:
            imitation.train(self._pure.trainer, blocks, statistics, unit, rate)
            self._pure.publish(blocks * UPDATE_BLOCK, version, statistics)
        elif not self.is_preparing and learner.env_steps >= self._settings.driven_steps:
            self._pure = PureImitation(imitation.trainer, self.policy()._replace(version=version))

    def imitation(self) -> Snapshot | None:
        """There is one from when the policy first acts. It improves until imitation has faded."""
        return None if self._pure is None else self._pure.snapshot

    def snapshot(self) -> Snapshot:
        return self._learner.snapshot()._replace(version=self.updates)

    def policy(self) -> Snapshot:
        return self._learner.policy()._replace(version=self.updates)

    def get_state(self) -> dict[str, Array]:
        own = {"prepared": np.array(self._prepared), "updates_owed": np.array(self._owed)}
        own["preparation"] = np.array(self._preparation)  # as the record may have grown
        if self._recorded is not None:
            in_doubt = self._range_check is not None and not self._range_check.is_over
            own |= {"began": np.array(self._began), "fingerprints": self._fingerprints}
            own["ranges_in_doubt"] = np.array(in_doubt)
        own |= self._imitation.trainer.get_state()
        pure = self._pure.get_state() if self._pure else {}
        return self._learner.get_state() | _marked(own) | _marked(pure, _PURE_PREFIX)

    def set_state(self, stored: Mapping[str, Array]) -> None:
        self._learner.set_state(stored)
        self._imitation.trainer.set_state(own := _own(stored))
        self._prepared, self._owed = int(own["prepared"]), float(own["updates_owed"])
        self._preparation = int(own["preparation"])
        self._began, self._stored_fingerprints = int(own.get("began", 0)), own.get("fingerprints")
        if self._range_check is not None and not own.get("ranges_in_doubt", False):
            self._range_check.is_over = True
        pure = _own(stored, _PURE_PREFIX)
        self._pure = PureImitation.from_state(self._imitation.trainer, pure) if pure else None

    def get_replay(self) -> Arrays:
        own = self._imitation.get_replay() if self._may_imitate else {}
        return {**self._learner.get_replay(), **_marked(own)}

    def set_replay(self, replays: Sequence[Mapping[str, Array]]) -> None:
        """Call it after `set_state`."""
        advised = [own for replay in replays if (own := _own(replay))]
        earlier = self._earlier_demonstrations(replays, advised)
        if is_other := earlier is not None and not np.array_equal(earlier, self._fingerprints):
            assert earlier is not None
            advised = [fingerprints.without(x, self._parts, earlier) for x in advised]
            if isinstance(self._learner, ReplayLearner):
                replays = [fingerprints.without(x, self._parts, earlier) for x in replays]
            if not fingerprints.has_all_steps(self._fingerprints, earlier):
                self._begin_again()
        self._learner.set_replay(replays)
        if self._may_imitate and advised:
            self._imitation.set_replay(advised)
        if self._recorded and self._prepared:
            if is_other:
                self._store(self._recorded)
            elif self._may_imitate and len(replays) != self._replicas.size:
                self._imitation.add(RECORDED, self._recorded)  # replay is shared in whole episodes

    def _earlier_demonstrations(
        self, replays: Sequence[Mapping[str, Array]], advised: Sequence[Mapping[str, Array]]
    ) -> Array | None:
        """The fingerprints of those that the checkpoint has learned from, if they can be known."""
        if self._recorded is None or self._stored_fingerprints is not None:
            return self._stored_fingerprints
        if not self._prepared:
            return np.zeros(1, np.int64)  # which match none
        # Format 2 has none, but with one learner its replays begin with the demonstrations.
        if len(replays) > 1:
            return None
        if advised and self._settings.teacher is None:
            return fingerprints.of_replay(advised[0], self._parts)
        if isinstance(self._learner, ReplayLearner):
            (replay,), capacity = replays, self._settings.buffer_capacity
            count = fingerprints.transitions_in(replay) - self._learner.env_steps
            if count > 0 and len(replay["following"]) < capacity:
                first = fingerprints.of_replay(replay, self._parts, count)
                # They may end with a few of the env's steps, which had yet to be counted.
                own = self._fingerprints
                return own if np.array_equal(first[: len(own)], own) else first
        return None

    def _begin_again(self) -> None:
        """The weights and the env's steps are kept."""
        if self._tells and self._prepared:
            tell(
                "The demonstrations differ from those that the run has learned from. They replace "
                "them, and the policy is trained to repeat them before the run goes on."
            )
        self._learner.forget_scales()
        self._began, self._prepared, self._pure = self._learner.env_steps, 0, None
        self._preparation = self._whole_preparation
        if self._range_check is not None:
            self._range_check.is_over = False

    @property
    def _may_imitate(self) -> bool:
        """Now, or after `resume` has made the run longer."""
        steps = self._learner.env_steps - self._began
        return self.is_preparing or steps < self._settings.latest_imitation_end


def _marked(arrays: Mapping[str, T], prefix: str = _PREFIX) -> dict[str, T]:
    return {prefix + name: array for name, array in arrays.items()}


def _own(stored: Mapping[str, Array], prefix: str = _PREFIX) -> dict[str, Array]:
    return {name.removeprefix(prefix): x for name, x in stored.items() if name.startswith(prefix)}
