"""Steps an actor's envs under its behaviour, and packs the result as a trajectory."""

from __future__ import annotations

import numpy as np

from exarl_lite.agents.protocols import Behaviour
from exarl_lite.envs.group import EnvGroup
from exarl_lite.models.numpy_network import NumpyNetwork, Outputs
from exarl_lite.stopwatch import Stopwatch
from exarl_lite.trajectory import Array, Timesteps, Trajectory, concatenate, stack_in_time
from exarl_lite.workflows.messages import Episode, Experience


class _Block:
    """A block while it is collected. Its lists have an entry per step."""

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
    """Episodes and the model's state run on from one block to the next."""

    def __init__(
        self, group: EnvGroup, network: NumpyNetwork, behaviour: Behaviour, stopwatch: Stopwatch
    ) -> None:
        self._group, self._network, self._behaviour = group, network, behaviour
        self._stopwatch = stopwatch
        self._no_steps = group.current.select(np.s_[:0])
        self._state = self._next_state = network.initial_state(len(group.envs))

    def collect(self, env_steps: int) -> Experience:
        group, network, behaviour = self._group, self._network, self._behaviour
        behaviour.begin_block(env_steps)
        block = self._block = _Block(group, behaviour.block_length)
        interval, switch = network.state_size and behaviour.state_interval, self._stopwatch.switch

        for t in range(behaviour.block_length):
            if interval and t % interval == 0:
                block.states[t] = self._state
            outputs, self._next_state = network(group.current, self._state)
            block.outputs.append(outputs)
            action = behaviour.act(t, outputs, group.current.action_mask)
            switch("env")
            endings = group.step(action, self._start_over)
            switch("acting")
            self._state = self._next_state
            for env, final_step, is_terminal, episode_return, length in endings:
                block.finals[env, t] = final_step
                (block.terminated if is_terminal else block.truncated)[env, t] = True
                if not is_terminal and "value" in outputs:
                    # Only the actor has the state in which the episode's last step is seen.
                    last, _ = network(final_step, self._state[env : env + 1])
                    block.final_value[env, t] = last["value"].item()
                block.episodes.append(Episode(t * len(action) + env + 1, episode_return, length))
            block.steps.append(group.current)
        return Experience(self._packed(block), tuple(block.episodes))

    def _start_over(self, env: int, first_step: Timesteps) -> Array:
        """An env was rebuilt in place of taking this step. Returns its new action.

        The broken episode is cut off before that step, like one that reached a time limit.
        """
        block = self._block
        t, before = len(block.steps) - 1, block.steps[-1]
        if t == 0:
            block.restarted[env] = True
        elif not before.episode_start[env]:
            block.truncated[env, t - 1] = True
            block.finals[env, t - 1] = before.select([env])
            if "value" in block.outputs[t]:
                block.final_value[env, t - 1] = block.outputs[t]["value"][env, 0]
        block.steps[t] = now = before.map(np.copy)
        first_step = first_step._replace(previous_action=before.previous_action[env : env + 1])
        for batch, row in zip(now.arrays(), first_step.arrays(), strict=True):
            batch[env] = row[0]
        block.outputs[t], self._next_state = self._network(now, self._state)
        return self._behaviour.act(t, block.outputs[t], now.action_mask)[env]

    def _packed(self, block: _Block) -> Trajectory:
        steps = stack_in_time(block.steps)
        action, reward = steps.previous_action[:, 1:], steps.previous_reward[:, 1:].copy()
        if block.finals:
            final_steps = concatenate([block.finals[key] for key in sorted(block.finals)])
            reward[block.terminated | block.truncated] = final_steps.previous_reward
        else:
            final_steps = self._no_steps
        episode_step = block.episode_step(steps.episode_start[:, :-1])
        has_state, kept = np.zeros(reward.shape, bool), []
        if block.states:
            has_state = self._behaviour.keeps_state(episode_step)
            kept = [block.states[t][env] for env, t in np.argwhere(has_state).tolist()]
        return Trajectory(
            steps=steps,
            action=action,
            reward=reward,
            terminated=block.terminated,
            truncated=block.truncated,
            episode_step=episode_step,
            log_prob=self._behaviour.log_prob(block.outputs, steps.action_mask[:, :-1], action),
            final_steps=final_steps,
            final_value=block.final_value,
            has_state=has_state,
            state=np.array(kept, np.float32).reshape(len(kept), self._network.state_size),
            restarted=block.restarted,
            policy_version=self._network.version,
        )
