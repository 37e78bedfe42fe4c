"""A trained policy on its own: raw observations in, valid actions out."""

from __future__ import annotations

import os
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from exarl_lite.envs.actions import Actions, BadMaskError, find_mask
from exarl_lite.envs.observations import BadObservationError, batch_observations, read_observation
from exarl_lite.errors import UsageError
from exarl_lite.models import choosing
from exarl_lite.models.loading import load_network
from exarl_lite.models.numpy_layers import softmax
from exarl_lite.models.numpy_network import NumpyNetwork, Outputs
from exarl_lite.models.summary import summarize
from exarl_lite.models.value_rescaling import unscale
from exarl_lite.trajectory import Array, Timesteps

_SAMPLING_EPSILON = 0.05  # a Q-learner has no distribution of its own to draw from


@dataclass(frozen=True, kw_only=True)
class Decision:
    """From `act_batch`, each field has one entry per observation. Values are in the env's units."""

    action: Any
    state: Array  # for the next call of `act_batch`
    q_values: Array | None = None  # DQN, R2D2: per choice; minus infinity where illegal
    probabilities: Array | None = None  # A3C, PPO with discrete actions: per choice
    value: Array | None = None  # A3C, PPO: the critic's estimate


class Policy:
    """Make one with `Policy.load`. Normalisation and memory are inside."""

    def __init__(self, network: NumpyNetwork) -> None:
        self._network = network
        self._spec = network.blueprint.spec
        self._actions = Actions(self._spec.env.actions)
        self._uses_masks = self._spec.uses_masks(network.statistics)
        self._rng = np.random.default_rng()
        self._state = self.initial_state(1)

    @classmethod
    def load(
        cls,
        path: str | os.PathLike[str],
        *,
        custom_model: str | Callable[..., Any] | None = None,
        custom_core: str | Callable[..., Any] | None = None,
    ) -> Policy:
        """Open a run's folder, or its `policy/` folder copied anywhere.

        `custom_model` and `custom_core` are needed only for layers that your own code defines.
        """
        return cls(load_network(Path(path), custom_model, custom_core))

    def summary(self) -> str:
        """Every layer of the model in order, with its inputs, state and heads."""
        return summarize(self._network.blueprint)

    def reset(self, seed: int | None = None) -> None:
        """Forget the past: call this at each episode's start. `seed` decides `sample=True`."""
        self._state = self.initial_state(1)
        if seed is not None:
            self._rng = np.random.default_rng(seed)

    def act(
        self, obs: Any, reward: float = 0.0, action_mask: Any = None, *, sample: bool = False
    ) -> Any:
        """The action for this step, greedy unless `sample`. `reward` is that of the step before."""
        steps = self._read([obs], self._state, [reward], [action_mask])
        actions, self._state, _ = self._step(steps, self._state, sample)
        return actions[0]

    def decide(
        self, obs: Any, reward: float = 0.0, action_mask: Any = None, *, sample: bool = False
    ) -> Decision:
        """Use in place of `act`, to get the Q-values or probabilities as well."""
        batch = self.act_batch([obs], self._state, [reward], [action_mask], sample=sample)
        self._state = batch.state.copy()
        return Decision(**{key: rows[0] for key, rows in vars(batch).items() if rows is not None})

    def initial_state(self, batch_size: int) -> Array:
        """A row of zeros per episode. To start one over, zero its row."""
        # The model's own state, then the last action, then 1 once the episode is under way.
        width = self._network.state_size + self._actions.dimensions + 1
        return np.zeros((batch_size, width), np.float32)

    def act_batch(
        self,
        observations: Sequence[Any],
        state: Any,
        rewards: Sequence[float] | None = None,
        action_masks: Sequence[Any] | None = None,
        *,
        sample: bool = False,
    ) -> Decision:
        """One step of several episodes. It remembers nothing: pass on each `Decision.state`."""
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
        state = np.asarray(state, np.float32)
        masks = [None] * count if action_masks is None else action_masks
        steps = self._read(
            observations, state, [0.0] * count if rewards is None else rewards, masks
        )
        actions, state, outputs = self._step(steps, state, sample)
        return Decision(action=actions, state=state, **self._details(outputs, steps.action_mask))

    def _read(
        self, observations: Sequence[Any], state: Array, rewards: Any, masks: Sequence[Any]
    ) -> Timesteps:
        parts, count = self._spec.env.parts, len(observations)
        try:
            reward = np.asarray(rewards, np.float32).ravel()
        except (TypeError, ValueError):
            reward = np.empty(0, np.float32)
        if len(reward) != count or len(masks) != count or not np.isfinite(reward).all():
            raise UsageError(
                f"Expected a finite reward and one mask for each of {count} observations, but was "
                f"given the rewards {rewards!r} and {len(masks)} masks."
            )
        masks = [
            find_mask(observation) if mask is None else mask
            for observation, mask in zip(observations, masks, strict=True)
        ]
        if self._uses_masks and any(mask is None for mask in masks):
            warnings.warn(
                "This policy was trained with action masks. Without action_mask it may choose an "
                "illegal action.",
                stacklevel=3,
            )
        try:
            rows = [read_observation(parts, observation) for observation in observations]
            observation = batch_observations(parts, rows)
            legal = np.array([self._actions.read_mask(mask) for mask in masks])
        except (BadObservationError, BadMaskError) as error:
            raise UsageError(f"The policy cannot act: {error}.") from None
        previous_action = state[:, self._network.state_size : -1].astype(self._actions.dtype)
        return Timesteps(observation, previous_action, reward, state[:, -1] == 0, legal)

    def _step(
        self, steps: Timesteps, state: Array, sample: bool
    ) -> tuple[list[Any], Array, Outputs]:
        outputs, memory = self._network(steps, state[:, : self._network.state_size])
        actions, mask = self._actions, steps.action_mask
        if not sample:
            action = choosing.greedy(actions, outputs, mask)
        elif "q_values" in outputs:
            q_values = outputs["q_values"]
            action = choosing.epsilon_greedy(actions, q_values, mask, _SAMPLING_EPSILON, self._rng)
        else:
            action, _ = choosing.sample(actions, outputs, mask, self._rng)
        under_way = np.ones((len(action), 1))
        state = np.concatenate([memory, action, under_way], axis=1, dtype=np.float32)
        return actions.to_env(action), state, outputs

    def _details(self, outputs: Outputs, mask: Array) -> dict[str, Array]:
        reward_scale = self._network.statistics["reward/scale"]
        if "q_values" in outputs:
            q_values = outputs["q_values"]
            q_values = unscale(q_values, np) if self._spec.value_rescaling else q_values
            return {"q_values": np.where(mask, q_values / reward_scale, -np.inf)}
        details = {"value": outputs["value"][:, 0] / reward_scale}
        if "logits" in outputs:
            scores = choosing.legal_scores(self._actions, outputs["logits"], mask)
            details["probabilities"] = softmax(scores)[:, self._actions.exists]
        return details
