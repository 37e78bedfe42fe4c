"""The networks that a loss is given, to run on its batch. docs/algorithms.md is their manual."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from keras import ops

from exarl_lite.errors import UsageError
from exarl_lite.learning.batch import Sequences
from exarl_lite.learning.bound_network import BoundNetwork, Mode, split
from exarl_lite.models import layout
from exarl_lite.models.keras.network import FEATURES, Named
from exarl_lite.models.spec import REWARD_SCALE
from exarl_lite.trajectory import Tensor, Timesteps

_INPUTS = ("observation", "previous_action", "previous_reward", "episode_start")


class NetworkOnBatch:
    """Runs a network on a batch. It handles recurrent state and burn-in, and caches results.

    Only the network that the loss trains gets a gradient, through `now` and `apply`. A gradient
    does flow through any network to an action or to inputs that the loss gives it.
    """

    def __init__(
        self, name: str, bound: BoundNetwork, sequences: Sequences, *, learns: bool
    ) -> None:
        self._name, self._bound, self._sequences, self._learns = name, bound, sequences, learns
        self.spec, self.statistics = bound.network.spec, bound.statistics
        # Actors have the state of only the network that acts.
        self._stored = bound.state(sequences.state if self.spec.acting else np.zeros((1, 0)))
        self._done: dict[Any, Any] = {}
        self.was_trained = False  # whether a loss has asked for heads that have a gradient

    def now(self, action: Tensor = None, *, target: bool = False, training: bool = True) -> Named:
        """Each head at the steps that are learned from."""
        time = self._sequences.time
        if self._learns and training and not target:
            self.was_trained = True
            return self._heads("train", _cut(self._trained()[0], np.s_[:time]), action)
        mode: Mode = "target" if target else "online"
        if self._stored or target or self._learns:
            return self._heads(mode, _cut(self._whole(mode), np.s_[:time]), action)
        return self._heads(mode, self._stateless(mode, 0, time), action)

    def next(self, action: Tensor = None, *, target: bool = False) -> Named:
        """Each head at the step that each target bootstraps from."""
        mode: Mode = "target" if target else "online"
        # This refuses a batch that has no next steps, before a network runs on none.
        self._sequences.at_next(self._sequences.after_burn_in(1).episode_start)
        later = self._later(mode)
        return self._heads(mode, {x: self._sequences.at_next(later[x]) for x in later}, action)

    def ahead(self, steps: int, action: Tensor = None, *, target: bool = False) -> Named:
        """Each head so many steps on, to which `batch.discounts_ahead[steps - 1]` applies."""
        if not 1 <= steps <= len(self._sequences.discounts_ahead):
            raise UsageError(
                f"The agent's loss asks for ahead({steps}). That needs replay, a Network with "
                "looks_ahead, and a number from 1 to return_steps - 1."
            )
        mode: Mode = "target" if target else "online"
        later, time = self._later(mode), self._sequences.time
        return self._heads(mode, {x: _shifted(later[x], steps - 1, time) for x in later}, action)

    def apply(
        self,
        inputs: Tensor | Named,
        state: Named | None = None,
        action: Tensor = None,
        *,
        target: bool = False,
    ) -> tuple[Named, Named]:
        """Each head on the loss's own `inputs`, and the state after their last step."""
        mode: Mode = "target" if target else "train" if self._learns else "online"
        self._check(mode)
        self.was_trained |= mode == "train"
        if state is None:
            state = self._bound.state(np.zeros((1, 0)))
        steps = self._as_steps(inputs if isinstance(inputs, Mapping) else {"observation": inputs})
        outputs, state = self._bound.run(mode, steps, state, scaled=True)
        return self._heads(mode, outputs, action, masks=False), state

    @property
    def weights(self) -> Named:
        """Its trained weights by name. They have a gradient if the loss trains this network."""
        return self._bound.parameters("train" if self._learns else "online")

    def prepared_for_loop(self) -> NetworkOnBatch:
        """Do now what a compiled loop that calls `apply` would otherwise repeat in each step."""
        _ = self.weights  # which later passes reuse
        return self

    def _as_steps(self, inputs: Mapping[str, Tensor]) -> Timesteps:
        """The reverse of `Batch.inputs`, but the observation stays scaled. What is absent is 0."""
        real = self._sequences.steps
        parts = self._bound.scaled_observation(real)
        shapes = {str(index): tuple(x.shape[1:]) for index, x in enumerate(parts)}
        width, shape = layout.size(shapes), list(getattr(inputs.get("observation"), "shape", ()))
        if len(shape) != 3 or shape[2] != width or not inputs.keys() <= set(_INPUTS):
            raise UsageError(
                f"The agent's loss applies {self._name} to {list(inputs)}, with an observation of "
                f"{tuple(shape)}. Give one of (rows, time, {width}), or a dict of {_INPUTS}."
            )
        pieces = split(shapes, inputs["observation"]).values()
        zeros, action = ops.zeros(tuple(shape[:2])), real.previous_action
        no_action = ops.zeros((*shape[:2], action.shape[2]), action.dtype)
        return Timesteps(
            tuple(ops.cast(x, like.dtype) for x, like in zip(pieces, parts, strict=True)),
            inputs.get("previous_action", no_action),
            inputs.get("previous_reward", zeros) / self._bound.statistics[REWARD_SCALE],
            inputs.get("episode_start", zeros),
            zeros,  # in place of a mask, which networks do not read
        )

    def _later(self, mode: Mode) -> Named:
        """From the second step after burn-in, with no gradient."""
        if self._stored or mode in self._done or (self._learns and mode != "target"):
            return _cut(self._whole(mode), np.s_[1:])
        return self._stateless(mode, 1, None)

    def _heads(self, mode: Mode, outputs: Named, action: Tensor, *, masks: bool = True) -> Named:
        if self.spec.takes_action != (action is not None):
            needs = (
                "needs an action" if self.spec.takes_action else "was not made with takes_action"
            )
            raise UsageError(f"The agent's loss calls its network {self._name}, which {needs}.")
        if action is None:
            return outputs
        valid = self._sequences.valid if masks else None
        return self._bound.on_action(mode, outputs[FEATURES], action, valid)

    def _once(self, key: Any, work: Callable[[], Any]) -> Any:
        if key not in self._done:
            self._done[key] = work()
        return self._done[key]

    def _check(self, mode: Mode) -> None:
        if mode == "target" and not self._bound.has_target:
            raise UsageError(f"The agent's loss asks for a target that {self._name} does not have.")

    def _run(self, mode: Mode, steps: Timesteps, state: Named) -> tuple[Named, Named]:
        self._check(mode)
        valid = self._sequences.valid if mode == "train" else None
        if valid is not None and (following := steps.episode_start.shape[1] - valid.shape[1]):
            valid = ops.concatenate([valid, ops.zeros_like(valid[:, :following])], axis=1)
        return self._bound.run(mode, steps, state, valid)

    @property
    def state(self) -> Named:
        """The online network's state after burn-in, so on entering the first learned step."""
        if not (self._sequences.burn_in and self._stored):
            return self._stored
        burn_in = self._sequences.steps.select(np.s_[:, : self._sequences.burn_in])
        return self._once("burn-in", lambda: self._run("online", burn_in, self._stored)[1])

    def _trained(self) -> tuple[Named, Named]:
        stop = None if self._sequences.lookahead_in_training else self._sequences.time
        return self._once(
            "train", lambda: self._run("train", self._sequences.after_burn_in(0, stop), self.state)
        )

    def _stateless(self, mode: Mode, first: int, stop: int | None) -> Named:
        """Without a state, some steps can be run without the others."""
        steps = self._sequences.after_burn_in(first, stop)
        return self._once((mode, first), lambda: self._run(mode, steps, {})[0])

    def _whole(self, mode: Mode) -> Named:
        """All the steps after burn-in, with no gradient."""
        return self._once(mode, self._whole_target if mode == "target" else self._whole_online)

    def _whole_target(self) -> Named:
        outputs, _ = self._run("target", self._sequences.steps, self._stored)
        return _cut(outputs, np.s_[self._sequences.burn_in :])

    def _whole_online(self) -> Named:
        if not self._learns or self._bound.network.training_matters:
            return self._run("online", self._sequences.after_burn_in(0), self.state)[0]
        outputs, state = self._trained()  # which has done most of the work already
        rest = self._sequences.after_burn_in(next(iter(outputs.values())).shape[1])
        if rest.episode_start.shape[1]:
            ahead, _ = self._run("online", rest, state)
            outputs = {x: ops.concatenate([outputs[x], ahead[x]], axis=1) for x in outputs}
        return {name: ops.stop_gradient(output) for name, output in outputs.items()}


Networks = Mapping[str, NetworkOnBatch]


def _shifted(values: Tensor, first: int, time: int) -> Tensor:
    """`time` steps from `first` on. Past the end of a row of whole episodes, the last repeats."""
    if first + time <= values.shape[1]:
        return values[:, first : first + time]
    return ops.take(values, np.minimum(first + np.arange(time), values.shape[1] - 1), axis=1)


def _cut(outputs: Named, in_time: slice) -> Named:
    return {name: output[:, in_time] for name, output in outputs.items()}
