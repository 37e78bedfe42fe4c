"""Turns raw values into model inputs, in NumPy for acting and in `keras.ops` for learning."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from exarl_lite.models.spec import ModelSpec
from exarl_lite.trajectory import Array, Tensor, Timesteps


def _bounds(size: float) -> tuple[Array, Array]:
    return np.array(-size, np.float32), np.array(size, np.float32)  # faster than Python's floats


PREVIOUS_BOUND = 10  # on the previous action and the scaled reward
_PREVIOUS_CLIP = _bounds(PREVIOUS_BOUND)
_FINITE = _bounds(1e30)


class Preprocessing:
    """Every array has one leading axis, of rows. `xp` is `numpy` or `keras.ops`."""

    def __init__(self, spec: ModelSpec, xp: Any, to_float: Callable[[Tensor], Tensor]) -> None:
        self._spec, self._xp, self._to_float = spec, xp, to_float
        self._clip_at = None if spec.clip is None else _bounds(spec.clip)
        self._limit = self._soft_clip if spec.soft_clip else self._clip
        pairs = zip(spec.encoders, spec.env.parts, strict=True)  # a hard clip is faster for pixels
        self._limits = [self._clip if x.takes_pixels(part) else self._limit for x, part in pairs]
        self._names = [(f"{part.name}/mean", f"{part.name}/scale") for part in spec.env.parts]
        self._is_centred = [part.precise for part in spec.env.parts]
        self._one_hot_plans = [
            _one_hot_plan(part.sizes, part.starts) if part.sizes else None
            for part in spec.env.parts
        ]
        sizes = spec.env.actions.sizes
        self._action_plan = _one_hot_plan(sizes, (0,) * len(sizes)) if sizes else None

    def observation(
        self, parts: Sequence[Tensor], statistics: Mapping[str, Tensor]
    ) -> list[Tensor]:
        """Precise parts must have been through `Centring`."""
        inputs = []
        for index, x in enumerate(parts):
            (mean, scale), plan = self._names[index], self._one_hot_plans[index]
            if mean in statistics:
                x = x if self._is_centred[index] else self._to_float(x) - statistics[mean]
                x = x * statistics[scale]
                if self._clip_at is not None:
                    x = self._limits[index](x, *self._clip_at)
            elif plan is None:
                x = self._to_float(x)
            elif self._spec.custom_model is None:
                x = self._one_hot(self._xp.reshape(x, (-1, self._spec.env.parts[index].size)), plan)
            inputs.append(x)
        return inputs

    def previous(self, steps: Timesteps, statistics: Mapping[str, Tensor]) -> list[Tensor]:
        """The previous action and reward, where the model uses them; zero at an episode's start."""
        inputs = []
        if self._spec.use_prev_action:
            inputs.append(self.action(steps.previous_action))
        if self._spec.use_prev_reward:
            inputs.append(self.reward(steps.previous_reward, statistics))
        if inputs:
            running = 1 - self._to_float(steps.episode_start)[:, None]
            inputs = [x * running for x in inputs]
        return inputs

    def action(self, action: Tensor) -> Tensor:
        if self._action_plan is None:
            return self._clip(action, *_PREVIOUS_CLIP)
        return self._one_hot(action, self._action_plan)

    def reward(self, reward: Tensor, statistics: Mapping[str, Tensor]) -> Tensor:
        scaled = self._xp.reshape(reward, (-1, 1)) * statistics["previous_reward/scale"]
        return self._limit(scaled, *_PREVIOUS_CLIP)

    def _clip(self, x: Tensor, low: Array, high: Array) -> Tensor:
        return self._xp.minimum(self._xp.maximum(x, low), high)  # faster than numpy.clip

    def _soft_clip(self, x: Tensor, low: Array, high: Array) -> Tensor:
        """Values beyond the bounds stay distinct, and none is large enough to do harm."""
        xp, inner = self._xp, self._clip(x, low, high)
        if xp is np and inner.tobytes() == x.tobytes():  # the usual case, tested quickly
            return x
        excess = self._clip(x, *_FINITE) - inner
        return inner + xp.sign(excess) * xp.log(1 + xp.abs(excess))

    def _one_hot(self, x: Tensor, plan: tuple[Array | None, Array]) -> Tensor:
        entries, values = plan
        x = x if entries is None else self._xp.take(x, entries, axis=1)
        return self._to_float(self._xp.equal(x, values))


def _one_hot_plan(sizes: Sequence[int], starts: Sequence[int]) -> tuple[Array | None, Array]:
    """For each one-hot column: the entry that it looks at, and the value that turns it on."""
    entries = np.repeat(np.arange(len(sizes), dtype=np.int32), sizes)
    values = [start + np.arange(size) for start, size in zip(starts, sizes, strict=True)]
    return entries if len(sizes) > 1 else None, np.concatenate(values).astype(np.int32)
