"""Steps an actor's envs under its behaviour, and packs the result as a trajectory."""

from __future__ import annotations

import numpy as np

from exarl_lite.agents.protocols import Behaviour
from exarl_lite.envs.serial import EnvGroup
from exarl_lite.models.numpy.network import NumpyNetwork, Outputs
from exarl_lite.stopwatch import Stopwatch
from exarl_lite.trajectory import Array, Timesteps, Trajectory, concatenate, stack_in_time
from exarl_lite.workflows.messages import Episode, Experience


class _Rollout:
    """A rollout while it is collected. Its lists have an entry per step."""

    def __init__(self, group: EnvGroup, time: int) -> None:
        shape = len(group.envs), time
        self.first_episode_step = np.array([env.episode_steps for env in group.envs], np.int32)
        self.steps = [group.current]
        self.outputs: list[Outputs] = []
        self.states: dict[int, Array] = {}  # on entering a step
        self.terminated, self.truncated = np.zeros(shape, bool), np.zeros(shape, bool)
        self.final_value = np.zeros(shape, np.float32)
        self.finals: dict[tuple[int, int], Timesteps] = {}
        self.restarted = np.zeros(len(group.envs), bool)
        self.episodes: list[Episode] = []

    def episode_step(self, episode_start: Array) -> Array:
        time = np.arange(episode_start.shape[1], dtype=np.int32)
        if not np.count_nonzero(episode_start):
            return time + self.first_episode_step[:, None]
        began = np.where(episode_start, time, -self.first_episode_step[:, None])
        return time - np.maximum.accumulate(began, axis=1)


class Collector:
    """Episodes and the model's state run on from one rollout to the next."""

    def __init__(
        self, group: EnvGroup, network: NumpyNetwork, behaviour: Behaviour, stopwatch: Stopwatch
    ) -> None:
        self._group, self._network, self._behaviour = group, network, behaviour
        self._stopwatch = stopwatch
        self._no_steps = group.current.select(np.s_[:0])
        self._state = self._next_state = network.initial_state(len(group.envs))

    def collect(self, env_steps: int) -> Experience:
        group, network, behaviour = self._group, self._network, self._behaviour
        behaviour.begin_rollout(env_steps)
        rollout = self._rollout = _Rollout(group, behaviour.rollout_length)
        interval, switch = network.state_size and behaviour.state_interval, self._stopwatch.switch

        for t in range(behaviour.rollout_length):
            if interval and t % interval == 0:
                rollout.states[t] = self._state
            outputs, self._next_state = network(group.current, self._state)
            rollout.outputs.append(outputs)
            action = behaviour.act(t, outputs, group.current.action_mask)
            switch("env")
            endings = group.step(action, self._start_over)
            switch("acting")
            self._state = self._next_state
            for env, final_step, is_terminal, episode_return, length in endings:
                rollout.finals[env, t] = final_step
                (rollout.terminated if is_terminal else rollout.truncated)[env, t] = True
                if not is_terminal and "value" in outputs:
                    # Only the actor has the state in which the episode's last step is seen.
                    last, _ = network(final_step, self._state[env : env + 1])
                    rollout.final_value[env, t] = last["value"].item()
                rollout.episodes.append(Episode(t * len(action) + env + 1, episode_return, length))
            rollout.steps.append(group.current)
        return Experience(self._packed(rollout), tuple(rollout.episodes))

    def _start_over(self, env: int, first_step: Timesteps) -> Array:
        """An env was rebuilt in place of taking this step. Returns its new action.

        The broken episode is cut off before that step, like one that reached a time limit.
        """
        rollout = self._rollout
        t, before = len(rollout.steps) - 1, rollout.steps[-1]
        if t == 0:
            rollout.restarted[env] = True
        elif not before.episode_start[env]:
            rollout.truncated[env, t - 1] = True
            rollout.finals[env, t - 1] = before.select([env])
            if "value" in rollout.outputs[t]:
                rollout.final_value[env, t - 1] = rollout.outputs[t]["value"][env, 0]
        rollout.steps[t] = now = before.map(np.copy)
        first_step = first_step._replace(previous_action=before.previous_action[env : env + 1])
        for batch, row in zip(now.arrays(), first_step.arrays(), strict=True):
            batch[env] = row[0]
        rollout.outputs[t], self._next_state = self._network(now, self._state)
        return self._behaviour.act(t, rollout.outputs[t], now.action_mask)[env]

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
            has_state = self._behaviour.keeps_state(episode_step)
            kept = [rollout.states[t][env] for env, t in np.argwhere(has_state).tolist()]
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
        )
