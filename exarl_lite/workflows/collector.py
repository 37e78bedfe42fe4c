"""Steps an actor's envs under its behaviour, and packs the result as a trajectory."""

from __future__ import annotations

import numpy as np

from exarl_lite.agents.protocols import Behaviour
from exarl_lite.envs.group import EnvGroup
from exarl_lite.models.numpy_network import NumpyNetwork
from exarl_lite.trajectory import Timesteps, Trajectory, concatenate, stack_in_time
from exarl_lite.workflows.messages import Episode, Experience


class Collector:
    """Episodes and the model's state run on from one block to the next."""

    def __init__(self, group: EnvGroup, network: NumpyNetwork, behaviour: Behaviour) -> None:
        self._group, self._network, self._behaviour = group, network, behaviour
        self._state = network.initial_state(len(group.envs))

    def collect(self, env_steps: int) -> Experience:
        group, network, behaviour = self._group, self._network, self._behaviour
        behaviour.begin_block(env_steps)
        shape = envs, time = len(group.envs), behaviour.block_length
        terminated, truncated, has_state = (np.zeros(shape, bool) for _ in range(3))
        log_prob, final_value = np.zeros(shape, np.float32), np.zeros(shape, np.float32)
        episode_step = np.zeros(shape, np.int32)
        steps, episodes = [group.current], []
        finals: dict[tuple[int, int], Timesteps] = {}
        states = {}

        for t in range(time):
            episode_step[:, t] = [env.episode_steps for env in group.envs]
            if network.state_size:
                has_state[:, t] = behaviour.keeps_state(t, episode_step[:, t])
                for env in has_state[:, t].nonzero()[0].tolist():
                    states[env, t] = self._state[env].copy()
            outputs, self._state = network(group.current, self._state)
            action, log_prob[:, t] = behaviour.act(outputs, group.current.action_mask)
            for env, final_step, is_terminal, episode_return, length in group.step(action):
                finals[env, t] = final_step
                (terminated if is_terminal else truncated)[env, t] = True
                if not is_terminal and "value" in outputs:
                    # Only the actor has the state in which the episode's last step is seen.
                    last, _ = network(final_step, self._state[env : env + 1])
                    final_value[env, t] = last["value"].item()
                episodes.append(Episode(t * envs + env + 1, episode_return, length))
            steps.append(group.current)

        block = stack_in_time(steps)
        no_steps = group.current.select(np.s_[:0])
        final_steps = concatenate([no_steps, *(finals[key] for key in sorted(finals))])
        reward = block.previous_reward[:, 1:].copy()
        reward[terminated | truncated] = final_steps.previous_reward
        state = np.array([states[key] for key in sorted(states)], np.float32)
        trajectory = Trajectory(
            steps=block,
            action=block.previous_action[:, 1:],
            reward=reward,
            terminated=terminated,
            truncated=truncated,
            episode_step=episode_step,
            log_prob=log_prob,
            final_steps=final_steps,
            final_value=final_value,
            has_state=has_state,
            state=state.reshape(len(states), network.state_size),
            policy_version=network.version,
        )
        return Experience(trajectory, tuple(episodes))
