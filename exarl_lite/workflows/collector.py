"""Steps an actor's envs under its behaviour, and packs the result as a trajectory."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from exarl_lite.agents.behaviours import Behaviour
from exarl_lite.envs.batched import BatchedEnv, Ending, Episode, UnfinishedStep
from exarl_lite.envs.control.batched import ControlledEnvs
from exarl_lite.envs.observations import LARGEST_FLOAT32
from exarl_lite.errors import UsageError
from exarl_lite.models.layout import Snapshot
from exarl_lite.models.numpy.layers import Outputs
from exarl_lite.models.numpy.network import NumpyNetwork
from exarl_lite.models.request import VALUE
from exarl_lite.stopwatch import Stopwatch
from exarl_lite.trajectory import ADVICE, Array, Timesteps, Trajectory, concatenate, stack_in_time
from exarl_lite.workflows.controller import Controller
from exarl_lite.workflows.stepping import Stepper


class Teacher(NamedTuple):
    controller: Controller
    drives_until: int  # env steps of the run
    advises_until: int


class Collected(NamedTuple):
    """A rollout's steps from `start` on."""

    start: int
    whole_steps: Trajectory | None  # those that all envs have taken
    last_step: Trajectory | None  # one more, which only its `valid` rows have taken
    first_episode: int  # the rollout had so many before those that follow
    episodes: tuple[tuple[int, Episode], ...]  # each with the rollout's steps up to its end

    @property
    def is_empty(self) -> bool:
        return self.whole_steps is None and self.last_step is None and not self.episodes


class _Rollout:
    """A rollout while it is collected. Its lists have an entry per step."""

    def __init__(self, first_episode_step: Sequence[int], time: int, *, rows_wait: bool) -> None:
        shape = len(first_episode_step), time
        self.valid = np.zeros(shape, bool) if rows_wait else None
        self.first_episode_step = np.array(first_episode_step, np.int32)
        self.steps: list[Timesteps] = []
        self.outputs: list[Outputs] = []
        self.states: dict[int, Array] = {}  # on entering a step
        self.terminated, self.truncated = np.zeros(shape, bool), np.zeros(shape, bool)
        self.final_value = np.zeros(shape, np.float32)
        self.finals: dict[tuple[int, int], Timesteps] = {}
        self.restarted = np.zeros(shape[0], bool)
        self.episodes: list[tuple[int, Episode]] = []
        self.extras: dict[str, Array] = {}  # see `Trajectory`; filled as the steps are taken
        self.durations: dict[int, Array] = {}  # by step, where an env reported any
        # The first step and the first episode that are new, or changed, since `Collector.news`.
        self.unread = self.unread_episode = 0

    def env_steps(self, time: int) -> int:
        """The env steps that were taken before step `time`."""
        if self.valid is None:
            return time * len(self.restarted)
        return int(np.count_nonzero(self.valid[:, :time]))

    def episode_step(self, episode_start: Array) -> Array:
        time = np.arange(episode_start.shape[1], dtype=np.int32)
        if not np.count_nonzero(episode_start):
            return time + self.first_episode_step[:, None]
        began = np.where(episode_start, time, -self.first_episode_step[:, None])
        return time - np.maximum.accumulate(began, axis=1)

    def episode_starts(self, following: Timesteps) -> Array:
        """(envs, time + 1), with `following` as the step after its last."""
        return np.array([step.episode_start for step in (*self.steps, following)]).T


class Collector:
    """Episodes and the model's state run on from one rollout to the next."""

    def __init__(
        self,
        envs: BatchedEnv,
        network: NumpyNetwork,
        behaviour: Behaviour,
        stopwatch: Stopwatch,
        teacher: Teacher | None = None,
    ) -> None:
        self._teacher, self._restarted = teacher, list[int]()
        self._envs, self._network, self._behaviour = envs, network, behaviour
        self._no_steps = envs.current.select(np.s_[:0])
        self._was_cut_short = False  # so some envs may have taken a step that the others have not
        self._rollout: _Rollout | None = None
        self._statistics: Array | None = None  # of the latest rollout
        self._info_keys = behaviour.schedule.info_keys
        self._unseen_keys, self._excess = set(self._info_keys), behaviour.schedule.excess
        self._has_numbers = bool(self._info_keys or self._excess)
        policy = functools.partial(network, with_value=False)  # only a cut-off episode needs that
        state = network.initial_state(len(envs.current.episode_start))
        self._stepper = Stepper(envs, policy, state, self._act, self._cut_off, stopwatch.switch)

    def collect(self, env_steps: int, length: int | None = None) -> None:
        """One rollout, which `result` then gives. Whatever is raised, the steps so far are kept."""
        envs, length = self._envs, length or self._behaviour.schedule.rollout_length
        self._rollout, self._env_steps = None, env_steps
        self._behaviour.begin_rollout(env_steps, self._network.statistics)
        if self._teacher is not None and env_steps >= self._teacher.drives_until:
            self._teacher.controller.end_clipping_check()  # as an integrator may now wind up
        if self._teacher is not None and env_steps >= self._teacher.advises_until:
            self._teacher = None
        starts_afresh, self._was_cut_short = self._was_cut_short, True
        if starts_afresh:
            envs.reset([None] * envs.size)
        rollout = _Rollout(envs.episode_steps(), length, rows_wait=envs.playing is not None)
        if starts_afresh:
            rollout.restarted[:] = True
        rollout.extras |= self._behaviour.extras
        shape = rollout.terminated.shape
        for key in (*self._info_keys, *self._excess):
            rollout.extras[key] = np.full(shape, np.nan, np.float32)
        if self._teacher is not None:
            rollout.extras[ADVICE] = np.zeros((*shape, envs.actions.dimensions), envs.actions.dtype)
        self._rollout = rollout
        self._fill(rollout, length)
        self._was_cut_short = False

    def load(self, snapshot: Snapshot) -> None:
        self._network.load(snapshot)
        if self._statistics is not None:
            self._stepper.state = self._network.carried_over(self._stepper.state, self._statistics)
        self._statistics = snapshot.statistics

    def result(self) -> Collected:
        """The latest rollout, as far as it has got. It is given only once."""
        collected, self._rollout = self._since(0, 0), None
        return collected

    def news(self, *, from_start: bool = False) -> Collected:
        """What the latest rollout has gained since the last call. It may be under way."""
        if (rollout := self._rollout) is None:
            return self.result()
        news = self._since(*(0, 0) if from_start else (rollout.unread, rollout.unread_episode))
        rollout.unread, rollout.unread_episode = len(rollout.steps), len(rollout.episodes)
        return news

    def _since(self, start: int, first_episode: int) -> Collected:
        if (rollout := self._rollout) is None:
            return Collected(0, None, None, 0, ())
        time, last_step, episodes = len(rollout.steps), None, rollout.episodes
        if self._was_cut_short:  # or is under way
            self._note_crashes(rollout, time)
            if (step := self._envs.unfinished_step()) is not None:
                last_step, ended = self._last_step(rollout, step)
                episodes = [*episodes, *((rollout.env_steps(time) + n, x) for n, x in ended)]
        whole = self._packed(rollout, start, self._envs.current) if time > start else None
        return Collected(start, whole, last_step, first_episode, tuple(episodes[first_episode:]))

    def _fill(self, rollout: _Rollout, length: int) -> None:
        stepper, envs = self._stepper, self._envs
        interval = self._network.state_size and self._behaviour.schedule.state_interval
        for t in range(length):
            if interval and t % interval == 0:
                rollout.states[t] = stepper.state
            endings = stepper.step()
            if rollout.valid is not None:
                rollout.valid[:, t] = stepper.acted
            if envs.crashed:
                self._note_crashes(rollout, t)
            if endings:
                self._note_endings(rollout, t, endings, stepper.state)
            if envs.duration is not None:
                rollout.durations[t] = envs.duration
            rollout.steps.append(stepper.seen)
            rollout.outputs.append(stepper.outputs)
            if self._has_numbers:
                self._note_info(rollout, t, range(len(rollout.restarted)))
                self._refuse_unseen_keys(endings)

    def _note_info(self, rollout: _Rollout, t: int, rows: Iterable[int]) -> None:
        for row in rows:
            for name, excess in zip(self._excess, self._envs.excess_of(row), strict=False):
                rollout.extras[name][row, t] = excess
            info = self._envs.info_of(row) if self._info_keys else {}
            for key in info.keys() & self._info_keys:
                rollout.extras[key][row, t] = min(max(info[key], -LARGEST_FLOAT32), LARGEST_FLOAT32)
                self._unseen_keys.discard(key)

    def _refuse_unseen_keys(self, endings: Sequence[Ending]) -> None:
        """A key that a whole episode never gave is probably misspelt."""
        for episode in (x.episode for x in endings if x.episode and not x.episode.crash):
            if self._unseen_keys:
                raise UsageError(
                    f"The agent's info_keys has {min(self._unseen_keys)!r}, but in a whole episode "
                    f"the env's info had no such number. It had {list(episode.info)}."
                )

    def _note_crashes(self, rollout: _Rollout, t: int) -> None:
        rollout.episodes += [(rollout.env_steps(t), episode) for episode in self._envs.crashed]
        self._envs.crashed.clear()

    def _note_endings(
        self, rollout: _Rollout, t: int, endings: Sequence[Ending], next_state: Array
    ) -> None:
        before, after = rollout.env_steps(t), rollout.env_steps(t + 1)
        for env, final_step, terminated, episode, _ in endings:
            rollout.finals[env, t] = final_step
            (rollout.terminated if terminated else rollout.truncated)[env, t] = True
            if not terminated:
                rollout.final_value[env, t] = self._value_of(final_step, next_state[env])
            if episode is not None:
                rollout.episodes.append((min(before + env + 1, after), episode))

    def _value_of(self, last_step: Timesteps, state: Array) -> float:
        """Only the actor has the state in which an episode's last step is seen."""
        if VALUE not in self._network.blueprint.spec.heads:
            return 0.0
        return float(self._network(last_step, state[None])[0][VALUE].item())

    def _last_step(
        self, rollout: _Rollout, step: UnfinishedStep
    ) -> tuple[Trajectory | None, list[tuple[int, Episode]]]:
        """As a rollout of its own, in which the rows that did not step wait. With its episodes."""
        stepper, t = self._stepper, len(rollout.steps)
        stepped = step.stepped if stepper.acted is None else step.stepped & stepper.acted
        if not stepped.any():
            return None, []
        episode_step = rollout.episode_step(rollout.episode_starts(stepper.seen))[:, -1]
        one = _Rollout(episode_step.tolist(), 1, rows_wait=True)
        one.valid, one.outputs = stepped[:, None], [stepper.outputs]
        one.steps = [stepper.seen._replace(episode_start=stepper.seen.episode_start | ~stepped)]
        one.restarted = rollout.restarted & (t == 0)
        if rollout.states:
            one.states[0] = stepper.state
        one.extras = {name: x[:, t : t + 1].copy() for name, x in rollout.extras.items()}
        if self._has_numbers:
            self._note_info(one, 0, stepped.nonzero()[0].tolist())
        if self._envs.duration is not None:
            one.durations[0] = self._envs.duration
        self._note_endings(one, 0, step.endings, stepper.next_state)
        after = step.steps._replace(
            previous_action=np.where(stepped[:, None], step.steps.previous_action, self._action),
            previous_reward=step.steps.previous_reward * stepped,
            episode_start=step.steps.episode_start | ~stepped,
        )
        return self._packed(one, 0, after), one.episodes

    def _act(self, outputs: Outputs, action_mask: Array) -> Array:
        rollout = self._rollout
        assert rollout is not None
        if self._teacher is not None:
            outputs = self._stepper.outputs = self._advised(self._teacher, rollout, outputs)
        self._action = self._behaviour.act(len(rollout.steps), outputs, self._stepper.seen)
        return self._action

    def _advised(self, teacher: Teacher, rollout: _Rollout, outputs: Outputs) -> Outputs:
        """The teacher has a memory of its own, so it is asked just once about each step."""
        seen, advice, t = self._stepper.seen, rollout.extras[ADVICE], len(rollout.steps)
        if restarted := self._restarted:
            rows = slice(restarted[0], restarted[-1] + 1)
            advice[rows, t] = self._advice(teacher, seen, rows)[rows]
            restarted.clear()
        else:
            advice[:, t] = self._advice(teacher, seen, slice(None))
        distribution, action = self._network.distribution, advice[:, t]
        if (since := self._env_steps - teacher.drives_until) >= 0:
            if not self._behaviour.schedule.learns_model:
                return outputs
            share = since / (teacher.advises_until - teacher.drives_until)
            action = action + share * (distribution.best(outputs, seen.action_mask) - action)
        return distribution.centred_on(outputs, action)

    def _advice(self, teacher: Teacher, seen: Timesteps, rows: slice) -> Array:
        envs: object = self._envs
        if not isinstance(envs, ControlledEnvs):
            return teacher.controller.advice_at(seen, rows)
        if envs.control.spec.residual:  # the envs have asked the teacher already
            return np.zeros_like(seen.previous_action)
        return envs.own_actions(teacher.controller.advice_at(seen, rows))

    def _cut_off(self, env: int) -> None:
        """An env was rebuilt in place of taking this step.

        The broken episode ends before that step, like one that reached a time limit.
        """
        rollout, seen = self._rollout, self._stepper.seen
        assert rollout is not None
        t = len(rollout.steps)
        rollout.unread = min(rollout.unread, max(0, t - 1))
        if self._teacher is not None:
            self._restarted.append(env)
        if t == 0:
            rollout.restarted[env] = True
        elif not seen.episode_start[env]:
            rollout.truncated[env, t - 1] = True
            last_step = rollout.finals[env, t - 1] = seen.select([env])
            rollout.final_value[env, t - 1] = self._value_of(last_step, self._stepper.state[env])

    def _packed(self, rollout: _Rollout, start: int, following: Timesteps) -> Trajectory:
        """The steps from `start` on. `following` is what the last of them led to."""
        steps, stop = stack_in_time([*rollout.steps[start:], following]), len(rollout.steps)
        span = slice(None), slice(start, stop)
        action, reward = steps.previous_action[:, 1:], steps.previous_reward[:, 1:].copy()
        terminated, truncated = rollout.terminated[span], rollout.truncated[span]
        final_steps = self._no_steps
        if rollout.finals and (ends := sorted(x for x in rollout.finals if start <= x[1] < stop)):
            final_steps = concatenate([rollout.finals[key] for key in ends])
            reward[terminated | truncated] = final_steps.previous_reward
        starts = rollout.episode_starts(following) if start else steps.episode_start
        episode_step = rollout.episode_step(starts[:, :-1])
        has_state, kept = np.zeros(reward.shape, bool), []
        if rollout.states:
            has_state = self._behaviour.schedule.keeps_state(episode_step)[span]
            kept = [rollout.states[start + t][env] for env, t in np.argwhere(has_state).tolist()]
        duration = None
        if rollout.durations:
            usual = np.ones(len(reward), np.float32)
            duration = np.stack([rollout.durations.get(t, usual) for t in range(start, stop)], 1)
        outputs, masks = rollout.outputs[start:], steps.action_mask[:, :-1]
        return Trajectory(
            steps=steps,
            action=action,
            reward=reward,
            terminated=terminated,
            truncated=truncated,
            episode_step=episode_step[span],
            log_prob=self._behaviour.log_prob(outputs, masks, action),
            final_steps=final_steps,
            final_value=rollout.final_value[span],
            has_state=has_state,
            state=np.array(kept, np.float32).reshape(len(kept), self._network.state_size),
            restarted=rollout.restarted if not start else np.zeros_like(rollout.restarted),
            policy_version=self._network.version,
            valid=None if rollout.valid is None else rollout.valid[span],
            duration=duration,
            extras={name: x[span] for name, x in rollout.extras.items()},
        )
