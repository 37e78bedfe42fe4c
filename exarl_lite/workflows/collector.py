"""Steps an actor's envs under its behaviour, and packs the result as a trajectory."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from exarl_lite.agents.behaviours import Behaviour
from exarl_lite.envs.batched import BatchedEnv, Episode
from exarl_lite.envs.meter import OutOfSteps
from exarl_lite.models.numpy.layers import Outputs
from exarl_lite.models.numpy.network import NumpyNetwork
from exarl_lite.models.request import VALUE
from exarl_lite.stopwatch import Stopwatch
from exarl_lite.trajectory import Array, Timesteps, Trajectory, concatenate, stack_in_time
from exarl_lite.workflows.players import Controller
from exarl_lite.workflows.stepping import Stepper
from exarl_lite.workflows.watchdog import Signalled


class Teacher(NamedTuple):
    controller: Controller
    drives_until: int  # env steps of the run
    advises_until: int


class _Rollout:
    """A rollout while it is collected. Its lists have an entry per step."""

    def __init__(self, envs: BatchedEnv, time: int) -> None:
        shape = len(envs.current.episode_start), time
        self.valid = None if envs.playing is None else np.zeros(shape, bool)
        self.first_episode_step = np.array(envs.episode_steps(), np.int32)
        self.steps: list[Timesteps] = []
        self.outputs: list[Outputs] = []
        self.states: dict[int, Array] = {}  # on entering a step
        self.terminated, self.truncated = np.zeros(shape, bool), np.zeros(shape, bool)
        self.final_value = np.zeros(shape, np.float32)
        self.finals: dict[tuple[int, int], Timesteps] = {}
        self.restarted = np.zeros(shape[0], bool)
        self.episodes: list[tuple[int, Episode]] = []
        self.advice: dict[int, Array] = {}  # by step

    def shorten(self, time: int) -> None:
        del self.steps[time:]
        self.terminated, self.truncated = self.terminated[:, :time], self.truncated[:, :time]
        self.final_value = self.final_value[:, :time]
        self.valid = None if self.valid is None else self.valid[:, :time]
        self.finals = {(env, t): step for (env, t), step in self.finals.items() if t < time}

    def episode_step(self, episode_start: Array) -> Array:
        time = np.arange(episode_start.shape[1], dtype=np.int32)
        if not np.count_nonzero(episode_start):
            return time + self.first_episode_step[:, None]
        began = np.where(episode_start, time, -self.first_episode_step[:, None])
        return time - np.maximum.accumulate(began, axis=1)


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
        self._out_of_step = False  # some envs have taken a step that the others have not
        self._stepper = Stepper(envs, network, self._act, self._cut_off, stopwatch.switch)

    def collect(
        self, env_steps: int, length: int | None = None
    ) -> tuple[Trajectory | None, tuple[tuple[int, Episode], ...]]:
        """A rollout that is cut short keeps the steps that all its envs have taken."""
        envs, length = self._envs, length or self._behaviour.schedule.rollout_length
        self._behaviour.begin_rollout(env_steps, self._network.statistics)
        rollout = self._rollout = _Rollout(envs, length)
        self._env_steps = env_steps
        if self._teacher is not None and env_steps >= self._teacher.drives_until:
            self._teacher.controller.stop_driving()
        if self._teacher is not None and env_steps >= self._teacher.advises_until:
            self._teacher = None
        try:
            if self._out_of_step:
                envs.reset([None] * envs.size)
                rollout = self._rollout = _Rollout(envs, length)
                rollout.restarted[:], self._out_of_step = True, False
            self._fill(rollout, length)
        except (Signalled, OutOfSteps):
            self._out_of_step = True
            rollout.shorten(len(rollout.outputs))
        if not rollout.outputs:
            return None, ()
        rollout.steps.append(envs.current)
        return self._packed(rollout), tuple(rollout.episodes)

    def _fill(self, rollout: _Rollout, length: int) -> None:
        stepper, size, taken = self._stepper, len(rollout.restarted), 0
        interval = self._network.state_size and self._behaviour.schedule.state_interval
        for t in range(length):
            if interval and t % interval == 0:
                rollout.states[t] = stepper.state
            endings, acted = stepper.step(), size
            if rollout.valid is not None:
                rollout.valid[:, t] = stepper.acted
                acted = int(np.count_nonzero(rollout.valid[:, t]))
            for env, final_step, terminated, episode, _ in endings:
                rollout.finals[env, t] = final_step
                (rollout.terminated if terminated else rollout.truncated)[env, t] = True
                if not terminated and VALUE in stepper.outputs:
                    # Only the actor has the state in which the episode's last step is seen.
                    last, _ = self._network(final_step, stepper.state[env : env + 1])
                    rollout.final_value[env, t] = last[VALUE].item()
                if episode is not None:
                    rollout.episodes.append((taken + min(env + 1, acted), episode))
            taken += acted
            rollout.steps.append(stepper.seen)
            rollout.outputs.append(stepper.outputs)

    def _act(self, outputs: Outputs, action_mask: Array) -> Array:
        t = len(self._rollout.steps)
        if self._teacher is not None:
            outputs = self._stepper.outputs = self._advised(self._teacher, t, outputs)
        return self._behaviour.act(t, outputs, self._stepper.seen)

    def _advised(self, teacher: Teacher, t: int, outputs: Outputs) -> Outputs:
        """The teacher has a memory of its own, so it is asked just once about each step."""
        seen, advice = self._stepper.seen, self._rollout.advice
        if restarted := self._restarted:
            rows = slice(restarted[0], restarted[-1] + 1)
            advice[t][rows] = teacher.controller.advice_at(seen, rows)[rows]
            restarted.clear()
        else:
            advice[t] = teacher.controller.advice_at(seen)
        if self._env_steps >= teacher.drives_until:
            return outputs
        return self._network.distribution.centred_on(outputs, advice[t])

    def _cut_off(self, env: int) -> None:
        """An env was rebuilt in place of taking this step.

        The broken episode ends before that step, like one that reached a time limit.
        """
        rollout, seen, outputs = self._rollout, self._stepper.seen, self._stepper.outputs
        t = len(rollout.steps)
        if self._teacher is not None:
            self._restarted.append(env)
        if t == 0:
            rollout.restarted[env] = True
        elif not seen.episode_start[env]:
            rollout.truncated[env, t - 1] = True
            rollout.finals[env, t - 1] = seen.select([env])
            if VALUE in outputs:
                rollout.final_value[env, t - 1] = outputs[VALUE][env, 0]

    def _packed(self, rollout: _Rollout) -> Trajectory:
        steps = stack_in_time(rollout.steps)
        action, reward = steps.previous_action[:, 1:], steps.previous_reward[:, 1:].copy()
        if rollout.finals:
            final_steps = concatenate([rollout.finals[key] for key in sorted(rollout.finals)])
            reward[rollout.terminated | rollout.truncated] = final_steps.previous_reward
        else:
            final_steps = self._no_steps
        episode_step = rollout.episode_step(steps.episode_start[:, :-1])
        has_state, kept = np.zeros(reward.shape, bool), []
        if rollout.states:
            has_state = self._behaviour.schedule.keeps_state(episode_step)
            kept = [rollout.states[t][env] for env, t in np.argwhere(has_state).tolist()]
        advice = list(rollout.advice.values())[: reward.shape[1]]
        return Trajectory(
            steps=steps,
            action=action,
            reward=reward,
            terminated=rollout.terminated,
            truncated=rollout.truncated,
            episode_step=episode_step,
            log_prob=self._behaviour.log_prob(rollout.outputs, steps.action_mask[:, :-1], action),
            final_steps=final_steps,
            final_value=rollout.final_value,
            has_state=has_state,
            state=np.array(kept, np.float32).reshape(len(kept), self._network.state_size),
            restarted=rollout.restarted,
            policy_version=self._network.version,
            discount_index=self._behaviour.discount_index[:, : reward.shape[1]],
            valid=rollout.valid,
            advice=np.stack(advice, axis=1) if advice else None,
        )
