"""A trained policy on its own: raw observations in, valid actions out."""

from __future__ import annotations

import math
import os
import reprlib
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from exarl_lite.envs.actions import Actions, find_mask
from exarl_lite.envs.control.arithmetic import Control, Inputs
from exarl_lite.envs.control.spec import errors_of
from exarl_lite.envs.observations import batch_observations, read_observation
from exarl_lite.errors import EnvOutputError, UsageError
from exarl_lite.models.numpy.layers import Outputs
from exarl_lite.models.numpy.network import NumpyNetwork
from exarl_lite.models.request import VALUE
from exarl_lite.models.spec import REWARD_SCALE
from exarl_lite.models.summary import summarize
from exarl_lite.models.value_rescaling import unscale
from exarl_lite.policy.deployed import DeployedNetwork
from exarl_lite.policy.policy_files import load_network
from exarl_lite.trajectory import Array, Timesteps


@dataclass(frozen=True, kw_only=True)
class Decision:
    """An action, and what it was chosen by. From `act_batch`, a field has a row per episode."""

    action: Any  # in the env's units
    state: Array  # the policy's memory after this step, for the next call of `act_batch`
    unfamiliar: Any = False  # whether the readings are far from all those of training
    q_values: Array | None = None  # DQN, R2D2: each choice's expected return; -inf if illegal
    probabilities: Array | None = None  # A3C, PPO with discrete actions: each choice's chance
    value: Array | None = None  # A3C, PPO: the expected return from this step on


class _Past(NamedTuple):  # with a row for each episode
    memory: Array
    control: Array  # the latest step's `Inputs`, in which `held` is that step's applied action
    action: Array  # the policy's own
    at_start: Array


class _Step(NamedTuple):
    past: _Past
    inputs: Inputs | None
    applied: Array
    seen: Timesteps
    outputs: Outputs


class Policy:
    """A trained controller, from `Policy.load`. It scales its inputs and keeps its own memory."""

    def __init__(self, network: NumpyNetwork) -> None:
        self._network = network
        self._spec = network.blueprint.spec
        self._actions = Actions(self._spec.env.actions)
        self._deployed, self._parts = DeployedNetwork(network), self._spec.env.own_parts
        self._control = Control(self._spec.env.control, self._actions)
        self._uses_masks = self._spec.uses_masks(network.statistics)
        self._warns_of_reward = self._spec.use_prev_reward
        self._rng = np.random.default_rng()
        self.reset()

    @classmethod
    def load(
        cls,
        path: str | os.PathLike[str],
        *,
        custom_model: str | Callable[..., Any] | None = None,
        custom_core: str | Callable[..., Any] | None = None,
    ) -> Policy:
        """Load the policy from a run's folder, or from a copy of its `policy/` folder.

        If the model has layers that your code defines, name it as `custom_model` or `custom_core`.
        """
        return cls(load_network(Path(path), custom_model, custom_core))

    @property
    def action_repeat(self) -> int:
        """The number of simulator steps for which to hold each action. Sum their rewards."""
        return self._spec.env.action_repeat

    @property
    def unfamiliar(self) -> bool:
        """Whether the latest `act` got readings far from all that the policy was trained on.

        The action is then not to be trusted, so let your old controller take over.
        """
        step = self._latest
        return step is not None and bool(self._deployed.unfamiliar(step.seen, step.outputs)[0])

    def summary(self) -> str:
        """Return a text that lists the model's inputs, state, layers and outputs."""
        return summarize(self._network.blueprint)

    def reset(self, seed: int | None = None) -> None:
        """Clear the memory. Call this before each episode. `seed` seeds any sampled actions."""
        self._past = self._unpack(self.initial_state(1))
        self._latest: _Step | None = None
        if seed is not None:
            self._rng = np.random.default_rng(seed)

    def act(
        self,
        obs: Any,
        reward: float | None = None,
        action_mask: Any = None,
        *,
        sample: bool | None = None,
        base_action: Any = None,
    ) -> Any:
        """Return the action for the observation `obs`, and remember this step.

        `reward` is the previous step's reward. `action_mask` is true for each legal choice.
        `sample` true draws the action at random from the policy, and false takes the best one.
        By default the policy acts as it did in evaluation, which `eval_actions` sets.
        A policy that was trained with `residual` needs your controller's action as `base_action`.
        """
        reward = self._no_reward() if reward is None else reward
        step = self._step([obs], self._past, [reward], [action_mask], [base_action], sample, False)
        self._past, self._latest = step.past, step
        return self._actions.nested(self._actions.to_env(step.applied)[0])

    def applied(self, action: Any) -> None:
        """Tell the policy of the action that the plant really got, if that was not its own.

        Call this after `act`, or after `reset` to say where the actuators stand. The policy
        remembers that action, and `action_rate_limit` counts from it.
        """
        applied, past, control = self._read_action(action, "applied"), self._past, self._control
        if control.spec.rate:
            held = control.split(past.control)._replace(held=applied, is_held=np.ones((1, 1)))
            past = past._replace(control=control.join(held).astype(np.float32))
        if (latest := self._latest) is not None:
            own = applied if latest.inputs is None else control.own(applied, latest.inputs)
            memory = self._deployed.overruled(past.memory, applied - self._as_sent(latest.applied))
            past = past._replace(action=own, memory=memory)
        self._past = past

    def _as_sent(self, applied: Array) -> Array:
        return self._actions.from_env(self._actions.in_env_units(applied))

    def decide(
        self,
        obs: Any,
        reward: float | None = None,
        action_mask: Any = None,
        *,
        sample: bool | None = None,
        base_action: Any = None,
    ) -> Decision:
        """Take a step as `act` does, but return a whole `Decision`."""
        reward = self._no_reward() if reward is None else reward
        step = self._step([obs], self._past, [reward], [action_mask], [base_action], sample)
        self._past, self._latest = step.past, step
        return Decision(**{key: rows[0] for key, rows in self._fields(step).items()})

    def initial_state(self, batch_size: int) -> Array:
        """Return the first `state` for `act_batch`: a row of zeros for each episode."""
        # The fields of `_Past`, but the last is 1 once the episode is under way.
        width = self._deployed.state_size + self._control.part.size + self._actions.dimensions + 1
        return np.zeros((batch_size, width), np.float32)

    def act_batch(
        self,
        observations: Sequence[Any],
        state: Any,
        rewards: Sequence[float] | None = None,
        action_masks: Sequence[Any] | None = None,
        *,
        sample: bool | None = None,
        base_actions: Sequence[Any] | None = None,
    ) -> Decision:
        """Act in several episodes at once. The policy's own memory is not used or changed.

        Pass the result's `state` to the next call. Zero a row of it to start a new episode.
        """
        if not isinstance(observations, list | tuple | np.ndarray) or not len(observations):
            raise UsageError("act_batch expected a list of observations, one per episode.")
        count = len(observations)
        expected = self.initial_state(count).shape
        if state is None or np.shape(state) != expected:
            raise UsageError(
                f"Expected a state of shape {expected}, but was given "
                f"{None if state is None else np.shape(state)}. Start from initial_state({count}), "
                "then pass on the state that each call returns."
            )
        if rewards is None and self._spec.use_prev_reward:
            raise UsageError("This policy takes the previous reward as an input. Pass rewards.")
        rewards = [0.0] * count if rewards is None else rewards
        masks = [None] * count if action_masks is None else action_masks
        if np.shape(rewards)[:1] != (count,) or len(masks) != count:
            raise UsageError(
                f"Expected a reward and a mask for each of {count} observations, but was given "
                f"{np.size(rewards)} and {len(masks)}."
            )
        bases = [None] * count if base_actions is None else base_actions
        if len(bases) != count:
            raise UsageError(f"Expected {count} base_actions, but was given {len(bases)}.")
        past = self._unpack(np.asarray(state, np.float32))
        return Decision(
            **self._fields(self._step(observations, past, rewards, masks, bases, sample))
        )

    def _no_reward(self) -> float:
        if self._warns_of_reward and not self._past.at_start[0]:
            self._warns_of_reward = False
            warnings.warn(
                "This policy was trained with the previous reward as an input. Without reward it "
                "is given 0, and may act worse than it was scored.",
                stacklevel=3,
            )
        return 0.0

    def _unpack(self, state: Array) -> _Past:
        ends = np.cumsum([self._deployed.state_size, self._control.part.size])
        memory, control, action = np.split(state[:, :-1], ends, axis=1)
        return _Past(memory, control, action.astype(self._actions.dtype), state[:, -1] == 0)

    def _step(
        self,
        observations: Sequence[Any],
        past: _Past,
        rewards: Sequence[float],
        masks: Sequence[Any],
        bases: Sequence[Any],
        sample: bool | None,
        with_value: bool = True,
    ) -> _Step:
        parts, control, inputs = self._parts, self._control, None
        try:
            observation = batch_observations([read_observation(parts, x) for x in observations])
            legal = np.array(list(map(self._read_mask, masks, observations)))
        except EnvOutputError as error:
            raise UsageError(f"The policy cannot act: {error}.") from None
        base, kept = self._read_bases(bases), past.control
        if control.spec.is_used:
            before, errors = control.split(kept), errors_of(control.spec.set_points, observation)
            integrals = control.integrated(before.integrals, errors)
            kept = control.join(before._replace(errors=errors, integrals=integrals, base=base))
            observation = *observation, (kept := kept.astype(np.float32))
            inputs = control.split(kept)
        steps = Timesteps(observation, past.action, _read_rewards(rewards), past.at_start, legal)
        outputs, memory = self._deployed(steps, past.memory, with_value)
        samples = self._network.samples if sample is None else sample
        applied = action = self._deployed.action(outputs, legal, self._rng if samples else None)
        if inputs is not None:
            applied = control.applied(action, inputs)
            kept = control.join(inputs._replace(held=applied, is_held=np.ones_like(inputs.is_held)))
        past = _Past(memory, kept, action, np.zeros(len(action), bool))
        return _Step(past, inputs, applied, steps, outputs)

    def _read_bases(self, bases: Sequence[Any]) -> Array | None:
        if not self._control.spec.residual:
            for base in bases:
                if base is not None:
                    raise UsageError(
                        "base_action is only for a policy that was trained with residual."
                    )
            return None
        if any(base is None for base in bases):
            raise UsageError(
                "This policy was trained with residual, so it only corrects your controller. Pass "
                "that controller's action as base_action."
            )
        return np.concatenate([self._read_action(base, "base_action") for base in bases])

    def _read_action(self, action: Any, name: str) -> Array:
        """(1, dimensions), within the bounds, as a network's actions are."""
        try:
            values = self._actions.read(action)
        except ValueError as wanted:
            raise UsageError(
                f"{name} takes {wanted}, but was given {reprlib.repr(action)}."
            ) from None
        values = values.clip(*self._actions.bounds) if self._actions.spec.low else values
        return self._actions.from_env(values[None])

    def _read_mask(self, mask: Any, observation: Any) -> Array:
        mask = find_mask(observation) if mask is None else mask
        if mask is None and self._uses_masks:
            warnings.warn(
                "This policy was trained with action masks. Without action_mask it may choose an "
                "illegal action.",
                stacklevel=4,
            )
        return self._actions.read_mask(mask)

    def _fields(self, step: _Step) -> dict[str, Any]:
        past, _, applied, seen, outputs = step
        reward_scale = self._network.statistics[REWARD_SCALE]

        def as_return(values: Array) -> Array:
            return (unscale(values, np) if self._spec.value_rescaling else values) / reward_scale

        distribution = self._network.distribution
        fields: dict[str, Any] = distribution.details(outputs, seen.action_mask, as_return)
        if VALUE in outputs:
            fields["value"] = outputs[VALUE][:, 0] / reward_scale
        fields["action"] = list(map(self._actions.nested, self._actions.to_env(applied)))
        fields["unfamiliar"] = self._deployed.unfamiliar(seen, outputs).tolist()
        state = [past.memory, past.control, past.action, ~past.at_start[:, None]]
        return fields | {"state": np.concatenate(state, axis=1, dtype=np.float32)}


def _read_rewards(rewards: Sequence[float]) -> Array:
    try:
        array = np.array(rewards, np.float32).reshape(len(rewards))
        if all(map(math.isfinite, array.tolist())):
            return array
    except (TypeError, ValueError):
        pass
    raise UsageError(f"Expected a finite reward per observation, but was given {rewards!r}.")
