"""Running statistics of observations and rewards, kept by the learner."""

from __future__ import annotations

import numpy as np

from exarl_lite.models import layout
from exarl_lite.models.spec import ModelSpec
from exarl_lite.trajectory import Array, Trajectory


class Moments:
    """Mean and variance of all values so far (Chan et al., 1979), in float64."""

    def __init__(self, shape: tuple[int, ...]) -> None:
        self.count = 0
        self.mean = np.zeros(shape)
        self._squares = np.zeros(shape)  # of the distances from the mean

    def update(self, values: Array) -> None:
        values = values.reshape(-1, *self.mean.shape)
        if not len(values):
            return
        mean = values.mean(axis=0, dtype=np.float64)
        shift, share = mean - self.mean, len(values) / (self.count + len(values))
        self._squares += np.square(values - mean).sum(axis=0) + shift**2 * self.count * share
        self.mean += shift * share
        self.count += len(values)

    @property
    def variance(self) -> Array:
        return self._squares / max(self.count, 1)


class Normalizer:
    """Sees every arriving step once. All history counts alike, so the statistics settle."""

    def __init__(self, spec: ModelSpec, *, observations: bool, reward_size: float | None) -> None:
        self._layout = spec.statistics_layout()
        self._reward_size = reward_size
        self._rewards = Moments(())
        self._reward_unit = np.ones(())
        self._observations: dict[int, Moments] = {}
        self._names = [part.name for part in spec.env.parts]
        self._values: dict[str, Array] = {
            name: np.full(shape, float(name.endswith("/scale")))
            for name, shape in self._layout.items()
        }
        for index, (part, encoder) in enumerate(zip(spec.env.parts, spec.encoders, strict=True)):
            if encoder.statistics_shape is None:
                continue
            if encoder.takes_pixels(part):
                self._values[f"{part.name}/scale"] /= 255
            if observations:
                self._observations[index] = Moments(encoder.statistics_shape)

    def see_inputs(self, trajectory: Trajectory) -> None:
        """Move all the statistics that the model's outputs depend on. Call `see_rewards` first."""
        self._values["previous_reward/scale"] = self._reward_unit
        if not trajectory.steps.action_mask.all():
            self._values["action_mask/seen"] = np.ones(())
        for index, moments in self._observations.items():
            moments.update(trajectory.steps.observation[index][:, :-1])
            deviation = np.sqrt(moments.variance)
            # An entry that has been constant, to float32's precision, is only centred.
            varies = deviation > 1e-7 * np.abs(moments.mean) + 1e-30
            self._values[f"{self._names[index]}/mean"] = moments.mean
            self._values[f"{self._names[index]}/scale"] = 1 / np.where(varies, deviation, 1)

    def see_rewards(self, trajectory: Trajectory) -> None:
        """Scale by the root mean square of the non-zero rewards.

        Unlike a standard deviation it does not vanish for constant rewards, and leaving out the
        zeros keeps a long wait for a sparse reward from blowing it up.
        """
        if self._reward_size is None:
            return
        self._rewards.update(trajectory.reward[np.abs(trajectory.reward) > 1e-30])
        if self._rewards.count:
            self._reward_unit = 1 / np.sqrt(self._rewards.variance + self._rewards.mean**2)
            self._values["reward/scale"] = self._reward_unit * self._reward_size

    def flat(self) -> Array:
        return layout.flatten(self._layout, self._values)
